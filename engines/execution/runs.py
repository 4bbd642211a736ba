"""A *run* is consecutive steps of one engine, whose launches can be recorded as one script.

Each input of its steps is of one of three kinds:

    constant   made of stored tensors and the config alone, and so part of the script
    resident   an earlier result of the run, which stays in the script's own memory
    varying    anything else. Each job finds it before the script is played
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import cast

from engines import kernel
from engines.execution.recipes import may_remake
from engines.execution.slots import Slot, Values, is_read_as_it_is
from engines.execution.steps import CompiledStep, Due
from engines.memo import lazy
from engines.ops.graph import Graph, Link, Source, Wires
from engines.ops.problem import LIVE
from engines.planner.placement import Step

Keys = dict[str, Hashable]  # For each input that is not constant, a root or a key of `varying`.
Placed = tuple[CompiledStep, Wires]


class Member:
    """What runs need to know of a step, wherever it stands."""

    def __init__(self, step: Step, compiled: CompiledStep) -> None:
        self.step, self.compiled, self.can_record = step, compiled, _can_record(step, compiled)
        self.stored = [name for name, spec in step.request.specs if spec.stored]
        self.unstored = [x for x, y in step.request.specs if x in compiled.slots and not y.stored]
        # The earlier results that the host must convert for it, or that it does not read.
        self.converted = [
            x for x in step.linked if not (x in compiled.slots and is_read_as_it_is(step, x))
        ]


class Run:
    """A step that cannot be recorded is a run of its own, which launches nothing."""

    def __init__(self, graph: Graph, first: int) -> None:
        """It begins at that place."""
        self.steps: list[CompiledStep] = []
        self.seconds = 0.0
        self.copies: list[Placed] = []  # Those that only hand on what varies.
        self.launched: dict[Link, Member] = {}
        self.stored: dict[Source, None] = {}  # The inputs that constants are made of.
        self.roots: dict[Source, Link] = {}  # For a resident result, the launched one that it is.
        self._idle: set[Link] = set()
        self._graph, self._first, self._is_open = graph, first, True

    def take(self, member: Member, wires: Wires) -> bool:
        """Add the next step, unless that must begin another run."""
        step, compiled, can_record = member.step, member.compiled, member.can_record
        link, sources = wires.results.get("out") or Link(wires.place), wires.sources
        is_idle = step.is_empty and link in wires.ending and self._is_open
        if self.steps and not (is_idle or (can_record and self._can_follow(member, wires))):
            return False
        self.steps.append(compiled)
        if is_idle:  # As a step is that has been folded away.
            self._idle.add(link)
            return True
        self.seconds += compiled.seconds
        self._is_open = can_record and not step.plan.problem.top_k  # The host sorts a ranking.
        if can_record and compiled.pieces:
            self.launched[link], self.roots[link] = member, link
            for name in member.stored:
                self.stored[sources[name]] = None
        elif can_record and sources["a"] in self.roots:
            self.roots[link] = self.roots[sources["a"]]
        elif can_record:
            self.copies.append((compiled, wires))
        return True

    def bind(self, values: Values) -> Iterator[Due]:
        """Run its steps one by one, without a script."""
        steps = zip(self.steps, self.wires, strict=True)
        return chain.from_iterable(step.run(values, wires) for step, wires in steps)

    @lazy
    def wires(self) -> Sequence[Wires]:
        return self._graph.wires[self._first : self._first + len(self.steps)]

    def launches(self) -> Iterator[tuple[Link, Placed, Keys]]:
        """Only recording needs them, so they are not kept."""
        for link, member in self.launched.items():
            wires = self._graph.wires[link.place]
            keys: Keys = {
                name: self.roots.get(wires.sources[name]) or _varying_key(member.step, wires, name)
                for name in member.unstored
            }
            yield link, (member.compiled, wires), keys

    @lazy
    def varying(self) -> dict[Hashable, tuple[Slot, Placed]]:
        """Steps that read an input alike share it, as layers do a mask."""
        varying: dict[Hashable, tuple[Slot, Placed]] = {}
        for link, member in self.launched.items():
            compiled, wires = member.compiled, self._graph.wires[link.place]
            for name in member.unstored:
                if wires.sources[name] not in self.roots:
                    key = _varying_key(member.step, wires, name)
                    varying.setdefault(key, (compiled.slots[name], (compiled, wires)))
        return varying

    @lazy
    def outliving(self) -> dict[Link, Link]:
        """The `roots` of what is read after the run. A ranking has no `out`, and always is."""
        stop, roots = self._first + len(self.steps), cast(dict[Link, Link], self.roots)
        last_uses = self._graph.last_uses
        return {x: root for x, root in roots.items() if last_uses.get(x, stop) >= stop}

    @lazy
    def leaving(self) -> dict[Link, Placed]:
        """Those roots, in order, each with its step."""
        roots, wires = {*self.outliving.values()}, self._graph.wires
        return {x: (y.compiled, wires[x.place]) for x, y in self.launched.items() if x in roots}

    @lazy
    def ending(self) -> list[Hashable]:
        """The values of a job that go when the run ends, of those that are not only resident."""
        dead = (x for wires in self.wires for x in wires.ending if x not in self._idle)
        return [link for link in dead if link not in self.roots or link in self.leaving]

    def stays(self, root: Link) -> bool:
        """Whether a result that leaves the run is for the device alone."""
        graph = self._graph
        uses = (graph.last_uses.get(x) for x, each in self.outliving.items() if each == root)
        return self.launched[root].compiled.pieces[0].plan.stays and len(graph.nodes) not in uses

    def _can_follow(self, member: Member, wires: Wires) -> bool:
        """What the host must convert has to leave its run first."""
        compiled = member.compiled
        return (
            self._is_open
            and compiled.begins.engine is self.steps[0].begins.engine
            and self.seconds + compiled.seconds <= kernel.WINDOW_SECONDS
            and self.roots.keys().isdisjoint(map(wires.sources.get, member.converted))
        )


def runs_of(graph: Graph, members: Sequence[Member]) -> Iterator[Run]:
    run = Run(graph, 0)
    for member, wires in zip(members, graph.wires, strict=True):
        if not run.take(member, wires):
            yield run
            (run := Run(graph, wires.place)).take(member, wires)
    yield run


def _varying_key(step: Step, wires: Wires, name: str) -> Hashable:
    """The operand's source, and what is done to it on its way to the kernel."""
    treatment: Hashable = step.resolution.views.get(name)
    if recipe := step.resolution.recipes.get(name):
        treatment = recipe.make, *map(wires.sources.get, recipe.others)
    return wires.sources[name], step.plan.problem.inputs[name].stack.dtype, treatment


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
