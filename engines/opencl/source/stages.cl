// The stages of wgmma.cl, and how warps multiply what they hold.

#define RELEASING (IS_DOUBLE ? 32 : 128)  // The work-items that release a stage as one.
#define STRIPS (1 + IN_TURNS)  // Of 16 rows, for each warp.
#define SUM_COUNT (TILE_N / 2)  // Of a lane, for each strip.
#define A_BYTES (TILE_M * 128)
#define B_BYTES (TILE_N * 128)
#define A_BOXES (1 + SPLITS)
#define B_AT (A_BOXES * A_BYTES)
#define STAGE_BYTES (B_AT + B_PLANES * B_BYTES)
#define CHUNKS_AT (STAGES * STAGE_BYTES)
#define BARRIERS_AT (CHUNKS_AT + 4 * CONSUMERS * CHUNKS * CHUNK_BYTES)

INLINE void await_stage(const uint shared, const Turn turn) {
  await_full(shared + BARRIERS_AT, turn);
  if (CONVOLUTION) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void release(const uint shared, const uint stage) {
  if (IS_DOUBLE) SYNC_WARP();
  if (get_local_id(0) % RELEASING == 0) arrive(empty_of(shared + BARRIERS_AT, stage));
}

#if IS_DOUBLE

// wgmma has no doubles, so each warp multiplies its 16 rows with mma.sync. Any order of k will do:
// a lane takes two neighbouring units of each line, which meets no bank twice.
INLINE void multiply_steps(part *d, const uint shared, const uint warp, const int steps, Turn *turn) {
  const uint lane = get_local_id(0) % 32, rows = warp * 16 * 128;
  UNROLL for (int i = 0; i < SUM_COUNT; i++) d[i] = 0;
  ROLLED for (int step = 0; step < steps; step++, *turn = next(*turn)) {
    await_stage(shared, *turn);
    UNROLL for (int unit = 0; unit < 2; unit++) {
      const uint at = shared + turn->stage * STAGE_BYTES + in_chunk(lane / 4, lane % 4 * 2 + unit);
      const double2 upper = load_doubles(at + rows), lower = load_doubles(at + rows + 8 * 128);
      UNROLL for (int j = 0; j < TILE_N / 8; j++) {
        const double2 y = load_doubles(at + B_AT + j * 8 * 128);
        part *z = d + 4 * j;
        asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+d"(z[0]), "+d"(z[1]), "+d"(z[2]), "+d"(z[3])
            : "d"(upper.x), "d"(lower.x), "d"(upper.y), "d"(lower.y), "d"(y.x), "d"(y.y));
      }
    }
    release(shared, turn->stage);
  }
}

#else

INLINE void await_sums(part *d) {
  asm volatile(SM90A "wgmma.wait_group.sync.aligned 0;\n" : SUMS :: "memory");
}

// `multiply_steps` sums that many stages: from zero or, with LONG_SUMS, on top of what it is given.
// Both loops run at least once: otherwise ptxas makes each wgmma wait for the one before.
#if !SPLITS

#define CARRY_STEPS (CARRY_BYTES / 128)

// Starts d += A · B over a stage, for the 64 rows from that one on. Without `keep`, d starts from zero.
INLINE void multiply(part *d, const uint stage, const uint row, const bool keep) {
  UNROLL for (int i = 0; i < 4; i++)
    asm volatile(SM90A WGMMA "\n" : SUMS
                 : "l"(matrix_descriptor(stage + 128 * row, (A_ACROSS ? 2048 : 32) * i, A_ACROSS)),
                   "l"(matrix_descriptor(stage + B_AT, (B_ACROSS ? 2048 : 32) * i, B_ACROSS)),
                   "r"((int)(keep || i)));
}

INLINE void multiply_steps(part *d, const uint shared, const uint warp, const int steps, Turn *turn) {
  uint previous = 0;
  int step = 0;
  await_tensor_cores(warp);
  ROLLED do {
    await_stage(shared, *turn);
    BEGIN();
    UNROLL for (int i = 0; i < STRIPS; i++)
      multiply(d + i * SUM_COUNT, shared + turn->stage * STAGE_BYTES, 64 * (IN_TURNS ? i : warp / 4),
               LONG_SUMS || step > 0);
    COMMIT();
    asm volatile(SM90A "wgmma.wait_group.sync.aligned 1;\n" ::: "memory");
    if (step > 0) release(shared, previous);
    previous = turn->stage;
    *turn = next(*turn);
  } while (++step < steps);
  pass_tensor_cores(warp);
  UNROLL for (int i = 0; i < STRIPS; i++) await_sums(d + i * SUM_COUNT);
  release(shared, previous);
}

#else

#define CARRY_STEPS BLOCK_STEPS

// The terms of a lane's share of the stage's A, as the left operands of four instructions.
INLINE void split_rows(uint terms[3][16], const uint stage, const uint warp) {
  const uint lane = get_local_id(0) % 32, rows = stage + warp * CHUNK_BYTES + lane % 2 * 8;
  UNROLL for (int i = 0; i < 16; i++) {
    const uint at = i / 8 * A_BYTES + in_chunk(lane / 4 + i % 2 * 8, i / 2 % 4 * 2 + lane / 2 % 2);
    const Cut x = cut(as_float2(load_shared(rows + at)), 3);
    UNROLL for (int plane = 0; plane < 3; plane++) {
      terms[plane][i] = x.terms[plane];
      asm volatile("" : "+r"(terms[plane][i]));  // Nothing may write it after the fence.
    }
  }
}

// Tensor cores truncate as they add, which would bias a long sum. So each stage is summed apart,
// smallest terms first, and added in ordinary float32 while the other warpgroup multiplies.
// The products left out are below 2^-24 of the whole.
INLINE void multiply_steps(part *total, const uint shared, const uint warp, const int steps, Turn *turn) {
  part d[SUM_COUNT];
  UNROLL for (int i = 0; i < SUM_COUNT; i++) d[i] = 0, total[i] = LONG_SUMS ? total[i] : 0;
  int step = 0;
  ROLLED do {
    await_stage(shared, *turn);
    const uint stage = shared + turn->stage * STAGE_BYTES;
    uint terms[3][16];
    split_rows(terms, stage, warp);
    BEGIN();
    UNROLL for (int order = 2; order >= 0; order--)
      UNROLL for (int plane = 0; plane <= order && plane < B_PLANES; plane++)
        UNROLL for (int i = 0; i < 4; i++) {
          const uint *x = terms[order - plane] + 4 * i;
          asm volatile(SM90A WGMMA "\n" : SUMS
                       : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]),
                         "l"(matrix_descriptor(stage, B_AT + plane * B_BYTES + 32 * i, false)),
                         "r"((int)(order < 2 || plane || i)));
        }
    COMMIT();
    await_sums(d);
    release(shared, turn->stage);
    UNROLL for (int i = 0; i < SUM_COUNT; i++) total[i] += d[i] * (1 / SCALE(3));
    *turn = next(*turn);
  } while (++step < steps);
}

#endif
#endif

INLINE void sum_tile(part *d, const uint shared, const uint warp, const int steps, Turn *turn) {
#if LONG_SUMS
#if SPLITS
  volatile  // In memory, since registers are scarce.
#endif
  part totals[SUM_COUNT];
  UNROLL for (int i = 0; i < SUM_COUNT; i++) totals[i] = d[i] = 0;
  int left = steps;
  ROLLED do {
    multiply_steps(d, shared, warp, min(left, CARRY_STEPS), turn);
    UNROLL for (int i = 0; i < SUM_COUNT; i++) CARRY(part, totals[i], d[i]);
  } while ((left -= CARRY_STEPS) > 0);
  UNROLL for (int i = 0; i < SUM_COUNT; i++) d[i] += totals[i];
#else
  multiply_steps(d, shared, warp, steps, turn);
#endif
}
