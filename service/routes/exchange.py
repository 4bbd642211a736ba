"""One request to an operation's route, from its headers to its reply."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from engines.errors import DeadlineError, InvalidRequestError
from engines.ops.configs import Frozen
from service.errors import HttpError, problem
from service.execution import Executor
from service.scheduling.budget import Reservation
from service.scheduling.outcome import Outcome
from service.scheduling.scheduler import Listener
from service.store.conditions import Conditions
from service.store.snapshot import Snapshot
from service.store.threads import VERIFIERS
from service.telemetry.observation import HUNG_UP, PHASES
from service.wire.body import INLINE_TEXT_BYTES, Body, Message, arrived
from service.wire.call import Call
from service.wire.connection import CONNECTION, HEADERS
from service.wire.decoders import decode
from service.wire.forms import Form, request_form

MAX_TIMEOUT_SECONDS = 1e6  # Any longer, and the event loop's timers overflow.


class Exchange:
    form: Form
    watcher = None
    listener: Listener | None = None

    def __init__(
        self, executor: Executor, scope: Scope, receive: Receive, reservation: Reservation
    ) -> None:
        self.arrival = time.perf_counter()
        self.deadline = math.inf
        self.headers: dict[bytes, bytes] = scope[HEADERS]
        self.executor = executor
        self.reservation = reservation
        self.scope = scope
        self.snapshot = Snapshot(executor.store)
        self._receive = receive

    async def open_body(self) -> Body:
        limit = self.executor.scheduler.settings.max_body_bytes
        return await Body.open(self.scope, self._receive, limit, self.reservation)

    async def read_message(self) -> Message:
        self.form = request_form(self.headers)
        limit = self.executor.scheduler.settings.max_body_bytes
        if (body := arrived(self.scope, limit, self.reservation)) is not None:
            return self.form.parse(body, self.reservation)
        return await self.form.read(await self.open_body(), self.reservation)

    async def decode(self, op: str, message: Message, options: type[Frozen] | None = None) -> Call:
        """A call, or its refusal, stands only once its tensors prove to be of one moment."""
        snapshot, is_long = self.snapshot, len(message.document or b"") > INLINE_TEXT_BYTES
        given = op, message, snapshot.get, options
        while True:
            try:
                call = await asyncio.to_thread(decode, *given) if is_long else decode(*given)
            except (HttpError, InvalidRequestError):
                if snapshot.is_settled or await VERIFIERS.run(snapshot.settle):
                    raise
            else:
                if snapshot.is_settled or await VERIFIERS.run(snapshot.settle):
                    break
        if call.timeout_ms:
            self.deadline = self.arrival + call.timeout_ms / 1000
        return call

    async def read(self, op: str, options: type[Frozen] | None = None) -> Call:
        return await self.decode(op, await self.read_message(), options)

    def prefers(self, preference: bytes) -> bool:
        return b"prefer" in self.headers and self.lists(b"prefer", preference)

    def lists(self, header: bytes, token: bytes) -> bool:
        """Whether any header of that name has it among its items, with or without parameters."""
        values = (value for name, value in self.scope["headers"] if name == header)
        items = b",".join(values).lower().split(b",")
        return any(item.partition(b";")[0].strip() == token for item in items)

    def conditions_for(self, name: str) -> Conditions:
        """Those on the tensor that `store_as` names. They hold now, and must at its commit."""
        conditions = Conditions.of(self.scope["headers"])
        self.executor.store.check_conditions(name, conditions)
        return conditions

    def timed(self, outcome: Outcome, decoded: float) -> dict[str, float]:
        """The seconds of each phase, for a call that was decoded at that time."""
        phases = outcome.phases(decoded - self.arrival, time.perf_counter() - decoded)
        self.scope[PHASES] = phases
        return phases

    @asynccontextmanager
    async def while_wanted(self) -> AsyncIterator[None]:
        """Cancel the block when the deadline passes or the caller hangs up."""
        left = self.deadline - time.perf_counter()
        on_hang_up = self.scope[CONNECTION].on_hang_up
        try:
            async with asyncio.timeout(left if left < MAX_TIMEOUT_SECONDS else None) as timeout:
                on_hang_up(partial(self._give_up, timeout))
                try:
                    yield
                finally:
                    on_hang_up(None)
        except TimeoutError:
            raise DeadlineError("timeout_ms passed before the result was complete") from None

    def _give_up(self, timeout: asyncio.Timeout) -> None:
        self.scope[HUNG_UP] = True
        if not timeout.expired():
            timeout.reschedule(0)


Handler = Callable[[Exchange], Awaitable[ASGIApp]]


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A plain ASGI application: a framework's layers would cost more than a small product does."""

    executor: Executor
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Reservation(self.executor.scheduler.budget) as reservation:
            try:
                reply = await self.handler(Exchange(self.executor, scope, receive, reservation))
            except Exception as error:
                reply = problem(error)
            await reply(scope, receive, send)
