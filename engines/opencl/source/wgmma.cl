// GEMM on Hopper's tensor cores. Each group stays on its multiprocessor and works through tiles.
//
//   copy engine ──▶ ring of stages ──▶ wgmma ──▶ registers ──▶ chunks ──▶ copy engine
//   (one work-item)   [A][B] × STAGES   (a warpgroup to 64 rows)
//
// A stage is 128 bytes of K. Groups cannot share their loads: OpenCL launches no clusters, even
// for a kernel that demands them.
//
//   TILE_M, TILE_N  outputs of a group. Below 64 rows, wgmma also multiplies rows that nobody reads
//   A_PLANES        1, or 3 for float32 as bfloat16 terms; then B has B_PLANES of them
//   TF32            operands are float32, which the copy engine rounds
//   WGMMA, SUMS     the instruction's text, and its list of register operands
//   A_ACROSS        A's lines run across K, and wgmma transposes them. Likewise B_ACROSS
//   CONVOLUTION     the whole warpgroup that fetches gathers A, and the copy engine loads only B

INLINE void load_lines(const uint to, const ulong map, const bool is_across, const int first,
                       const int count, const int step, const int matrix, const uint full) {
  if (!is_across) load_box(to, map, step * (TF32 ? 32 : 128), first, matrix, full);
  else UNROLL for (int i = 0; i < 256; i += 64)
    if (i < count) load_box(to + 128 * i, map, 2 * (first + i), 64 * step, matrix, full);
}

INLINE void fetch_tile(PRODUCT_PARAMETERS, const uint shared, const ulong maps, const Task task,
                       const uint warp, Turn *turn) {
  const int a_matrix = A_PLANES * matrix_of(a_stack, box.batch + task.place.batch);
  const int b_matrix = B_PLANES * matrix_of(b_stack, box.batch + task.place.batch);
  const int row = box.row + task.place.row, column = LANES * box.column + task.place.column;
#if CONVOLUTION
  const uint item = get_local_id(0) % 128;
  Corner corners[TILE_M / 16];
  UNROLL for (int i = 0; i < TILE_M / 16; i++)
    corners[i] = corner_of(PRODUCT, A_PLANES, task.place.row + item / 8 + 16 * i);
  Tap tap = tap_of(PRODUCT, 8 * task.first + item % 8);
#endif
  ROLLED for (int step = task.first; step < task.first + task.steps; step++, *turn = next(*turn)) {
    const uint full = full_of(shared + BARRIERS_AT, turn->stage);
    const uint at = shared + turn->stage * STAGE_BYTES;
    await_empty(shared + BARRIERS_AT, *turn);
    if (!CONVOLUTION || (warp % 4 == 0 && is_elected())) {
      expect_bytes(full, STAGE_BYTES - CONVOLUTION * B_AT);
      UNROLL for (int plane = 0; plane < A_PLANES; plane++) {
        if (!CONVOLUTION)
          load_lines(at + plane * A_BYTES, maps, A_ACROSS, row, TILE_M, step, a_matrix + plane, full);
        if (plane < B_PLANES)
          load_lines(at + B_AT + plane * B_BYTES, maps + MAP_BYTES, B_ACROSS, column, TILE_N, step,
                     b_matrix + plane, full);
      }
    }
#if CONVOLUTION
    UNROLL for (int i = 0; i < A_PLANES * TILE_M / 16; i++)
      gather(PRODUCT, at + in_chunk(item / 8, item % 8) + i * CHUNK_BYTES,
             corners[i % (TILE_M / 16)], tap, i / (TILE_M / 16));
    arrive_when_copied(full);
    tap = advanced(PRODUCT, tap, 8);
#endif
  }
}

// `all_maps` are those of A, of B and of the results.
kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void wgmma(PRODUCT_PARAMETERS, global const uchar *all_maps, const Division division,
           global uint4 *partial, global uint *counters, EPILOGUE_PARAMETERS) {
  const uint shared = shared_memory(), warp = warp_number();
  const ulong maps = (ulong)all_maps;
  init_ring(shared + BARRIERS_AT, 1 + 128 * CONVOLUTION, 128 * CONSUMERS / RELEASING);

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
    part d[TILE_N / 2];
    UNROLL for (int i = 0; i < TILE_N / 2; i++) d[i] = 0;
    if (DIRECT && is_elected()) acquire_map(maps + 2 * MAP_BYTES);
    SYNC_WARP();
    FOR_TASKS(number, division) {
      Task task = task_of(box, division, number, TILE_M, TILE_N, steps);
      task.place.row += warp * 16;
      multiply_tile(d, shared, warp, task.steps, &turn);
      if (warp * 16 >= TILE_M || task.place.row >= box.rows) continue;
      if (number >= division.whole && !add_splits(d, division, task, partial, counters)) continue;
#if DIRECT
      store_directly(box, EPILOGUE, chunks, maps + 2 * MAP_BYTES, d, task.place, &stored);
#else
      store_sums(PRODUCT, EPILOGUE, chunks, d, TILE_N / 2 / PER_CHUNK, TILE_N / 2 / PER_CHUNK,
                 task.place);
#endif
    }
    if (DIRECT) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
}
