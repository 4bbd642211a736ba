// Quads of a real matrix whose sums are float32: fetched as they are stored, and widened later,
// so that nothing waits for a load until it needs the values.
//
//   WEIGHTS    the dtype of B's values
//   QUANTIZED  optional: B has the layout of ops/quantized.py, with these two
//   GROUP_DEPTH (0 for all of K), ZERO_POINTS
//   HAS_LOP3   optional: whether NVIDIA's instruction of that name may be used

// The `count` elements of a row from `from` on, and then zeros; a count above 4 means 4.
#define FETCH_QUAD(type4, from, count, aligned)                              \
  ((aligned) && (count) >= 4                                                 \
       ? *(global const type4 *)(from)                                       \
       : (type4)((count) > 0 ? (from)[0] : 0, (count) > 1 ? (from)[1] : 0,   \
                 (count) > 2 ? (from)[2] : 0, (count) > 3 ? (from)[3] : 0))

INLINE float4 widen_halves(const ushort4 x, const long dtype) {
  return dtype == FLOAT16 ? vload_half4(0, (const half *)&x) : as_float4(convert_uint4(x) << 16);
}

#if WEIGHTS == FLOAT32
typedef float weight;
typedef float4 weight4;
#define FETCH_WEIGHTS(from, count, aligned) FETCH_QUAD(float4, from, count, aligned)
INLINE float4 widen_weights(const weight4 x, const uint k) { return x; }
#elif !QUANTIZED
typedef ushort weight;
typedef uint2 weight4;  // A ushort4 would be taken apart as it is loaded, which waits for it.
#define FETCH_WEIGHTS(from, count, aligned)                     \
  ((aligned) && (count) >= 4 ? *(global const weight4 *)(from) \
                             : as_uint2(FETCH_QUAD(ushort4, from, count, false)))
INLINE float4 widen_weights(const weight4 x, const uint k) {
  return widen_halves(as_ushort4(x), WEIGHTS);
}
#else

typedef uchar weight;

#define PANEL 64
#if WEIGHTS == INT4
typedef uint4 weight4;
#define ROW_DEPTH 8
#define HEAD_BYTES (2 * PANEL)
#define GROUP_BYTES (HEAD_BYTES + GROUP_DEPTH / 2 * PANEL)
#else
typedef uint weight4;  // Four columns of one row.
#define ROW_DEPTH 1
#define HEAD_BYTES ((ZERO_POINTS ? 8 : 4) * PANEL)
#define GROUP_BYTES (HEAD_BYTES + GROUP_DEPTH * PANEL)
#endif

// Where the group begins that holds that k of that column.
INLINE global const uchar *group_of(global const uchar *b, const uint depth, const long column,
                                    const uint k) {
#if GROUP_DEPTH
  return b + ((column >> 6) * ((depth + GROUP_DEPTH - 1) / GROUP_DEPTH) + k / GROUP_DEPTH) *
                 GROUP_BYTES;
#else
  return b + (column >> 6) * (HEAD_BYTES + (long)depth * PANEL);
#endif
}

// widen_weights reads these as the float16s that have their bits, which are 256 times too small.
#define DEFICIT (WEIGHTS == FLOAT8_E4M3FN ? 256.0f : 1.0f)

INLINE float4 fetch_scales(global const uchar *group, const long column) {
#if WEIGHTS == INT4
  return widen_halves(((global const ushort4 *)group)[(column & PANEL - 1) >> 2], BFLOAT16);
#else
  return ((global const float4 *)group)[(column & PANEL - 1) >> 2];
#endif
}

INLINE float4 fetch_zero_points(global const uchar *group, const long column) {
  return ZERO_POINTS ? fetch_scales(group + 4 * PANEL, column) : 0;
}

// Rows that follow in the group are PANEL / 4 further each.
INLINE global const weight4 *values_at(global const uchar *group, const long column, const uint k) {
  const long row = (k & (uint)GROUP_DEPTH - 1) / ROW_DEPTH;
  return (global const weight4 *)(group + HEAD_BYTES) + row * (PANEL / 4) +
         ((column & PANEL - 1) >> 2);
}

INLINE uint mask_and_flip(const uint bits, const uint mask, const uint flip) {
#if HAS_LOP3  // With two constants, the compiler would make it two instructions.
  uint x;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(x) : "r"(bits), "r"(mask), "r"(flip));
  return x;
#else
  return (bits & mask) ^ flip;
#endif
}

// The integer at bit `at`, below 16. GPUs convert integers at an eighth of their rate, so it is
// left in place as a mantissa, under the exponent that gives its last bit the value 1.
INLINE float integer_at(const uint bits, const uint at) {
  const uint exponent = (150 - at) << 23;
#if WEIGHTS == INT8
  const uint zero = exponent | 128 << at;
  return as_float(mask_and_flip(bits, 255 << at, zero)) - as_float(zero);
#else
  return as_float(mask_and_flip(bits, 15 << at, exponent)) - as_float(exponent | 8 << at);
#endif
}

// Without their scales and zero points.
INLINE float4 widen_weights(const weight4 x, const uint k) {
#if WEIGHTS == INT8
  return (float4)(integer_at(x, 0), integer_at(x, 8), integer_at(x >> 16, 0),
                  integer_at(x >> 16, 8));
#elif WEIGHTS != INT4
  uint2 pairs = (uint2)(x << 8, x) & 0xff00ff00;
  if (WEIGHTS == FLOAT8_E4M3FN) pairs = (pairs & 0x80008000) | (pairs >> 1 & 0x3f803f80);
  return widen_halves(as_ushort4(pairs), FLOAT16).s0213;
#else
  const uint4 y = x >> (k & 4) * 4;
  const uint at = k % 4 * 4;
  return (float4)(integer_at(y.s0, at), integer_at(y.s1, at), integer_at(y.s2, at),
                  integer_at(y.s3, at));
#endif
}

// A quad with all that it needs, for kernels that take one at a time.
typedef struct {
  weight4 values;
  float4 scales, zero_points;
  uint k;
} Scaled;

INLINE Scaled fetch_scaled(global const uchar *b, const uint depth, const long column,
                           const uint k) {
  global const uchar *group = group_of(b, depth, column, k);
  const Scaled quad = {*values_at(group, column, k), fetch_scales(group, column),
                       fetch_zero_points(group, column), k};
  return quad;
}

INLINE float4 scaled_weights(const Scaled quad) {
  return (widen_weights(quad.values, quad.k) * DEFICIT - quad.zero_points) * quad.scales;
}
#endif
