"""Uvicorn's HTTP/1.1 connection, with these additions.

An application may have the socket fill its buffer, and may send a whole reply at once. Through
ASGI's events, every byte of a body is copied four more times, and a reply takes two writes.

An application may answer a request that it has seen before from its bytes, without a task.

An application may be called back when its caller hangs up. Through ASGI it would keep a second task
waiting for each request.

An offer to upgrade is ignored, as HTTP allows. Java's client and `curl --http2` make one by
default, and the parser would take it for the end of the request and lose the body.

A caller that stalls is dropped, so that it cannot keep what it has reserved. When connections
are about to take all file descriptors, those that have been silent longest are dropped early.
"""

import asyncio
import math
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from service.errors import HttpError, problem
from service.wire import framing, movers
from service.wire.flow import Flow
from service.wire.framing import Headers
from service.wire.http_1_0 import speak_http_1_0
from service.wire.movers import MOVERS, Pieces

# Keys of the ASGI scope: the connection, the headers as a dict, and the status once it is sent.
CONNECTION, HEADERS, STATUS = "gemm.connection", "gemm.headers", "gemm.status"
RECEIVED = "gemm.received"  # The bytes that `Answer` was shown and left, which begin the request.

Whole = tuple[Headers, Pieces]  # A reply of status 200.
Promise = asyncio.Future[Whole | None]  # With None, the request is parsed after all.
# Is shown a request's first read, which the event loop keeps to 256 KiB.
Answer = Callable[[bytes], Whole | Promise | None]

MAX_HEAD_BYTES = 64 << 10
JOINED_UP_TO_BYTES = 32 << 10  # Of a reply. Below this, a copy costs less than another write.
DROPPED_SHARE = 1 / 16  # Of too many connections, at once, so that the search for them is rare.


class Connection(HttpToolsProtocol):
    """Its public methods that uvicorn's lacks are about the request that is being answered."""

    flow: Flow
    _answered: RequestResponseCycle  # `cycle` is the latest, which may wait in the pipeline.

    def __init__(
        self, answer: Answer, stall_seconds: float, max_connections: int, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._answer, self._unanswered = answer, b""
        self._promise: Promise | None = None
        self._behind, self._is_stopping = b"", False  # What has happened while that is awaited.
        self._is_in_request = False
        self._stall_seconds, self._max_connections = stall_seconds, max_connections
        self._received = 0  # Bytes.
        self._head_start: int | None = 0  # In `_received`, while a head is awaited.
        self._is_in_body = False
        self._hang_up_callback: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = Flow(transport, self.loop.time)
        self._watch()
        if len(self.connections) > self._max_connections:
            self._make_room()
        with suppress(AttributeError, OSError):  # Linux drops a peer that has stopped reading.
            milliseconds = min(int(self._stall_seconds * 1000), 2**31 - 1)
            own = transport.get_extra_info("socket")
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)
        if self._promise:
            self._promise.cancel()
        if self._hang_up_callback:
            self._hang_up_callback()

    def shutdown(self) -> None:
        self._is_stopping = True
        if not self._promise:
            super().shutdown()

    def add_header(self, name: bytes, value: bytes) -> None:
        """To whatever reply it gets."""
        cycle = self._answered
        cycle.default_headers = [*cycle.default_headers, (name, value)]

    def take_body(self, most: int) -> bytes | None:
        """The body, if all of it has arrived and it has at most so many bytes."""
        if (cycle := self._answered).more_body or len(cycle.body) > most:
            return None
        return bytes(cycle.body)

    async def read_into(self, view: memoryview) -> bool:
        """Fill it with the rest of a body that has a Content-Length. False if the caller left."""
        cycle = self._answered
        arrived, cycle.body = cycle.body, bytearray()
        view[: len(arrived)] = arrived
        if not cycle.more_body or cycle.disconnected:
            return not cycle.more_body
        keep_alive, cycle.keep_alive = cycle.keep_alive, False  # The parser now loses its place.
        for rest in await self._move_aside(movers.receive_into, [view[len(arrived) :]]):
            await self._fill(memoryview(rest))
        if cycle.disconnected:
            return False
        self._reset_parser()  # It still waits for the bytes that it was never shown.
        cycle.more_body, cycle.keep_alive = False, keep_alive
        self._is_in_request = self._is_in_body = False
        return True

    async def reply(self, headers: Headers, pieces: Pieces) -> None:
        """Answer with 200. It returns once the socket has taken the pieces, which it views."""
        if self.flow.write_paused:
            await self.flow.drain()
        await self.write([self.begin_reply(headers, sum(map(len, pieces))), *pieces])
        self.end_reply()

    def begin_reply(self, headers: Headers, length: int | None) -> bytes:
        """The head of one of status 200, to be written. Without a length, chunks must follow."""
        cycle = self._answered
        cycle.response_started, cycle.waiting_for_100_continue = True, False
        cast(Scope, cycle.scope)[STATUS] = 200
        closing = [] if cycle.keep_alive else [(b"connection", b"close")]
        return framing.head(cycle.default_headers + headers + closing, length)

    async def write(self, pieces: Pieces) -> None:
        flow = self.flow
        if sum(map(len, pieces)) <= JOINED_UP_TO_BYTES:
            pieces = [b"".join(pieces)]
        elif not self.transport.get_write_buffer_size():  # Or else that must leave first.
            pieces = await self._move_aside(socket.socket.send, pieces)
            if self._hang_up_callback and not self.transport.is_closing():
                flow.resume_reading()
        for piece in pieces:
            if not self.transport.is_closing():
                self.transport.write(piece)
            if flow.write_paused:
                await flow.drain()

    def end_reply(self) -> None:
        self._answered.response_complete = True
        if not self._answered.keep_alive:
            self.transport.close()
        self.on_response_complete()

    def on_hang_up(self, callback: Callable[[], None] | None) -> None:
        """Have that called once the caller has hung up. None takes it back."""
        self._hang_up_callback = callback
        if callback and self.transport.is_closing():
            callback()
        elif callback:
            self.flow.resume_reading()  # Only reading finds the end.

    def count_received(self, size: int) -> None:
        self._received += size
        flow = self.flow
        flow.owed_bytes -= size
        if flow.owed_bytes <= 0:
            flow.restart_clock()

    def _is_answering(self) -> bool:
        return bool(self._promise or (self.cycle and not self.cycle.response_complete))

    def _is_owed_bytes(self) -> bool:
        """Whether the server waits for more of a request, and is ready to read it."""
        is_in_head = self._head_start is not None and not self._is_answering()
        return (is_in_head or self._is_in_body) and not self.flow.read_paused

    def _watch(self) -> None:
        """One timer for the connection costs its requests nothing, where one for each would."""
        waited, is_owed = self.loop.time() - self.flow.progress_at, self._is_owed_bytes()
        is_idle = self._head_start is None and not (self._is_in_body or self._is_answering())
        stall_left = self._stall_seconds - waited * is_owed
        if (left := min(stall_left, self.timeout_keep_alive - waited * is_idle)) > 0:
            self._watchdog = self.loop.call_later(left, self._watch)
        elif is_owed and self._received:
            message = f"the request all but stopped arriving for {self._stall_seconds:g} seconds"
            self._refuse(HttpError("body.timeout", message))
        else:
            self.transport.close()

    def _make_room(self) -> None:
        """If many connections owe a request, they go. Otherwise those between requests go too."""
        count = math.ceil(self._max_connections * DROPPED_SHARE)
        everyone = cast(set[Connection], self.connections)
        silent = [each for each in everyone if each._is_owed_bytes()]
        if len(silent) < 2 * count:
            silent = [x for x in everyone if x._is_owed_bytes() or not x._is_answering()]
        silent.sort(key=lambda each: each.flow.progress_at)
        message = "the server has too many connections for its file descriptors; try again"
        for each in silent[: min(count, len(silent) // 2)]:  # The newest have had no time to send.
            everyone.discard(each)
            if each._is_owed_bytes():
                each._refuse(HttpError("server.full", message))
            else:
                each.transport.close()

    def _refuse(self, error: HttpError) -> None:
        if self._is_in_body:
            is_its_turn = not (self.cycle.response_started or self.pipeline)
        else:
            is_its_turn = not self._is_answering()
        if is_its_turn and not self.transport.is_closing():
            reply = problem(error)
            reply.adapt_to(self.url.decode("latin-1") if self.scope else "")
            headers = [b"%s: %s\r\n" % each for each in reply.raw_headers]
            head = STATUS_LINE[reply.status_code], *headers, b"connection: close\r\n\r\n"
            self.transport.write(b"".join([*head, reply.body]))
        self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_start, self._is_in_request = self._received, True
        self.flow.restart_clock()

    def on_message_complete(self) -> None:
        self._is_in_request = self._is_in_body = False
        if self.cycle and self.cycle.response_complete:  # It was refused early, and is idle now.
            self.flow.restart_clock()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """Uvicorn's, but for its timer."""
        if not self.transport.is_closing():
            self.flow.restart_clock()
            self.flow.resume_reading()
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answered, scope = cycle, cast(Scope, cycle.scope)
        scope[CONNECTION], scope[HEADERS] = self, dict(scope["headers"])
        scope[RECEIVED], self._unanswered = self._unanswered if cycle.keep_alive else b"", b""
        super()._start_asgi_task(cycle, app)

    def on_headers_complete(self) -> None:
        self._head_start, self._is_in_body = None, True
        super().on_headers_complete()
        if not self.parser.should_upgrade():
            if self.scope["http_version"] == "1.0":
                speak_http_1_0(self.cycle)
            elif self.expect_100_continue:
                self.flow.pause_reading()  # The caller owes nothing until it is asked to continue.

    def data_received(self, data: bytes) -> None:
        if self._promise:
            self._behind += data
            self.flow.pause_reading()
        elif not self._may_answer_at_once():
            self._parse(data)
        elif isinstance(answer := self._answer(data), asyncio.Future):
            self._promise = answer
            answer.add_done_callback(partial(self._redeem, data))
        else:
            self._conclude(data, answer)

    def _redeem(self, request: bytes, promise: Promise) -> None:
        self._promise = None
        if self.transport.is_closing():
            return
        self._conclude(request, promise.result())
        if self._is_stopping:
            self.shutdown()
        elif behind := self._behind:
            self._behind = b""
            self.flow.resume_reading()
            self.data_received(behind)

    def _conclude(self, request: bytes, whole: Whole | None) -> None:
        if whole:
            self._write_at_once(*whole)
        else:
            self._unanswered = request
            self._parse(request)

    def _parse(self, data: bytes) -> None:
        self.count_received(len(data))
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_again_without_upgrade(data[upgrade.args[0] :])
        self._unanswered = b""
        if self._head_start is not None and self._received - self._head_start > MAX_HEAD_BYTES:
            message = f"the URL and the headers take over {MAX_HEAD_BYTES} bytes"
            self._refuse(HttpError("head.too_large", message))

    def _may_answer_at_once(self) -> bool:
        """Not while the server stops, since replies must then close their connections."""
        is_taken = self._is_in_request or self._is_answering() or self.flow.write_paused
        return not is_taken and self.deadline == math.inf

    def _write_at_once(self, headers: Headers, pieces: Pieces) -> None:
        head = framing.head(self.server_state.default_headers + headers, sum(map(len, pieces)))
        self.transport.write(b"".join([head, *pieces]))
        self._head_start = None
        self.flow.restart_clock()

    def _should_upgrade(self) -> bool:
        return True  # So that uvicorn starts no request until it has been parsed again.

    def _parse_again_without_upgrade(self, rest: bytes) -> None:
        kept = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            self.send_400_response("This server is not a proxy.")  # The method is CONNECT.
            return
        version = self.parser.get_http_version().encode()
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        self._reset_parser()
        self._is_in_request, self._unanswered = True, b""
        self.data_received(b"\r\n".join([first, *kept, b"", rest]))

    async def _move_aside(self, move: movers.Move, pieces: Pieces) -> Pieces:
        """Return what a thread has left for the event loop."""
        if sum(map(len, pieces)) < movers.LEAST_BYTES:
            return pieces
        self.flow.pause_reading()
        return await MOVERS.move(self.transport, move, pieces)

    async def _fill(self, view: memoryview) -> None:
        if self.transport.is_closing():
            self._answered.disconnected = True
            return
        self._hand_socket_to(filler := _Filler(self, view))
        try:
            await filler.stopped.wait()
        finally:
            self._hand_socket_to(self)

    def _hand_socket_to(self, protocol: asyncio.BaseProtocol) -> None:
        if not self.transport.is_closing():
            self.flow.pause_reading()  # The loop chooses its way of reading when it resumes.
            self.transport.set_protocol(protocol)
            self.flow.resume_reading()

    def _reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's has.


class _Filler(asyncio.BufferedProtocol):
    """Stands in for a connection until `rest` is full."""

    def __init__(self, connection: Connection, rest: memoryview) -> None:
        self.stopped = asyncio.Event()
        self._connection = connection
        self._rest = rest

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        self._rest = self._rest[nbytes:]
        self._connection.count_received(nbytes)
        if not self._rest:
            self._connection.flow.pause_reading()
            self.stopped.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
        self.stopped.set()

    def resume_writing(self) -> None:  # The previous reply may still be on its way out.
        self._connection.resume_writing()
