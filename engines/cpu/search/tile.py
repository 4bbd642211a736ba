"""The micro-kernel of a search: a panel of the screen, against strips of queries."""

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
    CACHE_LINE,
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
    HEAD_BYTES,
    PANEL_ROWS,
    PANEL_VECTORS,
    STEP_BYTES,
    STRIP_QUERIES,
    TAILS_AT,
    TURN_STEPS,
    VECTOR_ROWS,
    Panel,
    Query,
    Terms,
    search_field,
)
from engines.cpu.search.screen import ROWS_ARE_SIGNED, SINGLE_SLACK, magnitude
from engines.cpu.work import field

SUMS = Vector(I32, VECTOR_ROWS)


@dataclass(frozen=True)
class ScreenPanel(Routine):
    """Set the SURVIVORS of `count` queries: a bit for each row that may reach their bar.

    It tests them after stage `tested`, and then after each other while any survives.
    """

    def emit(
        self, code: Code, work: Value, number: Value, queries: Value, count: Value, tested: Value
    ) -> None:
        panel = Panel(work, field(work, "packed"), number)
        stride = search_field(work, "query_bytes")
        for line in range(0, HEAD_BYTES, CACHE_LINE):
            code.prefetch(panel.head, HEAD_BYTES + line, level=2)
        strips, unsettled = (count + (STRIP_QUERIES - 1)) // STRIP_QUERIES, Variable(count * 0)
        share = code.constant(I64, 256 * PANEL_ROWS) // strips
        heights = {height: height for height in range(1, STRIP_QUERIES + 1)}
        with code.loop(0, strips) as strip:
            first = strip * STRIP_QUERIES
            for height in code.cases(code.least(count - first, STRIP_QUERIES), heights):
                records = [queries + (first + each) * stride for each in range(height)]
                last = _screen_strip(panel, records, tested, strip, share)
                unsettled.value += code.where(last > tested, 1, 0)
        code.store(unsettled.value, queries, Query.UNSETTLED)


def _screen_strip(
    panel: Panel, records: list[Value], tested: Value, strip: Value, share: Value
) -> Value:
    """Return the last stage that it read.

    Strips share the fetching of the next panel, so that none waits for memory. Each asks for
    `share` 256ths of a byte for an element.
    """
    code, head = tested.code, panel.head
    starts = [code.load(I32, x, Query.START).splat(VECTOR_ROWS) for x in records]
    sums = [[Variable(start) for _ in range(PANEL_VECTORS)] for start in starts]
    last, survivors = Variable(tested), Variable(code.constant(I64, -1))
    later = (panel.stage_bytes << 8) + strip * panel.stage_k * share
    with panel.each_stage() as (stage, first, end, start), code.when(survivors.value.differs(0)):
        ahead, steps = Variable((start << 8) + later), Variable(start)
        with code.loop(first, end, 4 * TURN_STEPS) as turn:
            for line in range(0, TURN_STEPS * STEP_BYTES, CACHE_LINE):
                code.prefetch(ahead.value >> 8, line, level=2)
            ahead.value += share * (4 * TURN_STEPS)
            for step in range(0, TURN_STEPS, GROUP_STEPS):
                _add_group(sums, records, steps.value + step * STEP_BYTES, turn + 4 * step)
            steps.value += TURN_STEPS * STEP_BYTES
        with code.when(stage >= tested):
            found = [_compare(*each, head, stage) for each in zip(records, sums, strict=True)]
            last.value, survivors.value = stage, reduce(or_, found)
    return last.value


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


def _compare(record: Value, sums: list[Variable], head: Value, stage: Value) -> Value:
    code, survivors = record.code, record.code.constant(I64, 0)
    unread = code.load(I32, record, Query.TAIL_START + stage * 4)
    of_tail = code.load(F32, record, Query.OF_TAIL + stage * 4)
    for vector, total in enumerate(sums):
        terms = head + vector * ISA.vector_bytes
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
