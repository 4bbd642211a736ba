"""The kernels `interleaved` and `hybrid`: register tiles over packed blocks of B.

`hybrid` reads A where it lies. `interleaved` packs each strip of A on its way, which suits an A
that is transposed, must be widened, or has sections that are no whole number of words.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from engines import memory
from engines.cpu import walks
from engines.cpu.arithmetic import Arithmetic, arithmetic_for, packing_shift
from engines.cpu.block_costs import BlockCosts
from engines.cpu.blocking import Blocks, Layout
from engines.cpu.blocks import STRIP_PITCH
from engines.cpu.epilogue import SubtractZeroPoints, describe_epilogue, finish_for, only_copies
from engines.cpu.host import Box, CpuKernel, Program, Split
from engines.cpu.machine import TILE_ROWS
from engines.cpu.packing import PackAcross, PackAlong
from engines.cpu.staging import staged, staged_stack, staging_counts
from engines.cpu.tile import Tile
from engines.cpu.work import Work
from engines.kernel import Operand, Operands, Phases, Plan, Window
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import DTYPES, Array
from engines.ops.problem import GemmProblem, IntegerEpilogue, Stack
from engines.planner.tiling import ceil_div


@dataclass(frozen=True, kw_only=True)
class Blocking(Split):
    layout: Layout
    ring: bool
    staged_a: Stack | None


BlockedPlan = Plan[GemmProblem, Blocking]


class _Blocked(CpuKernel[GemmProblem, Blocking]):
    operations = ("gemm", "gemmlowp")
    packs_a: ClassVar[bool]

    def _staged_a(self, problem: GemmProblem) -> Stack | None:
        arithmetic = arithmetic_for(problem.a.dtype)
        return None if self.packs_a else staged_stack(problem.a, arithmetic.a, arithmetic.depth)

    def tiles(self, problem: GemmProblem) -> KernelInfo:
        arithmetic = arithmetic_for(problem.a.dtype)
        return KernelInfo(
            name=self.name,
            lhs_info=LhsInfo(m0=TILE_ROWS, k0=arithmetic.depth),
            rhs_info=RhsInfo(n0=arithmetic.panel_columns, k0=arithmetic.depth),
        )

    def window_units(self, problem: GemmProblem) -> tuple[int, int, float]:
        # Packing B again costs more than reading A again, so windows are tall.
        return TILE_ROWS, 4 * arithmetic_for(problem.a.dtype).panel_columns, 4.0

    def splits(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Blocking]:
        blocks, plain = Blocks(problem, self.engine.caches, self.packs_a), self._staged_a(problem)
        costs, staging = BlockCosts(blocks, window, threads), staging_counts(problem, window, plain)
        for sharing in blocks.sharings(window, threads):
            layout = blocks.layout(sharing, window[1])
            yield Blocking(
                sharing.task, costs.counts(sharing) | staging, layout.worker_bytes,
                layout.shared_bytes, layout=layout, ring=sharing.ring, staged_a=plain,
            )  # fmt: skip

    def copied_bytes(self, problem: GemmProblem) -> int:
        stack = self._staged_a(problem)
        return stack.nbytes if stack else 0

    def compile(self, plan: BlockedPlan) -> Program:
        problem, blocking, compiler = plan.problem, plan.detail, self.engine.compiler
        arithmetic, a = arithmetic_for(problem.a.dtype), self._staged_a(problem) or problem.a
        work = self.new_work(plan)
        work.describe("a", a)
        work.k, work.sections, work.depth = problem.k, problem.sections, arithmetic.depth
        work.a_size, work.b_size = DTYPES[a.dtype].size, DTYPES[problem.b.dtype].size
        work.sum_size, work.panel_columns = arithmetic.word_bytes, arithmetic.panel_columns
        for name, value in blocking.layout._asdict().items():
            setattr(work, name, value)

        work.tile = compiler.routine(Tile(arithmetic))
        self._choose_packers(work, problem, arithmetic)
        finish = finish_for(problem)
        work.finish = 0 if only_copies(finish) else compiler.routine(finish)
        describe_epilogue(work, problem)
        constants = [*self._describe_zero_points(work, problem, arithmetic)]
        if problem.patches:
            for name, value in asdict(problem.patches).items():
                setattr(work, name, value)
            constants.append(np.zeros(a.columns, DTYPES[a.dtype].numpy))
            constants[-1][: problem.k] = problem.patches.fill
            work.convolving, work.padding = True, constants[-1].ctypes.data
            work.a_row_stride, work.a_runs[0] = a.columns * work.a_size, 0
        body = compiler.loop(walks.walk_ring if blocking.ring else walks.walk_alone).address
        return Program(body, work, tuple(constants))

    def _choose_packers(self, work: Work, problem: GemmProblem, arithmetic: Arithmetic) -> None:
        routine, depth, columns = self.engine.compiler.routine, arithmetic.depth, work.panel_columns
        work.a_along, work.b_along = not problem.a.transposed, problem.b.transposed
        work.b_group = arithmetic.words_per_vector
        packer, lines = (PackAlong, work.b_group) if work.b_along else (PackAcross, columns)
        work.pack_b = routine(packer(problem.b.dtype, arithmetic.b, depth, lines, columns))
        if self.packs_a:
            packer, lines = (PackAlong, STRIP_PITCH) if work.a_along else (PackAcross, TILE_ROWS)
            work.pack_a = routine(packer(problem.a.dtype, arithmetic.a, depth, lines, STRIP_PITCH))

    def _describe_zero_points(
        self, work: Work, problem: GemmProblem, arithmetic: Arithmetic
    ) -> Iterator[Array]:
        epilogue, shift = problem.epilogue, packing_shift(problem.b.dtype, arithmetic.b)
        if not isinstance(epilogue, IntegerEpilogue):
            return
        of_a, of_b = epilogue.a_zero_point, epilogue.b_zero_point
        work.needs_column_sums, work.needs_row_sums = of_a, of_b or shift != 0
        if of_a or of_b or shift:
            routine = SubtractZeroPoints(arithmetic, of_a, of_b, shift)
            work.subtract_zero_points = self.engine.compiler.routine(routine)
            ones = _panel_of_ones(arithmetic.a, memory.size_class(work.panel_bytes))
            work.ones = ones.ctypes.data
            yield ones

    def prepare(self, plan: BlockedPlan, b: Operand) -> None:
        problem, work = plan.problem, Work.from_buffer_copy(plan.program.work)

        def pack() -> Operand:
            panels = problem.b.count * ceil_div(problem.n, work.panel_columns)
            packed = memory.empty((panels * work.k_blocks * work.panel_bytes,))
            work.b, work.prepared = b.host.ctypes.data, packed.ctypes.data
            work.first_batch = work.first_row = work.first_column = 0
            work.batches, work.rows, work.columns = problem.b.count, 1, problem.n
            self.engine.launch(
                self.engine.compiler.loop(walks.prepare_all).address, work, plan.threads
            )
            return Operand(packed)

        b.form(_packed_form(work), pack)

    def run(self, plan: BlockedPlan, operands: Operands, window: Window, out: Operand) -> Phases:
        problem, body, work = plan.problem, plan.program.body, plan.program.work
        work.prepared = 0
        if isinstance(packed := operands["b"].forms.get(_packed_form(work)), Operand):
            operands = {**operands, "prepared": packed}
            body = self.engine.compiler.loop(walks.walk_alone).address
        if plain := plan.detail.staged_a:
            operands = {**operands, "a": staged(operands["a"], problem.a, plain)}
        return self.launch(plan, body, operands, window, out)


class Interleaved(_Blocked):
    name, packs_a = "interleaved", True


class Hybrid(_Blocked):
    name, packs_a = "hybrid", False


def _packed_form(work: Work) -> tuple[object, ...]:
    return "cpu", work.pack_b, work.k_block, work.section_block, work.needs_column_sums


@cache
def _panel_of_ones(dtype: str, size: int) -> Array:
    return np.ones(size // DTYPES[dtype].size, dtype)
