"""One strip of A against a stored B, with vectors as wide as a cache line.

The terms of a sum may come in any order, so a panel is cut along K into runs, which take turns step
by step. The hardware fetches several runs that are being read faster than one, and fastest if it is
asked for one line of each in turn. So a step's prefetches go across the runs, not along its own.

It takes a page or so to pick up a run. Where registers allow, short panels are read side by side,
and each is cut into fewer and longer runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.jit.code import CACHE_LINE, Value, Variable
from engines.cpu.machine import TILE_ROWS
from engines.cpu.microkernels.tile import Cursor, Tile, Totals
from engines.ops.gemm_problem import GemmProblem
from engines.planner.tiling import ceil_div

RUNS = 12  # Over all panels; each has a multiple of the lines in a step. Sixteen are no faster.
MOST_PANELS = 3  # More are no faster.
LONGEST_RUN_BYTES = 96 << 10  # Longer ones are no faster, and only make tasks coarser.
CROWDING_BYTES = 2048  # Runs that lie a multiple of this apart meet in two sets of L1 at most.
STAGGER_BYTES = 768  # The least beyond such a multiple. Then runs also enter new pages in turn.
LONG_RUN_BYTES = 2048  # Shorter ones lose by fences, and by prefetching their beginnings first.
UNROLLED_ROWS = 2  # That gains Ice Lake 3% and costs Emerald Rapids 2%. Taller tiles only lose.
FEWEST_GROUPS = 2  # For each thread, or none could help a slow one.


def multi_stream_panels(
    problem: GemmProblem, arithmetic: Arithmetic, panel_bytes: int, threads: int
) -> int:
    """As many as make the runs long."""
    if problem.patches:
        return 1
    panels = ceil_div(problem.n, arithmetic.panel_columns)
    most = min(MOST_PANELS, TILE_ROWS // problem.m, RUNS * LONGEST_RUN_BYTES // panel_bytes)
    most = min(most, panels if threads == 1 else panels // (FEWEST_GROUPS * threads))
    lines = arithmetic.row_bytes // CACHE_LINE
    return next((group for group in range(most, 1, -1) if RUNS % (group * lines) == 0), 1)


def _staggered(gap: Value) -> Value:
    lack = STAGGER_BYTES - (gap & CROWDING_BYTES - 1)
    return gap.code.where((gap >= CROWDING_BYTES) & (lack > 0), gap + lack, gap)


def _unrolled(start: Value, count: int, stride: Value | int) -> Iterator[Value]:
    return (start + stride * index for index in range(count))


def _looped(start: Value, count: int, stride: Value | int) -> Iterator[Value]:
    with start.code.loop(start, start + stride * count, stride) as place:
        yield place


@dataclass(frozen=True)
class MultiStreamTile(Tile):
    """It takes as many panels as its columns fill. As runs end, it asks for those of `next_b`.

    Fewer panels are cut into runs just as a whole group is. Otherwise the order of a sum's terms,
    and so its last bits, would depend on how threads happened to share the panels.
    """

    panels: int  # Of a whole group.

    def _variants(self, rows: Value, columns: Value) -> Iterator[tuple[int, int, int]]:
        width, vectors = self.arithmetic.panel_columns, self.arithmetic.panel_vectors
        shapes = product(range(1, TILE_ROWS // self.panels + 1), range(1, self.panels + 1))
        cases = {height * 8 + panels: (height, panels) for height, panels in shapes}
        for height, panels in rows.code.cases(rows * 8 + (columns + (width - 1)) // width, cases):
            yield height, panels * vectors, (panels - 1) * vectors

    def _add_section(self, totals: Totals, starts: list[Value], cursor: Cursor) -> None:
        code, row_bytes, b = cursor.code, self.arithmetic.row_bytes, cursor.b.value
        steps, a_step, stride = cursor.tile.steps, cursor.tile.a_step, cursor.tile.panel_stride
        vectors, lines = self.arithmetic.panel_vectors, row_bytes // CACHE_LINE
        panels = [
            (stride * (first // vectors), [row[first : first + vectors] for row in totals])
            for first in range(0, len(totals[0]), vectors)
        ]
        runs = RUNS // self.panels // lines * lines
        gap = _staggered((steps + (runs - 1)) // runs * row_bytes)
        length, places = gap // row_bytes, _unrolled if len(totals) <= UNROLLED_ROWS else _looped
        is_long, near = gap >= LONG_RUN_BYTES, self.fetching.near_bytes
        # The tile before may have asked for these, and then asking again costs little.
        with code.when(is_long), code.loop(b, b + near, CACHE_LINE) as line:
            for run, (offset, _) in product(range(runs), panels):
                code.prefetch(line + offset, gap * run)
        with code.loop(0, length) as first:
            ahead, step = first * row_bytes + near, Variable(first)
            wanted = code.where(ahead < gap, b + ahead, cursor.next_b.value + ahead - gap)
            for line in places(wanted, lines, CACHE_LINE):
                for across in places(line, runs // lines, gap * lines):
                    for run, (offset, _) in product(range(lines), panels):
                        code.prefetch(across + offset, gap * run)
                    with code.when(step.value < steps):
                        for offset, sums in panels:
                            words = b + offset + step.value * row_bytes
                            self._step(sums, starts, step.value * a_step, words)
                    step.value += length
                if self.fetching.is_paced:
                    with code.when(is_long):
                        code.fence()
        for place in (cursor.b, cursor.next_b):
            place.value += steps * row_bytes
