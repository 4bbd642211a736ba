"""Runs a plan on made-up operands, to calibrate or to benchmark."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from engines import memory
from engines.execution.job import Job
from engines.execution.steps import Piece
from engines.kernel import AnyPlan, Phases
from engines.operands.operand import Operand
from engines.operands.shelf import Origin, Part, Segment
from engines.ops.dtypes import ALL_DTYPES, Array
from engines.ops.request import TensorSpec
from engines.ops.scalars import Scalars

IDLE_SECONDS = 1e-4
_PATTERN_LENGTH = 65521  # A prime, so that rows differ. Drawing every value would take longer.


class Timing(NamedTuple):
    plan: AnyPlan
    seconds: float
    phases: Phases


def random_array(spec: TensorSpec) -> Array:
    """Values in [−1, 1], or over a narrow integer's range. Zeros would flatter the hardware."""
    dtype, rng = ALL_DTYPES[spec.dtype], np.random.default_rng(0)
    array = memory.empty((math.prod(spec.shape),), dtype.numpy)
    length = min(array.size, _PATTERN_LENGTH)
    pattern: Array
    if dtype.kind == "bool":
        pattern = rng.random(length) < 0.5
    elif dtype.kind == "integer" and dtype.size > 2:  # These may be the numbers of rows.
        pattern = rng.permutation(length)
    elif dtype.kind == "integer":
        pattern = rng.integers(*dtype.limits, length, endpoint=True)
    else:
        pattern = rng.uniform(-1, 1, length)
    if dtype.kind == "complex":
        pattern = pattern + 1j * pattern[::-1]
    pattern = pattern.astype(dtype.numpy)
    for start in range(0, array.size, _PATTERN_LENGTH):
        array[start : start + length] = pattern[: array.size - start]
    return array.reshape(spec.shape, order="F" if spec.column_major else "C")


def as_served(job: Job) -> Job:
    """Finish it after a pause, as a server does. Caches and cores have gone cold by then."""
    time.sleep(IDLE_SECONDS)
    job.finish()
    return job


def timers_for(plans: Sequence[AnyPlan]) -> list[Callable[[], Timing]]:
    """Each runs a plan of one problem as a server would once it is warm.

    They share the forms of the weights, since a copy for each would crowd the caches.
    """
    problem, arrays, origins = plans[0].problem, Scalars().operand, {}
    for name, (stack, _) in problem.inputs.items():
        arrays[name] = array = random_array(TensorSpec(stack.dtype, stack.shape))
        if stack.quantize:
            arrays[name] = stack.quantize.quantize(array[0], memory.lasting(stack.nbytes))
        if name == problem.weights:
            origins[name] = Origin(Segment(array), Part(None, None))

    def run(piece: Piece) -> Timing:
        operands = {name: Operand(array, origins.get(name)) for name, array in arrays.items()}
        job = as_served(Job.of(problem, [piece], operands))
        return Timing(piece.plan, job.seconds, job.phases)

    timers: list[Callable[[], Timing]] = [partial(run, Piece(plan)) for plan in plans]
    for timer in timers:
        timer()  # This prepares the weights.
    return timers


def time_plan(plan: AnyPlan, repeat: int) -> Timing:
    """The run of median duration, after one to warm up."""
    [timer] = timers_for([plan])
    return sorted((timer() for _ in range(repeat)), key=attrgetter("seconds"))[(repeat - 1) // 2]
