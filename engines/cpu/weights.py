"""Routines that widen a weight-only B: straight into sums for a few rows, or into packed panels."""

from dataclasses import dataclass

from engines.cpu.code import CACHE_LINE, F32, I8, I32, Code, Value, Variable, Vector
from engines.cpu.elements import broadcast_as, lanes_of, load_as
from engines.cpu.jit import Routine
from engines.cpu.machine import ISA
from engines.cpu.streaming import Row, Stream
from engines.cpu.work import field
from engines.ops.quantized import PANEL_COLUMNS, Format

LANES = lanes_of(F32)
WIDTH = 4 * LANES  # Columns that are streamed at a time.
UNROLLED_ROWS = 8
AHEAD_BYTES = 2048  # Hardware prefetchers stop at each page, and arithmetic leaves them no slack.


def _nibbles(words: Value, byte: int = 0) -> list[Value]:
    """Both integers in that byte of each 32-bit lane, as float32."""
    if ISA.name != "avx512":
        return [(words << shift - 8 * byte >> 28).to(F32) for shift in (28, 24)]
    # A permutation looks up the low four bits of each lane, which masks, extends and converts.
    table = words.code.constant(Vector(F32, 16), [*range(8), *range(-8, 0)])
    name = "llvm.x86.avx512.permvar.sf.512"
    return [words.code.call(name, table.type, table, words >> 8 * byte + x) for x in (0, 4)]


def _rows(form: Format, start: Value, count: int) -> list[Value]:
    """The integers of one row or two, in the adjacent columns from `start` on, as float32."""
    code, vector = start.code, Vector(I8, LANES)
    if form.per_byte == 2:
        return _nibbles(code.load(vector, start).to(I32, signed=False))[:count]
    return [code.load(vector, start, row * PANEL_COLUMNS).to(F32) for row in range(count)]


@dataclass(frozen=True)
class StreamWeights(Stream):
    """Sums of a group's integers stay in four vectors to a row, and are scaled once.

    For int4, vector j has the columns j, j + 4 and so on: they are byte j of each lane of a load.
    """

    form: Format

    def _multiply(
        self, code: Code, work: Value, rows: list[Row], b: Value, b_points: Value, columns: Value
    ) -> None:
        k, depth = field(work, "k"), self.form.group or 2**31
        with code.loop(0, columns, WIDTH) as first:
            within, sums = first & PANEL_COLUMNS - 1, [row.sums + first * 4 for row in rows]
            group = Variable(b + (first - within) * field(work, "b_column_stride"))
            for start in sums:
                code.store(code.constant(Vector(F32, WIDTH), 0), start)
            with code.loop(0, k, depth) as done:
                factors = [row.a + done * 4 for row in rows]
                self._add_group(factors, sums, group.value, within, code.least(k - done, depth))
                group.value += self.form.group_bytes(0)
            order = sorted(range(WIDTH), key=self._columns().__getitem__)
            for start in sums:
                code.store(code.load(Vector(F32, WIDTH), start).pick(order), start)

    def _columns(self) -> list[int]:
        """Those of the four vectors, lane by lane."""
        return sorted(range(WIDTH), key=lambda column: column % 4 * (self.form.per_byte - 1))

    def _add_group(
        self, factors: list[Value], sums: list[Value], group: Value, within: Value, depth: Value
    ) -> None:
        code, form, row_bytes = group.code, self.form, PANEL_COLUMNS // self.form.per_byte
        totals = [[Variable(code.constant(self.vector, 0)) for _ in range(4)] for _ in sums]

        def add_rows(first: Value, count: int, is_last: bool = True) -> None:
            start = group + form.scales_bytes + within + first * row_bytes
            for line in range(0, count * row_bytes, CACHE_LINE):
                code.prefetch(start, AHEAD_BYTES + line)
            for j in range(4):
                for d, y in enumerate(self._vector(start, j, count, is_last)):
                    for a, row in zip(factors, totals, strict=True):
                        x = broadcast_as(F32, "float32", LANES, a, (first + d) * 4)
                        row[j].value = code.lanewise("fmuladd", x, y, row[j].value)

        for line in range(0, form.scales_bytes, CACHE_LINE):
            code.prefetch(group, AHEAD_BYTES + line)
        unrolled = UNROLLED_ROWS if len(sums) == 1 else 2
        whole = depth // unrolled * unrolled
        with code.loop(0, whole, unrolled) as first:
            for pair in range(0, unrolled, 2):
                add_rows(first + pair, 2, is_last=pair == unrolled - 2)
        for first, rest in code.chunks(depth - whole, 2):
            add_rows(whole + first, 2 if rest is None else 1)

        scales, columns = load_as(F32, form.scale_dtype, WIDTH, group, within), self._columns()
        for j in range(4):
            scale, at = scales.pick(columns[j * LANES : (j + 1) * LANES]), j * ISA.vector_bytes
            for start, row in zip(sums, totals, strict=True):
                before = code.load(self.vector, start, at)
                code.store(code.lanewise("fmuladd", row[j].value, scale, before), start, at)

    def _vector(self, start: Value, j: int, count: int, is_last: bool) -> list[Value]:
        if self.form.per_byte == 1:
            return _rows(self.form, start + j * LANES, count)
        # Loading from byte j on saves a shift, but reaches into the next row.
        offset = 0 if is_last else j
        return _nibbles(start.code.load(Vector(I32, LANES), start, offset), j - offset)[:count]


@dataclass(frozen=True)
class PackWeights(Routine):
    """Pack `count` columns from `column` on, and `k` rows from the even row `first` on."""

    form: Format
    panel_columns: int

    def emit(
        self, code: Code, b: Value, column_bytes: Value, column: Value, count: Value, first: Value,
        k: Value, target: Value, panel_bytes: Value,
    ) -> None:  # fmt: skip
        form, row_bytes = self.form, self.panel_columns * 4
        with code.loop(0, count, self.panel_columns) as line:
            within = column + line & PANEL_COLUMNS - 1
            source = b + (column + line - within) * column_bytes
            panel = target + line // self.panel_columns * panel_bytes
            for step, rest in code.chunks(k, 2):
                group, pair = source, first + step
                if form.group:
                    group += pair // form.group * form.group_bytes(0)
                    pair &= form.group - 1
                integers = group + form.scales_bytes + within
                for ahead in range(AHEAD_BYTES, AHEAD_BYTES + 128 // form.per_byte, CACHE_LINE):
                    code.prefetch(integers, pair * (PANEL_COLUMNS // form.per_byte) + ahead)
                for lane in range(0, self.panel_columns, LANES):
                    scale = load_as(F32, form.scale_dtype, LANES, group, within + lane)
                    start = integers + pair * (PANEL_COLUMNS // form.per_byte) + lane
                    for d, y in enumerate(_rows(form, start, 2 if rest is None else 1)):
                        code.store(y * scale, panel, (step + d) * row_bytes + lane * 4)
