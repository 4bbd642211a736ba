// From finished sums to stored results, a quad at a time. Every GEMM kernel ends here.
//
// A kernel lists EPILOGUE_PARAMETERS last, and calls store_quad(EPILOGUE, ...) from a rolled loop.
// Options are run-time switches: they are uniform, and cost little beside a loop over K.
// Pointers to what a problem does not have are null.
//
//   ACTIVATED   0 leaves the activations out, which halves the time to compile
//   SCALED      optional, for UINT8: sums are scaled to floats, and finished as those are

// Stores the first `count` lanes of a vector, at once if they are a whole, aligned quad.
#define STORE_LANES(type, type4, value, out, at, count)                       \
  do {                                                                        \
    const union { type4 all; type lane[4]; } lanes = {value};                 \
    global type *to = (global type *)(out) + (at);                            \
    if ((count) >= 4 && (at) % 4 == 0) *(global type4 *)to = lanes.all;       \
    else UNROLL for (int i = 0; i < 4; i++) if (i < (count)) to[i] = lanes.lane[i]; \
  } while (0)
#define EACH_LANE(type4, f, x) (type4)(f((x).s0), f((x).s1), f((x).s2), f((x).s3))

INLINE long result_index(const Box box, const long batch, const long row, const long column) {
  return ((batch - box.batch) * box.rows + row - box.row) * box.columns + column - box.column;
}

#if STORED != UINT8 || SCALED

#if SCALED
typedef float outcome;
typedef float4 outcome4;
#else
typedef sum outcome;
typedef sum4 outcome4;
#endif

typedef struct {
  long dtype, activation;
  Stack c;
  long padding;  // So that a double2 needs none.
  outcome alpha, beta;
  real activation_a, activation_b;
} Epilogue;

INLINE outcome4 load_lanes(global const outcome *from, const int step, const int count) {
  union { outcome4 all; outcome lane[4]; } quad;
  UNROLL for (int i = 0; i < 4; i++) quad.lane[i] = from[i < count ? i * step : 0];
  return quad.all;
}

INLINE void store_activated(const Epilogue epilogue, outcome4 x, global void *out, const long at,
                            const int count) {
#if ACTIVATED
  x = activate(epilogue.activation, x, epilogue.activation_a, epilogue.activation_b);
#endif
#if IS_COMPLEX
  if (epilogue.dtype == STORED) STORE_LANES(sum, sum4, x, out, at, count);
  else STORE_LANES(float2, float8, convert_float8(x), out, at, count);
#elif WRAPS
  switch (epilogue.dtype) {
    case BOOL: STORE_LANES(char, char4, -convert_char4(x != 0), out, at, count); break;
    case INT8: case UINT8: STORE_LANES(uchar, uchar4, convert_uchar4(x), out, at, count); break;
    case INT16: case UINT16: STORE_LANES(ushort, ushort4, convert_ushort4(x), out, at, count); break;
    default: STORE_LANES(sum, sum4, x, out, at, count);
  }
#else
  if (epilogue.dtype == FLOAT32) {
    STORE_LANES(float, float4, convert_float4(x), out, at, count);
#ifdef cl_khr_fp64
  } else if (epilogue.dtype == FLOAT64) {
    STORE_LANES(double, double4, convert_double4(x), out, at, count);
#endif
  } else {
#if STORED == FLOAT64
    const float4 y = EACH_LANE(float4, to_odd_float, x);
#else
    const float4 y = x;
#endif
    const ushort4 bits = epilogue.dtype == FLOAT16 ? EACH_LANE(ushort4, to_float16, y)
                                                   : EACH_LANE(ushort4, to_bfloat16, y);
    STORE_LANES(ushort, ushort4, bits, out, at, count);
  }
#endif
}

#endif

#if STORED != UINT8

// `addends` is the operand c, in the dtype of epilogue.c. Beside float sums that may have 16 bits.
#define EPILOGUE_PARAMETERS \
  const Epilogue epilogue, global const void *addends, global const sum *bias, global void *out
#define EPILOGUE epilogue, addends, bias, out

INLINE sum4 scale(const sum factor, const sum4 x) {
#if IS_COMPLEX
  // A real factor must not mix the parts, where 0 · ∞ would make a NaN.
  if (factor.y == 0) return factor.x * x;
  return factor.x * x + factor.y * (sum4)(-x.s1, x.s0, -x.s3, x.s2, -x.s5, x.s4, -x.s7, x.s6);
#else
  return factor * x;
#endif
}

INLINE sum4 load_c(global const void *c, const Stack stack, const long at, const int count) {
  const int step = stack.columns > 1;
#if STORED == FLOAT32 || STORED == FLOAT16 || STORED == BFLOAT16
  if (stack.dtype != FLOAT32) {
    union { ushort4 all; ushort lane[4]; } bits;
    UNROLL for (int i = 0; i < 4; i++)
      bits.lane[i] = ((global const ushort *)c)[at + (i < count ? i * step : 0)];
    return stack.dtype == FLOAT16 ? EACH_LANE(float4, from_float16, bits.all)
                                  : EACH_LANE(float4, from_bfloat16, bits.all);
  }
#endif
  return load_lanes((global const sum *)c + at, step, count);
}

// Finishes the `count` sums from (batch, row, column) on; a count above 4 means 4.
INLINE void store_quad(EPILOGUE_PARAMETERS, const Box box, const long batch, const long row,
                       const long column, const int count, const sum4 total) {
  sum4 x = scale(epilogue.alpha, total);
  if (addends) {
    const long at = broadcast_index(epilogue.c, matrix_of(epilogue.c, batch), row, column);
    x += scale(epilogue.beta, load_c(addends, epilogue.c, at, count));
  }
  if (bias) x += load_lanes(bias + column, 1, count);
  store_activated(epilogue, x, out, result_index(box, batch, row, column), count);
}

#else

#if SCALED
#define EPILOGUE_PARAMETERS                                                                \
  const Epilogue epilogue, global const int *a_zero_point, global const int *b_zero_point, \
      global const float *bias, global const float *a_scale, global const float *b_scale,  \
      global void *out
#define EPILOGUE epilogue, a_zero_point, b_zero_point, bias, a_scale, b_scale, out
#else
typedef struct {
  long dtype, stage, offset;  // The prelude defines a STAGE_ code for each kind of stage.
  long low, high;             // The bits of floats for STAGE_DEQUANTIZE.
} Epilogue;

#define EPILOGUE_PARAMETERS                                                              \
  const Epilogue epilogue, global const int *a_zero_point, global const int *b_zero_point, \
      global const int *bias, global const int *multiplier, global const int *shift,     \
      global void *out
#define EPILOGUE epilogue, a_zero_point, b_zero_point, bias, multiplier, shift, out
#endif

// Σ(a − za)(b − zb) = Σab − zb·Σa − za·(Σb − K·zb), modulo 2³².
INLINE uint4 subtract_zero_points(EPILOGUE_PARAMETERS, const long row, const long column,
                                  const int count, const uint depth, const uint row_sum,
                                  const uint4 column_sums, const uint4 total) {
  Quad zb = {(uint4)0};
  if (b_zero_point)
    UNROLL for (int i = 0; i < 4; i++) zb.lane[i] = b_zero_point[column + (i < count ? i : 0)];
  const uint za = a_zero_point ? a_zero_point[row] : 0;
  return total - zb.all * row_sum - za * (column_sums - depth * zb.all);
}

#if SCALED

INLINE void store_quad(EPILOGUE_PARAMETERS, const Box box, const long batch, const long row,
                       const long column, const int count, const sum4 total) {
  float4 x = convert_float4(as_int4(total)) * a_scale[row];
  x = x * load_lanes(b_scale + column, 1, count) * epilogue.alpha;
  if (bias) x += load_lanes(bias + column, 1, count);
  store_activated(epilogue, x, out, result_index(box, batch, row, column), count);
}

#else

INLINE long fixed_point_once(const int x, const int multiplier, const int shift) {
  return ((long)x * multiplier + (1L << (30 + shift))) >> (31 + shift);
}

// A shift to the left leaves nothing to round a second time.
INLINE long fixed_point_twice(const int x, const int multiplier, const int shift) {
  if (shift < 0) return fixed_point_once(x, multiplier, shift);
  const long high = min(fixed_point_once(x, multiplier, 0), (long)INT_MAX);
  const long size = ((long)abs(high) + (1L << shift >> 1)) >> shift;
  return high < 0 ? -size : size;
}

// Returns the result, or its bits if it is a float.
INLINE int apply_stage(const Epilogue epilogue, const int x, const int multiplier,
                       const int shift) {
#pragma OPENCL FP_CONTRACT OFF  // The float stages round the product, then the sum.
  const float scaled = (float)x * as_float(multiplier), far = 0x1p40f;
  const int offset = epilogue.offset;
  long y;
  switch (epilogue.stage) {
    case STAGE_INTEGER:  // Only −2³² · −2³¹ overflows, and only it gives the least long.
      y = as_long((ulong)((long)x + offset) * (ulong)(long)multiplier);
      y = (y == LONG_MIN ? LONG_MAX : y) >> shift;
      break;
    case STAGE_DOUBLE:
      y = fixed_point_twice(x, multiplier, shift) + offset;
      break;
    case STAGE_SINGLE:
      y = fixed_point_once(x, multiplier, shift) + offset;
      break;
    case STAGE_HALF_EVEN:
      y = (long)rint(clamp(scaled, -far, far)) + offset;
      break;
    case STAGE_HALF_AWAY:
      y = (long)round(clamp(scaled + (float)offset, -far, far));
      break;
    default: {
      const float low = as_float((int)epilogue.low), high = as_float((int)epilogue.high);
      return as_int(clamp(scaled + (float)offset, low, high));
    }
  }
  return clamp(y, epilogue.low, epilogue.high);
}

// Finishes the `count` sums from (batch, row, column) on, whose zero points are subtracted.
INLINE void store_quad(EPILOGUE_PARAMETERS, const Box box, const long batch, const long row,
                       const long column, const int count, const sum4 total) {
  Quad x = {total};
  UNROLL for (int i = 0; i < 4; i++) {
    const long n = column + (i < count ? i : 0);
    int y = as_int(x.lane[i]);
    if (bias) y = clamp((long)y + bias[n], (long)INT_MIN, (long)INT_MAX);
    if (multiplier) y = apply_stage(epilogue, y, multiplier[n], shift ? shift[n] : 0);
    x.lane[i] = y;
  }
  const long at = result_index(box, batch, row, column);
  if (epilogue.dtype == UINT8 || epilogue.dtype == INT8)
    STORE_LANES(uchar, uchar4, convert_uchar4(x.all), out, at, count);
  else if (epilogue.dtype == INT16)
    STORE_LANES(ushort, ushort4, convert_ushort4(x.all), out, at, count);
  else
    STORE_LANES(uint, uint4, x.all, out, at, count);
}

#endif
#endif
