"""The table of validation rules. When several fail, the one that stands first decides."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

MAX_RANK = 8
MAX_EXTENT = 2**31 - 1


class Rule(NamedTuple):
    # A "request" rule holds for every request. A "kernel" rule decides whether one kernel is a
    # candidate, and refuses a request only when the request leaves no other.
    scope: Literal["request", "kernel", "both"]
    requirement: str


RULES = {
    "field.unknown": Rule("request", "Every field and attachment is one the operation knows."),
    "field.missing": Rule("request", "Required fields, operands and parameters are present."),
    "field.value": Rule("request", "Every value has the right type and range."),
    "shape.too_large": Rule("request", f"At most {MAX_RANK} axes, each below 2³¹ long."),
    "engine.unavailable": Rule("request", "The engine that is asked for is present."),
    "kernel.unknown": Rule("request", "An allowed engine has that kernel for this operation."),
    # Operand types and ranks
    "a.dtype.unsupported": Rule(
        "both", "`a` has a dtype that operations take. ACL's kernels take float32 and float16."
    ),
    "b.dtype.mismatch": Rule("both", "Likewise `b`. ACL's kernels need the dtype of `a`."),
    "b.quantize": Rule(
        "both",
        "`quantize` is on a stored `b` of `gemm` that is one real matrix. "
        "On OpenCL, only `tiled`, `gemv`, `weight_only` and `tensor_scaled` take it or a scaled "
        "`b` that stays narrow, and the last two need one.",
    ),
    "scale.dtype": Rule(
        "request", "Scaled values are int8, uint8 or fp8. A scale is a float, a zero point real."
    ),
    "scale.shape": Rule(
        "request",
        "A scale or zero point broadcasts to its values, or has one entry for each block.",
    ),
    "lowp.a.dtype": Rule("request", "`a` is uint8 or int8."),
    "lowp.b.dtype": Rule("request", "`b` is uint8 or int8."),
    "device.float64": Rule("kernel", "The device has double precision, if the job needs it."),
    "a.rank": Rule("both", "`a` has at least one axis; for ACL's kernels, at most 4."),
    "b.rank": Rule("both", "`b` has at least one axis; for ACL's kernels, at most 3."),
    "convolution.unsupported": Rule("kernel", "The kernel can read K-sections."),
    "b.in_place": Rule(
        "kernel", "`direct`: `b` has the dtype of `a`, untransposed, in matrices of up to 32 KiB."
    ),
    "convolution.rank": Rule("request", "`a` is `[batch, H, W, C]` and `b` is `[kh, kw, C, N]`."),
    "convolution.options": Rule("request", "A convolution has no transposes and no 3D fields."),
    "convolution.groups": Rule("request", "`groups` divides C and N, and is 1 if complex."),
    "convolution.window": Rule("request", "The dilated filter fits inside the padded image."),
    # Tiles of ACL's OpenCL kernels
    "tiles.k0.mismatch": Rule("kernel", "`reshaped`: both sides have the same k0."),
    "tiles.transpose.same": Rule("kernel", "`reshaped`: exactly one side is transposed."),
    "lhs_info.m0.range": Rule("kernel", "m0 is 1 to 8; for `reshaped`, 2 to 8."),
    "lhs_info.m0.transposed": Rule("kernel", "`reshaped`: a transposed A has m0 of 2, 3, 4 or 8."),
    "lhs_info.k0.range": Rule("kernel", "`reshaped`: k0 is 1, 2, 3, 4, 8 or 16."),
    "lhs_info.v0.range": Rule("kernel", "`reshaped`: v0 is at least 1."),
    "rhs_info.k0.range": Rule(
        "kernel", "k0 is 1, 2, 3, 4, 8 or 16; `reshaped_only_rhs` does not take 1."
    ),
    "rhs_info.n0.range": Rule(
        "kernel", "n0 is 1, 2, 3, 4, 8 or 16; `reshaped_only_rhs` does not take 1."
    ),
    "rhs_info.h0.range": Rule("kernel", "h0 is at least 1 where B is packed."),
    "rhs_info.k0.transposed": Rule("kernel", "`reshaped`: a transposed B has k0 above 1."),
    "kernel.tiles": Rule("kernel", "Other kernels take only tiles that `estimate` lists for them."),
    "c.3d_needs_broadcast": Rule(
        "kernel", "ACL's kernels take `c` in a 3D mode only as one row, even when beta is 0."
    ),
    "image.unsupported": Rule("kernel", "`native` does not read B from an image."),
    "image.n0": Rule("kernel", "An image of untransposed B has n0 of 4, 8 or 16."),
    "image.k0": Rule("kernel", "An image of transposed B has k0 of 4, 8 or 16."),
    "image.dtype": Rule("kernel", "An image holds float32 or float16."),
    "image.device": Rule("kernel", "The device has images."),
    "image.width": Rule("kernel", "A row of packed B fits the device's widest image."),
    "image.height": Rule("kernel", "The rows of packed B fit the device's tallest image."),
    # Shapes of a product
    "c.dtype.mismatch": Rule(
        "both", "`c` has a dtype that operations take. ACL's kernels need the dtype of `a`."
    ),
    "shape.k.mismatch": Rule("request", "`a` and `b` agree on K."),
    "c.shape.broadcast": Rule("request", "With `broadcast_bias`, `c` is one row of N."),
    "c.shape.full": Rule("request", "The rows and columns of `c` broadcast to the output."),
    "a.shape.k": Rule("request", "`kernel.k`, if given, is K."),
    "a.shape.m": Rule("request", "`kernel.m`, if given, is M."),
    "b.shape": Rule("request", "`kernel.n`, if given, is N."),
    "out.shape": Rule("request", "`out.shape`, if given, is the result's, leading 1s aside."),
    "out.dtype.mismatch": Rule(
        "both", "`out.dtype` can hold the kind of the result. ACL's kernels need that of `a`."
    ),
    "b.batch": Rule("request", "The batch axes of `a` and `b` broadcast."),
    "c.batch": Rule("request", "The batch axes of `c` broadcast to the output."),
    "gemm3d.depth.divides": Rule("request", "`depth_output_gemm3d` divides M."),
    "top_k.range": Rule("request", "`top_k` is at most N."),
    "top_k.dtype": Rule("request", "`top_k` ranks real numbers."),
    "bias.dtype": Rule("request", "`bias` has a dtype that operations take."),
    "bias.shape": Rule("request", "`bias` is `[N]`."),
    "scalar.dtype": Rule("request", "alpha, beta, a and b fit the type that sums are kept in."),
    "activation.dtype": Rule("request", "A complex result takes no activation but `identity`."),
    # Integer products
    "lowp.out.dtype": Rule("request", "Without an output stage, `out` is int32."),
    "lowp.zero_point.length": Rule("request", "One zero point, or one per row or column."),
    "lowp.zero_point.range": Rule("request", "A zero point fits its operand's dtype."),
    "lowp.k.overflow": Rule("request", "No input of these dtypes could overflow an int32 sum."),
    "stage.out.dtype": Rule("request", "`out.dtype`, if given, is the stage's."),
    "stage.bounds.order": Rule("request", "`min` is at most `max`."),
    "stage.bias.dtype": Rule("request", "The bias of an integer product is int32."),
    "stage.bias.shape": Rule("request", "The bias of an integer product is `[N]`."),
    "stage.per_channel.length": Rule("request", "There are 1 or N multipliers and shifts."),
    "stage.shift.range": Rule("request", "Shifts are 0 to 31; for `fixed_point`, −30 to 31."),
    # Element-wise products
    "cmul.dtype": Rule("request", "If one operand is complex, all three have one dtype."),
    "cmul.broadcast": Rule("request", "Complex operands broadcast."),
    "cmul.out.shape": Rule("request", "A complex `out.shape` is the broadcast shape."),
    "mul.dtype.unsupported": Rule(
        "request", "Operands are floats, uint8, int16 or int32; quantized, uint8, int8 or int16."
    ),
    "mul.quant.mismatch": Rule("request", "If one input is quantized, both are, in one dtype."),
    "mul.quant.wrap": Rule("request", "Quantized results saturate."),
    "mul.quant.zero_point": Rule("request", "A zero point fits its dtype; for int16 it is 0."),
    "mul.broadcast": Rule("request", "`a` and `b` broadcast."),
    "mul.out.shape": Rule("request", "`out.shape`, if given, is the broadcast shape."),
    "mul.dtype.combination": Rule(
        "request",
        "All three dtypes are equal, or uint8 × uint8 or int16 gives int16, "
        "or quantized int16 × int16 gives int32.",
    ),
    "mul.scale.widening": Rule("request", "Quantized int16 to int32 has scale 1."),
    "mul.rounding": Rule("request", "Scale 1/255 rounds to nearest; any other rounds to zero."),
    "mul.scale.s32": Rule("request", "int32 does not take scale 1/255."),
    "mul.scale.value": Rule(
        "request", "Scale is at least 0; for plain integers, 1/255 or 2⁻ⁿ with n from 0 to 15."
    ),
    # Element-wise sums
    "add.broadcast": Rule("request", "`a` and `b` broadcast."),
    "add.dtype": Rule("request", "`a` and `b` have dtypes that operations take."),
    "add.out.dtype": Rule("request", "`out.dtype` can hold the kind of the result."),
    # Search
    "search.dtype": Rule("request", "Queries and tables are floats, uint8 or int8."),
    "search.filter.dtype": Rule("request", "`only` and `skip` are integers or bool."),
    "search.filter.shape": Rule(
        "request",
        "A filter is one list, or one for each query. A mask is no longer than the table.",
    ),
    "search.filter.range": Rule(
        "request", "A filter's numbers are rows of the table, or −1. Only a run checks this."
    ),
    "search.depth": Rule("kernel", "`screened`: rows have at most 65,536 elements."),
    # Between products
    "row.dtype": Rule("request", "`normalize` and `softmax` take and give floats."),
    "normalize.shape": Rule("request", "`weight` and `bias` are as long as a row of `a`."),
    "softmax.mask": Rule("request", "`mask` is bool or integer, and broadcasts to `a`."),
    "take.dtype": Rule("request", "`indices` are integers."),
    "take.range": Rule("request", "Each index is a row of `a`, or −1. Only a run checks this."),
    "view.slice": Rule("request", "`slice` has no more entries than `a` has axes."),
    "view.reshape": Rule("request", "`reshape` keeps the number of elements."),
    "view.permute": Rule("request", "`permute` lists each axis once."),
    # Sizes
    "device.memory": Rule("kernel", "The job's buffers fit the device."),
    "out.too_large": Rule("request", "The result fits the server's limit."),
}

_PRECEDENCE = {code: place for place, code in enumerate(RULES)}


@dataclass(frozen=True)
class Violation:
    code: str
    field: str
    message: str  # The values seen, and what would be right.

    def __post_init__(self) -> None:
        if self.code not in RULES:
            raise KeyError(f"{self.code} is not in the table of rules")


def ranked(violations: Iterable[Violation]) -> tuple[Violation, ...]:
    """Drop repeats, and put the deciding violation first."""
    return tuple(sorted(dict.fromkeys(violations), key=lambda each: _PRECEDENCE[each.code]))


def one_of(choices: Iterable[object]) -> str:
    """Write choices for a message: "2, 3 or 4"."""
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last
