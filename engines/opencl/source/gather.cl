// `gather`: one work-item for each 16 bytes of a row. SIZE is the bytes of an element.

#if SIZE == 16
typedef ulong2 element;
#elif SIZE == 8
typedef ulong element;
#elif SIZE == 4
typedef uint element;
#elif SIZE == 2
typedef ushort element;
#else
typedef uchar element;
#endif

typedef struct { long row, column; } Strides;

#define PER_UNIT (16 / SIZE)

kernel void gather(const Box box, const Strides strides, global const element *a,
                   global const long *indices, global element *out) {
  const long units = (box.columns + PER_UNIT - 1) / PER_UNIT, line = get_global_id(0) / units;
  const long matrix = line / box.rows, within = (get_global_id(0) - line * units) * PER_UNIT;
  if (matrix >= box.batches) return;
  const long index = indices[box.batch + matrix], row = box.row + line - matrix * box.rows;
  const long from = index + row * strides.row + (box.column + within) * strides.column;
  const long to = line * box.columns + within, count = min(box.columns - within, (long)PER_UNIT);
  if (index >= 0 && strides.column == 1 && count == PER_UNIT && (from | to) % PER_UNIT == 0)
    *(global uint4 *)(out + to) = *(global const uint4 *)(a + from);
  else
    for (int i = 0; i < count; i++) out[to + i] = index < 0 ? (element)0 : a[from + i * strides.column];
}
