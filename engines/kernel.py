"""The one seam between planning and computing: engines, kernels and plans."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from engines.memo import lazy
from engines.operands.operand import Operand, Operands
from engines.operands.shelf import AMORTISED_OVER, Shelf
from engines.ops.configs import KernelInfo
from engines.ops.problem import Box, Problem, Window
from engines.ops.rules import Violation

ProblemT = TypeVar("ProblemT", bound=Problem)
DetailT = TypeVar("DetailT")

WINDOW_SECONDS = 0.01  # How long a small request may have to wait for a large one.
DEFAULT_SHELF_BYTES = 4 << 30
RECORDING_BYTES = 128 << 20
PLAN_BYTES = 6 << 10  # About what a compiled plan takes, for the memos that keep them.

Launch = Callable[[Operands, Operand], None]  # It takes a problem's inputs, and its result.


class Terms(NamedTuple):
    """A plan's cycles on the engine's clock, with work already divided among threads."""

    mac: float
    prepare: float = 0.0
    merge: float = 0.0
    transfer: float = 0.0
    launch: float = 0.0


class Phases(NamedTuple):
    """Where the seconds of some launches went."""

    pack: float = 0.0
    transfer: float = 0.0
    kernel: float = 0.0

    def plus(self, other: "Phases") -> "Phases":
        return Phases(*map(sum, zip(self, other, strict=True)))


@dataclass(frozen=True, eq=False)
class Plan(Generic[ProblemT, DetailT]):
    """One way for one kernel to solve one problem."""

    kernel: "Kernel[ProblemT, DetailT]"
    problem: ProblemT
    tiles: KernelInfo  # Sent back as `kernel`, this selects the same tiles.
    threads: int
    scratch_bytes: int
    terms: Terms
    window_shape: Box
    detail: DetailT  # The kernel's own choices.
    prepares: bool = False  # It reads a form of the weights, which is made once and kept.
    slices: int = 1  # With more, a window takes that many launches, each for a part of K.
    stays: bool = False  # Its result is left on the device.
    program: Any = field(default=None, repr=False)  # Only a compiled plan has one.

    @property
    def cycles(self) -> float:
        return sum(self.terms)

    @lazy
    def seconds(self) -> float:
        return self.cycles / self.kernel.engine.hertz

    @lazy
    def compiled(self) -> "Plan[ProblemT, Any]":
        return self.kernel.compile(self)

    @lazy
    def staying(self) -> "Plan[ProblemT, DetailT]":
        """The plan, for a result that its engine will read again."""
        return self.kernel.staying(self)

    @property
    def launch_count(self) -> int:
        sizes = zip(self.problem.shape, self.window_shape, strict=True)
        return self.slices * math.prod([-(-size // step) for size, step in sizes])

    def finished_by(self, launches: int) -> int:
        """How many of the result's first elements so many launches complete."""
        problem, (batches, rows, columns) = self.problem, self.window_shape
        bands = launches // (self.slices * -(-problem.n // columns))
        groups, bands = divmod(bands, -(-problem.m // rows))
        return (min(groups * batches, problem.batch) * problem.m + bands * rows) * problem.n

    def windows(self) -> Iterator[Window]:
        problem, (batches, rows, columns) = self.problem, self.window_shape
        for batch in range(0, problem.batch, batches):
            for row in range(0, problem.m, rows):
                for column in range(0, problem.n, columns):
                    yield Window(
                        range(batch, min(batch + batches, problem.batch)),
                        range(row, min(row + rows, problem.m)),
                        range(column, min(column + columns, problem.n)),
                    )


AnyPlan = Plan[Any, Any]


class Offer(NamedTuple):
    """Plans that are priced only if they may be the quickest."""

    floor: float  # Seconds that none of them is under.
    price: Callable[[], Sequence[AnyPlan]]


class Kernel(ABC, Generic[ProblemT, DetailT]):
    name: ClassVar[str]
    operations: ClassVar[tuple[str, ...]]  # The names of those that it serves.
    engine: "Engine"

    def validate(self, problem: ProblemT) -> Iterator[Violation]:
        """Yield the kernel's own limits that the problem breaks."""
        yield from ()

    @abstractmethod
    def estimate(self, problem: ProblemT) -> Sequence[Offer]:
        """At least one, and at once. It is asked before `validate`, but is priced only after."""

    @abstractmethod
    def compile(self, plan: Plan[ProblemT, DetailT]) -> Plan[ProblemT, Any]:
        """The same plan with its `program` or, if the device refuses that, another that has one.

        It is called without the engine's lock, so that other jobs go on meanwhile.
        """

    @abstractmethod
    def launches(self, plan: Plan[ProblemT, DetailT]) -> Iterable[Launch]:
        """One for each slice of each window of a compiled plan. They serve any number of jobs.

        They are called in order, with the engine's lock held, and keep what a job needs from one
        to the next among its operands' forms. A form of the weights that is missing, they make.
        When the last returns, the result's `host` is filled, unless the plan `stays`. With
        `top_k` the result is a `Ranking`, which is offered each window's best instead.
        If the engine `finishes_windows`, each window is final once its turn has ended.
        """

    def staying(self, plan: Plan[ProblemT, DetailT]) -> Plan[ProblemT, DetailT]:
        return plan

    def can_record(self, plan: Plan[ProblemT, DetailT]) -> bool:
        """Whether a plan of one launch does the same whatever its operands' values."""
        return False


class Script(ABC):
    """Launches that are bound once, and then played for many jobs without returning to Python.

    It is recorded on stand-ins for the operands that differ from job to job, and holds all else
    that it reads. Its calls take the engine's lock.
    """

    nbytes = 0  # That it holds once it is finished, besides stored tensors and their kept forms.

    @abstractmethod
    def given(self, like: Operand) -> Operand:
        """The stand-in for the next of the operands that each job supplies."""

    @abstractmethod
    def resident(self, like: Operand) -> Operand:
        """For a result that only the script reads."""

    @abstractmethod
    def leaving(self, like: Operand, stays: bool) -> Operand:
        """For the next of the results that each job takes. Only the last may be a `Ranking`."""

    @abstractmethod
    def release(self, result: Operand) -> None:
        """No later launch reads that resident one, so its memory may be used again."""

    @abstractmethod
    def add(self, plan: AnyPlan, operands: Operands, out: Operand) -> None:
        """The launch of a plan that its kernel `can_record`."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def play(self, given: Sequence[Operand], leaving: Sequence[Operand], timed: bool) -> None: ...


class Tiling(NamedTuple):
    """The order of a packed operand's elements. Its lines are A's rows or B's columns."""

    lines: int
    depth: int
    tiles: int = 1  # Side by side in a packed row.
    interleave: bool = False
    along_k: bool = True


class Packer(ABC):
    """A kernel whose packed operands are made of plain tiles."""

    @abstractmethod
    def tilings(self, plan: AnyPlan) -> dict[str, Tiling]:
        """By operand. Empty if the plan reads both where they lie."""


class Worker(NamedTuple):
    """One process of an engine that has several."""

    name: str
    devices: Sequence[str]
    shard_bytes: int
    reason: str | None  # Why it takes no work.


class Engine:
    """A device with its kernels. One that is absent has a `reason` and no kernels."""

    can_fail: ClassVar[bool] = False  # Whether a DeviceError calls for it to be `reopened`.
    finishes_windows: ClassVar[bool] = True  # Whether `wait` leaves none of them in flight.
    launches_in_python: ClassVar[bool] = False  # Whether the term `launch` holds the GIL.
    shards_weights: ClassVar[bool] = False  # Whether it takes a stored matrix as `StoredOperand`.
    shortest_script: ClassVar[float] = math.inf  # The fewest steps that gain by being recorded.

    def __init__(self, name: str, device: str | None = None, reason: str | None = None) -> None:
        self.name = name
        self.device = device
        self.reason = reason
        self.hertz = 1e9
        self.kernels: Sequence[Kernel[Any, Any]] = ()
        self.dropped: dict[str, str] = {}  # Kernels that failed their own check, with the reason.
        self.fault: str | None = None  # Why it is set aside.
        self.stored_room = math.inf  # The largest weights that it reads from memory, not disk.
        self.piece_bytes: int | None = None  # Of a table, unless they are the usual.
        self.lock = threading.Lock()  # One turn of launches at a time.
        self.shelf = Shelf(DEFAULT_SHELF_BYTES)  # For its forms of stored operands.
        self.recordings = Shelf(RECORDING_BYTES)  # For its scripts.
        self.result_form: Hashable | None = None  # The key of an array that stays on the device.

    @property
    def available(self) -> bool:
        return self.reason is None

    def can_keep(self, problem: Problem, size: int) -> bool:
        """Whether a form of the weights of that size would outlive the job."""
        return problem.weights is not None and size <= self.shelf.limit

    def preparing_share(self, problem: Problem, key: Hashable, size: int) -> float:
        """The part of the cost of such a form that a plan is charged: all, unless it is kept."""
        if not self.can_keep(problem, size):
            return 1.0
        return 0.0 if (problem.weights, key) in problem.context.forms else 1 / AMORTISED_OVER

    def least_seconds(self, problem: Problem) -> float:
        """Of its arithmetic alone, on any kernel."""
        return 0.0

    def script(self) -> Script:
        """A new one, if it has a `shortest_script`."""
        raise NotImplementedError

    def wait(self, timed: bool) -> Phases | None:
        """End a turn of launches. If it was `timed`, say where its seconds went."""
        raise NotImplementedError

    def describe_rates(self) -> Mapping[str, float]:
        """The calibrated figures that estimates rest on."""
        return {}

    def describe_workers(self) -> Sequence[Worker]:
        return ()

    def reopened(self) -> "Engine":
        """After a fault, a successor that has been seen to work. Raises DeviceError."""
        raise NotImplementedError

    def close(self) -> None:
        """Give back threads and device memory."""
