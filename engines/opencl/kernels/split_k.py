"""Split-K fills the device. A last launch adds the splits' sums, and runs the epilogue."""

import math
from itertools import count
from typing import Any

from engines.kernel import Plan
from engines.opencl.device import arguments, device_copies
from engines.opencl.device.device import Device
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, gemm_source
from engines.opencl.model.cost import Rates, Shape, groups_of
from engines.operands.operand import Operands
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Window
from engines.planner.tiling import ceil_div, round_up

QUAD = 1, 1, 4


def splits_for(groups: int, wave: int) -> int:
    """As many as one wave has room for, or more if a third of the device would then be idle."""
    candidates = count(max(wave // groups, 1))
    return next(x for x in candidates if 3 * x * groups >= 2 * round_up(x * groups, wave))


def adding_seconds(rates: Rates, shape: Shape, splits: int) -> float:
    return 8 * splits * math.prod(shape) / rates.memory_bytes_per_second


def adding_program(device: Device, problem: GemmProblem) -> Program:
    sums = arguments.epilogue_defines(problem) | {"STORED": arguments.DTYPE_CODES["float32"]}
    return device.programs.get("reduce_splits", gemm_source(["reduce_splits"], sums))


def partial_sums(pipeline: Pipeline, shape: Shape, splits: int) -> Buffer:
    return pipeline.scratch(16 * splits * groups_of(shape, QUAD))


def reduce_splits(
    pipeline: Pipeline, plan: Plan[GemmProblem, Any], operands: Operands, part: Window,
    partial: Buffer, splits: int, out: Buffer,
) -> None:  # fmt: skip
    threads = pipeline.device.flat_threads
    pipeline.launch(
        plan.program.reduce_splits,
        ceil_div(groups_of(map(len, part), QUAD), threads),
        threads,
        arguments.box_record(part),
        arguments.longs(splits),
        partial,
        arguments.epilogue_record(plan.problem, operands),
        *device_copies.epilogue_buffers(pipeline, plan.problem, operands, part),
        out,
    )
