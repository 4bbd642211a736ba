"""The thread pool.

The caller works too, and workers join in as they wake. A body claims its tasks as it goes and
needs no particular number of threads, so a worker that is late or descheduled delays nobody.
Between jobs workers spin for a moment, then sleep: an idle service uses no CPU. Waking one takes as
long as a small product, so the caller wakes only the first, and each that wakes does the rest.
"""

import ctypes
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from engines import memory
from engines.cpu.jit import native
from engines.cpu.jit.compiler import Compiler
from engines.cpu.jit.native import atomic_add, atomic_read, atomic_swap, compiled, ticks

# A larger pool takes longer to wake, and its spinning leaves the server less short of cores.
SPIN_SECONDS_PER_THREAD, LONGEST_SPIN_SECONDS = 150e-6, 3e-3
BRIEF_SPIN_SECONDS = 50e-6  # While `cores_wanted`. It bridges two windows of a job.

# Byte offsets in the pool's memory. What workers poll and what they write are lines apart.
ROUND, THREADS, BODY, ARGUMENT, SPIN_TICKS, BRIEF_SPIN_TICKS, RIVALS = range(0, 56, 8)
INSIDE = 128
WAKING = 256  # The threads last asked for, by a job that may have ended.
SEATS, SEAT_BYTES = 384, 128
ASLEEP, LOCK = 0, 8  # Within a seat.
DISMISSED = -1  # As THREADS. It is 0 between jobs.

_rivals = np.zeros(1, np.int64)  # Other threads of the process that are at work.


@contextmanager
def cores_wanted() -> Iterator[None]:
    """Meanwhile idle workers leave theirs. Only one thread may call this."""
    _rivals[0] += 1
    try:
        yield
    finally:
        _rivals[0] -= 1


@compiled
def _wake_if_asleep(pool: int, worker: int) -> bool:
    seat = pool + SEATS + worker * SEAT_BYTES
    if atomic_read(seat + ASLEEP) and atomic_swap(seat + ASLEEP, 0):
        native.wake(atomic_read(seat + LOCK))
        return True
    return False


@compiled
def _start_waking(pool: int, threads: int) -> None:
    atomic_swap(pool + WAKING, threads)  # Before any wake-up, so that the woken one reads it.
    for worker in range(1, threads):
        if _wake_if_asleep(pool, worker):
            return


@compiled
def _await_round(pool: int, worker: int, seen: int) -> int:
    seat, spins, since = pool + SEATS + worker * SEAT_BYTES, 0, ticks()
    while atomic_read(pool + ROUND) == seen:
        limit = BRIEF_SPIN_TICKS if atomic_read(atomic_read(pool + RIVALS)) else SPIN_TICKS
        if ticks() - since < atomic_read(pool + limit):
            native.relax(spins)
            spins += 1
            continue
        # It sets the flag and reads ROUND; the caller sets ROUND and reads the flag. Both see the
        # four in one order, so at least one sees the other's write, and no wake-up is lost.
        atomic_swap(seat + ASLEEP, 1)
        # Whoever clears the flag decides: if it was another, its wake-up must be consumed.
        if atomic_read(pool + ROUND) == seen or not atomic_swap(seat + ASLEEP, 0):
            native.sleep_on(atomic_read(seat + LOCK))
            wanted = max(atomic_read(pool + WAKING), atomic_read(pool + THREADS))
            for later in range(worker + 1, wanted):
                _wake_if_asleep(pool, later)
        since = ticks()
    return atomic_read(pool + ROUND)


def _serve(pool: int, worker: int) -> int:
    seen = 0
    while atomic_read(pool + THREADS) != DISMISSED:
        seen = _await_round(pool, worker, seen)
        if worker < atomic_read(pool + THREADS):
            # Likewise either the caller sees it inside, or it sees that the caller has closed.
            atomic_add(pool + INSIDE, 1)
            if worker < atomic_read(pool + THREADS):  # Still open, and now it must wait for us.
                native.call(atomic_read(pool + BODY), atomic_read(pool + ARGUMENT), worker)
            atomic_add(pool + INSIDE, -1)  # Releases its results to the caller.
    return 0


def _dismiss(pool: int, threads: int) -> int:
    """Python's plain writes could be seen in the other order, and a worker would sleep for good."""
    native.publish(pool + THREADS, DISMISSED)
    atomic_add(pool + ROUND, 1)
    _start_waking(pool, threads)
    return 0


def _clock() -> int:
    return ticks()


@compiled
def run_body(pool: int, body: int, argument: int, threads: int) -> int:
    """Call `body(argument, worker)` on up to `threads` threads, and return the ticks."""
    started = ticks()
    if threads > 1:
        native.write(pool + BODY, body)
        native.write(pool + ARGUMENT, argument)
        # A worker reads those, and all that the body reads, only after it has read this.
        native.publish(pool + THREADS, threads)
        atomic_add(pool + ROUND, 1)
        _start_waking(pool, threads)
    native.call(body, argument, 0)
    if threads > 1:
        atomic_swap(pool + THREADS, 0)
        spins = 0
        while atomic_read(pool + INSIDE):  # Acquires the workers' results.
            native.relax(spins)
            spins += 1
    return ticks() - started


def _held_lock() -> int:
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    lock: int = allocate()
    acquire(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


class ThreadPool:
    def __init__(self, compiler: Compiler, size: int) -> None:
        self.size = size
        words = memory.empty(((SEATS + size * SEAT_BYTES) // 8,), np.int64)
        words[:] = 0
        self.address = address = words.ctypes.data
        clock, serve, dismiss = (compiler.loop(each).ctypes for each in (_clock, _serve, _dismiss))

        started, first = time.perf_counter(), clock()
        time.sleep(0.002)
        self.tick_seconds = (time.perf_counter() - started) / max(clock() - first, 1)
        spin_seconds = min(size * SPIN_SECONDS_PER_THREAD, LONGEST_SPIN_SECONDS)
        words[SPIN_TICKS // 8] = spin_seconds / self.tick_seconds if first else 0
        words[BRIEF_SPIN_TICKS // 8] = words[SPIN_TICKS // 8] * BRIEF_SPIN_SECONDS / spin_seconds
        words[RIVALS // 8] = _rivals.ctypes.data

        workers = []
        for worker in range(1, size):
            words[(SEATS + worker * SEAT_BYTES + LOCK) // 8] = _held_lock()
            name = f"gemm-cpu-{worker}"
            workers.append(threading.Thread(None, serve, name, (address, worker), daemon=True))
            workers[-1].start()

        def close() -> None:
            dismiss(words.ctypes.data, size)  # This keeps the words alive.
            for thread in workers:
                thread.join()

        self.close = weakref.finalize(self, close)
