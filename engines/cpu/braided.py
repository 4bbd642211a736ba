"""One strip of A against a stored B, with vectors as wide as a cache line.

The terms of a sum may come in any order, so a panel is cut along K into runs, which take turns step
by step. The hardware fetches several runs that are being read faster than one, and fastest if it is
asked for one line of each in turn. So a step's prefetches go across the runs, not along its own.

It takes a page or so to pick up a run. Where registers allow, short panels therefore go abreast,
and each is cut into fewer and longer runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.code import CACHE_LINE, Value, Variable
from engines.cpu.machine import TILE_ROWS
from engines.cpu.tile import Reader, Tile, Totals
from engines.ops.problem import GemmProblem
from engines.planner.tiling import ceil_div, largest_lot

RUNS = 12  # Over all panels. Sixteen are no faster.
MOST_PANELS = 3  # More are no faster.
LONGEST_RUN_BYTES = 32 << 10  # Longer ones are no faster, and only make tasks coarser.
CROWDING_BYTES = 2048  # Runs that lie a multiple of this apart meet in two sets of L1 at most.
UNROLLED_ROWS = 2  # Taller tiles gain nothing by it, and are slow to compile.
UNEVENNESS = 1.03  # What the busiest thread may get over its share, for the sake of longer runs.


def panels_braided(
    problem: GemmProblem, arithmetic: Arithmetic, panel_bytes: int, threads: int
) -> int:
    """As many as make the runs long, if groups of that many can be shared evenly."""
    panels = ceil_div(problem.n, arithmetic.panel_columns)
    most = min(MOST_PANELS, TILE_ROWS // problem.m, RUNS * LONGEST_RUN_BYTES // panel_bytes)
    sizes = () if problem.patches else range(2, min(most, panels) + 1)
    fair = UNEVENNESS * largest_lot(panels, 1, threads)
    return max((each for each in sizes if largest_lot(panels, each, threads) <= fair), default=1)


@dataclass(frozen=True)
class BraidedTile(Tile):
    """It takes as many panels as its columns fill, which lie `b_gap` bytes apart.

    As its runs end, it asks for the beginnings of those that lie likewise from `b_ahead` on.
    """

    def _variants(self, rows: Value, columns: Value) -> Iterator[tuple[int, int, int]]:
        width, vectors = self.arithmetic.panel_columns, self.arithmetic.panel_vectors
        shapes = product(range(1, TILE_ROWS + 1), range(1, MOST_PANELS + 1))
        cases = {h * 8 + panels: (h, panels) for h, panels in shapes if h * panels <= TILE_ROWS}
        for height, panels in rows.code.cases(rows * 8 + (columns + (width - 1)) // width, cases):
            yield height, panels * vectors, (panels - 1) * vectors

    def _add_section(
        self, totals: Totals, starts: list[Value], steps: Value, a_step: Value, reader: Reader
    ) -> None:
        code, row_bytes, b = steps.code, self.arithmetic.row_bytes, reader.b.value
        vectors, lines = self.arithmetic.panel_vectors, row_bytes // CACHE_LINE
        panels = [
            (reader.gap * (first // vectors), [row[first : first + vectors] for row in totals])
            for first in range(0, len(totals[0]), vectors)
        ]
        runs = RUNS // len(panels)
        length = (steps + (runs - 1)) // runs
        length = code.where((length * row_bytes & CROWDING_BYTES - 1).equals(0), length + 1, length)
        gap = length * row_bytes
        # The lines of every run that one turn of the inner loop asks for.
        span = lines if len(totals) <= UNROLLED_ROWS else lines // math.gcd(lines, runs)
        places = [gap * run + line * CACHE_LINE for line in range(span) for run in range(runs)]
        with code.loop(0, length) as first:
            ahead, step = first * row_bytes + self.fetching.near_bytes, Variable(first)
            wanted = code.where(ahead < gap, b + ahead, reader.wanted.value + ahead - gap)
            with code.loop(wanted, wanted + row_bytes, span * CACHE_LINE) as line:
                for turn in range(0, len(places), lines):
                    for place, (offset, _) in product(places[turn : turn + lines], panels):
                        code.prefetch(line + offset, place)
                    with code.when(step.value < steps):
                        for offset, sums in panels:
                            words = b + offset + step.value * row_bytes
                            self._step(sums, starts, step.value * a_step, words)
                    step.value += length
        for cursor in (reader.b, reader.wanted):
            cursor.value += steps * row_bytes
