"""Requests and replies through a transport of httpx, with the fewest copies."""

from collections.abc import AsyncIterator, Iterator, Sequence
from functools import lru_cache
from typing import cast

import httpx

from gemm_client._http import Growing, Reply, Request

# httpx copies what it is given, and copies the rest again after each partial write. A slice this
# size stays in cache meanwhile; one large `bytes` would take quadratic time.
SLICE_BYTES = 1 << 19


class Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body made of views of the caller's arrays. It can be sent again."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self._parts = parts
        self.length = sum(map(len, parts))

    def __iter__(self) -> Iterator[bytes]:
        if self.length <= SLICE_BYTES:
            yield b"".join(self._parts)  # One write costs less than this copy saves.
            return
        for part in self._parts:
            for start in range(0, len(part), SLICE_BYTES):
                yield cast(bytes, memoryview(part)[start : start + SLICE_BYTES])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


class Download:
    """Gathers a reply in one aligned buffer, which the result's arrays then view."""

    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        # A proxy may send the reply in chunks, with no length.
        self._growing = Growing(int(response.headers.get("content-length", 0)))

    def add(self, chunk: bytes) -> None:
        self._growing.extend(len(chunk))[:] = chunk

    @property
    def reply(self) -> Reply:
        return Reply(self._response.status_code, self._response.headers, self._growing.body)


def for_httpx(request: Request) -> httpx.Request:
    timeouts = httpx.Timeout(request.timeouts.silence, connect=request.timeouts.connect)
    return httpx.Request(
        request.method,
        _url(request.server, request.target),
        headers=request.headers,
        stream=Upload(request.body),
        extensions={"timeout": timeouts.as_dict()},
    )


@lru_cache
def _url(server: httpx.URL, target: bytes) -> httpx.URL:
    """Parsing one takes as long as a small product."""
    return server.copy_with(raw_path=target)
