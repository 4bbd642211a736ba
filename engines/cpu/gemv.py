"""The kernel `gemv`, for a vector or a few rows on either side: nothing is packed."""

from collections.abc import Iterator

from engines.cpu.costs import finish_counts, line_counts
from engines.cpu.epilogue import describe_epilogue, finish_for
from engines.cpu.host import Box, CpuKernel, Program, Split, busiest_share
from engines.cpu.machine import ISA
from engines.cpu.staging import staged, staged_stack
from engines.cpu.streaming import STREAM_ROWS, StreamAcross, StreamAlong, stream_depth, walk_streams
from engines.kernel import Operand, Operands, Phases, Plan, Window
from engines.ops.configs import KernelInfo, LhsInfo
from engines.ops.dtypes import DTYPES
from engines.ops.problem import GemmProblem, IntegerEpilogue, Stack
from engines.ops.rules import Violation
from engines.planner.tiling import balance, ceil_div, round_up

GemvPlan = Plan[GemmProblem, Split]


def _staged_a(problem: GemmProblem) -> Stack | None:
    return staged_stack(problem.a, problem.a.dtype) if problem.a.transposed else None


class Gemv(CpuKernel[GemmProblem, Split]):
    name = "gemv"
    operations = ("gemm", "gemmlowp")

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        if problem.accumulator == "complex64":
            yield Violation("a.dtype.unsupported", "a", "a is complex64; gemv takes real types")
        if problem.patches:
            message = "gemv reads no K-sections; use interleaved or hybrid"
            yield Violation("convolution.unsupported", "gemm_info.convolution", message)

    def tiles(self, problem: GemmProblem) -> KernelInfo:
        return KernelInfo(name=self.name, lhs_info=LhsInfo(m0=STREAM_ROWS))

    def window_units(self, problem: GemmProblem) -> tuple[int, int, float]:
        return STREAM_ROWS, 256, 1 / 64

    def copied_bytes(self, problem: GemmProblem) -> int:
        return problem.a.nbytes if problem.a.transposed else 0

    def splits(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Split]:
        batches, rows, columns = window[0], min(window[1], problem.m), min(window[2], problem.n)
        size = DTYPES[problem.accumulator].size
        lanes, groups = ISA.vector_bytes // size, ceil_div(rows, STREAM_ROWS)
        # Across B, long runs of each row matter more than even shares, and the sums stay in L1.
        wanted = threads * (8 if problem.b.transposed else 1)
        widest = self.engine.caches.l1 // 2 // (min(rows, STREAM_ROWS) * size)
        column_parts = 1 if threads == 1 else ceil_div(wanted, batches * groups)
        task_columns = balance(
            columns, min(round_up(ceil_div(columns, column_parts), lanes), widest), lanes
        )
        task_batches = ceil_div(batches, 16 * threads)
        task_rows = STREAM_ROWS * ceil_div(groups, ceil_div(16 * threads, batches))
        tasks = (
            ceil_div(batches, task_batches)
            * ceil_div(rows, task_rows)
            * ceil_div(columns, task_columns)
        )
        if tasks < threads:
            return

        vectors = ceil_div(columns, lanes)
        loads = (
            columns * ceil_div(problem.k, lanes) if problem.b.transposed else vectors * problem.k
        )
        calls = groups * ceil_div(columns, task_columns)
        counts = {"stream.load": groups * loads, "stream.mac": rows * loads, "call": 2.0 * calls}
        if problem.b.transposed:
            counts["stream.dot"] = rows * columns
        else:  # Sums are stored after each group of B's rows, and each element of A is broadcast.
            passes = 1 + sum(divmod(problem.k, stream_depth(min(rows, STREAM_ROWS))))
            counts["stream.sum"] = rows * vectors * passes
            counts["stream.broadcast"] = rows * problem.k * ceil_div(columns, task_columns)
        counts |= finish_counts(problem, rows * vectors) or {"finish": rows * vectors}
        b_bytes = problem.k * columns * DTYPES[problem.b.dtype].size
        rereads = groups if problem.k * task_columns * size > self.engine.caches.l2 else 1
        moved = rereads * b_bytes + rows * problem.k * DTYPES[problem.a.dtype].size
        moved += rows * vectors * ISA.vector_bytes
        footprint = problem.a.nbytes + problem.b.nbytes + problem.out_bytes
        counts |= line_counts(self.engine.caches, footprint, moved)
        share = batches * busiest_share(tasks, threads)
        counts = {name: count * share for name, count in counts.items()}
        if problem.a.transposed:
            counts["stage"] = batches * rows * problem.k * columns / problem.n
        scratch = round_up(STREAM_ROWS * task_columns * size, 128)
        yield Split((task_batches, task_rows, task_columns), counts, scratch)

    def compile(self, plan: GemvPlan) -> Program:
        problem, compiler, work = plan.problem, self.engine.compiler, self.new_work(plan)
        work.describe("a", _staged_a(problem) or problem.a)
        work.k, work.sum_size = problem.k, DTYPES[problem.accumulator].size
        epilogue, zero_points = problem.epilogue, (False, False)
        if isinstance(epilogue, IntegerEpilogue):
            zero_points = epilogue.a_zero_point, epilogue.b_zero_point
        stream = StreamAlong if problem.b.transposed else StreamAcross
        work.tile = compiler.routine(stream(problem.a.dtype, problem.b.dtype, *zero_points))
        work.finish = compiler.routine(finish_for(problem))
        describe_epilogue(work, problem)
        return Program(compiler.loop(walk_streams).address, work)

    def run(self, plan: GemvPlan, operands: Operands, window: Window, out: Operand) -> Phases:
        if plain := _staged_a(plan.problem):
            operands = {**operands, "a": staged(operands["a"], plan.problem.a, plain)}
        return super().run(plan, operands, window, out)
