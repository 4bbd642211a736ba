// What the launches of `screened` share. cpu/search/screen.py derives their bound.
//
//   quantize.cl   rows and queries as bytes, each with the terms of its bound
//   screen.cl     for each query, the two highest bounds in each block of rows
//   rescore.cl    the exact scores of the rows whose bounds reach the k-th best score
//
// A span is 256 rows. Its block g has the rows g, g + 8, g + 16 and so on.
//
//   L2, COSINE   the metric; else it is the dot product
//   IS_GPU

// It keeps several loads in flight. A CPU does so anyway, and would take long to compile it.
#if IS_GPU
#define LOOK_AHEAD _Pragma("unroll 6")
#else
#define LOOK_AHEAD ROLLED
#endif

#define SPAN 256
#define BLOCK 32
#define STEP 64  // Of K, in bytes.

// The bound of a row that must be scored, or with a minus, of one that cannot qualify.
// All others, and all bars, are within half of it.
#define SURELY 0x1p126f

typedef struct { long depth, only_stride, skip_stride; } Search;

#define MASK_PARAMETERS \
  global const uchar *live, global const uchar *only, global const uchar *skip
#define MASKS live, only, skip

INLINE bool qualifies(const Box box, const Search s, MASK_PARAMETERS, const long query,
                      const long row) {
  return row >= box.column && row < box.column + box.columns && (!live || live[row]) &&
         (!only || only[query * s.only_stride + row]) &&
         (!skip || !skip[query * s.skip_stride + row]);
}

INLINE uint spans_of(const Box box) {
  return (box.column + box.columns - 1) / SPAN - box.column / SPAN + 1;
}

// More than float64 can lose of a sum of that many terms, as a share of their size.
INLINE double double_slack(const long depth) { return (depth + 16) * 0x1p-50; }

// A query in float64 is preceded by what turns a score into the units of its bounds.
#define CONSTANT 0
#define UNIT 1
#define VALUES 2
