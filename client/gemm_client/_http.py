"""Requests and replies, and their bytes in HTTP/1.1. Nothing here does I/O.

httpx's transports and `http.client` each take several times as long over a small call as the
server does, and the first copies a large reply five times. So plain connections use this.
"""

import json
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import httpx
import numpy as np

from gemm_client._safetensors import ALIGNMENT

Headers = Mapping[str, str]  # By their names in lower case.

JOINED_BYTES = 64 << 10  # Up to here, another write costs more than a copy.
SPARE_BYTES = 64 << 10  # A reply begins there, so its head can be no longer.
PROBLEM = "application/problem+json"

# A large result may then leave while it is computed. httpx's transports drop trailers.
_EARLY = b"prefer: early-result\r\nte: trailers\r\nconnection: te"
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")
_LENGTH = re.compile(rb"\ncontent-length: *(\d+)")
_ANNOUNCED = re.compile(rb"(?i)\ngemm-length: *(\d+)")
_CLOSE = re.compile(rb"\nconnection:.*close")


class Timeouts(NamedTuple):
    connect: float
    silence: float | None


class Request(NamedTuple):
    method: str
    server: httpx.URL
    target: bytes
    headers: list[tuple[bytes, bytes]]
    body: Sequence[bytes | memoryview]
    timeouts: Timeouts

    def pieces(self) -> Sequence[bytes | memoryview]:
        lines = b"\r\n".join(map(b": ".join, self.headers))
        parts = self.method.encode(), self.target, lines, _EARLY
        pieces = b"%b %b HTTP/1.1\r\n%b\r\n%b\r\n\r\n" % parts, *self.body
        return [b"".join(pieces)] if sum(map(len, pieces)) <= JOINED_BYTES else pieces


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: memoryview


class _Head(Headers):
    """Most calls read no header, so it is searched only when one is asked for."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    def __getitem__(self, name: str) -> str:
        pattern = rf"(?i)\n{re.escape(name)}:[ \t]*([^\r]*)"
        if values := re.findall(pattern, self._text.decode("latin-1")):
            return ", ".join(values).rstrip()
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(re.findall(r"\n([^:]+):", self._text.decode("latin-1").lower())))

    def __len__(self) -> int:
        return len([*iter(self)])


# It yields a buffer, and is sent the number of bytes that were received into that.
Reading = Generator[memoryview, int, tuple[Reply, bool]]


def read_reply(spare: memoryview) -> Reading:
    """Also says whether the connection can take another request. Raises ConnectionError."""
    received, status = b"", 100
    while status < 200:
        while (end := received.find(b"\r\n\r\n")) < 0:
            if len(received) > SPARE_BYTES or not (count := (yield spare)):
                raise ConnectionError("it ended without a reply")
            received += spare[:count]
        head, received = received[:end], received[end + 4 :]
        if not (first := _STATUS_LINE.match(head)):
            raise ConnectionError("the reply is not HTTP/1.1")
        status = int(first[1])

    lowered = head.lower()
    stays_open = head.startswith(b"HTTP/1.1") and not (
        b"close" in lowered and _CLOSE.search(lowered)
    )
    if b"\ntransfer-encoding:" in lowered:  # An early result, or as from a proxy.
        return (yield from _read_chunked(status, head, bytearray(received), spare)), stays_open
    if (length := _LENGTH.search(lowered)) or status in (204, 304):
        if (size := int(length[1]) if length else 0) == len(received):
            return Reply(status, _Head(head), memoryview(bytearray(received))), stays_open
        body, filled = aligned(size), min(len(received), size)
        body[:filled], stays_open = received[:filled], stays_open and len(received) < size
        while filled < size:
            filled += _some((yield body[filled:]))
    else:
        gathered, stays_open = bytearray(received), False
        while count := (yield spare):
            gathered += spare[:count]
        body = memoryview(gathered)
    return Reply(status, _Head(head), body), stays_open


def _read_chunked(
    status: int, head: bytes, received: bytearray, spare: memoryview
) -> Generator[memoryview, int, Reply]:
    """Its trailers count as headers. One that tells of a failure becomes the reply."""
    announced = int(found[1]) if (found := _ANNOUNCED.search(head)) else 0
    growing, trailers = Growing(announced), b""
    while size := _chunk_size((yield from _read_line(received, spare))):
        room, filled = growing.extend(size), min(size, len(received))
        room[:filled] = received[:filled]
        del received[:filled]
        while filled < size:
            filled += _some((yield room[filled:]))
        yield from _read_line(received, spare)
    while line := (yield from _read_line(received, spare)):
        trailers += b"\r\n" + line
    if problem := (late := _Head(trailers)).get("gemm-problem"):
        headers = {**late, "content-type": PROBLEM}
        return Reply(json.loads(problem)["status"], headers, memoryview(problem.encode()))
    if len(growing.body) < announced:  # A proxy has dropped the trailers.
        raise ConnectionError("the reply was cut short")
    return Reply(status, _Head(head + trailers), growing.body)


def _read_line(received: bytearray, spare: memoryview) -> Generator[memoryview, int, bytes]:
    while (end := received.find(b"\r\n")) < 0:
        received += spare[: _some((yield spare))]
    line = bytes(received[:end])
    del received[: end + 2]
    return line


def _chunk_size(line: bytes) -> int:
    if not (digits := re.match(rb"[0-9a-fA-F]+", line)):
        raise ConnectionError("the reply's chunks are damaged")
    return int(digits[0], 16)


class Growing:
    """A body in one aligned buffer, which is replaced only if it proves too short."""

    def __init__(self, expected: int) -> None:
        self._buffer, self._length = aligned(expected), 0

    def extend(self, size: int) -> memoryview:
        """Room for so many more bytes, which the caller fills."""
        start, end = self._length, self._length + size
        if end > len(self._buffer):
            gathered, self._buffer = self.body, aligned(2 * end)
            self._buffer[:start] = gathered
        self._length = end
        return self._buffer[start:end]

    @property
    def body(self) -> memoryview:
        return self._buffer[: self._length]


def _some(count: int) -> int:
    if not count:
        raise ConnectionError("the reply was cut short")
    return count


def aligned(length: int) -> memoryview:
    # Unlike a bytearray, this is not zeroed first, and NumPy asks for huge pages.
    spare = np.empty(length + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare.data[start : start + length]
