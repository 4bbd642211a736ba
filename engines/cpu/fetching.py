"""The ways in which a tile asks for B before it needs it."""

from typing import NamedTuple

from engines.cpu.arithmetic import Arithmetic
from engines.cpu.code import CACHE_LINE
from engines.cpu.machine import ISA


class Fetching(NamedTuple):
    runs: int  # Of the next block, which it brings into L2.
    near_bytes: int  # How far ahead it brings its own panel into L1; 0 leaves that to the hardware.

    @property
    def is_hurried(self) -> bool:
        return self.runs != 1


_NEAR_BYTES = 1024 if ISA.vector_bytes == CACHE_LINE else 0  # Narrower vectors need no help.

AT_LEISURE = Fetching(1, _NEAR_BYTES)
IN_RUNS = Fetching(4, _NEAR_BYTES)
IN_FEW_RUNS = Fetching(2, 0)
STRAIGHT = Fetching(0, 4096)


def fetching_for(arithmetic: Arithmetic, rows: int, reads_straight: bool) -> Fetching:
    """For tasks of that many rows against a prepared B.

    With few strips, one line at each step would leave gaps in the next panel. That is worse than no
    prefetching, since it throws the hardware's own off the trail. Some CPUs get several runs from
    memory faster than one, and others do best if B is read straight through.
    """
    if rows > arithmetic.strip_rows * (2 if arithmetic.is_amx else 3):
        return AT_LEISURE
    if arithmetic.is_amx or not reads_straight:
        return IN_RUNS
    if rows <= arithmetic.strip_rows:
        return STRAIGHT
    return IN_FEW_RUNS if arithmetic.row_bytes > CACHE_LINE else IN_RUNS
