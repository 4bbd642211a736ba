"""A client that shows its long transfers and waits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import httpx
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from gemm_client._client import Client
from gemm_client._command.terminal import notes
from gemm_client._endpoint import Endpoint

LONG_BYTES = 16 << 20


@contextmanager
def connect(url: str | None) -> Iterator[Client]:
    columns = "{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    bars = Progress(*columns, console=notes, transient=True, disable=not notes.is_terminal)
    inner = Endpoint(url).transport()
    with bars, Client(url, transport=_Watched(inner, bars)) as client:
        yield client


class _Watched(httpx.BaseTransport):
    def __init__(self, inner: httpx.BaseTransport, bars: Progress) -> None:
        self._inner, self._bars = inner, bars
        self._refused = False

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        counted = _Counted(request, "Sending", self._bars)
        response = self._inner.handle_request(
            httpx.Request(
                request.method,
                request.url,
                headers=request.headers,
                stream=counted,
                extensions=request.extensions,
            )
        )
        if "retry-after" in response.headers and not self._refused:
            self._refused = True
            notes.print("The server is busy or still starting; waiting for it.")
        response.stream = _Counted(response, "Receiving", self._bars)
        return response

    def close(self) -> None:
        self._inner.close()


class _Counted(httpx.SyncByteStream):
    def __init__(self, message: httpx.Request | httpx.Response, verb: str, bars: Progress) -> None:
        self._stream = cast(httpx.SyncByteStream, message.stream)
        length = int(message.headers.get("content-length", 0))
        self._bars, self._task = (
            bars,
            bars.add_task(verb, total=length, visible=length > LONG_BYTES),
        )

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            yield chunk
            self._bars.advance(self._task, len(chunk))

    def close(self) -> None:
        self._stream.close()
