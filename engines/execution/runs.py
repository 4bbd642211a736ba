"""A *run* is consecutive steps of one engine, whose launches can be recorded as one script.

Each input of its steps is of one of three kinds:

    constant   made of stored tensors and the config alone, and so part of the script
    resident   an earlier result of the run, which stays in the script's own memory
    varying    anything else. Each job finds it before the script is played
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import cast

from engines import kernel
from engines.execution.recipes import may_remake
from engines.execution.slots import Slot, is_read_as_it_is
from engines.execution.steps import CompiledStep
from engines.memo import lazy
from engines.ops.graph import Link, Source
from engines.ops.problem import LIVE
from engines.planner.placement import Step

Keys = dict[str, Hashable]  # For each input that is not constant, a root or a key of `varying`.


class Run:
    """A step that cannot be recorded is a run of its own, which launches nothing."""

    def __init__(self, first: int, last_uses: Mapping[Link, int], count: int) -> None:
        """It begins at that place among `count` steps, which outputs outlast."""
        self.steps: list[CompiledStep] = []
        self.seconds = 0.0
        self.copies: list[CompiledStep] = []  # Those that only hand on what varies.
        self.launched: list[tuple[Link, CompiledStep, Keys]] = []
        self.varying: dict[Hashable, Slot] = {}
        self.stored: dict[Source, None] = {}  # The inputs that constants are made of.
        self.roots: dict[Source, Link] = {}  # For a resident result, the launched one that it is.
        self._idle: set[Link] = set()
        self._first, self._last_uses, self._count, self._is_open = first, last_uses, count, True

    def take(self, step: Step, compiled: CompiledStep) -> bool:
        """Add the next step, unless that must begin another run."""
        can_record, sources = _can_record(step, compiled), dict(step.node.sources)
        link = Link(self._first + len(self.steps))
        is_idle = step.is_empty and self._last_uses.get(link) == link.place and self._is_open
        if self.steps and not (is_idle or (can_record and self._can_follow(step, compiled))):
            return False
        self.steps.append(compiled)
        if is_idle:  # As a transposition is that has been folded.
            self._idle.add(link)
            return True
        self.seconds += compiled.seconds
        self._is_open = can_record and not step.plan.problem.top_k  # The host sorts a ranking.
        if can_record and compiled.pieces:
            self.launched.append((link, compiled, self._keys(step, compiled)))
            self.roots[link] = link
        elif can_record and sources["a"] in self.roots:
            self.roots[link] = self.roots[sources["a"]]
        elif can_record:
            self.copies.append(compiled)
        return True

    @lazy
    def outliving(self) -> dict[Link, Link]:
        """The `roots` of what is read after the run. A ranking has no `out`, and always is."""
        stop, roots = self._first + len(self.steps), cast(dict[Link, Link], self.roots)
        return {x: root for x, root in roots.items() if self._last_uses.get(x, stop) >= stop}

    @lazy
    def leaving(self) -> dict[Link, CompiledStep]:
        """Those roots, in order, each with its step."""
        roots = {*self.outliving.values()}
        return {link: step for link, step, _ in self.launched if link in roots}

    @lazy
    def ending(self) -> list[Hashable]:
        """The values of a job that go when the run ends, of those that are not only resident."""
        dead = (x for step in self.steps for x in step.last_uses if x not in self._idle)
        return [link for link in dead if link not in self.roots or link in self.leaving]

    def stays(self, root: Link) -> bool:
        """Whether a result that leaves the run is for the device alone."""
        uses = (self._last_uses.get(x) for x, each in self.outliving.items() if each == root)
        return self.steps[root.place - self._first].pieces[0].plan.stays and self._count not in uses

    def _can_follow(self, step: Step, compiled: CompiledStep) -> bool:
        """What the host must convert has to leave its run first."""
        resident = (name for name, source in step.node.sources if source in self.roots)
        return (
            self._is_open
            and compiled.begins.engine is self.steps[0].begins.engine
            and self.seconds + compiled.seconds <= kernel.WINDOW_SECONDS
            and all(name in compiled.slots and is_read_as_it_is(step, name) for name in resident)
        )

    def _keys(self, step: Step, compiled: CompiledStep) -> Keys:
        keys, specs = Keys(), step.request.operands
        for name, source in step.node.sources:
            if specs[name].stored:
                self.stored[source] = None
            elif source in self.roots:
                keys[name] = self.roots[source]
            elif name in compiled.slots:  # Steps that read it alike share it, as layers do a mask.
                dtype = step.plan.problem.inputs[name].stack.dtype
                keys[name] = key = source, dtype, _treatment(step, name)
                self.varying.setdefault(key, compiled.slots[name])
        return keys


def runs_of(
    steps: Sequence[Step], compiled: Sequence[CompiledStep], last_uses: Mapping[Link, int]
) -> Iterator[Run]:
    run = Run(0, last_uses, len(steps))
    for place, pair in enumerate(zip(steps, compiled, strict=True)):
        if not run.take(*pair):
            yield run
            (run := Run(place, last_uses, len(steps))).take(*pair)
    yield run


def _treatment(step: Step, name: str) -> Hashable:
    """What is done to that operand on its way to the kernel."""
    if recipe := step.resolution.recipes.get(name):
        return recipe.make, *map(dict(step.node.sources).get, recipe.others)
    return step.resolution.views.get(name)


def _can_record(step: Step, compiled: CompiledStep) -> bool:
    """Pieces must all go into one ranking, and read the same of the other operands."""
    plan, problem, pieces = step.plan, step.plan.problem, compiled.pieces
    if step.is_empty or LIVE in problem.inputs or any(rows.is_patch for rows, _ in step.pieces):
        return False
    if may_remake(step):  # Then that operand is no constant.
        return False
    if len(pieces) > 1:
        others = (x for name, x in problem.inputs.items() if name != problem.weights)
        if not problem.top_k or any(axes[1] == "n" for _, axes in others):
            return False
    is_spared = problem.weights and plan.kernel.engine.result_form and not plan.prepares
    return (
        not is_spared  # Weights that the device has no room to keep.
        and (not pieces or compiled.seconds <= kernel.WINDOW_SECONDS)
        and all(x.plan.launch_count == 1 and x.plan.kernel.can_record(x.plan) for x in pieces)
    )
