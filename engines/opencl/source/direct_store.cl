// Results that skip the common epilogue. The copy engine stores them from chunks, while the next
// tile is being multiplied.
//
//   DIRECT       0, or their dtype. Complex ones have a real alpha, and nothing is added
//   ACTIVATION   their activation. BIASED says whether a bias is added before it
//   ADDENDS      0, or the dtype of c
//   IS_LENGTHY   the activation is too long to be inlined once for each register
//   CHUNKS       for each warp

#define DIRECT_SIZE (DIRECT == FLOAT16 || DIRECT == BFLOAT16 ? 2 : IS_DOUBLE ? 8 : 4)

#if DIRECT

#define WIDTH (128 / DIRECT_SIZE)  // Of a chunk.

#if IS_DOUBLE
typedef double2 real2;
#else
typedef float2 real2;
#endif

INLINE uint pair_of_halves(const float low, const float high) {
  uint pair;
  if (DIRECT == FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE void write_narrow_chunk(const uint chunk, const part *fragments) {
  const uint lane = get_local_id(0) % 32;
  UNROLL for (int i = 0; i < 4; i++) {
    const part *x = fragments + 8 * i;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(chunk + in_chunk(lane % 16, 2 * i + lane / 16)),
                    "r"(pair_of_halves(x[0], x[1])), "r"(pair_of_halves(x[2], x[3])),
                    "r"(pair_of_halves(x[4], x[5])), "r"(pair_of_halves(x[6], x[7])) : "memory");
  }
}

#if ADDENDS
INLINE real2 load_addends(global const void *from, const long at) {
#if ADDENDS == FLOAT16
  return vloada_half2(0, (global const half *)from + at);
#elif ADDENDS == BFLOAT16
  const uint pair = *(global const uint *)((global const ushort *)from + at);
  return as_float2((uint2)(pair << 16, pair & 0xffff0000));
#else
  return *(global const real2 *)((global const real *)from + at);
#endif
}
#endif

INLINE void finish_chunk(const Box box, EPILOGUE_PARAMETERS, part *fragments, const Place place) {
#if IS_COMPLEX
  UNROLL for (int i = 0; i < WIDTH / 2; i++) fragments[i] *= epilogue.alpha.x;
#elif STORED != UINT8
  const uint lane = get_local_id(0) % 32;
#if ADDENDS
  const long matrix = matrix_of(epilogue.c, box.batch + place.batch);
  long rows[2];
  UNROLL for (int i = 0; i < 2; i++) {
    const int row = min(place.row + (int)lane / 4 + 8 * i, (int)box.rows - 1);
    rows[i] = broadcast_index(epilogue.c, matrix, box.row + row, box.column);
  }
#endif
  UNROLL for (int i = 0; i < WIDTH / 8; i++) {
    part *x = fragments + 4 * i;
    const int column = min(place.column + 8 * i + (int)lane % 4 * 2, (int)box.columns - 2);
    sum4 y = (sum4)(x[0], x[1], x[2], x[3]);
#if BIASED
    y = epilogue.alpha * y + ((global const real2 *)(bias + box.column + column))->xyxy;
#else
    y *= epilogue.alpha;
#endif
#if ADDENDS
    y += epilogue.beta *
         (sum4)(load_addends(addends, rows[0] + column), load_addends(addends, rows[1] + column));
#endif
#if ACTIVATED
    y = activate(ACTIVATION, y, epilogue.activation_a, epilogue.activation_b);
#endif
    x[0] = y.x, x[1] = y.y, x[2] = y.z, x[3] = y.w;
  }
#endif
}

INLINE void store_directly(const Box box, EPILOGUE_PARAMETERS, const uint chunks, const ulong map,
                           part *d, Place place, uint *stored) {
#if IS_LENGTHY
  ROLLED
#else
  UNROLL
#endif
  for (int first = 0; first < TILE_N; first += WIDTH, place.column += WIDTH) {
    finish_chunk(box, EPILOGUE, d, place);
    const uint chunk = chunks + (*stored)++ % CHUNKS * CHUNK_BYTES;
    asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(CHUNKS - 1) : "memory");
    SYNC_WARP();
    if (DIRECT_SIZE == 2) write_narrow_chunk(chunk, d);
    else write_chunk(chunk, d);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    SYNC_WARP();
    if (is_elected()) store_box(chunk, map, place.column * DIRECT_SIZE, place.row, place.batch);
    UNROLL for (int i = 0; i < (TILE_N - WIDTH) / 2; i++) d[i] = d[i + WIDTH / 2];
  }
}

#endif
