// `gemv`: a few rows of A against B, which streams from memory straight into registers.
//
// A work-group sums ROWS × 64 outputs over one span of K. Each work-item has four columns and one
// of eight slices of the span, and takes it in blocks of 4 k × 4 columns. A step fetches BLOCKS of
// them before it uses any, to keep the memory busy. Neighbouring items read neighbouring bytes:
//
//   B is [K, N] or quantized      item = 16 · slice + quad
//   B is [N, K]                   item = 8 · quad + slice
//
// The slices meet in local memory. The spans meet in add_spans.cl, always in the same order.
//
//   ROWS       at most 8
//   BLOCKS     of a step; for INT4 they are one group
//   A_DTYPE, B_TRANSPOSED
//   A_TRANSPOSED, A_ALIGNED, B_ALIGNED   optional: constants in place of the run-time answers

#ifndef A_TRANSPOSED
#define A_TRANSPOSED a_stack.transposed
#define A_ALIGNED (a_stack.columns % 4 == 0)
#define B_ALIGNED (b_stack.columns % 4 == 0)
#endif

#define QUADS 16
#define SLICES 8
#define STEP (4 * BLOCKS * SLICES)
#define SLICE_GAP (WEIGHTS == INT4 ? 4 * BLOCKS : 4)  // In k, between the blocks of two slices.
#define BLOCK_GAP (WEIGHTS == INT4 ? 4 : 4 * SLICES)  // And between two blocks of one slice.

#if A_DTYPE == FLOAT32
typedef float factor;
typedef float4 factor4;
#define WIDEN_FACTORS(x) (x)
#else
typedef ushort factor;
typedef ushort4 factor4;
#define WIDEN_FACTORS(x) widen_halves(x, A_DTYPE)
#endif

// What a work-item reads. Rows and columns past the edge repeat the last: their sums are not used.
typedef struct {
  global const factor *rows[ROWS];
  global const weight *b;
  long a_stride, b_pitch, column, last_column;
  uint depth;
  bool a_aligned, b_aligned;
} Reader;

typedef struct { weight4 quads[4]; } Block;

// In each of these, `left` is how much of K there is from `k` on.
INLINE float4 read_factors(const Reader *r, const int row, const uint k, const int left) {
  global const factor *from = r->rows[row] + k * r->a_stride;
  if (r->a_aligned && left >= 4) return WIDEN_FACTORS(*(global const factor4 *)from);
  union { factor4 all; factor lane[4]; } x;
  UNROLL for (int i = 0; i < 4; i++) x.lane[i] = i < left ? from[i * r->a_stride] : 0;
  return WIDEN_FACTORS(x.all);
}

// The block that lies `ahead` of a step's first, which is at `k`.
INLINE Block fetch_block(const Reader *r, const uint k, const int ahead, const int left) {
  Block block;
  UNROLL for (int i = 0; i < 4; i++) {
#if QUANTIZED
    global const weight4 *first = integers_at(group_of(r->b, r->depth, r->column, k), r->column, k);
    const int row = (ahead + i) / ROW_DEPTH;
    block.quads[i] = i - i % ROW_DEPTH < left ? first[row * (PANEL / 4)] : 0;
#elif B_TRANSPOSED
    global const weight *from = r->b + min(r->column + i, r->last_column) * r->b_pitch + k + ahead;
    block.quads[i] = FETCH_WEIGHTS(from, left, r->b_aligned);
#else
    global const weight *from = r->b + k * r->b_pitch + r->column + (ahead + i) * r->b_pitch;
    const int count = i >= left ? 0 : r->b_aligned ? 4 : r->b_pitch - r->column;
    block.quads[i] = FETCH_WEIGHTS(from, count, r->b_aligned);
#endif
  }
  return block;
}

INLINE void multiply(float4 sums[ROWS], const Reader *r, const Block block, const uint k,
                     const int ahead, const int left) {
  float4 w[4];
  UNROLL for (int i = 0; i < 4; i++) w[i] = widen_weights(block.quads[i], ahead + i);
  UNROLL for (int row = 0; row < ROWS; row++) {
    const float4 x = read_factors(r, row, k + ahead, left);
#if B_TRANSPOSED
    sums[row] += x.s0 * (float4)(w[0].s0, w[1].s0, w[2].s0, w[3].s0);
    sums[row] += x.s1 * (float4)(w[0].s1, w[1].s1, w[2].s1, w[3].s1);
    sums[row] += x.s2 * (float4)(w[0].s2, w[1].s2, w[2].s2, w[3].s2);
    sums[row] += x.s3 * (float4)(w[0].s3, w[1].s3, w[2].s3, w[3].s3);
#else
    sums[row] += x.s0 * w[0];
    sums[row] += x.s1 * w[1];
    sums[row] += x.s2 * w[2];
    sums[row] += x.s3 * w[3];
#endif
  }
}

// A work-item's blocks from `k` on: all of a step if it is `whole`, or else those before `end`.
INLINE void take_step(float4 sums[ROWS], const Reader *r, const uint k, const uint end,
                      const bool whole) {
#if QUANTIZED
  const float4 scales = fetch_scales(group_of(r->b, r->depth, r->column, k), r->column);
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

// `partial` is [spans, batches, rows, quads of columns]. `span` is a multiple of STEP.
kernel __attribute__((reqd_work_group_size(QUADS * SLICES, 1, 1)))
void gemv(const Box box, const Stack a_stack, const Stack b_stack, const long span,
          global const factor *restrict a, global const weight *restrict b,
          global float4 *restrict partial) {
  local float4 slices[ROWS][SLICES][QUADS + 1];

  // Groups that read the same part of B are neighbours, so that it comes from memory once.
  const uint strips = (box.rows + ROWS - 1) / ROWS, quads = (box.columns + 3) / 4;
  const uint panels = (quads + QUADS - 1) / QUADS, group = get_group_id(0);
  const uint first_row = group % strips * ROWS, first_quad = group / strips % panels * QUADS;
  const uint layer = group / strips / panels, batches = box.batches, item = get_local_id(0);
  const uint quad = B_TRANSPOSED ? item / SLICES : item % QUADS;
  const uint slice = B_TRANSPOSED ? item % SLICES : item / QUADS;
  const long batch = box.batch + layer % batches;

  Reader r;
  a += matrix_of(a_stack, batch) * a_stack.rows * a_stack.columns;
  UNROLL for (int i = 0; i < ROWS; i++)
    r.rows[i] = a + (box.row + min(first_row + i, (uint)box.rows - 1)) *
                        (A_TRANSPOSED ? 1 : a_stack.columns);
  r.b = b + matrix_of(b_stack, batch) * b_stack.rows * b_stack.columns;
  r.a_stride = A_TRANSPOSED ? a_stack.columns : 1;
  r.b_pitch = b_stack.columns;
  r.column = box.column + 4L * min(first_quad + quad, quads - 1);
  r.last_column = box.column + box.columns - 1;
  r.depth = B_TRANSPOSED ? b_stack.columns : b_stack.rows;
  r.a_aligned = A_ALIGNED && !A_TRANSPOSED;
  r.b_aligned = B_ALIGNED;

  float4 sums[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) sums[i] = 0;
  const uint start = layer / batches * span, end = min(start + span, (long)r.depth);
  uint k = start + slice * SLICE_GAP;
  ROLLED for (; k + (BLOCKS - 1) * BLOCK_GAP + 4 <= end; k += STEP)
    take_step(sums, &r, k, end, true);
  if (k < end) take_step(sums, &r, k, end, false);

  UNROLL for (int i = 0; i < ROWS; i++) slices[i][slice][quad] = sums[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  const uint down = item / QUADS, across = item % QUADS;
  if (down >= ROWS || first_row + down >= box.rows || first_quad + across >= quads) return;
  float4 total = slices[down][0][across];
  UNROLL for (int i = 1; i < SLICES; i++) total += slices[down][i][across];
  partial[(layer * box.rows + first_row + down) * quads + first_quad + across] = total;
}
