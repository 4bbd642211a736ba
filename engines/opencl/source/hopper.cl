// Hopper's copy engine and its barriers, in PTX.
//
// The OpenCL compiler targets sm_90, which lacks the instructions marked SM90A. They compile as
// comments, and ptx.py uncovers them when it retargets the program.

#define SM90A "//SM90A "
#define MAP_BYTES 128
#define BEGIN() asm volatile(SM90A "wgmma.fence.sync.aligned;\n" ::: "memory")
#define COMMIT() asm volatile(SM90A "wgmma.commit_group.sync.aligned;\n" ::: "memory")

INLINE void init_barrier(const uint barrier, const uint arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

// A wait that `gives_up` fails the kernel after a while: better an error than a device that hangs.
INLINE void wait_for(const uint barrier, const uint phase, const bool gives_up) {
  uint done, tries = 0;
  do {
    if (gives_up && ++tries == 1 << 24) asm volatile("trap;");
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 " selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(barrier), "r"(phase) : "memory");
  } while (!done);
}

INLINE void expect_bytes(const uint barrier, const uint bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(barrier), "r"(bytes) : "memory");
}

INLINE void arrive(const uint barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// As soon as the work-item's own small copies have landed.
INLINE void arrive_when_copied(const uint barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

#define SET_FIELD(field, size, constraint, ordinal, value)                                        \
  asm volatile(SM90A "tensormap.replace.tile." field ".shared::cta.b1024." size " [%0], " ordinal \
               "%1;\n" :: "r"(draft), constraint(value) : "memory")

// One warp writes a tensor map of [matrices][lines][line_bytes], whose boxes are `box_lines` lines
// of 128 bytes, swizzled like a chunk. The copy engine pads what a box overhangs with zeros, and
// drops it when storing. OpenCL has no call that encodes a map, so it is drafted in shared memory.
INLINE void write_map(const ulong map, const uint draft, global const void *tensor,
                      const Lines lines, const uint box_lines, const bool rounds_to_tf32) {
  const uint lane = get_local_id(0) % 32, size = rounds_to_tf32 ? 4 : 1;
  asm volatile("st.shared.b32 [%0], 0;" :: "r"(draft + 4 * lane) : "memory");
  SYNC_WARP();
  if (lane == 0) {
    SET_FIELD("global_address", "b64", "l", "", (ulong)tensor);
    SET_FIELD("rank", "b32", "n", "", 2);
    SET_FIELD("box_dim", "b32", "r", "0, ", 128 / size);
    SET_FIELD("box_dim", "b32", "r", "1, ", box_lines);
    SET_FIELD("box_dim", "b32", "r", "2, ", 1);
    SET_FIELD("global_dim", "b32", "r", "0, ", (uint)lines.line_bytes / size);
    SET_FIELD("global_dim", "b32", "r", "1, ", (uint)lines.lines);
    SET_FIELD("global_dim", "b32", "r", "2, ", (uint)lines.matrices);
    SET_FIELD("global_stride", "b64", "l", "0, ", lines.pitch);
    SET_FIELD("global_stride", "b64", "l", "1, ", lines.pitch * lines.lines);
    SET_FIELD("element_stride", "b32", "r", "0, ", 1);
    SET_FIELD("element_stride", "b32", "r", "1, ", 1);
    SET_FIELD("element_stride", "b32", "r", "2, ", 1);
    if (rounds_to_tf32) SET_FIELD("elemtype", "b32", "n", "", 11);
    else SET_FIELD("elemtype", "b32", "n", "", 0);
    SET_FIELD("interleave_layout", "b32", "n", "", 0);
    SET_FIELD("swizzle_mode", "b32", "n", "", 3);
    SET_FIELD("fill_mode", "b32", "n", "", 0);
  }
  SYNC_WARP();
  asm volatile(SM90A "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
               ".sync.aligned [%0], [%1], 128;\n" :: "l"(map), "r"(draft) : "memory");
}

INLINE void acquire_map(const ulong map) {
  asm volatile(SM90A "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
               :: "l"(map) : "memory");
}

INLINE void load_box(const uint to, const ulong map, const int x, const int line, const int matrix,
                     const uint barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(to), "l"(map), "r"(x), "r"(line), "r"(matrix), "r"(barrier) : "memory");
}

// Plain bytes need no map. They are whole units, and aligned.
INLINE void load_bytes(const uint to, global const void *from, const uint count, const uint barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(to), "l"((ulong)from), "r"(count), "r"(barrier) : "memory");
}

INLINE void store_box(const uint from, const ulong map, const int x, const int line,
                      const int matrix) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               " cp.async.bulk.commit_group;"
               :: "l"(map), "r"(x), "r"(line), "r"(matrix), "r"(from) : "memory");
}

// How wgmma finds lines that the copy engine laid down: 128-byte swizzle, 8 lines to 1024 bytes.
// Where they run across K, each 64 rows or columns of the tile are a box of their own.
INLINE ulong matrix_descriptor(const uint at, const bool is_across) {
  return (at & 0x3FFFF) >> 4 | (is_across ? 512ul : 1ul) << 16 | 64ul << 32 | 1ul << 62;
}
