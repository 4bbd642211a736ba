"""The one loop over windows."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from engines import memory
from engines.errors import DeadlineError, DeviceError
from engines.kernel import Operand, Operands, Phases, Plan, Seconds, Window
from engines.ops.dtypes import DTYPES, Array
from engines.ops.request import TensorSpec
from engines.ranking import Ranking
from engines.tensors import Intermediate

NO_PHASES: Seconds = Phases()
TOO_LATE = "timeout_ms passed before the result was complete"


class Piece(NamedTuple):
    """Adjacent columns of a job. Most jobs are one piece; a table has one or more to a segment."""

    plan: Plan[Any, Any]
    operands: Operands
    first_column: int = 0


def compile_plan(plan: Plan[Any, Any]) -> None:
    if plan.program is None:
        plan.program = plan.kernel.compile(plan)


class Job:
    """A plan at work on its operands. Whoever calls `step` decides what runs between windows."""

    _computed = 0.0  # Outputs.

    def __init__(
        self, plan: Plan[Any, Any], pieces: Iterable[Piece], out: TensorSpec,
        deadline: float = math.inf, may_stay: bool = False,
    ) -> None:  # fmt: skip
        """`deadline` is on the clock of `time.perf_counter`.

        With `may_stay` the result may be left on its device, and is read as `intermediate`.
        """
        started = time.perf_counter()
        self.plan = plan
        self.deadline = deadline
        self.result: Array = memory.empty(out.shape, DTYPES[out.dtype].numpy)
        self._results = {"out": self.result}
        self._phases = NO_PHASES
        self._spec = out
        self._windows: Iterator[_Turn]
        problem = plan.problem
        if top_k := getattr(problem, "top_k", 0):
            self._results = {"values": self.result, "indices": memory.empty(out.shape, "int64")}
        if not self.result.size:
            self._out, self._windows = Operand(self.result), iter(())
        elif top_k:
            self._out = ranking = Ranking(problem.batch, problem.m, top_k)
            self._windows = _ranked_windows(pieces, ranking, self.results)
        else:
            self._out = Operand(self.result.reshape(problem.batch, problem.m, problem.n))
            self._out.may_stay = may_stay
            self._windows = _written_windows(pieces, self._out)
        self._next: _Turn | None = next(self._windows, None)
        self.done = self._next is None
        self.seconds = time.perf_counter() - started  # Spent computing, not waiting or compiling.

    @classmethod
    def of(cls, plan: Plan[Any, Any], operands: Operands, out: TensorSpec) -> Self:
        """A job of one piece, on operands that are already laid out as the problem has them."""
        return cls(plan, [Piece(plan, operands)], out)

    @property
    def results(self) -> dict[str, Array]:
        return self._results

    @property
    def phases(self) -> Phases:
        return Phases(*self._phases)

    @property
    def progress(self) -> float:
        problem = self.plan.problem
        return 1.0 if self.done else self._computed / (problem.batch * problem.m * problem.n)

    def intermediate(self, name: str = "out") -> Intermediate:
        """A result of a finished job, as an operand for another."""
        if name != "out":
            return Intermediate(TensorSpec.of(self.results[name]), Operand(self.results[name]))
        return Intermediate(self._spec._replace(forms=frozenset(self._out.forms)), self._out)

    def step(self) -> None:
        """Compute the next window."""
        if self._next is None:
            return
        (plan, operands, _), window, out, index = self._next
        if fault := plan.kernel.engine.fault:
            raise DeviceError(fault)
        compile_plan(plan)
        with plan.kernel.engine.lock:
            started = time.perf_counter()
            if started > self.deadline:
                raise DeadlineError(TOO_LATE)
            before, preparing = self._phases, 0.0
            if plan.prepares and not any(axis.start for axis in window):
                plan.kernel.prepare(plan, operands["b"])
                preparing = time.perf_counter() - started
            pack, transfer, kernel = plan.kernel.run_slice(plan, operands, window, out, index)
        self._phases = before[0] + preparing + pack, before[1] + transfer, before[2] + kernel
        self._computed += math.prod(map(len, window)) / plan.slices
        self._next = next(self._windows, None)
        self.done = self._next is None
        self.seconds += time.perf_counter() - started

    def finish(self) -> Array:
        while not self.done:
            self.step()
        return self.result


_Turn = tuple[Piece, Window, Operand, int]  # The last is the slice.


def _written_windows(pieces: Iterable[Piece], out: Operand) -> Iterator[_Turn]:
    batch, m, n = out.host.shape
    for piece in pieces:
        width = piece.plan.problem.n
        target = out if width == n else Operand(memory.empty((batch, m, width), out.host.dtype))
        for window in piece.plan.windows():
            for index in range(piece.plan.slices):
                yield piece, window, target, index
        if target is not out:
            out.host[..., piece.first_column : piece.first_column + width] = target.host


def _ranked_windows(
    pieces: Iterable[Piece], ranking: Ranking, results: dict[str, Array]
) -> Iterator[_Turn]:
    for piece in pieces:
        ranking.first_index = piece.first_column
        for window in piece.plan.windows():
            yield piece, window, ranking, 0
    ranking.write(**results)
