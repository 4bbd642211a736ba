"""A plan for each node of a graph. Validation and runs both read these, so they cannot disagree."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from engines import hurry
from engines.errors import InvalidRequestError
from engines.kernel import AnyPlan, Engine, Terms
from engines.operands.ranking import Ranking
from engines.operands.tensors import Rows, parts_of, pieces_of
from engines.ops.dtypes import DTYPES
from engines.ops.graph import Graph, Link, Node, Source, within
from engines.ops.operation import Resolution
from engines.ops.request import Request, Specs, TensorSpec
from engines.ops.rules import Violation, ranked
from engines.ops.table import resolve
from engines.planner.choice import Planner

HANDING_SECONDS = 3e-6  # Of a step whose result is its input.


class Step(NamedTuple):
    node: Node
    request: Request
    resolution: Resolution
    plan: AnyPlan
    pieces: Sequence[tuple[Rows, AnyPlan]] = ()  # Of a table, each with a plan of its own.
    is_empty: bool = False  # Whether it has no results to compute.

    @property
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
    violations: tuple[Violation, ...]
    steps: Sequence[Step]  # One for each node, unless there are violations.
    links: Mapping[str, Link]  # Of the outputs, like the next. Violations may leave both empty.
    outputs: Mapping[str, TensorSpec]


def place(planner: Planner, graph: Graph, inputs: Specs, max_result_bytes: int) -> Placement:
    """The quicker of each node on its own best engine, and all of them on one device.

    A device that loses at every single node may win at them all, since results then stay on it.
    """
    best = _place_on("auto", planner, graph, inputs, max_result_bytes)
    for engine in planner.engines if len(best.steps) > 1 and not best.violations else ():
        if engine.result_form and not engine.fault and _may_win(engine, best):
            other = _place_on(engine.name, planner, graph, inputs, max_result_bytes)
            best = best if other.violations else min(best, other, key=_seconds)
    return best


def _may_win(engine: Engine, best: Placement) -> bool:
    free = [step.plan.problem for step in best.steps if step.node.config.engine == "auto"]
    return bool(free) and sum(map(engine.least_seconds, free)) < _seconds(best)


def _seconds(placement: Placement) -> float:
    return sum([step.plan.seconds for step in placement.steps])


def _place_on(engine: str, planner: Planner, graph: Graph, inputs: Specs, limit: int) -> Placement:
    """`engine` is for the nodes that name none."""
    known = dict[Source, TensorSpec](inputs)
    steps, violations = [], []
    alike: dict[tuple[int, Specs], Step] = {}  # A model's layers share their configs and shapes.
    for place, node in enumerate(graph.nodes):
        if (request := node.request(known)) is None:
            continue
        hurry.need()
        earlier = alike.get(key := (id(node.config), request.specs))
        resolution, form = earlier.resolution if earlier else resolve(request), None
        try:
            step = alike[key] = earlier or _plan(engine, planner, node, request, resolution, limit)
            steps.append(Step(node, *step[1:]))
            form = step.plan.kernel.engine.result_form
        except InvalidRequestError as error:
            violations += within(node.field, error.violations)
        known |= {Link(place, name): spec for name, spec in resolution.outputs.items()}
        if form and Link(place) in known:  # So that later nodes are not charged its upload.
            known[Link(place)] = known[Link(place)]._replace(forms=frozenset([form]))

    last = len(graph.nodes) - 1
    links = dict(graph.outputs or ((x, Link(last, x)) for x in resolution.outputs if request))
    links = links if all(link in known for link in links.values()) else {}
    outputs = {name: known[link] for name, link in links.items()}
    if violations := violations or [*_check_size(outputs, limit)]:
        return Placement(ranked(violations), (), links, outputs)
    return Placement((), _leaving_results(steps), links, outputs)


def _plan(
    engine: str, planner: Planner, node: Node, request: Request, resolution: Resolution, limit: int
) -> Step:
    config, plan = node.config, None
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
    return step_for(planner, node, request, resolution, plan)


def step_for(
    planner: Planner, node: Node, request: Request, resolution: Resolution, plan: AnyPlan
) -> Step:
    """Pieces are remembered apart from their table, so that an append plans one new piece only."""
    problem, kernel = plan.problem, plan.kernel
    if problem.is_copy and not resolution.picked:  # Nothing runs.
        plan = replace(plan, terms=Terms(0.0, launch=HANDING_SECONDS * kernel.engine.hertz))
    is_empty = any(0 in spec.shape for spec in resolution.outputs.values())
    if problem.weights_axis != 0:
        return Step(node, request, resolution, plan, (), is_empty)
    table, is_sharded, plans = (
        request.operands[problem.weights],
        kernel.engine.shards_weights,
        {problem.n: plan},
    )
    pieces = parts_of(table) if is_sharded else pieces_of(table, kernel.engine.piece_bytes)
    for count in {rows.length for rows in pieces} - {problem.n}:
        plans[count] = planner.choose(problem.piece(count, plan.prepares or is_sharded), (kernel,))
    planned = [(rows, plans[rows.length]) for rows in pieces]
    return Step(node, request, resolution, plan, planned, is_empty)


def _leaving_results(steps: list[Step]) -> list[Step]:
    """On the engine that made them, where a later step reads them there."""
    read = {
        link.place
        for reader in steps[1:]
        for _, link in reader.node.sources
        if isinstance(link, Link) and link.result == "out"
        if steps[link.place].plan.kernel.engine is reader.plan.kernel.engine
    }
    for place in read:
        if len((step := steps[place]).pieces) < 2:  # Or else they are joined on the host.
            plan = step.plan.staying
            steps[place] = step._replace(
                plan=plan, pieces=[(rows, plan) for rows, _ in step.pieces]
            )
    return steps


def _check_size(outputs: Mapping[str, TensorSpec], limit: int) -> Iterator[Violation]:
    # Empty axes count as 1: a result of shape [10⁹, 0] still takes 10⁹ brackets to write.
    size = sum([math.prod(filter(None, x.shape)) * DTYPES[x.dtype].size for x in outputs.values()])
    if size > limit:
        seen = " and ".join(f"{out.dtype} {list(out.shape)}" for out in outputs.values())
        message = f"the result, {seen}, takes {size} bytes; the limit is {limit}"
        yield Violation("out.too_large", "out", message)
