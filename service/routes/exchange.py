"""One request to an operation's route, from its headers to its reply."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from engines.errors import DeadlineError
from engines.ops.configs import Frozen
from service.errors import HttpError, problem
from service.execution import Executor
from service.scheduling.budget import Reservation
from service.store.store import Store
from service.wire.body import Body, Message, parse_aside
from service.wire.call import Call
from service.wire.forms import Form, request_form

MAX_TIMEOUT_SECONDS = 1e6  # Any longer, and the event loop's timers overflow.


class Exchange:
    form: Form

    def __init__(
        self, endpoint: "Endpoint", scope: Scope, receive: Receive, reservation: Reservation
    ) -> None:
        self.arrival = time.perf_counter()
        self.deadline = math.inf
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.executor = endpoint.executor
        self.reservation = reservation
        self._decode = endpoint.decode
        self._scope = scope
        self._receive = receive

    async def read(self, options: type[Frozen] | None = None) -> Call:
        settings, store = self.executor.scheduler.settings, self.executor.store
        self.form = request_form(self.headers)
        try:
            async with asyncio.timeout(settings.body_timeout_seconds):
                limit = settings.max_body_bytes
                body = await Body.open(self._scope, self._receive, limit, self.reservation)
                message = await self.form.read(body, self.reservation)
        except TimeoutError:
            text = f"the body did not arrive within {settings.body_timeout_seconds:g} seconds"
            raise HttpError("body.timeout", text) from None
        size = len(message.document or b"")
        call = await parse_aside(size, lambda: self._decode(message, store, options))
        if call.timeout_ms:
            self.deadline = self.arrival + call.timeout_ms / 1000
        return call

    @asynccontextmanager
    async def while_wanted(self) -> AsyncIterator[None]:
        """Cancel the block when the deadline passes or the caller hangs up."""
        left = self.deadline - time.perf_counter()
        try:
            async with asyncio.timeout(left if left < MAX_TIMEOUT_SECONDS else None) as timeout:
                watcher = asyncio.create_task(self._expire_on_hang_up(timeout))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise DeadlineError("timeout_ms passed before the result was complete") from None

    async def _expire_on_hang_up(self, timeout: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not timeout.expired():
            timeout.reschedule(0)


Decoder = Callable[[Message, Store, type[Frozen] | None], Call]
Handler = Callable[[Exchange], Awaitable[ASGIApp]]


@dataclass(frozen=True)
class Endpoint:
    """A plain ASGI application: a framework's layers would cost more than a small product does."""

    executor: Executor
    decode: Decoder
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Reservation(self.executor.scheduler.budget) as reservation:
            try:
                reply = await self.handler(Exchange(self, scope, receive, reservation))
            except Exception as error:
                reply = problem(error)
            await reply(scope, receive, send)
