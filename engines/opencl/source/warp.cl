// Instructions of NVIDIA's that OpenCL C lacks. A `pair` is two bfloat16s or, with IN_FLOAT16,
// two float16s.

typedef uint pair;

#if IN_FLOAT16
#define NARROW "f16"
#else
#define NARROW "bf16"
#endif

// Each nibble of `which` chooses one of the eight bytes; with its high bit, only that one's sign.
INLINE uint pick_bytes(const uint low, const uint high, const uint which) {
  uint x;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(x) : "r"(low), "r"(high), "r"(which));
  return x;
}

// x · y + z
INLINE pair fused_pairs(const pair x, const pair y, const pair z) {
  pair result;
  asm("fma.rn." NARROW "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  return result;
}

INLINE pair round_to_pair(const float2 x) {
  pair y;
  asm("cvt.rn." NARROW "x2.f32 %0, %1, %2;" : "=r"(y) : "f"(x.s1), "f"(x.s0));
  return y;
}

// The rest of its cache line comes as far as L2.
INLINE uint4 load_from_run(global const uint4 *from) {
  uint x, y, z, w;
  asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"((ulong)from));
  return (uint4)(x, y, z, w);
}

// The warp adds 16 × 16 of `left` times 16 × 8 of `right` to `sums`. Lane 4g + t holds
//
//   left    rows g, g + 8, g, g + 8, at k = 2t, 2t, 2t + 8, 2t + 8 and the next
//   right   column g, at k = 2t, 2t + 8 and the next
//   sums    columns 2t and 2t + 1 of row g, and then of row g + 8
INLINE float4 multiply_tile(const float4 sums, const uint4 left, const uint2 right) {
  float x = sums.s0, y = sums.s1, z = sums.s2, w = sums.s3;
  asm("mma.sync.aligned.m16n8k16.row.col.f32." NARROW "." NARROW ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
      : "r"(left.s0), "r"(left.s1), "r"(left.s2), "r"(left.s3), "r"(right.s0), "r"(right.s1));
  return (float4)(x, y, z, w);
}

// Two `right`s, side by side, from 16 × 16 that lie by rows of k. Lane i gives the address of row
// i % 16, from column i / 16 · 8 on.
INLINE uint4 load_rights(local const uint4 *from) {
  uint x, y, z, w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"((uint)(size_t)from) : "memory");
  return (uint4)(x, y, z, w);
}

// What the lane holds whose number differs in those bits.
INLINE float2 of_other_lane(const float2 x, const uint bits) {
  float y[2] = {x.s0, x.s1};
  UNROLL for (int i = 0; i < 2; i++)
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(y[i]) : "r"(bits));
  return (float2)(y[0], y[1]);
}

// A bit for each.
INLINE uint lanes_where(const uint holds) {
  uint lanes;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1;}" : "=r"(lanes) : "r"(holds));
  return lanes;
}

// Of a unit or, unless it `is_read`, of zeros. It has arrived after `await_copies`.
INLINE void begin_copy(local uint4 *to, global const void *from, const bool is_read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((uint)(size_t)to), "l"((ulong)from), "r"(is_read ? 16 : 0) : "memory");
}

INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
