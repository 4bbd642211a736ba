// Narrow weights in the order of wgmma's registers: [panel][step], with a block for each.
//
//   block    128 of K: the heads of its groups as they were, and then four slices
//     slice    32 of K: a few words for each work-item of a warpgroup
//
// Work-item 4c + t has the columns 2c and 2c + 1, in turn, in the registers of an instruction.
//
//   AS_BYTES   the instruction takes the bytes as they are. Otherwise they are widened to pairs

#define STEP 128
#define SLICE 32
#define SLICE_WORDS (WEIGHTS == INT4 ? 2 : 4)
#define HEAD_DEPTH (GROUP_DEPTH && GROUP_DEPTH < STEP ? GROUP_DEPTH : STEP)
#define SLICES_AT (STEP / HEAD_DEPTH * HEAD_BYTES)
#define BLOCK_BYTES (SLICES_AT + STEP / SLICE * 128 * 4 * SLICE_WORDS)
