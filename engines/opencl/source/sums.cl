// The types of a product, and its arithmetic. A quad is four neighbouring elements.
//
//   STORED   the dtype of A and B; both 8-bit types are UINT8 here, and differ at run time
//
//   stored, stored4   elements as they lie in memory
//   sum, sum4         what they are widened to, and summed in
//   real, real4       a component of a sum; for UINT8, what scales make of one

#define IS_COMPLEX (STORED == COMPLEX64 || STORED == COMPLEX128)
#define WRAPS (STORED == UINT32 || STORED == UINT64)

#if STORED == FLOAT64
typedef double stored, sum, real;
typedef double4 stored4, sum4, real4;
#define REAL(literal) literal
#elif STORED == COMPLEX64
typedef float2 stored, sum;
typedef float8 stored4, sum4;
typedef float real;
#elif STORED == COMPLEX128
typedef double2 stored, sum;
typedef double8 stored4, sum4;
typedef double real;
#elif STORED == UINT32
typedef uint stored, sum, real;
typedef uint4 stored4, sum4;
#elif STORED == UINT64
typedef ulong stored, sum, real;
typedef ulong4 stored4, sum4;
#elif STORED == UINT8
typedef uchar stored;
typedef uchar4 stored4;
typedef uint sum;  // Unsigned, since a sum may wrap before its zero points are subtracted.
typedef uint4 sum4;
typedef float real;
typedef float4 real4;
#define REAL(literal) literal##f
#else
#if STORED == FLOAT32
typedef float stored;
typedef float4 stored4;
#else
typedef ushort stored;
typedef ushort4 stored4;
#endif
typedef float sum, real;
typedef float4 sum4, real4;
#define REAL(literal) literal##f
#endif

typedef union { stored4 all; stored lane[4]; } StoredQuad;
typedef union { sum4 all; sum lane[4]; } Quad;

INLINE sum4 widen(const stored4 x, const long dtype) {
#if STORED == FLOAT16
  return vload_half4(0, (const half *)&x);
#elif STORED == BFLOAT16
  return as_float4(convert_uint4(x) << 16);
#elif STORED == UINT8
  const uint sign = dtype == INT8 ? 0x80 : 0;
  return (convert_uint4(x) ^ sign) - sign;
#else
  return x;
#endif
}

// total + x · y
INLINE sum multiply_add(const sum x, const sum y, const sum total) {
#if IS_COMPLEX
  return x.y * (sum)(-y.y, y.x) + (x.x * y + total);
#else
  return x * y + total;  // Compilers fuse this; fma() would be emulated where they cannot.
#endif
}

// An element of any dtype that a sum can hold, for kernels whose dtypes are run-time switches.
INLINE sum load_element(global const void *from, const long dtype, const long at) {
#if !IS_COMPLEX
  switch (dtype) {
    case FLOAT32: return ((global const float *)from)[at];
    case FLOAT16: return from_float16(((global const ushort *)from)[at]);
    case BFLOAT16: return from_bfloat16(((global const ushort *)from)[at]);
    case UINT8: return ((global const uchar *)from)[at];
    case INT8: return ((global const char *)from)[at];
    case INT16: return ((global const short *)from)[at];
    case INT32: return ((global const int *)from)[at];
    case INT64: return ((global const long *)from)[at];
    case UINT16: return ((global const ushort *)from)[at];
    case UINT32: return ((global const uint *)from)[at];
    case UINT64: return ((global const ulong *)from)[at];
    case BOOL: return ((global const uchar *)from)[at] != 0;
  }
#endif
  return ((global const sum *)from)[at];
}

// Likewise `count` neighbours, which are one load if they are a whole, aligned quad of floats or flags.
// With a `step` of 0 they are all the same. Lanes past the count repeat the first.
INLINE sum4 load_quad(global const void *from, const long dtype, const long at, const int step,
                      const int count) {
#if STORED == FLOAT32
  if (step && count >= 4 && at % 4 == 0) {
    if (dtype == FLOAT32) return ((global const float4 *)from)[at / 4];
    if (dtype == BOOL) return convert_float4(min(((global const uchar4 *)from)[at / 4], (uchar4)1));
    if (dtype == FLOAT16) return vloada_half4(at / 4, (global const half *)from);
    if (dtype == BFLOAT16) return as_float4(convert_uint4(((global const ushort4 *)from)[at / 4]) << 16);
  }
#endif
  Quad quad;
  UNROLL for (int i = 0; i < 4; i++) quad.lane[i] = load_element(from, dtype, at + (i < count ? i * step : 0));
  return quad.all;
}
