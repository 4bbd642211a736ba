// From the layout of weights.cl to that of shuffled.cl. A work-item writes one word.

#define BITS (WEIGHTS == INT4 ? 4 : 8)

INLINE uint code_at(global const uchar *b, const uint depth, const long column, const uint k) {
  if (k >= depth) return WEIGHTS == INT4 ? 8 : 0;
  global const uchar *quad = (global const uchar *)values_at(group_of(b, depth, column, k), column, k);
  return WEIGHTS == INT4 ? ((global const uint *)quad)[column % 4] >> k % 8 * 4 & 15 : quad[column % 4];
}

kernel void shuffle_weights(const long depth, const long first_block, const long blocks,
                            global const uchar *restrict from, global uint *restrict to) {
  const long steps = (depth + STEP - 1) / STEP, at = first_block * (BLOCK_BYTES / 4) + get_global_id(0);
  const long block = at / (BLOCK_BYTES / 4), panel = block / steps * PANEL;
  const uint byte = at % (BLOCK_BYTES / 4) * 4, first_k = block % steps * STEP;
  if (block >= first_block + blocks) return;
  if (byte < SLICES_AT) {
    const uint k = min(first_k + byte / HEAD_BYTES * HEAD_DEPTH, (uint)depth - 1);
    to[at] = *(global const uint *)(group_of(from, depth, panel, k) + byte % HEAD_BYTES);
    return;
  }
  const uint place = (byte - SLICES_AT) / 4, word = place % SLICE_WORDS;
  const uint item = place / SLICE_WORDS % 128, slice = place / SLICE_WORDS / 128;
  // A register holds a run of k. The word's fields are the first of each of its runs, and so on.
  const uint run = AS_BYTES ? 4 : 2, registers = 32 / BITS / run;
  uint bits = 0;
  UNROLL for (uint i = 0; i < 32 / BITS; i++) {
    const uint number = word * registers + i % registers;
    const uint k = first_k + slice * SLICE + (number / 2 * 4 + item % 4) * run + i / registers;
    bits |= code_at(from, depth, panel + item / 4 * 2 + number % 2, k) << i * BITS;
  }
  to[at] = bits;
}
