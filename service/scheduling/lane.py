"""A thread that feeds one engine, a window at a time.

The cheapest work goes first, so a small request waits for one window of a large one at most. After
a window's worth of such overtaking the oldest work takes a step, so it has about half of the
engine however many small requests arrive.
"""

import asyncio
import math
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

from engines.kernel import WINDOW_SECONDS

T = TypeVar("T")
Steps = Generator[None, None, T]  # Yields between windows, and returns the outcome.


@dataclass(eq=False, slots=True)
class _Work:
    steps: Steps[Any]
    seconds: float
    future: asyncio.Future[Any]
    spent: float = 0.0

    @property
    def seconds_left(self) -> float:
        """Work that has outrun its estimate is taken to be nine tenths done."""
        return 0.0 if self.future.cancelled() else max(self.seconds - self.spent, self.spent / 9)

    def advance(self) -> bool:
        """Take one step. If it was the last, settle the future and return True."""
        try:
            next(self.steps)
        except StopIteration as stop:
            self.future.get_loop().call_soon_threadsafe(self._settle, stop.value, None)
        except Exception as error:
            self.future.get_loop().call_soon_threadsafe(self._settle, None, error)
        else:
            return False
        return True

    def _settle(self, outcome: object, error: Exception | None) -> None:
        if self.future.cancelled():
            return
        if error is None:
            self.future.set_result(outcome)
        else:
            self.future.set_exception(error)


class Lane:
    def __init__(self, name: str) -> None:
        self._queue: list[_Work] = []  # The oldest first.
        self._changed = threading.Condition()
        self._closed = False
        self._overtaken_seconds = 0.0
        self._thread = threading.Thread(target=self._serve, name=f"lane {name}", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        return not self._queue

    def __len__(self) -> int:
        return len(self._queue)

    def wait(self, seconds: float = math.inf) -> float:
        """How long work of that estimate would be held up. Longer work only shares the engine."""
        return sum([min(work.seconds_left, seconds) for work in tuple(self._queue)])

    def submit(self, steps: Steps[T], seconds: float) -> asyncio.Future[T]:
        """Queue work that is estimated at `seconds`. Cancelling the future drops it."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._changed:
            self._queue.append(_Work(steps, seconds, future))
            self._changed.notify()
        return future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._changed:
            self._queue = [work for work in self._queue if not work.future.cancelled()]
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return False
            work = oldest = self._queue[0]
            if self._overtaken_seconds < WINDOW_SECONDS:
                work = min(self._queue, key=attrgetter("seconds"))
        started = time.perf_counter()
        if work.advance():
            with self._changed:
                self._queue.remove(work)
        elapsed = time.perf_counter() - started
        work.spent += elapsed
        self._overtaken_seconds = 0 if work is oldest else self._overtaken_seconds + elapsed
        return True
