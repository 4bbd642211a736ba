"""The kernel `gemv`, for a vector or a few rows on either side: nothing is packed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from engines.cpu.base import CpuKernel, Partition
from engines.cpu.costs import (
    TYPICAL_RATES,
    busiest_share,
    epilogue_counts,
    fullness,
    line_counts,
    reach_of_b,
    share_beyond,
)
from engines.cpu.flipping import can_flip, flipped, flipped_box
from engines.cpu.gemv import digits
from engines.cpu.gemv.streaming import (
    PACED_ELEMENT_BYTES,
    PACED_ROWS,
    SKEW_BYTES,
    STREAM_ROWS,
    Stream,
    StreamAcross,
    StreamAlong,
    StreamWork,
    factor_type,
    stream_boxes,
    stream_depth,
    stream_splits,
)
from engines.cpu.gemv.weights import StreamWeights
from engines.cpu.jit.code import CACHE_LINE
from engines.cpu.jit.elements import lanes_of
from engines.cpu.machine import ISA
from engines.cpu.output.epilogue import describe_epilogue, epilogue_routine
from engines.cpu.output.long_sums import TOTAL_WIDENING
from engines.cpu.output.split_k import SplitK
from engines.cpu.packing.staging import staged_stack, staging_counts
from engines.kernel import Plan
from engines.ops.configs import KernelInfo, LhsInfo
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GemmProblem, IntegerEpilogue
from engines.ops.problem import Box
from engines.ops.quantized import PANEL_COLUMNS
from engines.ops.rules import Violation
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import balance, ceil_div, round_up

SPLIT_UNIT = 32  # Rows of B.
WEIGHTS_TASK_ROWS = 16
UNPACKED = 1.3  # On a stored B's lines. Once it is cold, they come slower than packed ones.
UNPACKED_ROWS = 2  # The most for which that is known: their packed panels go side by side.
BYTES_HIDDEN_BY_A_CYCLE = 2.5  # Of arithmetic, at its typical cost.
TILES = KernelInfo(name="gemv", lhs_info=LhsInfo(m0=STREAM_ROWS))

GemvPlan = Plan[GemmProblem, Partition]


@dataclass(kw_only=True)
class Splitting(Partition):
    """Each task takes one split of K, which lies in one piece of a row-major B."""

    depth: int


class Gemv(CpuKernel[GemmProblem, Partition]):
    name = "gemv"
    operations = ("gemm", "gemmlowp")

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        if problem.accumulator not in ("float32", "float64", "int32"):
            message = "gemv takes no complex numbers, and no integers that wrap; use hybrid"
            yield Violation("a.dtype.unsupported", "a", message)
        if problem.patches:
            message = "gemv reads no K-sections; use interleaved or hybrid"
            yield Violation("convolution.unsupported", "gemm_info.convolution", message)

    def tiles(self, partition: Partition) -> KernelInfo:
        return TILES

    def least_cycles(self, problem: GemmProblem) -> float:
        if problem.b.quantize or can_flip(problem) or any(self.validate(problem)):
            return 0.0
        counts = _arithmetic_counts(problem, problem.m, problem.n, 1)
        return problem.batch * self.engine.rates.total(counts)

    def window_units(self, problem: GemmProblem) -> tuple[int, int, float]:
        return (16, 256, 64) if can_flip(problem) else (STREAM_ROWS, 256, 1 / 64)

    def partitions(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Partition]:
        yield from self._partitions(problem, window, threads)
        if can_flip(problem):
            scattered = math.prod(window) / threads * (problem.n > 1)
            for partition in self._partitions(flipped(problem), flipped_box(window), threads):
                task = flipped_box(partition.task)
                counts = {**partition.counts, "scatter": scattered}
                yield replace(partition, task=task, counts=counts, is_flipped=True)

    def _partitions(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Partition]:
        (batches, rows, columns), size = window, DTYPES[problem.accumulator].size
        unit = PANEL_COLUMNS if problem.b.quantize else ISA.vector_bytes // size
        groups = ceil_div(rows, STREAM_ROWS)
        # Across B, long runs of each row matter more than even shares, or than sums in L1.
        is_across, caches = not (problem.b.transposed or problem.b.quantize), self.engine.caches
        wanted = threads * (1 if is_across else 8)
        room = caches.l2 // 8 if is_across and groups == 1 else caches.l1 // 2
        widest = room // (min(rows, STREAM_ROWS) * size)
        height = STREAM_ROWS * ceil_div(groups, ceil_div(16 * threads, batches))
        if groups > 1 and problem.b.quantize:  # The later rows find the panel in L2.
            widest, is_wide = unit, columns >= wanted * unit
            height = balance(rows, WEIGHTS_TASK_ROWS if is_wide else STREAM_ROWS, STREAM_ROWS)
        parts = 1 if threads == 1 else ceil_div(wanted, batches * groups)
        task = (
            ceil_div(batches, 16 * threads),
            height,
            balance(columns, min(round_up(ceil_div(columns, parts), unit), widest), unit),
        )
        if (tasks := math.prod(map(ceil_div, window, task))) >= threads:
            in_line = tasks == ceil_div(columns, task[2])
            share = batches * busiest_share(tasks, threads, fullness(window, task), in_line)
            readers = min(ceil_div(rows, height), threads)
            own = self._counts(problem, rows, columns, task[2], threads, readers)
            counts = {name: count * share for name, count in own.items()}
            plain = staged_stack(problem.a, _a_dtype(problem))
            counts |= staging_counts(problem, window, plain)
            records = _takes_digits(problem) * min(height, rows) * digits.records_bytes(problem.k)
            own_bytes = _sums_bytes(problem, task[2]) + round_up(records, 128)
            yield Partition(
                task, counts, own_bytes + _totals_bytes(problem, task[2]), staged_a=plain
            )
        if threads > 1 and batches == 1 and is_across:
            yield from self._splitting_k(problem, window, threads, widest)

    def _splitting_k(
        self, problem: GemmProblem, window: Box, threads: int, widest: int
    ) -> Iterator[Splitting]:
        (_, rows, columns), size = window, DTYPES[problem.accumulator].size
        width = balance(columns, widest, CACHE_LINE // size)
        across = ceil_div(columns, width)
        wanted = threads // math.gcd(threads, across)  # So that all have as many tasks.
        depth = round_up(ceil_div(problem.k, wanted), SPLIT_UNIT)
        splits = ceil_div(problem.k, depth)
        sums = SplitK(splits, rows, columns, problem.accumulator)
        if splits == 1 or sums.nbytes > threads * self.engine.caches.l2 // 4:
            return
        share = busiest_share(splits * across, threads) * splits * depth / problem.k
        own = self._counts(problem, rows, columns, width, 1, 1)
        counts = {name: count * share for name, count in own.items()}
        plain = staged_stack(problem.a, _a_dtype(problem))
        counts |= sums.joining_counts(threads) | staging_counts(problem, window, plain)
        own_bytes = _totals_bytes(problem, width)
        yield Splitting((1, rows, width), counts, own_bytes, plain, split_sums=sums, depth=depth)

    def _counts(
        self, problem: GemmProblem, rows: int, columns: int, width: int, threads: int, firsts: int
    ) -> dict[str, float]:
        """For one batch, in tasks of `width` columns. `firsts` threads read each part of B."""
        k, size, caches = problem.k, DTYPES[problem.accumulator].size, self.engine.caches
        lanes, groups = ISA.vector_bytes // size, ceil_div(rows, STREAM_ROWS)
        vectors, across = ceil_div(columns, lanes), ceil_div(columns, width)
        counts = _arithmetic_counts(problem, rows, columns, across)
        hidden = TYPICAL_RATES.total(counts) * BYTES_HIDDEN_BY_A_CYCLE
        counts |= epilogue_counts(problem, rows * vectors) or {"finish": rows * vectors}
        counts["call"] = 2 * groups * across

        column_bytes = problem.b.nbytes / (problem.b.matrices * problem.n)
        # Later groups find B in L2, if it fills a third at most.
        rereads = firsts + (groups - firsts) * share_beyond(caches.l2, 1.5 * width * column_bytes)
        moved = columns * column_bytes + rows * k * DTYPES[problem.a.dtype].size
        footprint = problem.a.nbytes + problem.b.nbytes + problem.out_bytes
        if across > 1 and not (problem.b.transposed or problem.b.quantize):
            # Stored matrices take turns in L3. On a cold one these misses can double the time.
            is_cold = problem.constant_b and footprint > caches.l2
            reach = max(footprint, caches.l3 * is_cold)
            counts |= line_counts(caches, reach, rereads * across * k * CACHE_LINE, ".first")
        if self._forgoes_packing(problem):
            moved *= UNPACKED
        moved = exposed_reading(moved, hidden) + rows * vectors * ISA.vector_bytes
        counts |= line_counts(caches, reach_of_b(problem, caches, footprint), moved)
        # Between two reads of a line lie only the tasks' parts of B, which may fit L3.
        between = min(footprint, max(threads // firsts * width * column_bytes, caches.l2))
        again = (rereads - 1) * columns * column_bytes
        return counts | line_counts(caches, between, again, ".again")

    def _forgoes_packing(self, problem: GemmProblem) -> bool:
        is_keepable = self.engine.can_keep(problem, problem.b.nbytes)
        return is_keepable and not problem.b.quantize and problem.m <= UNPACKED_ROWS

    def build(self, plan: GemvPlan) -> StreamWork:
        if is_flipped := plan.detail.is_flipped:
            window = flipped_box(plan.window_shape)
            partition = replace(plan.detail, task=flipped_box(plan.detail.task))
            plan = replace(
                plan, problem=flipped(plan.problem), window_shape=window, detail=partition
            )
        problem, compiler = plan.problem, self.engine.compiler
        if isinstance(plan.detail, Splitting):
            work = self.new_work(StreamWork, plan, stream_splits)
            work.k_block = plan.detail.depth
        else:
            work = self.new_work(StreamWork, plan, stream_boxes)
        work.k, work.sum_size = problem.k, DTYPES[problem.accumulator].size
        epilogue, zero_points = problem.epilogue, (False, False)
        if isinstance(epilogue, IntegerEpilogue):
            zero_points = epilogue.a_zero_point, epilogue.b_zero_point
        fields = _a_dtype(problem), problem.b.dtype, *zero_points
        kind = StreamAlong if problem.b.transposed else StreamAcross
        stream: Stream = kind(*fields, is_paced=self._paces(problem, plan.threads))
        is_straight = self.engine.rates.reads_straight
        if _takes_digits(problem):
            stream = digits.StreamDigits(*fields, digits.INT4, is_straight)
            work.pack_a = compiler.routine(digits.WriteDigits())
            work.strips_at = _sums_bytes(problem, work.task_columns)
            work.strip_bytes = digits.records_bytes(problem.k)
        elif problem.b.quantize:
            stream = StreamWeights(*fields, problem.b.quantize, is_straight)
        work.tile = compiler.routine(replace(stream, has_long_sums=problem.has_long_sums))
        work.totals_at = work.worker_bytes - _totals_bytes(problem, work.task_columns)
        work.is_flipped = is_flipped
        describe_epilogue(work, problem, compiler)
        work.epilogue = work.epilogue or compiler.routine(
            epilogue_routine(problem)
        )  # Sums lie in scratch.
        return work

    def _paces(self, problem: GemmProblem, threads: int) -> bool:
        """Fences would slow a B that stays in L2."""
        is_light = problem.m <= PACED_ROWS and DTYPES[problem.b.dtype].size >= PACED_ELEMENT_BYTES
        is_far = problem.b.nbytes > threads * self.engine.caches.l2
        return self.engine.rates.paces_reads and is_light and is_far


def _arithmetic_counts(
    problem: GemmProblem, rows: int, columns: int, across: int
) -> dict[str, float]:
    k, groups = problem.k, ceil_div(rows, STREAM_ROWS)
    lanes = lanes_of(factor_type(problem.accumulator))
    loads = ceil_div(columns, lanes) * k
    if _takes_digits(problem):  # Splitting the nibbles is about a fifth of a row's work.
        return {"stream.digits": (rows + groups / 5) * loads}
    if problem.b.quantize:
        return {"stream.widen": groups * loads, "stream.mac": rows * loads}
    if problem.b.transposed:
        loads = columns * ceil_div(k, lanes)
        # About four columns share a load of A. Most loads straddle cache lines if lines are ragged.
        straddling = 2 if k % lanes else 1
        rest = {
            "stream.line": straddling * (groups + rows / (4 if columns >= 4 else 1)) * loads,
            "stream.dot": rows * columns,
        }
    else:  # Sums are stored after each group of B's rows, and each element of A is broadcast.
        passes = 1 + sum(divmod(k, stream_depth(min(rows, STREAM_ROWS), problem.a.dtype)))
        vectors = ceil_div(columns * DTYPES[problem.accumulator].size, ISA.vector_bytes)
        rest = {"stream.sum": rows * vectors * passes, "stream.broadcast": rows * k * across}
        if columns % lanes and DTYPES[problem.b.dtype].size < ISA.masked_bytes:
            rest["stream.ragged"] = groups * k
    pairs = "stream.pairs" if problem.b.transposed else "stream.woven"
    macs = pairs if problem.accumulator == "int32" else "stream.mac"
    return {"stream.load": groups * loads, macs: rows * loads, **rest}


def _a_dtype(problem: GemmProblem) -> str:
    """As it is read. Each element meets a whole panel of narrow weights, so it is widened once."""
    return "float32" if problem.b.quantize else problem.a.dtype


def _takes_digits(problem: GemmProblem) -> bool:
    return problem.b.quantize == digits.INT4 and min(problem.m, STREAM_ROWS) <= digits.MOST_ROWS


def _totals_bytes(problem: GemmProblem, columns: int) -> int:
    """They end a worker's scratch."""
    return TOTAL_WIDENING * _sums_bytes(problem, columns) * problem.has_long_sums


def _sums_bytes(problem: GemmProblem, columns: int) -> int:
    return round_up(STREAM_ROWS * (columns * DTYPES[problem.accumulator].size + SKEW_BYTES), 128)
