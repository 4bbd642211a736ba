// A work-group finds the k best rows for one query, in one slice of the blocks.
//
// It first scores some rows with high bounds, whose k-th best sets the bar. Then it scores every
// row whose bound reaches that, a list at a time, and raises the bar after each list.
//
//   TABLE     the dtype of the rows, and SIZE its bytes
//   LOCAL     the entries that local memory has room for, or 0 if the list is in global memory
//   FETCHED   `table` has only the rows that earlier launches asked for: see fetched_rows.py

#define NO_KEY LONG_MIN  // As in ranking.py, whose order the keys have.
#define NO_ROW UINT_MAX
#define PER_UNIT (16 / SIZE)
#if LOCAL
#define LIST local
#else
#define LIST global
#endif
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

typedef struct { long k, length, slices; } Lists;  // `length` is a power of two, and above k.

INLINE long flip(const long bits) { return bits < 0 ? bits ^ LONG_MAX : bits; }

INLINE bool is_better(const long key, const uint row, const long other_key, const uint other_row) {
  return key > other_key || (key == other_key && row < other_row);
}

#if TABLE == FLOAT64
typedef double element;
#elif TABLE == FLOAT32
typedef float element;
#elif TABLE == INT8
typedef char element;
#elif TABLE == UINT8
typedef uchar element;
#else
typedef ushort element;
#endif

// To the sum itself, and the squares of the row and of the query.
INLINE double3 add_term(const double3 sums, const double q, const element stored) {
  const double x = TABLE == FLOAT16 ? from_float16(stored)
                   : TABLE == BFLOAT16 ? from_bfloat16(stored) : stored;
  if (COSINE) return fma((double3)(q, x, q), (double3)(x, x, q), sums);
  return (double3)(L2 ? fma(q - x, q - x, sums.x) : fma(q, x, sums.x), 0, 0);
}

// Every sum is taken in the order of K, so equal rows score equally.
INLINE long key_of(global const double *query, global const element *row, const int depth) {
  const int units = depth % PER_UNIT ? 0 : depth / PER_UNIT;
  double3 sums = 0;
  LOOK_AHEAD for (int i = 0; i < units; i++) {
    const union { uint4 all; element lane[PER_UNIT]; } unit = {((global const uint4 *)row)[i]};
    UNROLL for (int j = 0; j < PER_UNIT; j++)
      sums = add_term(sums, query[i * PER_UNIT + j], unit.lane[j]);
  }
  for (int k = units * PER_UNIT; k < depth; k++) sums = add_term(sums, query[k], row[k]);
  double merit = L2 ? -sqrt(sums.x) : sums.x;
  if (COSINE) {
    const double norms = sqrt(sums.y) * sqrt(sums.z), cosine = merit / norms;
    merit = norms == 0 ? 0 : cosine > 1 ? 1 : cosine < -1 ? -1 : cosine;
  }
  return isnan(merit) ? NO_KEY : merit == 0 ? 0 : flip(as_long(merit));
}

// No row that scores as much has a bound under this. It allows for the bits that name a row.
INLINE float bar_of(const long key, global const double *query, const long depth) {
  const double merit = as_double(flip(key));
  const double score = L2 ? -merit * merit * (1 + double_slack(depth)) / 2 : merit;
  const double bar = (score - query[CONSTANT]) / query[UNIT];
  const double lower = bar * (bar > 0 ? 1 - 0x1p-16 : 1 + 0x1p-16) - 0x1p-120;
  return fmin(fmax(lower, -0.5 * SURELY), 0.5 * SURELY);  // NaN becomes the lowest.
}

// Bitonic, with the best first.
INLINE void sort(LIST long *keys, LIST uint *rows, const uint length) {
  for (uint run = 2; run <= length; run *= 2)
    for (uint gap = run / 2; gap > 0; gap /= 2) {
      SYNC();
      for (uint pair = get_local_id(0); pair < length / 2; pair += get_local_size(0)) {
        const uint i = 2 * pair - (pair & (gap - 1)), j = i + gap, row = rows[i], other_row = rows[j];
        const long key = keys[i], other_key = keys[j];
        if (is_better(key, row, other_key, other_row) == ((i & run) != 0))
          keys[i] = other_key, keys[j] = key, rows[i] = other_row, rows[j] = row;
      }
    }
  SYNC();
}

INLINE uint row_of(const Box box, const uint block, const uint place) {
  return (box.column / SPAN + block / 8) * SPAN + 8 * place + block % 8;
}

typedef struct { long rows, is_first; } Fetched;

// The row's place in `table`. One that is not there yet is asked for, once, and counts as no row.
INLINE uint place_of(const uint row, const Fetched fetched, global uint *places, global uint *asked) {
  if (!FETCHED) return row;
  const uint place = atomic_cmpxchg(places + row, NO_ROW, NO_ROW - 1);
  if (place == NO_ROW) {
    const uint own = atomic_inc(asked);
    asked[1 + own] = row;
    atomic_xchg(places + row, own);
  }
  return place < fetched.rows ? place : NO_ROW;
}

// `all_keys` and `all_rows` are [query][slice][length], with the best k of each first.
kernel void rescore(const Box box, const Search s, const Lists lists,
                    global const double *restrict wide, MASK_PARAMETERS, global const float *bounds,
                    global long *all_keys, global uint *all_rows, global const element *restrict table,
                    const Fetched fetched, global uint *places, global uint *asked) {
  const uint item = get_local_id(0), threads = get_local_size(0), length = lists.length;
  const uint query = get_group_id(0) / lists.slices, slice = get_group_id(0) % lists.slices;
  const uint spans = spans_of(box), first = 8 * (spans * (long)slice / lists.slices);
  const uint end = 8 * (spans * (slice + 1L) / lists.slices);
  global const float *highest = bounds + 16L * query * spans, *second = highest + 8 * spans;
  wide += query * (VALUES + s.depth);
  all_keys += (long)get_group_id(0) * length, all_rows += (long)get_group_id(0) * length;
  local uint count;
#if LOCAL
  local long keys[LOCAL];
  local uint rows[LOCAL];
#else
  global long *keys = all_keys;
  global uint *rows = all_rows;
#endif

  for (uint i = item; i < length; i += threads) {
    float most = -SURELY / 2;
    uint row = NO_ROW;
    LOOK_AHEAD for (uint block = first + i; block < end; block += length) {
      const float bound = highest[block];
      if (bound > most) most = bound, row = row_of(box, block, as_uint(bound) % BLOCK);
    }
    rows[i] = row;
  }

  // The first list only sets the bar. A work-item goes through its blocks four at a time, and
  // `pending` has a bit for each row of its latest block that is not yet listed.
  uint kept = 0, listed = length, next = first + 4 * item, block = 0, pending = 0;
  if (FETCHED && fetched.is_first) next = end;  // There is no bar yet.
  float bar = -SURELY;
  for (bool is_first = true;; is_first = false) {
    SYNC();
    for (uint i = kept + item; i < length; i += threads) {
      const uint row = i < listed ? rows[i] : NO_ROW;
      const bool counts = qualifies(box, s, MASKS, box.row + query, row);
      const uint place = counts ? place_of(row, fetched, places, asked) : NO_ROW;
      keys[i] = place == NO_ROW ? NO_KEY : key_of(wide + VALUES, table + place * s.depth, s.depth);
      if (keys[i] == NO_KEY) rows[i] = NO_ROW;
    }
    if (item == 0) count = is_first ? 0 : lists.k;
    sort(keys, rows, length);
    if (!is_first && listed <= length) break;

    bar = fmax(bar, bar_of(keys[lists.k - 1], wide, s.depth));
    kept = is_first ? 0 : lists.k;
    while (pending || next < end) {
      if (pending) {
        const uint at = atomic_inc(&count), place = 31 - clz(pending);
        if (at >= length) break;
        rows[at] = row_of(box, block, place);
        pending ^= 1u << place;
      } else if (next % 4 == 0 && !any(*(global const float4 *)(highest + next) >= bar)) {
        next += 4 * threads;
      } else {
        block = next++;
        if (next % 4 == 0) next += 4 * (threads - 1);
        const float bound = highest[block];
        // A device that flushes subnormals has lost the row of such a bound.
        const bool is_alone = bound >= bar && second[block] < bar && fabs(bound) >= FLT_MIN;
        pending = is_alone ? 1u << as_uint(bound) % BLOCK : bound >= bar ? UINT_MAX : 0;
      }
    }
    SYNC();
    listed = count;
  }
#if LOCAL
  for (uint i = item; i < lists.k; i += threads) all_keys[i] = keys[i], all_rows[i] = rows[i];
#endif
}
