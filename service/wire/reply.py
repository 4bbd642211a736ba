"""A result on its way out."""

from collections.abc import Mapping

import numpy as np
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from engines.ops.dtypes import Array
from service.wire import json, npy, safetensors

JOINED_UP_TO_BYTES = 32 << 10  # Below this, a copy costs less than another write.

_HEADERS = {npy.MEDIA_TYPE: npy.header, safetensors.MEDIA_TYPE: safetensors.header}


def result_reply(
    result: Array, media_type: str, engine: str, kernel: str, seconds: Mapping[str, float]
) -> ASGIApp:
    timing = ", ".join([f"{name};dur={value * 1000:.4f}" for name, value in seconds.items()])
    headers = {
        "content-type": media_type,
        "gemm-engine": engine,
        "gemm-kernel": kernel,
        "server-timing": timing,
    }
    if media_type == json.MEDIA_TYPE:
        pieces = json.write_result(result, engine, kernel)
        if json.is_one_piece(result):
            return _Reply(headers, b"".join(pieces))
        return StreamingResponse(pieces, headers=headers)  # Which writes them on another thread.
    header = _HEADERS[media_type](result.dtype, result.shape)
    if result.nbytes <= JOINED_UP_TO_BYTES:
        return _Reply(headers, header + result.tobytes())
    # uvloop writes from a view without copying it. The empty last piece waits until the socket has
    # taken the data, so that the result counts against the memory budget for as long as it lives.
    return _Reply(headers, header, result.reshape(-1).view(np.uint8).data, b"")


class _Reply:
    def __init__(self, headers: Mapping[str, str], *pieces: bytes | memoryview) -> None:
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._headers.append((b"content-length", b"%d" % sum(map(len, pieces))))
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self._headers})
        for count, piece in enumerate(self._pieces, 1):
            more = count < len(self._pieces)
            await send({"type": "http.response.body", "body": piece, "more_body": more})
