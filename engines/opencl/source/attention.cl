// Attention in 16-bit floats on the tensor cores. A group takes some queries of one head, and each
// of its four warps STRIPS times 16 of them, whose scores never leave its registers.
//
// Keys come in blocks. Each raises the greatest score so far, and what earlier blocks have added is
// scaled down to match. The next block arrives meanwhile. Any order of the depth will do, so a lane
// takes whole units of q and of k.
//
//   DEPTH, WIDTH    of a head, in units of 8 elements
//   CAUSAL
//   MASK            0; 1 if it is by key; 2 if by query too

#define KEYS (DEPTH > 8 || WIDTH > 8 ? 32 : 64)  // Two blocks must fit 48 KB.
#define HEIGHT (64 * STRIPS)
#define STEPS ((DEPTH + 3) / 4)  // Each is 32 of the depth.
#define TILES ((WIDTH + 1) / 2 * 2)
// Rows of these lengths meet no bank twice.
#define K_PITCH (4 * (STEPS | 1))
#define V_PITCH (TILES + 1)

#define V_AT (KEYS * K_PITCH)

// `scale` is in powers of two, and its sign is `flips`, which are the sign bits of a pair.
typedef struct {
  long heads, keys, flips, scale, lead[3];
} Attention;

typedef struct {
  long start, row_stride, strides[3];
} Matrices;

INLINE long offset_of(const Matrices x, const uint3 at) {
  return x.start + at.s0 * x.strides[0] + at.s1 * x.strides[1] + at.s2 * x.strides[2];
}

// What lies past the last key or column is zeros.
INLINE void fetch_block(local uint4 *to, const int pitch, const int padded, global const ushort *from,
                        const long stride, const int units, const int first, const int keys) {
  UNROLL for (int i = 0; i < KEYS * padded; i += 128) {
    const uint at = i + get_local_id(0), row = at / padded, unit = at % padded;
    const bool is_read = first + (int)row < keys && unit < units;
    if (KEYS * padded % 128 == 0 || row < KEYS)
      begin_copy(to + row * pitch + unit, from + (is_read ? (first + row) * stride + 8 * unit : 0), is_read);
  }
}

#define FETCH(first)                                                                             \
  do {                                                                                           \
    local uint4 *to = blocks[(first) / KEYS % 2];                                                \
    fetch_block(to, K_PITCH, 4 * STEPS, k, k_at.row_stride, DEPTH, first, keys);                 \
    fetch_block(to + V_AT, V_PITCH, TILES, v, v_at.row_stride, WIDTH, first, keys);              \
    UNROLL for (int i = 0, key = first + lane; i < KEYS / 32; i++, key += 32)                    \
      flags[i] = key >= keys ? 0 : MASK == 1 ? mask[key * mask_at.row_stride] : 1;               \
  } while (0)

kernel IN_GROUPS_OF(128)
void attention(const Box box, const Attention all, const Matrices q_at, const Matrices k_at,
               const Matrices v_at, const Matrices mask_at, global const ushort *q,
               global const ushort *k, global const ushort *v, global const uchar *mask,
               global pair *out) {
  local uint4 blocks[2][KEYS * (K_PITCH + V_PITCH)];
  const float scale = as_float((uint)all.scale);
  const uint lane = get_local_id(0) % 32, heads = all.heads;
  const uint down = ((uint)box.rows + HEIGHT - 1) / HEIGHT, number = get_group_id(0) / down;
  // The last rows go first, since they have the most keys if it is causal.
  const int corner = (down - 1 - get_group_id(0) % down) * HEIGHT, last_row = box.row + box.rows - 1;
  const int row = box.row + corner + get_local_id(0) / 32 * 16 * STRIPS + lane / 4;
  const int keys = CAUSAL ? min((int)all.keys, (int)box.row + corner + HEIGHT) : all.keys;
  const uint matrix = box.batch * heads + number, outer = matrix / (uint)all.lead[2];
  const uint3 at = {outer / (uint)all.lead[1], outer % (uint)all.lead[1], matrix % (uint)all.lead[2]};
  q += offset_of(q_at, at), k += offset_of(k_at, at), v += offset_of(v_at, at), mask += offset_of(mask_at, at);
  uint flags[KEYS / 32];  // Of the block that is under way, for the keys with the lane's number.
  FETCH(0);

  uint4 queries[STRIPS][2][STEPS];  // For a lane's two rows of each strip.
  float2 tops[STRIPS], totals[STRIPS];
  float4 sums[STRIPS][TILES];
  UNROLL for (int s = 0; s < STRIPS; s++) {
    UNROLL for (int i = 0; i < 2 * STEPS; i++) {
      global const ushort *line = q + min(row + 16 * s + i % 2 * 8, last_row) * q_at.row_stride;
      const uint unit = i / 2 * 4 + lane % 4;
      queries[s][i % 2][i / 2] = unit < DEPTH ? ((global const uint4 *)line)[unit] ^ (uint)all.flips : 0;
    }
    tops[s] = -INFINITY, totals[s] = 0;
    UNROLL for (int j = 0; j < TILES; j++) sums[s][j] = 0;
  }

  ROLLED for (int first = 0; first < keys; first += KEYS) {
    await_copies();
    barrier(CLK_LOCAL_MEM_FENCE);
    local const uint4 *k_block = blocks[first / KEYS % 2], *v_block = k_block + V_AT;
    uint kept[KEYS / 32];
    UNROLL for (int i = 0; i < KEYS / 32; i++) kept[i] = lanes_where(flags[i] != 0);
    if (first + KEYS < keys) FETCH(first + KEYS);
    float4 scores[STRIPS][KEYS / 8];
    UNROLL for (int j = 0; j < KEYS / 8; j++)
      UNROLL for (int step = 0; step < STEPS; step++) {
        const uint4 key = k_block[(8 * j + lane / 4) * K_PITCH + 4 * step + lane % 4];
        UNROLL for (int s = 0; s < STRIPS; s++) {
          const uint4 x = queries[s][0][step], y = queries[s][1][step];
          const float4 half_way =
              multiply_tile(step ? scores[s][j] : 0, (uint4)(x.s0, y.s0, x.s1, y.s1), key.lo);
          scores[s][j] = multiply_tile(half_way, (uint4)(x.s2, y.s2, x.s3, y.s3), key.hi);
        }
      }

    if (MASK == 2 || ~(kept[0] & kept[KEYS / 32 - 1]) || (CAUSAL && first + KEYS > box.row + corner))
      UNROLL for (int j = 0; j < KEYS / 8; j++) {
        const int4 key = first + 8 * j + 2 * (int)(lane % 4) + (int4)(0, 1, 0, 1);
        const uint4 bits = (kept[j / 4] >> 2 * (lane % 4)) & (uint4)(1, 2, 1, 2) << (uint4)(j % 4 * 8);
        UNROLL for (int s = 0; s < STRIPS; s++) {
          const int4 own = row + 16 * s + (int4)(0, 0, 8, 8);
          int4 is_kept = bits != 0;
#if CAUSAL
          is_kept &= key <= own;
#endif
#if MASK == 2
          const long4 x = convert_long4(min(key, (int4)(keys - 1))) * mask_at.row_stride +
                          convert_long4(min(own, (int4)last_row));
          is_kept &= (int4)(mask[x.s0], mask[x.s1], mask[x.s2], mask[x.s3]) != 0;
#endif
          scores[s][j] = select((float4)-INFINITY, scores[s][j], is_kept);
        }
      }

    uint4 weights[STRIPS][KEYS / 16];
    UNROLL for (int s = 0; s < STRIPS; s++) {
      float2 greatest = tops[s];
      UNROLL for (int j = 0; j < KEYS / 8; j++)
        greatest = fmax(greatest, fmax(scores[s][j].even, scores[s][j].odd));
      greatest = fmax(greatest, of_other_lane(greatest, 1));
      greatest = fmax(greatest, of_other_lane(greatest, 2));
      const float4 top = select(greatest, (float2)0, greatest == -INFINITY).s0011;
      const float4 factor = powers_of_two((tops[s].s0011 - top) * scale);
      tops[s] = greatest, totals[s] *= factor.even;
      UNROLL for (int j = 0; j < TILES; j++) sums[s][j] *= factor;
      UNROLL for (int j = 0; j < KEYS / 16; j++) {
        const float4 x = powers_of_two((scores[s][2 * j] - top) * scale);
        const float4 y = powers_of_two((scores[s][2 * j + 1] - top) * scale);
        totals[s] += x.even + x.odd + (y.even + y.odd);
        weights[s][j] = (uint4)(round_to_pair(x.lo), round_to_pair(x.hi), round_to_pair(y.lo),
                                round_to_pair(y.hi));
      }
    }
    UNROLL for (int i = 0; i < KEYS / 16; i++)
      UNROLL for (int j = 0; j < TILES; j += 2) {
        const uint4 values = load_rights(v_block + (16 * i + lane % 16) * V_PITCH + j + lane / 16);
        UNROLL for (int s = 0; s < STRIPS; s++) {
          sums[s][j] = multiply_tile(sums[s][j], weights[s][i], values.lo);
          sums[s][j + 1] = multiply_tile(sums[s][j + 1], weights[s][i], values.hi);
        }
      }
  }

  const long row_pairs = box.columns / 2;
  out += (number / heads * box.rows + row - box.row) * row_pairs + number % heads * 4 * WIDTH + lane % 4;
  UNROLL for (int s = 0; s < STRIPS; s++) {
    float2 total = totals[s] + of_other_lane(totals[s], 1);
    total += of_other_lane(total, 2);
    const float4 factor = select(1 / total, (float2)0, total == 0).s0011;
    UNROLL for (int j = 0; j < WIDTH; j++) {
      const float4 y = sums[s][j] * factor;
      if (row + 16 * s <= last_row) out[16 * s * row_pairs + 4 * j] = round_to_pair(y.lo);
      if (row + 16 * s + 8 <= last_row) out[(16 * s + 8) * row_pairs + 4 * j] = round_to_pair(y.hi);
    }
  }
}
