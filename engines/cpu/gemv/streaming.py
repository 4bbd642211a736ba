"""Products of a few rows, which read B once where it lies and are bound by memory.

Floats are widened to the accumulator's type as they are loaded. Bytes are widened to 16 bits, lose
their zero points, and on x86 are multiplied two k at a time.
The lines of B that are read together lie far apart, so each begins a run that goes straight through
memory. Prefetchers cannot follow short neighbours that are read in turn.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from operator import add

from engines.cpu.arithmetic import paired_products
from engines.cpu.jit import neon
from engines.cpu.jit.code import (
    CACHE_LINE,
    F32,
    F64,
    I16,
    I32,
    Code,
    Type,
    Value,
    Variable,
    Vector,
    size_of,
)
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.elements import STORAGE, broadcast_as, lanes_of, load_as
from engines.cpu.jit.native import call, integers, record_reader
from engines.cpu.machine import ISA
from engines.cpu.microkernels.fetching import RUN_AHEAD_BYTES
from engines.cpu.output.epilogue import run_epilogue
from engines.cpu.output.long_sums import TOTAL_WIDENING, in_blocks
from engines.cpu.output.split_k import count_split_task, reduce_splits, split_sums
from engines.cpu.threads.work_stealing import claim
from engines.cpu.work import (
    Work,
    batch_offset,
    end_of,
    field,
    own_scratch,
    task_box,
    task_count,
)
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import BLOCK_STEPS

STREAM_ROWS = 4 if ISA.registers > 16 else 2
SKEW_BYTES = 320  # Between rows of sums, or they and B's rows may all meet in one set of L1.
# Arithmetic holds back the loads of more rows, or of narrower elements, as well as a fence would.
PACED_ROWS, PACED_ELEMENT_BYTES = 2, 4
PACED_AHEAD_BYTES, FENCE_BYTES = 1536, 4 * CACHE_LINE  # Of each run.


def factor_type(dtype: str) -> Type:
    """What elements of that dtype are multiplied as."""
    return I16 if DTYPES[dtype].kind == "integer" else STORAGE[DTYPES[dtype].accumulator]


def stream_depth(rows: int, dtype: str) -> int:
    """Rows of B that are added at once. Their factors from A take half of the registers."""
    return min(8, ISA.registers // 2 // rows * (2 if factor_type(dtype) == I16 else 1))


@dataclass(frozen=True)
class Stream(Routine):
    """sums[:rows, :columns] = A[:, :k] @ B[:k], for up to STREAM_ROWS rows.

    `row` and `column` are the box's place in the output. `sums` has room for whole vectors.
    At `packed` is what `pack_a` has made of the rows, if the work has such a routine.
    At `totals` is room for those of a task's columns, if it `has_long_sums`.
    """

    a: str
    b: str
    a_zero_point: bool
    b_zero_point: bool
    _: KW_ONLY
    is_paced: bool = False  # Then it takes PACED_ROWS at most.
    has_long_sums: bool = False

    @property
    def ahead_bytes(self) -> int:
        return PACED_AHEAD_BYTES if self.is_paced else RUN_AHEAD_BYTES

    @property
    def vector(self) -> Vector:
        element = STORAGE[self._accumulator]
        return Vector(element, lanes_of(element))

    @property
    def factors(self) -> Vector:
        element = factor_type(self._accumulator)
        return Vector(element, lanes_of(element))

    @property
    def _accumulator(self) -> str:
        """In a flipped product the wider operand is `b`."""
        return self.b if self.b == "float64" else DTYPES[self.a].accumulator

    def emit(
        self, code: Code, work: Value, a: Value, b: Value, sums: Value, sums_stride: Value,
        row: Value, column: Value, rows: Value, columns: Value, k: Value, packed: Value,
        totals: Value,
    ) -> None:  # fmt: skip
        a_stride, b_points = field(work, "a_row_stride"), field(work, "b_zero_point") + column * 4
        most = PACED_ROWS if self.is_paced else STREAM_ROWS
        for height in code.cases(rows, {count: count for count in range(1, most + 1)}):
            points = field(work, "a_zero_point") + row * 4
            lines = [
                Row(
                    a + a_stride * i,
                    sums + sums_stride * i,
                    code.load(I32, points, 4 * i).to(I16) if self.a_zero_point else 0,
                    packed + field(work, "strip_bytes", StreamWork) * i,
                    totals + field(work, "task_columns") * (4 * TOTAL_WIDENING * i),
                )
                for i in range(height)
            ]
            self._multiply(work, lines, b, b_points, columns, k)

    def _multiply(
        self, work: Value, rows: "list[Row]", b: Value, b_points: Value, columns: Value, k: Value
    ) -> None:
        raise NotImplementedError

    def _blocks(
        self, steps: Value, rows: "list[Row]", columns: Value | int, size: int = BLOCK_STEPS
    ) -> Iterator[tuple[Value, Value]]:
        """The (first, stop) of the steps that are added to the rows' sums in one go."""
        if self.has_long_sums:
            yield from in_blocks(steps, [(row.sums, row.totals) for row in rows], columns, size)
        else:
            yield steps * 0, steps

    def _fetch_once_a_line(self, lines: list[Value], offset: Value, ahead: Value) -> None:
        code, step = offset.code, self.factors.count * DTYPES[self.b].size
        with code.when((offset & (CACHE_LINE - 1 & -step)).equals(0)):
            for line in lines:
                code.prefetch(line, ahead)
        if self.is_paced:
            with code.when((offset + step & FENCE_BYTES - 1).equals(0)):
                code.fence()


@dataclass(frozen=True)
class Row:
    a: Value
    sums: Value
    zero_point: Value | int
    packed: Value
    totals: Value


def _multiply_add(total: Value, x: Value, y: Value) -> Value:
    if total.real:
        return total.code.lanewise("fmuladd", x, y, total)
    if ISA.is_neon:  # The lanes are added up in the end, so any may take any product.
        return reduce(add, neon.wide_products(x, y), total)
    return total + paired_products(x, y)


def _dot(xs: list[Value], ys: list[Value]) -> Value:
    """Of each lane. Adding these terms up before the sums keeps the chain of roundings short."""
    if xs[0].real:
        pairs = zip(xs[1:], ys[1:], strict=True)
        return reduce(lambda total, pair: _multiply_add(total, *pair), pairs, xs[0] * ys[0])
    if ISA.is_neon:
        halves: Iterator[tuple[Value, ...]] = zip(*map(neon.wide_products, xs, ys), strict=True)
        first, second = (reduce(add, half) for half in halves)
        return first.pick(range(xs[0].lanes), second)
    if len(xs) % 2:
        xs, ys = [*xs, xs[0] * 0], [*ys, ys[0]]
    lanes = xs[0].lanes
    x_pairs = [x.pick([0, lanes] * (lanes // 2), y) for x, y in zip(xs[::2], xs[1::2], strict=True)]

    def sums_of(chosen: list[int]) -> Value:
        woven = [lane + second for lane in chosen for second in (0, lanes)]
        y_pairs = (x.pick(woven, y) for x, y in zip(ys[::2], ys[1::2], strict=True))
        return reduce(add, map(paired_products, x_pairs, y_pairs))

    # One instruction weaves the low, or the high, four lanes of every eight.
    low, high = ([lane for lane in range(lanes) if lane & 4 == bit] for bit in (0, 4))
    return sums_of(low).pick(map((low + high).index, range(lanes)), sums_of(high))


@dataclass(frozen=True)
class StreamAcross(Stream):
    """For a row-major B: add several of its rows at a time into sums that wait in L1."""

    def _multiply(
        self, work: Value, rows: list[Row], b: Value, b_points: Value, columns: Value, k: Value
    ) -> None:
        code, vector, stride = work.code, self.vector, field(work, "b_row_stride")
        element, lanes, size = self.factors.element, self.factors.count, size_of(vector.element)
        with code.loop(0, columns, vector.count) as first:
            for row in rows:
                code.store(code.constant(vector, 0), row.sums, first * size)

        width, end = columns * DTYPES[self.b].size, end_of(work, "b")

        def add_rows(steps: list[Value]) -> None:
            offsets = [step * DTYPES[self.a].size for step in steps]
            xs = [
                [broadcast_as(element, self.a, lanes, row.a, at) - row.zero_point for at in offsets]
                for row in rows
            ]
            lines = [b + step * stride for step in steps]
            to_next_row = code.least(stride, end - self.ahead_bytes - lines[-1]) - width
            for first, rest in code.chunks(columns, lanes):
                offset = first * DTYPES[self.b].size
                ahead = offset + self.ahead_bytes
                ahead = code.where(ahead < width, ahead, ahead + to_next_row)
                self._fetch_once_a_line(lines, offset, ahead)
                ys = [load_as(element, self.b, lanes, line, first, rest) for line in lines]
                if self.b_zero_point:
                    points = load_as(element, "int32", lanes, b_points, first, rest)
                    ys = [y - points for y in ys]
                room = rest if lanes > vector.count else None
                for row, x in zip(rows, xs, strict=True):
                    terms = _dot(x, ys)
                    total = code.load(terms.type, row.sums, first * size, room) + terms
                    code.store(total, row.sums, first * size, room)

        depth = stream_depth(len(rows), self.a)
        run = k // depth
        for first, stop in self._blocks(run, rows, columns):
            with code.loop(first, stop) as step:
                add_rows([step + run * d for d in range(depth)])
        with code.loop(run * depth, k) as step:
            add_rows([step])


@dataclass(frozen=True)
class StreamAlong(Stream):
    """For a transposed B: dot products of the rows with a few columns at a time."""

    def _multiply(
        self, work: Value, rows: list[Row], b: Value, b_points: Value, columns: Value, k: Value
    ) -> None:
        code, vector, stride = work.code, self.vector, field(work, "b_column_stride")
        element, lanes, end = self.factors.element, self.factors.count, end_of(work, "b")

        def dot_columns(places: list[Value]) -> None:
            lines = [b + place * stride for place in places]
            points = [
                code.load(I32, b_points, x * 4).to(I16) if self.b_zero_point else 0 for x in places
            ]
            totals = [[Variable(code.constant(vector, 0)) for _ in lines] for _ in rows]
            for first, rest in self._chunks(k, [total for each in totals for total in each]):
                offset = first * DTYPES[self.b].size
                ahead = code.least(offset + self.ahead_bytes, end - 1 - lines[-1])
                self._fetch_once_a_line(lines, offset, ahead)
                ys = [
                    load_as(element, self.b, lanes, line, first, rest) - point
                    for line, point in zip(lines, points, strict=True)
                ]
                for row, row_totals in zip(rows, totals, strict=True):
                    x = load_as(element, self.a, lanes, row.a, first, rest) - row.zero_point
                    if rest is not None:  # The lanes past K were zero before the zero point.
                        x = code.where(code.lanes_below(rest, lanes), x, 0)
                    for total, y in zip(row_totals, ys, strict=True):
                        total.value = _multiply_add(total.value, x, y)
            for row, row_totals in zip(rows, totals, strict=True):
                sums = _add_lanes([total.value for total in row_totals])
                for lane, place in enumerate(places):
                    code.store(sums.pick([lane]), row.sums, place * size_of(sums.element))

        # With narrow elements or with fences, a run has fewer lines in flight, so it takes more.
        wants_more = DTYPES[self.b].size < 4 or self.is_paced
        width = min(8 if wants_more and 8 * len(rows) <= ISA.registers // 2 else 4, vector.count)
        run = columns // width
        with code.loop(0, run) as column:
            dot_columns([column + run * j for j in range(width)])
        with code.loop(run * width, columns) as column:
            dot_columns([column])

    def _chunks(self, k: Value, sums: list[Variable]) -> Iterator[tuple[Value, Value | None]]:
        """Like `Code.chunks`. Long `sums` are carried into float64 between blocks of them."""
        code, lanes = k.code, self.factors.count
        if not self.has_long_sums:
            yield from code.chunks(k, lanes)
            return
        totals = [Variable(each.value.to(F64)) for each in sums]
        with code.loop(0, k, BLOCK_STEPS * lanes) as start:
            for first, rest in code.chunks(code.least(k - start, BLOCK_STEPS * lanes), lanes):
                yield start + first, rest
            for total, each in zip(totals, sums, strict=True):
                total.value += each.value.to(F64)
                each.value = code.constant(self.vector, 0)
        for total, each in zip(totals, sums, strict=True):
            each.value = total.value.to(F32)


def _add_lanes(vectors: list[Value]) -> Value:
    """Return a vector with the sum of each vector's lanes. Pairs share their shuffles."""
    count = len(vectors)
    while len(vectors) > 1:
        half = len(vectors) // 2
        vectors = [_fold(x.zip(y)) for x, y in zip(vectors[:half], vectors[half:], strict=True)]
    total = vectors[0]
    while total.lanes > count:
        total = _fold(total)
    return total


def _fold(x: Value) -> Value:
    return x.pick(range(x.lanes // 2)) + x.pick(range(x.lanes // 2, x.lanes))


class StreamWork(Work):
    _fields_ = integers(
        "pack_a strip_bytes",  # With `digits.py`: what writes a row's records, and their size.
        "strips_at totals_at",  # Offsets in a worker's scratch.
    )


_work_at = record_reader(StreamWork)


def stream_boxes(address: int, worker: int) -> int:
    work = _work_at(address)
    sums, stride = own_scratch(work, worker), work.task_columns * work.sum_size + SKEW_BYTES
    tasks, strips, in_strips = task_count(work), sums + work.strips_at, 0
    totals = sums + work.totals_at
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            break
        first_batch, batches, first_row, row_count, column, columns = task_box(work, task)
        for batch in range(first_batch, first_batch + batches):
            b = work.b + batch_offset(work.b_runs, batch) + column * work.b_column_stride
            a = work.a + batch_offset(work.a_runs, batch) + first_row * work.a_row_stride
            if work.pack_a and in_strips != a:
                in_strips = a
                call(work.pack_a, a, work.a_row_stride, row_count, work.k, strips, work.strip_bytes)
            for done in range(0, row_count, STREAM_ROWS):
                row, rows = first_row + done, min(STREAM_ROWS, row_count - done)
                call(
                    work.tile, address, a + done * work.a_row_stride, b, sums, stride, row, column,
                    rows, columns, work.k, strips + done * work.strip_bytes, totals,
                )  # fmt: skip
                run_epilogue(address, work, sums, stride, batch, row, column, rows, columns)
    return 0


def stream_splits(address: int, worker: int) -> int:
    """Each task is some columns of a split of B's rows, over all rows of A."""
    work = _work_at(address)
    a = work.a + batch_offset(work.a_runs, work.first_batch)
    b = work.b + batch_offset(work.b_runs, work.first_batch)
    across, stop_row = task_count(work), work.first_row + work.rows
    totals = own_scratch(work, worker) + work.totals_at
    while True:
        task = claim(work, worker, work.splits * across)
        if task < 0:
            break
        split, (_, _, _, _, column, columns) = task // across, task_box(work, task % across)
        step, depth = split * work.k_block, min(work.k_block, work.k - split * work.k_block)
        lines = b + step * work.b_row_stride + column * work.b_column_stride
        for row in range(work.first_row, stop_row, STREAM_ROWS):
            call(
                work.tile, address, a + row * work.a_row_stride + step * work.a_column_stride,
                lines, split_sums(work, split, row, column), work.split_stride, row, column,
                min(STREAM_ROWS, stop_row - row), columns, depth, 0, totals,
            )  # fmt: skip
        count_split_task(work)
    reduce_splits(address, work, work.splits * across)
    return 0
