// Reads A and B where they lie, straight into registers. A block of B is 4 k × 4 columns.
//
//   ROWS       of A, that a work-item reads
//   A_DTYPE, B_TRANSPOSED
//   A_TRANSPOSED, A_ALIGNED, B_ALIGNED   optional: constants in place of the run-time answers

#ifndef A_TRANSPOSED
#define A_TRANSPOSED a_stack.transposed
#define A_ALIGNED (a_stack.columns % 4 == 0)
#define B_ALIGNED (b_stack.columns % 4 == 0)
#endif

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

typedef struct {
  weight4 quads[4];
#if ZERO_POINTS
  float4 zero_points;
#endif
} Block;

#define PRODUCT box, a_stack, b_stack, a, b
#define PRODUCT_PARAMETERS                                                                  \
  const Box box, const Stack a_stack, const Stack b_stack, global const factor *restrict a, \
      global const weight *restrict b

// For rows that lie `gap` apart, and a quad of columns. All are counted within the box.
INLINE Reader open_reader(PRODUCT_PARAMETERS, const uint batch, const uint row, const uint gap,
                          const uint quad) {
  Reader r;
  a += matrix_of(a_stack, box.batch + batch) * a_stack.rows * a_stack.columns;
  UNROLL for (int i = 0; i < ROWS; i++)
    r.rows[i] = a + (box.row + min(row + i * gap, (uint)box.rows - 1)) *
                        (A_TRANSPOSED ? 1 : a_stack.columns);
  r.b = b + matrix_of(b_stack, box.batch + batch) * b_stack.rows * b_stack.columns;
  r.a_stride = A_TRANSPOSED ? a_stack.columns : 1;
  r.b_pitch = b_stack.columns;
  r.column = box.column + 4L * min(quad, ((uint)box.columns - 1) / 4);
  r.last_column = box.column + box.columns - 1;
  r.depth = B_TRANSPOSED ? b_stack.columns : b_stack.rows;
  r.a_aligned = A_ALIGNED && !A_TRANSPOSED;
  r.b_aligned = B_ALIGNED;
  return r;
}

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
#if ZERO_POINTS
  block.zero_points = fetch_zero_points(group_of(r->b, r->depth, r->column, k), r->column);
#endif
  UNROLL for (int i = 0; i < 4; i++) {
#if QUANTIZED
    global const weight4 *first = values_at(group_of(r->b, r->depth, r->column, k), r->column, k);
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
#if ZERO_POINTS
  UNROLL for (int i = 0; i < 4; i++) w[i] -= block.zero_points * (1 / DEFICIT);
#endif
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
