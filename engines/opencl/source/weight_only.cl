// `weight_only`: A against a narrow B in one launch, on the tensor cores of Ampere and later.
//
// B's values are exact as bfloat16s, and so are the terms of A. A work-group takes a strip of A and
// one panel of B. Its warps take the steps of 32 k in turn, and their sums meet in local memory.
// Steps go straight into registers: a warp multiplies one batch of them while the next is on its
// way. A deeper ring would gain nothing, since NVIDIA's compiler waits for all such loads at once.
//
// The weights are the instruction's left operand, so a strip can be as few as eight rows. Any order
// of k and of columns will do, so each lane takes what it can load at once: lane 4g + t has quarter
// t of a step, for two quads of columns and for row g of each octet. Tile i has the i-th column of
// every quad.
//
//   OCTETS    of rows in a strip
//   ALIGNED   A lies in rows, of whole quarters
//   WARPS     the most that a work-group has
//   A_DTYPE, TERMS, BATCH

#define STEP 32
#define QUADS (PANEL / 4)
#define OCTET_QUADS (8 * QUADS)
#define QUAD_OF(g, side) (WEIGHTS == INT4 ? (g) + 8 * (side) : 2 * (g) + (side))

#if A_DTYPE == FLOAT32
typedef float factor;
typedef float8 Quarter;
#define WIDEN(x) (x)
#else
typedef ushort factor;
typedef uint4 Quarter;
#define WIDEN(x) (A_DTYPE == FLOAT16 ? from_float16(x) : from_bfloat16(x))
#endif

// A lane's part, as it was loaded. Arrays of two have one for each side, which is one of its quads.
typedef struct {
#if WEIGHTS == INT4
  uint4 words[2];
  uint2 scales[2];
#else
  uint2 rows[8];
  float4 scales[2], zero_points[2];
#endif
  Quarter factors[OCTETS];
} Step;

typedef struct {
  global const factor *rows[OCTETS];
  global const uchar *panel;
  long stride;  // Of A, along K.
  uint depth;
} Strip;

INLINE Quarter fetch_factors(const Strip *strip, const int octet, const uint k) {
  global const factor *row = strip->rows[octet];
#if ALIGNED
  return k < strip->depth ? *(global const Quarter *)(row + k) : 0;
#else
  union { Quarter all; factor lane[8]; } x;
  UNROLL for (int i = 0; i < 8; i++)
    x.lane[i] = k + i < strip->depth ? row[(k + i) * strip->stride] : 0;
  return x.all;
#endif
}

// The quarter at `k`. Past the end of K, A is zeros and B repeats what came last.
INLINE void fetch_step(__private Step *step, const Strip *strip, const uint k) {
  const uint g = get_local_id(0) % 32 / 4, last = strip->depth - 1, first = min(k, last & ~7);
  global const uchar *group = group_of(strip->panel, strip->depth, 0, first);
#if WEIGHTS == INT4
  UNROLL for (int side = 0; side < 2; side++) {
    step->words[side] = *values_at(group, 4 * QUAD_OF(g, side), first);
    step->scales[side] = ((global const uint2 *)group)[QUAD_OF(g, side)];
  }
#else
  global const uint2 *rows = (global const uint2 *)values_at(group, 8 * g, first);
  UNROLL for (uint i = 0; i < 8; i++)
    step->rows[i] = rows[(ALIGNED ? i : min(i, last - first)) * (PANEL / 8)];
  UNROLL for (int side = 0; side < 2; side++) {
    step->scales[side] = fetch_scales(group, 4 * QUAD_OF(g, side));
    step->zero_points[side] = fetch_zero_points(group, 4 * QUAD_OF(g, side));
  }
#endif
  UNROLL for (int i = 0; i < OCTETS; i++) step->factors[i] = fetch_factors(strip, i, k);
}

#define LANE(x, i) ((i) == 0 ? (x).s0 : (i) == 1 ? (x).s1 : (i) == 2 ? (x).s2 : (x).s3)

// A quarter is four pairs, of the weights that widen most cheaply together.
#define FIRST_OF(place) (WEIGHTS == INT4 ? (place) : 2 * (place))
#define SECOND_OF(place) (WEIGHTS == INT4 ? (place) + 4 : 2 * (place) + 1)

INLINE pair weights_of(__private const Step *step, const int side, const int tile,
                       const int place) {
#if WEIGHTS == INT4
  return widen_nibbles(LANE(step->words[side], tile) >> 4 * place);
#else
  const uint2 upper = step->rows[FIRST_OF(place)], lower = step->rows[SECOND_OF(place)];
  const uint x = side ? upper.s1 : upper.s0, y = side ? lower.s1 : lower.s0;
  const pair values = widen_bytes(pick_bytes(x, y, 0xc480 + tile * 0x1111));
  return ZERO_POINTS ? add_pairs(values, both(-LANE(step->zero_points[side], tile))) : values;
#endif
}

INLINE float scale_of(__private const Step *step, const int side, const int tile) {
#if WEIGHTS == INT4
  const uint both = tile < 2 ? step->scales[side].s0 : step->scales[side].s1;
  return as_float(tile % 2 ? both & 0xffff0000 : both << 16);
#else
  return LANE(step->scales[side], tile);
#endif
}

INLINE Cut factors_of(const Quarter x, const int place) {
  const int first = FIRST_OF(place), second = SECOND_OF(place);
#if A_DTYPE == FLOAT32
  const float4 low = first < 4 ? x.lo : x.hi, high = second < 4 ? x.lo : x.hi;
  return cut((float2)(LANE(low, first % 4), LANE(high, second % 4)), TERMS);
#else
  const uint low = LANE(x, first / 2), high = LANE(x, second / 2);
  const pair chosen = WEIGHTS == INT4 ? pick_bytes(low, high, place % 2 ? 0x7632 : 0x5410) : low;
  const Cut whole = {{chosen}};
  return TERMS == 1 ? whole : cut(vload_half2(0, (const half *)&chosen), TERMS);
#endif
}

// Tensor cores truncate, so a step is summed apart, with the least terms first. The tiles take
// turns, since each instruction waits for the last that had its sums.
INLINE void multiply_step(float4 sums[OCTETS][4], __private const Step *step) {
  uint4 weights[2][4];  // By half of the quarter, and tile.
  UNROLL for (int place = 0; place < 4; place += 2)
    UNROLL for (int tile = 0; tile < 4; tile++)
      weights[place / 2][tile] =
          (uint4)(weights_of(step, 0, tile, place), weights_of(step, 1, tile, place),
                  weights_of(step, 0, tile, place + 1), weights_of(step, 1, tile, place + 1));
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    Cut x[4];
    UNROLL for (int place = 0; place < 4; place++)
      x[place] = factors_of(step->factors[octet], place);
    float4 own[4] = {0, 0, 0, 0};
    UNROLL for (int term = TERMS - 1; term >= 0; term--)
      UNROLL for (int i = 0; i < 8; i++) {
        const uint2 factors = (uint2)(x[i / 4 * 2].terms[term], x[i / 4 * 2 + 1].terms[term]);
        own[i % 4] = multiply_tile(own[i % 4], weights[i / 4][i % 4], factors);
      }
    UNROLL for (int tile = 0; tile < 4; tile++)
      sums[octet][tile] +=
          (float2)(scale_of(step, 0, tile), scale_of(step, 1, tile)).s0011 * own[tile];
  }
}

// One row against one quad, in ordinary float32.
INLINE float4 sum_plainly(const Strip *strip, global const factor *row, const uint quad) {
  float4 sums = 0, total = 0;
  ROLLED for (uint k = 0; k < strip->depth; k++) {
    sums += WIDEN(row[k * strip->stride]) *
            scaled_weights(fetch_scaled(strip->panel, strip->depth, 4 * quad, k));
    if (k % BLOCK_STEPS == 0) CARRY(float4, total, sums);
  }
  return total + sums;
}

kernel void weight_only(const Box box, const Stack a_stack, global const factor *restrict a,
                        global const uchar *restrict b, EPILOGUE_PARAMETERS) {
  local float4 shares[WARPS][OCTET_QUADS], finished[OCTETS * OCTET_QUADS];

  // Groups that read the same part of B are neighbours, so that it comes from memory once.
  const uint strips = (box.rows + 8 * OCTETS - 1) / (8 * OCTETS), group = get_group_id(0);
  const uint panels = (box.columns + PANEL - 1) / PANEL, first_row = group % strips * 8 * OCTETS;
  const uint first_column = group / strips % panels * PANEL, batch = group / strips / panels;
  const uint threads = get_local_size(0), item = get_local_id(0);
  const uint warp = item / 32, g = item % 32 / 4, t = item % 4;
  const long pitch = a_stack.transposed ? 1 : a_stack.columns;
  a += matrix_of(a_stack, box.batch + batch) * a_stack.rows * a_stack.columns + box.row * pitch;
  Strip strip;
  strip.depth = a_stack.transposed ? a_stack.rows : a_stack.columns;
  strip.stride = a_stack.transposed ? a_stack.columns : 1;
  strip.panel = group_of(b, strip.depth, box.column + first_column, 0);
  UNROLL for (int i = 0; i < OCTETS; i++)  // Rows past the edge repeat the last.
    strip.rows[i] = a + min(first_row + 8 * i + g, (uint)box.rows - 1) * pitch;

  float4 sums[OCTETS][4];
  UNROLL for (int i = 0; i < 4 * OCTETS; i++) sums[i / 4][i % 4] = 0;
#if LONG_SUMS
  volatile float4 totals[4 * OCTETS] = {(float4)0};  // In memory, since registers are scarce.
#endif
  const uint round = threads / 32 * STEP, own = warp * STEP + 8 * t;
  Step next[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++) fetch_step(next + i, &strip, own + i * round);
  ROLLED for (uint k = 0; k < strip.depth; k += BATCH * round) {
    Step steps[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) steps[i] = next[i];
    if (k + BATCH * round < strip.depth)  // The branch also keeps these loads ahead of the products.
      UNROLL for (int i = 0; i < BATCH; i++)
        fetch_step(next + i, &strip, k + own + (BATCH + i) * round);
    UNROLL for (int i = 0; i < BATCH; i++)
      if (k + i * round < strip.depth) multiply_step(sums, steps + i);
#if LONG_SUMS
    if (k / round % BLOCK_STEPS < BATCH)
      UNROLL for (int i = 0; i < 4 * OCTETS; i++) CARRY(float4, totals[i], sums[i / 4][i % 4]);
#endif
  }
#if LONG_SUMS
  UNROLL for (int i = 0; i < 4 * OCTETS; i++) sums[i / 4][i % 4] += totals[i];
#endif

  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    UNROLL for (int place = 0; place < 4; place++)
      shares[warp][(2 * t + place % 2) * QUADS + QUAD_OF(g, place / 2)] =
          quad_of_sums(sums[octet], place);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint quad = item; quad < OCTET_QUADS; quad += threads) {
      float4 total = 0;
      UNROLL for (uint i = 0; i < WARPS; i++) if (32 * i < threads) total += shares[i][quad];
      finished[octet * OCTET_QUADS + quad] = total * (1 / SCALE(TERMS));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  ROLLED for (uint i = item; i < OCTETS * OCTET_QUADS; i += threads) {
    const uint row = first_row + i / QUADS, column = first_column + i % QUADS * 4;
    if (row >= box.rows || column >= box.columns) continue;
    // Infinity, NaN and values too large to be scaled up all end as sums that are not finite.
    float4 total = finished[i];
    if (!all(isfinite(total))) total = sum_plainly(&strip, a + row * pitch, i % QUADS);
    store_quad(EPILOGUE, box, box.batch + batch, box.row + row, box.column + column,
               min(box.columns - column, 4L), total);
  }
}
