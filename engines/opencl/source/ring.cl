// A ring of stages in shared memory. One warpgroup fills them, and the others multiply them.
// Each stage has two of the `barriers`: one says that it is full, and one that it is empty again.
//
//   TILE_M   of the instructions' results. A warpgroup takes 64 of them
//   STAGES   length of the ring
//   FETCHING_REGISTERS, MULTIPLYING_REGISTERS   of a work-item in each role

#define CONSUMERS ((TILE_M + 63) / 64)
#define THREADS (128 * (CONSUMERS + 1))

typedef struct {
  uint stage, phase;
} Turn;

INLINE Turn next(const Turn turn) {
  const bool wraps = turn.stage == STAGES - 1;
  const Turn after = {wraps ? 0 : turn.stage + 1, turn.phase ^ wraps};
  return after;
}

// ptx.py gives it its size.
INLINE uint shared_memory() {
  uint shared;
  asm volatile(".shared .align 1024 .b8 ring[1024];\n mov.u32 %0, ring;" : "=r"(shared));
  return shared;
}

INLINE uint full_of(const uint barriers, const uint stage) { return barriers + 8 * stage; }
INLINE uint empty_of(const uint barriers, const uint stage) { return barriers + 8 * (STAGES + stage); }

// By one warp. So many arrivals fill a stage, and so many empty it.
INLINE void init_ring(const uint barriers, const uint filling, const uint emptying) {
  const uint lane = get_local_id(0) % 32;
  if (lane >= STAGES) return;
  init_barrier(full_of(barriers, lane), filling);
  init_barrier(empty_of(barriers, lane), emptying);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void await_full(const uint barriers, const Turn turn) {
  wait_for(full_of(barriers, turn.stage), turn.phase, false);
}

INLINE void await_empty(const uint barriers, const Turn turn) {
  wait_for(empty_of(barriers, turn.stage), turn.phase ^ 1, true);
}

// Only the waits for empty stages give up, so they go on until the last one has been used.
INLINE void await_end(const uint barriers, Turn turn) {
  ROLLED for (int stage = 0; stage < STAGES; stage++, turn = next(turn)) await_empty(barriers, turn);
}

// Registers go from the warpgroup that fetches to those that multiply.
INLINE void give_registers() {
  if (CONSUMERS > 1)
    asm volatile(SM90A "setmaxnreg.dec.sync.aligned.u32 %0;\n" :: "n"(FETCHING_REGISTERS));
}

INLINE void take_registers() {
  if (CONSUMERS > 1)
    asm volatile(SM90A "setmaxnreg.inc.sync.aligned.u32 %0;\n" :: "n"(MULTIPLYING_REGISTERS));
}
