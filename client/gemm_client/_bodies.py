"""Moving bodies with the fewest copies."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import cast

import httpx
import numpy as np

from gemm_client._safetensors import ALIGNMENT

# httpx copies what it is given, and copies the rest again after each partial write. A slice this
# size stays in cache meanwhile; one large `bytes` would take quadratic time.
SLICE_BYTES = 1 << 19


class Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body made of views of the caller's arrays. It can be sent again."""

    def __init__(self, parts: Sequence[memoryview]) -> None:
        self._parts = parts
        self.length = sum(map(len, parts))

    def __iter__(self) -> Iterator[bytes]:
        if self.length <= SLICE_BYTES:
            yield b"".join(self._parts)  # One write costs less than this copy saves.
            return
        for part in self._parts:
            for start in range(0, len(part), SLICE_BYTES):
                yield cast(bytes, part[start : start + SLICE_BYTES])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


class Download:
    """Gathers a reply in one aligned buffer, which the result's arrays then view."""

    def __init__(self, headers: httpx.Headers) -> None:
        self._buffer = aligned(int(headers.get("content-length", 0)))
        self._length = 0

    def add(self, chunk: bytes) -> None:
        end = self._length + len(chunk)
        if end > len(self._buffer):  # A proxy may send the reply in chunks, with no length.
            gathered, self._buffer = self.body, aligned(2 * end)
            self._buffer[: self._length] = gathered
        self._buffer[self._length : end] = chunk
        self._length = end

    @property
    def body(self) -> memoryview:
        return self._buffer[: self._length]


def aligned(length: int) -> memoryview:
    # Unlike a bytearray, this is not zeroed first, and NumPy asks for huge pages.
    spare = np.empty(length + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare.data[start : start + length]
