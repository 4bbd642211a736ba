"""From a decoded call to its named results, whatever protocol carried it."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from engines.chain import Chain
from engines.errors import InvalidRequestError
from engines.kernel import Plan
from engines.ops.request import Arrays
from engines.planner.choice import Verdict
from service.scheduling.budget import Reservation
from service.scheduling.merging import Merger, Share
from service.scheduling.scheduler import Judged, Scheduler
from service.store.store import Store, Tensor
from service.wire.call import Call


class Caller(Protocol):
    """Whoever waits for a result."""

    deadline: float  # On the clock of `time.perf_counter`.
    reservation: Reservation

    def while_wanted(self) -> AbstractAsyncContextManager[None]: ...


class Outcome(NamedTuple):
    results: Arrays
    plans: Sequence[Plan[Any, Any]]  # What ran: one for each step, or the merged product's.
    seconds: float  # Spent computing.
    merged: int  # The calls that shared the product, this one included.
    stored: Tensor | None  # What `store_as` made.


class Executor:
    def __init__(self, scheduler: Scheduler, store: Store) -> None:
        self.scheduler = scheduler
        self.store = store
        self._merger = Merger(scheduler)

    async def judge(self, call: Call, caller: Caller) -> Judged:
        """A call that arrives while the engines are being opened waits here."""
        if call.store_as is not None:
            self.store.check_writable(call.store_as, "store_as")
        if not self.scheduler.ready.is_set():
            async with caller.while_wanted():
                await self.scheduler.ready.wait()
        runtime, request = self.scheduler.runtime, call.request
        return (
            runtime.judge_chain(request) if isinstance(request, Chain) else runtime.judge(request)
        )

    async def accept(self, call: Call, caller: Caller) -> Judged:
        """Raises InvalidRequestError unless the call can be run."""
        verdict = await self.judge(call, caller)
        if verdict.violations:
            raise InvalidRequestError(verdict.violations)
        call.require_data()
        return verdict

    async def run(self, call: Call, verdict: Judged, caller: Caller) -> Outcome:
        """Compute a call that `accept` has let through."""
        caller.reservation.add(verdict.memory_bytes, "the result and scratch")
        if job := self.scheduler.run_inline(verdict, call.tensors, caller.deadline):
            share = Share(job.results, verdict, job.seconds)
        else:
            async with caller.while_wanted():
                share = await self._queue(call, verdict, caller)
        stored = None
        if call.store_as is not None:
            (result,) = share.results.values()
            stored = await asyncio.to_thread(self.store.put_array, call.store_as, result)
        return Outcome(share.results, share.verdict.chosen, share.seconds, share.merged, stored)

    async def _queue(self, call: Call, verdict: Judged, caller: Caller) -> Share:
        request, tensors = call.requests[0], call.tensors[0]
        if isinstance(verdict, Verdict) and (group := self._merger.group_of(request, tensors)):
            caller.reservation.add(request.operands["a"].nbytes, "a merged copy of a")
            return await self._merger.join(group, verdict, tensors)
        job = await self.scheduler.run(verdict, call.tensors, caller.deadline)
        return Share(job.results, verdict, job.seconds)
