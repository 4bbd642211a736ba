"""Runs the folder's open jobs, one at a time and the oldest first."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial

from engines.errors import DeadlineError
from engines.execution import job as execution
from engines.ops.request import Arrays
from service.errors import HttpError, problem, shortage
from service.execution import Executor
from service.jobs.folder import JobFolder
from service.jobs.record import Job, Record, new_id
from service.scheduling.budget import Reservation
from service.store.conditions import Conditions
from service.store.folder import Receipt
from service.store.manifest import Manifest
from service.store.store import Tensor
from service.store.threads import VERIFIERS
from service.telemetry.logs import request_id
from service.telemetry.metrics import Metrics
from service.wire.body import Message
from service.wire.decoders import decode

TICK_SECONDS = 0.25  # Between reports of progress, which also notice a cancellation.
SCAN_SECONDS = 2  # Between looks for jobs that another server took in, or left behind.
MAX_CRASHES = 5  # A job that kills its server must not keep it down.

log = logging.getLogger(__name__)


class _Attempt:
    """Stands in for the caller."""

    snapshot = None  # A job's tensors are verified as they are loaded.
    listener = None

    def __init__(self, reservation: Reservation) -> None:
        self.reservation, self.deadline = reservation, math.inf
        self.work: execution.Job | None = None

    def watcher(self, work: execution.Job) -> None:
        self.work = work

    @asynccontextmanager
    async def while_wanted(self) -> AsyncIterator[None]:
        yield  # Its task is cancelled instead.


class Jobs:
    def __init__(self, executor: Executor, metrics: Metrics) -> None:
        self.folder = JobFolder(executor.store)
        self.store, self.settings = executor.store, executor.scheduler.settings
        self._executor, self._metrics = executor, metrics
        self._added = asyncio.Event()
        self._saving = 0
        metrics.count_open_jobs = lambda: len(self.folder.open_ids())

    async def add(
        self, op: str, request_type: str, conditions: Conditions, message: Message,
        tensors: Iterable[Tensor],
    ) -> Job:  # fmt: skip
        """Return once the job is safe on disk."""
        record = Record(
            job=Job(id=new_id(), op=op), request_type=request_type, conditions=conditions
        )
        self._saving += 1
        try:
            others = self._saving - 1 + len(await asyncio.to_thread(self.folder.open_ids))
            if others >= (limit := self.settings.max_jobs):
                text = f"{others} jobs are open, and the limit is {limit}; try again"
                wait = sum(lane.wait() for lane in self._executor.scheduler.lanes.values())
                raise HttpError("server.busy", text, wait=wait)
            await asyncio.to_thread(self.folder.add, record, message, tensors)
        finally:
            self._saving -= 1
        self._added.set()
        return record.job

    async def serve(self) -> None:
        await self._executor.scheduler.ready.wait()
        while not self.settings.read_only:
            self._added.clear()
            with _tried_again():
                for job in await asyncio.to_thread(self.folder.open_ids):
                    request_id.set(job)
                    with _tried_again():
                        await self._take_up(job)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._added.wait(), SCAN_SECONDS)

    async def _take_up(self, job: str) -> None:
        self.folder.read(job)  # One that is known to be damaged is not claimed.
        with self.folder.claim(job) as crashes:
            if crashes is not None:
                ended = await self._see_through(self.folder.read(job), crashes)
                self._metrics.ended_jobs[ended.job.state,] += 1
                log.debug("The job is %s", ended.job.state)

    async def _see_through(self, record: Record, crashes: int) -> Record:
        if record.stored:  # Its server died between storing the result and ending it.
            return await asyncio.to_thread(self.folder.end, record)
        with Reservation(self._executor.scheduler.budget) as reservation:
            try:
                if crashes >= MAX_CRASHES:
                    raise HttpError("job.crashed", f"{crashes} servers died while they ran the job")
                ended, results = await self._supervise(record, _Attempt(reservation))
                return await asyncio.to_thread(self.folder.end, ended, results)
            except Exception as error:
                if not self.folder.is_open(record.job.id):
                    return record.now("cancelled")
                if _may_pass(error):
                    raise
                failed = record.now("failed", error=problem(error).content)
                return await asyncio.to_thread(self.folder.end, failed)

    async def _supervise(self, record: Record, attempt: _Attempt) -> tuple[Record, Arrays | None]:
        job, task = record.job.id, asyncio.create_task(self._compute(record, attempt))
        try:
            while not (await asyncio.wait([task], timeout=TICK_SECONDS))[0]:
                if not self.folder.is_open(job):
                    return record.now("cancelled"), None
                if time.perf_counter() > attempt.deadline:
                    raise DeadlineError("timeout_ms passed before the result was complete")
                progress = attempt.work.progress if attempt.work else 0
                await asyncio.to_thread(self.folder.report, job, progress)
        finally:
            task.cancel()
        return task.result()

    async def _compute(self, record: Record, attempt: _Attempt) -> tuple[Record, Arrays | None]:
        job, executor = record.job, self._executor
        written = await asyncio.to_thread(self.folder.write_times, job.id)
        call = await VERIFIERS.run(self.folder.load, record, partial(decode, job.op))
        created = time.perf_counter() - (time.time() - job.created.timestamp())
        attempt.deadline = created + (call.timeout_ms or math.inf) / 1000
        while True:
            try:
                outcome = await executor.run(call, await executor.accept(call, attempt), attempt)
                break
            except HttpError as error:
                if error.code != "server.full":
                    raise
            attempt.reservation.release()
            await asyncio.sleep(TICK_SECONDS)
        if written != await asyncio.to_thread(self.folder.write_times, job.id):
            raise HttpError("job.damaged", "a file was altered under the job, so it starts again")
        seconds = outcome.phases(0, time.perf_counter() - created)
        ending = {"facts": outcome.facts, "seconds": seconds}
        done = record.now("done", progress=1).model_copy(update=ending)
        if call.store_as is None:
            return done, outcome.results

        def witness(version: Manifest) -> AbstractContextManager[Receipt]:
            return self.folder.storing(done.model_copy(update={"stored": version.describe()}))

        await executor.store_result(call.store_as, outcome, record.conditions, witness)
        return done, None  # Ending takes the description from the receipt.


def _may_pass(error: Exception) -> bool:
    """Whether the job should wait for another try. Failing it would delete its request.

    A result that memory cannot hold is the exception: it would be computed again and again.
    """
    if isinstance(error, HttpError):
        return error.code == "job.damaged"
    return shortage(error) is not None and not isinstance(error, MemoryError)


@contextmanager
def _tried_again() -> Iterator[None]:
    """A job that cannot be read, or whose end finds no room, stays open for the next scan."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, HttpError | OSError) or shortage(error)):
            log.exception("A job could not be run")
