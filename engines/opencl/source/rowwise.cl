// `normalize` and `softmax`. STORED is the accumulator. A group of THREADS has some rows, each with
// a team of `width` work-items, which take its quads in turn. The epilogue's `c` describes the mask.
//
//   SOFTMAX, LAYER, L2   the kind; else it is `rms`
//   HELD                 0, or the quads of a work-item, if it keeps all of them in registers
//   IN_QUADS             the rows are held, and are whole quads. Then these are known too, so
//                        that no branch comes between two loads:
//   A_DTYPE, OUT_DTYPE, HAS_MASK, MASK_STEP

#define FAN 8  // A team's values are combined so many at a time.
#define LANES ((sum4)(0, 1, 2, 3))

// Every work-item gets the sum of its team's lanes or, with `greatest`, their maximum.
INLINE sum reduce(local sum *shared, const uint width, const sum4 lanes, const bool greatest) {
#define COMBINED(x, y) (greatest ? fmax(x, y) : (x) + (y))
  const uint item = get_local_id(0);
  sum own = COMBINED(COMBINED(lanes.x, lanes.y), COMBINED(lanes.z, lanes.w));
  uint gap = 1;
#if IS_AMPERE_OR_LATER && STORED == FLOAT32
  for (; gap < min(width, 32u); gap *= 2) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(own), "r"(gap));
    own = COMBINED(own, other);
  }
#endif
  for (; gap < width; gap *= FAN) {
    const uint reach = min(FAN * gap, width), first = item & ~(reach - gap);
    barrier(CLK_LOCAL_MEM_FENCE);
    shared[item] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    own = shared[first];
    for (uint i = gap; i < reach; i += gap) own = COMBINED(own, shared[first + i]);
  }
  return own;
}

INLINE sum4 powers(const sum4 x, const sum top, const sum scale) {
  return select(exp((x - top) * fabs(scale)), (sum4)0, x == -INFINITY);
}

// What is left out, or lies past the row, is −∞.
INLINE sum4 masked(const sum4 x, const bool has_mask, global const uchar *mask, const long at,
                   const int step, const int count) {
  const sum4 flags = has_mask ? load_quad(mask, BOOL, at, step, count) : 1;
  return select((sum4)-INFINITY, x, flags != 0 & LANES < (sum)count);
}

// The quad from column i on, which is the work-item's j-th.
#define FIRST (4 * (get_local_id(0) & (width - 1)))
#if IN_QUADS
#define COUNT(stop) 4
#define AT(first) ((first) + min(i, (int)a_stack.columns - 4) & ~3L)
#else
#define COUNT(stop) (int)min((stop) - i, (column)4)
#define AT(first) ((first) + i)
#endif
#if HELD
typedef int column;
#define ALL UNROLL for (int j = 0, i = FIRST; j < HELD; j++, i += 4 * width)
#define EACH ALL if (i < n)
#define HOLD(term) ALL if (IN_QUADS || i < n) held[j] = term
#define HELD_OR(term) held[j]
#else
typedef long column;
#define EACH for (long i = FIRST; i < n; i += 4 * width)
#define HOLD(term)
#define HELD_OR(term) (term)
#endif

// The team's sum of a term. Carries keep a long row's accurate.
#define SUM(result, term)                                   \
  do {                                                      \
    sum4 total = 0, lost = 0;                               \
    EACH {                                                  \
      lost += select((sum4)0, term, LANES < (sum)COUNT(n)); \
      if (!HELD) CARRY(sum4, total, lost);                  \
    }                                                       \
    result = reduce(shared, width, total + lost, false);    \
  } while (0)

INLINE sum4 squared(const sum4 x) { return x * x; }

// The epilogue's alpha is the scale, and its beta epsilon.
kernel IN_GROUPS_OF(THREADS)
void rowwise(Box box, Stack a_stack, Epilogue epilogue, const long team,
             global const void *a, global const uchar *mask, global const sum *weight,
             global const sum *bias, global void *out) {
  local sum shared[THREADS];
#if IN_QUADS
  a_stack.dtype = A_DTYPE, epilogue.dtype = OUT_DTYPE, box.columns &= ~3L, box.column &= ~3L;
#endif
  const uint width = team;
  const long line = get_global_id(0) >> (31 - clz(width)), matrix = line / box.rows;
  // Teams past the last row have nothing to read, but must still meet the barriers.
  const column n = matrix < box.batches ? a_stack.columns : 0;
  const column stop = min((column)(box.column + box.columns), n);
  const long batch = box.batch + min(matrix, box.batches - 1), row = box.row + line - matrix * box.rows;
  const long first = broadcast_index(a_stack, matrix_of(a_stack, batch), row, 0);
  sum4 held[HELD + 1];
#define LOADED load_quad(a, a_stack.dtype, AT(first), 1, COUNT(n))
#if SOFTMAX
  const long flags = broadcast_index(epilogue.c, matrix_of(epilogue.c, batch), row, 0);
  const int step = IN_QUADS ? MASK_STEP : epilogue.c.columns > 1;
  const bool has_mask = IN_QUADS ? HAS_MASK : mask != 0;
  const sum sign = copysign((sum)1, epilogue.alpha);
#define MASKED masked(sign * LOADED, has_mask, mask, step ? AT(flags) : flags, step, COUNT(n))
#define POWERS powers(HELD_OR(MASKED), top, epilogue.alpha)
  HOLD(MASKED);
  sum4 tops = -INFINITY;
  EACH tops = fmax(tops, HELD_OR(MASKED));
  const sum top = reduce(shared, width, tops, true);
  HOLD(POWERS);
  sum whole;
  SUM(whole, HELD_OR(POWERS));
  const sum factor = whole == 0 ? 0 : 1 / whole;
#else
#define A HELD_OR(LOADED)
  HOLD(LOADED);
  sum rough = 0, fine = 0, square;
#if LAYER  // The mean comes in two parts, so that a large one costs no digits.
  SUM(rough, A);
  rough /= n;
  SUM(fine, A - rough);
  fine /= n;
#endif
  SUM(square, squared(A - rough - fine));
  const sum epsilon = epilogue.beta, norm = sqrt(L2 ? square : square / n + epsilon);
  const sum factor = 1 / (L2 && norm < epsilon ? epsilon : norm);
#endif
  EACH if (i >= box.column && i < stop) {
#if SOFTMAX
    const sum4 y = HELD_OR(POWERS) * factor;
#else
    sum4 y = (A - rough - fine) * factor;
    if (weight) y *= load_quad(weight, STORED, i, 1, COUNT(n));
    if (bias) y += load_quad(bias, STORED, i, 1, COUNT(n));
#endif
    store_activated(epilogue, y, out, line * box.columns + i - box.column, COUNT(stop));
  }
}
