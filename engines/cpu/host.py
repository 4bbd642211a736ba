"""What the CPU's kernels share: the compiler, the team, the scratch, and how a window is run."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar, cast

from engines.cpu import machine
from engines.cpu.code import CACHE_LINE
from engines.cpu.costs import TYPICAL_RATES, Counts
from engines.cpu.jit import Compiler
from engines.cpu.launch import Launcher
from engines.cpu.staging import stage
from engines.cpu.team import Team
from engines.cpu.walks import RING_AT
from engines.cpu.work import Work
from engines.kernel import (
    Engine,
    Kernel,
    Launch,
    Operand,
    Operands,
    Plan,
    ProblemT,
    Seconds,
    Window,
)
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import DTYPES, Array
from engines.ops.problem import Problem, Stack
from engines.planner.tiling import ceil_div, window_shape
from engines.ranking import Ranking


class Host(Engine):
    def __init__(self, folder: Path, threads: int) -> None:
        super().__init__("cpu", f"{machine.describe_cpu()}, {threads} threads")
        self.caches = machine.read_caches()
        self.compiler = Compiler(folder)
        self.launcher = Launcher(self.compiler, threads)
        self.rates = TYPICAL_RATES

    @property
    def team(self) -> Team:
        return self.launcher.team

    def thread_counts(self) -> list[int]:
        """1, 2, 4, ... and the whole team."""
        size = self.team.size
        return sorted({size, *(1 << power for power in range(size.bit_length()))})

    def expect(self, plan: Plan[Any, Any]) -> None:
        if plan.threads > 1:
            self.team.rouse(plan.threads)

    def close(self) -> None:
        self.team.close()


@dataclass(frozen=True)
class Split:
    """How threads divide a window, and what that costs the busiest one."""

    task: tuple[int, int, int]  # Batches, rows and columns.
    counts: Counts
    worker_bytes: int
    shared_bytes: int = RING_AT
    staged_a: Stack | None = None  # The copy that is read in place of A.
    prepares: bool = False


@dataclass
class Program:
    work: Work  # Filled in once, but for the window and the addresses.
    constants: tuple[object, ...] = ()  # Arrays that `work` points into.
    names: tuple[str, ...] = ()  # Of the arrays that `work` expects.


SplitT = TypeVar("SplitT", bound=Split)
Box = tuple[int, int, int]


class CpuKernel(Kernel[ProblemT, SplitT]):
    launches = True
    engine: Host

    def __init__(self, engine: Host) -> None:
        self.engine = engine

    @abstractmethod
    def tiles(self, split: SplitT) -> KernelInfo: ...

    @abstractmethod
    def splits(self, problem: ProblemT, window: Box, threads: int) -> Iterator[SplitT]:
        """Ways for that many threads to divide one window. One thread always has a way."""

    def window_units(self, problem: ProblemT) -> tuple[int, int, float]:
        """The rows and columns that windows are multiples of, and their preferred tallness."""
        return 1, 256, 1.0

    def estimate(self, problem: ProblemT) -> Sequence[Plan[ProblemT, SplitT]]:
        """One plan for each count of threads that can be kept busy."""
        plans, rates, whole = [], self.engine.rates, (problem.batch, problem.m, problem.n)

        def best(window: Box, threads: int) -> tuple[float, SplitT | None]:
            priced = (
                (rates.total(window_counts(problem, window, threads, split)), split)
                for split in self.splits(problem, window, threads)
            )
            return min(priced, key=itemgetter(0), default=(0, None))

        for threads in self.engine.thread_counts():
            cycles, split = best(whole, threads)
            window = window_shape(problem, cycles / rates.hertz, *self.window_units(problem))
            if window != whole:
                _, split = best(window, threads)
            if split is None:
                break
            terms = rates.terms(job_counts(problem, window, threads, split, self.engine.team.size))
            scratch = split.shared_bytes + threads * split.worker_bytes
            scratch += split.staged_a.nbytes if split.staged_a else 0
            tiles = self.tiles(split)
            plans.append(
                Plan(self, problem, tiles, threads, scratch, terms, window, split, split.prepares)
            )
        return plans

    def new_work(self, plan: Plan[ProblemT, SplitT], body: Callable[[int, int], int]) -> Work:
        problem, split = plan.problem, plan.detail
        work = Work(m=problem.m, n=problem.n, out_size=DTYPES[problem.out_dtype].size)
        work.out_row_stride = work.n * work.out_size
        work.task_batches, work.task_rows, work.task_columns = split.task
        work.shared_bytes, work.worker_bytes = split.shared_bytes, split.worker_bytes
        work.body, work.threads = self.engine.compiler.loop(body).address, plan.threads
        work.scratch_bytes = split.shared_bytes + plan.threads * split.worker_bytes
        work.describe("a", split.staged_a or problem.a)
        work.describe("b", problem.b)
        return work

    def run(
        self, plan: Plan[ProblemT, SplitT], operands: Operands, window: Window, out: Operand
    ) -> Seconds:
        work, arrays = plan.program.work, {name: each.host for name, each in operands.items()}
        if plan.prepares:
            arrays["b"] = cast(Array, operands["b"].forms[self.prepared_form(plan)])
        if plain := plan.detail.staged_a:
            copy = partial(stage, plan.problem.a, plain, arrays["a"])
            arrays["a"] = operands["a"].form(plain, copy)
        if (names := (*arrays, "out")) != plan.program.names:
            plan.program.names = names
            work.expect_arrays(names)
        work.cover(window)
        if isinstance(out, Ranking):
            work.first_index = out.first_index
        return self.engine.launcher.launch(work, (*arrays.values(), out.host))

    def launch_for(self, plan: Plan[ProblemT, SplitT], names: Sequence[str]) -> Launch:
        work = Work.from_buffer_copy(plan.program.work)
        work.expect_arrays([*names, "out"])
        work.cover(next(plan.windows()))
        launch = partial(self.engine.launcher.launch, work)
        if not (plain := plan.detail.staged_a):
            return launch
        a, copy = names.index("a"), partial(stage, plan.problem.a, plain)
        return lambda arrays: launch((*arrays[:a], copy(arrays[a]), *arrays[a + 1 :]))


def window_counts(problem: Problem, window: Box, threads: int, split: Split) -> dict[str, float]:
    """The split's own counts, and those of handing out its tasks."""
    tasks = math.prod(map(ceil_div, window, split.task))
    counts = {**split.counts, "task": tasks / threads}
    if threads > 1:
        results = problem.out_bytes * math.prod(window) / (problem.batch * problem.m * problem.n)
        counts |= {"claim": tasks, "line.moved": results / CACHE_LINE / threads}
    return counts


def job_counts(
    problem: Problem, window: Box, threads: int, split: Split, team_size: int
) -> dict[str, float]:
    """A whole job's counts, from those of one full window."""
    share, windows = 1.0, 1
    for size, step in zip((problem.batch, problem.m, problem.n), window, strict=True):
        share, windows = share * max(size / step, 1), windows * ceil_div(size, step)
    counts = {x: n * share for x, n in window_counts(problem, window, threads, split).items()}
    if threads > 1:
        typical, crowding = TYPICAL_RATES.terms(counts), (threads - 1) / (team_size - 1)
        counts["crowd.mac"] = crowding * (typical.mac + typical.prepare + typical.merge)
        counts["crowd.transfer"] = crowding * typical.transfer
        counts |= {"team": windows, "team.thread": windows * threads}
    is_launch = windows == 1 and not getattr(problem, "top_k", 0)
    return counts | {"launch" if is_launch else "window": windows}


def busiest_share(tasks: float, threads: int) -> float:
    """The part of the work that the last thread to finish has done.

    Threads never run in step, so one that is handed large tasks ends after the others, and the
    more threads there are, the later the last.
    """
    if threads == 1:
        return 1.0
    return min(1.0, (-(-tasks // threads) + 0.12 * math.log2(threads)) / tasks)
