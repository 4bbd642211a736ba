"""A few strips of A against a row-major B that is read where it lies.

Packing B would take as long as they do. Blocks are shallow and wide, so that memory is read in long
runs. Only a last panel that is not whole gets packed, since tiles read whole vectors.
"""

from dataclasses import dataclass

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.jit.code import CACHE_LINE, Value
from engines.cpu.machine import TILE_ROWS
from engines.cpu.microkernels.tile import Cursor, Tile, Totals
from engines.cpu.packing.panels import PREFETCH_ROWS
from engines.ops.gemm_problem import GemmProblem

MOST_STRIPS = 4
ALIASED_ROW_BYTES = 8192  # Rows of a multiple of this share so few sets of L2 that a block is lost.


def in_place_arithmetic(problem: GemmProblem) -> Arithmetic | None:
    """None if B is of no use as it lies. A word must be one element, so integers never are."""
    b, accumulator = problem.b, problem.accumulator
    if accumulator == "int32" or b.transposed or b.quantize or problem.m > MOST_STRIPS * TILE_ROWS:
        return None
    arithmetic = Arithmetic(accumulator, accumulator, b.dtype, accumulator)
    is_aliased = problem.n * arithmetic.b_word_bytes % ALIASED_ROW_BYTES == 0
    return None if is_aliased or problem.n < 2 * arithmetic.panel_columns else arithmetic


@dataclass(frozen=True)
class InPlaceTile(Tile):
    """It prefetches the rows of B below its own."""

    @property
    def _is_full_width(self) -> bool:
        return True

    def _is_unrolled(self, height: int, width: int) -> bool:
        return False

    def _fetch_at_leisure(self, cursor: Cursor, steps: Value | int) -> None:
        b, b_step = cursor.b.value, cursor.tile.b_step
        room = cursor.hints.b_end - (b + b_step * steps)
        cursor.next_b.value = b + cursor.code.clip(room, 0, b_step * PREFETCH_ROWS)

    def _steps(
        self, totals: Totals, starts: list[Value], offsets: list[Value], cursor: Cursor
    ) -> None:
        for offset in offsets:
            for line in range(0, self.arithmetic.row_bytes, CACHE_LINE):
                cursor.code.prefetch(cursor.next_b.value, line)
            self._step(totals, starts, offset, cursor.b.value)
            for place in (cursor.b, cursor.next_b):
                place.value += cursor.tile.b_step
