"""A result on its way out."""

from collections.abc import Coroutine, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from engines.ops.dtypes import Array, name_of
from engines.ops.request import Arrays, Shape
from service.errors import json_response
from service.wire import json, npy, safetensors
from service.wire.connection import CONNECTION, Connection, Whole
from service.wire.framing import Headers
from service.wire.movers import Pieces
from service.wire.tables import writer

PHASES = "decode", "queue", "compute", "estimate"
BINARY = safetensors.MEDIA_TYPE, npy.MEDIA_TYPE
COPIED_BYTES = 16 << 10

_SERVER_TIMING = ", ".join([f"{name};dur=%.4f" for name in PHASES]).encode()
_phases_of = itemgetter(*PHASES)
_safetensors_header = lru_cache(256)(safetensors.header)  # Results have few names, and short ones.


def result_headers(facts: Mapping[str, object], seconds: Mapping[str, float]) -> Headers:
    decode, queue, compute, estimate = _phases_of(seconds)
    timing = _SERVER_TIMING % (1e3 * decode, 1e3 * queue, 1e3 * compute, 1e3 * estimate)
    return [*fact_headers(*facts.items()), (b"server-timing", timing)]


def timing_header(seconds: Mapping[str, float]) -> tuple[bytes, bytes]:
    """For only some of the phases."""
    phases = [f"{name};dur={1e3 * each:.4f}" for name, each in seconds.items()]
    return b"server-timing", ", ".join(phases).encode()


@lru_cache(1024)
def fact_headers(*facts: tuple[str, object]) -> Headers:
    return [(f"gemm-{name}".encode(), str(value).encode()) for name, value in facts]


def stored_reply(
    description: Mapping[str, object], facts: Mapping[str, object], seconds: Mapping[str, float]
) -> Response:
    location = {"location": f"/v1/tensors/{description['name']}"}
    reply = json_response(description, status_code=201, headers=location)
    reply.raw_headers += result_headers(facts, seconds)
    return reply


def result_reply(
    results: Arrays, media_type: str, facts: Mapping[str, object], seconds: Mapping[str, float]
) -> Response:
    """Each of the `facts` becomes a `Gemm-` header, and in JSON a field too."""
    if media_type in BINARY:
        return Reply(*binary_reply(results, media_type, facts, seconds))
    return text_reply(results, media_type, facts, result_headers(facts, seconds))


def text_reply(
    results: Arrays, media_type: str, facts: Mapping[str, object], headers: Headers
) -> Response:
    if media_type == json.MEDIA_TYPE:
        pieces = json.write_results(results, facts)
    else:
        [array] = results.values()
        writer.check(name_of(array.dtype), array.shape)
        media_type, pieces = writer.CONTENT_TYPE, writer.write([array])
    headers = [*headers, (b"content-type", media_type.encode())]
    if json.is_one_piece(*results.values()):
        return Reply(headers, [b"".join(pieces)])
    reply = StreamingResponse(pieces)  # Which writes them on another thread.
    reply.raw_headers += headers
    return reply


def binary_reply(
    results: Arrays, media_type: str, facts: Mapping[str, object], seconds: Mapping[str, float]
) -> Whole:
    headers = result_headers(facts, seconds)
    headers.append((b"content-type", media_type.encode()))
    return headers, binary_pieces(results, media_type)


def binary_pieces(results: Arrays, media_type: str) -> Pieces:
    if len(results) > 1:
        results = safetensors.widest_first(results)
    header = file_header(media_type, *[(name, x.dtype, x.shape) for name, x in results.items()])
    return [header, *map(bytes_of, results.values())]


def file_header(media_type: str, *results: tuple[str, np.dtype[Any], Shape]) -> bytes:
    if media_type == npy.MEDIA_TYPE:
        [(_, dtype, shape)] = results
        return npy.header(dtype, shape)
    return _safetensors_header(*results)


def bytes_of(array: Array) -> bytes | memoryview:
    """A view, unless a copy is quicker to make."""
    return array.tobytes() if array.nbytes <= COPIED_BYTES else array.reshape(-1).view("u1").data


class Reply(Response):
    """One of status 200 whose body is known. Its pieces are held until the socket has them."""

    status_code, background = 200, None

    def __init__(self, headers: Headers, pieces: Pieces) -> None:
        self.raw_headers, self._pieces = headers, pieces

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Coroutine[Any, Any, None]:
        connection: Connection = scope[CONNECTION]
        return connection.reply(self.raw_headers, self._pieces)
