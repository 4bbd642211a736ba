"""Up to three rows of A against several panels of a stored B at once.

The registers that more rows would take hold the sums of more panels. Each panel is a run of its
own, and the hardware fetches several that are being read faster than one, or than prefetches can.
So many panels of wide vectors would make tasks too coarse to share evenly; see multi_stream.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.jit.code import CACHE_LINE, Value
from engines.cpu.machine import ISA, TILE_ROWS
from engines.cpu.microkernels.fetching import SIDE_BY_SIDE, Fetching
from engines.cpu.microkernels.tile import Cursor, Tile, Totals
from engines.ops.dtypes import COMPLEX
from engines.ops.gemm_problem import GemmProblem

MOST_PANELS = 4


def multi_panel_count(problem: GemmProblem, arithmetic: Arithmetic) -> int:
    """Beside the sums, registers hold a word of each row, a vector of B, and perhaps a product."""
    if problem.patches or arithmetic.name in COMPLEX or arithmetic.is_mmla:
        return 1
    rows, others = problem.m, problem.m + 1 + (arithmetic.name == "int16")
    room = min((ISA.registers - others) // arithmetic.panel_vectors, TILE_ROWS) // rows
    return max(min(room, MOST_PANELS, problem.n // arithmetic.panel_columns), 1)


@dataclass(frozen=True, kw_only=True)
class MultiPanelTile(Tile):
    """Panels beyond its columns repeat the last. As they end, it asks for those of `next_b`."""

    fetching: Fetching = SIDE_BY_SIDE
    panels: int

    def _variants(self, rows: Value, columns: Value) -> Iterator[tuple[int, int, int]]:
        heights = {each: each for each in range(1, TILE_ROWS // self.panels + 1)}
        for height in rows.code.cases(rows, heights):
            yield height, self.panels * self.arithmetic.panel_vectors, 0

    def _add_section(self, totals: Totals, starts: list[Value], cursor: Cursor) -> None:
        code, tile, arithmetic, first = cursor.code, cursor.tile, self.arithmetic, cursor.b.value
        steps, a_step = tile.steps, tile.a_step
        vector, row_bytes = arithmetic.vector, arithmetic.row_bytes
        last = (tile.columns - 1) // arithmetic.panel_columns
        panels = [first + code.least(last, i) * tile.panel_stride for i in range(self.panels)]

        def take(step: Value) -> None:
            xs = [code.broadcast(vector.element, x, step * a_step) for x in starts]
            places = product(panels, range(arithmetic.panel_vectors))
            for (panel, index), *column in zip(places, *totals, strict=True):
                y = arithmetic.load_b(panel + step * row_bytes, index)
                for x, total in zip(xs, column, strict=True):
                    total.value = arithmetic.multiply_add(total.value, x, y)

        turn, length = max(CACHE_LINE // row_bytes, 1), steps * row_bytes
        with code.loop(0, steps // turn * turn, turn) as step:
            ahead = step * row_bytes + self.fetching.near_bytes
            ahead = code.where(ahead < length, ahead, ahead - length + cursor.next_b.value - first)
            for panel, line in product(panels, range(0, row_bytes, CACHE_LINE)):
                code.prefetch(panel, ahead + line)
            for j in range(turn):
                take(step + j)
        with code.loop(steps // turn * turn, steps) as step:
            take(step)
