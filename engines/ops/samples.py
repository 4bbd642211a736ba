"""Requests that the engines make of themselves, to calibrate and to test."""

from engines.ops.configs import Gemm, GemmLowp, Mul
from engines.ops.gemm_problem import GemmProblem
from engines.ops.quantized import FormatName
from engines.ops.request import Request, TensorSpec
from engines.ops.table import resolve


def product(
    m: int, n: int, k: int, dtype: str = "float32", *, b_dtype: str | None = None,
    out: str | None = None, stored: bool = False, quantize: FormatName | None = None,
    **info: object,
) -> Request:  # fmt: skip
    """Bytes meet int8, unless `b_dtype` says otherwise."""
    is_lowp = dtype in ("uint8", "int8")
    a = TensorSpec(dtype, (k, m) if info.get("transpose_a") else (m, k))
    b_dtype = b_dtype or ("int8" if is_lowp else dtype)
    b = TensorSpec(b_dtype, (n, k) if info.get("transpose_b") else (k, n), False, stored, quantize)
    fields = {"gemm_info": info, "out": {"dtype": out}}
    return Request.of((GemmLowp if is_lowp else Gemm).model_validate(fields), {"a": a, "b": b})


def elementwise(length: int) -> Request:
    return Request.of(Mul(), dict.fromkeys("ab", TensorSpec("float32", (length,))))


def problem_of(request: Request) -> GemmProblem:
    problem = resolve(request).problem
    assert isinstance(problem, GemmProblem)
    return problem
