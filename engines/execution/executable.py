"""A planned graph, compiled: its steps, in runs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from engines import hurry
from engines.errors import InvalidRequestError
from engines.execution.recipes import may_remake
from engines.execution.replay import Replay
from engines.execution.runs import runs_of
from engines.execution.slots import PieceSlot, is_read_as_it_is, slots_for
from engines.execution.steps import MOST_KEPT_LAUNCHES, CompiledStep, Piece
from engines.kernel import PLAN_BYTES, AnyPlan, Kernel
from engines.memo import lazy
from engines.operands.shelf import Shelf
from engines.ops import stacking
from engines.ops.folding import Fold
from engines.ops.graph import Link
from engines.planner.placement import Placement, Step

LAUNCH_BYTES, STEP_BYTES = 1 << 10, 2 << 10


class Executable:
    """All that is known of a request before its data is touched. It may have violations."""

    def __init__(self, placement: Placement, shelf: Shelf, folds: tuple[Fold, ...] = ()) -> None:
        """`shelf` keeps what is made of stored tensors in the host's memory.

        The placement is of the graph with those `folds`.
        """
        self.folds = folds
        self.violations, self.steps, self.links, self.outputs = placement
        self._use([step.plan for step in self.steps])
        self.compiled: Sequence[Replay] = ()
        self._shelf, self._stackable = shelf, dict[frozenset[str], bool]()

    def check(self) -> None:
        if self.violations:
            raise InvalidRequestError(self.violations)

    def compile(self) -> None:
        """Afterwards `plans` are those that run, which differ if a device refused a program."""
        if not self.compiled:
            self.check()
            self._use([step.plan.compiled for step in self.steps])
            piece = cache(Piece)  # A model's layers share their plans, and so their launches.
            steps = [self._compile(*each, piece) for each in enumerate(self.steps)]
            runs = runs_of(self.steps, steps, self._last_uses)
            self.compiled = [Replay(run, self._shelf) for run in runs]

    def _use(self, plans: list[AnyPlan]) -> None:
        by_kernel: dict[Kernel[Any, Any], tuple[int, int]] = {}
        for plan in plans:
            steps, operations = by_kernel.get(plan.kernel, (0, 0))
            by_kernel[plan.kernel] = steps + 1, operations + plan.problem.operations
        self.plans, self.seconds = plans, sum([plan.seconds for plan in plans])
        self.by_kernel = by_kernel  # The steps and the arithmetic operations of each.
        self.engines = [*dict.fromkeys([kernel.engine for kernel in by_kernel])]
        self.engine_names = ", ".join([engine.name for engine in self.engines])
        self.kernel_names = ", ".join(dict.fromkeys([kernel.name for kernel in by_kernel]))

    def _compile(self, place: int, step: Step, piece: Callable[[AnyPlan], Piece]) -> CompiledStep:
        hurry.need()
        plan, shelf, pieces, first = step.plan, self._shelf, [], 0
        for rows, own in step.pieces:
            bind = PieceSlot(step, rows, first, shelf)
            pieces.append(piece(own).at(0 if rows.is_patch else first, bind))
            first += rows.length
        slots = {} if step.is_empty else slots_for(step, place, shelf)
        pieces = [] if step.is_empty or plan.problem.is_copy else pieces or [piece(plan)]
        results = {Link(place, name): spec for name, spec in step.resolution.outputs.items()}
        read = (source for _, source in step.node.sources if isinstance(source, Link))
        ending = [link for link in {*results, *read} if self._last_uses[link] == place]
        return CompiledStep(plan.kernel.engine, plan.problem, slots, pieces, results, ending)

    @lazy
    def _last_uses(self) -> dict[Link, int]:
        """The step after which each result may go. Outputs outlast them all."""
        uses: dict[Link, int] = {}
        for place, step in enumerate(self.steps):
            uses |= {Link(place, name): place for name in step.resolution.outputs}
            uses |= {x: place for _, x in step.node.sources if isinstance(x, Link)}
        return uses | dict.fromkeys(self.links.values(), len(self.steps))

    @lazy
    def written(self) -> Link:
        """The result in whose memory its first output lies: that, or one that it only hands on."""
        link = next(iter(self.links.values()))
        while (step := self.steps[link.place]).plan.problem.is_copy:
            source = dict(step.node.sources)["a"]
            if not (isinstance(source, Link) and is_read_as_it_is(step, "a")):
                break
            link = source
        return link

    def can_stack(self, inputs: frozenset[str]) -> bool:
        """Whether other callers' rows may be put below those of these inputs."""
        if inputs not in self._stackable:
            steps = [(x.node, x.request, x.resolution.outputs) for x in self.steps]
            self._stackable[inputs] = stacking.can_stack(steps, inputs, self.links.values())
        return self._stackable[inputs]

    @lazy
    def memory_bytes(self) -> int:
        """The most that a run holds at once."""
        sizes = [step.memory_bytes for step in self.steps]
        for (maker, result), last in self._last_uses.items():
            for place in range(maker + 1, min(last + 1, len(sizes))):
                sizes[place] += self.steps[maker].resolution.outputs[result].nbytes
        return max(sizes)

    @lazy
    def python_seconds(self) -> float:
        """Of its estimate, the part for which it would hold the GIL on any thread."""
        plans = [plan for plan in self.plans if plan.kernel.engine.launches_in_python]
        return sum([plan.terms.launch / plan.kernel.engine.hertz for plan in plans])

    @lazy
    def is_warm(self) -> bool:
        """Whether its estimate holds already. That leaves out the first use of stored weights."""
        return not any(map(may_remake, self.steps)) and all(
            spec.forms or not (spec.quantize or step.resolution.recipes or step.plan.prepares)
            for step in self.steps
            if (spec := step.request.operands.get(step.plan.problem.weights))
        )

    @property
    def nbytes(self) -> int:
        """About what it takes once it is compiled, but for its graph."""
        plans = [*self.plans, *[plan for step in self.steps for _, plan in step.pieces]]
        launches = sum([min(plan.launch_count, MOST_KEPT_LAUNCHES) for plan in {*plans}])
        distinct = len({*plans}) + len(self.violations)
        return distinct * PLAN_BYTES + launches * LAUNCH_BYTES + len(plans) * STEP_BYTES
