"""The cheapest plan for one problem. Offers are priced from the lowest floor up."""

from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, cast

from engines import hurry
from engines.errors import InvalidRequestError
from engines.kernel import PLAN_BYTES, AnyPlan, Engine, Kernel
from engines.memo import Memo
from engines.ops.configs import Config, KernelInfo
from engines.ops.operation import Resolution
from engines.ops.problem import Problem
from engines.ops.rules import Violation, one_of, ranked

Kernels = tuple[Kernel[Any, Any], ...]
Way = tuple[Resolution, Kernels]

REMEMBERED_PLAN_BYTES = 8 << 20


class Survey(NamedTuple):
    """All that the kernels have to say of a problem."""

    plans: list[AnyPlan]  # The fewest seconds first.
    refusals: dict[Kernel[Any, Any], tuple[Violation, ...]]


class Planner:
    """It serves for as long as its engines stay as they are."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = tuple(engines)
        self._kernels: dict[Hashable, Kernels] = {}
        self._plans = Memo[AnyPlan](REMEMBERED_PLAN_BYTES)

    def kernels_for(self, op: str, engine: str, forced: KernelInfo | None = None) -> Kernels:
        """Those that a request allows. Raises InvalidRequestError."""
        key = op, engine, forced.name if forced else None
        if key not in self._kernels:
            self._kernels[key] = _allowed_kernels(self.engines, *key)
        return self._kernels[key]

    def ways(self, resolution: Resolution, config: Config, engine: str) -> list[Way]:
        """It and its equivalent, if any kernel is allowed for them. Raises InvalidRequestError."""
        ways, errors = [], []
        for each in filter(None, (resolution, resolution.equivalent)):
            try:
                family = each.problem.family if each.problem else config.op
                ways.append((each, self.kernels_for(family, engine, config.kernel)))
            except InvalidRequestError as error:
                errors.append(error)
        if not ways:
            raise errors[0]
        return ways

    def choose_among(self, ways: Sequence[Way]) -> tuple[Resolution, AnyPlan]:
        """Each must have a problem. If none has a plan, it raises the first one's error."""
        chosen, errors = [], []
        for resolution, kernels in ways:
            try:
                chosen.append((resolution, self.choose(cast(Problem, resolution.problem), kernels)))
            except InvalidRequestError as error:
                errors.append(error)
        if not chosen:
            raise errors[0]
        return min(chosen, key=lambda each: each[1].seconds)

    def choose(self, problem: Problem, kernels: Kernels) -> AnyPlan:
        """The first plan of `survey`, found without pricing most. Raises InvalidRequestError."""
        key = problem, kernels
        return self._plans.get(key) or self._plans.keep(key, _cheapest(*key), PLAN_BYTES)


def survey(problem: Problem, kernels: Kernels) -> Survey:
    plans: list[AnyPlan] = []
    refusals: dict[Kernel[Any, Any], tuple[Violation, ...]] = {}
    for kernel in kernels:
        hurry.need()
        if not (violations := ranked(kernel.validate(problem))):
            offered = [plan for offer in kernel.estimate(problem) for plan in offer.price()]
            plans += (matching := _as_forced(offered))
            violations = () if matching else (_no_such_tiles(offered),)
        refusals |= {kernel: violations} if violations else {}
    least = min((_handicap(plan.kernel.engine, problem) for plan in plans), default=None)
    plans = [plan for plan in plans if _handicap(plan.kernel.engine, problem) == least]
    return Survey(sorted(plans, key=lambda plan: plan.seconds), refusals)


def _cheapest(problem: Problem, kernels: Kernels) -> AnyPlan:
    handicaps = {engine: _handicap(engine, problem) for engine in {x.engine for x in kernels}}
    offers = [
        ((handicaps[kernel.engine], floor, place), price)
        for place, kernel in enumerate(kernels)
        for floor, price in kernel.estimate(problem)
    ]
    best: tuple[tuple[int, float, int], AnyPlan] | None = None
    for (handicap, floor, place), price in sorted(offers, key=itemgetter(0)):
        if best and (handicap, floor, place) > best[0]:
            break
        hurry.need()
        for plan in () if any(kernels[place].validate(problem)) else _as_forced(price()):
            if not best or (handicap, plan.seconds, place) < best[0]:
                best = (handicap, plan.seconds, place), plan
    if not best:  # An engine lists its most general kernel first, and that one's reasons say most.
        raise InvalidRequestError(survey(problem, kernels[:1]).refusals[kernels[0]])
    return best[1]


def _handicap(engine: Engine, problem: Problem) -> int:
    """An engine that has failed, or would read the weights from disk, is a last resort."""
    name = problem.weights
    is_too_large = name is not None and problem.inputs[name].stack.nbytes > engine.stored_room
    return 2 * bool(engine.fault) + is_too_large


def _allowed_kernels(engines: Sequence[Engine], op: str, engine: str, name: str | None) -> Kernels:
    allowed = [each for each in engines if engine.removesuffix(":0") in ("auto", each.name)]
    if not any(each.available for each in allowed):
        present = one_of(["auto", *(each.name for each in engines if each.available)])
        reason = allowed[0].reason if allowed else "this server has no such engine"
        message = f"engine {engine} is unavailable: {reason}; use {present}"
        raise InvalidRequestError([Violation("engine.unavailable", "engine", message)])

    kernels = [kernel for each in allowed for kernel in each.kernels if op in kernel.operations]
    if named := tuple(kernel for kernel in kernels if name in (None, kernel.name)):
        return named
    names = one_of(dict.fromkeys(kernel.name for kernel in kernels) or ["another engine"])
    message = f"engine {engine} has no {op} kernel {name}; use {names}"
    absent = (f" ({each.name} is unavailable: {each.reason})" for each in allowed if each.reason)
    raise InvalidRequestError(
        [Violation("kernel.unknown", "kernel.name", message + "".join(absent))]
    )


def _as_forced(plans: Sequence[AnyPlan]) -> Sequence[AnyPlan]:
    """A field that a kernel leaves unset has no bearing on it, as ACL's kernels ignore some."""
    if not (plans and (forced := plans[0].problem.context.kernel)):
        return plans
    wanted = _tile_fields(forced)
    return [x for x in plans if (own := _tile_fields(x.tiles)) | wanted == wanted | own]


def _no_such_tiles(plans: Sequence[AnyPlan]) -> Violation:
    forced = plans[0].problem.context.kernel
    choices = one_of(dict.fromkeys(_describe(plan.tiles) for plan in plans))
    message = f"{forced.name} has no tiles {_describe(forced)}; leave them out, or use {choices}"
    return Violation("kernel.tiles", "kernel", message)


def _tile_fields(info: KernelInfo) -> dict[str, object]:
    sides = {"lhs_info": info.lhs_info, "rhs_info": info.rhs_info}
    return {
        f"{side}.{name}": value
        for side, fields in sides.items()
        for name, value in fields
        if value is not None
    }


def _describe(info: KernelInfo) -> str:
    fields = _tile_fields(info).items()
    return "(" + ", ".join(f"{name} {str(value).lower()}" for name, value in fields) + ")"
