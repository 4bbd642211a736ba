// A convolution as an implicit GEMM: the loads gather each row of A from the pixels of its patch.
//
// A pixel is a line of k_major.cl, and B has as many elements for each section of K.

// The first pixel of a row's patch. It may lie outside its image.
typedef struct {
  uint unit;
  int y, x;
} Corner;

// A place along K.
typedef struct {
  int y, x, unit;
} Tap;

// Rows past the edge repeat the last.
INLINE Corner corner_of(PRODUCT_PARAMETERS, const uint row) {
  const uint number = box.row + min(row, (uint)box.rows - 1), line = number / (uint)patches.out_width;
  const uint image = line / (uint)patches.out_height;
  const int y = (line - image * (uint)patches.out_height) * (int)patches.stride_y - (int)patches.top;
  const int x = (number - line * (uint)patches.out_width) * (int)patches.stride_x - (int)patches.left;
  const uint pixel = image * (uint)a_lines.lines + y * (int)patches.width + x;
  const Corner corner = {pixel * (uint)(a_lines.pitch / 16), y, x};
  return corner;
}

INLINE Tap tap_of(PRODUCT_PARAMETERS, const uint unit) {
  const uint units = a_lines.line_bytes / 16, section = unit / units;
  const uint y = section / (uint)patches.filter_width, x = section - y * (uint)patches.filter_width;
  const Tap tap = {y, x, unit - section * units};
  return tap;
}

INLINE Tap advanced(PRODUCT_PARAMETERS, Tap tap, const int count) {
  const int units = a_lines.line_bytes / 16;
  for (tap.unit += count; tap.unit >= units; tap.unit -= units)
    if (++tap.x == (int)patches.filter_width) tap.x = 0, tap.y++;
  return tap;
}

// Starts to copy one unit. Padding is zeros or, for bytes, the zero point.
INLINE void gather(PRODUCT_PARAMETERS, const uint to, const Corner corner, const Tap tap) {
  const int down = tap.y * (int)patches.dilation_y, right = tap.x * (int)patches.dilation_x;
  const bool inside = (uint)(corner.y + down) < (uint)patches.height &&
                      (uint)(corner.x + right) < (uint)patches.width &&
                      tap.y < (int)patches.filter_height;
  const uint pixels = down * (int)patches.width + right;
  const uint unit = corner.unit + (pixels * (uint)(a_lines.pitch / 16) + tap.unit);
  global const uint4 *from = inside ? (global const uint4 *)a + unit : fills + (uchar)patches.fill;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(to), "l"((ulong)from), "r"(inside || STORED == UINT8 ? 16 : 0) : "memory");
}
