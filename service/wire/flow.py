"""Uvicorn's flow control, with the clock by which a connection finds that its caller stalls."""

import asyncio
from collections.abc import Callable

from uvicorn.protocols.http.flow_control import FlowControl

LEAST_PROGRESS_BYTES = 4 << 10  # In `stall_seconds`. A trickle holds memory as silence does.


class Flow(FlowControl):
    """Keeps the time of the caller's last progress. A pause of ours is not held against it."""

    def __init__(self, transport: asyncio.Transport, clock: Callable[[], float]) -> None:
        super().__init__(transport)
        self._clock = clock
        self.restart_clock()

    def restart_clock(self) -> None:
        self.progress_at, self.owed_bytes = self._clock(), LEAST_PROGRESS_BYTES

    def resume_reading(self) -> None:
        if self.read_paused:
            self.restart_clock()
            super().resume_reading()
