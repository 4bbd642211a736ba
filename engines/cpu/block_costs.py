"""What the busiest thread of a blocked kernel does in one window, in the units of costs.py."""

import math

from engines.cpu.arithmetic import AMX_SIDE, packing_shift
from engines.cpu.blocking import Blocks, Sharing
from engines.cpu.blocks import STRIP_PITCH
from engines.cpu.code import CACHE_LINE
from engines.cpu.costs import finish_counts, line_counts
from engines.cpu.host import Box, busiest_share, fullness
from engines.cpu.machine import ISA, TILE_ROWS
from engines.ops.dtypes import DTYPES
from engines.ops.problem import IntegerEpilogue
from engines.planner.tiling import ceil_div, round_up

SUMS_IN_FLIGHT = 8  # A tile with fewer vectors of sums waits on the latency of its multiply-adds.
BYTES_HIDDEN_BY_A_MAC = 2.5  # What memory delivers to a core in the time of one multiply-add.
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
        if arithmetic.widens_b:
            self.vectors = round_up(self.vectors, arithmetic.panel_vectors)
        self.macs_per_step, self.idle_per_step = rows * self.vectors, self._idle_slots(rows)
        if arithmetic.is_amx:
            self.macs_per_step = round_up(rows, AMX_SIDE) * round_up(self.vectors, 2)
        zero_point = isinstance(problem.epilogue, IntegerEpilogue) and problem.epilogue.b_zero_point
        self.sums_rows = zero_point or packing_shift(problem.b.dtype, arithmetic.b) != 0
        self.finishing = finish_counts(problem, rows * self.vectors)
        self.joining: dict[str, float] = {}
        if sums := blocks.band_sums(window):
            self.finishing = self.finishing or {"finish": rows * self.vectors}
            self.joining = sums.joining_counts(threads)
        self.footprint = problem.a.nbytes + problem.b.nbytes + problem.out_bytes

    def _idle_slots(self, rows: int) -> int:
        """In tiles that wait on their own sums. Widening fills them, and `int16` never waits."""
        arithmetic = self.blocks.arithmetic
        if arithmetic.is_amx or arithmetic.name == "int16":
            return 0
        return sum(
            max(SUMS_IN_FLIGHT - (height + 2 * arithmetic.widens_b) * width, 0) * down * across
            for height, down in _pieces(rows, TILE_ROWS)
            for width, across in _pieces(self.vectors, arithmetic.panel_vectors)
        )

    def counts(self, sharing: Sharing) -> dict[str, float]:
        task, is_prepared, _ = sharing
        (batches, rows, columns), threads = self.window, self.threads
        blocks, vectors = self.blocks, self.vectors
        problem, arithmetic, depth = blocks.problem, blocks.arithmetic, blocks.depth
        row_tasks, column_tasks = ceil_div(rows, task[1]), ceil_div(columns, task[2])
        width = vectors * arithmetic.words_per_vector
        column_blocks = ceil_div(columns, sharing.columns)
        panels, passes = ceil_div(vectors, arithmetic.panel_vectors), self.strips * column_blocks
        summing = 4 * AMX_SIDE if arithmetic.is_amx else TILE_ROWS
        macs = self.macs_per_step + self.sums_rows * passes * summing
        widened = arithmetic.widens_b * self.strips * vectors
        visits = depth.blocks + blocks.has_tails
        counts = self.finishing | {
            f"mac.{arithmetic.name}": macs * round_up(depth.total_steps, arithmetic.step_unit),
            "mac.step": self.strips * panels * depth.total_steps / arithmetic.step_unit,
            "mac.idle": self.idle_per_step * depth.total_steps,
            "mac.widen": widened * depth.total_steps,
            "call": visits * (self.strips * panels + passes * (1 + depth.sections)),
            "merge": rows * vectors * visits,
        }

        # A thread packs a block again for each of its tasks, unless its slot still holds it.
        visitors = min(row_tasks, threads, 1 + threads * task[2] / (width * blocks.bands))
        packings: float = row_tasks if blocks.band_blocks > 1 else visitors
        if is_prepared:
            packings = self.packing_share
        b_steps = packings * depth.total_steps
        a_steps = blocks.packs_a * passes * depth.total_steps
        if arithmetic.is_amx:
            a_steps, counts["pack.copy"] = 0, rows * column_blocks * depth.total_steps / AMX_SIDE
        a_along, b_along = not problem.a.transposed, problem.b.transposed
        a_vectors = a_steps * STRIP_PITCH / arithmetic.words_per_vector
        counts["pack.along"] = a_along * a_vectors + b_along * b_steps * vectors
        b_vectors = b_steps * panels * arithmetic.panel_vectors
        counts["pack.across"] = (not a_along) * a_steps + (not b_along) * b_vectors

        k = problem.sections * problem.k
        a_bytes = rows * k * DTYPES[problem.a.dtype].size
        a_stays = is_prepared and 4 * a_bytes <= blocks.caches.l2 * blocks.slices * blocks.bands
        a_bytes *= 1 if a_stays else column_blocks
        b_bytes = problem.b.nbytes / problem.b.count * columns / problem.n
        b_bytes *= packings
        sums_stay = 3 * task[1] * sharing.columns * arithmetic.word_bytes <= blocks.caches.l2
        sums_bytes = (
            rows * vectors * (blocks.slices if sums_stay else depth.blocks) * ISA.vector_bytes
        )
        counts |= line_counts(blocks.caches, self.footprint, b_bytes, ".packed")
        counts |= line_counts(blocks.caches, self.footprint, a_bytes + sums_bytes, ".passing")
        if is_prepared:
            fetched = row_tasks * panels * depth.blocks * blocks.panel_bytes
            busy = macs + self.idle_per_step + widened
            hidden = busy * depth.total_steps * BYTES_HIDDEN_BY_A_MAC
            hidden /= AMX_SPEED if arithmetic.is_amx else 1
            # Nothing hides the block that begins a thread's run, or a task from another's.
            beginnings = min(row_tasks * column_tasks * blocks.bands, 2 * threads) / batches
            first = beginnings * sharing.columns / arithmetic.panel_columns * blocks.panel_bytes
            exposed = math.hypot(fetched - first, hidden) - hidden + first
            if blocks.prepared:
                counts |= line_counts(blocks.caches, self.footprint, exposed, ".prepared")
            else:  # Other cores have just written them, and all waited for the last to finish.
                counts |= {
                    "line.shared": (exposed + fetched / row_tasks) / CACHE_LINE,
                    "barrier": threads * blocks.slices,
                }

        tasks = blocks.bands * ceil_div(batches, task[0]) * row_tasks * column_tasks
        share = batches * busiest_share(tasks, threads, fullness((rows, width), task[1:]))
        share *= blocks.bands * blocks.band_blocks / blocks.slice_blocks  # The last may be short.
        return {name: count * share for name, count in counts.items()} | self.joining


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """The whole tiles and the edge tile along an axis, each as (size, how many)."""
    return [(size, count // size), (count % size, int(count % size > 0))]
