"""The kernels `interleaved`, `hybrid` and `amx`: register tiles over packed blocks of B.

`hybrid` reads A where it lies. `interleaved` packs each strip of A on its way, which suits an A
that is transposed, must be widened, or has sections that are no whole number of words. `amx`, for
the matrix unit, packs a strip unless its rows are whole cache lines.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar

import numpy as np

from engines import memory
from engines.cpu.arithmetic import (
    AMX_SIDE,
    AMX_VECTORS,
    Arithmetic,
    amx_arithmetic,
    arithmetic_for,
    vector_arithmetics,
)
from engines.cpu.base import PARALLEL_EFFICIENCY, CpuKernel, Packing, Partition
from engines.cpu.gemm import block_loops, macro_kernels
from engines.cpu.gemm.block_sizes import Blocks, Layout, Sharing
from engines.cpu.gemm.costs import BlockCosts, least_cycles
from engines.cpu.gemm.work import BlockedWork
from engines.cpu.machine import ISA, TILE_ROWS
from engines.cpu.microkernels import amx
from engines.cpu.microkernels.contract import STRIP_PITCH
from engines.cpu.microkernels.fetching import (
    IS_WIDE,
    MULTI_STREAM,
    SIDE_BY_SIDE,
    Fetching,
    at_leisure,
    fetching_for,
)
from engines.cpu.microkernels.in_place import InPlaceTile, in_place_arithmetic
from engines.cpu.microkernels.multi_panel import MultiPanelTile, multi_panel_count
from engines.cpu.microkernels.multi_stream import MultiStreamTile, multi_stream_panels
from engines.cpu.microkernels.neon import PackPairs, tile_for
from engines.cpu.output.epilogue import describe_epilogue, subtraction_for
from engines.cpu.output.long_sums import CarryRow
from engines.cpu.packing.panels import PackAcross, PackRows, choose_b_packer
from engines.cpu.packing.patches import describe_patches, with_taps_joined
from engines.cpu.packing.staging import staged_stack, staging_counts
from engines.cpu.threads.launch import Finder
from engines.cpu.work import Work
from engines.kernel import WINDOW_SECONDS, Launch, Offer, Packer, Plan, Tiling
from engines.memo import lazy
from engines.operands.operand import Operand, Operands
from engines.ops.configs import KernelInfo, LhsInfo, RhsInfo
from engines.ops.dtypes import DTYPES, Array
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Box, Stack
from engines.ops.rules import Violation
from engines.planner.tiling import balance, ceil_div, window_shape

# Sums that are only converted gain by staying in L1, which a strip's outgrow.
EPILOGUE_COLUMNS = 64


@dataclass(kw_only=True)
class Blocking(Partition):
    blocks: Blocks
    sharing: Sharing
    window: Box

    @lazy
    def layout(self) -> Layout:
        return self.blocks.layout(self.sharing, self.window)

    @property
    def scratch(self) -> tuple[int, int]:
        return self.layout.shared_bytes, self.layout.worker_bytes

    @lazy
    def waiting_bytes(self) -> int:
        """Of a window's sums, if they can wait for the next slice nowhere else."""
        blocks = self.blocks
        if blocks.slices == 1 or blocks.sums_in_out:
            return 0
        if self.split_sums:
            return self.split_sums.nbytes
        return math.prod(self.window) * blocks.arithmetic.sum_bytes

    @property
    def job_bytes(self) -> int:
        return super().job_bytes + self.waiting_bytes


BlockedPlan = Plan[GemmProblem, Blocking]


class _Blocked(CpuKernel[GemmProblem, Blocking], Packer):
    operations = ("gemm", "gemmlowp")
    packs_a: ClassVar[bool]
    strip_rows: ClassVar[int] = TILE_ROWS
    panel_vectors: ClassVar[int] = ISA.tile_vectors

    def _arithmetics(self, problem: GemmProblem) -> Iterable[Arithmetic]:
        return (each.fitted(problem) for each in vector_arithmetics(problem))

    def _staged_a(self, blocks: Blocks) -> Stack | None:
        if self.packs_a or blocks.has_tails:
            return None
        return staged_stack(blocks.problem.a, blocks.arithmetic.a, blocks.arithmetic.depth)

    def tiles(self, partition: Blocking) -> KernelInfo:
        arithmetic = partition.blocks.arithmetic
        widest = self.panel_vectors * arithmetic.words_per_vector  # The same for all pieces of a B.
        return _tiles(self.name, self.strip_rows, widest, arithmetic.depth)

    def tilings(self, plan: BlockedPlan) -> dict[str, Tiling]:
        blocks = plan.detail.blocks
        depth = blocks.arithmetic.depth
        a = {"a": Tiling(self.strip_rows, depth)} if self.packs_a else {}
        return a if blocks.in_place else a | {"b": Tiling(blocks.arithmetic.panel_columns, depth)}

    def estimate(self, problem: GemmProblem) -> Sequence[Offer]:
        if problem.patches:  # Pixels that are padded to whole words no longer lie side by side.
            is_padded = any(problem.k % each.depth for each in self._arithmetics(problem))
            problem = problem if is_padded and not self.packs_a else with_taps_joined(problem)
        return super().estimate(problem)

    def least_cycles(self, problem: GemmProblem) -> float:
        rates, arithmetics = self.engine.rates, self._arithmetics(problem)
        return min((least_cycles(problem, x, self.packs_a, rates) for x in arithmetics), default=0)

    def window_units(self, problem: GemmProblem) -> tuple[int, int, float]:
        """Packing B again costs more than reading A again, so windows are tall.

        If B is kept packed they are wide, so that the first rows of the result can leave sooner.
        """
        b, columns = problem.b, 2 * arithmetic_for(problem.a.dtype).panel_columns
        is_kept = problem.constant_b and not b.quantize and self.engine.can_keep(problem, b.nbytes)
        return self.strip_rows, columns, 1 / 4 if is_kept and not problem.top_k else 4.0

    def partitions(self, problem: GemmProblem, window: Box, threads: int) -> Iterator[Blocking]:
        for blocks, share in self._blocks(problem, threads):
            yield from self._partitions(blocks, share, window, threads)

    def sliced(
        self, problem: GemmProblem, seconds: float, threads: int
    ) -> Iterator[tuple[Box, Blocking]]:
        """Over all of K a window is so small that packing B and reading A cost a fifth more."""
        for whole, share in self._blocks(problem, threads):
            if whole.depth.blocks > 1 and not problem.top_k:
                count = max(int(whole.depth.blocks * WINDOW_SECONDS / seconds), 1)
                blocks = replace(whole, most_in_slice=count)
                for window in self._windows(blocks, seconds / blocks.slices, threads):
                    partitions = self._partitions(blocks, share, window, threads)
                    yield from ((window, each) for each in partitions)

    def _windows(self, blocks: Blocks, seconds: float, threads: int) -> Iterator[Box]:
        """The usual one, and one of whole blocks for each thread, in which none is packed twice."""
        problem, width = blocks.problem, blocks.arithmetic.panel_columns
        yield (usual := window_shape(problem, seconds, *self.window_units(problem)))
        if blocks.prepared:
            return
        unit = balance(problem.n, threads * blocks.most_panels * width, threads * width)
        even = window_shape(problem, seconds * PARALLEL_EFFICIENCY, self.strip_rows, unit, math.inf)
        if even != usual:
            yield even

    def _blocks(self, problem: GemmProblem, threads: int) -> Iterator[tuple[Blocks, float]]:
        """For each arithmetic, with the part of packing B that the job is charged."""
        caches = self.engine.caches
        for arithmetic in self._arithmetics(problem):
            blocks, share = Blocks(problem, caches, arithmetic, self.packs_a, prepared=True), 1.0
            if problem.constant_b and not problem.b.quantize:  # Widened, it would lose its point.
                share = self.engine.preparing_share(problem, blocks.form, blocks.prepared_bytes)
            if share == 1:
                blocks = Blocks(problem, caches, arithmetic, self.packs_a)
            elif problem.m <= TILE_ROWS:
                blocks = replace(blocks, tile_panels=self._panels_at_once(blocks, threads))
            yield blocks, share
        if not (self.packs_a or blocks.prepared) and (loose := in_place_arithmetic(problem)):
            yield Blocks(problem, caches, loose, False, in_place=True), 1.0

    def _panels_at_once(self, blocks: Blocks, threads: int) -> int:
        problem, arithmetic = blocks.problem, blocks.arithmetic
        if not IS_WIDE:
            return multi_panel_count(problem, arithmetic)
        if fetching_for(arithmetic, problem.m, self.engine.rates) in MULTI_STREAM:
            return multi_stream_panels(problem, arithmetic, blocks.panel_bytes, threads)
        return 1

    def _partitions(
        self, whole: Blocks, share: float, window: Box, threads: int
    ) -> Iterator[Blocking]:
        plain = self._staged_a(whole)
        staging = staging_counts(whole.problem, window, plain)
        for blocks in (whole, *whole.splitting_k(window, threads)):
            costs, sums = BlockCosts(blocks, window, threads, share), blocks.split_sums(window)
            for sharing in blocks.sharings(window, threads):
                yield Blocking(
                    sharing.task, costs.counts(sharing) | staging, 0, plain, blocks.prepared,
                    blocks.slices, sums, blocks=blocks, sharing=sharing, window=window,
                )  # fmt: skip

    def build(self, plan: BlockedPlan) -> Work:
        problem, blocking, compiler = plan.problem, plan.detail, self.engine.compiler
        arithmetic, a = blocking.blocks.arithmetic, blocking.staged_a or problem.a
        body = macro_kernels.over_own_blocks
        if is_prepared := plan.prepares or blocking.layout.pack_columns > 0:
            body = macro_kernels.over_prepared_blocks
        work = self.new_work(BlockedWork, plan, body)
        work.b_prepared, work.has_tails = is_prepared, blocking.blocks.has_tails
        work.k, work.sections, work.depth = problem.k, problem.sections, arithmetic.depth
        work.a_size, work.b_size = DTYPES[a.dtype].size, DTYPES[problem.b.dtype].size
        work.sum_size, work.panel_columns = arithmetic.sum_bytes, arithmetic.panel_columns
        work.word_bytes = arithmetic.word_bytes
        work.a_step = work.word_bytes * (STRIP_PITCH if blocking.blocks.interleaves_rows else 1)
        for name, value in blocking.layout._asdict().items():
            setattr(work, name, value)

        work.strip_rows, work.step_unit = self.strip_rows, arithmetic.step_unit
        work.b_word_bytes, work.tile_panels = arithmetic.b_word_bytes, blocking.blocks.tile_panels
        fetching = self._fetching(plan, is_prepared)
        strips = ceil_div(work.task_rows, self.strip_rows)
        work.b_streams = fetching.streams(strips, arithmetic.row_bytes)
        is_far = 2 * a.nbytes > self.engine.caches.l2
        work.fetches_a = is_far and not self.packs_a
        work.b_in_place = blocking.blocks.in_place
        work.a_in_place = blocking.blocks.a_suits_registers
        choose_b_packer(work, problem, arithmetic, compiler)
        self._choose_tile(work, a, arithmetic, fetching)
        work.carry = compiler.routine(CarryRow()) if problem.has_long_sums else 0
        is_converted = not (work.sums_in_out or problem.top_k)
        work.epilogue_columns = EPILOGUE_COLUMNS if is_converted else problem.n
        describe_epilogue(work, problem, compiler)
        describe_patches(work, problem.patches, a)
        self._describe_zero_points(work, problem, arithmetic)
        return work

    def _fetching(self, plan: BlockedPlan, is_prepared: bool) -> Fetching:
        problem, rates = plan.problem, self.engine.rates
        arithmetic, rows = plan.detail.blocks.arithmetic, plan.detail.task[1]
        if not is_prepared or problem.n <= arithmetic.panel_columns - arithmetic.words_per_vector:
            return at_leisure(arithmetic, rates)  # Only its tiles come in every width.
        usual = fetching_for(arithmetic, rows, rates)
        if usual.is_paced and problem.b.nbytes <= plan.threads * self.engine.caches.l2:
            return SIDE_BY_SIDE  # Fences would cost a B that stays in L2 a third.
        return usual

    def _choose_tile(
        self, work: BlockedWork, a: Stack, arithmetic: Arithmetic, fetching: Fetching
    ) -> None:
        routine = self.engine.compiler.routine
        loop = block_loops.few_rows if work.tile_panels > 1 else block_loops.many_rows
        work.block_loop = self.engine.compiler.loop(loop).address
        if work.tile_panels > 1 and not IS_WIDE:
            work.tile = routine(MultiPanelTile(arithmetic, panels=work.tile_panels))
        elif fetching in MULTI_STREAM:
            work.tile = routine(MultiStreamTile(arithmetic, fetching, work.tile_panels))
        else:
            kind = InPlaceTile if work.b_in_place else tile_for(arithmetic)
            work.tile = routine(kind(arithmetic, fetching))
        work.a_along = not a.transposed
        if self.packs_a:
            packer = PackAcross if a.transposed else PackPairs if arithmetic.is_mmla else PackRows
            work.pack_a = routine(packer(a.dtype, arithmetic.a, work.depth, TILE_ROWS, STRIP_PITCH))

    def _describe_zero_points(
        self, work: BlockedWork, problem: GemmProblem, arithmetic: Arithmetic
    ) -> None:
        if routine := subtraction_for(problem, arithmetic):
            work.needs_column_sums, work.needs_row_sums = routine.of_a, routine.needs_row_sums
            work.subtract_zero_points = self.engine.compiler.routine(routine)
            size = memory.size_class(work.panel_bytes)
            ones = [_panel_of_ones(each, size) for each in (arithmetic.a, arithmetic.b)]
            work.a_ones, work.b_ones = map(memory.address, ones)

    def packing(self, plan: BlockedPlan) -> Packing:
        blocks = plan.detail.blocks
        columns = 4 * blocks.arithmetic.panel_columns
        return Packing(blocks.form, blocks.prepared_bytes, macro_kernels.prepare_all, columns)

    def finders(self, plan: BlockedPlan) -> dict[str, Finder]:
        finders = super().finders(plan)
        if size := plan.detail.waiting_bytes:  # Windows take turns at them.
            finders["sums"] = lambda _, out: out.form(size, partial(memory.empty, (size,)))
        return finders

    def launches(self, plan: BlockedPlan) -> Iterable[Launch]:
        if not (plan.prepares and _reads_b_once(plan)):
            return super().launches(plan)
        (usual,), (key, size, _, _) = super().launches(plan), self.packing(plan)
        shelf = self.engine.shelf

        def launch(operands: Operands, out: Operand) -> None:
            if (b := operands["b"]).finds_form(shelf, key):
                usual(operands, out)
            else:
                b.kept_form(shelf, key, size, partial(self._multiply_and_pack, plan, operands, out))

        return [launch]

    def _multiply_and_pack(self, plan: BlockedPlan, operands: Operands, out: Operand) -> Array:
        packed, finders = memory.lasting(plan.detail.blocks.prepared_bytes), self.finders(plan)
        del finders["b"]
        finders["packed"], fields = lambda *_: packed, self.fields(plan)
        launch = self.engine.launcher.bind(plan.program, next(plan.windows()), 0, fields, finders)
        launch(operands, out)
        return packed


class Interleaved(_Blocked):
    name, packs_a = "interleaved", True


class Hybrid(_Blocked):
    name, packs_a = "hybrid", False


class Amx(_Blocked):
    name, packs_a, strip_rows, panel_vectors = "amx", True, 2 * AMX_SIDE, AMX_VECTORS
    registers = amx.Registers

    def validate(self, problem: GemmProblem) -> Iterator[Violation]:
        if not amx_arithmetic(problem):
            message = (
                f"a is {problem.a.dtype}; amx takes 8-bit integers, bfloat16, "
                "and with fast_math, float32 whose b has no quantize"
            )
            yield Violation("a.dtype.unsupported", "a", message)

    def _arithmetics(self, problem: GemmProblem) -> Iterable[Arithmetic]:
        return filter(None, [amx_arithmetic(problem)])

    def tilings(self, plan: BlockedPlan) -> dict[str, Tiling]:
        return {"b": super().tilings(plan)["b"]}  # A's chunks are no plain tiles.

    def _staged_a(self, blocks: Blocks) -> Stack | None:
        return staged_stack(blocks.problem.a, blocks.problem.a.dtype)

    def _choose_tile(
        self, work: BlockedWork, a: Stack, arithmetic: Arithmetic, fetching: Fetching
    ) -> None:
        routine = self.engine.compiler.routine
        work.block_loop = self.engine.compiler.loop(block_loops.matrix_unit).address
        work.release_amx = routine(amx.Release(self.registers))
        work.tile = routine(amx.MatrixTile(arithmetic, fetching, self.registers))
        work.pack_a = routine(amx.PackChunks(a.dtype, arithmetic.a, work.depth, 1, AMX_SIDE))


def _reads_b_once(plan: BlockedPlan) -> bool:
    """Then its first job packs B as it goes, which spares it reading the packed B from memory."""
    problem = plan.problem
    return plan.launch_count == problem.batch == 1 and plan.detail.task[1] >= problem.m


@cache
def _tiles(name: str, rows: int, columns: int, depth: int) -> KernelInfo:
    lhs, rhs = LhsInfo(m0=rows, k0=depth), RhsInfo(n0=columns, k0=depth)
    return KernelInfo(name=name, lhs_info=lhs, rhs_info=rhs)


@cache
def _panel_of_ones(dtype: str, size: int) -> Array:
    return np.ones(size // DTYPES[dtype].size, dtype)
