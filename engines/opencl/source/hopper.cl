// Hopper's copy engine and its barriers, in PTX.
//
// The OpenCL compiler targets sm_90, which lacks the instructions marked SM90A. They compile as
// comments, and ptx.py uncovers them when it retargets the program.

#define SM90A "//SM90A "
#define MAP_BYTES 128
#define BEGIN() asm volatile(SM90A "wgmma.fence.sync.aligned;\n" ::: "memory")
#define COMMIT() asm volatile(SM90A "wgmma.commit_group.sync.aligned;\n" ::: "memory")

// The copy engine and wgmma take their operands from registers that a warp shares. ptxas keeps them
// there only if it can tell that the lanes agree, or that one is alone. These two tell it.
INLINE uint warp_number() {
  uint warp = get_local_id(0) / 32;
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(warp));
  return warp;
}

INLINE bool is_elected() {
  uint is;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(is));
  return is;
}

INLINE uint2 load_shared(const uint at) {
  uint x, y;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "r"(at) : "memory");
  return (uint2)(x, y);
}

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

// The copy engine may remember an earlier map at that address.
INLINE void acquire_map(const ulong map) {
  asm volatile(SM90A "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n" :: "l"(map) : "memory");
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
INLINE ulong matrix_descriptor(const uint at, const uint offset, const bool is_across) {
  return upsample(64u | 1u << 30, (at & 0x3FFFF) / 16 + (offset / 16 + (is_across ? 512 : 1) * 0x10000));
}
