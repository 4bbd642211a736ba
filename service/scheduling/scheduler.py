"""Owns the engines, and runs accepted requests on them: inline, or in their engine's lane."""

import asyncio
import gc
import logging
import time
from typing import Any, NamedTuple

from engines.job import Job, compile_plan
from engines.kernel import Phases, Plan
from engines.ops.request import Arrays
from engines.planner.choice import Verdict
from engines.runtime import Runtime
from service.scheduling.budget import Budget
from service.scheduling.lane import Lane, Steps
from service.settings import Settings

HOP_SECONDS = 100e-6  # About what it costs to wake a lane and be woken by it.
BENCHMARK_SECONDS = 10.0  # A benchmark starts no further run after this long.

log = logging.getLogger(__name__)


class Measurement(NamedTuple):
    """A benchmark's run of median duration."""

    seconds: float
    phases: Phases
    runs: int


class Scheduler:
    runtime: Runtime  # There once `ready` is set.

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.budget = Budget(settings.max_memory_bytes)
        self.ready = asyncio.Event()
        self._lanes: dict[str, Lane] = {}

    async def open(self) -> None:
        settings = self.settings
        max_result_bytes = min(settings.max_result_bytes, settings.max_memory_bytes)
        self.runtime = await asyncio.to_thread(
            Runtime.open, settings.engine_cache_dir, settings.threads, max_result_bytes
        )
        for engine in self.runtime.engines:
            if engine.available:
                self._lanes[engine.name] = Lane(engine.name)
            log.info("Engine %s: %s", engine.name, engine.reason or engine.device)
        gc.freeze()  # Or every full collection would walk the compiler's objects, mid-request.
        self.ready.set()
        log.info("Ready")

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
        if self.ready.is_set():
            self.runtime.close()

    def run_inline(self, verdict: Verdict, arrays: Arrays, deadline: float) -> Job | None:
        """Do the job on the event loop if that is quicker than handing it over; else None."""
        plan, _ = verdict.accepted()
        if plan.seconds > HOP_SECONDS or plan.program is None or not self._lane(plan).idle:
            return None
        job = self.runtime.start(verdict, arrays, deadline)
        job.finish()
        return job

    async def run(self, verdict: Verdict, arrays: Arrays, deadline: float) -> Job:
        plan, _ = verdict.accepted()
        await self.compile(plan)
        return await self._lane(plan).submit(self._steps(verdict, arrays, deadline), plan.seconds)

    async def measure(self, verdict: Verdict, arrays: Arrays, repeat: int) -> Measurement:
        """Time a plan that is already compiled."""
        plan, _ = verdict.accepted()
        steps = self._timed_steps(verdict, arrays, repeat)
        return await self._lane(plan).submit(steps, plan.seconds * (1 + repeat))

    async def compile(self, plan: Plan[Any, Any]) -> float:
        """Build the plan's code, holding up neither the loop nor a lane. Return the seconds."""
        if plan.program is not None:
            return 0.0
        started = time.perf_counter()
        await asyncio.to_thread(compile_plan, plan)
        return time.perf_counter() - started

    def _lane(self, plan: Plan[Any, Any]) -> Lane:
        return self._lanes[plan.kernel.engine.name]

    def _steps(self, verdict: Verdict, arrays: Arrays, deadline: float) -> Steps[Job]:
        job = self.runtime.start(verdict, arrays, deadline)
        job.step()
        while not job.done:
            yield
            job.step()
        return job

    def _timed_steps(self, verdict: Verdict, arrays: Arrays, repeat: int) -> Steps[Measurement]:
        runs: list[tuple[float, Phases]] = []
        stop = time.perf_counter() + BENCHMARK_SECONDS
        while not runs or (len(runs) <= repeat and time.perf_counter() < stop):
            job = yield from self._steps(verdict, arrays, float("inf"))
            runs.append((job.seconds, job.phases))
            del job  # So that the next run reuses its result's pages.
            yield
        warm = sorted(runs[1:] or runs)
        return Measurement(*warm[(len(warm) - 1) // 2], len(warm))
