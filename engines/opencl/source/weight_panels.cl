// B's panels in `tiled`, where B is narrower than A: the formats of weights.cl.

#if QUANTIZED
typedef Scaled Weights;
#else
typedef struct { weight4 values; } Weights;
#endif

// A work-item's quad of the panel at `first_k`, with zeros from `depth` on.
INLINE Weights fetch_weights(global const weight *b, const Panel panel, const int q,
                             const uint first_k, const uint depth) {
  const long line = min(panel.first + quad_line(panel, q), panel.lines - 1), column = line & ~3L;
  const uint k = first_k + quad_k(panel, q);
  Weights quad = {(weight4)0};
  if (k >= depth) return quad;
#if QUANTIZED
  quad = fetch_scaled(b, depth, column, k);
#else
  global const weight *from = b + (panel.along_k ? line * panel.pitch + k : k * panel.pitch + column);
  const int count = panel.pitch - (panel.along_k ? k : column);
  quad.values = FETCH_WEIGHTS(from, count, panel.aligned);
#endif
  return quad;
}

INLINE sum4 weights_of(const Weights quad) {
#if QUANTIZED
  return scaled_weights(quad);
#elif STORED == FLOAT64
  return convert_double4(widen_weights(quad.values, 0));
#else
  return widen_weights(quad.values, 0);
#endif
}
