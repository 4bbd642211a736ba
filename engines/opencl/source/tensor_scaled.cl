// `tensor_scaled`: A against a narrow B on Hopper's tensor cores, in one launch.
//
// wgmma takes its left operand from registers, where weights can be widened. So it computes the
// transposed product: a warpgroup's 64 "rows" are a panel of B, and its "columns" are rows of A.
// Groups are persistent, as in wgmma.cl.
//
//   TILE_M, TILE_N   the columns and the rows of a group's outputs
//   A_PLANES         1, or 3 for float32 as bfloat16 terms
//   A_SCALED         A has scales for each row, and with A_IN_BLOCKS also for each step
//   IN_QUADS         the rows of the result are whole quads
//   OUT_DTYPE, ACTIVATION, BIASED, HAS_ADDENDS   so that the epilogue's switches fold away

#define FOR_STEPS(step, task, turn)                                                           \
  ROLLED for (int step = task.first; step < task.first + task.steps; step++, turn = next(turn))

// Panels past the edge repeat the last.
INLINE void fetch_tiles(const Box box, const Division division, const int steps, const Stack a_stack,
                        const ulong map, global const uchar *b, const uint shared) {
  const uint barriers = shared + BARRIERS_AT, last = (box.column + box.columns - 1) / PANEL;
  const uint height = min((long)TILE_N, a_stack.transposed ? a_stack.columns : a_stack.rows);
  Turn turn = {0, 0};
  acquire_map(map);
  FOR_TASKS(number, division) {
    const Task task = task_of(box, division, number, TILE_N, TILE_M, steps);
    const uint panel = ((uint)box.column + task.place.column) / PANEL;
    const int matrix = A_PLANES * matrix_of(a_stack, box.batch + task.place.batch);
    FOR_STEPS(step, task, turn) {
      const uint full = full_of(barriers, turn.stage), at = shared + turn.stage * STAGE_BYTES;
      await_empty(barriers, turn);
      expect_bytes(full, A_PLANES * BOXES * 128 * height + CONSUMERS * BLOCK_BYTES);
      UNROLL for (uint i = 0; i < CONSUMERS; i++) {
        const ulong block = min(panel + i, last) * steps + step;
        load_bytes(at + BLOCKS_AT + i * BLOCK_BYTES, b + block * BLOCK_BYTES, BLOCK_BYTES, full);
      }
      UNROLL for (int i = 0; i < A_PLANES * BOXES; i++)
        load_box(at + i * BOX_BYTES, map, (step * BOXES + i % BOXES) * 128, box.row + task.place.row,
                 matrix + i / BOXES, full);
    }
  }
  await_end(barriers, turn);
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

INLINE void store_tile(Box box, EPILOGUE_PARAMETERS, global const float *row_scales, float *sums,
                       const Place place) {
  if (IN_QUADS) box.columns &= ~3L;  // So that the compiler knows it.
  const uint item = get_local_id(0), is_odd = item / 4 % 2, rows = box.rows;
  const int column = (place.column / 4 + item / 8) * 4, left = (int)box.columns - column;
  if (A_SCALED && !A_IN_BLOCKS)
    UNROLL for (int i = 0; i < SUM_COUNT; i++)
      sums[i] *= (row_scales + box.row)[min(place.row + i / 4 * 8 + item % 4 * 2 + i % 2, rows - 1)];
#if ACTIVATED || !IN_QUADS
  ROLLED
#else
  UNROLL
#endif
  for (int octet = 0; octet < TILE_N / 8; octet++) {
    const uint row = place.row + 8 * octet + item % 4 * 2 + is_odd;
    const float4 total = quad_of(sums, is_odd);
    if (row < rows && left > 0)
      store_quad(EPILOGUE, box, box.batch + place.batch, box.row + row, box.column + column,
                 IN_QUADS ? 4 : left, total);
    UNROLL for (int i = 0; i < SUM_COUNT - 4; i++) sums[i] = sums[i + 4];
  }
}

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void tensor_scaled(const Box box, const Stack a_stack, const long all_steps,
                   global const float *restrict row_scales, global const uchar *b,
                   global const uchar *map, const Division division, global uint4 *partial,
                   global uint *counters, EPILOGUE_PARAMETERS) {
  const uint shared = shared_memory(), warp = warp_number();
  const int steps = all_steps;
  init_ring(shared + BARRIERS_AT, 1 + 32 * A_IN_BLOCKS, 4 * CONSUMERS);

  if (warp >= 4 * CONSUMERS) {
    give_registers();
    if (warp % 4 == 0 && is_elected()) fetch_tiles(box, division, steps, a_stack, (ulong)map, b, shared);
    if (warp % 4 == 1 && A_IN_BLOCKS)
      fetch_row_scales(box, division, steps, a_stack.rows, row_scales, shared);
  } else {
    take_registers();
    if (warp / 4 == CONSUMERS - 1) pass_tensor_cores(warp);
    Epilogue known = epilogue;
    known.dtype = OUT_DTYPE, known.activation = ACTIVATION;
    float total[SUM_COUNT], d[SETS][SUM_COUNT];
    Turn turn = {0, 0};
    FOR_TASKS(number, division) {
      const Task task = task_of(box, division, number, TILE_N, TILE_M, steps);
      UNROLL for (int i = 0; i < SETS * SUM_COUNT; i++) d[i / SUM_COUNT][i % SUM_COUNT] = 0;
      sum_tile(total, d, shared, warp, task.steps, &turn);
      if (number < division.whole || add_splits(total, division, task, warp, partial, counters))
        store_tile(box, known, HAS_ADDENDS ? addends : 0, BIASED ? bias : 0, out, row_scales, total,
                   task.place);
    }
  }
}
