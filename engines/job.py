"""The one loop over windows."""

import math
import time
from typing import Any

from engines import memory
from engines.errors import DeadlineError
from engines.kernel import Operand, Operands, Phases, Plan
from engines.ops.dtypes import DTYPES, Array
from engines.ops.request import TensorSpec

NO_PHASES = Phases()


def compile_plan(plan: Plan[Any, Any]) -> None:
    if plan.program is None:
        plan.program = plan.kernel.compile(plan)


class Job:
    """A plan at work on its operands. Whoever calls `step` decides what runs between windows."""

    def __init__(
        self, plan: Plan[Any, Any], operands: Operands, out: TensorSpec, deadline: float = math.inf
    ) -> None:
        """`deadline` is on the clock of `time.perf_counter`."""
        started = time.perf_counter()
        self.plan = plan
        self.deadline = deadline
        self.result: Array = memory.empty(out.shape, DTYPES[out.dtype].numpy)
        self.phases = NO_PHASES
        self._operands = operands
        self._windows = plan.windows()
        self._next = next(self._windows) if self.result.size else None
        if self._next:
            problem = plan.problem
            self._out = Operand(self.result.reshape(problem.batch, problem.m, problem.n))
        self.seconds = time.perf_counter() - started  # Spent computing, not waiting or compiling.

    @property
    def done(self) -> bool:
        return self._next is None

    def prepare(self) -> None:
        """Pack or upload B ahead of the first window, as befits a constant."""
        if not self.done:
            compile_plan(self.plan)
            with self.plan.kernel.engine.lock:
                self.plan.kernel.prepare(self.plan, self._operands["b"])

    def step(self) -> None:
        """Compute the next window."""
        if self._next is None:
            return
        plan = self.plan
        compile_plan(plan)
        with plan.kernel.engine.lock:
            started = time.perf_counter()
            if started > self.deadline:
                raise DeadlineError("timeout_ms passed before the result was complete")
            pack, transfer, kernel = plan.kernel.run(plan, self._operands, self._next, self._out)
            self.seconds += time.perf_counter() - started
        before = self.phases
        self.phases = Phases(before.pack + pack, before.transfer + transfer, before.kernel + kernel)
        self._next = next(self._windows, None)
        if self._next is None:  # Device and packed forms go back to their pools now.
            self._operands = {}
            del self._out

    def finish(self) -> Array:
        while not self.done:
            self.step()
        return self.result
