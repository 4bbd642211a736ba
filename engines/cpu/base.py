"""What the CPU's kernels share: how a plan is chosen among partitions, and how it is launched."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from engines import memory
from engines.cpu.costs import Counts, job_counts, offering_counts, window_counts
from engines.cpu.flipping import FLIPPED_NAMES, flipped
from engines.cpu.host import Host
from engines.cpu.output.split_k import SplitK
from engines.cpu.packing.patches import find_padding
from engines.cpu.packing.staging import stage
from engines.cpu.threads.launch import Finder
from engines.cpu.threads.work_stealing import COUNTER_BYTES, SHARED_AT
from engines.cpu.work import Work
from engines.kernel import WINDOW_SECONDS, Kernel, Launch, Offer, Plan, ProblemT
from engines.operands.operand import Operand, Operands
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import DTYPES, Array
from engines.ops.problem import Box, Stack, Window
from engines.planner.tiling import ceil_div, window_shape

PARALLEL_EFFICIENCY = 0.85
ALL_THREADS_SECONDS = 0.0005  # Beside a job so long, waking a thread is nothing.
WAKING_SECONDS = 20e-6  # The least that work on several threads takes: workers sleep between calls.
RECORDED_SHARE = 0.05  # Of the cost of a launch, what is left of it in a script.

Body = Callable[[int, int], int]  # From the address of a `Work`, and a worker's number.
WorkT = TypeVar("WorkT", bound=Work)


@dataclass(slots=True)
class Partition:
    """How threads divide a window, and what that costs the busiest one."""

    task: Box
    counts: Counts
    sums_bytes: int = 0  # Of a thread's scratch.
    staged_a: Stack | None = None  # The copy that is read in place of A.
    prepares: bool = False
    slices: int = 1
    split_sums: SplitK | None = None  # If threads divide K.
    is_flipped: bool = False  # See flipping.py.
    held_bytes: int = 0  # Of a form that the job makes for itself.

    @property
    def scratch(self) -> tuple[int, int]:
        """The bytes that threads share, and those of each one."""
        return SHARED_AT + (self.split_sums.nbytes if self.split_sums else 0), self.sums_bytes

    @property
    def job_bytes(self) -> int:
        """What a job holds from one window to the next."""
        return self.held_bytes + (self.staged_a.nbytes if self.staged_a else 0)

    def task_count(self, window: Box) -> int:
        boxes = math.prod(map(ceil_div, window, self.task))
        return boxes * self.split_sums.splits if self.split_sums else boxes

    def scratch_bytes(self, threads: int) -> int:
        shared, own = self.scratch
        return shared + threads * (COUNTER_BYTES + own)


PartitionT = TypeVar("PartitionT", bound=Partition)


class Packing(NamedTuple):
    """How a stored B is given the form that a plan reads."""

    key: Hashable
    size: int
    body: Body
    task_columns: int


class CpuKernel(Kernel[ProblemT, PartitionT]):
    """A compiled plan's `program` is its `Work`, filled in but for what each launch gives."""

    engine: Host

    def __init__(self, engine: Host) -> None:
        self.engine = engine

    @abstractmethod
    def partitions(self, problem: ProblemT, window: Box, threads: int) -> Iterator[PartitionT]:
        """Ways for that many threads to divide one window. One thread always has a way."""

    @abstractmethod
    def build(self, plan: Plan[ProblemT, PartitionT]) -> Work: ...

    def least_cycles(self, problem: ProblemT) -> float:
        """Of all threads together, in any partition. The closer this is, the fewer are priced."""
        return 0.0

    def tiles(self, partition: PartitionT) -> KernelInfo:
        return KernelInfo(name=self.name)

    def window_units(self, problem: ProblemT) -> tuple[int, int, float]:
        """The rows and columns that windows are multiples of, and their preferred tallness."""
        return 1, 256, 1.0

    def sliced(
        self, problem: ProblemT, seconds: float, threads: int
    ) -> Iterator[tuple[Box, PartitionT]]:
        """For a job of that many seconds: larger windows, which take K a slice at a time."""
        yield from ()

    def estimate(self, problem: ProblemT) -> Sequence[Offer]:
        rates, size = self.engine.rates, self.engine.thread_pool.size
        least = self.least_cycles(problem) / rates.hertz
        start = rates.least_seconds(problem)
        offers = [Offer(start + least, partial(self._plan_alone, problem))]
        if size > 1:
            floor = start + max(least / size, WAKING_SECONDS)
            offers.append(Offer(floor, partial(self._plan_together, problem)))
        return offers

    def _plan_alone(self, problem: ProblemT) -> Sequence[Plan[ProblemT, PartitionT]]:
        partition, seconds = self._best_alone(problem)
        is_one_window = seconds <= WINDOW_SECONDS and not problem.top_k
        ways = [(problem.shape, partition)] if is_one_window else self._ways(problem, seconds, 1)
        return [self._plan(problem, ways, 1)]

    def _plan_together(self, problem: ProblemT) -> Sequence[Plan[ProblemT, PartitionT]]:
        """For each count of threads that may be the quickest, of the whole pool, ..., 4 and 2."""
        size, (_, alone), plans = self.engine.thread_pool.size, self._best_alone(problem), []
        for threads in sorted(
            {size, *(2 << x for x in range(size.bit_length() - 1))}, reverse=True
        ):
            seconds = alone / threads / PARALLEL_EFFICIENCY
            if ways := self._ways(problem, seconds, threads):
                plans.append(self._plan(problem, ways, threads))
                if seconds > ALL_THREADS_SECONDS:
                    break
        return plans[::-1]

    def _best_alone(self, problem: ProblemT) -> tuple[PartitionT, float]:
        """For one thread and one window, with its seconds. They are what sizes the windows."""
        rates = self.engine.rates
        priced = [
            (x, rates.total(x.counts) / rates.hertz)
            for x in self.partitions(problem, problem.shape, 1)
        ]
        return min(priced, key=lambda each: each[1])

    def _ways(
        self, problem: ProblemT, seconds: float, threads: int
    ) -> list[tuple[Box, PartitionT]]:
        box = self._window(problem, seconds, threads)
        ways = [(box, partition) for partition in self.partitions(problem, box, threads)]
        if seconds > WINDOW_SECONDS:
            ways += self.sliced(problem, seconds, threads)
        return ways

    def _plan(
        self, problem: ProblemT, ways: list[tuple[Box, PartitionT]], threads: int
    ) -> Plan[ProblemT, PartitionT]:
        rates = self.engine.rates

        def cycles_per_output(way: tuple[Box, PartitionT]) -> float:
            return rates.total(window_counts(problem, *way, threads)) / math.prod(way[0])

        window, partition = min(ways, key=cycles_per_output) if ways[1:] else ways[0]
        terms = rates.terms(
            job_counts(problem, window, partition, threads, self.engine.thread_pool.size)
        )
        least = (rates.least_seconds(problem) + WAKING_SECONDS) * rates.hertz + 1
        if threads > 1 and (lack := least - sum(terms)) > 0:
            terms = terms._replace(launch=terms.launch + lack)
        scratch = partition.scratch_bytes(threads) + partition.job_bytes
        return Plan(
            self, problem, self.tiles(partition), threads, scratch, terms, window, partition,
            partition.prepares, partition.slices,
        )  # fmt: skip

    def _window(self, problem: ProblemT, seconds: float, threads: int) -> Box:
        """With a large `top_k`, the first window of a row is the slowest: most scores are kept."""
        rates, units = self.engine.rates, self.window_units(problem)
        while True:
            box = batches, rows, columns = window_shape(problem, seconds, *units)
            offering = rates.total(offering_counts(problem, batches * rows, columns, threads))
            is_least = batches == 1 and rows <= units[0] and columns <= units[1]
            if is_least or offering <= WINDOW_SECONDS * rates.hertz:
                return box
            seconds = 2 * max(seconds, WINDOW_SECONDS)

    def compile(self, plan: Plan[ProblemT, PartitionT]) -> Plan[ProblemT, PartitionT]:
        if plan.prepares:
            self.engine.compiler.loop(self.packing(plan).body)
        return replace(plan, program=self.build(plan))

    def new_work(self, kind: type[WorkT], plan: Plan[ProblemT, PartitionT], body: Body) -> WorkT:
        problem, partition = plan.problem, plan.detail
        work = kind(m=problem.m, n=problem.n, out_size=DTYPES[problem.out_dtype].size)
        work.out_row_stride = work.n * work.out_size
        work.task_batches, work.task_rows, work.task_columns = partition.task
        work.shared_bytes, work.worker_bytes = partition.scratch
        work.body = self.engine.compiler.loop(body).address
        # A thread with no task of its own would take another's, whose cache was warm.
        work.threads = min(plan.threads, partition.task_count(plan.window_shape))
        for name, (stack, _) in problem.inputs.items():
            if name in ("a", "b", "c"):
                work.describe(name, partition.staged_a or stack if name == "a" else stack)
        if partition.split_sums:
            partition.split_sums.describe(work, self.engine.compiler)
        return work

    def launches(self, plan: Plan[ProblemT, PartitionT]) -> Iterable[Launch]:
        fields, finders = self.fields(plan), self.finders(plan)
        for window in plan.windows():
            for index in range(plan.slices):
                yield self.engine.launcher.bind(plan.program, window, index, fields, finders)

    def can_record(self, plan: Plan[ProblemT, PartitionT]) -> bool:
        """Not if Python copies or packs an operand for each job."""
        return not plan.detail.job_bytes and (not plan.prepares or bool(plan.problem.weights))

    def staying(self, plan: Plan[ProblemT, PartitionT]) -> Plan[ProblemT, PartitionT]:
        """It is recorded with its reader, and so is spared the Python of a launch."""
        if plan.launch_count > 1 or plan.problem.is_copy or not self.can_record(plan):
            return plan
        spared = (1 - RECORDED_SHARE) * self.engine.rates.cycles["launch"]
        return replace(plan, terms=plan.terms._replace(launch=max(plan.terms.launch - spared, 0)))

    def fields(self, plan: Plan[ProblemT, PartitionT]) -> dict[str, str]:
        """The operand that each address in its `Work` is of."""
        names = FLIPPED_NAMES if plan.detail.is_flipped else {}
        return {names.get(name, name): name for name in ("scalars", *plan.problem.inputs)}

    def finders(self, plan: Plan[Any, PartitionT]) -> dict[str, Finder]:
        """For the addresses that are of something made: a job's first launch makes it."""
        finders: dict[str, Finder] = {}
        if plan.prepares:
            finders["b"] = partial(self._packed_b, plan, self.packing(plan))
        if plain := plan.detail.staged_a:
            is_flipped = plan.detail.is_flipped
            name, stack = ("b", flipped(plan.problem).a) if is_flipped else ("a", plan.problem.a)
            finders["a"] = lambda operands, _: (a := operands[name]).form(
                plain, partial(stage, stack, plain, a.host)
            )
        if getattr(plan.problem, "patches", None):
            finders["padding"] = partial(find_padding, plan.problem.k, plain or plan.problem.a)
        return finders

    def packing(self, plan: Plan[ProblemT, PartitionT]) -> Packing:
        """Only a plan that `prepares` has one."""
        raise NotImplementedError

    def _packed_b(
        self, plan: Plan[Any, PartitionT], packing: Packing, operands: Operands, _: Operand
    ) -> Array:
        def pack() -> Array:
            problem, packed = plan.problem, memory.lasting(packing.size)
            whole = Window(range(problem.b.matrices), range(1), range(problem.n))
            self.pack(plan, packing, whole, operands, packed)
            return packed

        return operands["b"].kept_form(self.engine.shelf, packing.key, packing.size, pack)

    def pack(
        self, plan: Plan[Any, PartitionT], packing: Packing, whole: Window, operands: Operands,
        packed: Array,
    ) -> None:  # fmt: skip
        work = type(plan.program).from_buffer_copy(plan.program)
        work.body, work.threads = self.engine.compiler.loop(packing.body).address, plan.threads
        work.task_columns, work.top_k = packing.task_columns, 0
        work.slice_blocks = work.k_blocks
        self.engine.launcher.bind(work, whole, 0, {"b": "b"}, {})(operands, Operand(packed))
