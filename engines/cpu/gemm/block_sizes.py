"""Block and task sizes for the blocked kernels, from the cache sizes, and the scratch they need."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.gemm.block import SUMS_ROW_BYTES, TABLE_AT
from engines.cpu.gemm.block_loops import TAIL_READ_BYTES
from engines.cpu.jit.code import CACHE_LINE
from engines.cpu.machine import TILE_ROWS, Caches
from engines.cpu.microkernels.contract import STRIP_PITCH
from engines.cpu.output.long_sums import MOST_SLICES, TOTAL_WIDENING
from engines.cpu.output.split_k import SplitK
from engines.cpu.threads.work_stealing import SHARED_AT
from engines.memo import lazy
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import BLOCK_STEPS, GemmProblem, IntegerEpilogue
from engines.ops.problem import Box
from engines.planner.tiling import balance, ceil_div, round_up

FEWEST_PANELS = 4  # That a block has room for, so that a strip is fetched for several tiles.
MATRIX_PANELS = 16  # Likewise, for the matrix unit. Half will do, if no strip is packed.
PACKED_STRIP_PANELS = 3  # The fewest that repay packing a strip, even if they crowd L2.
TRANSPOSED_STRIPS = 8  # 48 rows, which is whole cache lines in every dtype of 4 bytes or more.
TASKS_PER_THREAD = 1, 4, 10  # Few read the least, and many end the most evenly.
PREPARED_TASKS = (*TASKS_PER_THREAD, 24)  # They pack no B, so they can be smaller.
GRAIN_BYTES = 256 << 10  # Of B, for a lone strip to claim at once. Then claiming costs under 1%.
MOST_GROUPS = 8  # Of a tile's panels in such a grain, so that its sums stay in L1.
SHALLOWEST_SPLIT = 32  # Steps.
# A block of a far B that is read in place is *brief*: its runs are long enough to fetch well, and
# so few that they can wait in L2.
BRIEF_STEPS, BRIEF_RUN_BYTES = 128, 1024
MAX_PARTIAL_ROWS = 1536  # Bounds the scratch of sums that cannot wait in `out`.


class KBlocks(NamedTuple):
    elements: int  # Of a section, in one block.
    sections: int  # In one block.
    blocks: int
    steps: int  # In one block.
    total_steps: int


class Sharing(NamedTuple):
    """How threads divide a window."""

    task: Box
    block_columns: int = 0  # Where a task is several blocks of a prepared B.
    pack_columns: int = 0  # Of a task that packs, where threads prepare the window's B first.
    grain: int = 1  # Tasks are dealt out in this many parts, each of a panel, and claimed together.

    @property
    def columns(self) -> int:
        """Of one block."""
        return self.block_columns or self.task[2]


class Layout(NamedTuple):
    """Fields of `Work`."""

    block_columns: int
    pack_columns: int
    task_columns: int
    task_grain: int
    k_block: int
    section_block: int
    k_blocks: int
    slice_blocks: int
    packed_blocks: int
    splits: int
    split_blocks: int
    panel_bytes: int
    strip_bytes: int
    strips_per_pack: int
    sums_in_out: bool
    margins_at: int
    strips_at: int
    slot_at: int
    sums_at: int
    totals_at: int
    worker_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Blocks:
    problem: GemmProblem
    caches: Caches
    arithmetic: Arithmetic
    packs_a: bool
    prepared: bool = False
    most_in_slice: int | None = None  # Blocks of K that one turn takes, if not all.
    most_splits: int = 1
    in_place: bool = False
    tile_panels: int = 1  # The panels that a tile takes at once.

    @lazy
    def slice_blocks(self) -> int:
        if not self.most_in_slice:
            return self.depth.blocks
        fewest = ceil_div(self.depth.blocks, MOST_SLICES) * self.problem.has_long_sums
        blocks = balance(self.depth.blocks, max(self.most_in_slice, fewest))
        return blocks // self.most_splits * self.most_splits or blocks

    @lazy
    def split_blocks(self) -> int:
        return ceil_div(self.slice_blocks, self.most_splits)

    @lazy
    def splits(self) -> int:
        return ceil_div(self.slice_blocks, self.split_blocks)

    def split_sums(self, window: Box) -> SplitK | None:
        _, rows, columns = window
        if self.splits == 1:
            return None
        return SplitK(self.splits, rows, columns, self.arithmetic.accumulator)

    def splitting_k(self, window: Box, threads: int) -> Iterator["Blocks"]:
        """Ways to divide K too, if adding the splits could cost less than sharing A and B does."""
        (batches, rows, columns), steps = window, self.depth.total_steps
        if threads == 1 or batches > 1 or columns >= 4 * threads * self.arithmetic.panel_columns:
            return
        most, seen = steps // max(min(rows, columns), SHALLOWEST_SPLIT), {1}
        for count in (4 * threads, *(threads >> each for each in range(threads.bit_length() - 1))):
            sums = count <= most and (blocks := replace(self, most_splits=count)).split_sums(window)
            if sums and sums.splits not in seen and sums.nbytes <= threads * self.caches.l2 // 4:
                seen.add(sums.splits)
                yield blocks

    @lazy
    def slices(self) -> int:
        return ceil_div(self.depth.blocks, self.slice_blocks)

    @lazy
    def packed_blocks(self) -> int:
        """Blocks of K in one panel of a packed B."""
        return self.depth.blocks if self.prepared else self.slice_blocks

    @lazy
    def form(self) -> str:
        """All that a prepared B depends on, given its bytes. Pieces of a table mostly share it."""
        problem, arithmetic, epilogue = self.problem, self.arithmetic, self.problem.epilogue
        has_sums = isinstance(epilogue, IntegerEpilogue) and epilogue.a_zero_point
        words = arithmetic.name, arithmetic.b, arithmetic.panel_vectors
        shape = problem.b.transposed, problem.k, problem.sections
        return sys.intern(f"cpu {words} {shape} {has_sums}")  # So it is found without being read.

    @lazy
    def has_tails(self) -> bool:
        """Whether A is read where it lies, though its rows end within a word."""
        problem, a, arithmetic = self.problem, self.problem.a, self.arithmetic
        is_plain = a.dtype == arithmetic.a and not (self.packs_a or a.transposed or problem.patches)
        return is_plain and problem.k >= TAIL_READ_BYTES and problem.k % arithmetic.depth > 0

    @lazy
    def a_suits_registers(self) -> bool:
        """Whether the matrix unit can load A where it lies."""
        problem, arithmetic = self.problem, self.arithmetic
        return self._has_whole_chunks and problem.a.dtype == arithmetic.a and not problem.patches

    @lazy
    def _has_whole_chunks(self) -> bool:
        problem, arithmetic = self.problem, self.arithmetic
        is_plain = arithmetic.is_amx and problem.b.dtype == arithmetic.b and problem.sections == 1
        return is_plain and problem.k % (arithmetic.depth * arithmetic.step_unit) == 0

    @lazy
    def is_brief(self) -> bool:
        return self.in_place and self.problem.b.nbytes > 2 * self.caches.l2

    @lazy
    def interleaves_rows(self) -> bool:
        """Whether a packed strip's rows lie side by side, word by word."""
        is_wanted = self.problem.a.transposed or self.arithmetic.is_mmla
        return self.packs_a and is_wanted and not self.arithmetic.is_amx

    @lazy
    def strip_step_bytes(self) -> int:
        return max(STRIP_PITCH, self.arithmetic.strip_rows) * self.arithmetic.word_bytes

    @lazy
    def usual_steps(self) -> int:
        caches, panel_steps = self.caches, self.caches.block_bytes // self.arithmetic.row_bytes
        if not self.arithmetic.is_amx:
            return min(caches.strip_bytes // self.strip_step_bytes, panel_steps // FEWEST_PANELS)
        # The unit idles while sums are loaded and stored, which costs more than outgrowing L1 does.
        is_deep = self.prepared and self._has_whole_chunks
        return panel_steps // (MATRIX_PANELS // 2 if is_deep else MATRIX_PANELS)

    @lazy
    def depth(self) -> KBlocks:
        """Of a prepared B it depends on B alone, so that it serves any A."""
        arithmetic, k, sections = self.arithmetic, self.problem.k, self.problem.sections
        limit = self.usual_steps
        if self.problem.has_long_sums:
            limit = min(limit, BLOCK_STEPS)
        if self.is_brief:
            limit = min(limit, BRIEF_STEPS)
        steps, unit = ceil_div(k, arithmetic.depth), arithmetic.words_per_vector
        if self.prepared and not arithmetic.is_amx and sections * steps <= 2 * limit:
            limit *= 2  # Storing each sum just once is worth narrower blocks.
        if self.most_splits > 1 and not (self.prepared or self.most_in_slice):
            limit = balance(ceil_div(sections * steps, self.most_splits), limit, unit)
        if steps > limit:
            block = balance(steps, limit, unit)
            count = sections * ceil_div(steps, block)
            return KBlocks(block * arithmetic.depth, 1, count, block, sections * steps)
        group = balance(sections, limit // steps)
        return KBlocks(k, group, ceil_div(sections, group), group * steps, sections * steps)

    @lazy
    def sums_in_out(self) -> bool:
        fits = DTYPES[self.problem.out_dtype].size == self.arithmetic.sum_bytes
        return fits and not self.problem.top_k and self.splits == 1

    @lazy
    def sums_are_own(self) -> bool:
        """Whether they lie in a worker's scratch, and not in `out` or beside it."""
        return not self.sums_in_out and self.slices == self.splits == 1

    @lazy
    def padded_steps(self) -> int:
        return round_up(self.depth.steps, self.arithmetic.step_unit)

    @lazy
    def strip_bytes(self) -> int:
        if self.interleaves_rows or self.arithmetic.is_amx:
            return round_up(self.padded_steps * self.strip_step_bytes, CACHE_LINE)
        row = self.depth.steps * self.arithmetic.word_bytes + CACHE_LINE  # Packers write vectors.
        return TILE_ROWS * round_up(row, CACHE_LINE)

    @lazy
    def panel_bytes(self) -> int:
        return self.padded_steps * self.arithmetic.row_bytes + SUMS_ROW_BYTES

    @lazy
    def prepared_bytes(self) -> int:
        return self.problem.b.matrices * self._packed_bytes(self.problem.n)

    def _packed_bytes(self, columns: int) -> int:
        panels = ceil_div(columns, self.arithmetic.panel_columns)
        return panels * self.packed_blocks * self.panel_bytes

    @lazy
    def most_panels(self) -> int:
        """Of a block."""
        most = max(self.caches.block_bytes // (self.depth.steps * self.arithmetic.row_bytes), 1)
        brief = ceil_div(BRIEF_RUN_BYTES, self.arithmetic.row_bytes)
        return min(most, brief) if self.is_brief else most

    def sharings(self, window: Box, threads: int) -> Iterator[Sharing]:
        (batches, rows, columns), width = window, self.arithmetic.panel_columns
        unit = self.arithmetic.strip_rows
        panels, strips = ceil_div(columns, width), ceil_div(rows, unit)
        if self.splits * batches * panels * strips < threads:
            return
        widest = self.most_panels
        tallest = MAX_PARTIAL_ROWS if self.sums_are_own and self.depth.blocks > 1 else rows

        def height(parts: int) -> int:
            return balance(rows, min(ceil_div(strips, parts) * unit, tallest), unit)

        if self.tile_panels > 1 and batches == self.splits == 1:
            yield self._by_panels(panels, threads)
            return
        if self.prepared:
            yield from self._prepared_sharings(window, threads, widest, height)
            return
        if self.splits > 1:
            per_split = ceil_div(threads, self.splits)
            for across in {1, per_split}:
                task_columns = balance(panels, min(widest, ceil_div(panels, across))) * width
                heights = {height(each * per_split // across) for each in TASKS_PER_THREAD}
                yield from (Sharing((1, each, task_columns)) for each in heights)
            return
        if threads == 1 or batches >= 4 * threads:
            task_batches = balance(batches, ceil_div(batches, 16 * threads))
            yield Sharing((task_batches, height(1), balance(panels, widest) * width))
            return
        heights = {height(parts) for parts in (1, 2, 4, threads, 4 * threads, 16 * threads)}
        widths = {balance(panels, widest >> halvings) for halvings in range(4)}
        if self.is_brief:
            widths = {widest, ceil_div(panels, round_up(ceil_div(panels, widest), threads))}
        for task_panels in widths:
            yield from (Sharing((1, each, task_panels * width)) for each in heights)
        together = self._packed_bytes(columns)
        if batches == 1 and not self.in_place and together <= threads * self.caches.block_bytes:
            parts = ceil_div(4 * threads, self.slice_blocks)
            for each in self._prepared_sharings(window, threads, widest, height):
                yield each._replace(pack_columns=ceil_div(panels, parts) * width)

    def _by_panels(self, panels: int, threads: int) -> Sharing:
        """Tasks of whole groups would leave threads uneven."""
        enough = ceil_div(GRAIN_BYTES, self.panel_bytes * self.slice_blocks)
        grain = min(enough, MOST_GROUPS * self.tile_panels, ceil_div(panels, threads))
        grain = round_up(grain, self.tile_panels)
        columns = grain * self.arithmetic.panel_columns
        return Sharing((1, self.arithmetic.strip_rows, columns), block_columns=columns, grain=grain)

    def _prepared_sharings(
        self, window: Box, threads: int, widest: int, height: Callable[[int], int]
    ) -> Iterator[Sharing]:
        (batches, rows, columns), width = window, self.arithmetic.panel_columns
        panels = ceil_div(columns, width)
        # Where A stays in L2 a block is one panel, and B is read straight through. Otherwise two
        # blocks share the room of one, since the next is fetched while this one is in use.
        a_bytes = rows * self.split_blocks * self.depth.steps * self.arithmetic.word_bytes
        block = ceil_div(widest, 2)
        if self.packs_a:
            block = max(block, PACKED_STRIP_PANELS)
        elif a_bytes <= self.caches.block_bytes / 2:
            block = 1
        block, unit = round_up(block, self.tile_panels), self.tile_panels
        task_batches, sharings = ceil_div(batches, 16 * threads), set()
        for each in PREPARED_TASKS if threads > 1 else (1,):
            parts = ceil_div(each * threads, batches * self.splits)
            square = max(round(math.sqrt(parts * rows / columns)), 1)
            fewest = (ceil_div(parts, ceil_div(panels, least)) for least in (block, 1))
            for row_parts in {1} if threads == block == 1 else {square, *fewest}:
                most = round_up(ceil_div(panels, max(parts // row_parts, 1)), unit)
                task_panels = balance(panels, most, unit)
                task = task_batches, height(row_parts), task_panels * width
                sharings.add(Sharing(task, block_columns=balance(task_panels, block, unit) * width))
        yield from sharings

    def layout(self, sharing: Sharing, window: Box) -> Layout:
        """A worker's scratch is [records][table][margins][packed strips][slot][sums][totals]."""
        rows, columns, depth = sharing.task[1], sharing.columns, self.depth
        arithmetic = self.arithmetic
        width, height = arithmetic.panel_columns, arithmetic.strip_rows
        strips = TRANSPOSED_STRIPS if self.problem.a.transposed and not arithmetic.is_amx else 1
        strip_bytes = self.strip_bytes * self.packs_a
        margins_at = round_up(TABLE_AT + 8 * max(depth.sections * height, width), CACHE_LINE)
        margins = height * depth.sections * depth.elements * bool(self.problem.patches)
        size = max(DTYPES[x].size for x in (self.problem.a.dtype, arithmetic.a))
        strips_at = round_up(margins_at + margins * size, CACHE_LINE)
        slot_at = strips_at + strips * strip_bytes
        slot_panels = 0 if sharing.block_columns else 1 if self.in_place else columns // width
        sums_at = slot_at + slot_panels * self.panel_bytes
        sums = (rows if depth.blocks > 1 else height) * columns * self.sums_are_own
        totals_at = sums_at + sums * arithmetic.sum_bytes
        totals = rows * columns * TOTAL_WIDENING * self.problem.has_long_sums
        shared_bytes = self._packed_bytes(window[2]) * (sharing.pack_columns > 0)
        if self.slices == 1 and (splits := self.split_sums(window)):
            shared_bytes = splits.nbytes
        return Layout(
            columns, sharing.pack_columns, sharing.task[2] // sharing.grain, sharing.grain,
            depth.elements, depth.sections, depth.blocks,
            self.slice_blocks, self.packed_blocks, self.splits, self.split_blocks, self.panel_bytes,
            strip_bytes, strips, self.sums_in_out, margins_at, strips_at, slot_at, sums_at,
            totals_at, round_up(totals_at + totals * arithmetic.sum_bytes, 2 * CACHE_LINE),
            SHARED_AT + shared_bytes,
        )  # fmt: skip
