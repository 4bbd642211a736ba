"""A reply to HTTP/1.0, which has no chunks, ends with its connection if its length is not known."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


def speak_http_1_0(cycle: RequestResponseCycle) -> None:
    """Uvicorn sends chunks unless it knows the length, so it is told each piece's as it comes."""
    send, is_unsized = cycle.send, False

    async def send_unchunked(message: Any) -> None:
        nonlocal is_unsized
        if message["type"] == "http.response.start":
            names = {name.lower() for name, _ in message.get("headers", ())}
            if is_unsized := b"content-length" not in names:
                cycle.chunked_encoding = False
        elif is_unsized:
            cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_unchunked  # type: ignore[method-assign]
    cycle.waiting_for_100_continue = False  # Nor has it interim replies.
