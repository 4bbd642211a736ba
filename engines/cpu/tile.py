"""The micro-kernel: a tile of sums that stays in vector registers over a block of K."""

from dataclasses import dataclass
from itertools import product

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.code import CACHE_LINE, I64, Code, Value, Variable, size_of
from engines.cpu.elements import times_i
from engines.cpu.jit import Routine
from engines.cpu.machine import ISA, TILE_ROWS

NEAR_BYTES = 1024  # How far ahead a panel is brought from L2 into L1.


@dataclass(frozen=True)
class Tile(Routine):
    """sums[:rows, :columns] = A @ panel, plus what `sums` held if `accumulate`.

    `table` holds TILE_ROWS addresses for each section: where each row's words begin. They lie
    `a_step` bytes apart. The panel is [sections · steps][panel_columns] words, and is read in whole
    vectors. There is a variant for every count of rows and of vectors, so edges waste no work, and
    nothing outside the tile is read from or written to `sums`.

    Meanwhile it asks L2 for the rows that lie `a_ahead` bytes after its own, and at each step
    for a line of each of `b_streams` runs of B. They follow each other from `b_ahead` on, and
    advance by `b_ahead_step` bytes. Memory delivers several runs faster than one.
    """

    arithmetic: Arithmetic
    b_streams: int = 1

    def emit(
        self, code: Code, rows: Value, columns: Value, table: Value, sections: Value, steps: Value,
        a_step: Value, panel: Value, sums: Value, sums_stride: Value, accumulate: Value,
        a_ahead: Value, b_ahead: Value, b_ahead_step: Value,
    ) -> None:  # fmt: skip
        words = self.arithmetic.words_per_vector
        line_steps = CACHE_LINE // self.arithmetic.word_bytes
        shapes = product(range(1, TILE_ROWS + 1), range(1, ISA.tile_vectors + 1))
        row_bytes, gap = self.arithmetic.row_bytes, b_ahead_step * sections * steps
        near_step = CACHE_LINE * (1 if self.b_streams > 1 else 2)
        selector = rows * 8 + (columns + (words - 1)) // words
        for height, width in code.cases(selector, {h * 8 + w: (h, w) for h, w in shapes}):
            zero = code.constant(self.arithmetic.vector, 0)
            totals = [[Variable(zero) for _ in range(width)] for _ in range(height)]
            for i, line in product(range(height), range(0, width * ISA.vector_bytes, CACHE_LINE)):
                code.prefetch(sums + sums_stride * i, line)

            b, wanted = Variable(panel), Variable(b_ahead)
            with code.loop(0, sections) as section:
                entry = table + section * (TILE_ROWS * 8)
                starts = [code.load(I64, entry, 8 * i) for i in range(height)]
                offset = Variable(code.constant(I64, 0))
                with code.loop(0, steps, line_steps) as first:
                    for start in starts:
                        code.prefetch(start, offset.value + a_ahead, level=2)
                    with code.loop(0, code.least(steps - first, line_steps)):
                        for stream in range(self.b_streams):
                            code.prefetch(wanted.value, gap * stream, level=2)
                        for line in range(0, width * row_bytes // ISA.tile_vectors, near_step):
                            code.prefetch(b.value, NEAR_BYTES + line)
                        self._step(code, totals, starts, offset.value, b.value)
                        offset.value += a_step
                        b.value += row_bytes
                        wanted.value += b_ahead_step

            last = (columns - (width - 1) * words) * (zero.lanes // words)
            self._store(code, totals, sums, sums_stride, accumulate, last)

    def _step(
        self, code: Code, totals: list[list[Variable]], starts: list[Value], offset: Value, b: Value
    ) -> None:
        vector = self.arithmetic.vector
        ys = [self.arithmetic.load_b(b, j) for j in range(len(totals[0]))]
        # A complex word is two real steps: a · b = re(a) · b + im(a) · ib.
        for part in range(0, self.arithmetic.word_bytes, size_of(vector.element)):
            ys = [times_i(y) for y in ys] if part else ys
            for row, start in zip(totals, starts, strict=True):
                x = code.load(vector.element, start, offset + part).splat(vector.count)
                for total, y in zip(row, ys, strict=True):
                    total.value = self.arithmetic.multiply_add(total.value, x, y)

    def _store(
        self, code: Code, totals: list[list[Variable]], sums: Value, stride: Value,
        accumulate: Value, last_lanes: Value,
    ) -> None:  # fmt: skip
        vector, width = self.arithmetic.vector, len(totals[0])

        def write(columns: range, count: Value | None) -> None:
            cells = [
                (row[j], stride * i + j * ISA.vector_bytes)
                for i, row in enumerate(totals)
                for j in columns
            ]
            with code.when(accumulate.differs(0)):
                for total, offset in cells:
                    total.value += code.load(vector, sums, offset, count)
            for total, offset in cells:
                code.store(total.value, sums, offset, count)

        write(range(width - 1), None)
        for whole in code.branches(last_lanes.equals(vector.count)):
            write(range(width - 1, width), None if whole else last_lanes)
