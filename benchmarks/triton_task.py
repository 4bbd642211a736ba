"""The task that both sides of `triton_round_trip` are timed on. It needs only NumPy."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np


@cache
def _problem(size: int) -> tuple[Any, Any, Any]:
    a, b = np.random.default_rng(0).random((2, size, size), np.float32)
    return a, b, (a[-1, :, None] * b).sum(0)  # No BLAS, whose threads would go on spinning.


def checked_round_trip(multiply: Callable[[Any, Any], Any], size: int) -> float:
    a, b, last_row = _problem(size)
    started = time.perf_counter()
    out = multiply(a, b)
    seconds = time.perf_counter() - started
    assert abs(out[-1] / last_row - 1).max() < 1e-4
    return seconds
