// Rewrites an operand as tensor cores read it: lines contiguous along K, in 16-byte units.
//
// A line is a row of A or a column of B. The target is [matrix][plane][line][units], padded with
// zeros. There is one plane, or one for each term of a value that is split: bfloat16s, the largest
// first, whose sum is the value exactly.
//
// Each section of a filter begins a unit. A complex line is its parts in turn, and a column of a
// complex B becomes two lines, (re, −im) and (im, re), whose products with a row are a result's parts.
//
//   SIZE      bytes of a stored element, or of each of its parts
//   TERMS     0, or else 3 for float32, 2 for float16 and 1 for bfloat16
//   LANES     2 if it is complex, and DOUBLED if it is also B

#if SIZE == 1
typedef uchar element;
#elif SIZE == 2
typedef ushort element;
#elif SIZE == 4
typedef uint element;
#else
typedef ulong element;
#endif

#define PLANES (TERMS ? TERMS : 1)
#define PER_UNIT (TERMS ? 8 : 16 / SIZE)
#define WIDEN(x) \
  (TERMS == 3 ? as_float((uint)(x)) : TERMS == 2 ? from_float16(x) : from_bfloat16(x))

// A work-item writes one unit of each plane. Lines are numbered through all matrices.
// `unsplittable` is set if a value is not finite, or too near either end of the range.
kernel void k_major(const long lines, const long depth, const long sections, const long along_k,
                    const long units, const long first, const long count,
                    global const element *restrict from, global uint4 *restrict to,
                    global int *unsplittable) {
  const long item = get_global_id(0);
  if (item >= count * units) return;
  // Neighbouring items read neighbouring elements, and a pair of them writes a whole sector.
  const long number = first + (along_k ? item / units : item / 2 % count);
  const long unit = along_k ? item % units : item / 2 / count * 2 + item % 2;
  const long matrix = number / lines, line = number - matrix * lines;
  const long length = depth / sections, section_units = (length + PER_UNIT - 1) / PER_UNIT;
  const long section = sections > 1 ? unit / section_units : 0;
  const long k = (unit - section * section_units) * PER_UNIT;
  const long stored_lines = lines >> DOUBLED, step = along_k ? LANES : stored_lines * LANES;
  from += matrix * stored_lines * depth + (line >> DOUBLED) * (along_k ? depth : LANES) +
          (section * length + k) / LANES * step;
  to += (matrix * PLANES * lines + line) * units + unit;

  union { element lane[PER_UNIT]; uint4 all; } values;
  const int swapped = DOUBLED && line % 2, left = section < sections ? min(length - k, 16L) : 0;
  UNROLL for (int i = 0; i < PER_UNIT; i++) {
    values.lane[i] = i < left ? from[i / LANES * step + (i % LANES ^ swapped)] : 0;
    if (DOUBLED && i % 2 && !swapped) values.lane[i] ^= (element)1 << (8 * SIZE - 1);
  }
#if !TERMS
  *to = values.all;
#else
  union { ushort lane[PER_UNIT]; uint4 all; } terms[PLANES];
  bool fits = true;
  UNROLL for (int i = 0; i < PER_UNIT; i++) {
    float rest = WIDEN(values.lane[i]);
    const uint size = as_uint(rest) << 1;  // Below 2^-102, the last term would be subnormal.
    fits &= size == 0 || (size >= 25u << 24 && size < 254u << 24);
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
      terms[plane].lane[i] = to_bfloat16(rest);
      rest -= from_bfloat16(terms[plane].lane[i]);
    }
  }
  UNROLL for (int plane = 0; plane < PLANES; plane++) to[plane * lines * units] = terms[plane].all;
  if (!fits) *unsplittable = 1;
#endif
}
