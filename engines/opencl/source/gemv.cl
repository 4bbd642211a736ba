// `gemv`: a few rows of A against B, which streams from memory straight into registers.
//
// A work-group sums ROWS × 64 outputs over one split of K. Each work-item has four columns and one
// of eight slices of the split, and takes it in blocks of 4 k × 4 columns. A step fetches BLOCKS of
// them before it uses any, to keep the memory busy. Neighbouring items read neighbouring bytes:
//
//   B is [K, N] or quantized      item = 16 · slice + quad
//   B is [N, K]                   item = 8 · quad + slice
//
// The slices meet in local memory. The splits meet in reduce_splits.cl, always in the same order.
//
//   ROWS       at most 8
//   BLOCKS     of a step; a work-item's lie in one group

#define QUADS 16
#define SLICES 8
#define STEP (4 * BLOCKS * SLICES)
#if GROUP_DEPTH && GROUP_DEPTH < STEP
#define SLICE_GAP (4 * BLOCKS)  // In k, between the blocks of two slices.
#define BLOCK_GAP 4             // And between two blocks of one slice.
#else
#define SLICE_GAP 4
#define BLOCK_GAP (4 * SLICES)
#endif

// A work-item's blocks from `k` on: all of a step if it is `whole`, or else those before `end`.
INLINE void take_step(float4 sums[ROWS], const Reader *r, const uint k, const uint end,
                      const bool whole) {
#if QUANTIZED
  const float4 scales = fetch_scales(group_of(r->b, r->depth, r->column, k), r->column) * DEFICIT;
  float4 into[ROWS];
  UNROLL for (int row = 0; row < ROWS; row++) into[row] = 0;
#else
  __private float4 *into = sums;
#endif
  if (whole) {
    Block blocks[BLOCKS];
    UNROLL for (int j = 0; j < BLOCKS; j++) blocks[j] = fetch_block(r, k, j * BLOCK_GAP, 4);
    UNROLL for (int j = 0; j < BLOCKS; j++) multiply(into, r, blocks[j], k, j * BLOCK_GAP, 4);
  } else {
    ROLLED for (uint at = k; at < min(end, k + BLOCKS * BLOCK_GAP); at += BLOCK_GAP)
      multiply(into, r, fetch_block(r, k, at - k, end - at), k, at - k, end - at);
  }
#if QUANTIZED
  UNROLL for (int row = 0; row < ROWS; row++) sums[row] += scales * into[row];
#endif
}

// `partial` is [splits, batches, rows, quads of columns]. `split` is a multiple of STEP.
kernel IN_GROUPS_OF(QUADS * SLICES)
void gemv(PRODUCT_PARAMETERS, const long split, global float4 *restrict partial) {
  local float4 slices[ROWS][SLICES][QUADS + 1];

  // Groups that read the same part of B are neighbours, so that it comes from memory once.
  const uint strips = (box.rows + ROWS - 1) / ROWS, quads = (box.columns + 3) / 4;
  const uint panels = (quads + QUADS - 1) / QUADS, group = get_group_id(0);
  const uint first_row = group % strips * ROWS, first_quad = group / strips % panels * QUADS;
  const uint layer = group / strips / panels, batches = box.batches, item = get_local_id(0);
  const uint quad = B_TRANSPOSED ? item / SLICES : item % QUADS;
  const uint slice = B_TRANSPOSED ? item % SLICES : item / QUADS;
  const Reader r = open_reader(PRODUCT, layer % batches, first_row, 1, first_quad + quad);

  float4 sums[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) sums[i] = 0;
  const uint start = layer / batches * split, end = min(start + split, (long)r.depth);
  uint k = start + slice * SLICE_GAP;
#if LONG_SUMS
  volatile float4 totals[ROWS] = {(float4)0};  // In memory, since registers are scarce.
#endif
  ROLLED for (; k + (BLOCKS - 1) * BLOCK_GAP + 4 <= end; k += STEP) {
    take_step(sums, &r, k, end, true);
#if LONG_SUMS
    if (k % (BLOCK_STEPS * SLICES) < STEP)
      UNROLL for (int i = 0; i < ROWS; i++) CARRY(float4, totals[i], sums[i]);
#endif
  }
  if (k < end) take_step(sums, &r, k, end, false);
#if LONG_SUMS
  UNROLL for (int i = 0; i < ROWS; i++) sums[i] += totals[i];
#endif

  UNROLL for (int i = 0; i < ROWS; i++) slices[i][slice][quad] = sums[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  const uint down = item / QUADS, across = item % QUADS;
  if (down >= ROWS || first_row + down >= box.rows || first_quad + across >= quads) return;
  float4 total = slices[down][0][across];
  UNROLL for (int i = 1; i < SLICES; i++) total += slices[down][i][across];
  partial[(layer * box.rows + first_row + down) * quads + first_quad + across] = total;
}
