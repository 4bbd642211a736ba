"""Arm's tiles. Both keep 6 × 4 vectors of sums, as the Compute Library's hybrid kernels do."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import ClassVar, TypeVar

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.jit.code import I64, Code, Value, Variable, Vector
from engines.cpu.machine import ISA, TILE_ROWS
from engines.cpu.microkernels.contract import STRIP_PITCH
from engines.cpu.microkernels.long_integers import LongIntegerTile
from engines.cpu.microkernels.tile import Cursor, Tile, Totals
from engines.cpu.packing.panels import PackAlong, Packer
from engines.planner.tiling import round_up

BY_LANE = "float32", "float64", "int8", "uint32"

RowT = TypeVar("RowT")


def tile_for(arithmetic: Arithmetic) -> type[Tile]:
    """For a packed B, on any CPU."""
    if arithmetic.is_mmla:
        return PairTile
    if arithmetic.name == "uint64":
        return LongIntegerTile
    return LaneTile if ISA.is_neon and arithmetic.name in BY_LANE else Tile


@dataclass(frozen=True)
class _NeonTile(Tile):
    """Its unrolled loop loads whole vectors of A: along each row, or across adjacent rows."""

    rows_are_adjacent: bool = False
    loads_at_once: ClassVar[int]  # Vectors of B.

    @property
    def _unrolled_a_step(self) -> int:
        return self.arithmetic.word_bytes * (STRIP_PITCH if self.rows_are_adjacent else 1)

    def _add_section(self, totals: Totals, starts: list[Value], cursor: Cursor) -> None:
        if len(starts) < TILE_ROWS or not self._is_unrolled(TILE_ROWS, len(totals[0])):
            super()._add_section(totals, starts, cursor)
            return
        are_adjacent = cursor.tile.a_step.equals(STRIP_PITCH * self.arithmetic.word_bytes)
        for case in cursor.code.branches(are_adjacent):
            Tile._add_section(replace(self, rows_are_adjacent=case), totals, starts, cursor)

    def _steps(
        self, totals: Totals, starts: list[Value], offsets: list[Value], cursor: Cursor
    ) -> None:
        if len(offsets) == 1:
            super()._steps(totals, starts, offsets, cursor)
            return
        rows = self._panel_rows(cursor, len(offsets), len(totals[0]))
        factors = self._across if self.rows_are_adjacent else self._along
        for b, xs in zip(rows, factors(starts, offsets), strict=True):
            self._multiply(totals, xs, b)

    def _multiply(self, totals: Totals, xs: list[Value], b: Value) -> None:
        """A and the sums leave two registers, and LLVM would load B so early that they spill."""
        columns = list(enumerate(self._columns(totals)))
        for first in range(0, len(columns), self.loads_at_once):
            group = columns[first : first + self.loads_at_once]
            ys = [self.arithmetic.load_b(b, index) for index, _ in group]
            for (_, column), y in zip(group, ys, strict=True):
                for total, x in zip(column, xs, strict=True):
                    total.value = self.arithmetic.multiply_add(total.value, x, y).pinned()

    def _columns(self, totals: Totals) -> Iterable[Sequence[Variable]]:
        """The totals that each vector of B adds to."""
        raise NotImplementedError

    def _along(self, starts: list[Value], offsets: list[Value]) -> Iterator[list[Value]]:
        """The factors from A, for each step."""
        raise NotImplementedError

    def _across(self, starts: list[Value], offsets: list[Value]) -> Iterator[list[Value]]:
        raise NotImplementedError

    def _load_across(self, start: Value) -> list[Value]:
        places = range(0, TILE_ROWS * self.arithmetic.word_bytes, ISA.vector_bytes)
        return [start.code.load(self.arithmetic.vector, start, at).pinned() for at in places]


@dataclass(frozen=True)
class LaneTile(_NeonTile):
    """It multiplies vectors of B by one lane of A after another."""

    loads_at_once = 2

    def _columns(self, totals: Totals) -> Iterable[Sequence[Variable]]:
        return zip(*totals, strict=True)

    def _along(self, starts: list[Value], offsets: list[Value]) -> Iterator[list[Value]]:
        vector = self.arithmetic.vector
        for offset in offsets[:: vector.count]:
            rows = [start.code.load(vector, start, offset) for start in starts]
            for lane in range(vector.count):
                yield [row.pick([lane] * vector.count) for row in rows]

    def _across(self, starts: list[Value], offsets: list[Value]) -> Iterator[list[Value]]:
        for offset in offsets:
            vectors = self._load_across(starts[0] + offset)
            yield [x.pick([lane] * x.lanes) for x in vectors for lane in range(x.lanes)][:TILE_ROWS]


@dataclass(frozen=True)
class PairTile(_NeonTile):
    """For `mmla`, which multiplies a word of two rows by a word of two columns.

    Until they are stored, the totals of two rows hold squares of 2 × 2 sums: the upper row's those
    of each vector's first two columns, and the lower row's those of the last two.
    """

    loads_at_once = 1

    def _totals(self, zero: Value, height: int, width: int) -> Totals:
        return super()._totals(zero, round_up(height, 2), width)

    def _by_rows(self, totals: Totals) -> Totals:
        return [
            [Variable(x.value.pick(lanes, y.value)) for x, y in zip(upper, lower, strict=True)]
            for upper, lower in _pairs(totals)
            for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]

    def _columns(self, totals: Totals) -> Iterable[Sequence[Variable]]:
        return (column[half::2] for column in zip(*totals, strict=True) for half in range(2))

    def _along(self, starts: list[Value], offsets: list[Value]) -> Iterator[list[Value]]:
        for offset in offsets[::2]:
            rows = [start.code.load(Vector(I64, 2), start, offset) for start in starts]
            steps = [[x.pick((i, 2 + i), y).pinned() for i in range(2)] for x, y in _pairs(rows)]
            yield from map(list, zip(*steps, strict=True))

    def _across(self, starts: list[Value], offsets: list[Value]) -> Iterator[list[Value]]:
        return (self._load_across(starts[0] + offset) for offset in offsets)

    def _step(self, totals: Totals, starts: list[Value], offset: Value, b: Value) -> None:
        words = [b.code.load(Vector(I64, 1), start, offset) for start in starts]
        self._multiply(totals, [x.zip(y) for x, y in _pairs(words)], b)


def _pairs(rows: list[RowT]) -> Iterator[tuple[RowT, RowT]]:
    """A last row that is alone pairs with itself."""
    return zip_longest(rows[::2], rows[1::2], fillvalue=rows[-1])


@dataclass(frozen=True)
class PackPairs(Packer):
    """Like `PackRows`, but they come to lie side by side, so a `PairTile` need not join them."""

    def emit(
        self, code: Code, table: Value, count: Value, k: Value, target: Value, stride: Value
    ) -> None:
        pair, no_prefetch = PackAlong(self.source, self.packed, self.depth, 2, self.pitch), k * 0
        with code.loop(0, count, 2) as row:
            pair.emit(code, table + row * 8, count - row, k, target + row * stride, no_prefetch)
