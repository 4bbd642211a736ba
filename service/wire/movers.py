"""Threads that move large bodies between memory and sockets.

The copy in the kernel is most of what a large call costs, and the event loop can make only one at
a time. A thread serves a caller only while that is quick, and only if one is free. The loop moves
whatever is left, so a slow caller holds no thread and nobody waits for one.
"""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from engines.cpu.machine import usable_threads
from service.store.threads import Pool

Pieces = list[bytes | memoryview]
Move = Callable[[socket.socket, memoryview], int]  # `socket.recv_into` or `socket.send`.

LEAST_BYTES = 2 << 20  # For fewer, handing them over takes as long as copying them.
PATIENCE_SECONDS = 0.05
SLOWEST_BYTES_PER_SECOND = 50e6


class Movers:
    """Only the event loop calls this."""

    def __init__(self, threads: int) -> None:
        self._pool, self._free = Pool("mover", threads), threads

    async def move(self, transport: asyncio.Transport, move: Move, pieces: Pieces) -> Pieces:
        """Return what remains of the pieces. Meanwhile the transport must not read or write."""
        if not self._free or transport.is_closing():
            return pieces
        try:
            # The transport may close its own descriptor, whose number another would then get.
            own = transport.get_extra_info("socket").dup()
        except OSError:
            return pieces
        self._free -= 1
        try:
            return await self._pool.run(_while_quick, own, move, pieces)
        finally:
            self._free += 1


def _while_quick(own: socket.socket, move: Move, pieces: Pieces) -> Pieces:
    rest, due = [memoryview(piece) for piece in pieces if piece], time.monotonic()
    with own, suppress(OSError):  # The loop will meet any error but a timeout again.
        own.settimeout(PATIENCE_SECONDS)
        while rest and time.monotonic() < due + PATIENCE_SECONDS and (count := move(own, rest[0])):
            due += count / SLOWEST_BYTES_PER_SECOND
            rest[:1] = [rest[0][count:]] if count < len(rest[0]) else []
    return [*rest]


MOVERS = Movers(2 * usable_threads())
