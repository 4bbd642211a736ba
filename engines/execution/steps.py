"""A step, compiled: slots that bind its operands, and launches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from engines import memory
from engines.execution.slots import Binding, Slot, Values
from engines.kernel import WINDOW_SECONDS, AnyPlan, Engine, Launch, Script
from engines.operands.operand import Operand, Operands
from engines.operands.ranking import Ranking
from engines.ops.dtypes import DTYPES
from engines.ops.graph import Wires
from engines.ops.problem import Problem
from engines.ops.request import TensorSpec

MOST_KEPT_LAUNCHES = 16  # Of a plan. Beside more windows, making each anew costs nothing.


class Due(NamedTuple):
    """What a job would do next."""

    engine: Engine
    seconds: float = 0.0


class Piece:
    """Adjacent columns of a step. Most steps are one piece, and a table has some to a segment."""

    def __init__(
        self, plan: AnyPlan, first_column: int = 0,
        bind: Callable[[Values, Operands], Binding] | None = None,
    ) -> None:  # fmt: skip
        """`bind` turns the step's operands into the piece's."""
        self.plan = plan = plan if plan.program else plan.compiled
        self.first_column, self.bind, count = first_column, bind, plan.launch_count
        self.due = Due(plan.kernel.engine, plan.seconds / count)
        self.launches: Sequence[Launch] = ()
        if count <= MOST_KEPT_LAUNCHES:
            self.launches = [*plan.kernel.launches(plan)]

    def at(self, first_column: int, bind: Callable[[Values, Operands], Binding]) -> "Piece":
        """Another piece of the same plan, with the same launches."""
        other = object.__new__(Piece)
        vars(other).update(vars(self), first_column=first_column, bind=bind)
        return other


class CompiledStep:
    """It serves wherever its step stands in a graph: the `wires` say which values are its own."""

    def __init__(
        self, engine: Engine, problem: Problem, slots: Mapping[str, Slot], pieces: Sequence[Piece],
        results: Mapping[str, TensorSpec], arguments: Sequence[str] = (),
    ) -> None:  # fmt: skip
        """With no `slots`, its results are empty. They read those `arguments` of its config."""
        self.begins, self.seconds = Due(engine), sum([piece.plan.seconds for piece in pieces])
        self._problem, self.slots, self.pieces, self._arguments = problem, slots, pieces, arguments
        self._is_ranked, on_device = bool(problem.top_k and pieces), engine.result_form is not None
        self._fills_in_order = (
            len(pieces) == 1
            and (plan := pieces[0].plan).launch_count > 1
            and engine.finishes_windows
            and not (plan.stays or self._is_ranked)
        )
        box = problem.batch, problem.m, problem.top_k or problem.n
        self._hands_on = bool(problem.is_copy and slots)  # Its result is its input as it is.
        self._allocators = [
            (name, memory.allocator(box if pieces else x.shape, DTYPES[x.dtype].numpy, on_device))
            for name, x in results.items()
            if not self._hands_on
        ]

    def given(self, values: Values, wires: Wires) -> Values:
        """Its own among a job's values, by its names for them. A resident result is None."""
        given: Values = {name: values.get(source) for name, source in wires.sources.items()}
        for name in self._arguments:
            given[name] = values[wires.place, name]
        return given

    def run(self, values: Values, wires: Wires) -> Iterator[Due]:
        """Each yield comes before the work that it announces, so a job can pause at any."""
        yield self.begins
        problem, is_ranked = self._problem, self._is_ranked
        if self._hands_on:
            self.hand_on(values, wires)
        else:
            given = self.given(values, wires)
            operands = {name: slot(given) for name, slot in self.slots.items()}
            out = self.begin(values, wires)
            ranking = cast(Ranking, out)
        for piece in self.pieces:
            own, numbers = piece.bind(given, operands) if piece.bind else (operands, None)
            target, width = out, piece.plan.problem.n
            if is_ranked:
                ranking.first_index = piece.first_column
                target = ranking if numbers is None else ranking.sequel()
            elif width < problem.n or numbers is not None:
                target = Operand(memory.empty((problem.batch, problem.m, width), out.host.dtype))
            plan = piece.plan
            for count, launch in enumerate(piece.launches or plan.kernel.launches(plan), 1):
                yield piece.due
                launch(own, target)
                if self._fills_in_order:
                    target.finished = plan.finished_by(count)
            if target is out:
                continue
            if isinstance(target, Ranking) and numbers is not None:
                ranking.absorb(target, numbers)
            else:
                adjacent = slice(piece.first_column, piece.first_column + width)
                out.host[..., adjacent if numbers is None else numbers] = target.host
        if is_ranked:
            yield from self.end(values, wires, out)
        for link in wires.ending:
            del values[link]

    def hand_on(self, values: Values, wires: Wires) -> None:
        """All that a step does whose result is its input."""
        values[wires.results["out"]] = self.slots["a"](self.given(values, wires))

    def begin(self, values: Values, wires: Wires) -> Operand:
        """Allocate its results. Return what launches write."""
        for name, allocate in self._allocators:
            values[wires.results[name]] = out = Operand(allocate())
        if not self._is_ranked:
            return out
        problem = self._problem
        floor = problem.floor(self.slots["scalars"](self.given(values, wires)).host)
        return Ranking(problem.batch, problem.m, problem.top_k, problem.sign, floor)

    def end(self, values: Values, wires: Wires, out: Operand) -> Iterator[Due]:
        """If that was a ranking, sort it into the results."""
        if isinstance(out, Ranking):
            for is_sorted in out.write(*(values[link].host for link in wires.results.values())):
                if not is_sorted:
                    yield self.begins._replace(seconds=WINDOW_SECONDS)

    def record(self, script: Script, given: Values, found: Operands, out: Operand) -> None:
        """Like `run`, where the script has stand-ins for `out` and for the operands in `found`."""
        operands = {name: found.get(name) or slot(given) for name, slot in self.slots.items()}
        for piece in self.pieces:
            if isinstance(out, Ranking):
                out.first_index = piece.first_column
            script.add(piece.plan, piece.bind(given, operands)[0] if piece.bind else operands, out)
