"""The bytes of HTTP/1.1 around the body of a reply of status 200."""

from service.wire.movers import Pieces

Headers = list[tuple[bytes, bytes]]


def head(headers: Headers, length: int | None) -> bytes:
    """Without a length, the body is in chunks."""
    extent = b"transfer-encoding: chunked" if length is None else b"content-length: %d" % length
    return b"HTTP/1.1 200 OK\r\n%b\r\n%b\r\n\r\n" % (_lines(headers), extent)


def chunk(*pieces: bytes | memoryview) -> Pieces:
    """They must not all be empty, which would end the body."""
    return [b"%x\r\n" % sum(map(len, pieces)), *pieces, b"\r\n"]


def last_chunk(trailers: Headers) -> bytes:
    return b"0\r\n%b\r\n\r\n" % _lines(trailers)


def _lines(headers: Headers) -> bytes:
    return b"\r\n".join(map(b": ".join, headers))
