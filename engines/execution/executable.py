"""A planned graph, compiled: its steps, in runs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from engines import hurry
from engines.errors import InvalidRequestError
from engines.execution.recipes import may_remake
from engines.execution.replay import Replay
from engines.execution.runs import Member, runs_of
from engines.execution.slots import PieceSlot, is_read_as_it_is, slots_for
from engines.execution.steps import MOST_KEPT_LAUNCHES, CompiledStep, Piece
from engines.kernel import PLAN_BYTES, AnyPlan, Kernel
from engines.memo import lazy
from engines.operands.shelf import Shelf
from engines.ops import stacking
from engines.ops.graph import Link
from engines.ops.problem import LIVE
from engines.planner.placement import Placement, Step

LAUNCH_BYTES, STEP_BYTES, PLACE_BYTES = 1 << 10, 2 << 10, 512


class Executable:
    """All that is known of a request before its data is touched. It may have violations."""

    def __init__(self, placement: Placement, shelf: Shelf) -> None:
        """`shelf` keeps what is made of stored tensors in the host's memory."""
        self.graph, self.violations, self.steps, self.links, self.outputs, self.folds = placement
        self._counts = Counter(self.steps)  # A model's layers share theirs.
        self._use({step: step.plan for step in self._counts})
        self.compiled: Sequence[Replay] = ()
        self._shelf, self._stackable = shelf, dict[frozenset[str], bool]()

    def check(self) -> None:
        if self.violations:
            raise InvalidRequestError(self.violations)

    def compile(self) -> None:
        """Afterwards `plans` are those that run, which differ if a device refused a program."""
        if not self.compiled:
            self.check()
            self._use({step: step.plan.compiled for step in self._counts})
            piece = cache(Piece)  # Steps may share a plan, and so its launches.
            members = {step: Member(step, self._compile(step, piece)) for step in self._counts}
            runs = runs_of(self.graph, [members[step] for step in self.steps])
            self.compiled = [Replay(run, self._shelf) for run in runs]

    def _use(self, plans: Mapping[Step, AnyPlan]) -> None:
        by_kernel: dict[Kernel[Any, Any], tuple[int, int]] = {}
        for step, plan in plans.items():
            (steps, operations), count = by_kernel.get(plan.kernel, (0, 0)), self._counts[step]
            by_kernel[plan.kernel] = steps + count, operations + count * plan.problem.operations
        self.plans = [plans[step] for step in self.steps]
        self.seconds = sum([plan.seconds for plan in self.plans])
        self.by_kernel = by_kernel  # The steps and the arithmetic operations of each.
        self.engines = [*dict.fromkeys([kernel.engine for kernel in by_kernel])]
        self.engine_names = ", ".join([engine.name for engine in self.engines])
        self.kernel_names = ", ".join(dict.fromkeys([kernel.name for kernel in by_kernel]))

    def _compile(self, step: Step, piece: Callable[[AnyPlan], Piece]) -> CompiledStep:
        hurry.need()
        plan, shelf, pieces, first = step.plan, self._shelf, [], 0
        for rows, own in step.pieces:
            bind = PieceSlot(step, rows, first, shelf)
            pieces.append(piece(own).at(0 if rows.is_patch else first, bind))
            first += rows.length
        slots = {} if step.is_empty else slots_for(step, shelf)
        pieces = [] if step.is_empty or plan.problem.is_copy else pieces or [piece(plan)]
        arguments = [*slots.keys() - step.request.operands.keys() - {LIVE}]
        engine, results = plan.kernel.engine, step.resolution.outputs
        return CompiledStep(engine, plan.problem, slots, pieces, results, arguments)

    @lazy
    def written(self) -> Link:
        """The result in whose memory its first output lies: that, or one that it only hands on."""
        link = next(iter(self.links.values()))
        while (step := self.steps[link.place]).plan.problem.is_copy:
            source = self.graph.wires[link.place].sources["a"]
            if not (isinstance(source, Link) and is_read_as_it_is(step, "a")):
                break
            link = source
        return link

    def can_stack(self, inputs: frozenset[str]) -> bool:
        """Whether other callers' rows may be put below those of these inputs."""
        if inputs not in self._stackable:
            steps = [(x.request, x.resolution.outputs) for x in self.steps]
            self._stackable[inputs] = stacking.can_stack(self.graph, steps, inputs)
        return self._stackable[inputs]

    @lazy
    def memory_bytes(self) -> int:
        """The most that a run holds at once."""
        sizes: dict[Link, int] = {}  # Of the results that wait for a later step.
        most = waiting = 0
        for step, wires in zip(self.steps, self.graph.wires, strict=True):
            most = max(most, waiting + step.memory_bytes)
            for name, spec in step.resolution.outputs.items():
                sizes[wires.results[name]] = size = spec.nbytes
                waiting += size
            waiting -= sum(map(sizes.pop, wires.ending))
        return most

    @lazy
    def python_seconds(self) -> float:
        """Of its estimate, the part for which it would hold the GIL on any thread."""
        plans = [plan for plan in self.plans if plan.kernel.engine.launches_in_python]
        return sum([plan.terms.launch / plan.kernel.engine.hertz for plan in plans])

    @lazy
    def is_warm(self) -> bool:
        """Whether its estimate holds already. That leaves out the first use of stored weights."""
        return not any(map(may_remake, self._counts)) and all(
            spec.forms or not (spec.quantize or step.resolution.recipes or step.plan.prepares)
            for step in self._counts
            if (spec := step.request.operands.get(step.plan.problem.weights))
        )

    @property
    def nbytes(self) -> int:
        """About what it takes once it is compiled, but for its graph."""
        pieces = [plan for step in self._counts for _, plan in step.pieces]
        plans = {*self.plans, *pieces}
        launches = sum([min(plan.launch_count, MOST_KEPT_LAUNCHES) for plan in plans])
        size = (len(plans) + len(self.violations)) * PLAN_BYTES + launches * LAUNCH_BYTES
        return size + (len(self._counts) + len(pieces)) * STEP_BYTES + len(self.steps) * PLACE_BYTES
