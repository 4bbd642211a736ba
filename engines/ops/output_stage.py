"""The output stages of integer GEMM: their rules, and their parameters as kernels read them."""

import math
from collections.abc import Iterator

import numpy as np

from engines.ops.configs import FixedPointStage, FloatStage, IntegerStage, OutputStage
from engines.ops.dtypes import DTYPES, Array
from engines.ops.gemm_problem import StageKind
from engines.ops.rules import Violation
from engines.ops.scalars import Scalars

FIELD = "gemm_info.output_stage"


def to_fixed_point(real: Array) -> tuple[Array, Array]:
    """Return int32 (multiplier, shift) with real ≈ multiplier / 2^(31 + shift)."""
    fraction, exponent = np.frexp(real)
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    overflows = multiplier >> 31
    multiplier, shift = multiplier >> overflows, -exponent - overflows
    is_kept = shift <= 31
    return (multiplier * is_kept).astype(np.int32), (shift * is_kept).astype(np.int32)


def channel_parameters(stage: OutputStage) -> dict[str, Array]:
    """The multipliers and shifts, each of length 1 or N."""
    if isinstance(stage, FloatStage):
        return {"multiplier": np.array(stage.real_multiplier, np.float32, ndmin=1)}
    if isinstance(stage, FixedPointStage) and stage.real_multiplier is not None:
        multiplier, shift = to_fixed_point(np.array(stage.real_multiplier, np.float64, ndmin=1))
        return {"multiplier": multiplier, "shift": shift}
    values = {"multiplier": stage.multiplier, "shift": stage.shift}
    return {name: np.array(value, np.int32, ndmin=1) for name, value in values.items()}


def stage_kind(stage: OutputStage) -> StageKind:
    if isinstance(stage, IntegerStage):
        return "integer"
    return "dequantize" if stage.dtype == "float32" else stage.rounding


def stage_scalars(stage: OutputStage) -> Scalars:
    offset = stage.offset if isinstance(stage, IntegerStage) else stage.zero_point
    least, most = (-math.inf, math.inf) if stage.dtype == "float32" else DTYPES[stage.dtype].limits
    low = least if stage.min is None else min(max(stage.min, least), most)
    high = most if stage.max is None else min(max(stage.max, least), most)
    return Scalars(offset=offset, low=low, high=high)


def check_stage(stage: OutputStage, n: int) -> Iterator[Violation]:
    if stage.min is not None and stage.max is not None and stage.min > stage.max:
        message = f"min is {stage.min}; it must be at most max, which is {stage.max}"
        yield Violation("stage.bounds.order", f"{FIELD}.min", message)
    for name in ("multiplier", "shift", "real_multiplier"):
        values = getattr(stage, name, None)
        if isinstance(values, tuple) and len(values) not in (1, n):
            message = f"{name} has {len(values)} values; give one, or N = {n}"
            yield Violation("stage.per_channel.length", f"{FIELD}.{name}", message)
    if isinstance(stage, FixedPointStage) and (ambiguities := list(_check_form(stage))):
        yield from ambiguities
    elif not isinstance(stage, FloatStage):
        least = 0 if isinstance(stage, IntegerStage) else -30
        shifts = channel_parameters(stage)["shift"]
        if wrong := shifts[(shifts < least) | (shifts > 31)].tolist():
            source = "real_multiplier" if stage.shift is None else "shift"
            message = f"{source} gives a shift of {wrong[0]}; it must be {least} to 31"
            yield Violation("stage.shift.range", f"{FIELD}.{source}", message)


def _check_form(stage: FixedPointStage) -> Iterator[Violation]:
    advice = "give multiplier and shift, or real_multiplier alone"
    for name, value in (("multiplier", stage.multiplier), ("shift", stage.shift)):
        if stage.real_multiplier is None and value is None:
            yield Violation("field.missing", f"{FIELD}.{name}", f"{name} is missing; {advice}")
        elif stage.real_multiplier is not None and value is not None:
            message = f"{name} stands beside real_multiplier; {advice}"
            yield Violation("field.value", f"{FIELD}.{name}", message)
