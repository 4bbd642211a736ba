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

INLINE Turn skipping(const Turn turn, const uint steps) {
  const Turn after = {(turn.stage + steps) % STAGES, turn.phase ^ (turn.stage + steps) / STAGES % 2};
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

// By the whole group, since each barrier takes a while. So many arrivals fill a stage, and so many
// empty it.
INLINE void init_ring(const uint barriers, const uint filling, const uint emptying) {
  const uint warp = warp_number();
  if (is_elected()) {
    ROLLED for (uint i = warp; i < 2 * STAGES; i += THREADS / 32)
      init_barrier(barriers + 8 * i, i < STAGES ? filling : emptying);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void await_full(const uint barriers, const Turn turn) {
  wait_for(full_of(barriers, turn.stage), turn.phase, false);
}

INLINE void await_empty(const uint barriers, const Turn turn) {
  wait_for(empty_of(barriers, turn.stage), turn.phase ^ 1, true);
}

// Only the waits for empty stages give up, so one of them sees the last stage used.
INLINE void await_end(const uint barriers, const Turn turn) {
  const Turn last = {(turn.stage ? turn.stage : STAGES) - 1, turn.phase ^ (turn.stage > 0)};
  await_empty(barriers, last);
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

// Warpgroups that start their instructions together also finish together, and leave the tensor cores
// idle while they do the rest. Where that is much, they go IN_TURNS. Barrier 1 + i lets warpgroup i go.
INLINE void await_tensor_cores(const uint warp) {
  if (IN_TURNS) asm volatile("bar.sync %0, 256;" :: "r"(1 + warp / 4) : "memory");
}

INLINE void pass_tensor_cores(const uint warp) {
  if (IN_TURNS) asm volatile("bar.arrive %0, 256;" :: "r"(1 + (warp / 4 + 1) % CONSUMERS) : "memory");
}
