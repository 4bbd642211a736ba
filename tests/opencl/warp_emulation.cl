// Stands in for warp.cl on any device, by PTX's description of each instruction.

typedef uint pair;

INLINE uint pick_bytes(const uint low, const uint high, const uint which) {
  uint x = 0;
  for (int i = 0; i < 4; i++) {
    const char byte = upsample(high, low) >> 8 * (which >> 4 * i & 7);
    x |= (uint)(uchar)(which >> 4 * i & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return x;
}

#if IN_FLOAT16
#define from_narrow from_float16
#define to_narrow to_float16
#else
#define from_narrow from_bfloat16
#define to_narrow to_bfloat16
#endif

INLINE float2 both_of(const pair x) { return (float2)(from_narrow(x), from_narrow(x >> 16)); }

INLINE pair round_to_pair(const float2 x) { return upsample(to_narrow(x.s1), to_narrow(x.s0)); }

INLINE pair fused_pairs(const pair x, const pair y, const pair z) {
  return round_to_pair(fma(both_of(x), both_of(y), both_of(z)));
}

INLINE uint4 load_from_run(global const uint4 *from) { return *from; }

// Lanes pass their registers through `board`, which has six words for each.
#define multiply_tile(...) multiply_through(board, __VA_ARGS__)
INLINE float4 multiply_through(local uint *board, float4 sums, const uint4 left,
                               const uint2 right) {
  const uint item = get_local_id(0), g = item % 32 / 4, t = item % 4;
  vstore4(left, 0, board + 6 * item);
  vstore2(right, 2, board + 6 * item);
  barrier(CLK_LOCAL_MEM_FENCE);
  local const uint *warp = board + 6 * (item - item % 32);
  for (int i = 0; i < 8; i++) {
    const int lane = i % 4, later = i / 4;
    local const uint *rows = warp + 6 * (4 * g + lane) + 2 * later;
    local const uint *columns = warp + 6 * (8 * t + lane) + 4 + later;
    const float2 upper = both_of(rows[0]), lower = both_of(rows[1]);
    const float2 even = both_of(columns[0]), odd = both_of(columns[6 * 4]);
    sums += (float4)(upper.s00, lower.s00) * (float4)(even.s0, odd.s0, even.s0, odd.s0) +
            (float4)(upper.s11, lower.s11) * (float4)(even.s1, odd.s1, even.s1, odd.s1);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return sums;
}

#define load_rights(from) transposed_through(board, *(from))
INLINE uint4 transposed_through(local uint *board, const uint4 row) {
  const uint item = get_local_id(0), g = item % 32 / 4, t = item % 4;
  vstore4(row, 0, board + 6 * item);
  barrier(CLK_LOCAL_MEM_FENCE);
  uint x[4];
  for (int i = 0; i < 4; i++) {
    local const uint *even = board + 6 * (item - item % 32 + 8 * i + 2 * t) + g / 2;
    x[i] = upsample((ushort)(even[6] >> g % 2 * 16), (ushort)(even[0] >> g % 2 * 16));
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return vload4(0, x);
}

#define of_other_lane(...) swapped_through(board, __VA_ARGS__)
INLINE float2 swapped_through(local uint *board, const float2 x, const uint bits) {
  vstore2(as_uint2(x), 0, board + 6 * get_local_id(0));
  barrier(CLK_LOCAL_MEM_FENCE);
  const uint2 other = vload2(0, board + 6 * (get_local_id(0) ^ bits));
  barrier(CLK_LOCAL_MEM_FENCE);
  return as_float2(other);
}

#define lanes_where(holds) counted_through(board, holds)
INLINE uint counted_through(local uint *board, const uint holds) {
  board[get_local_id(0)] = holds;
  barrier(CLK_LOCAL_MEM_FENCE);
  uint lanes = 0;
  for (int i = 0; i < 32; i++) lanes |= (uint)(board[get_local_id(0) / 32 * 32 + i] != 0) << i;
  barrier(CLK_LOCAL_MEM_FENCE);
  return lanes;
}

INLINE void begin_copy(local uint4 *to, global const void *from, const bool is_read) {
  *to = is_read ? *(global const uint4 *)from : 0;
}

INLINE void await_copies() {}

// Hundreds of unrolled barriers would take minutes to compile.
#undef UNROLL
#define UNROLL ROLLED
