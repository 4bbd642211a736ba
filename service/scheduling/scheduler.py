"""Holds the engines, and runs accepted requests on them: inline, or in their engine's lane."""

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar, cast

from engines import hurry
from engines.errors import DeviceError
from engines.execution.executable import Executable
from engines.execution.job import Job
from engines.kernel import Engine, Phases
from engines.runtime import Runtime
from service.errors import HttpError
from service.scheduling.budget import Budget
from service.scheduling.faults import Faults
from service.scheduling.lane import Lane, Steps
from service.settings import Settings

T = TypeVar("T")
Turns = Generator[Lane, None, T]  # Between windows, it yields the lane of the next one.
Start = Callable[[], Job]
Watcher = Callable[[Job], None]  # Is shown the job when it starts, on a lane's thread.
Listener = Callable[[Executable, Job], None]  # Is shown it there between its turns.

HOP_SECONDS = 100e-6  # About what it costs to wake a lane and be woken by it.
BRIEF_SECONDS = 2e-3  # That the event loop may spend on planning, compiling or launching.
BENCHMARK_SECONDS = 10.0  # A benchmark starts no further run after this long.

log = logging.getLogger(__name__)


class Measurement(NamedTuple):
    """A benchmark's run of median duration."""

    seconds: float
    phases: Phases
    runs: int


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.budget = Budget(settings.max_memory_bytes, self._soonest_end)
        self.runtime = Runtime([], min(settings.max_result_bytes, settings.max_memory_bytes))
        self.faults = Faults(self.runtime, settings.device_retry_seconds)
        self.serving, self.ready = asyncio.Event(), asyncio.Event()  # On the CPU; on all engines.
        self.lanes: dict[str, Lane] = {}
        self._under_way: dict[int, tuple[Executable, list[Job]]] = {}
        self.runs = 0  # Counts those that have begun, for whoever waits for a quiet moment.

    @property
    def is_busy(self) -> bool:
        return self.budget.held > 0

    def add(self, engine: Engine) -> None:
        if engine.available:
            self.lanes[engine.name] = Lane(engine.name)
        self.runtime.add(engine)
        log.info("Engine %s: %s", engine.name, engine.reason or engine.device)

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.close()
        self.faults.close()
        self.runtime.close()

    def check_size(self, executable: Executable) -> None:
        if (seconds := executable.seconds) > (limit := self.settings.max_work_seconds):
            message = (
                f"the work is estimated at {seconds:.3g} s; the limit is {limit:g}, so split it"
            )
            raise HttpError("work.too_large", message)

    def admit(self, executable: Executable, runs: int = 1, other_wait: float = 0) -> None:
        """Refuse work that could not run now, or would wait too long."""
        self.faults.check(executable.engines)
        seconds, limit = runs * executable.seconds, self.settings.max_queue_seconds
        wait = other_wait + max([self.lanes[x.name].wait(seconds) for x in executable.engines])
        if wait > limit:
            message = (
                f"the request would wait about {wait:.3g} s, and the limit is {limit:g}; "
                "try again, or send it as a job with Prefer: respond-async"
            )
            raise HttpError("server.busy", message, wait=wait - limit)

    def _soonest_end(self) -> float:
        """Half of the shortest backlog: by then a good part of its memory is free."""
        return min([lane.wait() / 2 for lane in self.lanes.values() if not lane.idle], default=0)

    def run_inline(
        self, executable: Executable, start: Start, is_alone: bool = False
    ) -> Job | None:
        """Do the work on the event loop if that is quicker than handing it over; else None.

        If its request `is_alone`, the loop has nothing better to do, and may take longer over it.
        """
        most = min(HOP_SECONDS + executable.python_seconds, BRIEF_SECONDS)
        most = BRIEF_SECONDS if is_alone else most
        if executable.seconds > most or not executable.is_warm:
            return None
        for engine in executable.engines:
            if not self.lanes[engine.name].idle:
                return None
        self.runs += 1
        try:
            job = hurry.within(BRIEF_SECONDS, start)
            job.finish()
        except hurry.NoTimeError:
            return None
        except DeviceError as error:
            self.faults.note(executable.engines, error)
            raise
        return job

    async def run(
        self, executable: Executable, start: Start, watcher: Watcher | None = None,
        listener: Listener | None = None,
    ) -> Job:  # fmt: skip
        await self.compile(executable)
        begun: list[Job] = []
        self._under_way[id(begun)] = executable, begun
        between = partial(listener, executable) if listener else None
        turns = self._turns(start, watcher, begun.append, between=between)
        try:
            return await self._in_lanes(executable, turns, 1)
        finally:
            del self._under_way[id(begun)]

    def operations_under_way(self) -> float:
        """The arithmetic that unfinished work has done."""
        return sum(
            job.progress * operations
            for executable, begun in self._under_way.values()
            for job in begun
            for _, operations in executable.by_kernel.values()
        )

    async def measure(self, executable: Executable, start: Start, repeat: int) -> Measurement:
        """Time one that is already compiled."""
        turns = self._timed_turns(executable, start, repeat)
        return await self._in_lanes(executable, turns, runs=1 + repeat)

    async def compile(self, executable: Executable) -> float:
        """Build its code, holding up neither the loop nor a lane. Return the seconds."""
        if executable.compiled:
            return 0.0
        started = time.perf_counter()
        try:
            await here_or_aside(executable.compile)
        except DeviceError as error:
            self.faults.note(executable.engines, error)
            raise
        return time.perf_counter() - started

    async def _in_lanes(self, executable: Executable, turns: Turns[T], runs: int) -> T:
        """Work comes back to the event loop only to change its engine."""
        self.runs += 1
        outcome: T | Lane = self.lanes[executable.engines[0].name]
        try:
            while isinstance(lane := outcome, Lane):
                outcome = await lane.submit(_while_in(lane, turns), runs * executable.seconds)
        except DeviceError as error:
            self.faults.note(executable.engines, error)
            raise
        return lane

    def _turns(
        self, start: Start, *watchers: Watcher | None, between: Watcher | None = None
    ) -> Turns[Job]:
        job = start()
        for watcher in filter(None, watchers):
            watcher(job)
        job.advance()
        while not job.done:
            if between:
                between(job)
            yield self.lanes[job.engine.name]
            job.advance()
        return job

    def _timed_turns(self, executable: Executable, start: Start, repeat: int) -> Turns[Measurement]:
        runs: list[tuple[float, Phases]] = []
        stop = time.perf_counter() + BENCHMARK_SECONDS
        while not runs or (len(runs) <= repeat and time.perf_counter() < stop):
            job = yield from self._turns(start)
            runs.append((job.seconds, job.phases))
            del job  # So that the next run reuses its result's pages.
            yield self.lanes[executable.engines[0].name]
        warm = sorted(runs[1:] or runs)
        return Measurement(*warm[(len(warm) - 1) // 2], len(warm))


async def here_or_aside(function: Callable[..., T], *arguments: object) -> T:
    """Plan or compile on the event loop, and go on on a thread if that turns out to take long."""
    with suppress(hurry.NoTimeError):
        return hurry.within(BRIEF_SECONDS, function, *arguments)
    return await asyncio.to_thread(function, *arguments)


def _while_in(lane: Lane, turns: Turns[T]) -> Steps[T | Lane]:
    """End with the outcome, or with another lane that the next window belongs in."""
    try:
        while (wanted := next(turns)) is lane:
            yield
    except StopIteration as stop:
        return cast(T, stop.value)
    return wanted
