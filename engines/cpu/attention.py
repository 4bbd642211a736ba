"""The kernel `attention`. A task is a few vectors of queries of one head, with a lane for each.

So a softmax runs down the keys and needs no shuffle, and k and v are read where they lie, an
element at a time. Keys come in blocks whose scores stay in L1. Each block raises the greatest score
so far, and what earlier blocks have added is scaled down to match.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from engines.cpu.base import CpuKernel, Partition
from engines.cpu.costs import busiest_share, line_counts
from engines.cpu.jit.code import I8, Code, Type, Value, Variable, Vector, size_of
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.elements import STORAGE, broadcast_as, lanes_of, load_as, store_as
from engines.cpu.jit.native import call, integers, record_reader
from engines.cpu.jit.transcendental import math_for
from engines.cpu.jit.transposing import transpose
from engines.cpu.machine import ISA
from engines.cpu.threads.work_stealing import claim
from engines.cpu.work import (
    Work,
    batch_offset,
    batch_run_fields,
    field,
    out_address,
    own_scratch,
    scalar,
    task_box,
    task_count,
)
from engines.kernel import Plan
from engines.ops.attention import UNFUSED, AttentionProblem, scale_range
from engines.ops.dtypes import ALL_DTYPES
from engines.ops.problem import Box
from engines.ops.promotion import promoted
from engines.ops.rules import Violation
from engines.planner.tiling import balance, ceil_div, round_up

VECTORS = 4 if ISA.registers >= 32 else 3  # Of a task, at most.
LINE = VECTORS * ISA.vector_bytes  # In scratch, of a key or of a column of q or of the result.
KEY_BLOCK = 64
MOST_COLUMNS = 256  # Of a head. More would leave L2, and are better multiplied in blocks.
FEW_QUERIES = 8  # Against many keys, `gemv` multiplies them up to four times as fast.
FIELDS = {"q": "a", "k": "b", "v": "c", "mask": "bias"}
TOP, TOTAL, FACTOR, SCORES = (LINE * place for place in range(4))  # Where scratch has them.
QUERIES = SCORES + KEY_BLOCK * LINE


class AttentionWork(Work):
    _fields_ = integers(
        "a_start b_start c_start bias_start bias_row_stride bias_column_stride",
        "heads keys causal sums_at take_queries weigh give_results",
    ) + batch_run_fields("bias")


_work_at = record_reader(AttentionWork)


@dataclass(frozen=True)
class _OnLanes(Routine):
    dtype: str

    @property
    def element(self) -> Type:
        return STORAGE[promoted("float32", self.dtype)]

    @property
    def vector(self) -> Type:
        return Vector(self.element, lanes_of(self.element))


@dataclass(frozen=True)
class TakeQueries(_OnLanes):
    """Transposes them, with the sign of the scale. Lanes past the last query repeat it."""

    def emit(self, code: Code, work: Value, q: Value, own: Value, queries: Value) -> None:
        element, lanes, depth = self.element, self.vector.count, field(work, "k")
        one = code.constant(element, 1)
        sign = code.lanewise("copysign", one, scalar(work, "scale").to(element))
        with code.loop(0, queries, lanes) as first:
            stride, at = field(work, "a_row_stride"), own + first * size_of(element)
            code.store(code.constant(self.vector, -math.inf), at, TOP)
            code.store(code.constant(self.vector, 0), at, TOTAL)
            rows = [q + code.least(first + i, queries - 1) * stride for i in range(lanes)]
            for column, rest in code.chunks(depth, lanes):
                square = [load_as(element, self.dtype, lanes, x, column, rest) for x in rows]
                for i, x in enumerate(transpose(square)):
                    code.store(x * sign, at + column * LINE, QUERIES + i * LINE)


@dataclass(frozen=True)
class Product(_OnLanes):
    """sums[:rows] = x[:rows, :depth] · lines[:depth], on top of sums · `factors` if that is not 0.

    Up to a whole strip, the rows past the last repeat it.
    """

    def emit(
        self, code: Code, x: Value, row_stride: Value, step: Value, rows: Value, depth: Value,
        lines: Value, sums: Value, factors: Value, queries: Value,
    ) -> None:  # fmt: skip
        lanes, vector = self.vector.count, self.vector
        widths = {each: each for each in range(1, VECTORS + 1)}
        for width in code.cases((queries + (lanes - 1)) // lanes, widths):
            offsets, height = range(0, width * ISA.vector_bytes, ISA.vector_bytes), _strip(width)
            with code.loop(0, rows, height) as first:
                starts = [x + code.least(first + i, rows - 1) * row_stride for i in range(height)]
                totals = [[Variable(code.constant(vector, 0)) for _ in offsets] for _ in starts]
                with code.loop(0, depth) as k:
                    ys = [code.load(vector, lines + k * LINE, offset) for offset in offsets]
                    for row, start in zip(totals, starts, strict=True):
                        factor = broadcast_as(self.element, self.dtype, lanes, start, k * step)
                        for total, y in zip(row, ys, strict=True):
                            total.value = code.lanewise("fmuladd", factor, y, total.value)
                for adds in code.branches(factors.differs(0)):
                    for i, row in enumerate(totals):
                        for offset, total in zip(offsets, row, strict=True):
                            at, y = sums + first * LINE + (i * LINE + offset), total.value
                            if adds:
                                old = code.load(vector, at), code.load(vector, factors, offset)
                                y = code.lanewise("fmuladd", *old, y)
                            code.store(y, at)


def _strip(vectors: int) -> int:
    """The rows whose sums hide a multiply-add's latency."""
    return 8 if vectors == 1 else 4


@dataclass(frozen=True)
class Weigh(_OnLanes):
    """Turns a block's scores into weights. `lead` is the first query less the first key."""

    mask: str  # "", "by key", or "by query" if it differs from lane to lane.
    causal: bool

    def emit(
        self, code: Code, work: Value, own: Value, mask: Value, keys: Value, queries: Value,
        lead: Value,
    ) -> None:  # fmt: skip
        element, vector, lanes = self.element, self.vector, self.vector.count
        scale = code.lanewise("fabs", scalar(work, "scale"))
        scale = code.clip(scale, *scale_range(self.dtype)).to(element)
        with code.loop(0, queries, lanes) as first:
            at = own + first * size_of(element)
            before = code.load(vector, at, TOP)
            greatest, total = Variable(before), Variable(code.constant(vector, 0))
            with code.loop(0, keys) as key:
                x = code.load(vector, at + key * LINE, SCORES)
                if self.mask:
                    flags = mask + key * field(work, "bias_row_stride", AttentionWork)
                    x = code.where(self._flags(flags, first, queries).differs(0), x, -math.inf)
                if self.causal:
                    x = code.where(code.lanes_below(key - lead - first, lanes), -math.inf, x)
                if self.mask or self.causal:
                    code.store(x, at + key * LINE, SCORES)
                greatest.value = x.greater(greatest.value)
            top = code.where(greatest.value.equals(-math.inf), 0, greatest.value)
            exp = math_for(top).exp
            with code.loop(0, keys) as key:
                weight = exp((code.load(vector, at + key * LINE, SCORES) - top) * scale)
                code.store(weight, at + key * LINE, SCORES)
                total.value += weight
            factor = exp((before - top) * scale)
            code.store(greatest.value, at, TOP)
            code.store(factor, at, FACTOR)
            code.store(code.load(vector, at, TOTAL) * factor + total.value, at, TOTAL)

    def _flags(self, row: Value, first: Value, queries: Value) -> Value:
        code, lanes = row.code, self.vector.count
        if self.mask == "by key":
            return code.load(I8, row)
        return code.load(Vector(I8, lanes), row, first, code.least(queries - first, lanes))


@dataclass(frozen=True)
class GiveResults(_OnLanes):
    """Divides by the weights' sum, and transposes back."""

    def emit(self, code: Code, work: Value, own: Value, out: Value, queries: Value) -> None:
        vector, lanes, stride = self.vector, self.vector.count, field(work, "out_row_stride")
        sums = own + field(work, "sums_at", AttentionWork)
        with code.loop(0, queries, lanes) as first:
            offset = first * size_of(self.element)
            total = code.load(vector, own + offset, TOTAL)
            factor = code.where(total.equals(0), 0, 1 / total)
            rows = [out + code.least(first + i, queries - 1) * stride for i in range(lanes)]
            for column, rest in code.chunks(field(work, "task_columns"), lanes):
                at = sums + offset + column * LINE
                square = transpose([code.load(vector, at, i * LINE) * factor for i in range(lanes)])
                # From the last up, since lanes past the last query have its address.
                for row, x in zip(rows[::-1], square[::-1], strict=True):
                    store_as(self.dtype, x, row, column, rest)


def _macro_kernel(address: int, worker: int) -> int:
    work = _work_at(address)
    tasks, own, width = task_count(work), own_scratch(work, worker), work.task_columns
    scores, sums = own + SCORES, own + work.sums_at
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            return 0
        batch, _, row, rows, column, _ = task_box(work, task)
        matrix = batch * work.heads + column // width
        q = work.a + work.a_start + batch_offset(work.a_runs, matrix) + row * work.a_row_stride
        k = work.b + work.b_start + batch_offset(work.b_runs, matrix)
        v = work.c + work.c_start + batch_offset(work.c_runs, matrix)
        mask = work.bias + batch_offset(work.bias_runs, matrix) + row * work.bias_column_stride
        call(work.take_queries, address, q, own, rows)
        first, stop = 0, min(work.keys, row + rows) if work.causal else work.keys
        while first < stop:
            keys = min(KEY_BLOCK, stop - first)
            call(
                work.tile, k + first * work.b_row_stride, work.b_row_stride, work.b_column_stride,
                keys, work.k, own + QUERIES, scores, 0, rows,
            )  # fmt: skip
            flags = mask + first * work.bias_row_stride
            call(work.weigh, address, own, flags, keys, rows, row - first)
            call(
                work.tile, v + first * work.c_row_stride, work.c_column_stride, work.c_row_stride,
                width, keys, scores, sums, own + FACTOR if first else 0, rows,
            )  # fmt: skip
            first += keys
        call(work.give_results, address, own, out_address(work, batch, row, column), rows)


class Attention(CpuKernel[AttentionProblem, Partition]):
    name = "attention"
    operations = ("attention",)

    def validate(self, problem: AttentionProblem) -> Iterator[Violation]:
        wastes_lanes = problem.m <= FEW_QUERIES and problem.keys > KEY_BLOCK
        if wastes_lanes or max(problem.depth, problem.width) > MOST_COLUMNS:
            yield UNFUSED

    def window_units(self, problem: AttentionProblem) -> tuple[int, int, float]:
        return LINE // 4, problem.n, 1e-9

    def partitions(
        self, problem: AttentionProblem, window: Box, threads: int
    ) -> Iterator[Partition]:
        (batches, rows, _), accumulator = window, promoted("float32", problem.dtype)
        lanes, matrices = lanes_of(STORAGE[accumulator]), batches * problem.heads
        height = balance(rows, min(VECTORS * lanes, ceil_div(matrices * rows, threads)), lanes)
        if (tasks := matrices * ceil_div(rows, height)) < threads:
            return
        vectors, columns = matrices * ceil_div(rows, lanes), problem.depth + problem.width
        keys = min(problem.keys, (problem.m + height) / 2) if problem.causal else problem.keys
        footprint = sum(x.stack.nbytes for x in problem.inputs.values()) + problem.out_bytes
        counts = line_counts(self.engine.caches, footprint, footprint * batches / problem.batch) | {
            "direct.mac": vectors * keys * columns * (1 + lanes / height / 2),
            "finish.costly": vectors * keys / 2,
            "pack.along": vectors * columns,
            "call": tasks * (2 + 3 * ceil_div(problem.keys, KEY_BLOCK)),
        }
        share, scratch = busiest_share(tasks, threads), _sums_at(problem) + _lines(problem.width)
        counts = {name: count * share for name, count in counts.items()}
        yield Partition((1, height, problem.width), counts, scratch)

    def build(self, plan: Plan[AttentionProblem, Partition]) -> Work:
        problem, routine = plan.problem, self.engine.compiler.routine
        work, dtype, mask = self.new_work(AttentionWork, plan, _macro_kernel), problem.dtype, ""
        for name, (stack, *offsets, strides) in problem.operands:
            size, own = ALL_DTYPES[stack.dtype].size, FIELDS[name]
            for suffix, x in zip(("start", "row_stride", "column_stride"), offsets, strict=True):
                setattr(work, f"{own}_{suffix}", x * size)
            runs = getattr(work, f"{own}_runs")
            for axis, length in enumerate(problem.lead):
                inner = math.prod(problem.lead[axis + 1 :])
                runs[3 * axis : 3 * axis + 3] = inner, length, strides[axis] * size
        if "mask" in problem.inputs:
            mask = "by query" if work.bias_column_stride else "by key"
        work.heads, work.keys, work.k = problem.heads, problem.keys, problem.depth
        work.causal, work.sums_at = problem.causal, _sums_at(problem)
        work.take_queries, work.tile = routine(TakeQueries(dtype)), routine(Product(dtype))
        work.weigh = routine(Weigh(dtype, mask, problem.causal))
        work.give_results = routine(GiveResults(dtype))
        return work

    def fields(self, plan: Plan[AttentionProblem, Partition]) -> dict[str, str]:
        return {FIELDS.get(name, name): name for name in ("scalars", *plan.problem.inputs)}


def _lines(columns: int) -> int:
    """Their bytes, with room for a whole square or strip."""
    return round_up(columns, 16) * LINE


def _sums_at(problem: AttentionProblem) -> int:
    return QUERIES + _lines(problem.depth)
