"""The plans of `bytewise`: how tasks are cut, what they cost, and what scratch they need."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, product

import numpy as np

from engines import memory
from engines.cpu.arithmetic import packing_shift
from engines.cpu.base import CpuKernel, Packing, Partition
from engines.cpu.bytewise import macro_kernels, routines
from engines.cpu.bytewise.routines import (
    LANES,
    MOST_VECTORS,
    RECORD_BYTES,
    RECORDS_AT,
    SIGNED,
    STEP_BYTES,
    VECTOR_BYTES,
)
from engines.cpu.costs import busiest_share, epilogue_counts, fullness, line_counts, reach_of_b
from engines.cpu.gemm.block import TABLE_AT
from engines.cpu.jit.code import CACHE_LINE
from engines.cpu.machine import Caches
from engines.cpu.output.epilogue import describe_epilogue, subtraction_for
from engines.cpu.packing.panels import choose_b_packer
from engines.cpu.packing.patches import describe_patches
from engines.cpu.packing.staging import staged_stack, staging_counts
from engines.cpu.work import Work
from engines.kernel import Packer, Plan, Tiling
from engines.memo import lazy
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import Array
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Box
from engines.ops.rules import Violation
from engines.planner.overlap import exposed_reading
from engines.planner.tiling import balance, ceil_div, round_up

TASKS_PER_THREAD = 1, 2  # Each makes the variants of A anew, which costs more than ending unevenly.
TASK_STRIPS = 1, 2, 4
STEP_OVERHEAD = 1.6  # In products, for a strip of one vector. Taller ones hide it in proportion.
BYTES_HIDDEN_BY_A_MAC = 5  # What memory delivers to a core in the time of a vector's product.


@dataclass(frozen=True)
class Strips:
    """How rows of A are cut into strips, and K into blocks."""

    problem: GemmProblem
    caches: Caches
    rows: int

    @lazy
    def room(self) -> int:
        """Of L1, in steps. Each vector of the tallest strip has some."""
        return max(self.caches.strip_bytes // STEP_BYTES, MOST_VECTORS * LANES)

    @lazy
    def steps(self) -> int:
        """Of a block. Packers take a vector of each row at once."""
        most = self.room // (self.rows // LANES) // LANES * LANES
        return balance(ceil_div(self.problem.k, SIGNED.depth), most, LANES)

    @lazy
    def blocks(self) -> int:
        return self.problem.sections * ceil_div(self.problem.k, self.steps * SIGNED.depth)


@dataclass(kw_only=True)
class BytewisePartition(Partition):
    strips: Strips

    @lazy
    def places(self) -> tuple[int, ...]:
        """In a worker's scratch: the strip, words or turned sums, the slot, sums, and the end."""
        (_, rows, columns), steps = self.task, self.strips.steps
        sizes = (
            TABLE_AT + 8 * self.strips.rows,
            self.strips.room * STEP_BYTES,
            max(steps, LANES) * columns * SIGNED.word_bytes,
            0 if self.prepares else columns // LANES * _panel_bytes(steps),
            rows * (columns + 1) * SIGNED.word_bytes,
        )
        return (*accumulate(round_up(size, 2 * CACHE_LINE) for size in sizes),)

    @property
    def scratch(self) -> tuple[int, int]:
        return super().scratch[0], self.places[-1]


BytewisePlan = Plan[GemmProblem, BytewisePartition]


class Bytewise(CpuKernel[GemmProblem, BytewisePartition], Packer):
    name = "bytewise"
    operations = ("gemm", "gemmlowp")

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        if problem.accumulator != "int32":
            message = f"a is multiplied as {problem.a.dtype}; bytewise takes 8-bit integers"
            yield Violation("a.dtype.unsupported", "a", message)

    def tiles(self, partition: BytewisePartition) -> KernelInfo:
        return KernelInfo(
            name=self.name,
            lhs_info=LhsInfo(k0=SIGNED.depth),
            rhs_info=RhsInfo(n0=LANES, k0=SIGNED.depth),
        )

    def tilings(self, plan: BytewisePlan) -> dict[str, Tiling]:
        return {"b": Tiling(LANES, SIGNED.depth)}  # A's variants are no plain tiles.

    def least_cycles(self, problem: GemmProblem) -> float:
        vectors = problem.batch * ceil_div(problem.m, LANES) * problem.n * _total_steps(problem)
        return self.engine.rates.cycles["mac.bytewise"] * vectors

    def window_units(self, problem: GemmProblem) -> tuple[int, int, float]:
        return MOST_VECTORS * LANES, LANES, 0.25

    def partitions(
        self, problem: GemmProblem, window: Box, threads: int
    ) -> Iterator[BytewisePartition]:
        (batches, rows, columns), caches = window, self.engine.caches
        packing = self.engine.preparing_share(problem, _form(problem), _prepared_bytes(problem))
        plain = staged_stack(problem.a, problem.a.dtype)
        strips = Strips(problem, caches, balance(rows, MOST_VECTORS * LANES, LANES))
        tasks = set()
        for count, each in product(TASK_STRIPS, TASKS_PER_THREAD):
            height = balance(rows, count * strips.rows, strips.rows)
            widest = caches.block_bytes // (max(height, strips.steps) * SIGNED.word_bytes)
            parts = ceil_div(each * threads, batches * ceil_div(rows, height))
            parts = max(parts, ceil_div(columns, widest))
            for across in (parts, round_up(parts, threads)):
                tasks.add((1, height, round_up(ceil_div(columns, across), LANES)))
        for task in tasks:
            if math.prod(map(ceil_div, window, task)) >= threads:
                counts = _counts(strips, window, task, threads, packing)
                counts |= staging_counts(problem, window, plain)
                yield BytewisePartition(
                    task, counts, staged_a=plain, prepares=packing < 1, strips=strips
                )

    def build(self, plan: BytewisePlan) -> Work:
        problem, partition, compiler = plan.problem, plan.detail, self.engine.compiler
        work = self.new_work(macro_kernels.BytewiseWork, plan, macro_kernels.multiply_all)
        strips = partition.strips
        work.k, work.sections, work.depth = problem.k, problem.sections, SIGNED.depth
        work.a_size = work.b_size = work.section_block = work.packed_blocks = work.step_unit = 1
        work.sum_size = work.b_word_bytes = SIGNED.word_bytes
        work.k_block, work.k_blocks = strips.steps * SIGNED.depth, strips.blocks
        work.strip_rows, work.strip_bytes = strips.rows, strips.room * STEP_BYTES
        work.panel_columns, work.b_prepared = LANES, plan.prepares
        work.panel_bytes = _panel_bytes(_total_steps(problem) if plan.prepares else strips.steps)
        work.strips_at, work.words_at, work.slot_at, work.sums_at, _ = partition.places

        choose_b_packer(work, problem, SIGNED, compiler)
        work.pack_a = compiler.routine(routines.PackVariants(problem.a.dtype))
        work.split_signs = compiler.routine(routines.SplitSigns(problem.a.dtype))
        work.tile = compiler.routine(routines.MagnitudeTile(strips.room))
        work.turn_sums = compiler.routine(routines.TurnSums())
        work.factors = memory.address(routines.FACTORS)
        describe_epilogue(work, problem, compiler)
        self._describe_zero_points(work, problem, strips.room)
        describe_patches(work, problem.patches, partition.staged_a or problem.a)
        return work

    def _describe_zero_points(self, work: Work, problem: GemmProblem, room: int) -> None:
        if not (routine := subtraction_for(problem, SIGNED)):
            return
        work.subtract_zero_points = self.engine.compiler.routine(routine)
        work.needs_row_sums, work.b_ones = routine.needs_row_sums, memory.address(_ones(room))
        work.row_offset = -packing_shift(problem.a.dtype, SIGNED.a) * problem.sections * problem.k

    def packing(self, plan: BytewisePlan) -> Packing:
        problem, (_, _, columns) = plan.problem, plan.detail.task
        return Packing(_form(problem), _prepared_bytes(problem), macro_kernels.prepare_all, columns)


def _counts(
    strips: Strips, window: Box, task: Box, threads: int, packing: float
) -> dict[str, float]:
    """Of the busiest thread. `packing` is the part of splitting B that the job is charged."""
    (batches, rows, columns), problem, caches = window, strips.problem, strips.caches
    _, row_tasks, column_tasks = map(ceil_div, window, task)
    vectors, panels, steps = ceil_div(rows, LANES), ceil_div(columns, LANES), _total_steps(problem)
    count, subtraction = ceil_div(rows, strips.rows), subtraction_for(problem, SIGNED)
    passes = columns + (column_tasks if subtraction and subtraction.needs_row_sums else 0)
    macs = passes * steps * (vectors + STEP_OVERHEAD * count**2 / vectors)
    splittings = row_tasks if packing == 1 else packing
    counts = epilogue_counts(problem, rows * panels) | {
        "mac.bytewise": macs,
        "pack.along": vectors * (column_tasks * steps + columns),  # Turning sums is the like.
        "pack.split": splittings * panels * steps,
        "merge": passes * count * strips.blocks,
        "call": vectors * column_tasks * strips.blocks,
    }
    b_bytes = problem.b.nbytes if packing == 1 else _prepared_bytes(problem)
    footprint = problem.a.nbytes + b_bytes + problem.out_bytes
    passing = rows * (column_tasks * steps + columns) * SIGNED.word_bytes
    counts |= line_counts(caches, footprint, passing, ".passing")
    counts |= line_counts(caches, footprint, splittings * columns * steps * SIGNED.depth, ".packed")
    if packing < 1:
        fetched, reach = panels * _panel_bytes(steps), reach_of_b(problem, caches, footprint)
        exposed = exposed_reading(row_tasks * fetched, macs * BYTES_HIDDEN_BY_A_MAC)
        counts |= line_counts(caches, reach, exposed, ".prepared")
    full = fullness((rows, columns), task[1:])
    share = batches * busiest_share(batches * row_tasks * column_tasks, threads, full)
    return {name: each * share for name, each in counts.items()}


def _total_steps(problem: GemmProblem) -> int:
    return problem.sections * ceil_div(problem.k, SIGNED.depth)


def _panel_bytes(steps: int) -> int:
    return RECORDS_AT + steps * RECORD_BYTES


def _prepared_bytes(problem: GemmProblem) -> int:
    return problem.b.matrices * ceil_div(problem.n, LANES) * _panel_bytes(_total_steps(problem))


def _form(problem: GemmProblem) -> str:
    """All that a prepared B depends on, given its bytes."""
    shape = problem.b.transposed, problem.k, problem.sections
    return sys.intern(f"cpu bytewise {problem.a.dtype} {shape}")


@cache
def _ones(steps: int) -> Array:
    """The records of a B that is all ones."""
    records = np.zeros((steps, RECORD_BYTES), np.uint8)
    records[:, :VECTOR_BYTES] = 1
    return records
