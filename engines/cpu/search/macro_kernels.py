"""The loops of a search. Each is a body for the thread pool."""

from typing import Any

from engines.cpu.jit.code import I8, I64, Code, Value, Variable, Vector
from engines.cpu.jit.native import call, compiled, lowest_bit, primitive, read
from engines.cpu.search.layout import PANEL_ROWS, STRIP_QUERIES, Query, search_at
from engines.cpu.threads.work_stealing import claim
from engines.cpu.work import ceil_div, out_address, own_scratch, task_box, task_count

SURVIVORS, UNSETTLED = Query.SURVIVORS, Query.UNSETTLED
LONGEST_PAUSE = 32  # Panels that are scored unscreened, where the screen has been dropping little.
MOST_DEBT, MOST_CREDIT = 16, 128  # In panels. See `_next_stage`.


@primitive
def _lanes_set(builder: Any, address: Any, count: Any) -> Any:
    """A bit for each of up to PANEL_ROWS bytes."""
    code = Code(builder)
    start, rest, bits = Value(code, address), Value(code, count), Variable(code.constant(I64, 0))
    for is_whole in code.branches(rest.equals(PANEL_ROWS)):
        lanes = code.load(Vector(I8, PANEL_ROWS), start, 0, None if is_whole else rest)
        bits.value = lanes.differs(0).bits()
    return bits.value.ir


@compiled
def _bisect(numbers: int, length: int, least: int) -> int:
    """How many of an ascending list are less than so much."""
    low, high = 0, length
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if read(numbers + 8 * middle) < least else (low, middle)
    return low


@compiled
def _skipped(work: Any, query: int, column: int, count: int) -> int:
    skip, rows = work.skip + query * work.skip_stride, 0
    if not work.skip_listed:
        return _lanes_set(skip + column, count)
    for place in range(_bisect(skip, work.skip_listed, column), work.skip_listed):
        lane = read(skip + 8 * place) - column
        if lane >= count:
            break
        rows |= 1 << lane
    return rows


@compiled
def _allowed(work: Any, query: int, column: int, count: int, rows: int) -> int:
    """Those of a panel's `rows` that pass the query's filters. Query −1 has the shared ones."""
    if work.only and not work.only_listed and (query >= 0) == (work.only_stride > 0):
        rows &= _lanes_set(work.only + query * work.only_stride + column, count)
    if work.skip and (query >= 0) == (work.skip_stride > 0):
        rows &= ~_skipped(work, query, column, count)
    if work.live and query < 0:
        rows &= _lanes_set(work.live + column, count)
    return rows


def quantize_all(address: int, worker: int) -> int:
    """Fill the screen at `out`, which has its centre already."""
    work = search_at(address)
    own, tasks = own_scratch(work, worker), task_count(work)
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            return 0
        _, _, _, _, first, count = task_box(work, task)
        for column in range(first, first + count):
            call(work.quantize, address, work.b + column * work.b_row_stride, work.out, column, own)


@compiled
def _rescore(address: int, work: Any, own: int, place: int, query: int, row: int) -> None:
    record, wide = own + place * work.query_bytes, own + work.wide_at + place * work.centre_bytes
    heap = out_address(work, 0, query, 0)
    call(work.rescore, address, work.b + row * work.b_row_stride, record, wide, heap, row)


@compiled
def _score_list(
    address: int, work: Any, own: int, place: int, query: int, first: int, stop: int
) -> None:
    """Those rows of the query's `only` that lie in a task."""
    only = work.only + query * work.only_stride
    for entry in range(_bisect(only, work.only_listed, first), work.only_listed):
        row = read(only + 8 * entry)
        if row >= stop:
            break
        if row >= first and _allowed(work, query, row, 1, _allowed(work, -1, row, 1, 1)):
            _rescore(address, work, own, place, query, row)
        first = row + 1  # So that one which repeats is scored once.


@compiled
def _score_panel(
    address: int, work: Any, own: int, queries: tuple[int, int], panel: tuple[int, int, int],
    screens: bool,
) -> int:  # fmt: skip
    """Return how many scores it took."""
    (first_query, query_count), (column, count, allowed), scored = queries, panel, 0
    for place in range(query_count):
        record, query = own + place * work.query_bytes, first_query + place
        rows = allowed & read(record + SURVIVORS) if screens else allowed
        if rows:
            rows = _allowed(work, query, column, count, rows)
        while rows:
            _rescore(address, work, own, place, query, column + lowest_bit(rows))
            rows, scored = rows & rows - 1, scored + 1
    return scored


@compiled
def _next_stage(stage: int, debt: int, unsettled: int, queries: int) -> tuple[int, int]:
    """The first test comes later while over a third of the strips outlast it, and else sooner."""
    strips = ceil_div(queries, STRIP_QUERIES)
    debt += 3 * unsettled - strips
    if debt > MOST_DEBT * strips and unsettled:
        return stage + 1, 0
    return (max(stage - 1, 0), 0) if debt < -MOST_CREDIT * strips else (stage, debt)


def search(address: int, worker: int) -> int:
    """A panel meets all of a task's queries while it is in L1."""
    work = search_at(address)
    own, tasks, prepared = own_scratch(work, worker), task_count(work), -1
    streak = pause = stage = debt = 0
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            return 0
        _, _, first_query, queries, first, columns = task_box(work, task)
        for place in range(queries if first_query != prepared else 0):
            query, wide = first_query + place, own + work.wide_at + place * work.centre_bytes
            call(
                work.prepare, address, work.a + query * work.a_row_stride,
                own + place * work.query_bytes, wide, out_address(work, 0, query, 0),
                own + work.worker_bytes - work.centre_bytes,
            )  # fmt: skip
        prepared = first_query
        if work.only_listed:
            for place in range(queries):
                _score_list(address, work, own, place, first_query + place, first, first + columns)
            continue
        for column in range(first, first + columns, PANEL_ROWS):
            count = min(PANEL_ROWS, first + columns - column)
            allowed = _allowed(work, -1, column, count, ~(-2 << count - 1))
            if not allowed:
                continue
            screens, panel = work.tile != 0 and pause == 0, (column, count, allowed)
            if screens:
                call(work.tile, address, column // PANEL_ROWS, own, queries, stage)
                stage, debt = _next_stage(stage, debt, read(own + UNSETTLED), queries)
            scored = _score_panel(address, work, own, (first_query, queries), panel, screens)
            if screens:
                streak = streak + 1 if 4 * scored > 3 * queries * PANEL_ROWS else 0
            pause = min(streak // 4, LONGEST_PAUSE) if screens else max(pause - 1, 0)
