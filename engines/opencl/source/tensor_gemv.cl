// `tensor_gemv`: what gemv.cl does, on the tensor cores of Ampere and later.
//
// Both operands are cut into bfloat16 terms in registers, as they stream by. A work-group takes
// a strip of A over a split of K, and each of its warps 64 columns. The weights are the
// instruction's left operand, so a strip can be as few as eight rows.
//
// Any order of k and of columns will do. Of a step, lane 4g + t has two blocks of k, for
// the quads g and g + 8, and for row g of each octet. Tile i has the i-th column of every quad.
//
//   ROWS               octets in a strip
//   A_TERMS, B_TERMS   that a value needs
//   PAIRED             B is 16-bit and [N, K], and both blocks of a column come in one load
//   WARPS

#define STEP 32
#define GAP (PAIRED ? 4 : 16)  // In k, between a lane's two blocks.

// Its values at two k, from `k` on.
INLINE float2 column_of(const Block block, const int column, const int k) {
  const float4 x = widen_weights(block.quads[B_TRANSPOSED ? column : k], 0);
  const float4 y = widen_weights(block.quads[B_TRANSPOSED ? column : k + 1], 0);
  if (B_TRANSPOSED) return k ? x.hi : x.lo;
  const float8 both = (float8)(x.s0, y.s0, x.s1, y.s1, x.s2, y.s2, x.s3, y.s3);
  const float4 near = column < 2 ? both.lo : both.hi;
  return column % 2 ? near.hi : near.lo;
}

typedef struct {
  Block blocks[2][2];  // By half of the step, and quad.
  float4 factors[2][ROWS];
} Step;

INLINE void fetch_step(__private Step *step, __private const Reader sides[2], const uint k,
                       const int left) {
#if PAIRED
  if (left >= 8)
    UNROLL for (int i = 0; i < 8; i++) {
      __private const Reader *r = sides + i / 4;
      global const weight *from = r->b + min(r->column + i % 4, r->last_column) * r->b_pitch + k;
      const uint4 both = load_from_run((global const uint4 *)from);
      step->blocks[0][i / 4].quads[i % 4] = both.lo;
      step->blocks[1][i / 4].quads[i % 4] = both.hi;
    }
  else
#endif
    UNROLL for (int i = 0; i < 4; i++)
      step->blocks[i % 2][i / 2] = fetch_block(sides + i / 2, k, i % 2 * GAP, left - i % 2 * GAP);
  UNROLL for (int i = 0; i < 2 * ROWS; i++)
    step->factors[i % 2][i / 2] = read_factors(sides, i / 2, k + i % 2 * GAP, left - i % 2 * GAP);
}

// Tensor cores truncate, so a step is summed apart, with the least terms first. The products that
// are left out are below 2^-23 of the whole.
INLINE void multiply_step(float4 sums[ROWS][4], __private const Step *step) {
  Cut x[ROWS][4];
  UNROLL for (int i = 0; i < 4 * ROWS; i++) {
    const float4 factors = step->factors[i % 4 / 2][i / 4];
    x[i / 4][i % 4] = cut(i % 2 ? factors.hi : factors.lo, A_TERMS);
  }
  UNROLL for (int tile = 0; tile < 4; tile++) {
    Cut w[8];
    UNROLL for (int i = 0; i < 8; i++)
      w[i] = cut(column_of(step->blocks[i / 4][i % 2], tile, i & 2), B_TERMS);
    UNROLL for (int octet = 0; octet < ROWS; octet++) {
      float4 own = 0;
      UNROLL for (int order = 2; order >= 0; order--)
        UNROLL for (int j = 0; j < B_TERMS; j++)
          UNROLL for (int i = 0; i < 4; i += 2) {
            if (order < j || order - j >= A_TERMS) continue;
            __private const Cut *left = w + 2 * i, *right = x[octet] + i;
            const uint4 weights =
                (uint4)(left[0].terms[j], left[1].terms[j], left[2].terms[j], left[3].terms[j]);
            const uint2 factors = (uint2)(right[0].terms[order - j], right[1].terms[order - j]);
            own = multiply_tile(own, weights, factors);
          }
      sums[octet][tile] += own;
    }
  }
}

// The reader's first row, in ordinary float32.
INLINE float4 sum_plainly(const Reader r, const uint start, const uint end) {
  float4 sums[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) sums[i] = 0;
  float4 total = 0;
  ROLLED for (uint k = start; k < end; k += 4) {
    multiply(sums, &r, fetch_block(&r, k, 0, end - k), k, 0, end - k);
    if (k % BLOCK_STEPS == 0) CARRY(float4, total, sums[0]);
  }
  return total + sums[0];
}

// `partial` is [splits, batches, rows, quads of columns]. `split` is a multiple of STEP.
kernel void tensor_gemv(PRODUCT_PARAMETERS, const long split, global float4 *restrict partial) {
  // Groups that read the same part of B are neighbours, so that it comes from memory once.
  const uint strips = (box.rows + 8 * ROWS - 1) / (8 * ROWS), quads = (box.columns + 3) / 4;
  const uint across = (quads + 16 * WARPS - 1) / (16 * WARPS), group = get_group_id(0);
  const uint warp = get_local_id(0) / 32, g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
  const uint first_row = group % strips * 8 * ROWS, layer = group / strips / across;
  const uint first_quad = (group / strips % across * WARPS + warp) * 16 + g;
  const uint batch = layer % (uint)box.batches, start = layer / (uint)box.batches * split;
  const Reader sides[2] = {open_reader(PRODUCT, batch, first_row + g, 8, first_quad),
                           open_reader(PRODUCT, batch, first_row + g, 8, first_quad + 8)};
  const uint end = min(start + split, (long)sides[0].depth);

  float4 sums[ROWS][4];
  UNROLL for (int i = 0; i < 4 * ROWS; i++) sums[i / 4][i % 4] = 0;
#if LONG_SUMS
  volatile float4 totals[4 * ROWS] = {(float4)0};  // In memory, since registers are scarce.
#endif
  ROLLED for (uint k = start; k < end; k += STEP) {
    Step step;
    const uint own = k + t * (PAIRED ? 8 : 4);
    if (k + STEP <= end) fetch_step(&step, sides, own, STEP);
    else fetch_step(&step, sides, own, end - own);
    multiply_step(sums, &step);
#if LONG_SUMS
    if (k % (BLOCK_STEPS * STEP) == 0)
      UNROLL for (int i = 0; i < 4 * ROWS; i++) CARRY(float4, totals[i], sums[i / 4][i % 4]);
#endif
  }
#if LONG_SUMS
  UNROLL for (int i = 0; i < 4 * ROWS; i++) sums[i / 4][i % 4] += totals[i];
#endif

  // Infinity, NaN and values too large to be scaled up all end as sums that are not finite.
  // Those are taken again.
#define ROW_OF(i) (first_row + (i) / 4 * 8 + 2 * t + (i) % 2)
#define QUAD_OF(i) (first_quad + (i) % 4 / 2 * 8)
  partial += layer * box.rows * quads;
  uint spoiled = 0;
  UNROLL for (int i = 0; i < 4 * ROWS; i++) {
    const float4 x = quad_of_sums(sums[i / 4], i % 4) * (1 / SCALE(A_TERMS) / SCALE(B_TERMS));
    if (ROW_OF(i) >= box.rows || QUAD_OF(i) >= quads) continue;
    partial[(long)ROW_OF(i) * quads + QUAD_OF(i)] = x;
    spoiled |= !all(isfinite(x)) << i;
  }
  ROLLED for (int i = 0; spoiled >> i; i++)
    if (spoiled >> i & 1)
      partial[(long)ROW_OF(i) * quads + QUAD_OF(i)] =
          sum_plainly(open_reader(PRODUCT, batch, ROW_OF(i), 0, QUAD_OF(i)), start, end);
}
