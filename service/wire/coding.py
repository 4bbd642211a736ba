"""gzip and deflate, over a whole body."""

import asyncio
import zlib
from collections.abc import Iterable

from service.errors import HttpError, show, unreadable
from service.scheduling.budget import Reservation
from service.wire.body import Body

WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
STEP_BYTES = 1 << 20  # Inflated at once: a few milliseconds of the event loop.
LEVEL = 1  # Floats hardly shrink, however hard one tries.


async def inflate(body: Body, coding: bytes, limit: int, reservation: Reservation) -> memoryview:
    if coding not in WINDOW_BITS:
        message = f"Content-Encoding is {show(coding.decode('latin-1'))}; use gzip or deflate"
        raise HttpError("body.type", message, "Content-Encoding")
    stream, inflated = zlib.decompressobj(WINDOW_BITS[coding]), bytearray()
    try:
        while chunk := await body.read():
            while piece := stream.decompress(chunk, STEP_BYTES):
                if len(inflated) + len(piece) > limit:
                    message = f"inflated, the body passes the limit of {limit} bytes"
                    raise HttpError("body.too_large", message)
                reservation.add(len(piece), "the inflated body")
                inflated += piece
                chunk = stream.unconsumed_tail
                await asyncio.sleep(0)
    except zlib.error as error:
        raise unreadable(f"the body is not valid {coding.decode()}: {error}") from None
    if not stream.eof or stream.unused_data:
        raise unreadable(f"the body is cut short, or is more than one {coding.decode()} stream")
    return memoryview(inflated)


def compress(pieces: Iterable[bytes | memoryview], coding: bytes) -> list[bytes | memoryview]:
    stream = zlib.compressobj(LEVEL, wbits=WINDOW_BITS[coding])
    return [*map(stream.compress, pieces), stream.flush()]
