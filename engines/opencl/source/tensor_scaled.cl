// `tensor_scaled`: A against a narrow B on Hopper's tensor cores, in one launch.
//
// wgmma takes its left operand from registers, where weights can be widened. So it computes the
// transposed product: a warpgroup's 64 "rows" are a panel of B, and its "columns" are rows of A.
// Groups are persistent, as in wgmma.cl. One warp fetches the weights, and need not wait for the
// tensor map by which another fetches A.
//
//   TILE_M, TILE_N   the columns and the rows of a group's outputs
//   A_PLANES         1, or 3 for float32 as bfloat16 terms
//   A_SCALED         A has scales for each row, and with A_IN_BLOCKS also for each step
//   OUT_DTYPE, ACTIVATION, BIASED, HAS_ADDENDS   so that the epilogue's switches fold away

#define FOR_STEPS(step, task, turn)                                                           \
  ROLLED for (int step = task.first; step < task.first + task.steps; step++, turn = next(turn))

// Panels past the edge repeat the last.
INLINE void fetch_weights(const Box box, const Division division, const int steps,
                          global const uchar *b, const uint shared) {
  const uint barriers = shared + BARRIERS_AT, last = (box.column + box.columns - 1) / PANEL;
  Turn turn = {0, 0};
  FOR_TASKS(number, division) {
    const Task task = task_of(box, division, number, TILE_N, TILE_M, steps);
    const uint panel = ((uint)box.column + task.place.column) / PANEL;
    FOR_STEPS(step, task, turn) {
      const uint full = full_of(barriers, turn.stage), to = shared + turn.stage * STAGE_BYTES + BLOCKS_AT;
      await_empty(barriers, turn);
      expect_bytes(full, CONSUMERS * BLOCK_BYTES);
      UNROLL for (uint i = 0; i < CONSUMERS; i++) {
        const ulong block = min(panel + i, last) * steps + step;
        load_bytes(to + i * BLOCK_BYTES, b + block * BLOCK_BYTES, BLOCK_BYTES, full);
      }
    }
  }
  await_end(barriers, turn);
}

INLINE void fetch_rows(const Box box, const Division division, const int steps, const Stack a_stack,
                       const ulong map, const uint shared) {
  Turn turn = {0, 0};
  FOR_TASKS(number, division) {
    const Task task = task_of(box, division, number, TILE_N, TILE_M, steps);
    const int matrix = A_PLANES * matrix_of(a_stack, box.batch + task.place.batch);
    FOR_STEPS(step, task, turn) {
      const uint full = full_of(shared + BARRIERS_AT, turn.stage);
      await_empty(shared + BARRIERS_AT, turn);
      expect_bytes(full, BLOCKS_AT);
      UNROLL for (int i = 0; i < A_PLANES * BOXES; i++)
        load_box(shared + turn.stage * STAGE_BYTES + i * BOX_BYTES, map, (step * BOXES + i % BOXES) * 128,
                 box.row + task.place.row, matrix + i / BOXES, full);
    }
  }
}

// By a whole warp, from [step][row].
INLINE void fetch_row_scales(const Box box, const Division division, const int steps, const uint rows,
                             global const float *scales, const uint shared) {
  const uint lane = get_local_id(0) % 32;
  Turn turn = {0, 0};
  FOR_TASKS(number, division) {
    const Task task = task_of(box, division, number, TILE_N, TILE_M, steps);
    FOR_STEPS(step, task, turn) {
      const uint to = shared + turn.stage * STAGE_BYTES + ROW_SCALES_AT;
      await_empty(shared + BARRIERS_AT, turn);
      ROLLED for (uint i = lane; i < TILE_N; i += 32) {
        const uint row = min((uint)box.row + task.place.row + i, rows - 1);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                     :: "r"(to + 4 * i), "l"((ulong)(scales + (ulong)step * rows + row)) : "memory");
      }
      arrive_when_copied(full_of(shared + BARRIERS_AT, turn.stage));
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Two lanes have two rows of a quad of columns between them, and trade so that each has one row.
INLINE float4 quad_of(const float *sums, const bool is_odd) {
  const float2 got = is_odd ? (float2)(sums[0], sums[2]) : (float2)(sums[1], sums[3]);
  float x = got.s0, y = got.s1;
  asm volatile("shfl.sync.bfly.b32 %0, %0, 4, 31, -1; shfl.sync.bfly.b32 %1, %1, 4, 31, -1;"
               : "+f"(x), "+f"(y));
  return is_odd ? (float4)(x, y, sums[1], sums[3]) : (float4)(sums[0], sums[2], x, y);
}

INLINE void store_tile(const Box box, EPILOGUE_PARAMETERS, global const float *row_scales, float *sums,
                       const Place place) {
  const uint item = get_local_id(0), is_odd = item / 4 % 2;
  const int column = place.column + item / 8 * 4, count = min((int)box.columns - column, 4);
#if ACTIVATED
  ROLLED
#else
  UNROLL
#endif
  for (int octet = 0; octet < TILE_N / 8; octet++) {
    const int row = place.row + 8 * octet + item % 4 * 2 + is_odd;
    float4 total = quad_of(sums, is_odd);
    if (row < box.rows && count > 0) {
      if (A_SCALED && !A_IN_BLOCKS) total *= row_scales[box.row + row];
      store_quad(EPILOGUE, box, box.batch + place.batch, box.row + row, box.column + column, count, total);
    }
    UNROLL for (int i = 0; i < SUM_COUNT - 4; i++) sums[i] = sums[i + 4];
  }
}

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void tensor_scaled(const Box box, const Stack a_stack, const Lines a_lines, const long all_steps,
                   global const uchar *a, global const float *restrict row_scales, global const uchar *b,
                   const Division division, global uchar *maps, global uint4 *partial,
                   global uint *counters, EPILOGUE_PARAMETERS) {
  const uint shared = shared_memory(), warp = get_local_id(0) / 32, lane = get_local_id(0) % 32;
  const int steps = all_steps;
  if (warp == 0) init_ring(shared + BARRIERS_AT, 2 + 32 * A_IN_BLOCKS, 4 * CONSUMERS);
  barrier(CLK_LOCAL_MEM_FENCE);

  if (warp >= 4 * CONSUMERS) {
    give_registers();
    if (warp % 4 == 0 && lane == 0) fetch_weights(box, division, steps, b, shared);
    if (warp % 4 == 1) {
      const ulong map = (ulong)(maps + get_group_id(0) * MAP_BYTES);
      write_map(map, shared + BARRIERS_AT + 512, a, a_lines, TILE_N, false);
      SYNC_WARP();
      if (lane == 0) acquire_map(map), fetch_rows(box, division, steps, a_stack, map, shared);
    }
    if (warp % 4 == 2 && A_IN_BLOCKS)
      fetch_row_scales(box, division, steps, a_lines.lines, row_scales, shared);
  } else {
    take_registers();
    Epilogue known = epilogue;
    known.dtype = OUT_DTYPE, known.activation = ACTIVATION;
    float total[SUM_COUNT], d[SETS][SUM_COUNT];
    Turn turn = {0, 0};
    FOR_TASKS(number, division) {
      const Task task = task_of(box, division, number, TILE_N, TILE_M, steps);
      UNROLL for (int i = 0; i < SETS * SUM_COUNT; i++) d[i / SUM_COUNT][i % SUM_COUNT] = 0;
      sum_tile(total, d, shared, task.steps, &turn);
      if (number < division.whole || add_splits(total, division, task, partial, counters))
        store_tile(box, known, HAS_ADDENDS ? addends : 0, BIASED ? bias : 0, out, row_scales, total,
                   task.place);
    }
  }
}
