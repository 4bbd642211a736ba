// GEMM on Hopper's tensor cores. Each group stays on its multiprocessor and works through tiles.
//
//   copy engine ──▶ ring of stages ──▶ wgmma ──▶ registers ──▶ chunks ──▶ copy engine
//   (one work-item)   [A][B] × STAGES   (a warpgroup to 64 rows)
//
// A stage is 128 bytes of K. Groups cannot share their loads: OpenCL launches no clusters, even
// for a kernel that demands them.
//
//   TILE_M, TILE_N  outputs of a group. Below 64 rows, wgmma also multiplies rows that nobody reads
//   IN_TURNS        each of two warpgroups takes every other tile whole, and stores it while the
//                   other multiplies. Otherwise they share each tile
//   SPLITS          A is float32, of which a stage has two boxes, and is split into bfloat16 terms
//                   in registers. B has B_PLANES of such terms
//   TF32            operands are float32, which the copy engine rounds
//   WGMMA, SUMS     the instruction's text, and its list of register operands
//   A_ACROSS        A's lines run across K, and wgmma transposes them. Likewise B_ACROSS
//   CONVOLUTION     the whole warpgroup that fetches gathers A, and the copy engine loads only B

// The copy engine takes longer to pad a box than to fill it. So a box has 64 lines, or all that
// there are, and only those with some of a tile's `count` lines are loaded.
INLINE void load_lines(const uint to, const ulong map, const bool is_across, const int first,
                       const int count, const int step, const int matrix, const uint full) {
  UNROLL for (int i = 0; i < 256; i += 64)
    if (i == 0 || i < count)
      load_box(to + 128 * i, map, is_across ? 2 * (first + i) : step * (TF32 ? 32 : 128),
               is_across ? 64 * step : first + i, matrix, full);
}

INLINE uint bytes_of_lines(const Lines lines, const bool is_across, const int tile, const int count) {
  return 128 * (is_across ? 64 : min(min(tile, 64), (int)lines.lines)) * ((count + 63) / 64);
}

INLINE void fetch_tile(PRODUCT_PARAMETERS, const uint shared, const ulong maps, const Task task,
                       const uint warp, Turn *turn) {
  const int a_matrix = matrix_of(a_stack, box.batch + task.place.batch);
  const int b_matrix = B_PLANES * matrix_of(b_stack, box.batch + task.place.batch);
  const int row = box.row + task.place.row, column = LANES * box.column + task.place.column;
  const int rows = min(TILE_M, (int)box.rows - task.place.row);
  const int columns = min((long)TILE_N, LANES * box.columns - task.place.column);
  const uint bytes = !CONVOLUTION * A_BOXES * bytes_of_lines(a_lines, A_ACROSS, TILE_M, rows) +
                     B_PLANES * bytes_of_lines(b_lines, B_ACROSS, TILE_N, columns);
#if CONVOLUTION
  const uint item = get_local_id(0) % 128;
  Corner corners[TILE_M / 16];
  UNROLL for (int i = 0; i < TILE_M / 16; i++)
    corners[i] = corner_of(PRODUCT, task.place.row + item / 8 + 16 * i);
  Tap tap = tap_of(PRODUCT, 8 * A_BOXES * task.first + item % 8);
#endif
  ROLLED for (int step = task.first; step < task.first + task.steps; step++, *turn = next(*turn)) {
    const uint full = full_of(shared + BARRIERS_AT, turn->stage);
    const uint at = shared + turn->stage * STAGE_BYTES;
    await_empty(shared + BARRIERS_AT, *turn);
    if (!CONVOLUTION || (warp % 4 == 0 && is_elected())) {
      expect_bytes(full, bytes);
      UNROLL for (int i = 0; i < !CONVOLUTION * A_BOXES; i++)
        load_lines(at + i * A_BYTES, maps, A_ACROSS, row, rows, A_BOXES * step + i, a_matrix, full);
      UNROLL for (int plane = 0; plane < B_PLANES; plane++)
        load_lines(at + B_AT + plane * B_BYTES, maps + MAP_BYTES, B_ACROSS, column, columns, step,
                   b_matrix + plane, full);
    }
#if CONVOLUTION
    UNROLL for (int to = 0; to < B_AT; to += A_BYTES, tap = advanced(PRODUCT, tap, 8))
      UNROLL for (int i = 0; i < TILE_M / 16; i++)
        gather(PRODUCT, at + to + in_chunk(item / 8, item % 8) + i * CHUNK_BYTES, corners[i], tap);
    arrive_when_copied(full);
#endif
  }
}

#if SPLITS
// Whether a lane's sums within the box are finite. If not, some terms may not have stood for A.
INLINE bool are_finite(const Box box, const part *d, const Place place) {
  const int lane = get_local_id(0) % 32, rows = box.rows - place.row - lane / 4;
  const int columns = LANES * box.columns - place.column - lane % 4 * 2;
  float zero = 0;
  UNROLL for (int i = 0; i < SUM_COUNT; i++)
    if (i / 2 % 2 * 8 < rows && i / 4 * 8 + i % 2 < columns) zero += d[i] * 0;
  return zero == 0;
}
#endif

// `all_maps` are those of A, of B and of the results.
kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void wgmma(PRODUCT_PARAMETERS, global const uchar *all_maps, const Division division,
           global uint4 *partial, global uint *counters, global int *unsplittable, EPILOGUE_PARAMETERS) {
  const uint shared = shared_memory(), warp = warp_number();
  const ulong maps = (ulong)all_maps;
  init_ring(shared + BARRIERS_AT, 1 + 128 * CONVOLUTION, 128 * CONSUMERS / STRIPS / RELEASING);

  const int steps = (line_bytes + 127) / 128;
  Turn turn = {0, 0};
  if (warp >= 4 * CONSUMERS) {
    give_registers();
    if (CONVOLUTION || (warp == 4 * CONSUMERS && is_elected())) {
      if (!CONVOLUTION) acquire_map(maps);
      if (!CONVOLUTION || (warp % 4 == 0 && is_elected())) acquire_map(maps + MAP_BYTES);
      FOR_TASKS(number, division) {
        const Task task = task_of(box, division, number, TILE_M, TILE_N, steps);
        fetch_tile(PRODUCT, shared, maps, task, warp, &turn);
      }
      await_end(shared + BARRIERS_AT, turn);
    }
  } else {
    take_registers();
    const uint chunks = shared + CHUNKS_AT + warp * CHUNKS * CHUNK_BYTES;
    uint stored = 0;
    part sums[STRIPS * SUM_COUNT];
    UNROLL for (int i = 0; i < STRIPS * SUM_COUNT; i++) sums[i] = 0;
    if (DIRECT && is_elected()) acquire_map(maps + 2 * MAP_BYTES);
    SYNC_WARP();
    if (warp / 4 == CONSUMERS - 1) pass_tensor_cores(warp);
    bool is_own = warp >= 4;
    FOR_TASKS(number, division) {
      const Task task = task_of(box, division, number, TILE_M, TILE_N, steps);
      if (IN_TURNS && !(is_own = !is_own)) {
        turn = skipping(turn, task.steps);
        continue;
      }
      sum_tile(sums, shared, warp, task.steps, &turn);
      UNROLL for (int i = 0; i < STRIPS; i++) {
        const uint strip = IN_TURNS ? 4 * i + warp % 4 : warp;
        const Place place = {task.place.batch, task.place.row + 16 * strip, task.place.column};
        part *d = sums + i * SUM_COUNT;
        if (16 * strip >= TILE_M || place.row >= box.rows) continue;
#if SPLITS
        if (!are_finite(box, d, place)) *unsplittable = 1;
#endif
        if (number >= division.whole && !add_splits(d, division, task, strip, partial, counters)) continue;
#if DIRECT
        store_directly(box, EPILOGUE, chunks, maps + 2 * MAP_BYTES, d, place, &stored);
#else
        store_sums(PRODUCT, EPILOGUE, chunks, d, SUM_COUNT / PER_CHUNK, SUM_COUNT / PER_CHUNK, place);
#endif
      }
    }
    if (DIRECT) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
}
