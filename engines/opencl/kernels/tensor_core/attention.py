"""`attention` in 16-bit floats. Where it refuses, a chain's own steps run."""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import cast

import numpy as np

from engines import hurry
from engines.calibration.self_test import AttentionTest
from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, source_of
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.base import Detail, DeviceKernel
from engines.opencl.kernels.streamed import THREADS, options_for
from engines.opencl.model.cost import LaunchCost, Load, Shape
from engines.operands.operand import Operands
from engines.ops.attention import NAMES, UNFUSED, AttentionProblem, Matrices, scale_range
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import HALVES
from engines.ops.problem import MAX_BATCH_RUNS, Window
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div

KEYS, ROWS, UNIT = 64, 64, 8  # ROWS are those of a group for each of its strips.
MOST_COLUMNS = 128  # Of a head. The blocks of more would not fit shared memory.
# A multiprocessor's for ROWS by KEYS: the softmax, and each column of q and of v.
BLOCK_CYCLES, COLUMN_CYCLES = 150, 4
STARTING_SECONDS = 4e-6
CROWD = 3  # Fewer groups on a multiprocessor leave it waiting.

AttentionPlan = Plan[AttentionProblem, Detail[int]]


class Attention(DeviceKernel[AttentionProblem, int]):
    """Its config is the strips of 16 queries that a warp takes."""

    name = "attention"
    operations = ("attention",)

    def __init__(self, engine: DeviceHost) -> None:
        super().__init__(engine)
        self._passes = cache(self._test)

    def validate(self, problem: AttentionProblem) -> Iterator[Violation]:
        is_in_units = all(_is_in_units(x) for name, x in problem.operands if name in NAMES)
        columns = problem.depth, problem.width
        is_narrow = all(x % UNIT == 0 and x <= MOST_COLUMNS for x in columns)
        takes = problem.dtype in HALVES and is_in_units and is_narrow
        # Nothing can stand in for it, so it is tested before it may be chosen.
        if not (takes and self.footprint(1).fits(problem) and self._passes(problem.dtype)):
            yield UNFUSED

    def _test(self, dtype: str) -> bool:
        hurry.need(hurry.BUILD_SECONDS)
        test = AttentionTest(dtype)
        if failure := self.find_failure(test, self.plans(test.problem)[0]):
            self.engine.dropped[self.name] = failure
        return not failure

    def plans(self, problem: AttentionProblem) -> list[AttentionPlan]:
        """Two strips share their loads of k and v, where registers and the groups suffice."""
        groups = problem.batch * problem.heads * ceil_div(problem.m, 2 * ROWS)
        is_full = groups >= CROWD * self.device.units and -problem.m % (2 * ROWS) < ROWS
        strips = 1 + (is_full and max(problem.depth, problem.width) <= 64)
        load = Load(partial(self._cost, problem, strips), strips * ROWS, problem.n, streams=True)
        return [self.plan(problem, strips, KernelInfo(name=self.name), load)]

    def _cost(self, problem: AttentionProblem, strips: int, shape: Shape) -> LaunchCost:
        device, groups = self.device, _groups(problem, strips, shape)
        blocks = ceil_div(problem.keys, KEYS * (1 + problem.causal)) + 1
        cycles = strips * blocks * (BLOCK_CYCLES + COLUMN_CYCLES * (problem.depth + problem.width))
        seconds = max(ceil_div(groups, device.units), CROWD) * cycles / device.hertz
        moved = 4 * math.prod(shape) * 2 / self.engine.rates.memory_bytes_per_second
        return LaunchCost(seconds, max(moved - seconds, 0.0), STARTING_SECONDS)

    def build(self, problem: AttentionProblem, config: int) -> Program:
        options = options_for(crowd_for(problem, config))
        return self.device.programs.get(
            self.name, source_for(defines_for(problem, config)), options
        )

    def enqueue(
        self, pipeline: Pipeline, plan: AttentionPlan, operands: Operands, part: Window, out: Buffer
    ) -> None:
        problem, scale = plan.problem, arguments.scalars_of(operands).scale
        size = np.float32(np.clip(abs(scale) * math.log2(math.e), *scale_range(problem.dtype)))
        numbers = problem.heads, problem.keys, 0x80008000 * (scale < 0), int(size.view(np.int32))
        found, names = dict(problem.operands), (*NAMES, "mask")
        pipeline.launch(
            plan.program,
            _groups(problem, plan.detail.config, cast(Shape, tuple(map(len, part)))),
            THREADS,
            arguments.box_record(part),
            arguments.longs(*numbers, *_padded(problem.lead, 1)),
            *(_record(found.get(name, found["q"])) for name in names),
            *(device_copies.whole(pipeline, operands[x]) if x in found else None for x in names),
            out,
        )


def crowd_for(problem: AttentionProblem, strips: int) -> int:
    """The groups whose registers fit a multiprocessor."""
    columns = max(problem.depth, problem.width)
    return (5 if columns <= 32 else 3) if strips == 1 else (3 if columns <= 32 else 2)


def defines_for(problem: AttentionProblem, strips: int) -> dict[str, int]:
    mask = dict(problem.operands).get("mask")
    return {
        "IS_AMPERE_OR_LATER": True,
        "IS_CAPPED": True,
        "IN_FLOAT16": problem.dtype == "float16",
        "DEPTH": problem.depth // UNIT,
        "WIDTH": problem.width // UNIT,
        "STRIPS": strips,
        "CAUSAL": problem.causal,
        "MASK": 1 + mask.column_stride if mask else 0,
    }


def source_for(defines: Mapping[str, int]) -> str:
    return source_of(["warp", "attention"], defines)


def _groups(problem: AttentionProblem, strips: int, shape: Shape) -> int:
    return shape[0] * problem.heads * ceil_div(shape[1], strips * ROWS)


def _is_in_units(x: Matrices) -> bool:
    offsets = x.start, x.row_stride, *x.strides
    return x.column_stride == 1 and not any(each % UNIT for each in offsets)


def _record(x: Matrices) -> bytes:
    return arguments.longs(x.start, x.row_stride, *_padded(x.strides, 0))


def _padded(values: tuple[int, ...], fill: int) -> tuple[int, ...]:
    return (fill,) * (MAX_BATCH_RUNS - len(values)) + values
