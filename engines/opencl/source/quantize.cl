// A work-group turns one row or query into bytes, and the four terms that bound what those lose.
// The bound of a pair is the product of their terms, with the sum of their bytes for the first:
//
//   row     step   ‖error‖         ‖bytes‖ · step   offset
//   query          ‖query‖ / unit  ‖error‖ / unit   β / unit
//
// Bytes lie as mma.sync takes them: 16 rows by 32 of K, or 8 queries by 64, to a warp's load.
//
//   OCTETS    in a strip of queries, or 0 for rows
//   THREADS

#define QUERIES (OCTETS > 0)
#define ROUNDING 0x1p-20  // Sixteen roundings in float32.
#define GREATEST_TERM 0x1p58
#define LEAST_TERM 0x1p-100
#define DEEPEST 130000  // Beyond it, a sum of bytes might wrap.

INLINE bool is_safe(const double squares) { return squares > 0x1p-900 && squares < 0x1p900; }

// Over the group: the sums of three lanes, and the greatest of the last.
INLINE double4 gathered(local double4 *board, const double4 own) {
  barrier(CLK_LOCAL_MEM_FENCE);
  board[get_local_id(0)] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  double4 all = 0;
  for (int i = 0; i < THREADS; i++) all = (double4)(all.xyz + board[i].xyz, fmax(all.w, board[i].w));
  return all;
}

// All that a warp loads for one step lies together: 32 rows, or a strip of queries.
INLINE long word_at(const long line, const long words, const long word) {
  const long height = QUERIES ? 8 * OCTETS : 32, within = line % height;
  const long step = line / height * height * words + word / 16 * height * 16;
  const long lane = line % 8 * 4 + word % 4;
  if (QUERIES) return step + within / 8 * 128 + lane * 4 + word / 4 % 4;
  return step + (within / 16 * 2 + word / 8 % 2) * 128 + lane * 4 + word / 4 % 2 * 2 + line / 8 % 2;
}

// Lines from `count` on are padding. `wide` is for queries alone.
kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void quantize(const long dtype, const long depth, const long first, const long count,
              global const void *from, global const double *centre, global uint *bytes,
              global float4 *terms, global double *wide) {
  local double4 board[THREADS];
  const long line = get_group_id(0), item = get_local_id(0), length = line < count ? depth : 0;
#define ELEMENT(k) load_element(from, dtype, (first + line) * depth + (k))

  double4 own = 0;
  for (long k = item; k < length; k += THREADS) {
    const double x = ELEMENT(k), mu = centre[k];
    own = (double4)(own.xyz + (double3)(x * x, x * mu, mu * mu), fmax(own.w, fabs(x)));
    if (QUERIES) wide[line * (VALUES + depth) + VALUES + k] = x;
  }
  const double4 plain = gathered(board, own);
  const double factor = COSINE && plain.w > 0 ? 1 / sqrt(plain.x) : 1;
  const double norm = sqrt(plain.x) * factor, along = plain.y * factor, centre_norm = sqrt(plain.z);
  const bool leans = is_safe(plain.z) && along > ROUNDING * norm * centre_norm;
  const double beta = L2 || !QUERIES ? 1 : leans ? along / plain.z : 0;
#define CENTRED(k) (ELEMENT(k) * factor - beta * centre[k])

  own = 0;
  for (long k = item; k < length; k += THREADS) {
    const double y = CENTRED(k);
    own = (double4)(own.xy + y * (double2)(y, centre[k]), 0, fmax(own.w, fabs(y)));
  }
  const double4 centred = gathered(board, own);
  const double slack = double_slack(depth);
#if QUERIES
  const double step = fmax(centred.w / 127, fmax(beta / GREATEST_TERM, 0x1p-900));
  const double weight = beta / step, drift = L2 ? 0 : 2 * slack * norm / step;
  const double fixed = L2 ? -centred.x * (1 - slack) / 2 : along + 2 * slack * norm * centre_norm;
  const bool fits = (L2 || is_safe(plain.x)) && isfinite(fixed) && drift < GREATEST_TERM &&
                    (beta == 0 || weight > 1 / GREATEST_TERM);
#else
  const double step = (float)fmax(centred.w / 127, LEAST_TERM);
  const double offset = L2 ? -centred.x / 2 : centred.y;
  const bool fits = (!COSINE || is_safe(plain.x) || plain.w == 0) &&
                    sqrt(centred.x) < GREATEST_TERM && fabs(offset) < GREATEST_TERM;
#endif
  const bool is_bounded = fits && line < count && depth <= DEEPEST;

  own = 0;
  const long words = (depth + STEP - 1) / STEP * (STEP / 4);
  for (long word = item; word < words; word += THREADS) {
    uint four = 0;
    for (int i = 0; i < 4; i++) {
      const double z = is_bounded && 4 * word + i < depth ? CENTRED(4 * word + i) / step : 0;
      const double byte = clamp(rint(z), -127.0, 127.0);
      own.xyz += (double3)(z * z, (z - byte) * (z - byte), byte * byte);
      four |= ((uint)(int)byte & 255) << 8 * i;
    }
    bytes[word_at(line, words, word)] = four;
  }
  const double4 norms = sqrt(gathered(board, own)) * (1 + ROUNDING);
  if (item) return;
#if QUERIES
  const double error = norms.y + ROUNDING * (norms.x + norms.y);
  terms[line] = is_bounded ? (float4)(0, (float)(norms.x + drift), (float)(error + drift), (float)weight)
                           : (float4)0;
  if (line >= count) return;
  wide[line * (VALUES + depth) + CONSTANT] = fixed;
  wide[line * (VALUES + depth) + UNIT] = is_bounded ? step : NAN;
#else
  const double4 bounded = (double4)(step, step * norms.y + LEAST_TERM, step * norms.z,
                                    offset + fabs(offset) * ROUNDING + LEAST_TERM);
  const float unbounded = isnan(plain.x) || line >= count ? -SURELY : SURELY;
  terms[line] = is_bounded ? convert_float4(bounded) : (float4)(unbounded, 0, 0, 0);
#endif
}
