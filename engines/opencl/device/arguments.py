"""What the host tells the kernels: codes, and the records that source/*.cl declare."""

import struct
from typing import get_args

import numpy as np

from engines.operands.operand import Operands
from engines.ops.activations import ACTIVATIONS
from engines.ops.dtypes import ALL_DTYPES, DTYPES
from engines.ops.gemm_problem import (
    BLOCK_STEPS,
    FloatEpilogue,
    GemmProblem,
    IntegerEpilogue,
    Patches,
    StageKind,
)
from engines.ops.mul import MulKind, MulProblem
from engines.ops.problem import MAX_BATCH_RUNS, BatchRun, Problem, Stack, Window
from engines.ops.scalars import Scalars

DTYPE_CODES = {name: code for code, name in enumerate([*ALL_DTYPES, "int4"], 1)}
STAGE_CODES = {name: code for code, name in enumerate(get_args(StageKind), 1)}
KIND_CODES = {name: code for code, name in enumerate(get_args(MulKind), 1)}

# Every program is compiled with these.
PRELUDE = {
    "MAX_BATCH_RUNS": MAX_BATCH_RUNS,
    "BLOCK_STEPS": BLOCK_STEPS,
    **{name.upper(): code for name, code in DTYPE_CODES.items()},
    **{f"STAGE_{name.upper()}": code for name, code in STAGE_CODES.items()},
    **{f"KIND_{name.upper()}": code for name, code in KIND_CODES.items()},
}


def longs(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def box_record(window: Window) -> bytes:
    return longs(*(axis.start for axis in window), *map(len, window))


def stack_record(stack: Stack) -> bytes:
    runs = stack.runs + (BatchRun(1, 1, 0),) * (MAX_BATCH_RUNS - len(stack.runs))
    head = DTYPE_CODES[stack.dtype], stack.rows, stack.columns, stack.transposed
    return longs(*head, *(value for run in runs for value in run))


def weights_defines(b: Stack) -> dict[str, int]:
    """Those of weights.cl."""
    if not (form := b.quantize):
        return {"WEIGHTS": DTYPE_CODES[b.dtype]}
    return {
        "WEIGHTS": DTYPE_CODES[form.values],
        "QUANTIZED": True,
        "GROUP_DEPTH": form.group or 0,
        "ZERO_POINTS": bool(form.zero_points),
    }


def geometry(problem: Problem, box: Window) -> list[bytes]:
    """The records that a kernel takes first."""
    return [box_record(box), *(stack_record(problem.inputs[name].stack) for name in "ab")]


def scalars_of(operands: Operands) -> Scalars:
    return Scalars(*operands["scalars"].host.tolist())


def patches_record(patches: Patches | None, operands: Operands) -> bytes:
    return longs(*patches or [0] * len(Patches._fields), int(scalars_of(operands).fill))


def product_record(problem: MulProblem, operands: Operands) -> bytes:
    dtype, x = DTYPES[problem.result], scalars_of(operands)
    limits = dtype.limits if dtype.kind == "integer" else (0, 0)
    with np.errstate(over="ignore"):  # Only kinds that read the double have such scales.
        scales = _float_bits(x.scale), int(np.float64(x.scale).view(np.int64))
    head = DTYPE_CODES[problem.result], KIND_CODES[problem.kind], int(x.shift), problem.saturate
    return longs(*head, *limits, *map(int, (x.zero_a, x.zero_b, x.zero_out)), *scales)


def epilogue_defines(problem: GemmProblem) -> dict[str, int]:
    """The defines of sums.cl and epilogue.cl, and LONG_SUMS."""
    epilogue = problem.epilogue
    if isinstance(epilogue, IntegerEpilogue):
        return {
            "STORED": DTYPE_CODES["uint8"],
            "ACTIVATED": epilogue.activation != "identity",
            "SCALED": epilogue.stage == "scaled",
        }
    return {
        "STORED": DTYPE_CODES[problem.a.dtype],
        "ACTIVATED": epilogue.activation != "identity",
        "LONG_SUMS": problem.has_long_sums,
    }


def epilogue_record(problem: GemmProblem, operands: Operands) -> bytes:
    if isinstance(problem.epilogue, IntegerEpilogue):
        return _integer_record(problem.epilogue, scalars_of(operands))
    return float_record(problem.epilogue, problem.accumulator, scalars_of(operands))


def float_record(epilogue: FloatEpilogue, accumulator: str, x: Scalars) -> bytes:
    beta = (x.beta_real, x.beta_imaginary) if epilogue.c else (0, 0)  # Unread, it may be any size.
    dtype = DTYPES[accumulator]
    factors = [x.alpha_real, x.alpha_imaginary, *beta][:: 2 // dtype.lanes]
    reals = np.array([*factors, x.activation_a, x.activation_b])
    reals = reals.astype(np.int64) if dtype.is_whole else reals  # So that negatives wrap.
    return (
        longs(DTYPE_CODES[epilogue.dtype], list(ACTIVATIONS).index(epilogue.activation))
        + stack_record(epilogue.c or Stack(accumulator, 1, 1, 1))
        + longs(0)
        + reals.astype(dtype.real).tobytes()
    )


def _integer_record(epilogue: IntegerEpilogue, x: Scalars) -> bytes:
    if epilogue.stage == "scaled":
        return float_record(
            FloatEpilogue(epilogue.dtype, activation=epilogue.activation), "float32", x
        )
    bounds = map(_float_bits if epilogue.stage == "dequantize" else int, (x.low, x.high))
    stage = STAGE_CODES.get(epilogue.stage, 0)
    return longs(DTYPE_CODES[epilogue.dtype], stage, int(x.offset), *bounds)


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))
