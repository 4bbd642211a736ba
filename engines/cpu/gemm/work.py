"""The record of the kernels that take B in packed blocks."""

from engines.cpu.jit.native import integers, record_reader
from engines.cpu.work import Work
from engines.ops.gemm_problem import Patches


class BlockedWork(Work):
    _fields_ = integers(
        # A, and the patches of it that a convolution reads.
        "a_size a_along a_in_place has_tails fetches_a sections convolving", *Patches._fields,
        # B, as it is given and as it is packed.
        "b_size b_along b_quantized b_prepared b_in_place b_group b_word_bytes b_streams",
        "depth step_unit panel_columns panel_bytes packed_blocks",
        # Tasks, blocks and tiles.
        "task_grain block_columns pack_columns section_block split_blocks",
        "strip_rows strip_bytes strips_per_pack tile_panels epilogue_columns sums_in_out",
        "margins_at strips_at slot_at sums_at totals_at",  # Offsets in a worker's scratch.
        # Zero points: which sums they need, and ones in the dtypes of A and B to take them with.
        "needs_row_sums needs_column_sums a_ones b_ones",
        "block_loop pack_a pack_b subtract_zero_points carry release_amx",  # Routines.
        "word_bytes a_step",  # Of A as tiles read it: a word, and from one step to the next.
    )  # fmt: skip


blocked_at = record_reader(BlockedWork)
