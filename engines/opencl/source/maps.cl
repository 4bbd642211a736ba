// Writes the tensor maps of a launch. OpenCL has no call that encodes one, so each is drafted in
// shared memory, by a warp of its own.

// Of [matrices][lines][line_bytes]. Its boxes are `box_lines` lines of 128 bytes, swizzled like a
// chunk. The copy engine pads what a box overhangs with zeros, and drops it when storing.
typedef struct {
  long lines, matrices, line_bytes, pitch, box_lines, rounds_to_tf32;
} Map;

#define SET_FIELD(field, size, constraint, ordinal, value)                                        \
  asm volatile(SM90A "tensormap.replace.tile." field ".shared::cta.b1024." size " [%0], " ordinal \
               "%1;\n" :: "r"(draft), constraint(value) : "memory")

kernel void write_maps(const Map first, const Map second, const Map third, global const void *a,
                       global const void *b, global const void *c, global uchar *maps) {
  const uint warp = get_local_id(0) / 32, lane = get_local_id(0) % 32;
  const Map map = warp == 0 ? first : warp == 1 ? second : third;
  global const void *tensor = warp == 0 ? a : warp == 1 ? b : c;
  if (!tensor) return;
  uint draft;
  asm volatile(".shared .align 128 .b8 drafts[384];\n mov.u32 %0, drafts;" : "=r"(draft));
  draft += warp * MAP_BYTES;
  asm volatile("st.shared.b32 [%0], 0; bar.warp.sync -1;" :: "r"(draft + 4 * lane) : "memory");
  if (lane == 0) {
    const uint size = map.rounds_to_tf32 ? 4 : 1;
    SET_FIELD("global_address", "b64", "l", "", (ulong)tensor);
    SET_FIELD("rank", "b32", "n", "", 2);
    SET_FIELD("box_dim", "b32", "r", "0, ", 128 / size);
    SET_FIELD("box_dim", "b32", "r", "1, ", (uint)map.box_lines);
    SET_FIELD("box_dim", "b32", "r", "2, ", 1);
    SET_FIELD("global_dim", "b32", "r", "0, ", (uint)map.line_bytes / size);
    SET_FIELD("global_dim", "b32", "r", "1, ", (uint)map.lines);
    SET_FIELD("global_dim", "b32", "r", "2, ", (uint)map.matrices);
    SET_FIELD("global_stride", "b64", "l", "0, ", map.pitch);
    SET_FIELD("global_stride", "b64", "l", "1, ", map.pitch * map.lines);
    SET_FIELD("element_stride", "b32", "r", "0, ", 1);
    SET_FIELD("element_stride", "b32", "r", "1, ", 1);
    SET_FIELD("element_stride", "b32", "r", "2, ", 1);
    if (map.rounds_to_tf32) SET_FIELD("elemtype", "b32", "n", "", 11);
    else SET_FIELD("elemtype", "b32", "n", "", 0);
    SET_FIELD("interleave_layout", "b32", "n", "", 0);
    SET_FIELD("swizzle_mode", "b32", "n", "", 3);
    SET_FIELD("fill_mode", "b32", "n", "", 0);
  }
  asm volatile("bar.warp.sync -1;\n"
               SM90A "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
               ".sync.aligned [%0], [%1], 128;\n"
               :: "l"((ulong)(maps + warp * MAP_BYTES)), "r"(draft) : "memory");
}
