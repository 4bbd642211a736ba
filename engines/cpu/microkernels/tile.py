"""The micro-kernel: a tile of sums that stays in vector registers over a block of K."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.jit.code import CACHE_LINE, I64, Value, Variable
from engines.cpu.machine import ISA, TILE_ROWS
from engines.cpu.microkernels.contract import FEW_ROWS, Hints, MicroKernel, Operands
from engines.cpu.microkernels.fetching import Fetching

UNROLLED_STEPS = 4
TURN_STEPS = 16  # A tile takes a turn at prefetching after this many.

Totals = list[list[Variable]]


class Cursor:
    """Where a tile is in its panel, and in what it prefetches."""

    def __init__(self, tile: Operands, hints: Hints, height: int) -> None:
        self.tile, self.hints, self.code = tile, hints, tile.b.code
        self.b, self.next_b, self.sums = map(Variable, (tile.b, hints.next_b, tile.sums))
        self._sums_stop = tile.sums + tile.sums_stride * height

    def fetch_row_of_sums(self, vectors: int) -> None:
        with self.code.when(self.sums.value < self._sums_stop):
            for line in range(0, vectors * ISA.vector_bytes, CACHE_LINE):
                self.code.prefetch(self.sums.value, line)
            self.sums.value += self.tile.sums_stride


def _opposite(offset: Value, length: Value) -> Value:
    """The place half a run on, or back, from which to prefetch the next rows.

    Rows whose stride is a power of two share L1's sets place by place, and on some CPUs every
    prefetch goes to L1. There it would evict the lines that are being read.
    """
    rounded = length + (CACHE_LINE - 1) & -CACHE_LINE
    later = offset + (rounded >> 1 & -CACHE_LINE)
    return offset.code.where(later < rounded, later, later - rounded)


@dataclass(frozen=True)
class Tile(MicroKernel):
    """There are variants for each count of rows and of vectors, so edges waste no arithmetic."""

    arithmetic: Arithmetic
    fetching: Fetching

    def multiply(self, tile: Operands, hints: Hints) -> None:
        code = tile.b.code
        for height, width, sure in self._variants(tile.rows, tile.columns):
            zero, cursor = code.constant(self.arithmetic.vector, 0), Cursor(tile, hints, height)
            totals = self._totals(zero, height, width)
            # All at once, their misses would hold up B's. So each waits its turn, if there is time.
            is_brief = tile.sections * tile.steps < height * TURN_STEPS
            with code.when(is_brief), code.loop(0, height):
                cursor.fetch_row_of_sums(width)
            with code.loop(0, tile.sections) as section:
                entry = tile.a_table + section * (TILE_ROWS * 8)
                starts = [code.load(I64, entry, 8 * i) for i in range(height)]
                self._add_section(totals, starts, cursor)
            self._store(self._by_rows(totals)[:height], tile, sure)

    def _totals(self, zero: Value, height: int, width: int) -> Totals:
        return [[Variable(zero) for _ in range(width)] for _ in range(height)]

    def _by_rows(self, totals: Totals) -> Totals:
        return totals

    def _variants(self, rows: Value, columns: Value) -> Iterator[tuple[int, int, int]]:
        """Branch to each count of rows and of vectors, with the vectors that are surely whole."""
        code, words = rows.code, self.arithmetic.words_per_vector
        most = self.arithmetic.panel_vectors
        least = most if self._is_full_width else 1
        shapes = product(range(1, TILE_ROWS + 1), range(least, most + 1))
        selector = rows * 8 + code.lanewise("smax", (columns + (words - 1)) // words, least)
        for height, width in code.cases(selector, {h * 8 + w: (h, w) for h, w in shapes}):
            yield height, width, width - 1 if width > least else 0

    def _add_section(self, totals: Totals, starts: list[Value], cursor: Cursor) -> None:
        code, hints, word = cursor.code, cursor.hints, self._unrolled_a_step
        steps, a_step = cursor.tile.steps, cursor.tile.a_step
        turn_bytes, done = TURN_STEPS * word, code.constant(I64, 0)

        def fetch_rows(rows: list[Value], ahead: Value) -> None:
            for start, line in product(rows, range(0, turn_bytes, CACHE_LINE)):
                code.prefetch(start, ahead + line, level=2)

        def fetch_ahead(offset: Value, count: Value | int) -> None:
            cursor.fetch_row_of_sums(len(totals[0]))
            if not self.fetching.is_hurried:
                self._fetch_at_leisure(cursor, count)
            with code.when(hints.next_a_rows > 0):
                ahead = hints.next_a + _opposite(offset, steps * word)
                fetch_rows(starts[:FEW_ROWS], ahead)
                with code.when(hints.next_a_rows > FEW_ROWS):
                    fetch_rows(starts[FEW_ROWS:], ahead)

        if self._is_unrolled(len(starts), len(totals[0])):
            is_even = a_step.equals(word)
            if self.fetching.is_hurried and self.fetching.runs:  # A lone strip must ask often.
                is_even &= hints.next_b_step * UNROLLED_STEPS < CACHE_LINE
            done = code.where(is_even, steps // TURN_STEPS * TURN_STEPS, 0)
            with code.loop(0, done * word, turn_bytes) as turn:
                fetch_ahead(turn, TURN_STEPS)
                with code.loop(turn, turn + turn_bytes, UNROLLED_STEPS * word) as offset:
                    offsets = [offset + j * word for j in range(UNROLLED_STEPS)]
                    self._steps(totals, starts, offsets, cursor)
        place = Variable(done * word)
        with code.loop(done, steps, TURN_STEPS) as first:
            count = code.least(steps - first, TURN_STEPS)
            fetch_ahead(place.value, count)
            with code.loop(0, count):
                self._steps(totals, starts, [place.value], cursor)
                place.value += a_step

    @property
    def _unrolled_a_step(self) -> int:
        return self.arithmetic.word_bytes

    @property
    def _is_full_width(self) -> bool:
        """Tiles that wait for memory have no other width: a request may wait for their compiler."""
        return self.fetching.is_hurried or self.arithmetic.widens_b

    def _is_unrolled(self, height: int, width: int) -> bool:
        """Where a core is shared, a step's few other instructions cost a tenth of its time.

        But unrolling every variant would take too long to compile.
        """
        if self.fetching.is_hurried:  # With wider rows, every step must prefetch.
            return self.arithmetic.row_bytes <= CACHE_LINE
        return (height, width) == (TILE_ROWS, self.arithmetic.panel_vectors)

    def _steps(
        self, totals: Totals, starts: list[Value], offsets: list[Value], cursor: Cursor
    ) -> None:
        rows = self._panel_rows(cursor, len(offsets), len(totals[0]))
        for b, offset in zip(rows, offsets, strict=True):
            self._step(totals, starts, offset, b)

    def _panel_rows(self, cursor: Cursor, steps: int, width: int) -> Iterator[Value]:
        """The addresses of the next steps, each after its prefetches."""
        code, row_bytes = cursor.code, self.arithmetic.row_bytes
        near_step = CACHE_LINE * (1 if self.fetching.is_hurried or row_bytes <= CACHE_LINE else 2)
        read_bytes = width * row_bytes // self.arithmetic.panel_vectors
        ahead = self.fetching.near_bytes
        if self.fetching.is_hurried:
            self._fetch_runs(cursor, steps)
        for j in range(steps):
            b = cursor.b.value + j * row_bytes
            for line in range(-j * row_bytes % near_step, read_bytes if ahead else 0, near_step):
                code.prefetch(b, ahead + line)
            yield b
        cursor.b.value += steps * row_bytes

    def _fetch_at_leisure(self, cursor: Cursor, steps: Value | int) -> None:
        self.fetching.advance(cursor.next_b, cursor.hints, steps)

    def _fetch_runs(self, cursor: Cursor, steps: int) -> None:
        code, hints = cursor.code, cursor.hints
        for run in range(self.fetching.runs):
            code.prefetch(cursor.next_b.value, hints.next_b_gap * run, level=2)
        cursor.next_b.value += hints.next_b_step * steps

    def _step(self, totals: Totals, starts: list[Value], offset: Value, b: Value) -> None:
        for part, element, ys, multiply_add in self.arithmetic.terms(b, len(totals[0])):
            for row, start in zip(totals, starts, strict=True):
                x = b.code.broadcast(element, start, offset + part)
                for total, y in zip(row, ys, strict=True):
                    total.value = multiply_add(total.value, x, y)

    def _store(self, totals: Totals, tile: Operands, sure: int) -> None:
        """The first `sure` vectors of each row are known to be whole."""
        code, vector, width = tile.b.code, self.arithmetic.vector, len(totals[0])
        sums, stride = tile.sums, tile.sums_stride
        lanes = tile.columns * (vector.count // self.arithmetic.words_per_vector)

        def write(counts: dict[int, Value | None]) -> None:
            cells = [
                (row[j], stride * i + j * ISA.vector_bytes, count)
                for i, row in enumerate(totals)
                for j, count in counts.items()
            ]
            with code.when(tile.accumulates.differs(0)):
                for total, offset, count in cells:
                    total.value += code.load(vector, sums, offset, count)
            for total, offset, count in cells:
                code.store(total.value, sums, offset, count)

        write(dict.fromkeys(range(sure)))
        for whole in code.branches(lanes.equals(width * vector.count)):
            left = {j: lanes - j * vector.count for j in range(sure, width)}
            write({j: None if whole else code.clip(x, 0, vector.count) for j, x in left.items()})
