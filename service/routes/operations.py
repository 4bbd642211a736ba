"""The four routes of every operation: run, validate, estimate and benchmark."""

import asyncio
import time
from typing import Any

from starlette.types import ASGIApp

from engines.errors import InvalidRequestError
from engines.kernel import Plan
from engines.ops.dtypes import DTYPES
from engines.ops.request import Request
from engines.ops.resolve import OPERATIONS
from engines.planner.choice import Refusal, Verdict
from engines.planner.probe import random_operands
from service.errors import HttpError, describe, json_response
from service.routes.exchange import Endpoint, Exchange, Handler
from service.scheduling.scheduler import Scheduler
from service.wire.call import BenchmarkOptions
from service.wire.forms import reply_form
from service.wire.reply import result_reply


async def run(exchange: Exchange) -> ASGIApp:
    call = await exchange.read()
    decoded = time.perf_counter()
    verdict = await exchange.judge(call)
    plan, _ = verdict.accepted()
    call.require_data()
    accept = exchange.headers.get(b"accept", b"")
    dtypes = [spec.dtype for spec in verdict.outputs.values()]
    media_type = reply_form(accept, exchange.form.media_type, *dtypes)
    exchange.reservation.add(verdict.memory_bytes, "the result and scratch")

    job = exchange.scheduler.run_inline(verdict, call.arrays, exchange.deadline)
    if job is None:
        async with exchange.while_wanted():
            job = await exchange.scheduler.run(verdict, call.arrays, exchange.deadline)
    seconds = {
        "decode": decoded - exchange.arrival,
        "queue": time.perf_counter() - decoded - job.seconds,
        "compute": job.seconds,
        "estimate": plan.seconds,
    }
    facts = {"engine": plan.kernel.engine.name, "kernel": plan.kernel.name}
    return result_reply(job.results, media_type, facts, seconds)


async def validate(exchange: Exchange) -> ASGIApp:
    try:
        verdict = await exchange.judge(await exchange.read())
    except InvalidRequestError as error:
        verdict = Verdict(error.violations)
    out = verdict.out and {"dtype": verdict.out.dtype, "shape": verdict.out.shape}
    violations = describe(verdict.violations)
    return json_response({"valid": not violations, "violations": violations, "out": out})


async def estimate(exchange: Exchange) -> ASGIApp:
    verdict = await exchange.judge(await exchange.read())
    chosen, _ = verdict.accepted()
    candidates = [*map(_candidate, verdict.plans), *map(_refused_candidate, verdict.refusals)]
    return json_response({"chosen": _candidate(chosen), "candidates": candidates})


async def benchmark(exchange: Exchange) -> ASGIApp:
    call, scheduler = await exchange.read(BenchmarkOptions), exchange.scheduler
    verdict = await exchange.judge(call)
    plan, out = verdict.accepted()
    # In a valid request, an operand of any other dtype is a `c` that is never read.
    specs = {name: spec for name, spec in call.request.specs if spec.dtype in DTYPES}
    size = sum(spec.nbytes for spec in specs.values())
    if size > (limit := scheduler.settings.max_body_bytes):
        message = f"the operands take {size} bytes; as in a request's body, the limit is {limit}"
        raise HttpError("body.too_large", message)
    exchange.reservation.add(size + out.nbytes + plan.scratch_bytes, "the operands and the result")

    async with exchange.while_wanted():
        compile_seconds = await scheduler.compile(plan)
        needed = Request.of(call.request.config, specs if out.nbytes else {})
        arrays = await asyncio.to_thread(random_operands, needed)
        seconds, phases, runs = await scheduler.measure(verdict, arrays, call.options.repeat)
    report = {
        "engine": plan.kernel.engine.name,
        "kernel": _tiles(plan),
        "threads": plan.threads,
        "repeat": runs,
        "estimate": plan.seconds,
        "seconds": {"compile": compile_seconds, **phases._asdict(), "total": seconds},
        "ops_per_second": plan.problem.operations / seconds if out.nbytes else 0.0,
    }
    return json_response(report)


HANDLERS: dict[str, Handler] = {
    "": run,
    "/validate": validate,
    "/estimate": estimate,
    "/benchmark": benchmark,
}


def endpoints(scheduler: Scheduler) -> dict[str, Endpoint]:
    """By path. All of them take POST."""
    return {
        f"/v1/{operation.op}{suffix}": Endpoint(scheduler, operation, handler)
        for operation in OPERATIONS
        for suffix, handler in HANDLERS.items()
    }


def _tiles(plan: Plan[Any, Any]) -> dict[str, Any]:
    return plan.tiles.model_dump(exclude_defaults=True)


def _candidate(plan: Plan[Any, Any]) -> dict[str, Any]:
    return {
        "engine": plan.kernel.engine.name,
        "kernel": plan.kernel.name,
        "tiles": _tiles(plan),
        "threads": plan.threads,
        "scratch_bytes": plan.scratch_bytes,
        "cycles": plan.cycles,
        "seconds": plan.seconds,
        "terms": plan.terms._asdict(),
    }


def _refused_candidate(refusal: Refusal) -> dict[str, Any]:
    kernel, violations = refusal
    return {"engine": kernel.engine.name, "kernel": kernel.name, "violations": describe(violations)}
