"""The kernel `direct`, for small matrices and batches of them: nothing is packed or blocked.

Stores that pass the caches by would be faster, but whoever reads the result would lose more.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from engines.cpu.arithmetic import Arithmetic, arithmetic_for
from engines.cpu.base import CpuKernel, Partition
from engines.cpu.costs import busiest_share, epilogue_counts, line_counts
from engines.cpu.jit.code import Code, Value, Variable
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.native import call
from engines.cpu.machine import ISA, TILE_ROWS
from engines.cpu.output.epilogue import describe_epilogue, run_epilogue
from engines.cpu.threads.work_stealing import claim
from engines.cpu.work import (
    Work,
    batch_offset,
    end_of,
    field,
    out_address,
    own_scratch,
    task_box,
    task_count,
    work_at,
)
from engines.kernel import Plan
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Box
from engines.ops.rules import Violation
from engines.planner.tiling import balance, ceil_div, round_up

MAX_B_BYTES = 32 << 10  # Of one matrix. A larger one is worth packing.
MAX_TASK_ROWS = 48  # Tasks are multiples of 24 rows, and so of either height of strip.
MAX_TASK_COLUMNS = 256
PANEL_BYTES = ISA.tile_vectors * ISA.vector_bytes  # Of a row.
AHEAD_BYTES = 2048  # The next matrices of a batch lie right after this one.


def strip_rows(vectors: int) -> int:
    """Eight sums hide a multiply-add's latency, and eight rows' addresses fit the registers."""
    return 8 if 9 * vectors < ISA.registers else TILE_ROWS


@dataclass(frozen=True)
class DirectProduct(Routine):
    """sums[:rows, :columns] = A @ B, for one tile's columns. Rows past the last repeat it."""

    arithmetic: Arithmetic

    def emit(
        self, code: Code, work: Value, a: Value, b: Value, sums: Value, sums_stride: Value,
        rows: Value, columns: Value,
    ) -> None:  # fmt: skip
        lanes, widths = self.arithmetic.words_per_vector, range(1, ISA.tile_vectors + 1)
        strides = [field(work, f"{x}_stride") for x in ("a_row", "a_column", "b_row")]
        k = field(work, "k")
        a_ahead = code.clip(end_of(work, "a") - (a + rows * strides[0]), 0, AHEAD_BYTES)
        b_ahead = code.clip(end_of(work, "b") - (b + k * strides[2]), 0, AHEAD_BYTES)
        sums_ahead = code.lanewise("smax", a_ahead, b_ahead)
        for width in code.cases((columns + (lanes - 1)) // lanes, {each: each for each in widths}):
            last = columns - (width - 1) * lanes
            for whole in code.branches(last.equals(lanes)):
                counts = [None] * (width - 1) + [None if whole else last]
                with code.loop(0, rows, strip_rows(width)) as first:
                    places = [code.least(first + i, rows - 1) for i in range(strip_rows(width))]
                    starts = [a + place * strides[0] for place in places]
                    totals = self._multiply(code, starts, b, b_ahead, k, strides[1:], counts)
                    for place, row in zip(places, totals, strict=True):
                        for j, (total, count) in enumerate(zip(row, counts, strict=True)):
                            offset = place * sums_stride + j * ISA.vector_bytes
                            code.store(total.value, sums, offset, count)
                        code.prefetch(sums + place * sums_stride, sums_ahead)
                        code.prefetch(a + place * strides[0], a_ahead)

    def _multiply(
        self, code: Code, starts: list[Value], b: Value, ahead: Value, k: Value,
        steps: list[Value], counts: list[Value | None],
    ) -> list[list[Variable]]:  # fmt: skip
        vector, (a_step, b_step) = self.arithmetic.vector, steps
        totals = [[Variable(code.constant(vector, 0)) for _ in counts] for _ in starts]
        with code.loop(0, k) as step:
            line = b + step * b_step
            code.prefetch(line, ahead)
            ys = [code.load(vector, line, j * ISA.vector_bytes, n) for j, n in enumerate(counts)]
            for row, start in zip(totals, starts, strict=True):
                x = code.broadcast(vector.element, start, step * a_step)
                for total, y in zip(row, ys, strict=True):
                    total.value = self.arithmetic.multiply_add(total.value, x, y)
        return totals


def _macro_kernel(address: int, worker: int) -> int:
    work = work_at(address)
    tasks, own = task_count(work), own_scratch(work, worker)
    stride = work.task_columns * work.sum_size if work.epilogue else work.out_row_stride
    while True:
        task = claim(work, worker, tasks)
        if task < 0:
            break
        first_batch, batches, row, rows, column, columns = task_box(work, task)
        for batch in range(first_batch, first_batch + batches):
            a = work.a + batch_offset(work.a_runs, batch) + row * work.a_row_stride
            b = work.b + batch_offset(work.b_runs, batch) + column * work.sum_size
            sums, done = own if work.epilogue else out_address(work, batch, row, column), 0
            while done < columns:
                count = min(PANEL_BYTES // work.sum_size, columns - done)
                offset = done * work.sum_size
                call(work.tile, address, a, b + offset, sums + offset, stride, rows, count)
                done += count
            if work.epilogue:
                run_epilogue(address, work, sums, stride, batch, row, column, rows, columns)
    return 0


class Direct(CpuKernel[GemmProblem, Partition]):
    name = "direct"
    operations = ("gemm",)

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        a, b = problem.a, problem.b
        if a.dtype not in ("float32", "float64"):
            message = f"a is {a.dtype}; direct takes float32 and float64"
            yield Violation("a.dtype.unsupported", "a", message)
        if problem.patches:
            message = "direct reads no K-sections; use interleaved or hybrid"
            yield Violation("convolution.unsupported", "gemm_info.convolution", message)
        transposed = b.transposed and problem.n > 1
        if transposed or b.quantize or b.dtype != a.dtype or b.nbytes > b.matrices * MAX_B_BYTES:
            message = (
                f"direct reads b where it lies, so each matrix must be {a.dtype}, untransposed "
                f"and at most {MAX_B_BYTES} bytes; use hybrid"
            )
            yield Violation("b.in_place", "b", message)

    def least_cycles(self, problem: GemmProblem) -> float:
        vectors = problem.operations / 2 * DTYPES[problem.accumulator].size / ISA.vector_bytes
        return self.engine.rates.cycles["direct.mac"] * vectors * (1 + 0.5 / ISA.tile_vectors)

    def partitions(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Partition]:
        (batches, rows, columns), arithmetic = window, arithmetic_for(problem.a.dtype)
        task = (
            ceil_div(batches, 16 * threads),
            balance(rows, MAX_TASK_ROWS, 24),
            balance(columns, MAX_TASK_COLUMNS, arithmetic.panel_columns),
        )
        batch_tasks, row_tasks, column_tasks = map(ceil_div, window, task)
        if (tasks := batch_tasks * row_tasks * column_tasks) < threads:
            return
        vectors = ceil_div(columns, arithmetic.words_per_vector)
        panels = ceil_div(vectors, ISA.tile_vectors)
        padded = round_up(rows, strip_rows(min(vectors, ISA.tile_vectors)))
        counts = epilogue_counts(problem, rows * vectors) | {
            # Each multiply-add of a narrow tile waits for its own element of A.
            "direct.mac": padded * (vectors + panels / 2) * problem.k,
            "merge": padded * vectors,
            "call": row_tasks * panels,
        }
        footprint = problem.a.nbytes + problem.b.nbytes + problem.out_bytes
        moved = footprint * rows * columns / (problem.batch * problem.m * problem.n)
        counts |= line_counts(self.engine.caches, footprint, moved)
        share = batches * busiest_share(tasks, threads)
        scratch = round_up(task[1] * task[2] * arithmetic.sum_bytes, 128)
        yield Partition(task, {name: count * share for name, count in counts.items()}, scratch)

    def build(self, plan: Plan[GemmProblem, Partition]) -> Work:
        problem, compiler = plan.problem, self.engine.compiler
        work, arithmetic = self.new_work(Work, plan, _macro_kernel), arithmetic_for(problem.a.dtype)
        work.k, work.sum_size = problem.k, arithmetic.sum_bytes
        work.tile = compiler.routine(DirectProduct(arithmetic))
        describe_epilogue(work, problem, compiler)
        return work
