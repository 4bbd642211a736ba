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

Where neighbours stand far above the other rows, part of a row is enough. After a *stage* of the
sum, with the *tails* of q̂ and x̂ still unread, q̂·x̂ ≤ the sum so far + ‖q̂'s tail‖ · ‖x̂'s tail‖.
A row keeps the second norm as a share of ‖x̂‖, in 255ths and rounded up.
"""

from dataclasses import dataclass

from engines.cpu.arithmetic import (
    dot_partner,
)
from engines.cpu.jit.code import (
    F32,
    F64,
    I8,
    I32,
    Code,
    Value,
    Vector,
)
from engines.cpu.jit.compiler import Routine
from engines.cpu.search.layout import (
    ADDS_IN_PAIRS,
    CHUNK,
    GROUP_STEPS,
    PANEL_ROWS,
    STAGES,
    STEP_BYTES,
    TAILS_AT,
    Panel,
    Query,
    Terms,
    search_field,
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


def magnitude(x: Value) -> Value:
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


def _tail_sums(work: Value, row: Value, weight: float | None = None) -> tuple[Value, Value]:
    """Of the squares of whole numbers, or of them by a weight: after each stage, and in all."""
    code, size = work.code, search_field(work, "stage_k") * 8
    total, sums, end = Total(code), code.reserve(8 * STAGES), search_field(work, "padded_k") * 8
    with code.loop(0, STAGES) as back:
        code.store(total.sum, sums, (stage := STAGES - 1 - back) * 8)
        with code.loop(stage * size, code.least(stage * size + size, end), CHUNK * 8) as at:
            x = code.load(WIDE, row, at)
            total.add(x, x if weight is None else code.constant(WIDE, weight))
    return code.load(Vector(F64, STAGES), sums), total.sum


@dataclass(frozen=True)
class QuantizeRow(Routine):
    dtype: str
    metric: Metric

    def emit(
        self, code: Code, work: Value, row: Value, centre: Value, number: Value, wide: Value
    ) -> None:
        """The screen begins with its `centre`."""
        padded, panel = search_field(work, "padded_k"), Panel(work, centre, number // PANEL_ROWS)
        place = (number & PANEL_ROWS - 1) * 4
        factor = _unit_factor(self.metric, widen_row(row, self.dtype, field(work, "k"), wide))
        peak, squares, along = Total(code), Total(code), Total(code)
        with each_chunk(padded) as at:
            mean = code.load(WIDE, centre, at)
            code.store(x := code.load(WIDE, wide, at) * factor - mean, wide, at)
            peak.raise_to(magnitude(x))
            squares.add(x)
            along.add(x, mean)
        offset = squares.sum * -0.5 if self.metric == "l2" else along.sum
        is_sound = (squares.root < GREATEST_TERM / 4) & (magnitude(offset) < GREATEST_TERM)
        scale = (peak.greatest / 127).to(F32).to(F64)
        inverse, error = code.where(scale > 0, 1 / scale, 0), Total(code)
        with panel.each_stage() as (_, first, end, start), code.loop(first, end, CHUNK) as at:
            whole = _rounded((x := code.load(WIDE, wide, at * 8)) * inverse, is_sound)
            error.add(x - whole * scale)
            code.store(whole, wide, at * 8)
            words = (whole.to(I32) + ROW_ZERO).to(I8).view(I32)
            steps = start + (at - first) * PANEL_ROWS + place
            for step in range(CHUNK // 4):
                code.store(words.lane(step), steps, step * STEP_BYTES)
        tails, total = _tail_sums(work, wide)
        shares = code.lanewise("sqrt", tails / total.greater(code.constant(F64, 1)))
        words = code.lanewise("ceil", shares * 255).to(I32).to(I8).view(I32)
        for word in range(words.lanes):
            code.store(words.lane(word), panel.head + place, TAILS_AT + word * STEP_BYTES)
        norm = scale * code.lanewise("sqrt", total)
        own = Terms(scale, offset, code.where(is_sound, error.root, float("nan")), norm)
        for index, term in enumerate(own):
            code.store(term.to(F32), panel.head + place, index * STEP_BYTES)


def quantize_query(work: Value, metric: Metric, record: Value, wide: Value, rest: Value) -> None:
    """Fill in a record that has its NORM. `rest` is room for q̃."""
    code, padded, centre = work.code, search_field(work, "padded_k"), field(work, "packed")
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
    is_sound &= magnitude(beta * inverse) + drift < GREATEST_TERM

    error = Total(code)
    with each_chunk(padded) as at:
        whole = _rounded(x := code.load(WIDE, rest, at) * inverse, is_sound)
        code.store(whole.to(I32).to(I8), record, Query.INTEGERS + at // 8)
        error.add(x - whole)
        code.store(whole, rest, at)
    tail_starts, start = _tail_sums(work, rest, -ROW_ZERO)
    of_tails = code.lanewise("sqrt", _tail_sums(work, rest)[0]) * ((1 + SINGLE_SLACK) / 255)
    length = squares.root * inverse
    of_error = (length + drift) * (1 + 4 * SINGLE_SLACK)
    of_norm = (error.root + drift + (length + error.root) * SINGLE_SLACK) * (1 + 4 * SINGLE_SLACK)
    constant += (magnitude(beta * inverse) + 2 * (of_error + of_norm) + 1) * UNDERFLOW / inverse
    for offset, value in (
        (Query.START, start.to(I32)),
        (Query.TAIL_START, tail_starts.to(I32)),
        (Query.OF_TAIL, of_tails.to(F32)),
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
        return magnitude(x) / 127
    sums = [x, magnitude(x)]
    for bit in (1, *(4 << power for power in range(GROUP_STEPS.bit_length() - 1))):
        sums = [total + total.pick([lane ^ bit for lane in range(CHUNK)]) for total in sums]
    return (magnitude(sums[0]) + sums[1]) / (
        2 * (128 - GROUP_STEPS - 0.01)
    )  # Each may round up by 1/2.


def _double_slack(work: Value) -> Value:
    return (field(work, "k").to(F64) + 16) * DOUBLE_SLACK


def set_bar(work: Value, metric: Metric, record: Value, worst: Value) -> None:
    """`worst` is the least merit that the query's ranking still takes."""
    code, target = work.code, worst * worst * -0.5 if metric == "l2" else worst
    target -= magnitude(target) * _double_slack(work) + code.load(F64, record, Query.CONSTANT)
    bar = target * code.load(F64, record, Query.INVERSE_SCALE)
    code.store((bar - magnitude(bar) * SINGLE_SLACK).to(F32), record, Query.BAR)
