// GEMM on the tensor cores of Ampere and later, through mma.sync.
//
// A group takes one tile of 128 rows, and each of its four warps a quarter. K passes through a ring
// of stages, each 64 bytes of the tile's rows of A and then of its columns of B. The 16-byte
// unit u of line r lies at u ^ (r / 2 % 4), so that ldmatrix meets no bank twice.
//
//   TILE_N        128, or 64 for doubles
//   MMA           the instruction's name, shape and types
//   CONVOLUTION

#define TILE_M 128
#define ACROSS (TILE_N / 16)  // A warp's fragments. It has four rows of them.
#define STAGE_BYTES ((TILE_M + TILE_N) * 64)
#define STAGES (49152 / STAGE_BYTES)

#if STORED == UINT8
#define SUM "+r"
#else
#define SUM "+f"
#endif

INLINE uint in_stage(const uint line, const uint unit) {
  return line * 64 + (unit ^ line / 2 % 4) * 16;
}

// Lines past the edge repeat the last, and units past K are zeros.
INLINE void fetch_lines(const uint to, global const uchar *matrix, const Lines lines,
                        const long first, const int count, const int step) {
  const uint unit = get_local_id(0) % 4, x = step * 64 + unit * 16;
  const bool inside = x < lines.line_bytes;
  UNROLL for (int i = 0; i < 4; i++) {
    if (32 * i >= count) break;
    const uint line = get_local_id(0) / 4 + 32 * i;
    global const uchar *from = matrix + min(first + line, lines.lines - 1) * lines.pitch;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to + in_stage(line, unit)), "l"((ulong)(from + (inside ? x : 0))),
                    "r"(inside ? 16 : 0) : "memory");
  }
}

#if IS_DOUBLE

// Any order of k will do, so a lane takes one unit of each line.
#define UNIT_OF(line) load_doubles(stage + in_stage((line) + lane / 4, lane % 4))

INLINE void multiply_stage(part *d, const uint stage, const uint row, const uint column) {
  const uint lane = get_local_id(0) % 32;
  double2 y[ACROSS];
  UNROLL for (int j = 0; j < ACROSS; j++) y[j] = UNIT_OF(TILE_M + column + 8 * j);
  UNROLL for (int i = 0; i < 4; i++) {
    const double2 x[2] = {UNIT_OF(row + 16 * i), UNIT_OF(row + 16 * i + 8)};
    UNROLL for (int j = 0; j < ACROSS; j++) {
      part *z = d + 4 * (ACROSS * i + j);
      UNROLL for (int h = 0; h < 4; h++)
        asm(MMA " {%0, %1}, {%2}, {%3}, {%0, %1};" : "+d"(z[h % 2 * 2]), "+d"(z[h % 2 * 2 + 1])
            : "d"(h < 2 ? x[h % 2].x : x[h % 2].y), "d"(h < 2 ? y[j].x : y[j].y));
    }
  }
}

#else

INLINE void load_fragments(uint *x, const uint at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(at) : "memory");
#if TF32
  UNROLL for (int i = 0; i < 4; i++)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x[i]) : "f"(as_float(x[i])));
#endif
}

INLINE void multiply_stage(part *d, const uint stage, const uint row, const uint column) {
  const uint lane = get_local_id(0) % 32;
  UNROLL for (int unit = 0; unit < 4; unit += 2) {
    uint x[4][4], y[4][4];
    UNROLL for (int i = 0; i < 4; i++) {
      load_fragments(x[i], stage + in_stage(row + 16 * i + lane % 16, unit + lane / 16));
      const uint line = TILE_M + column + 16 * i + lane / 16 * 8 + lane % 8;
      load_fragments(y[i], stage + in_stage(line, unit + lane / 8 % 2));
    }
    UNROLL for (int i = 0; i < 4; i++)
      UNROLL for (int j = 0; j < 8; j++) {
        part *z = d + 32 * i + 4 * j;
        asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : SUM(z[0]), SUM(z[1]), SUM(z[2]), SUM(z[3])
            : "r"(x[i][0]), "r"(x[i][1]), "r"(x[i][2]), "r"(x[i][3]),
              "r"(y[j / 2][j % 2 * 2]), "r"(y[j / 2][j % 2 * 2 + 1]));
      }
  }
}

#endif

kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void mma(PRODUCT_PARAMETERS, EPILOGUE_PARAMETERS) {
  uint shared;
  asm volatile(".shared .align 128 .b8 ring[49152];\n mov.u32 %0, ring;" : "=r"(shared));
  const uint item = get_local_id(0), warp = item / 32;
  const uint row = warp / 2 * 64, column = warp % 2 * (TILE_N / 2);
  Place place = place_of(box, get_group_id(0), TILE_M, TILE_N);
  const long batch = box.batch + place.batch;
  global const uchar *left = a + matrix_of(a_stack, batch) * a_lines.lines * a_lines.pitch;
  global const uchar *right = b + matrix_of(b_stack, batch) * b_lines.lines * b_lines.pitch;
  const int steps = (line_bytes + 63) / 64;
#if CONVOLUTION
  Corner corners[4];
  UNROLL for (int i = 0; i < 4; i++) corners[i] = corner_of(PRODUCT, place.row + item / 4 + 32 * i);
  Tap tap = tap_of(PRODUCT, item % 4);
#endif

  part d[TILE_N];
  UNROLL for (int i = 0; i < TILE_N; i++) d[i] = 0;
#if LONG_SUMS
  volatile float totals[TILE_N] = {0};  // In memory, since registers are scarce.
#endif
  ROLLED for (int step = 1 - STAGES; step < steps; step++) {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    const int ahead = step + STAGES - 1;
    if (ahead < steps) {
      const uint to = shared + (uint)ahead % STAGES * STAGE_BYTES;
#if CONVOLUTION
      UNROLL for (int i = 0; i < 4; i++)
        gather(PRODUCT, to + in_stage(item / 4 + 32 * i, item % 4), corners[i], tap);
      tap = advanced(PRODUCT, tap, 4);
#else
      fetch_lines(to, left, a_lines, box.row + place.row, TILE_M, ahead);
#endif
      fetch_lines(to + TILE_M * 64, right, b_lines, LANES * box.column + place.column, TILE_N, ahead);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step >= 0) multiply_stage(d, shared + (uint)step % STAGES * STAGE_BYTES, row, column);
#if LONG_SUMS
    if (step % (CARRY_BYTES / 64) == 1)
      UNROLL for (int i = 0; i < TILE_N; i++) CARRY(float, totals[i], d[i]);
#endif
  }
#if LONG_SUMS
  UNROLL for (int i = 0; i < TILE_N; i++) d[i] += totals[i];
#endif

  barrier(CLK_LOCAL_MEM_FENCE);  // The ring becomes the warps' chunks.
  place.row += row;
  place.column += column;
  store_sums(PRODUCT, EPILOGUE, shared + warp * CHUNK_BYTES, d, 8, 2, place);
}
