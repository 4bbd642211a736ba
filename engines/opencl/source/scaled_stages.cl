// The stages of tensor_scaled.cl, and how a warpgroup multiplies its panel of one.
//
//   stage   [plane of A][box of 128 bytes][row], a block for each panel, and the rows' scales
//
// Tensor cores truncate, and scales change along K. So a *set* of instructions is summed apart, and
// is then scaled and added in ordinary float32. Later sets are widened while earlier ones multiply.
//
//   SET_DEPTH, SETS   the K of a set, and how many are under way at once
//   WGMMA, SUMS       the instruction's text, and its list of register operands

#define BOXES (AS_BYTES ? 1 : 2)
#define BOX_BYTES (TILE_N * 128)
#define BLOCKS_AT (A_PLANES * BOXES * BOX_BYTES)
#define ROW_SCALES_AT (BLOCKS_AT + CONSUMERS * BLOCK_BYTES)
#define STAGE_BYTES ((ROW_SCALES_AT + (A_IN_BLOCKS ? 4 * TILE_N : 0) + 1023) / 1024 * 1024)
#define BARRIERS_AT (STAGES * STAGE_BYTES)
#define SUM_COUNT (TILE_N / 2)
#define SET_SLICES (SET_DEPTH / SLICE)
#define SET_INSTRUCTIONS (SET_SLICES * BOXES)

INLINE void load_slice(uint *words, const uint block, const int slice) {
  const uint at = block + SLICES_AT + (slice * 128 + get_local_id(0) % 128) * 4 * SLICE_WORDS;
#if WEIGHTS == INT4
  const uint2 x = load_shared(at);
  words[0] = x.s0, words[1] = x.s1;
#else
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at) : "memory");
#endif
}

// The scales of the work-item's two columns at that k or, as the `later` part, their zero points.
INLINE float2 load_head(const uint block, const int k, const bool later) {
  const uint head = block + k / HEAD_DEPTH * HEAD_BYTES, couple = get_local_id(0) % 128 / 4;
  if (WEIGHTS != INT4) return as_float2(load_shared(head + later * 4 * PANEL + 8 * couple));
  uint x;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(head + 4 * couple) : "memory");
  return as_float2((uint2)(x << 16, x & 0xffff0000));
}

// Register `number` of a set.
INLINE uint widened(const uint *words, const int number, const float2 zero_points) {
  if (AS_BYTES) return words[number];
  if (WEIGHTS == INT4) return widen_nibbles(words[number / 4] >> number % 4 * 4);
  const uint word = words[number / 2], later = number % 2;
  const pair values =
      widen_bytes(WEIGHTS == INT8 ? word >> 8 * later : pick_bytes(word, 0, 0xa280 + later * 0x1111));
  return ZERO_POINTS ? add_pairs(values, both(later ? -zero_points.s1 : -zero_points.s0)) : values;
}

// Starts the set that begins at that k of the stage, with the least terms of A first.
INLINE void start_set(float *d, const uint *words, const uint stage, const uint block, const int k,
                      const uint warp) {
  const float2 zero_points = ZERO_POINTS ? load_head(block, k, true) : 0;
  uint x[4 * SET_INSTRUCTIONS];
  UNROLL for (int i = 0; i < 4 * SET_INSTRUCTIONS; i++) {
    x[i] = widened(words, i, zero_points);
    asm volatile("" : "+r"(x[i]));  // Nothing may write it after the fence.
  }
  if (k % (SETS * SET_DEPTH) == 0) await_tensor_cores(warp);
  BEGIN();
  UNROLL for (int plane = A_PLANES - 1; plane >= 0; plane--)
    UNROLL for (int i = 0; i < SET_INSTRUCTIONS; i++) {
      const int byte = k * BOXES + 32 * i, at = (plane * BOXES + byte / 128) * BOX_BYTES + byte % 128;
      asm volatile(SM90A WGMMA "\n" : SUMS
                   : "r"(x[4 * i]), "r"(x[4 * i + 1]), "r"(x[4 * i + 2]), "r"(x[4 * i + 3]),
                     "l"(matrix_descriptor(stage, at, false)), "r"((int)(i || plane < A_PLANES - 1)));
    }
  COMMIT();
}

#define AWAIT(later) asm volatile(SM90A "wgmma.wait_group.sync.aligned " #later ";\n" : SUMS :: "memory")

// Adds a set to the `total`, as soon as only that many `later` ones are under way.
INLINE void add_set(float *total, float *d, const uint stage, const float2 scales, const int later) {
  if (later == 3) AWAIT(3);
  if (later == 2) AWAIT(2);
  if (later == 1) AWAIT(1);
  if (later == 0) AWAIT(0);
  UNROLL for (int i = 0; i < SUM_COUNT; i += 4) {
    float4 factors = scales.s0011;
    if (A_IN_BLOCKS)
      factors *= as_float2(load_shared(stage + ROW_SCALES_AT + 8 * (i + get_local_id(0) % 4))).s0101;
    total[i] += factors.s0 * d[i], total[i + 1] += factors.s1 * d[i + 1];
    total[i + 2] += factors.s2 * d[i + 2], total[i + 3] += factors.s3 * d[i + 3];
  }
}

INLINE void multiply_stage(float *total, float d[SETS][SUM_COUNT], const uint stage, const uint warp) {
  const uint block = stage + BLOCKS_AT + warp / 4 * BLOCK_BYTES;
  UNROLL for (int k = 0; k < STEP; k += SETS * SET_DEPTH) {
    uint words[SETS * SET_SLICES * SLICE_WORDS];
    float2 scales[SETS];
    UNROLL for (int i = 0; i < SETS * SET_SLICES; i++)
      load_slice(words + i * SLICE_WORDS, block, k / SLICE + i);
    UNROLL for (int i = 0; i < SETS; i++) scales[i] = load_head(block, k + i * SET_DEPTH, false);
    UNROLL for (int i = 0; i < SETS; i++)
      start_set(d[i], words + i * SET_SLICES * SLICE_WORDS, stage, block, k + i * SET_DEPTH, warp);
    pass_tensor_cores(warp);
    UNROLL for (int i = 0; i < SETS; i++) add_set(total, d[i], stage, scales[i], SETS - 1 - i);
  }
}

INLINE void sum_tile(float *total, float d[SETS][SUM_COUNT], const uint shared, const uint warp,
                     const int steps, Turn *turn) {
  UNROLL for (int i = 0; i < SUM_COUNT; i++) total[i] = 0;
#if LONG_SUMS
  volatile float carried[SUM_COUNT] = {0};  // In memory, since registers are scarce.
#endif
  int step = 0;
  ROLLED do {
    await_full(shared + BARRIERS_AT, *turn);
    multiply_stage(total, d, shared + turn->stage * STAGE_BYTES, warp);
    SYNC_WARP();
    if (get_local_id(0) % 32 == 0) arrive(empty_of(shared + BARRIERS_AT, turn->stage));
    *turn = next(*turn);
#if LONG_SUMS
    if (step % (BLOCK_STEPS * SET_DEPTH / STEP) == 1)
      UNROLL for (int i = 0; i < SUM_COUNT; i++) CARRY(float, carried[i], total[i]);
#endif
  } while (++step < steps);
#if LONG_SUMS
  UNROLL for (int i = 0; i < SUM_COUNT; i++) total[i] += carried[i];
#endif
}
