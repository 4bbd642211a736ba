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
AHEAD_BYTES = 2048  # Hardware prefetchers stop at each page, and arithmetic leaves them no slack.


def _two_rows(form: Format, rows: Value, pair: Value, column: Value | int) -> list[Value]:
    """The integers of rows `pair` and `pair + 1` of a group, as float32."""
    code, start = rows.code, rows + pair * (PANEL_COLUMNS // form.per_byte)
    if form.per_byte == 1:
        return [_row(start + offset, column) for offset in (0, PANEL_COLUMNS)]
    both = code.load(Vector(I8, LANES), start, column)
    if ISA.name != "avx512":
        return [(x >> 28).to(F32) for x in (both.to(I32) << 28, both.to(I32) << 24)]
    # A permutation looks up the low four bits of each lane, which masks, extends and converts.
    table, halves = code.constant(Vector(F32, 16), [*range(8), *range(-8, 0)]), both.to(I32, False)
    name = "llvm.x86.avx512.permvar.sf.512"
    return [code.call(name, table.type, table, x) for x in (halves, halves >> 4)]


def _row(start: Value, column: Value | int) -> Value:
    return start.code.load(Vector(I8, LANES), start, column).to(F32)


def _rows(
    form: Format, rows: Value, pair: Value, column: Value | int, rest: Value | None
) -> list[Value]:
    """Both rows, or only the first if it is the `rest` of an odd K."""
    if rest is not None and form.per_byte == 1:
        return [_row(rows + pair * PANEL_COLUMNS, column)]
    return _two_rows(form, rows, pair, column)[: 2 if rest is None else 1]


@dataclass(frozen=True)
class StreamWeights(Stream):
    """Sums of a group's integers stay in registers, and are scaled once."""

    form: Format

    def _multiply(
        self, code: Code, work: Value, rows: list[Row], b: Value, b_points: Value, columns: Value
    ) -> None:
        k, width = field(work, "k"), min(4 * LANES, PANEL_COLUMNS)
        with code.loop(0, columns, width) as first:
            within = first & PANEL_COLUMNS - 1
            group = Variable(b + (first - within) * field(work, "b_column_stride"))
            for row in rows:
                for column in range(0, width, LANES):
                    code.store(code.constant(self.vector, 0), row.sums, (first + column) * 4)
            with code.loop(0, k, self.form.group or 2**31) as start:
                depth = code.least(k - start, self.form.group or 2**31)
                self._add_group(code, rows, group.value, start, depth, first, width)
                group.value += self.form.group_bytes(0)

    def _add_group(
        self, code: Code, rows: list[Row], group: Value, start: Value, depth: Value, first: Value,
        width: int,
    ) -> None:  # fmt: skip
        form, within = self.form, first & PANEL_COLUMNS - 1
        integers, columns = group + form.scales_bytes + within, range(0, width, LANES)
        totals = [[Variable(code.constant(self.vector, 0)) for _ in rows] for _ in columns]
        for line in range(0, form.scales_bytes, CACHE_LINE):
            code.prefetch(group, AHEAD_BYTES + line)
        for pair, rest in code.chunks(depth, 2):
            for line in range(0, 2 * PANEL_COLUMNS // form.per_byte, CACHE_LINE):
                code.prefetch(
                    integers, pair * (PANEL_COLUMNS // form.per_byte) + AHEAD_BYTES + line
                )
            xs = [
                [broadcast_as(F32, "float32", LANES, row.a, (start + pair + d) * 4) for row in rows]
                for d in range(2 if rest is None else 1)
            ]
            for column, sums in zip(columns, totals, strict=True):
                for y, factors in zip(_rows(form, integers, pair, column, rest), xs, strict=True):
                    for total, x in zip(sums, factors, strict=True):
                        total.value = code.lanewise("fmuladd", x, y, total.value)
        for column, sums in zip(columns, totals, strict=True):
            scale, at = (
                load_as(F32, form.scale_dtype, LANES, group, within + column),
                first + column,
            )
            for row, total in zip(rows, sums, strict=True):
                before = code.load(self.vector, row.sums, at * 4)
                code.store(code.lanewise("fmuladd", total.value, scale, before), row.sums, at * 4)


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
                    for d, y in enumerate(_rows(form, integers, pair, lane, rest)):
                        code.store(y * scale, panel, (step + d) * row_bytes + lane * 4)
