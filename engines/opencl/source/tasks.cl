// How Hopper's persistent groups share the tiles out, and add up those that are split along K.

// Tiles from `whole` on would leave the last wave short, so each is cut into `splits` along K.
typedef struct { long tiles, whole, splits; } Division;

typedef struct {
  Place place;
  int first, steps;
  uint tile, split;
} Task;

INLINE uint tasks_of(const Division x) { return x.whole + (x.tiles - x.whole) * x.splits; }

// Those of this group.
#define FOR_TASKS(number, division) \
  ROLLED for (uint number = get_group_id(0); number < tasks_of(division); number += get_num_groups(0))

// A tile has that many `rows` and `columns` of the box, and all of K that many `steps`.
INLINE Task task_of(const Box box, const Division division, const uint number, const uint rows,
                    const uint columns, const int steps) {
  const uint whole = division.whole, cut = division.tiles - whole, splits = division.splits;
  Task task = {{0, 0, 0}, 0, steps, number, 0};
  if (number >= whole) {
    task.split = (number - whole) / cut, task.tile -= task.split * cut;
    task.first = task.steps * task.split / splits;
    task.steps = task.steps * (task.split + 1) / splits - task.first;
  }
  task.place = place_of(box, task.tile, rows, columns);
  return task;
}

// A warp leaves its sums of a split, for that `strip` of 16 rows, in `partial`. The last to do so adds
// up all of them, in the order of K, and gets true. It leaves its counter at zero, for the next launch.
INLINE bool add_splits(part *d, const Division division, const Task task, const uint strip,
                       global uint4 *partial, global uint *counters) {
  const uint lane = get_local_id(0) % 32, splits = division.splits;
  const uint slot = (task.tile - division.whole) * 4 * CONSUMERS + strip;
  const int per_unit = 16 / sizeof(part), units = TILE_N / 2 / per_unit;
  union { uint4 all; uint word[4]; part lane[16 / sizeof(part)]; } x;
  partial += slot * splits * units * 32 + lane;
  UNROLL for (int i = 0; i < units; i++) {
    UNROLL for (int j = 0; j < per_unit; j++) x.lane[j] = d[per_unit * i + j];
    partial[(task.split * units + i) * 32] = x.all;
  }
  uint earlier = 0;
  SYNC_WARP();
  if (lane == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier) : "l"((ulong)(counters + slot)), "r"(splits - 1) : "memory");
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(earlier));
  SYNC_WARP();
  if (earlier < splits - 1) return false;
  UNROLL for (int i = 0; i < TILE_N / 2; i++) d[i] = 0;
  ROLLED for (uint split = 0; split < splits; split++, partial += units * 32)
    UNROLL for (int i = 0; i < units; i++) {
      asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                   : "l"((ulong)(partial + 32 * i)));
      UNROLL for (int j = 0; j < per_unit; j++) d[per_unit * i + j] += x.lane[j];
    }
  return true;
}
