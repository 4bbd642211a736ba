"""Uvicorn's HTTP/1.1 connection, with four additions.

An application may have the socket fill its buffer. Through ASGI's events, every byte of a body is
copied four more times on the way.

An application may be called back when its caller hangs up. Through ASGI it would keep a second task
waiting for each request.

An offer to upgrade is ignored, as HTTP allows. Java's client and `curl --http2` make one by
default, and the parser would take it for the end of the request and lose the body.

A caller that stalls is dropped, so that it cannot keep what it has reserved.
"""

import asyncio
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from service.errors import HttpError, problem

# A key of the ASGI scope. Its value takes a view as long as what remains of a body that has a
# Content-Length, fills it, and returns False if the caller hung up first.
READ_INTO = "gemm.read_into"
# Another. Its value takes what to call once the caller has hung up, or None to take that back.
ON_HANG_UP = "gemm.on_hang_up"

MAX_HEAD_BYTES = 64 << 10
LEAST_PROGRESS_BYTES = 4 << 10  # In `stall_seconds`. A trickle holds memory as silence does.


class Connection(HttpToolsProtocol):
    def __init__(self, stall_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.received = 0  # Bytes.
        self._stall_seconds = stall_seconds
        self._head_start: int | None = 0  # In `received`, while a head is awaited.
        self._is_in_body = False
        self._requests = 0  # That have begun.
        self._hang_up_callback: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watchdog = self.loop.call_later(self._stall_seconds, self._watch, None, 0)
        with suppress(AttributeError, OSError):  # Linux drops a peer that has stopped reading.
            milliseconds = min(int(self._stall_seconds * 1000), 2**31 - 1)
            own = transport.get_extra_info("socket")
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(exc)
        if self._hang_up_callback:
            self._hang_up_callback()

    def _on_hang_up(self, callback: Callable[[], None] | None) -> None:
        self._hang_up_callback = callback
        if callback and self.transport.is_closing():
            callback()
        elif callback:
            self.flow.resume_reading()  # Only reading finds the end.

    def _watch(self, owed: int | None, received: int) -> None:
        """One timer for the connection costs its requests nothing, where one for each would."""
        is_owing = self._head_start is not None or self._is_in_body
        if not is_owing or self.flow.read_paused:
            owed_now = None
        elif (
            owed_now := self._requests
        ) == owed and self.received - received < LEAST_PROGRESS_BYTES:
            message = f"the request all but stopped arriving for {self._stall_seconds:g} seconds"
            self._refuse(HttpError("body.timeout", message))
            return
        watch = partial(self._watch, owed_now, self.received)
        self._watchdog = self.loop.call_later(self._stall_seconds, watch)

    def _refuse(self, error: HttpError) -> None:
        is_answered = self._is_in_body and self.cycle.response_started
        if self.received and not is_answered:
            reply = problem(error)
            headers = [b"%s: %s\r\n" % each for each in reply.raw_headers]
            head = STATUS_LINE[reply.status_code], *headers, b"connection: close\r\n\r\n"
            self.transport.write(b"".join([*head, reply.body]))
        self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_start, self._requests = self.received, self._requests + 1

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_in_body = False

    def on_headers_complete(self) -> None:
        self._head_start, self._is_in_body = None, True
        super().on_headers_complete()
        if not self.parser.should_upgrade():
            # The cycle holds the scope, so a strong reference would leave both to the collector.
            read_into = partial(self._read_into, weakref.proxy(self.cycle))
            self.scope[READ_INTO] = read_into  # type: ignore[literal-required]
            self.scope[ON_HANG_UP] = self._on_hang_up  # type: ignore[literal-required]

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self.received += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_again_without_upgrade(data[upgrade.args[0] :])
        if self._head_start is not None and self.received - self._head_start > MAX_HEAD_BYTES:
            message = f"the URL and the headers take over {MAX_HEAD_BYTES} bytes"
            self._refuse(HttpError("head.too_large", message))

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
        self.data_received(b"\r\n".join([first, *kept, b"", rest]))

    async def _read_into(self, cycle: RequestResponseCycle, view: memoryview) -> bool:
        arrived, cycle.body = cycle.body, bytearray()
        view[: len(arrived)] = arrived
        if not cycle.more_body or cycle.disconnected:
            return not cycle.more_body
        filler, keep_alive = _Filler(self, view[len(arrived) :]), cycle.keep_alive
        cycle.keep_alive = False  # If this is cancelled, the parser has lost its place.
        self._hand_socket_to(filler)
        try:
            await filler.stopped.wait()
        finally:
            self._hand_socket_to(self)
        if cycle.disconnected:
            return False
        self._reset_parser()  # It still waits for the bytes that it was never shown.
        cycle.more_body, cycle.keep_alive, self._is_in_body = False, keep_alive, False
        return True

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
        self._connection.received += nbytes
        if not self._rest:
            self._connection.flow.pause_reading()
            self.stopped.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
        self.stopped.set()

    def resume_writing(self) -> None:  # The previous reply may still be on its way out.
        self._connection.resume_writing()
