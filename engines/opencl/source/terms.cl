// Cuts floats into bfloat16 terms whose sum is exact. Infinity and NaN leave NaN among them.

// Scaled up, even a subnormal float32 is the sum of three bfloat16s.
#define SCALE(terms) ((terms) == 3 ? 0x1p16f : 1.0f)

typedef struct { pair terms[3]; } Cut;

// Loops are unrolled before calls are inlined, so this one cannot end at `terms`.
INLINE Cut cut(float2 x, const int terms) {
  Cut result;
  x *= SCALE(terms);
  UNROLL for (int i = 0; i < 3; i++) {
    const pair term = result.terms[i] = round_to_pair(x);
    x -= as_float2((uint2)(term << 16, term & 0xffff0000));
  }
  return result;
}
