"""The screen: an upper bound on every score, from bytes, that no rounding can make too low.

All three metrics come down to one form. With μ a centre of the rows, and x′ = x − μ,

    dot, and cosine of unit vectors     q·x         = q·μ       + β (μ·x′)     + (q − βμ)·x′
    l2                                  −‖q − x‖²/2 = −‖q − μ‖²/2 + (−‖x′‖²/2) + (q − μ)·x′
                                                    = constant  + β · offset   + q̃·x′

Taking the centre out of both sides keeps the bound tight where rows are much alike. With q̃ kept as
s·q̂ and x′ as t·x̂, Cauchy–Schwarz gives

    q̃·x′ / s  ≤  t (q̂·x̂)  +  ‖q̃/s‖ · ‖x′ − t x̂‖  +  ‖q̃/s − q̂‖ · ‖t x̂‖

A row is dropped only if that bound is surely under the query's *bar*: its k-th best score so far,
in the same units. A term that float32 could not hold safely becomes NaN, which is never under it.
"""

from dataclasses import dataclass

from engines.cpu.arithmetic import (
    HAS_BYTE_DOTS,
    byte_dots,
    byte_products,
    dot_partner,
    paired_products,
)
from engines.cpu.jit.code import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Code,
    Value,
    Variable,
    Vector,
)
from engines.cpu.jit.compiler import Routine
from engines.cpu.machine import ISA
from engines.cpu.search.layout import (
    ADDS_IN_PAIRS,
    CHUNK,
    GROUP_STEPS,
    PANEL_VECTORS,
    STEP_BYTES,
    STREAMS,
    STRIP_QUERIES,
    TERMS_BYTES,
    TURN_STEPS,
    VECTOR_ROWS,
    Query,
    SearchWork,
    Terms,
)
from engines.cpu.search.rows import WIDE, Total, each_chunk, widen_row
from engines.cpu.work import field
from engines.ops.configs import Metric

SINGLE_SLACK = 2.0**-20  # Sixteen roundings in float32.
DOUBLE_SLACK = 2.0**-50  # For each term of a sum: eight in float64.
UNDERFLOW = 2.0**-140  # Several times the least float32.
GREATEST_TERM = 2.0**60  # Float32 holds a few products of two.
SAFE_SQUARES = 2.0**-900, 2.0**900  # A norm whose square is between these is accurate.
ROWS_ARE_SIGNED = dot_partner("int8") == "int8"  # As queries are.
ROW_ZERO = 0 if ROWS_ARE_SIGNED else 128  # Added to a row's integers.

SUMS = Vector(I32, VECTOR_ROWS)


def _field(work: Value, name: str) -> Value:
    return field(work, name, SearchWork)


def _abs(x: Value) -> Value:
    return x.code.lanewise("fabs", x)


def _unit_factor(metric: Metric, squares: Value) -> Value:
    """What a vector is multiplied by to be compared. NaN where its norm cannot be trusted."""
    code, (least, most) = squares.code, SAFE_SQUARES
    if metric != "cosine":
        return code.constant(F64, 1)
    factor = code.where(
        (squares > least) & (squares < most), 1 / code.lanewise("sqrt", squares), float("nan")
    )
    return code.where(squares.equals(0), 0, factor)


def _rounded(x: Value, is_sound: Value) -> Value:
    """To whole numbers that a byte holds."""
    return x.code.where(is_sound, x.code.clip(x.code.lanewise("rint", x), -127, 127), 0)


@dataclass(frozen=True)
class QuantizeRow(Routine):
    """`terms` is the row's place in the first vector of its panel."""

    dtype: str
    metric: Metric

    def emit(
        self, code: Code, work: Value, row: Value, centre: Value, terms: Value, wide: Value
    ) -> None:
        padded = _field(work, "padded_k")
        factor = _unit_factor(self.metric, widen_row(row, self.dtype, field(work, "k"), wide))
        peak, squares, along = Total(code), Total(code), Total(code)
        with each_chunk(padded) as at:
            mean = code.load(WIDE, centre, at)
            code.store(x := code.load(WIDE, wide, at) * factor - mean, wide, at)
            peak.raise_to(_abs(x))
            squares.add(x)
            along.add(x, mean)
        offset = squares.sum * -0.5 if self.metric == "l2" else along.sum
        is_sound = (squares.root < GREATEST_TERM / 4) & (_abs(offset) < GREATEST_TERM)
        scale = (peak.greatest / 127).to(F32).to(F64)
        inverse, error, norm = code.where(scale > 0, 1 / scale, 0), Total(code), Total(code)
        with each_chunk(padded) as at:
            whole = _rounded((x := code.load(WIDE, wide, at)) * inverse, is_sound)
            error.add(x - whole * scale)
            norm.add(whole * scale)
            words = (whole.to(I32) + ROW_ZERO).to(I8).view(I32)
            for step in range(CHUNK // 4):
                code.store(words.lane(step), terms, TERMS_BYTES + (at // 32 + step) * STEP_BYTES)
        own = Terms(scale, offset, code.where(is_sound, error.root, float("nan")), norm.root)
        for place, term in enumerate(own):
            code.store(term.to(F32), terms, place * STEP_BYTES)


def quantize_query(work: Value, metric: Metric, record: Value, wide: Value, rest: Value) -> None:
    """Fill in a record that has its NORM. `rest` is room for q̃."""
    code, padded, centre = work.code, _field(work, "padded_k"), field(work, "packed")
    norm = code.load(F64, record, Query.NORM)
    factor, along, centre_squares = _unit_factor(metric, norm * norm), Total(code), Total(code)
    with each_chunk(padded) as at:
        along.add(code.load(WIDE, wide, at) * factor, mean := code.load(WIDE, centre, at))
        centre_squares.add(mean)
    beta = code.where(centre_squares.sum > SAFE_SQUARES[0], along.sum / centre_squares.sum, 0)
    beta = code.constant(F64, 1) if metric == "l2" else beta

    peak, squares = Total(code), Total(code)
    with each_chunk(padded) as at:
        x = code.load(WIDE, wide, at) * factor - code.load(WIDE, centre, at) * beta
        code.store(x, rest, at)
        peak.raise_to(_reach(x))
        squares.add(x)
    inverse, slack = 1 / peak.greatest, _double_slack(work)
    if metric == "l2":
        constant, drift = squares.sum * (slack - 0.5), code.constant(F64, 0)
    else:  # The float64 score itself may be off by a share of ‖q‖ · ‖x‖.
        constant = along.sum + slack * norm * factor * centre_squares.root
        drift = slack * norm * factor * inverse
    is_sound = (squares.sum > SAFE_SQUARES[0]) & (squares.sum < SAFE_SQUARES[1])
    is_sound &= _abs(beta * inverse) + drift < GREATEST_TERM

    error, total = Total(code), Total(code)
    with each_chunk(padded) as at:
        whole = _rounded(x := code.load(WIDE, rest, at) * inverse, is_sound)
        code.store(whole.to(I32).to(I8), record, Query.INTEGERS + at // 8)
        error.add(x - whole)
        total.add(whole, code.constant(WIDE, -ROW_ZERO))
    length = squares.root * inverse
    of_error = (length + drift) * (1 + 4 * SINGLE_SLACK)
    of_norm = (error.root + drift + (length + error.root) * SINGLE_SLACK) * (1 + 4 * SINGLE_SLACK)
    constant += (_abs(beta * inverse) + of_error + of_norm + 1) * UNDERFLOW / inverse
    for offset, value in (
        (Query.START, total.sum.to(I32)),
        (Query.OF_OFFSET, (beta * inverse).to(F32)),
        (Query.OF_ERROR, code.where(is_sound, of_error, float("nan")).to(F32)),
        (Query.OF_NORM, of_norm.to(F32)),
        (Query.CONSTANT, constant),
        (Query.INVERSE_SCALE, inverse),
    ):
        code.store(value, record, offset)


def _reach(x: Value) -> Value:
    """The least scale by which each lane of a query may be divided.

    In 16 bits, rows of up to 255 leave 128 for the positive integers that meet in one sum, and as
    much for the negative ones. That is finer than 7 bits for each, since few are large.
    """
    if not ADDS_IN_PAIRS:
        return _abs(x) / 127
    sums = [x, _abs(x)]
    for bit in (1, *(4 << power for power in range(GROUP_STEPS.bit_length() - 1))):
        sums = [total + total.pick([lane ^ bit for lane in range(CHUNK)]) for total in sums]
    return (_abs(sums[0]) + sums[1]) / (2 * (128 - GROUP_STEPS - 0.01))  # Each may round up by 1/2.


def _double_slack(work: Value) -> Value:
    return (field(work, "k").to(F64) + 16) * DOUBLE_SLACK


def set_bar(work: Value, metric: Metric, record: Value, worst: Value) -> None:
    """`worst` is the least merit that the query's ranking still takes."""
    code, target = work.code, worst * worst * -0.5 if metric == "l2" else worst
    target -= _abs(target) * _double_slack(work) + code.load(F64, record, Query.CONSTANT)
    bar = target * code.load(F64, record, Query.INVERSE_SCALE)
    code.store((bar - _abs(bar) * SINGLE_SLACK).to(F32), record, Query.BAR)


@dataclass(frozen=True)
class ScreenPanel(Routine):
    """Set the SURVIVORS of `count` queries: a bit for each row that may reach their bar.

    Meanwhile it fetches a panel's worth of bytes, in equal runs from `later` on, `gap` apart.
    """

    def emit(
        self, code: Code, work: Value, panel: Value, queries: Value, count: Value, later: Value,
        gap: Value,
    ) -> None:  # fmt: skip
        stride, each_strip = (
            _field(work, "query_bytes"),
            _field(work, "padded_k") // (4 * TURN_STEPS),
        )
        # The strips share the fetching, so that none waits for memory. `ahead` is in 256ths.
        turns = each_strip * ((count + (STRIP_QUERIES - 1)) // STRIP_QUERIES)
        ahead, pace = Variable(later << 8), (_field(work, "panel_bytes") << 8) // (turns * STREAMS)
        heights = {height: height for height in range(1, STRIP_QUERIES + 1)}
        with code.loop(0, count, STRIP_QUERIES) as first:
            for height in code.cases(code.least(count - first, STRIP_QUERIES), heights):
                records = [queries + (first + each) * stride for each in range(height)]
                starts = [code.load(I32, x, Query.START).splat(VECTOR_ROWS) for x in records]
                sums = [[Variable(start) for _ in range(PANEL_VECTORS)] for start in starts]
                with code.loop(0, _field(work, "padded_k"), 4 * TURN_STEPS) as turn:
                    for stream in range(STREAMS):
                        code.prefetch(ahead.value >> 8, gap * stream, level=2)
                    ahead.value += pace
                    for at in (turn + 4 * step for step in range(0, TURN_STEPS, GROUP_STEPS)):
                        _add_group(sums, records, panel + TERMS_BYTES + at * (STEP_BYTES // 4), at)
                for record, own in zip(records, sums, strict=True):
                    _compare(record, [each.value for each in own], panel)


def _add_group(sums: list[list[Variable]], records: list[Value], steps: Value, at: Value) -> None:
    code, group = at.code, range(GROUP_STEPS)
    rows = [
        [code.load(SUMS, steps, step * STEP_BYTES + vector * ISA.vector_bytes) for step in group]
        for vector in range(PANEL_VECTORS)
    ]
    for record, own in zip(records, sums, strict=True):
        words = [code.broadcast(I32, record, at + (Query.INTEGERS + 4 * step)) for step in group]
        for total, vectors in zip(own, rows, strict=True):
            total.value = _multiply_add(total.value, vectors, words)


def _multiply_add(total: Value, rows: list[Value], query: list[Value]) -> Value:
    if HAS_BYTE_DOTS:
        total = byte_dots(total, query[0], rows[0], "int8")
        return total.pinned() if ISA.is_neon else total  # Or later steps' loads would spill it.
    if ADDS_IN_PAIRS:
        first, *others = (
            byte_products(x.view(I8), y.view(I8)) for x, y in zip(rows, query, strict=True)
        )
        return (
            total + paired_products(sum(others, first), total.code.constant(first.type, 1))
        ).pinned()
    pairs = paired_products(
        rows[0].view(I8).to(I16, signed=ROWS_ARE_SIGNED), query[0].view(I8).to(I16)
    )
    return total + pairs.pick(range(0, pairs.lanes, 2)) + pairs.pick(range(1, pairs.lanes, 2))


def _compare(record: Value, sums: list[Value], panel: Value) -> None:
    code, survivors = record.code, record.code.constant(I64, 0)
    for vector, total in enumerate(sums):
        places = (
            term * STEP_BYTES + vector * ISA.vector_bytes for term in range(len(Terms._fields))
        )
        row = Terms(*(code.load(Vector(F32, VECTOR_ROWS), panel, at) for at in places))
        bound = row.offset * code.load(F32, record, Query.OF_OFFSET)
        for term, factor in (
            (_abs(bound), SINGLE_SLACK),
            (row.error, code.load(F32, record, Query.OF_ERROR)),
            (row.norm, code.load(F32, record, Query.OF_NORM)),
            (row.scale, total.to(F32)),
        ):
            bound = code.lanewise("fmuladd", term, factor, bound)
        survivors |= (~(bound < code.load(F32, record, Query.BAR))).bits() << vector * VECTOR_ROWS
    code.store(survivors, record, Query.SURVIVORS)
