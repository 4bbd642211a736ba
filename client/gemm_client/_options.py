"""What callers may say: the fields of the HTTP API, with `gemm_info` and `out` flattened."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike, DTypeLike

from gemm_client._operands import Operand, Step


class Options(TypedDict, total=False):
    engine: str | None
    kernel: str | Mapping[str, Any] | None
    out_dtype: DTypeLike | None
    out_shape: Sequence[int] | None
    timeout_ms: float | None


class ProductOptions(Options, total=False):
    bias: Operand | None
    transpose_a: bool
    transpose_b: bool
    reinterpret_input_as_3d: bool
    depth_output_gemm3d: int
    reshape_b_only_on_first_run: bool
    is_a_reshaped: Literal[False]
    is_b_reshaped: Literal[False]
    fixed_format: Literal[False]
    retain_internal_weights: Literal[False]
    has_pad_y: Literal[False]
    convolution: Mapping[str, Sequence[int] | str | int] | None


class GemmOptions(ProductOptions, total=False):
    c: Operand | None
    conjugate_a: bool
    conjugate_b: bool
    alpha: complex
    beta: complex
    activation: str | Mapping[str, Any] | None
    broadcast_bias: bool | None
    fp_mixed_precision: bool
    fast_math: bool


class GemmLowpOptions(ProductOptions, total=False):
    a_zero_point: ArrayLike
    b_zero_point: ArrayLike
    output_stage: Mapping[str, Any] | None


class MulOptions(Options, total=False):
    scale: float
    overflow: Literal["saturate", "wrap"]
    rounding: Literal["to_zero", "nearest_up", "nearest_even"] | None
    quantization: Mapping[str, Mapping[str, Any]] | None


class AddOptions(Options, total=False):
    alpha: complex
    beta: complex
    activation: str | Mapping[str, Any] | None


class SearchOptions(Options, total=False):
    metric: Literal["dot", "cosine", "l2"]
    threshold: float | None
    only: Operand | Set[int] | None
    skip: Operand | Set[int] | None


class NormalizeOptions(Options, total=False):
    kind: Literal["layer", "rms", "l2"]
    epsilon: float | None
    weight: Operand | None
    bias: Operand | None


class SoftmaxOptions(Options, total=False):
    scale: float
    causal: bool
    mask: Operand | None


class ViewOptions(Options, total=False):
    slice: Sequence[Sequence[int | None] | None] | None
    reshape: Sequence[int] | None
    permute: Sequence[int] | None


class TableOptions(TypedDict, total=False):
    dtype: DTypeLike | None
    header: Literal["present", "absent"] | None
    separator: Literal["comma", "semicolon", "tab", "space"] | None
    decimal: Literal["point", "comma"] | None


class ChainOptions(TypedDict, total=False):
    outputs: Sequence[str | Step] | None
    engine: str | None
    store_as: str | None
    etag: str | None
    overwrite: bool
    timeout_ms: float | None


SELECTORS = ("only", "skip", "indices", "mask")  # Numbers of rows, or truth values.
OPERANDS = ("a", "b", "c", "bias", "weight", *SELECTORS)
ZERO_POINTS = ("a_zero_point", "b_zero_point")

# Where each flattened option belongs in the request's document. Only products have `gemm_info`.
NESTED = {
    "out_dtype": ("out", "dtype"),
    "out_shape": ("out", "shape"),
    **{
        name: ("gemm_info", name)
        for name in (
            "activation",
            "broadcast_bias",
            "conjugate_a",
            "conjugate_b",
            "convolution",
            "depth_output_gemm3d",
            "fast_math",
            "fixed_format",
            "fp_mixed_precision",
            "has_pad_y",
            "is_a_reshaped",
            "is_b_reshaped",
            "output_stage",
            "reinterpret_input_as_3d",
            "reshape_b_only_on_first_run",
            "retain_internal_weights",
            "transpose_a",
            "transpose_b",
        )
    },
}
