// Bounds the score of every row for every query. No score leaves the registers: of each block,
// only the highest bound does, with its row in the last five bits, and the second highest.
//
// A warp has one span and a strip of queries. Its lane 4g + t has block g, for the queries 2t and
// 2t + 1 of each octet.
//
//   OCTETS      of a strip
//   HAS_MMA     NVIDIA's tensor cores multiply
//   HAS_MASKS, OWN_MASKS   there is some mask, and one has a row for each query

// Steps. Low strips leave room for so many warps that what they fetched ahead would outgrow L2.
#define AHEAD (OCTETS / 8 * 6)

#if HAS_MMA

// `rows` and `queries` are what a warp loads of each. Of the queries' 64 bytes, it takes 32.
INLINE int4 multiply_bytes(const int4 sums, global const uint4 *restrict rows,
                           global const uint4 *restrict queries, const int part) {
  const uint4 left = rows[get_local_id(0) % 32], both = queries[get_local_id(0) % 32];
  const uint2 right = part ? both.hi : both.lo;
  int x = sums.s0, y = sums.s1, z = sums.s2, w = sums.s3;
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(x), "+r"(y), "+r"(z), "+r"(w)
      : "r"(left.s0), "r"(left.s1), "r"(left.s2), "r"(left.s3), "r"(right.s0), "r"(right.s1));
  return (int4)(x, y, z, w);
}

#define FETCH_AHEAD(from) asm volatile("prefetch.global.L2 [%0];" :: "l"((ulong)(from)))
// Held in registers, what it points to would be spilled.
#define READ_AGAIN(pointer) asm volatile("" : "+l"(pointer))

#else

INLINE int dot_bytes(const uint2 x, const uint2 y) {
  const int8 products = convert_int8(as_char8(x)) * convert_int8(as_char8(y));
  const int4 four = products.lo + products.hi;
  return four.x + four.y + four.z + four.w;
}

INLINE int4 multiply_bytes(int4 sums, global const uint4 *rows, global const uint4 *queries,
                           const int part) {
  const uint g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
  ROLLED for (int i = 0; i < 4; i++) {
    const uint4 x = rows[4 * g + i], even = queries[8 * t + i], odd = queries[8 * t + 4 + i];
    const uint2 p = part ? even.hi : even.lo, q = part ? odd.hi : odd.lo;
    sums += (int4)(dot_bytes(x.even, p), dot_bytes(x.even, q), dot_bytes(x.odd, p),
                   dot_bytes(x.odd, q));
  }
  return sums;
}

#define FETCH_AHEAD(from)
#define READ_AGAIN(pointer)

#endif

// `bounds` is [query][highest, second][block]. `across` strips take each span side by side, so that
// they share its bytes in L1, and those that are at work together share their queries there.
kernel void screen(const Box box, const Search s, const long across,
                   global const uint4 *restrict query_bytes,
                   global const float4 *restrict query_terms, global const uint4 *restrict row_bytes,
                   global const float4 *restrict row_terms, MASK_PARAMETERS,
                   global float *restrict bounds) {
  const uint warp = get_global_id(0) / 32, lane = get_global_id(0) % 32, spans = spans_of(box);
  const uint span = warp / (uint)across % spans, steps = (s.depth + STEP - 1) / STEP;
  const uint strip = warp / (uint)across / spans * (uint)across + warp % (uint)across;
  const uint first_query = strip * 8 * OCTETS + lane % 4 * 2;
  if (strip * 8 * OCTETS >= box.rows) return;
  const long first_row = (box.column / SPAN + span) * SPAN;
  query_bytes += (long)strip * OCTETS * steps * 32;
  row_bytes += first_row * steps * (STEP / 16);

  global const float4 *own_terms = query_terms + first_query;
  float highest[2 * OCTETS], second[2 * OCTETS];
  UNROLL for (int i = 0; i < 2 * OCTETS; i++) highest[i] = second[i] = -SURELY;

  ROLLED for (uint place = 0; place < BLOCK; place += 4) {
    float4 terms[4];
    UNROLL for (int i = 0; i < 4; i++) terms[i] = row_terms[first_row + 8 * (place + i) + lane / 4];
    int4 sums[2][OCTETS];
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) sums[i % 2][i / 2] = 0;
    global const uint4 *queries = query_bytes;
    ROLLED for (uint step = 0; step < steps; step++) {
      if (AHEAD && place / 4 * steps + step + AHEAD < BLOCK / 4 * steps)
        FETCH_AHEAD(row_bytes + 128 * AHEAD + 4 * lane);
      UNROLL for (int octet = 0; octet < OCTETS; octet++)
        UNROLL for (int i = 0; i < 4; i++)
          sums[i % 2][octet] = multiply_bytes(sums[i % 2][octet], row_bytes + i % 2 * 64 + i / 2 * 32,
                                              queries + octet * 32, i / 2);
      row_bytes += 128, queries += 32 * OCTETS;
    }

    READ_AGAIN(own_terms);
    float fixed[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const long row = first_row + 8 * (place + i) + lane / 4;
      fixed[i] = fabs(terms[i].x) == SURELY ? terms[i].x : 0;
      if (HAS_MASKS && !OWN_MASKS && !qualifies(box, s, MASKS, 0, row)) fixed[i] = -SURELY;
    }
    UNROLL for (int j = 0; j < 2 * OCTETS; j++) {
      const uint query = first_query + j / 2 * 8 + j % 2;
      const float4 q = own_terms[j / 2 * 8 + j % 2];
      UNROLL for (int i = 0; i < 4; i++) {
        const int2 pair = i % 2 ? sums[i / 2][j / 2].hi : sums[i / 2][j / 2].lo;
        const float4 x = terms[i];
        float bound = x.x * (j % 2 ? pair.y : pair.x) + (x.y * q.y + (x.z * q.z + (x.w * q.w + fixed[i])));
        const long row = first_row + 8 * (place + i) + lane / 4;
        if (OWN_MASKS && !(query < box.rows && qualifies(box, s, MASKS, box.row + query, row)))
          bound = -SURELY;
        bound = as_float(bitselect(as_uint(bound), place + i, BLOCK - 1u));
        second[j] = fmax(second[j], fmin(highest[j], bound));
        highest[j] = fmax(highest[j], bound);
      }
    }
  }

  UNROLL for (int j = 0; j < 2 * OCTETS; j++) {
    const long query = first_query + j / 2 * 8 + j % 2, at = (2 * query * spans + span) * 8 + lane / 4;
    if (query < box.rows) bounds[at] = highest[j], bounds[at + 8 * spans] = second[j];
  }
}
