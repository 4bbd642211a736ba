// Narrow weights as pairs of 16-bit floats, which hold them exactly.
//
//   AS_FLOAT16   optional: the pairs are float16s, and not bfloat16s

#if AS_FLOAT16

INLINE pair fused_halves(const pair x, const pair y, const pair z) {
  pair result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  return result;
}

INLINE pair add_pairs(const pair x, const pair y) { return fused_halves(x, 0x3c003c00, y); }
INLINE pair both(const float x) { return to_float16(x) * 0x10001u; }

// 1024 plus the nibble, less 1032.
INLINE pair widen_nibbles(const uint shorts) {
  return add_pairs(mask_and_flip(shorts, 0x000f000f, 0x64006400), 0xe408e408);
}

INLINE pair widen_bytes(const uint shorts) {
  if (WEIGHTS == INT8) return add_pairs(mask_and_flip(shorts, 0x00ff00ff, 0x64806480), 0xe480e480);
  if (WEIGHTS == FLOAT8_E4M3FN) return fused_halves(shorts << 7 & 0xbf80bf80, 0x5c005c00, 0);
  return shorts << 8 & 0xff00ff00;
}

#else

INLINE pair add_pairs(const pair x, const pair y) { return fused_pairs(x, 0x3f803f80, y); }
INLINE pair both(const float x) { return round_to_pair((float2)x); }

// From the lowest nibble of each short: 128 plus that, less 136.
INLINE pair widen_nibbles(const uint shorts) {
  return add_pairs(mask_and_flip(shorts, 0x000f000f, 0x43004300), 0xc308c308);
}

// From the lower byte of each short. That of fp8 has its sign extended.
INLINE pair widen_bytes(const uint shorts) {
  if (WEIGHTS == INT8)  // 128 plus the low seven bits, less 128 or 256 by the sign.
    return add_pairs(mask_and_flip(shorts, 0x007f007f, 0x43004300),
                     mask_and_flip(shorts, 0x00800080, 0xc300c300));
  if (WEIGHTS == FLOAT8_E4M3FN)  // Its bits in their places, times 2^120.
    return fused_pairs(shorts << 4 & 0x87f087f0, 0x7b807b80, 0);
  const uint halves = shorts << 8 & 0xff00ff00;
  return round_to_pair(vload_half2(0, (const half *)&halves));
}

#endif
