// What both tensor-core kernels share: their parameters, the order of tiles, and the way out.
//
// Tensor cores leave a warp's sums in fragments of 16 rows × 8 columns, four sums to a lane:
//
//   row lane/4      [0][1]   at column 2 · (lane % 4)
//   row lane/4 + 8  [2][3]
//
// A chunk is 16 rows of 128 bytes in shared memory, where the 16-byte unit u of row r lies at
// u ^ (r % 8). Passing through one turns some fragments into whole rows, for the common epilogue.
//
// A complex product is a real one with twice the depth and twice the columns: see k_major.cl.
//
// Shared memory is declared and addressed in PTX, since OpenCL would cap it at 48 KB.

#define CHUNK_BYTES 2048
// Of K, between carries of a long sum. Tensor cores truncate, so they get few instructions in a row.
#define CARRY_BYTES 1024
#define SYNC_WARP() asm volatile("bar.warp.sync -1;" ::: "memory")

#define LANES (1 + IS_COMPLEX)
#define IS_DOUBLE (STORED == FLOAT64 || STORED == COMPLEX128)
#define PER_CHUNK (IS_DOUBLE ? 8 : 16)  // Of a lane's sums.
#if STORED == UINT8
typedef uint part;
#else
typedef real part;
#endif

// An operand in the layout of k_major.cl.
typedef struct {
  long lines, matrices, line_bytes, pitch;
} Lines;

// `fills` has a unit of each byte, for the padding of images.
#define PRODUCT_PARAMETERS                                                                   \
  const Box box, const Stack a_stack, const Stack b_stack, const Lines a_lines,              \
      const Lines b_lines, const Patches patches, const long depth, const long line_bytes,   \
      global const uchar *a, global const uchar *b, global const uint *row_sums,             \
      global const uint *column_sums, global const uint4 *fills
#define PRODUCT \
  box, a_stack, b_stack, a_lines, b_lines, patches, depth, line_bytes, a, b, row_sums, column_sums, fills

// Where a tile starts, counted from the corner of the box. Its column counts real parts.
typedef struct {
  int batch, row, column;
} Place;

// Tiles go down bands of rows, so that those at work together share both operands in L2.
INLINE Place place_of(const Box box, const uint tile, const uint height, const uint width) {
  const uint band_rows = max(2048 / height, 1u);
  const uint down = ((uint)box.rows + height - 1) / height;
  const uint across = (LANES * (uint)box.columns + width - 1) / width;
  if (down * across == 1) return (Place){tile, 0, 0};
  const uint batch = tile / (down * across), number = tile - batch * down * across;
  const uint band = number / (band_rows * across), within = number - band * band_rows * across;
  const uint rows = min(band_rows, down - band * band_rows), column = within / rows;
  const Place place = {batch, (band * band_rows + within - column * rows) * height,
                       (band % 2 ? across - 1 - column : column) * width};
  return place;
}

INLINE uint in_chunk(const uint row, const uint unit) { return row * 128 + (unit ^ row % 8) * 16; }

#if IS_DOUBLE
INLINE double2 load_doubles(const uint at) {
  double x, y;
  asm volatile("ld.shared.v2.f64 {%0, %1}, [%2];" : "=d"(x), "=d"(y) : "r"(at) : "memory");
  return (double2)(x, y);
}
#endif

INLINE void write_chunk(const uint chunk, const part *fragments) {
  const uint lane = get_local_id(0) % 32;
  UNROLL for (int i = 0; i < PER_CHUNK / 2; i++) {
    const uint byte = (i / 2 * 4 + lane % 4) * 2 * sizeof(part);
    const uint at = chunk + in_chunk(lane / 4 + i % 2 * 8, byte / 16) + byte % 16;
#if IS_DOUBLE
    asm volatile("st.shared.v2.f64 [%0], {%1, %2};" :: "r"(at),
                 "d"(fragments[2 * i]), "d"(fragments[2 * i + 1]) : "memory");
#else
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" :: "r"(at),
                 "r"(as_uint(fragments[2 * i])), "r"(as_uint(fragments[2 * i + 1])) : "memory");
#endif
  }
}

// Finishes and stores a warp's sums, which fill that many `chunks`, `across` of them side by side.
INLINE void store_sums(PRODUCT_PARAMETERS, EPILOGUE_PARAMETERS, const uint chunk, const part *sums,
                       const int chunks, const int across, const Place place) {
  const uint lane = get_local_id(0) % 32;
  const long batch = box.batch + place.batch;
#if STORED == UINT8
  if (row_sums) row_sums += matrix_of(a_stack, batch) * a_lines.lines;
  if (column_sums) column_sums += matrix_of(b_stack, batch) * b_lines.lines;
#endif
  ROLLED for (int index = 0; index < chunks; index++) {
    // Registers cannot be indexed at run time.
    UNROLL for (int i = 0; i < chunks; i++) if (i == index) write_chunk(chunk, sums + PER_CHUNK * i);
    SYNC_WARP();
    const int per_unit = 16 / sizeof(sum), first = place.row + index / across * 16;
    const int within = place.column / LANES + (index % across * 8 + lane % 8) * per_unit;
    const int count = min((int)box.columns - within, per_unit);
    const long column = box.column + within;
    ROLLED for (int r = lane / 8; r < 16 && first + r < box.rows && count > 0; r += 4) {
      const long row = box.row + first + r;
      uint x, y, z, w;
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                   : "r"(chunk + in_chunk(r, lane % 8)) : "memory");
      const uint4 unit = (uint4)(x, y, z, w);
#if STORED == UINT8
      Quad columns = {(uint4)0};
      if (column_sums)
        UNROLL for (int i = 0; i < 4; i++)
          columns.lane[i] = column_sums[column + (i < count ? i : 0)];
      const sum4 total = subtract_zero_points(EPILOGUE, row, column, count, depth,
                                              row_sums ? row_sums[row] : 0, columns.all, unit);
#elif STORED == COMPLEX128
      const sum4 total = (sum4)(as_double2(unit), (double2)0, (double4)0);
#elif STORED == FLOAT64
      const sum4 total = (sum4)(as_double2(unit), (double2)0);
#elif STORED == COMPLEX64
      const sum4 total = (sum4)(as_float4(unit), (float4)0);
#else
      const sum4 total = as_float4(unit);
#endif
      store_quad(EPILOGUE, box, batch, row, column, count, total);
    }
    SYNC_WARP();
  }
}
