"""The micro-kernel of a search: a panel of the screen, against strips of queries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from engines.cpu.arithmetic import (
    HAS_BYTE_DOTS,
    byte_dots,
    byte_products,
    paired_products,
)
from engines.cpu.jit.code import (
    F32,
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
    GROUP_STEPS,
    PANEL_ROWS,
    PANEL_VECTORS,
    STEP_BYTES,
    STEPS_AT,
    STREAMS,
    STRIP_QUERIES,
    TAILS_AT,
    TURN_STEPS,
    VECTOR_ROWS,
    Query,
    Terms,
    search_field,
)
from engines.cpu.search.screen import ROWS_ARE_SIGNED, SINGLE_SLACK, magnitude

SUMS = Vector(I32, VECTOR_ROWS)


@dataclass(frozen=True)
class ScreenPanel(Routine):
    """Set the SURVIVORS of `count` queries: a bit for each row that may reach their bar.

    It first tests them after that `stage`, and then after each other while any survives. Meanwhile
    it fetches as many bytes as the first test reads, in equal runs from `later` on, `gap` apart.
    """

    def emit(
        self, code: Code, work: Value, panel: Value, queries: Value, count: Value, stage: Value,
        later: Value, gap: Value,
    ) -> None:  # fmt: skip
        stride, depth = search_field(work, "query_bytes"), _end_of(work, stage)
        # The strips share the fetching, so that none waits for memory. `ahead` is in 256ths.
        turns = depth // (4 * TURN_STEPS) * ((count + (STRIP_QUERIES - 1)) // STRIP_QUERIES)
        ahead, pace = (
            Variable(later << 8),
            (STEPS_AT + depth * PANEL_ROWS << 8) // (turns * STREAMS),
        )

        def fetch() -> None:
            for stream in range(STREAMS):
                code.prefetch(ahead.value >> 8, gap * stream, level=2)
            ahead.value += pace

        unsettled = Variable(code.constant(I64, 0))
        heights = {height: height for height in range(1, STRIP_QUERIES + 1)}
        with code.loop(0, count, STRIP_QUERIES) as first:
            for height in code.cases(code.least(count - first, STRIP_QUERIES), heights):
                records = [queries + (first + each) * stride for each in range(height)]
                read = _screen_strip(work, panel, records, stage, fetch)
                unsettled.value += code.where(read > depth, 1, 0)
        code.store(unsettled.value, queries, Query.UNSETTLED)


def _end_of(work: Value, stage: Value) -> Value:
    end = (stage + 1) * search_field(work, "stage_k")
    return work.code.least(end, search_field(work, "padded_k"))


def _screen_strip(
    work: Value, panel: Value, records: list[Value], first_stage: Value, fetch: Callable[[], None]
) -> Value:
    """Return how many elements of each row it read."""
    code = work.code
    starts = [code.load(I32, x, Query.START).splat(VECTOR_ROWS) for x in records]
    sums = [[Variable(start) for _ in range(PANEL_VECTORS)] for start in starts]
    read, survivors = Variable(code.constant(I64, 0)), Variable(code.constant(I64, -1))
    with (
        code.loop(first_stage, search_field(work, "stages")) as stage,
        code.when(survivors.value.differs(0)),
    ):
        with code.loop(read.value, end := _end_of(work, stage), 4 * TURN_STEPS) as turn:
            fetch()
            for at in (turn + 4 * step for step in range(0, TURN_STEPS, GROUP_STEPS)):
                _add_group(sums, records, panel + STEPS_AT + at * PANEL_ROWS, at)
        found = [_compare(*each, panel, stage) for each in zip(records, sums, strict=True)]
        read.value, survivors.value = end, reduce(or_, found)
    return read.value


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


def _compare(record: Value, sums: list[Variable], panel: Value, stage: Value) -> Value:
    code, survivors = record.code, record.code.constant(I64, 0)
    unread = code.load(I32, record, Query.TAIL_START + stage * 4)
    of_tail = code.load(F32, record, Query.OF_TAIL + stage * 4)
    for vector, total in enumerate(sums):
        terms = panel + vector * ISA.vector_bytes
        places = range(0, TAILS_AT, STEP_BYTES)
        row = Terms(*(code.load(Vector(F32, VECTOR_ROWS), terms, at) for at in places))
        # Each word's lowest byte is then this stage's.
        tail = code.load(SUMS, terms, TAILS_AT + stage // 4 * STEP_BYTES + (stage & 3)) & 255
        of_norm = code.lanewise(
            "fmuladd", tail.to(F32), of_tail, code.load(F32, record, Query.OF_NORM)
        )
        bound = row.offset * code.load(F32, record, Query.OF_OFFSET)
        for term, factor in (
            (magnitude(bound), SINGLE_SLACK),
            (row.error, code.load(F32, record, Query.OF_ERROR)),
            (row.norm, of_norm),
            (row.scale, (total.value - unread).to(F32)),
        ):
            bound = code.lanewise("fmuladd", term, factor, bound)
        survivors |= (~(bound < code.load(F32, record, Query.BAR))).bits() << vector * VECTOR_ROWS
    code.store(survivors, record, Query.SURVIVORS)
    return survivors
