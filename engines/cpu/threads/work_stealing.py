"""How threads take tasks.

Each has a run of neighbouring tasks, and takes them from the front. So it reads B straight through,
and shares no cache line of the result. Then it helps the others, from the back of their runs.
A claim carries no data, so it need only be indivisible. The pool publishes the cleared counters.
"""

from typing import Any

from engines.cpu.jit.native import atomic_add, atomic_read, compiled, write

COUNTER_BYTES = 128  # Counters are a cache line or two apart.
SHARED_AT = 2 * COUNTER_BYTES  # The shared scratch begins with two, which each launch clears.
BACK_BITS = 32  # A run's counter has the tasks that went from its back above those from its front.


@compiled
def open_claims(work: Any, counters: int) -> int:
    """Start a counter for each thread at that address, and return where they end."""
    work.claims = counters
    for worker in range(work.threads):
        write(counters + worker * COUNTER_BYTES, 0)
    return int(counters + work.threads * COUNTER_BYTES)


@compiled
def run_of(work: Any, worker: int, tasks: int) -> tuple[int, int]:
    """Its first task and its stop. The caller starts first, so its run is never the shorter."""
    first, stop = tasks * worker + work.threads - 1, tasks * (worker + 1) + work.threads - 1
    return first // work.threads, stop // work.threads


@compiled
def _ends(counter: int) -> tuple[int, int]:
    return counter & (1 << BACK_BITS) - 1, counter >> BACK_BITS


@compiled
def claim(work: Any, worker: int, tasks: int, spared: int = 0) -> int:
    """Return a task that no other thread will get, or −1 once there is none for this one.

    Another thread that has begun its run keeps the last `spared` tasks of it.
    """
    return claim_grain(work, worker, tasks, 1, spared)[0]


@compiled
def claim_grain(work: Any, worker: int, tasks: int, most: int, spared: int) -> tuple[int, int]:
    """Likewise the first of up to `most` neighbours, and their count.

    Of what remains of a run that has begun, a helper takes half.
    """
    for turn in range(work.threads):
        owner = (worker + turn) % work.threads
        counter = work.claims + owner * COUNTER_BYTES
        first, stop = run_of(work, owner, tasks)
        front, back = _ends(atomic_read(counter))  # Cheaper than adding, where it is too late.
        left, is_helping = stop - first - front - back, turn and front
        if left > (spared if is_helping else 0):
            count = min(most, (left + 1) // 2) if is_helping else most
            front, back = _ends(atomic_add(counter, count << BACK_BITS if turn else count))
            count = min(count, stop - first - front - back)
            if count > 0:
                return stop - back - count if turn else first + front, count
    return -1, 0
