"""How every engine's estimate overlaps reading with arithmetic."""

import math


def exposed_reading(reading: float, arithmetic: float, norm: float = 2) -> float:
    """What reading adds, in the unit of both.

    They overlap, but less well the closer they are, and the lower the `norm`.
    """
    return math.pow(reading**norm + arithmetic**norm, 1 / norm) - arithmetic
