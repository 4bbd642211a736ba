"""From a decoded call to its named results, whatever protocol carried it."""

import asyncio
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Protocol

from engines.errors import DeviceError
from engines.execution.executable import Executable
from engines.execution.job import Job
from service.scheduling.budget import Reservation
from service.scheduling.groups import Group, Share
from service.scheduling.merging import Merger
from service.scheduling.outcome import Outcome
from service.scheduling.scheduler import (
    BRIEF_SECONDS,
    Listener,
    Scheduler,
    Start,
    Watcher,
    here_or_aside,
)
from service.store.conditions import Conditions
from service.store.manifest import Manifest
from service.store.snapshot import Snapshot
from service.store.store import Store, Witness
from service.store.threads import VERIFIERS, WRITERS
from service.telemetry.metrics import Metrics
from service.wire.call import Call

EARLY_SECONDS = 1.0  # Work that the CPU does within this does not wait for devices to open.


class Caller(Protocol):
    """Whoever waits for a result."""

    deadline: float  # On the clock of `time.perf_counter`.
    reservation: Reservation

    @property
    def snapshot(self) -> Snapshot | None:
        """Where the call's stored tensors came from, unless all of them are verified."""

    @property
    def watcher(self) -> Watcher | None:
        """Only a job has one."""

    @property
    def listener(self) -> Listener | None:
        """Only a caller whose result leaves early has one."""

    def while_wanted(self) -> AbstractAsyncContextManager[None]: ...


class Executor:
    def __init__(self, scheduler: Scheduler, store: Store, metrics: Metrics) -> None:
        self.scheduler = scheduler
        self.store = store
        self.count_work = metrics.count_work
        self.merger = Merger(scheduler)

    async def plan(
        self, call: Call, caller: Caller, awaited: asyncio.Event | None = None
    ) -> Executable:
        """A call that arrives while the engines are being opened waits here, by default for all."""
        if call.store_as is not None:
            self.store.check_writable(call.store_as, "store_as")
        if not (awaited := awaited or self.scheduler.ready).is_set():
            async with caller.while_wanted():
                await awaited.wait()
        return await here_or_aside(self.scheduler.runtime.plan, call.graph, call.specs)

    async def accept(self, call: Call, caller: Caller) -> Executable:
        """Raises InvalidRequestError unless the call can be run."""
        is_early = not self.scheduler.ready.is_set()
        executable = await self.plan(call, caller, self.scheduler.serving)
        if is_early and (executable.violations or executable.seconds > EARLY_SECONDS):
            executable = await self.plan(call, caller)
        executable.check()
        call.require_data()
        self.scheduler.check_size(executable)
        return executable

    async def run(self, call: Call, executable: Executable, caller: Caller) -> Outcome:
        """Compute a call that `accept` has let through."""
        caller.reservation.add(executable.memory_bytes, "the result and scratch")
        if (snapshot := caller.snapshot) and snapshot.unverified:
            outcome = await self._compute_while_verifying(call, executable, caller, snapshot)
        else:
            outcome = await self._compute_anywhere(call, executable, caller)
        self.count_work(outcome)
        return outcome

    def merge(self, group: Group, share: Share, start: Start) -> asyncio.Future[Outcome | None]:
        """Admit a call to its group. See `Merger.join`."""
        self.scheduler.admit(share.executable, other_wait=self.merger.wait(group))
        return self.merger.join(group, share, start)

    async def store_result(
        self, name: str, outcome: Outcome, conditions: Conditions, witness: Witness | None = None
    ) -> Manifest:
        (result,) = outcome.results.values()
        return await WRITERS.run(self.store.put_array, name, result, conditions, witness)

    async def _compute_while_verifying(
        self, call: Call, executable: Executable, caller: Caller, snapshot: Snapshot
    ) -> Outcome:
        """A table's first query waits for the disk once, and its result for the checksums."""
        verification = VERIFIERS.run(snapshot.verify)
        try:
            outcome = await self._compute_anywhere(call, executable, caller)
            async with caller.while_wanted():
                await verification
        finally:
            verification.cancel()
        return outcome

    async def _compute_anywhere(
        self, call: Call, executable: Executable, caller: Caller
    ) -> Outcome:
        """An engine that fails is set aside, so the next plans are for another if it may.

        That can also happen between a call's planning and its turn.
        """
        for _ in self.scheduler.runtime.engines:
            with suppress(DeviceError):
                if not any(engine.fault for engine in executable.engines):
                    return await self._compute(call, executable, caller)
            failed, executable = executable, await self.accept(call, caller)
            self.scheduler.faults.check(executable.engines)
            freed = 0 if caller.listener else failed.memory_bytes  # Its result may be leaving.
            more = max(executable.memory_bytes - freed, 0)
            caller.reservation.add(more, "another engine's scratch")
        return await self._compute(call, executable, caller)

    async def _compute(self, call: Call, executable: Executable, caller: Caller) -> Outcome:
        scheduler, begin = self.scheduler, partial(Job.start, executable, call.graph, call.inputs)
        start = partial(begin, caller.deadline)
        job = scheduler.run_inline(executable, start)
        if not job and executable.seconds <= BRIEF_SECONDS and await _is_alone(caller):
            job = scheduler.run_inline(executable, start, is_alone=True)
        if job:
            return Outcome(job.results, executable, job.seconds)
        async with caller.while_wanted():
            if caller.watcher:  # A job waits as long as it takes, and has its own progress.
                scheduler.faults.check(executable.engines)
            elif joining := self.merger.joining(executable, call.graph, call.inputs, call.attached):
                group, share = joining
                caller.reservation.add(group.nbytes(share), "a merged copy of the operands")
                if outcome := await self.merge(group, share, begin):
                    return outcome
            else:
                scheduler.admit(executable)
            job = await scheduler.run(executable, start, caller.watcher, caller.listener)
        return Outcome(job.results, executable, job.seconds)


async def _is_alone(caller: Caller) -> bool:
    """Requests that came with it are first given a turn. One that may read the disk never is."""
    if caller.watcher or (caller.snapshot and caller.snapshot.unverified):
        return False
    await asyncio.sleep(0)
    return caller.reservation.held == caller.reservation.budget.held
