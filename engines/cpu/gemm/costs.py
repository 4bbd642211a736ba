"""What the busiest thread of a blocked kernel does in one window, in the units of costs.py."""

import math

from engines.cpu.arithmetic import AMX_SIDE, Arithmetic
from engines.cpu.costs import (
    Rates,
    busiest_share,
    epilogue_counts,
    fullness,
    line_counts,
    reach_of_b,
)
from engines.cpu.gemm.block_sizes import Blocks, Sharing
from engines.cpu.jit.code import CACHE_LINE
from engines.cpu.machine import ISA, TILE_ROWS
from engines.cpu.microkernels.fetching import IS_WIDE
from engines.cpu.output.epilogue import subtraction_for
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Box
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import ceil_div, round_up

SUMS_IN_FLIGHT = 8  # A tile with fewer vectors of sums waits on the latency of its multiply-adds.
BYTES_HIDDEN_BY_A_MAC = 2.5  # What memory delivers to a core in the time of one multiply-add.
SCATTERED = 1.1  # What blocks of several panels cost in memory, since they are not read in order.
AMX_SPEED = 6  # Over vector tiles, step for step.


class BlockCosts:
    """What does not depend on the sharing is counted once, since a window has dozens to price."""

    def __init__(self, blocks: Blocks, window: Box, threads: int, packing_share: float) -> None:
        """`packing_share` is the part of packing B that is charged to this job."""
        self.blocks, self.window, self.threads = blocks, window, threads
        self.packing_share = packing_share
        problem, arithmetic, (_, rows, columns) = blocks.problem, blocks.arithmetic, window
        self.strips = ceil_div(rows, arithmetic.strip_rows)
        self.vectors = ceil_div(columns, arithmetic.words_per_vector)
        if arithmetic.widens_b or blocks.in_place:
            self.vectors = round_up(self.vectors, arithmetic.panel_vectors)
        self.panels = ceil_div(self.vectors, arithmetic.panel_vectors)
        # A multi-stream tile's panels cost what they would alone: each waits for its lines from L2.
        self.in_step = 1 if IS_WIDE else blocks.tile_panels
        self.tiles = self.strips * ceil_div(self.panels, self.in_step)
        self.macs_per_step, self.idle_per_step = rows * self.vectors, self._idle_slots(rows)
        if arithmetic.is_amx:
            self.macs_per_step = round_up(rows, AMX_SIDE) * self.vectors
        if arithmetic.is_mmla:  # A pair of rows that lie apart is joined by one more instruction.
            joining = (not blocks.packs_a) * self.panels
            self.macs_per_step = ceil_div(rows, 2) * (2 * self.vectors + joining)
        subtraction = subtraction_for(problem, arithmetic)
        self.sums_rows = subtraction is not None and subtraction.needs_row_sums
        self.finishing = epilogue_counts(problem, rows * self.vectors)
        self.joining: dict[str, float] = {}
        if sums := blocks.split_sums(window):
            self.finishing = self.finishing or {"finish": rows * self.vectors}
            self.joining = sums.joining_counts(threads)
        b_bytes = blocks.prepared_bytes if blocks.prepared else problem.b.nbytes
        self.footprint = problem.a.nbytes + b_bytes + problem.out_bytes

    def _idle_slots(self, rows: int) -> int:
        """In tiles that wait on their own sums. Widening fills them, and `int16` never waits."""
        arithmetic = self.blocks.arithmetic
        if arithmetic.is_amx or arithmetic.name == "int16":
            return 0
        return sum(
            max(SUMS_IN_FLIGHT - (height + 2 * arithmetic.widens_b) * width, 0) * down * across
            for height, down in _pieces(rows, TILE_ROWS)
            for width, across in _pieces(self.vectors, arithmetic.panel_vectors * self.in_step)
        )

    def counts(self, sharing: Sharing) -> dict[str, float]:
        (batches, rows, columns), blocks, task = self.window, self.blocks, sharing.task
        arithmetic, depth = blocks.arithmetic, blocks.depth
        passes = self.strips * ceil_div(columns, sharing.columns)
        summing = 2 * AMX_SIDE if arithmetic.is_amx else TILE_ROWS
        macs = self.macs_per_step + self.sums_rows * passes * summing
        loads, visits = self.strips * self.vectors, depth.blocks + blocks.has_tails
        widenings = loads * (arithmetic.widens_b and not arithmetic.widens_freely)
        counts = self.finishing | {
            f"mac.{arithmetic.name}": macs * round_up(depth.total_steps, arithmetic.step_unit),
            "mac.step": self.tiles * depth.total_steps / arithmetic.step_unit,
            "mac.idle": self.idle_per_step * depth.total_steps,
            "mac.widen": widenings * depth.total_steps,
            "mac.in_place": blocks.in_place * loads * depth.total_steps,
            "call": visits * (self.tiles + passes * (1 + depth.sections)),
            "merge": rows * self.vectors * visits,
        }
        busy = (macs + self.idle_per_step + widenings) * depth.total_steps
        hidden = busy * BYTES_HIDDEN_BY_A_MAC / (AMX_SPEED if arithmetic.is_amx else 1)
        packings = self._packings(sharing)
        counts |= self._packing_counts(sharing, packings) | self._passing_counts(sharing)
        counts |= self._b_counts(sharing, packings, hidden)

        tasks = blocks.splits * math.prod(map(ceil_div, self.window, task))
        width = self.vectors * arithmetic.words_per_vector
        full, in_line = fullness((rows, width), task[1:]), tasks == ceil_div(columns, task[2])
        share = batches * busiest_share(tasks, self.threads, full, in_line, sharing.grain)
        share *= blocks.splits * blocks.split_blocks / blocks.slice_blocks  # The last may be short.
        return {name: count * share for name, count in counts.items()} | self.joining

    def _packings(self, sharing: Sharing) -> float:
        """A thread goes to B again for each of its tasks, unless its slot still holds the block."""
        if sharing.block_columns:
            return self.packing_share
        blocks, threads, (_, rows, columns) = self.blocks, self.threads, sharing.task
        row_tasks = ceil_div(self.window[1], rows)
        width = self.panels * blocks.arithmetic.panel_columns
        visitors = min(row_tasks, threads, 1 + threads * columns / (width * blocks.splits))
        return row_tasks if blocks.split_blocks > 1 else visitors

    def _packing_counts(self, sharing: Sharing, packings: float) -> dict[str, float]:
        blocks, (_, rows, columns) = self.blocks, self.window
        problem, arithmetic, steps = blocks.problem, blocks.arithmetic, blocks.depth.total_steps
        column_blocks = ceil_div(columns, sharing.columns)
        b_steps = 0 if blocks.in_place else packings * steps
        a_steps = (blocks.packs_a and not blocks.a_suits_registers) * column_blocks * steps
        a_across, b_along = problem.a.transposed and not arithmetic.is_amx, problem.b.transposed
        b_vectors = b_steps * self.panels * arithmetic.panel_vectors
        return {
            "pack.copy": (not a_across) * a_steps * rows / arithmetic.words_per_vector,
            "pack.along": b_along * b_steps * self.vectors,
            "pack.across": a_across * a_steps * self.strips + (not b_along) * b_vectors,
        }

    def _passing_counts(self, sharing: Sharing) -> dict[str, float]:
        """The lines of A and of sums."""
        blocks, (_, rows, columns) = self.blocks, self.window
        problem, l2 = blocks.problem, blocks.caches.l2
        a_bytes = rows * problem.sections * problem.k * DTYPES[problem.a.dtype].size
        if 4 * a_bytes > l2 * blocks.slices * blocks.splits or not sharing.block_columns:
            a_bytes *= ceil_div(columns, sharing.columns)
        sums_stay = 3 * sharing.task[1] * sharing.columns * blocks.arithmetic.sum_bytes <= l2
        visits = blocks.slices if sums_stay else blocks.depth.blocks
        sums_bytes = rows * self.vectors * visits * ISA.vector_bytes
        counts = line_counts(blocks.caches, self.footprint, a_bytes + sums_bytes, ".passing")
        if blocks.slices > 1 and not blocks.sums_in_out:  # They fill memory beside the result's.
            counts |= line_counts(blocks.caches, self.footprint, sums_bytes)
        return counts

    def _b_counts(self, sharing: Sharing, packings: float, hidden: float) -> dict[str, float]:
        """The lines of B, of which the arithmetic hides that many bytes if it prefetches."""
        blocks, (batches, rows, columns), task = self.blocks, self.window, sharing.task
        b, row_tasks = blocks.problem.b, ceil_div(rows, task[1])
        source = packings * b.nbytes / b.matrices * columns / blocks.problem.n
        counts = line_counts(blocks.caches, self.footprint, source, ".packed")
        if not sharing.block_columns:
            return counts
        fetched = row_tasks * self.panels * blocks.depth.blocks * blocks.panel_bytes
        # Nothing hides the block that begins a thread's run, or a task from another's.
        tasks = row_tasks * ceil_div(columns, task[2]) * blocks.splits
        first = min(tasks, 2 * self.threads) / batches * blocks.panel_bytes
        first *= sharing.columns / blocks.arithmetic.panel_columns
        exposed = first + exposed_reading(fetched - first, hidden)
        if blocks.prepared:
            is_scattered = (
                sharing.columns > blocks.arithmetic.panel_columns and blocks.tile_panels == 1
            )
            exposed *= SCATTERED if is_scattered else 1
            reach = reach_of_b(blocks.problem, blocks.caches, self.footprint)
            # Several panels come as fast as `gemv`'s lines, which a unit of their own would blur.
            way = "" if blocks.tile_panels > 1 else ".prepared"
            return counts | line_counts(blocks.caches, reach, exposed, way)
        # Other cores have just written them, and all waited for the last to finish.
        shared = (exposed + fetched / row_tasks) / CACHE_LINE
        return counts | {"line.shared": shared, "barrier": self.threads * blocks.slices}


def least_cycles(
    problem: GemmProblem, arithmetic: Arithmetic, packs_a: bool, rates: Rates
) -> float:
    """Of those counts, the ones that no choice of blocks or tasks makes smaller."""
    cycles, steps = rates.cycles, problem.sections * problem.k / arithmetic.depth
    vectors = problem.n / arithmetic.words_per_vector
    row = vectors * (steps * cycles[f"mac.{arithmetic.name}"] + cycles["merge"])
    if problem.m > TILE_ROWS and not arithmetic.is_amx:  # Then a tile takes one panel.
        panels = vectors / arithmetic.panel_vectors
        row += (panels * steps * cycles["mac.step"] + (panels + 2) * cycles["call"]) / TILE_ROWS
        if packs_a and not problem.a.transposed:
            row += steps / arithmetic.words_per_vector * cycles["pack.copy"]
    return problem.batch * problem.m * row


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """The whole tiles and the edge tile along an axis, each as (size, how many)."""
    return [(size, count // size), (count % size, int(count % size > 0))]
