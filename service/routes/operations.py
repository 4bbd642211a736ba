"""The four routes of every operation, and of chains: run, validate, estimate and benchmark."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from starlette.types import ASGIApp

from engines.calibration.timing import random_array
from engines.errors import InvalidRequestError
from engines.execution.executable import Executable
from engines.execution.job import Job
from engines.kernel import AnyPlan, Packer
from engines.ops.dtypes import ALL_DTYPES, Array
from engines.ops.request import TensorSpec
from engines.ops.rules import Violation
from engines.ops.table import resolve
from engines.planner.choice import Planner, survey
from engines.planner.placement import Step
from service.errors import CODES, HttpError, describe, json_response
from service.execution import Executor
from service.jobs.runner import Jobs
from service.routes.early import EarlyReply, may_leave_early
from service.routes.exchange import Endpoint, Exchange
from service.routes.jobs import submit
from service.routes.repeats import Repeats
from service.scheduling.scheduler import here_or_aside
from service.store.threads import VERIFIERS
from service.wire import safetensors
from service.wire.call import BenchmarkOptions, Call
from service.wire.decoders import ROUTES
from service.wire.forms import reply_form
from service.wire.reply import result_reply, stored_reply


async def run(jobs: Jobs, repeats: Repeats, op: str, exchange: Exchange) -> ASGIApp:
    if exchange.prefers(b"respond-async"):
        return await submit(jobs, op, exchange)
    call = await exchange.read(op)
    decoded = time.perf_counter()
    executable = await exchange.executor.accept(call, exchange)
    if (name := call.store_as) is not None:
        conditions = exchange.conditions_for(name)
        outcome = await exchange.executor.run(call, executable, exchange)
        stored = await exchange.executor.store_result(name, outcome, conditions)
        return stored_reply(stored.describe(), outcome.facts, exchange.timed(outcome, decoded))

    dtypes = [spec.dtype for spec in executable.outputs.values()]
    media_type = reply_form(exchange.headers.get(b"accept", b""), exchange.form.media_type, *dtypes)
    if may_leave_early(exchange, executable, media_type):
        return await EarlyReply(exchange, media_type, decoded).run(call, executable)
    outcome = await exchange.executor.run(call, executable, exchange)
    if exchange.form.media_type == safetensors.MEDIA_TYPE:
        repeats.remember(exchange.scope, call, media_type)
    return result_reply(
        outcome.results, media_type, outcome.facts, exchange.timed(outcome, decoded)
    )


async def validate(op: str, exchange: Exchange) -> ASGIApp:
    try:
        executable = await exchange.executor.plan(await exchange.read(op), exchange)
    except InvalidRequestError as error:
        return _validation(error.violations, {})
    except HttpError as error:
        if CODES[error.code].status != 422:
            raise
        return _validation([error], {})
    return _validation(executable.violations, executable.outputs)


def _validation(
    violations: Sequence[Violation | HttpError], specs: Mapping[str, TensorSpec]
) -> ASGIApp:
    outputs = {name: {"dtype": x.dtype, "shape": x.shape} for name, x in specs.items()}
    report = {
        "valid": not violations,
        "violations": describe(violations),
        "out": next(iter(outputs.values()), None),
        "outputs": outputs,
    }
    return json_response(report)


async def estimate(op: str, exchange: Exchange) -> ASGIApp:
    call, executor = await exchange.read(op), exchange.executor
    (executable := await executor.plan(call, exchange)).check()
    planner = executor.scheduler.runtime.planner
    choices = await here_or_aside(lambda: [_choice(planner, step) for step in executable.steps])
    return json_response(call.report(choices, {"seconds": executable.seconds}))


async def benchmark(op: str, exchange: Exchange) -> ASGIApp:
    call, scheduler = await exchange.read(op, BenchmarkOptions), exchange.executor.scheduler
    (executable := await exchange.executor.plan(call, exchange)).check()
    steps, made_up = [x for x in executable.steps if not x.is_empty], _made_up(call)
    size = sum(spec.nbytes for spec in made_up.values())
    if size > (limit := scheduler.settings.max_body_bytes):
        message = f"the operands take {size} bytes; as in a request's body, the limit is {limit}"
        raise HttpError("body.too_large", message)
    scheduler.check_size(executable)
    scheduler.admit(executable, runs=2)
    exchange.reservation.add(size + executable.memory_bytes, "the operands and the result")

    async with exchange.while_wanted():
        await VERIFIERS.run(exchange.snapshot.verify)
        compile_seconds = await scheduler.compile(executable)
        arrays = await asyncio.to_thread(_random_inputs, made_up, executable)
        # Stored tensors are the real ones, so that their prepared forms are what is timed.
        start = partial(Job.start, executable, call.graph, {**call.inputs, **arrays}, timed=True)
        seconds, phases, runs = await scheduler.measure(executable, start, call.options.repeat)
    operations = sum(step.plan.problem.operations for step in steps)
    report = call.report([_what_ran(plan) for plan in executable.plans], {}) | {
        "engine": executable.engine_names,
        "repeat": runs,
        "estimate": executable.seconds,
        "seconds": {"compile": compile_seconds, **phases._asdict(), "total": seconds},
        "ops_per_second": operations / seconds if operations else 0.0,
    }
    return json_response(report)


def endpoints(executor: Executor, jobs: Jobs, repeats: Repeats) -> dict[str, Endpoint]:
    """By path. All of them take POST."""
    handlers: dict[str, Callable[[str, Exchange], Awaitable[ASGIApp]]] = {
        "": partial(run, jobs, repeats),
        "/validate": validate,
        "/estimate": estimate,
        "/benchmark": benchmark,
    }
    return {
        f"/v1/{op}{suffix}": Endpoint(executor, partial(handler, op))
        for op in ROUTES
        for suffix, handler in handlers.items()
    }


def _made_up(call: Call) -> dict[Any, TensorSpec]:
    # In a valid request, an input of any other dtype is one that is never read.
    return {name: x for name, x in call.specs if x.dtype in ALL_DTYPES and not x.stored}


def _random_inputs(specs: Mapping[Any, TensorSpec], executable: Executable) -> dict[Any, Array]:
    """Those that any step reads."""
    placed = zip(executable.steps, executable.graph.nodes, strict=True)
    steps = [(step, node.sources) for step, node in placed if not step.is_empty]
    read = {source for _, sources in steps for _, source in sources}
    arrays = {name: random_array(spec) for name, spec in specs.items() if name in read}
    for step, sources in steps:
        for name, source in sources:
            if source in arrays and (limit := step.resolution.limits.get(name)):
                arrays[source][...] = arrays[source].astype(np.int64) % limit
    return arrays


def _tiles(plan: AnyPlan) -> dict[str, Any]:
    return plan.tiles.model_dump(exclude_defaults=True)


def _what_ran(plan: AnyPlan) -> dict[str, Any]:
    engine, threads = plan.kernel.engine.name, plan.threads
    return {"engine": engine, "kernel": _tiles(plan), "threads": threads, "estimate": plan.seconds}


def _choice(planner: Planner, step: Step) -> dict[str, Any]:
    config, rephrase = step.request.config, step.resolution.rephrase
    ways = planner.ways(resolve(step.request), config, config.engine)
    surveys = [survey(way.problem, kernels) for way, kernels in ways if way.problem]
    plans = sorted([plan for each in surveys for plan in each.plans], key=attrgetter("seconds"))
    refusals = {x: why for each in surveys for x, why in each.refusals.items()}
    refusals = {x: why for x, why in refusals.items() if all(x is not y.kernel for y in plans)}
    refused = [
        {"engine": x.engine.name, "kernel": x.name, "violations": describe([*map(rephrase, why)])}
        for x, why in refusals.items()
    ]
    return {"chosen": _candidate(step.plan), "candidates": [*map(_candidate, plans), *refused]}


def _candidate(plan: AnyPlan) -> dict[str, Any]:
    return {
        "engine": plan.kernel.engine.name,
        "kernel": plan.kernel.name,
        "tiles": _tiles(plan),
        "threads": plan.threads,
        "scratch_bytes": plan.scratch_bytes,
        "cycles": plan.cycles,
        "seconds": plan.seconds,
        "terms": plan.terms._asdict(),
        "packed": _packed(plan),
    }


def _packed(plan: AnyPlan) -> dict[str, Any] | None:
    if not isinstance(plan.kernel, Packer):
        return None
    return {name: tiling._asdict() for name, tiling in plan.kernel.tilings(plan).items()}
