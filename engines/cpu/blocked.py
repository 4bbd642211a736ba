"""The kernels `interleaved` and `hybrid`: register tiles over packed blocks of B.

`hybrid` reads A where it lies. `interleaved` packs each strip of A on its way, which suits an A
that is transposed, must be widened, or has sections that are no whole number of words.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import ClassVar

import numpy as np

from engines import memory
from engines.cpu import walks
from engines.cpu.arithmetic import Arithmetic, arithmetic_for, packing_shift
from engines.cpu.block_costs import BlockCosts
from engines.cpu.blocking import Blocks, Layout
from engines.cpu.blocks import PANEL_ROW_BYTES, STRIP_PITCH
from engines.cpu.code import CACHE_LINE
from engines.cpu.epilogue import SubtractZeroPoints, describe_epilogue, finish_for, only_copies
from engines.cpu.host import Box, CpuKernel, Program, Split
from engines.cpu.machine import TILE_ROWS
from engines.cpu.packing import PackAcross, PackAlong
from engines.cpu.staging import stage, staged_stack, staging_counts
from engines.cpu.tile import Tile
from engines.cpu.weights import PackWeights
from engines.cpu.work import Work
from engines.kernel import Operand, Plan, Window
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import DTYPES, Array
from engines.ops.problem import GemmProblem, IntegerEpilogue, Stack
from engines.ops.quantized import FORMATS
from engines.planner.tiling import ceil_div


@dataclass(frozen=True, kw_only=True)
class Blocking(Split):
    layout: Layout
    ring: bool
    staged_a: Stack | None
    form: Hashable  # The key of a prepared B.
    form_bytes: int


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

    def _packing_share(self, problem: GemmProblem) -> float:
        if not problem.constant_b or problem.b.quantize:  # Widened, it would lose its point.
            return 1.0
        size = Blocks(problem, self.engine.caches, self.packs_a).prepared_bytes
        return self.engine.preparing_share(problem, _packed_form(problem), size)

    def prepares(self, problem: GemmProblem) -> bool:
        return self._packing_share(problem) < 1

    def splits(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Blocking]:
        share, plain = self._packing_share(problem), self._staged_a(problem)
        blocks = Blocks(problem, self.engine.caches, self.packs_a, prepared=share < 1)
        costs = BlockCosts(blocks, window, threads, share)
        staging, form = staging_counts(problem, window, plain), _packed_form(problem)
        for sharing in blocks.sharings(window, threads):
            layout = blocks.layout(sharing, window[1])
            yield Blocking(
                sharing.task, costs.counts(sharing) | staging, layout.worker_bytes,
                layout.shared_bytes, layout=layout, ring=sharing.ring, staged_a=plain, form=form,
                form_bytes=blocks.prepared_bytes,
            )  # fmt: skip

    def copied_bytes(self, problem: GemmProblem) -> int:
        stack = self._staged_a(problem)
        return stack.nbytes if stack else 0

    def compile(self, plan: BlockedPlan) -> Program:
        problem, blocking, compiler = plan.problem, plan.detail, self.engine.compiler
        arithmetic, a = arithmetic_for(problem.a.dtype), self._staged_a(problem) or problem.a
        walk = walks.walk_ring if blocking.ring else walks.walk_alone
        if plan.prepares:
            walk = walks.walk_prepared
            compiler.loop(walks.prepare_all)  # Now, while the engine's lock is not held.
        work = self.new_work(plan, walk)
        work.b_prepared = plan.prepares
        work.describe("a", a)
        work.k, work.sections, work.depth = problem.k, problem.sections, arithmetic.depth
        work.a_size, work.b_size = DTYPES[a.dtype].size, DTYPES[problem.b.dtype].size
        work.sum_size, work.panel_columns = arithmetic.word_bytes, arithmetic.panel_columns
        for name, value in blocking.layout._asdict().items():
            setattr(work, name, value)

        # With few strips, one line at each step would not fetch a prepared panel in time.
        row_lines = ceil_div(PANEL_ROW_BYTES, CACHE_LINE)
        hurried = plan.prepares and ceil_div(blocking.task[1], TILE_ROWS) < row_lines
        work.tile = compiler.routine(Tile(arithmetic, row_lines if hurried else 1))
        self._choose_packers(work, problem, arithmetic)
        finish = finish_for(problem)
        work.finish = 0 if only_copies(finish) else compiler.routine(finish)
        describe_epilogue(work, problem, compiler)
        constants = [*self._describe_zero_points(work, problem, arithmetic)]
        if problem.patches:
            for name, value in asdict(problem.patches).items():
                setattr(work, name, value)
            constants.append(np.zeros(a.columns, DTYPES[a.dtype].numpy))
            constants[-1][: problem.k] = problem.patches.fill
            work.convolving, work.padding = True, constants[-1].ctypes.data
            work.a_row_stride, work.a_runs[0] = a.columns * work.a_size, 0
        return Program(work, tuple(constants))

    def _choose_packers(self, work: Work, problem: GemmProblem, arithmetic: Arithmetic) -> None:
        routine, depth, columns = self.engine.compiler.routine, arithmetic.depth, work.panel_columns
        work.a_along, work.b_along = not problem.a.transposed, problem.b.transposed
        work.b_group = arithmetic.words_per_vector
        packer, lines = (PackAlong, work.b_group) if work.b_along else (PackAcross, columns)
        if problem.b.quantize:
            work.pack_b = routine(PackWeights(FORMATS[problem.b.quantize], columns))
        else:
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
        problem, engine, size = plan.problem, self.engine, plan.detail.form_bytes

        def pack() -> Array:
            work, packed = Work.from_buffer_copy(plan.program.work), memory.lasting(size)
            work.body = engine.compiler.loop(walks.prepare_all).address
            work.task_columns = 4 * work.panel_columns
            work.expect_arrays(["b", "out"])
            work.cover(Window(range(problem.b.count), range(1), range(problem.n)))
            engine.launcher.launch(work, (b.host, packed))
            return packed

        b.kept_form(engine.shelf, plan.detail.form, size, pack)

    def prepared_form(self, plan: BlockedPlan) -> Hashable:
        return plan.detail.form

    def staged(self, plan: BlockedPlan) -> Callable[[Array], Array] | None:
        plain = plan.detail.staged_a
        return partial(stage, plan.problem.a, plain) if plain else None


class Interleaved(_Blocked):
    name, packs_a = "interleaved", True


class Hybrid(_Blocked):
    name, packs_a = "hybrid", False


def _packed_form(problem: GemmProblem) -> tuple[object, ...]:
    """All that the layout depends on, given B's bytes. N is left out, so pieces share the key."""
    has_sums = isinstance(problem.epilogue, IntegerEpilogue) and problem.epilogue.a_zero_point
    arithmetic = arithmetic_for(problem.a.dtype)
    return "cpu", arithmetic.b, problem.b.transposed, problem.k, problem.sections, has_sums


@cache
def _panel_of_ones(dtype: str, size: int) -> Array:
    return np.ones(size // DTYPES[dtype].size, dtype)
