"""What the CPU's kernels share: the compiler, the team, the scratch, and how a window is run."""

import ctypes
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from engines import memory
from engines.cpu import machine
from engines.cpu.costs import TYPICAL_RATES, Counts
from engines.cpu.jit import Compiler
from engines.cpu.team import Team
from engines.cpu.walks import RING_AT
from engines.cpu.work import Work
from engines.kernel import Engine, Kernel, Operand, Operands, Phases, Plan, ProblemT, Window
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import DTYPES
from engines.ops.problem import Problem
from engines.planner.tiling import ceil_div, window_shape
from engines.ranking import Ranking


class Host(Engine):
    def __init__(self, folder: Path, threads: int) -> None:
        super().__init__("cpu", f"{machine.describe_cpu()}, {threads} threads")
        self.caches = machine.read_caches()
        self.compiler = Compiler(folder)
        self.team = Team(self.compiler, threads)
        self.rates = TYPICAL_RATES
        self._scratch, self._scratch_address = memory.empty((0,)), 0

    def thread_counts(self) -> list[int]:
        """1, 2, 4, ... and the whole team."""
        size = self.team.size
        return sorted({size, *(1 << power for power in range(size.bit_length()))})

    def expect(self, plan: Plan[Any, Any]) -> None:
        if plan.threads > 1:
            self.team.rouse(plan.threads)

    def launch(self, body: int, work: Work, threads: int) -> float:
        size = work.shared_bytes + threads * work.worker_bytes
        if size > len(self._scratch):
            self._scratch = memory.empty((size,))
            self._scratch_address = self._scratch.ctypes.data
        work.scratch = self._scratch_address
        ctypes.memset(work.scratch, 0, RING_AT)
        return self.team.run(body, ctypes.addressof(work), threads)

    def close(self) -> None:
        self.team.close()


@dataclass(frozen=True)
class Split:
    """How threads divide a window, and what that costs the busiest one."""

    task: tuple[int, int, int]  # Batches, rows and columns.
    counts: Counts
    worker_bytes: int
    shared_bytes: int = RING_AT


@dataclass
class Program:
    body: int
    work: Work  # Filled in once, but for the window and the addresses.
    constants: tuple[object, ...] = ()  # Arrays that `work` points into.
    window: Window | None = None  # The one that `work` describes.


SplitT = TypeVar("SplitT", bound=Split)
Box = tuple[int, int, int]


class CpuKernel(Kernel[ProblemT, SplitT]):
    engine: Host

    def __init__(self, engine: Host) -> None:
        self.engine = engine

    @abstractmethod
    def tiles(self, problem: ProblemT) -> KernelInfo: ...

    @abstractmethod
    def splits(self, problem: ProblemT, window: Box, threads: int) -> Iterator[SplitT]:
        """Ways for that many threads to divide one window. One thread always has a way."""

    def window_units(self, problem: ProblemT) -> tuple[int, int, float]:
        """The rows and columns that windows are multiples of, and their preferred tallness."""
        return 1, 256, 1.0

    def estimate(self, problem: ProblemT) -> Sequence[Plan[ProblemT, SplitT]]:
        """One plan for each count of threads that can be kept busy."""
        plans, tiles, rates = [], self.tiles(problem), self.engine.rates
        whole, prepares = (problem.batch, problem.m, problem.n), self.prepares(problem)

        def cycles(split: Split) -> float:
            return sum(rates.terms(split.counts))

        for threads in self.engine.thread_counts():
            split = min(self.splits(problem, whole, threads), key=cycles, default=None)
            if split is None:
                break
            window = window_shape(problem, cycles(split) / rates.hertz, *self.window_units(problem))
            if window != whole:
                split = min(self.splits(problem, window, threads), key=cycles, default=None)
                if split is None:
                    break
            terms = rates.terms(job_counts(problem, window, threads, split))
            scratch = split.shared_bytes + threads * split.worker_bytes + self.copied_bytes(problem)
            plans.append(
                Plan(self, problem, tiles, threads, scratch, terms, window, split, prepares)
            )
        return plans

    def prepares(self, problem: ProblemT) -> bool:
        return False

    def copied_bytes(self, problem: ProblemT) -> int:
        """Memory that a run needs beside the threads' scratch."""
        return 0

    def new_work(self, plan: Plan[ProblemT, SplitT]) -> Work:
        problem, split = plan.problem, plan.detail
        work = Work(m=problem.m, n=problem.n, out_size=DTYPES[problem.out_dtype].size)
        work.out_row_stride = work.n * work.out_size
        work.task_batches, work.task_rows, work.task_columns = split.task
        work.shared_bytes, work.worker_bytes = split.shared_bytes, split.worker_bytes
        work.describe("a", problem.a)
        work.describe("b", problem.b)
        return work

    def run(
        self, plan: Plan[ProblemT, SplitT], operands: Operands, window: Window, out: Operand
    ) -> Phases:
        work = plan.program.work
        for name, operand in operands.items():
            setattr(work, name, memory.address(operand.host))
        if window is not plan.program.window:
            plan.program.window = window
            work.first_batch, work.first_row, work.first_column = (axis.start for axis in window)
            work.batches, work.rows, work.columns = map(len, window)
        work.out, work.packing_ticks = memory.address(out.host), 0
        if isinstance(out, Ranking):
            work.first_index = out.first_index
        seconds = self.engine.launch(plan.program.body, work, plan.threads)
        packing = work.packing_ticks * self.engine.team.tick_seconds
        return Phases(packing, 0.0, seconds - packing)


def job_counts(problem: Problem, window: Box, threads: int, split: Split) -> dict[str, float]:
    """A whole job's counts, from those of one full window."""
    sizes = list(zip((problem.batch, problem.m, problem.n), window, strict=True))
    share, windows = 1.0, 1
    for size, step in sizes:
        share, windows = share * max(size / step, 1), windows * ceil_div(size, step)
    counts = {name: count * share for name, count in split.counts.items()}
    return counts | {"window": windows, "team": windows * (threads > 1)}


def busiest_share(tasks: float, threads: int) -> float:
    """The part of the work that the last thread to finish has done.

    Threads never run in step, so one that is handed large tasks ends somewhat after the others.
    """
    if threads == 1:
        return 1.0
    return min(1.0, (-(-tasks // threads) + 0.12) / tasks)
