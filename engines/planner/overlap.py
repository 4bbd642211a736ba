"""How every engine's estimate overlaps reading with arithmetic."""

import math


def exposed_reading(reading: float, arithmetic: float) -> float:
    """What reading adds, in the unit of both. They overlap, but less well the closer they are."""
    return math.hypot(reading, arithmetic) - arithmetic
