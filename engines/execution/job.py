"""The one loop that runs every job."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Self

from engines import kernel
from engines.errors import DeadlineError, DeviceError
from engines.execution.executable import Executable
from engines.execution.replay import Stage
from engines.execution.slots import Values
from engines.execution.steps import CompiledStep, Due, Piece
from engines.kernel import Engine, Phases
from engines.operands.operand import Operands
from engines.operands.tensors import Tensors
from engines.ops.dtypes import Array
from engines.ops.folding import folded
from engines.ops.graph import Graph, Link, Wires
from engines.ops.problem import Problem
from engines.ops.request import TensorSpec

NO_PHASES = Phases()


class Job:
    """Compiled steps at work. Whoever calls `advance` decides what runs in between."""

    def __init__(
        self, stages: Sequence[Stage], values: Values, links: Mapping[str, Link],
        outputs: Mapping[str, TensorSpec], deadline: float = math.inf, timed: bool = False,
    ) -> None:  # fmt: skip
        """`deadline` is on the clock of `time.perf_counter`. Only a `timed` job has `phases`."""
        self.deadline, self.done = deadline, False
        self.results: dict[str, Array] = {}
        self.seconds, self.phases = 0.0, NO_PHASES  # Spent computing, not waiting or compiling.
        self._stages, self._values, self._timed = stages, values, timed
        self._links, self._outputs = links, outputs
        self._course = chain.from_iterable([stage.run(values) for stage in stages])
        self._due: Due = next(self._course)
        self._estimate_done = 0.0

    @classmethod
    def start(
        cls, executable: Executable, graph: Graph, tensors: Tensors, deadline: float = math.inf,
        timed: bool = False,
    ) -> Self:  # fmt: skip
        """On the graph that it was planned for, and on tensors of the specs that it was."""
        executable.compile()
        graph = folded(graph, executable.folds)
        values: Values = {**graph.arguments, **tensors}  # type: ignore[dict-item]
        arguments = graph.argument_bytes
        stages = [run.stage(values, arguments, timed) for run in executable.compiled]
        return cls(stages, values, executable.links, executable.outputs, deadline, timed)

    @classmethod
    def of(cls, problem: Problem, pieces: Sequence[Piece], operands: Operands) -> Self:
        """A timed job, on operands that are already laid out as the problem has them."""
        out = TensorSpec(problem.out_dtype, (problem.batch, problem.m, problem.top_k or problem.n))
        ranked = {"values": out, "indices": out._replace(dtype="int64")}
        outputs = ranked if problem.top_k else {"out": out}
        links = {name: Link(0, name) for name in outputs}
        slots = {name: lambda _, x=x: x for name, x in operands.items()}
        step = CompiledStep(pieces[0].due.engine, problem, slots, pieces, outputs)
        stage = Stage(step.seconds, partial(step.run, wires=Wires(0, {}, frozenset(), links, ())))
        return cls([stage], {}, links, outputs, timed=True)

    @property
    def engine(self) -> Engine:
        """The one that `advance` would use."""
        return self._due.engine

    @property
    def progress(self) -> float:
        estimate = sum(stage.seconds for stage in self._stages)
        return 1.0 if self.done else min(self._estimate_done / (estimate or 1), 1.0)

    def finished_part(self, link: Link) -> Array | None:
        """The first elements of that result, flat, if launches so far have made any final."""
        result = self._values.get(link)
        return result.host.reshape(-1)[: result.finished] if result and result.finished else None

    def advance(self) -> None:
        """Take the next launches of one engine, up to a window's time, and wait for them once."""
        engine = self._due.engine
        if engine.fault:
            raise DeviceError(engine.fault)
        with engine.lock:
            if (started := perf_counter()) > self.deadline:
                raise DeadlineError("timeout_ms passed before the result was complete")
            try:
                self._launch_some(engine, started)
            finally:
                phases = engine.wait(self._timed)
        if phases:
            self.phases = self.phases.plus(phases)
        if self.done:
            values, specs = self._values, self._outputs
            for name, link in self._links.items():
                self.results[name] = values[link].fetched().reshape(specs[name].shape)
            values.clear()
        self.seconds += perf_counter() - started

    def finish(self) -> dict[str, Array]:
        while not self.done:
            self.advance()
        return self.results

    def _launch_some(self, engine: Engine, started: float) -> None:
        """A device is held to the estimates, since its launches return before they are done."""
        window, taken, due = kernel.WINDOW_SECONDS, 0.0, self._due
        for following in self._course:
            taken, due = taken + due.seconds, following
            is_full = taken and max(taken, perf_counter() - started) + due.seconds > window
            if is_full or due.engine is not engine:
                break
        else:
            self.done = True
        self._due = due
        self._estimate_done += taken
