"""The ways in which a tile asks for B before it needs it. Which is best depends on the CPU."""

from typing import NamedTuple

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.code import CACHE_LINE
from engines.cpu.costs import Rates
from engines.cpu.machine import ISA


class Fetching(NamedTuple):
    runs: int  # Of the next block, which it brings into the cache of that `level`.
    near_bytes: int  # How far ahead it brings its own panel into L1; 0 leaves that to the hardware.
    level: int = 2

    @property
    def is_hurried(self) -> bool:
        return self.runs != 1


_NEAR_BYTES = 1024 if ISA.vector_bytes == CACHE_LINE else 0  # Narrower vectors need no help.

IN_RUNS = Fetching(4, _NEAR_BYTES)
STRAIGHT = Fetching(0, 4096)
IN_CHUNKS = Fetching(2, 0, level=1)  # See chunks.py.


def at_leisure(rates: Rates) -> Fetching:
    return Fetching(1, _NEAR_BYTES, level=1 if rates.fetches_into_l1 else 2)


def fetching_for(arithmetic: Arithmetic, rows: int, rates: Rates) -> Fetching:
    """For tasks of that many rows against a prepared B.

    With few strips, one line at each step would leave gaps in the next panel. That is worse than no
    prefetching, since it throws the hardware's own off the trail.
    """
    if rows > arithmetic.strip_rows * (2 if arithmetic.is_amx else 3):
        return at_leisure(rates)
    is_straight = rates.reads_straight and rows <= arithmetic.strip_rows and not arithmetic.is_amx
    return STRAIGHT if is_straight else IN_RUNS
