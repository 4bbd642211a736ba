"""Runs a plan on made-up operands, to calibrate or to benchmark."""

import math
import statistics
from typing import Any, NamedTuple

import numpy as np

from engines import memory
from engines.job import Job
from engines.kernel import Operand, Phases, Plan
from engines.ops.dtypes import DTYPES, Array
from engines.ops.quantized import FORMATS
from engines.ops.request import Request, TensorSpec
from engines.ops.resolve import resolve
from engines.shelf import Origin, Part, Segment

_PATTERN_LENGTH = 65521  # A prime, so that rows differ. Drawing every value would take longer.


class Timing(NamedTuple):
    plan: Plan[Any, Any]
    seconds: float
    phases: Phases


def random_array(spec: TensorSpec) -> Array:
    """Values in [−1, 1], or over an integer type's range. Zeros would flatter the hardware."""
    dtype, rng = DTYPES[spec.dtype], np.random.default_rng(0)
    array = memory.empty((math.prod(spec.shape),), dtype.numpy)
    length = min(array.size, _PATTERN_LENGTH)
    pattern: Array
    if dtype.kind == "integer":
        pattern = rng.integers(*dtype.limits, length, endpoint=True)
    else:
        pattern = rng.uniform(-1, 1, length)
    if dtype.kind == "complex":
        pattern = pattern + 1j * pattern[::-1]
    pattern = pattern.astype(dtype.numpy)
    for start in range(0, array.size, _PATTERN_LENGTH):
        array[start : start + length] = pattern[: array.size - start]
    return array.reshape(spec.shape, order="F" if spec.column_major else "C")


def random_operands(request: Request) -> dict[str, Array]:
    return {name: random_array(spec) for name, spec in request.specs}


def time_plan(plan: Plan[Any, Any], repeat: int) -> Timing:
    """Run the plan once to warm up and `repeat` times more. Return the run of median duration."""
    request = plan.problem.request
    resolution = resolve(request)
    assert resolution.out is not None
    made = random_operands(request)
    arrays = resolution.bind(made)
    origin = Origin(Segment(made["b"]), Part(None, None))  # The first run prepares a constant B.
    if (b := plan.problem.b).quantize:
        weights = made["b"].reshape(b.rows, b.columns)
        arrays["b"] = FORMATS[b.quantize].quantize(weights, memory.lasting(b.nbytes))
    elif "b" not in arrays:
        arrays["b"] = made["b"].reshape(b.shape)
    jobs = []
    for _ in range(1 + repeat):
        operands = {name: Operand(array) for name, array in arrays.items()}
        operands["b"].origin = origin if plan.prepares else None
        job = Job.of(plan, operands, resolution.out)
        job.finish()
        jobs.append(Timing(plan, job.seconds, job.phases))
        del job  # So that the next run reuses its result's pages, as a server's would.
    median = statistics.median_low(job.seconds for job in jobs[1:])
    return next(job for job in jobs[1:] if job.seconds == median)
