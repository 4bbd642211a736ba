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
QUAD = 4 * LANES  # The columns that one vector of bytes holds.
UNROLLED_LOADS = 32
LOOKS_UP = ISA.name == "avx512"
AHEAD_BYTES = 2048  # Hardware prefetchers stop at each page, and arithmetic leaves them no slack.


def _nibbles(words: Value, byte: int = 0) -> list[Value]:
    """Both integers in that byte of each 32-bit lane, as float32."""
    if not LOOKS_UP:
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
    """Sums of a group's integers stay in registers, and are scaled once.

    For int4, vector j of a quad has the columns j, j + 4 and so on: byte j of each lane of a load.
    """

    form: Format

    def _multiply(
        self, work: Value, rows: list[Row], b: Value, b_points: Value, columns: Value, k: Value
    ) -> None:
        code, depth = work.code, self.form.group or 2**31
        # Where a panel takes several passes, only the first overlaps with memory.
        width = min(2 * QUAD, PANEL_COLUMNS) if len(rows) == 1 else QUAD
        order, whole = self._columns(width), Vector(F32, width)
        with code.loop(0, columns, width) as first:
            within, sums = first & PANEL_COLUMNS - 1, [row.sums + first * 4 for row in rows]
            group = Variable(b + (first - within) * field(work, "b_column_stride"))
            for start in sums:
                code.store(code.constant(whole, 0), start)
            with code.loop(0, k, depth) as done:
                factors, count = [row.a + done * 4 for row in rows], code.least(k - done, depth)
                self._add_group(factors, sums, group.value, within, count, order)
                group.value += self.form.group_bytes(0)
            for start in sums:
                code.store(code.load(whole, start).pick(map(order.index, range(width))), start)

    def _columns(self, width: int) -> list[int]:
        """Those of the vectors, lane by lane."""
        return sorted(range(width), key=lambda x: (x // QUAD, x % 4 * (self.form.per_byte - 1)))

    def _add_group(
        self, factors: list[Value], sums: list[Value], group: Value, within: Value, depth: Value,
        columns: list[int],
    ) -> None:  # fmt: skip
        code, form, row_bytes = group.code, self.form, PANEL_COLUMNS // self.form.per_byte
        vectors = range(len(columns) // LANES)
        totals = [[Variable(code.constant(self.vector, 0)) for _ in vectors] for _ in sums]

        def add_rows(first: Value, count: int, is_last: bool = True) -> None:
            start = group + form.scales_bytes + within + first * row_bytes
            for line in range(0, count * row_bytes, CACHE_LINE):
                code.prefetch(start, AHEAD_BYTES + line)
            for j in vectors:
                for d, y in enumerate(self._vector(start + j // 4 * QUAD, j % 4, count, is_last)):
                    for a, row in zip(factors, totals, strict=True):
                        x = broadcast_as(F32, "float32", LANES, a, (first + d) * 4)
                        row[j].value = code.lanewise("fmuladd", x, y, row[j].value)

        for line in range(0, form.scales_bytes, CACHE_LINE):
            code.prefetch(group, AHEAD_BYTES + line)
        unrolled = UNROLLED_LOADS // len(vectors) if len(sums) == 1 else 2
        whole = depth // unrolled * unrolled
        with code.loop(0, whole, unrolled) as first:
            for pair in range(0, unrolled, 2):
                add_rows(first + pair, 2, is_last=pair == unrolled - 2)
        for first, rest in code.chunks(depth - whole, 2):
            add_rows(whole + first, 2 if rest is None else 1)

        scales = load_as(F32, form.scale_dtype, len(columns), group, within)
        for j in vectors:
            scale, at = scales.pick(columns[j * LANES : (j + 1) * LANES]), j * ISA.vector_bytes
            for start, row in zip(sums, totals, strict=True):
                before = code.load(self.vector, start, at)
                code.store(code.lanewise("fmuladd", row[j].value, scale, before), start, at)

    def _vector(self, quad: Value, j: int, count: int, is_last: bool) -> list[Value]:
        if self.form.per_byte == 1:
            return _rows(self.form, quad + j * LANES, count)
        # A load that has byte j at one end of each lane saves a shift. The lookup wants it
        # lowest, which reaches into the next row; shifts want it highest.
        offset = j - 3 if not LOOKS_UP else 0 if is_last else j
        return _nibbles(quad.code.load(Vector(I32, LANES), quad, offset), j - offset)[:count]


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
