"""Block and task sizes for the blocked kernels, from the cache sizes, and the scratch they need."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from engines.cpu.arithmetic import Arithmetic, arithmetic_for
from engines.cpu.blocks import PANEL_ROW_BYTES, STRIP_PITCH, TABLE_AT
from engines.cpu.code import CACHE_LINE
from engines.cpu.host import Box
from engines.cpu.machine import TILE_ROWS, Caches
from engines.cpu.walks import MAX_RING_CHUNKS, RING_AT, RING_SLOTS
from engines.ops.dtypes import DTYPES
from engines.ops.problem import GemmProblem
from engines.planner.tiling import balance, ceil_div, round_up

FEWEST_PANELS = 3  # That a block has room for, so that a strip is fetched for several tiles.
TRANSPOSED_STRIPS = 8  # 48 rows, which is whole cache lines in every dtype of 4 bytes or more.
RING_ROWS = 256  # To a thread. With fewer, fetching a block from a distant core cannot be hidden.
TASKS_PER_THREAD = 6  # With a prepared B. Each task begins with a block that was not prefetched.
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
    ring: bool = False
    block_columns: int = 0  # Where a task is several blocks of a prepared B.

    @property
    def columns(self) -> int:
        """Of one block."""
        return self.block_columns or self.task[2]


class Layout(NamedTuple):
    """Fields of `Work`."""

    block_columns: int
    k_block: int
    section_block: int
    k_blocks: int
    panel_bytes: int
    slot_bytes: int
    strip_bytes: int
    strips_per_pack: int
    sums_in_out: bool
    strips_at: int
    slot_at: int
    sums_at: int
    worker_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Blocks:
    problem: GemmProblem
    caches: Caches
    packs_a: bool
    prepared: bool = False

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_for(self.problem.a.dtype)

    @cached_property
    def depth(self) -> KBlocks:
        """It depends on B alone, so that a prepared B serves any A."""
        arithmetic, k, sections = self.arithmetic, self.problem.k, self.problem.sections
        limit = min(
            self.caches.strip_bytes // (STRIP_PITCH * arithmetic.word_bytes),
            self.caches.block_bytes // (FEWEST_PANELS * PANEL_ROW_BYTES),
        )
        steps = ceil_div(k, arithmetic.depth)
        if steps > limit:
            block = balance(steps, limit, arithmetic.words_per_vector)
            count = sections * ceil_div(steps, block)
            return KBlocks(block * arithmetic.depth, 1, count, block, sections * steps)
        group = balance(sections, limit // steps)
        return KBlocks(k, group, ceil_div(sections, group), group * steps, sections * steps)

    @cached_property
    def sums_in_out(self) -> bool:
        fits = DTYPES[self.problem.out_dtype].size == self.arithmetic.word_bytes
        return fits and not self.problem.top_k

    @property
    def panel_bytes(self) -> int:
        return (self.depth.steps + 1) * PANEL_ROW_BYTES

    @property
    def prepared_bytes(self) -> int:
        panels = self.problem.b.count * ceil_div(self.problem.n, self.arithmetic.panel_columns)
        return panels * self.depth.blocks * self.panel_bytes

    def sharings(self, window: Box, threads: int) -> Iterator[Sharing]:
        (batches, rows, columns), width = window, self.arithmetic.panel_columns
        panels, strips = ceil_div(columns, width), ceil_div(rows, TILE_ROWS)
        if batches * panels * strips < threads:
            return
        widest = max(self.caches.block_bytes // (self.depth.steps * PANEL_ROW_BYTES), 1)
        tallest = rows if self.sums_in_out or self.depth.blocks == 1 else MAX_PARTIAL_ROWS

        def height(parts: int) -> int:
            return balance(rows, min(ceil_div(strips, parts) * TILE_ROWS, tallest), TILE_ROWS)

        if self.prepared:
            yield from self._prepared_sharings(window, threads, widest, height)
            return
        if threads == 1 or batches >= 4 * threads:
            task_batches = balance(batches, ceil_div(batches, 16 * threads))
            yield Sharing((task_batches, height(1), balance(panels, widest) * width))
            return
        heights = {height(parts) for parts in (1, 2, 4, threads, 4 * threads, 16 * threads)}
        for task_panels in {balance(panels, widest >> halvings) for halvings in range(4)}:
            yield from (Sharing((1, each, task_panels * width)) for each in heights)
        if rows >= RING_ROWS * threads:
            chunk = ceil_div(strips, min(8 * threads, MAX_RING_CHUNKS)) * TILE_ROWS
            yield Sharing((1, chunk, balance(panels, widest) * width), ring=True)

    def _prepared_sharings(
        self, window: Box, threads: int, widest: int, height: Callable[[int], int]
    ) -> Iterator[Sharing]:
        (batches, rows, columns), width = window, self.arithmetic.panel_columns
        panels = ceil_div(columns, width)
        # Where A stays in L2 a block is one panel, and B is read straight through. Otherwise two
        # blocks share the room of one, since the next is fetched while this one is in use.
        a_bytes = rows * self.depth.total_steps * self.arithmetic.word_bytes
        block = 1 if a_bytes <= self.caches.block_bytes / 2 else ceil_div(widest, 2)
        parts = 1 if threads == 1 else ceil_div(TASKS_PER_THREAD * threads, batches)
        task_batches = ceil_div(batches, 16 * threads)
        for row_parts in {1, ceil_div(parts, ceil_div(panels, block)), ceil_div(parts, panels)}:
            task_panels = balance(panels, ceil_div(panels, ceil_div(parts, row_parts)))
            task = task_batches, height(row_parts), task_panels * width
            yield Sharing(task, block_columns=balance(task_panels, block) * width)

    def layout(self, sharing: Sharing, window_rows: int) -> Layout:
        """A worker's scratch is [row sums][table][packed strips][slot][waiting sums]."""
        rows, columns, ring, depth = sharing.task[1], sharing.columns, sharing.ring, self.depth
        word, width = self.arithmetic.word_bytes, self.arithmetic.panel_columns
        slot_bytes = 0 if self.prepared else columns // width * self.panel_bytes
        strips = TRANSPOSED_STRIPS if self.problem.a.transposed else 1
        strip_bytes = round_up((depth.steps + 1) * STRIP_PITCH * word, CACHE_LINE) * self.packs_a
        strips_at = round_up(TABLE_AT + 8 * max(depth.sections * TILE_ROWS, width), CACHE_LINE)
        slot_at = strips_at + strips * strip_bytes
        sums_at = slot_at + (0 if ring else slot_bytes)
        row_bytes = 0 if self.sums_in_out else columns * word
        own_bytes = sums_at + (rows if depth.blocks > 1 else TILE_ROWS) * row_bytes
        ring_bytes = RING_SLOTS * slot_bytes + (depth.blocks > 1) * window_rows * row_bytes
        return Layout(
            columns, depth.elements, depth.sections, depth.blocks, self.panel_bytes, slot_bytes,
            strip_bytes, strips, self.sums_in_out, strips_at, slot_at, sums_at,
            round_up(own_bytes, 2 * CACHE_LINE), RING_AT + ring * ring_bytes,
        )  # fmt: skip
