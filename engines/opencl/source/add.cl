// `add`: one work-item for each quad of a row. STORED is the accumulator, and the inputs' dtypes
// are run-time switches. The epilogue's `c` describes `b`, which may be null.

INLINE sum4 load_input(global const void *from, const Stack stack, const long batch,
                       const long row, const long column, const int count) {
  const long at = broadcast_index(stack, matrix_of(stack, batch), row, column);
  return load_quad(from, stack.dtype, at, stack.columns > 1, count);
}

kernel void add(const Box box, const Stack a_stack, const Epilogue epilogue,
                global const void *a, global const void *b, global void *out) {
  const long quads = (box.columns + 3) / 4, line = get_global_id(0) / quads;
  const long matrix = line / box.rows, within = (get_global_id(0) - line * quads) * 4;
  if (matrix >= box.batches) return;
  const long batch = box.batch + matrix, row = box.row + line - matrix * box.rows;
  const long column = box.column + within;
  const int count = min(box.columns - within, 4L);
  sum4 x = scale(epilogue.alpha, load_input(a, a_stack, batch, row, column, count));
  if (b) x += scale(epilogue.beta, load_input(b, epilogue.c, batch, row, column, count));
  store_activated(epilogue, x, out, line * box.columns + within, count);
}
