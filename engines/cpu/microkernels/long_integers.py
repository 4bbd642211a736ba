"""A tile for 64-bit integers. Where both operands fit 32 bits, one multiplication does for three.

It looks for itself, at a fifth of the shorter way's cost, so no plan depends on the values.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from engines.cpu.arithmetic import SHORT_INTEGERS
from engines.cpu.jit.code import Value, Variable
from engines.cpu.machine import TILE_ROWS
from engines.cpu.microkernels.tile import Cursor, Tile, Totals


@dataclass(frozen=True)
class LongIntegerTile(Tile):
    def _add_section(self, totals: Totals, starts: list[Value], cursor: Cursor) -> None:
        if (len(starts), len(totals[0])) != (TILE_ROWS, self.arithmetic.panel_vectors):
            super()._add_section(totals, starts, cursor)
            return
        short = replace(self, arithmetic=replace(self.arithmetic, name=SHORT_INTEGERS))
        for are_short in cursor.code.branches(self._are_short(starts, cursor)):
            Tile._add_section(short if are_short else self, totals, starts, cursor)

    def _are_short(self, starts: list[Value], cursor: Cursor) -> Value:
        code, tile, vector = cursor.code, cursor.tile, self.arithmetic.vector
        seen = Variable(code.constant(vector, 0))

        def look_at(words: list[Value]) -> None:
            seen.value |= reduce(or_, [each + 2**31 for each in words])

        def are_short() -> Value:
            return (seen.value & -(2**32)).equals(0).all()

        look_at([self.arithmetic.load_b(cursor.b.value, 0)])  # Long ones are seldom few.
        with code.when(are_short()):
            with code.loop(0, tile.steps) as step:
                row = cursor.b.value + step * self.arithmetic.row_bytes
                look_at(
                    [self.arithmetic.load_b(row, x) for x in range(self.arithmetic.panel_vectors)]
                )
            for is_along in code.branches(tile.a_step.equals(self.arithmetic.word_bytes)):
                if is_along:
                    for first, rest in code.chunks(tile.steps, vector.count):
                        look_at([code.load(vector, start, first * 8, rest) for start in starts])
                    continue
                with code.loop(0, tile.steps * tile.a_step, tile.a_step) as at:
                    look_at([code.load(vector.element, start, at) for start in starts])
        return are_short()
