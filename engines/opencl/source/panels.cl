// Moves a panel of A or B, `width` lines × TILE_K, from global memory to local memory.
//
// A line is a row of A or a column of B. Each work-item carries a few quads, which lie along
// whichever axis is contiguous. In local memory a panel is always [k][line]:
//
//   along K (A, or a transposed B)             across lines (B, or a transposed A)
//   line 0  [ 0 ][ 1 ]                         k 0  [ 0 ][ 1 ][ 2 ] ...
//   line 1  [ 2 ][ 3 ]                         k 1  [width / 4] ...
//
// Quads along K are transposed as they are staged. With PADDING and a TILE_K of 8, a warp's writes
// land in 32 different banks. Deeper panels share banks, which costs less than splitting the
// global reads of a line would. Lines past the edge repeat the last one: their sums are never
// stored, so only the end of K needs a guard.

#define PADDING 4  // Elements after each k of a local panel.

typedef struct {
  global const stored *matrix;
  long first, lines, pitch;  // The panel's first line, and the matrix's lines and row length.
  int width;
  bool along_k, aligned;  // `aligned`: the pitch is a multiple of a quad.
} Panel;

INLINE int quad_number(const int q) { return get_local_id(0) + q * THREADS; }

INLINE int quad_line(const Panel panel, const int q) {
  const uint number = quad_number(q);
  return panel.along_k ? number / (TILE_K / 4) : number % (panel.width / 4) * 4;
}

INLINE int quad_k(const Panel panel, const int q) {
  const uint number = quad_number(q);
  return panel.along_k ? number % (TILE_K / 4) * 4 : number / (panel.width / 4);
}

INLINE global const stored *quad_start(const Panel panel, const int q) {
  const long line = min(panel.first + quad_line(panel, q), panel.lines - 1);
  return panel.matrix + (panel.along_k ? line * panel.pitch + quad_k(panel, q)
                                       : quad_k(panel, q) * panel.pitch + (line & ~3L));
}

INLINE long panel_step(const Panel panel) { return panel.along_k ? TILE_K : TILE_K * panel.pitch; }

// A quad that ends a ragged row runs on into the next rows, so three more must follow.
INLINE bool is_interior(const uint k, const uint depth) { return k + TILE_K + 3 <= depth; }

INLINE stored4 fetch_interior(const Panel panel, global const stored *from) {
  if (panel.aligned) return *(global const stored4 *)from;
  return (stored4)(from[0], from[1], from[2], from[3]);
}

// For the panel at `k`, with zeros from `depth` on.
INLINE stored4 fetch_edge(const Panel panel, const int q, global const stored *from, const uint k,
                          const uint depth) {
  const long left = panel.along_k ? (long)depth - k - quad_k(panel, q)
                                  : panel.matrix + depth * panel.pitch - from;
  if (left >= 4) return fetch_interior(panel, from);
  StoredQuad quad = {(stored4)0};
  UNROLL for (int i = 0; i < 3; i++) if (i < left) quad.lane[i] = from[i];
  return quad.all;
}

INLINE void stage(const Panel panel, const int q, local sum4 *to, const sum4 values) {
  const int pitch = panel.width + PADDING, at = quad_k(panel, q) * pitch + quad_line(panel, q);
  const Quad quad = {values};
  if (panel.along_k)
    UNROLL for (int i = 0; i < 4; i++) ((local sum *)to)[at + i * pitch] = quad.lane[i];
  else
    to[(uint)at / 4] = values;
}

// A convolution's A: a row is an output pixel, and K runs over filter taps, then channels.
// A row's image and first tap. Coordinates wrap, so one comparison finds both margins.
typedef struct {
  global const stored *image;
  uint y, x;
} Patch;

INLINE Patch patch_of(const Panel panel, const int q, const Patches p) {
  const long row = min(panel.first + quad_line(panel, q), panel.lines - 1);
  const long strip = row / p.out_width, image = strip / p.out_height;
  const Patch patch = {panel.matrix + image * p.height * p.width * panel.pitch,
                       (strip - image * p.out_height) * p.stride_y - p.top,
                       (row - strip * p.out_width) * p.stride_x - p.left};
  return patch;
}

// Element k of a row, or null if it lies in the margin.
INLINE global const stored *tap(const Patch patch, const Patches p, const uint channels,
                                const uint k) {
  const uint section = k / channels, tap_y = section / (uint)p.filter_width;
  const uint y = patch.y + tap_y * (uint)p.dilation_y;
  const uint x = patch.x + (section - tap_y * (uint)p.filter_width) * (uint)p.dilation_x;
  if (y >= (uint)p.height || x >= (uint)p.width) return 0;
  return patch.image + (y * p.width + x) * channels + (k - section * channels);
}

INLINE stored4 fetch_patch(const Panel panel, const Patch patch, const Patches p, const uint k,
                           const uint depth) {
#if STORED == UINT8
  const uchar fill = p.fill;
#else
  const uchar fill = 0;
#endif
  if (k >= depth) return (stored4)0;
  if (panel.aligned) {  // Then no quad straddles two sections.
    global const stored *from = tap(patch, p, panel.pitch, k);
    return from ? *(global const stored4 *)from : (stored4)(fill);
  }
  StoredQuad quad = {(stored4)0};
  UNROLL for (int i = 0; i < 4; i++) {
    global const stored *from = tap(patch, p, panel.pitch, k + i);
    if (k + i < depth) quad.lane[i] = from ? *from : (stored)(fill);
  }
  return quad.all;
}
