// `grouped`: a convolution in groups. A work-item sums a quad of filters for ROWS adjacent pixels,
// straight from global memory, where neighbours share what they read through the cache.
//
//   A_DTYPE, B_DTYPE
//   IS_ALIGNED     rows of B are whole quads of A's type
//   IS_DEPTHWISE   each filter reads only the channel of its own number, and IS_ALIGNED
//   IS_SHARED      all filters of a quad are of one group

INLINE sum4 load_filters(global const void *b, const long at, const int count) {
#if IS_ALIGNED
  return widen(((global const stored4 *)b)[at / 4], B_DTYPE);
#else
  Quad quad;
  UNROLL for (int i = 0; i < 4; i++) quad.lane[i] = load_element(b, B_DTYPE, at + min(i, count - 1));
  return quad.all;
#endif
}

// For each filter, the element that lies so far after the first channel of its group.
INLINE sum4 load_channels(global const void *a, const long at, const long *firsts) {
#if IS_DEPTHWISE
  return widen(((global const stored4 *)a)[(at + firsts[0]) / 4], A_DTYPE);
#elif IS_SHARED
  return (sum4)load_element(a, A_DTYPE, at + firsts[0]);
#else
  Quad quad;
  UNROLL for (int i = 0; i < 4; i++) quad.lane[i] = load_element(a, A_DTYPE, at + firsts[i]);
  return quad.all;
#endif
}

kernel void grouped(const Box box, const Stack a_stack, const Stack b_stack, const Patches p,
                    const long groups, global const void *a, global const void *b,
                    EPILOGUE_PARAMETERS) {
  const long quads = (box.columns + 3) / 4, strip = get_global_id(0) / quads;
  const long within = (get_global_id(0) - strip * quads) * 4, column = box.column + within;
  const long first_row = box.row + strip * ROWS, last_row = box.row + box.rows - 1;
  if (first_row > last_row) return;
  const int count = min(box.columns - within, 4L);
  const uint depth = (uint)a_stack.columns / (uint)groups;
  const uint group_columns = (uint)b_stack.columns / (uint)groups;

  long firsts[4], images[ROWS];
  uint ys[ROWS], xs[ROWS];  // They wrap, so one comparison finds both margins.
  sum4 sums[ROWS], totals[ROWS], b_points = 0;
  sum a_point = 0;
  UNROLL for (int i = 0; i < 4; i++)
    firsts[i] = (uint)(column + min(i, count - 1)) / group_columns * depth;
  UNROLL for (int i = 0; i < ROWS; i++) {
    const long row = min(first_row + i, last_row);
    const long line = row / p.out_width, image = line / p.out_height;
    images[i] = image * p.height * p.width;
    ys[i] = (line - image * p.out_height) * p.stride_y - p.top;
    xs[i] = (row - line * p.out_width) * p.stride_x - p.left;
    sums[i] = totals[i] = 0;
  }
#if STORED == UINT8
  a_point = p.fill;
  if (b_zero_point) {
    Quad points;
    UNROLL for (int i = 0; i < 4; i++) points.lane[i] = b_zero_point[column + min(i, count - 1)];
    b_points = points.all;
  }
#endif

  long step = 0;
  for (uint tap_y = 0; tap_y < (uint)p.filter_height; tap_y++) {
    for (uint tap_x = 0; tap_x < (uint)p.filter_width; tap_x++) {
      long pixels[ROWS];  // Negative in the margin.
      UNROLL for (int i = 0; i < ROWS; i++) {
        const uint y = ys[i] + tap_y * (uint)p.dilation_y, x = xs[i] + tap_x * (uint)p.dilation_x;
        const bool is_inside = y < (uint)p.height && x < (uint)p.width;
        pixels[i] = is_inside ? (images[i] + y * p.width + x) * a_stack.columns : -1;
      }
      for (uint channel = 0; channel < depth; channel++, step++) {
        const sum4 y = load_filters(b, step * b_stack.columns + column, count) - b_points;
        UNROLL for (int i = 0; i < ROWS; i++) {
          sums[i] += y * (pixels[i] < 0 ? (sum4)0
                                        : load_channels(a, pixels[i] + channel, firsts) - a_point);
#if LONG_SUMS
          if (step % BLOCK_STEPS == BLOCK_STEPS - 1) CARRY(sum4, totals[i], sums[i]);
#endif
        }
      }
    }
  }

  ROLLED for (long row = first_row; row <= min(first_row + ROWS - 1, last_row); row++) {
    store_quad(EPILOGUE, box, 0, row, column, count, totals[0] + sums[0]);
    UNROLL for (int i = 1; i < ROWS; i++) sums[i - 1] = sums[i], totals[i - 1] = totals[i];
  }
}
