"""A few rows of A against `int4` weights, in byte arithmetic: widening them is slower than memory.

The 32 elements of A that meet one group become 24-bit integers over one power of two, and each
integer three signed bytes, its digits. Their products with the weights add up exactly. So an
element is rounded once, by at most 2^-23 of the largest in its group.

    record   of one group of one row of A
      digits   [digit][row of B][low or high nibble][byte]
      offset   int32, which undoes the weights' NIBBLE_ZERO
      unit     float32; 0 if the group is not finite or nearly subnormal, and must go as floats
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import cast

from engines.cpu.arithmetic import HAS_BYTE_DOTS, byte_dots, byte_products, paired_products
from engines.cpu.gemv.streaming import STREAM_ROWS, Row
from engines.cpu.gemv.weights import StreamWeights
from engines.cpu.jit.code import CACHE_LINE, F32, I8, I16, I32, Code, Value, Variable, Vector
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.elements import load_as
from engines.cpu.machine import ISA
from engines.cpu.microkernels.fetching import IS_WIDE
from engines.cpu.packing.weights import AHEAD_BYTES, LANES
from engines.ops.gemm_problem import BLOCK_STEPS
from engines.ops.quantized import FORMATS, NIBBLE_ZERO, PANEL_COLUMNS

INT4 = FORMATS["int4"]
GROUP, DIGITS = cast(int, INT4.group), 3
B_ROWS, GROUP_BYTES = GROUP // INT4.row_depth, INT4.group_bytes(0)
RUNS = 3  # More are faster only where K is in the thousands.
OFFSET_AT, UNIT_AT, RECORD_BYTES = (DIGITS * GROUP + x for x in (0, 4, 8))
# With more, widening each weight once takes fewer instructions than three digits for each row.
MOST_ROWS = STREAM_ROWS if HAS_BYTE_DOTS else 2 if ISA.is_avx else 0

MIDDLE = 0x808080  # Moves every digit from −128…127 to 0…255.
HEADROOM = 1 << 17  # Added to a float32's bits. Three digits reach 0x7F7F7F, not 2^23.
LEAST_EXPONENT, MOST_EXPONENT = 23, 254  # Biased, of a largest element whose unit is normal.


def records_bytes(k: int) -> int:
    """Of one row."""
    return -(-k // GROUP) * RECORD_BYTES


@dataclass(frozen=True)
class WriteDigits(Routine):
    def emit(
        self, code: Code, a: Value, a_stride: Value, rows: Value, k: Value, records: Value,
        records_stride: Value,
    ) -> None:  # fmt: skip
        with code.loop(0, rows) as row:
            for done, rest in code.chunks(k, GROUP):
                x = load_as(F32, "float32", GROUP, a + row * a_stride, done, rest)
                self._write(x, records + row * records_stride + done // GROUP * RECORD_BYTES)

    def _write(self, x: Value, record: Value) -> None:
        code, largest = x.code, (x.view(I32) & 0x7FFFFFFF).reduce("smax")
        exponent = code.least(largest, 0x7F800000) + HEADROOM >> 23
        exponent = code.where(largest.equals(0), LEAST_EXPONENT, exponent)
        fits = (exponent >= LEAST_EXPONENT) & (exponent <= MOST_EXPONENT)
        unit = exponent - 22 << 23
        scaled = code.where(fits, x * ((254 << 23) - unit).cast("bitcast", F32), 0)
        integers = code.lanewise("rint", scaled).to(I32)
        places = product(range(DIGITS), range(0, GROUP, 8), range(2), range(0, 8, 2))
        order = (4 * (row + byte + nibble) + digit for digit, row, nibble, byte in places)
        code.store((integers + MIDDLE ^ MIDDLE).view(I8).pick(order), record)
        code.store(integers.reduce("add") * -NIBBLE_ZERO, record, OFFSET_AT)
        code.store(code.where(fits, unit, 0), record, UNIT_AT)


@dataclass(frozen=True)
class StreamDigits(StreamWeights):
    """A panel's groups may be cut into runs that take turns, as in multi_stream.py."""

    def _add_panel(self, rows: list[Row], panel: Value, k: Value) -> None:
        code, runs = k.code, RUNS if IS_WIDE and not self.reads_straight else 1
        groups = (k + (GROUP - 1)) // GROUP
        length = (groups + (runs - 1)) // runs
        gap = length * GROUP_BYTES
        to_next_panel = groups * GROUP_BYTES - gap
        for start, stop in self._blocks(length, rows, PANEL_COLUMNS, BLOCK_STEPS // runs):
            with code.loop(start, stop) as first:
                ahead = Variable(first * GROUP_BYTES + AHEAD_BYTES)
                with code.loop(first, groups, length) as index:
                    later = panel + ahead.value + code.where(ahead.value < gap, 0, to_next_panel)
                    wanted = [later + gap * run for run in range(runs)]
                    self._add_any(rows, panel + index * GROUP_BYTES, index, k, wanted)
                    ahead.value += GROUP_BYTES // runs

    def _add_any(
        self, rows: list[Row], group: Value, index: Value, k: Value, wanted: list[Value]
    ) -> None:
        """As digits, or as floats if a row's elements do not fit them."""
        code, records = group.code, [row.packed + index * RECORD_BYTES for row in rows]
        least_unit = reduce(code.least, (code.load(I32, record, UNIT_AT) for record in records))
        for all_fit in code.branches(least_unit > 0):
            if all_fit:
                self._add_digits(rows, records, group, wanted)
            else:
                self._add_group(rows, group, index * GROUP, code.least(k - index * GROUP, GROUP))

    def _add_digits(
        self, rows: list[Row], records: list[Value], group: Value, wanted: list[Value]
    ) -> None:
        """Meanwhile it prefetches a group's worth, in equal parts from each `wanted` on."""
        code, vectors = group.code, STREAM_ROWS // len(rows)
        width, zero = vectors * LANES, code.constant(Vector(I32, LANES), 0)
        share = GROUP_BYTES * width // PANEL_COLUMNS // len(wanted)  # For each pass.
        lines = [*product(range(0, share, CACHE_LINE), wanted)]
        with code.loop(0, PANEL_COLUMNS, width) as within:
            totals = dict.fromkeys(product(range(len(rows)), range(DIGITS), range(vectors)), zero)
            for b_row in range(B_ROWS):
                for line, run in lines[b_row::B_ROWS]:
                    code.prefetch(run + within // width * share, line)
                start = group + INT4.head_bytes + b_row * INT4.row_bytes + within * 4
                words = [code.load(zero.type, start, j * ISA.vector_bytes) for j in range(vectors)]
                for nibble, i, digit in product(range(2), range(len(rows)), range(DIGITS)):
                    x = _broadcast_word(records[i], digit * GROUP + b_row * 8 + nibble * 4)
                    for j, word in enumerate(words):
                        y = word >> 4 * nibble & 0x0F0F0F0F
                        totals[i, digit, j] = _add_products(totals[i, digit, j], y, x)
            for i, j in product(range(len(rows)), range(vectors)):
                total = _joined(*(totals[i, digit, j] for digit in range(DIGITS)))
                total += code.load(I32, records[i], OFFSET_AT)
                scaled = total.to(F32) * code.load(F32, records[i], UNIT_AT)
                self._add_scaled(scaled, group, within + j * LANES, rows[i].sums)


def _broadcast_word(record: Value, offset: int) -> Value:
    if not ISA.is_neon:
        return record.code.broadcast(I32, record, offset)
    index, within = divmod(offset, ISA.vector_bytes)  # One load serves four, as its lanes.
    words = record.code.load(Vector(I32, LANES), record, index * ISA.vector_bytes)
    return words.pick([within // 4] * LANES)


def _add_products(total: Value, nibbles: Value, digits: Value) -> Value:
    """Without dot products a lane is two 16-bit sums, which a group takes to 16 · 15 · 128."""
    if HAS_BYTE_DOTS:  # Nibbles are the same with a sign and without.
        return byte_dots(total, digits, nibbles, "int8")
    return (total.view(I16) + byte_products(nibbles.view(I8), digits.view(I8))).pinned().view(I32)


def _joined(low: Value, middle: Value, high: Value) -> Value:
    """It may wrap, but with the offset it is in range."""

    def times(total: Value, factor: int) -> Value:
        if HAS_BYTE_DOTS:
            return total * factor
        return paired_products(*total.code.alike(total.view(I16), factor))

    return times(low, 1) + times(middle, 256) + (times(high, 1) << 16)
