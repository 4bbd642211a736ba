"""Threads that move large bodies between memory and sockets.

The copy in the kernel is most of what a large call costs, and the event loop can make only one at
a time. A thread serves a caller only while that is quick, and only if one is free. The loop moves
whatever is left, so a slow caller holds no thread and nobody waits for one.
"""

import asyncio
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from engines.cpu.machine import usable_threads
from engines.cpu.threads.pool import cores_wanted
from service.store.threads import Pool

Pieces = list[bytes | memoryview]
Move = Callable[[socket.socket, memoryview], int]  # `receive_into` or `socket.send`.

LEAST_BYTES = 2 << 20  # For fewer, handing them over takes as long as copying them.
PATIENCE_SECONDS = 0.05
PATIENCE = struct.pack("2l", 0, int(PATIENCE_SECONDS * 1e6))  # As a timeval.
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
            with cores_wanted():
                return await self._pool.run(_while_quick, own, move, pieces)
        finally:
            self._free += 1


def receive_into(own: socket.socket, view: memoryview) -> int:
    return own.recv_into(view, 0, socket.MSG_WAITALL)


def _while_quick(own: socket.socket, move: Move, pieces: Pieces) -> Pieces:
    """The socket blocks meanwhile, so that a whole piece takes the GIL only once."""
    rest, due = [memoryview(piece) for piece in pieces if piece], time.monotonic()
    with own, suppress(OSError):  # The loop will meet any error but a timeout again.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            own.setsockopt(socket.SOL_SOCKET, option, PATIENCE)
        own.setblocking(True)
        try:
            while rest and time.monotonic() < due + PATIENCE_SECONDS:
                if not (count := move(own, rest[0])):
                    break
                due += count / SLOWEST_BYTES_PER_SECOND
                rest[:1] = [rest[0][count:]] if count < len(rest[0]) else []
        finally:
            own.setblocking(False)
    return [*rest]


MOVERS = Movers(2 * usable_threads())
