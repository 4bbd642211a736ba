"""A plan for each node of a graph. Validation and runs both read these, so they cannot disagree.

Nodes that differ only in what they are joined to, as a model's layers do, share one `Step`. So all
that follows from a step is worked out once for them.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from typing import NamedTuple

from engines import hurry
from engines.errors import InvalidRequestError
from engines.kernel import AnyPlan, Engine, Terms
from engines.memo import lazy
from engines.operands.ranking import Ranking
from engines.operands.tensors import Rows, parts_of, pieces_of
from engines.ops.dtypes import DTYPES
from engines.ops.folding import Folds, folded, ways_to_fold
from engines.ops.graph import Graph, Link, Source, within
from engines.ops.operation import Resolution
from engines.ops.request import Request, Specs, TensorSpec
from engines.ops.rules import Violation, ranked
from engines.ops.table import resolve
from engines.planner.choice import Planner

HANDING_SECONDS = 3e-6  # Of a step whose result is its input.


@dataclass(frozen=True, eq=False)
class Step:
    request: Request
    linked: frozenset[str]  # The operands that are earlier results.
    resolution: Resolution
    plan: AnyPlan
    pieces: Sequence[tuple[Rows, AnyPlan]] = ()  # Of a table, each with a plan of its own.
    is_empty: bool = False  # Whether it has no results to compute.

    @lazy
    def staying(self) -> "Step":
        """The step, if a later one reads its result on the same engine."""
        if len(self.pieces) > 1:  # They are joined on the host.
            return self
        plan = self.plan.staying
        return replace(self, plan=plan, pieces=[(rows, plan) for rows, _ in self.pieces])

    @lazy
    def memory_bytes(self) -> int:
        """What a run allocates: results, scratch, and copies of operands in another dtype."""
        problem, given = self.plan.problem, self.request.operands
        size = sum([spec.nbytes for spec in self.resolution.outputs.values()])
        if problem.top_k:
            size += Ranking.nbytes(problem.batch * problem.m, problem.top_k)
        elif len(self.pieces) > 1:  # A piece's columns are computed apart, and then copied.
            size *= 2
        for name, (stack, _) in problem.inputs.items():
            spec = given.get(name)
            # The shelf has a stored operand's copy. A mask is padded, and cut for each piece.
            is_copied = spec and spec.dtype != stack.dtype and not spec.stored
            size += stack.nbytes if is_copied or stack.dtype == "bool" else 0
        return size + max(
            [x.scratch_bytes for _, x in self.pieces], default=self.plan.scratch_bytes
        )


class Placement(NamedTuple):
    graph: Graph  # With its folds made.
    violations: tuple[Violation, ...]
    steps: Sequence[Step]  # One for each node, unless there are violations.
    links: Mapping[str, Link]  # Of the outputs, like the next. Violations may leave both empty.
    outputs: Mapping[str, TensorSpec]
    folds: Folds = ()


def place(planner: Planner, graph: Graph, inputs: Specs, max_result_bytes: int) -> Placement:
    """The quicker of each node on its own best engine, and all of them on one device.

    A device that loses at every single node may win at them all, since results then stay on it.
    """
    # A way is found when it is first needed, and only once for all engines.
    ways = iter(tee(ways_to_fold(graph, inputs), 1 + len(planner.engines)))

    def place_on(engine: str) -> Placement:
        """Violations must be of the steps as the caller wrote them, which are tried last."""
        for folds in next(ways):
            placement = _place_on(engine, planner, folded(graph, folds), inputs, max_result_bytes)
            if not placement.violations:
                break
        return placement._replace(folds=folds)

    best = place_on("auto")
    for engine in planner.engines if len(best.steps) > 1 and not best.violations else ():
        if engine.result_form and not engine.fault and _may_win(engine, best):
            other = place_on(engine.name)
            best = best if other.violations else min(best, other, key=_seconds)
    return best


def _may_win(engine: Engine, best: Placement) -> bool:
    free = Counter([step for step in best.steps if step.request.config.engine == "auto"])
    least = sum([count * engine.least_seconds(x.plan.problem) for x, count in free.items()])
    return bool(free) and least < _seconds(best)


def _seconds(placement: Placement) -> float:
    return sum([step.plan.seconds for step in placement.steps])


def _place_on(engine: str, planner: Planner, graph: Graph, inputs: Specs, limit: int) -> Placement:
    """`engine` is for the nodes that name none."""
    known = dict[Source, TensorSpec](inputs)
    steps, violations = [], []
    alike: dict[Hashable, tuple[Step, Mapping[str, TensorSpec]]] = {}
    for node, wires in zip(graph.nodes, graph.wires, strict=True):
        if (request := node.request(known)) is None:
            continue
        hurry.need()
        if not (found := alike.get(key := (id(node.config), request.specs, wires.linked))):
            resolution = resolve(request)
            try:
                step = _plan(engine, planner, request, wires.linked, resolution, limit)
            except InvalidRequestError as error:
                violations += within(node.field, error.violations)
                known |= {wires.results[name]: x for name, x in resolution.outputs.items()}
                continue
            found = alike[key] = step, _as_read_later(resolution.outputs, step.plan.kernel.engine)
        steps.append(found[0])
        for name, spec in found[1].items():
            known[wires.results[name]] = spec

    links = graph.links if all(link in known for link in graph.links.values()) else {}
    outputs = {name: known[link] for name, link in links.items()}
    if violations := violations or [*_check_size(outputs, limit)]:
        return Placement(graph, ranked(violations), (), links, outputs)
    return Placement(graph, (), _leaving_results(graph, steps), links, outputs)


def _as_read_later(results: Mapping[str, TensorSpec], engine: Engine) -> Mapping[str, TensorSpec]:
    """So that later nodes are not charged the upload of what is on their device."""
    if not (engine.result_form and "out" in results):
        return results
    return {"out": results["out"]._replace(forms=frozenset([engine.result_form]))}


def _plan(
    engine: str, planner: Planner, request: Request, linked: frozenset[str],
    resolution: Resolution, limit: int,
) -> Step:  # fmt: skip
    config, plan = request.config, None
    excess = [*_check_size(resolution.outputs, limit)]
    violations = [*resolution.violations, *excess]
    try:
        engine = engine if config.engine == "auto" else config.engine
        ways = planner.ways(resolution, config, engine)
        if resolution.problem and not excess:
            resolution, plan = planner.choose_among(ways)
    except InvalidRequestError as error:
        violations += map(resolution.rephrase, error.violations)
    if violations or not plan:
        raise InvalidRequestError(violations)
    return step_for(planner, request, linked, resolution, plan)


def step_for(
    planner: Planner,
    request: Request,
    linked: frozenset[str],
    resolution: Resolution,
    plan: AnyPlan,
) -> Step:
    """Pieces are remembered apart from their table, so that an append plans one new piece only."""
    problem, kernel = plan.problem, plan.kernel
    if problem.is_copy and not resolution.picked:  # Nothing runs.
        plan = replace(plan, terms=Terms(0.0, launch=HANDING_SECONDS * kernel.engine.hertz))
    is_empty = any(0 in spec.shape for spec in resolution.outputs.values())
    if problem.weights_axis != 0:
        return Step(request, linked, resolution, plan, (), is_empty)
    table, is_sharded, plans = (
        request.operands[problem.weights],
        kernel.engine.shards_weights,
        {problem.n: plan},
    )
    pieces = parts_of(table) if is_sharded else pieces_of(table, kernel.engine.piece_bytes)
    for count in {rows.length for rows in pieces} - {problem.n}:
        plans[count] = planner.choose(problem.piece(count, plan.prepares or is_sharded), (kernel,))
    planned = [(rows, plans[rows.length]) for rows in pieces]
    return Step(request, linked, resolution, plan, planned, is_empty)


def _leaving_results(graph: Graph, steps: list[Step]) -> list[Step]:
    """On the engine that made them, where a later step reads them there."""
    engines = [step.plan.kernel.engine for step in steps]
    read = {
        link.place
        for reader, engine in zip(graph.nodes, engines, strict=True)
        for _, link in reader.sources
        if isinstance(link, Link) and link.result == "out" and engines[link.place] is engine
    }
    return [step.staying if place in read else step for place, step in enumerate(steps)]


def _check_size(outputs: Mapping[str, TensorSpec], limit: int) -> Iterator[Violation]:
    # Empty axes count as 1: a result of shape [10⁹, 0] still takes 10⁹ brackets to write.
    size = sum([math.prod(filter(None, x.shape)) * DTYPES[x.dtype].size for x in outputs.values()])
    if size > limit:
        seen = " and ".join(f"{out.dtype} {list(out.shape)}" for out in outputs.values())
        message = f"the result, {seen}, takes {size} bytes; the limit is {limit}"
        yield Violation("out.too_large", "out", message)
