// What every program shares: the problem's geometry, and the 16-bit formats.
//
// Records are passed by value and hold only longs, so that no compiler pads them.
// arguments.py writes them. The prelude defines FLOAT32, UINT8 and so on, one code for each dtype.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // For long bodies, which would take seconds to compile.
#define PASTE(x, y) x##y
#define JOIN(x, y) PASTE(x, y)

// NVIDIA's compiler ignores a cap on registers if a kernel names the size of its groups.
#if IS_CAPPED
#define IN_GROUPS_OF(threads)
#else
#define IN_GROUPS_OF(threads) __attribute__((reqd_work_group_size(threads, 1, 1)))
#endif

// With LONG_SUMS, no float sum takes more than BLOCK_STEPS additions before it is carried into a
// total. What that addition rounds away stays in the sum, so the two together lose nothing.
#define CARRY(type, total, sum)                                 \
  do {                                                          \
    const type before = total, after = before + (sum);          \
    total = after;                                              \
    sum = isfinite(after) ? (sum) - (after - before) : (type)0; \
  } while (0)

// The outputs that one launch computes. They are stored densely, as [batches, rows, columns].
// A box begins on a tile's corner.
typedef struct {
  long batch, row, column;
  long batches, rows, columns;
} Box;

// An operand's stored matrices, and which of them each batch reads.
typedef struct {
  long dtype, rows, columns, transposed;
  struct { long inner, length, stride; } runs[MAX_BATCH_RUNS];
} Stack;

// Those of gemm_problem.py, and the value of the padding.
typedef struct {
  long height, width, out_height, out_width, filter_height, filter_width;
  long stride_y, stride_x, dilation_y, dilation_x, top, left, fill;
} Patches;

INLINE long matrix_of(const Stack stack, const long batch) {
  long matrix = 0;
  UNROLL for (int i = 0; i < MAX_BATCH_RUNS; i++)
    if (stack.runs[i].length > 1) {  // Divisions are slow, and few stacks need them.
      long place = batch;
      if (stack.runs[i].inner > 1) place /= stack.runs[i].inner;
      if (place >= stack.runs[i].length) place %= stack.runs[i].length;
      matrix += place * stack.runs[i].stride;
    }
  return matrix;
}

// The element of an operand that is broadcast along any axis of length 1.
INLINE long broadcast_index(const Stack stack, long matrix, long row, long column) {
  return (matrix * stack.rows + (stack.rows > 1 ? row : 0)) * stack.columns +
         (stack.columns > 1 ? column : 0);
}

// The least of them may be flushed to zero.
INLINE float4 powers_of_two(const float4 exponents) {
#if IS_AMPERE_OR_LATER
  union { float4 all; float lane[4]; } x = {exponents};
  UNROLL for (int i = 0; i < 4; i++) asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x.lane[i]));
  return x.all;
#else
  return exp2(exponents);
#endif
}

INLINE float from_bfloat16(const ushort bits) { return as_float((uint)bits << 16); }

INLINE ushort to_bfloat16(const float x) {
#if IS_AMPERE_OR_LATER
  ushort rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
  return rounded;
#endif
  const uint bits = as_uint(x);
  // Rounding could carry a NaN's payload into its sign, and truncating could leave infinity.
  return isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// vload_half and vstore_half need no extension, unlike arithmetic on halves.
INLINE float from_float16(const ushort bits) { return vload_half(0, (const half *)&bits); }

INLINE ushort to_float16(const float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return bits;
}

#ifdef cl_khr_fp64
// Rounds to odd, after which rounding to 16 bits gives what rounding the double itself would.
INLINE float to_odd_float(const double x) {
  const float nearest = (float)x;
  if (nearest == x || isnan(x)) return nearest;
  return as_float((as_uint(nearest) - (fabs((double)nearest) > fabs(x))) | 1);
}
#endif
