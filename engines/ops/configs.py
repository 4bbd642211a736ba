"""What a caller may say about an operation, apart from its operands.

The models are frozen and hashable, so that a plan can be remembered by its request. They check
single values only; anything that relates two fields is a rule with a code of its own.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    Tag,
)
from pydantic_core import PydanticCustomError

from engines.ops.activations import ACTIVATIONS, OTHER_NAMES
from engines.ops.dtypes import DTypeName
from engines.ops.rules import MAX_EXTENT, MAX_RANK

Int32 = Annotated[int, Field(ge=-(2**31), le=2**31 - 1)]
Extent = Annotated[int, Field(ge=0, le=MAX_EXTENT)]
Step = Annotated[int, Field(ge=1, le=2**16)]
Margin = Annotated[int, Field(ge=0, le=2**16)]
Real = Annotated[float, Field(allow_inf_nan=False)]
Side = Annotated[int, Field(strict=True, ge=1, le=MAX_EXTENT)]
Block = tuple[Side, Side]
Real32 = Annotated[float, Field(allow_inf_nan=False, ge=0, le=3.4e38)]

# Choosing a union's member by form gives one error for a bad value, not one for each member.
_BY_FORM = Discriminator(lambda value: "list" if isinstance(value, list | tuple) else "number")
Int32s = Annotated[
    Annotated[Int32, Tag("number")] | Annotated[tuple[Int32, ...], Tag("list")], _BY_FORM
]
Real32s = Annotated[
    Annotated[Real32, Tag("number")] | Annotated[tuple[Real32, ...], Tag("list")], _BY_FORM
]
Scalar = Annotated[
    Annotated[Real, Tag("number")] | Annotated[tuple[Real, Real], Tag("list")], _BY_FORM
]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class LhsInfo(Frozen):
    """How A is tiled. Omitted fields are chosen for the device."""

    m0: Int32 | None = None
    """Rows of a tile."""
    k0: Int32 | None = None
    """Depth of a tile."""
    v0: Int32 | None = None
    """Tiles in a packed row."""
    interleave: StrictBool | None = None
    transpose: StrictBool | None = None


class RhsInfo(Frozen):
    """How B is tiled. Omitted fields are chosen for the device."""

    n0: Int32 | None = None
    """Columns of a tile."""
    k0: Int32 | None = None
    """Depth of a tile."""
    h0: Int32 | None = None
    """Tiles in a packed row."""
    interleave: StrictBool | None = None
    transpose: StrictBool | None = None
    export_to_cl_image: StrictBool | None = None
    """Read packed B through an image."""


class KernelInfo(Frozen):
    """Forces a kernel. `m`, `n` and `k` are checked against the operands if given."""

    name: str = Field(max_length=64)
    lhs_info: LhsInfo = LhsInfo()
    rhs_info: RhsInfo = RhsInfo()
    m: Extent | None = None
    n: Extent | None = None
    k: Extent | None = None


class OutInfo(Frozen):
    dtype: DTypeName | None = None
    """The result's type."""
    shape: tuple[Extent, ...] | None = Field(default=None, max_length=64)
    """Checked against the result's shape, leading 1s aside."""


FunctionName = Annotated[
    Literal[(*ACTIVATIONS, *OTHER_NAMES)],  # type: ignore[valid-type]
    AfterValidator(lambda name: OTHER_NAMES.get(name, name)),
]


class Activation(Frozen):
    function: FunctionName
    a: Real | None = None
    b: Real | None = None


def _short_for(model: type[Frozen], field: str, names: Any) -> BeforeValidator:
    """Let a bare string stand for a model that has only `field`."""
    return BeforeValidator(
        lambda value: {field: value} if isinstance(value, str) else value,
        json_schema_input_type=model | names | None,
    )


OptionalActivation = Annotated[Activation | None, _short_for(Activation, "function", FunctionName)]


class Convolution(Frozen):
    """`a` is `[batch, H, W, C]`, `b` is `[kh, kw, C, N]`, `out` is `[batch, out_h, out_w, N]`."""

    stride: tuple[Step, Step] = (1, 1)
    padding: tuple[Margin, Margin, Margin, Margin] = (0, 0, 0, 0)
    """Top, bottom, left, right."""
    dilation: tuple[Step, Step] = (1, 1)
    filter_layout: Literal["hwio", "oihw"] = "hwio"
    """With `oihw`, `b` is `[N, C, kh, kw]`, as in PyTorch."""
    groups: Side = 1
    """Each group of N / groups filters reads its own C / groups channels, and `b` has that many."""


class ProductInfo(Frozen):
    transpose_a: StrictBool = False
    """The last two axes of `a` are swapped."""
    transpose_b: StrictBool = False
    """The last two axes of `b` are swapped, as in PyTorch's weights."""
    reinterpret_input_as_3d: StrictBool = False
    """`a` is `[batch, D, H, K]`, and M is D·H."""
    depth_output_gemm3d: Extent = 0
    """If above 0, `out` is `[batch, depth, M / depth, N]`."""
    convolution: Convolution | None = None


def _only_false(advice: str) -> AfterValidator:
    def check(flag: bool) -> bool:
        if flag:
            raise PydanticCustomError("unsupported", "only false is offered, so {x}", {"x": advice})
        return flag

    return AfterValidator(check)


_UNPACKED = _only_false("send the plain matrix; the server packs it")


class AclFlags(Frozen):
    """The Arm Compute Library's other flags. They change nothing here."""

    reshape_b_only_on_first_run: StrictBool = True
    """A stored `b` is packed once, and any other each time."""
    is_a_reshaped: Annotated[StrictBool, _UNPACKED] = False
    is_b_reshaped: Annotated[StrictBool, _UNPACKED] = False
    fixed_format: Annotated[StrictBool, _UNPACKED] = False
    retain_internal_weights: Annotated[StrictBool, _only_false("store b, and name it")] = False
    has_pad_y: Annotated[StrictBool, _only_false("send the planes without padding")] = False


class GemmInfo(AclFlags, ProductInfo):
    conjugate_a: StrictBool = False
    conjugate_b: StrictBool = False
    activation: OptionalActivation = None
    broadcast_bias: StrictBool | None = None
    """Says that `c` is one row. Inferred when omitted."""
    fp_mixed_precision: StrictBool = False
    """Accepted for ACL's sake: sums are always at least float32."""
    fast_math: StrictBool = False
    """Allows float32 products in a narrower format."""


class _Stage(Frozen):
    min: Int32 | None = None
    max: Int32 | None = None


class IntegerStage(_Stage):
    """`((x + offset) · multiplier) >> shift`, in as many bits as it takes."""

    type: Literal["integer"]
    dtype: Literal["uint8", "int8", "int16"]
    offset: Int32 = 0
    multiplier: Int32s
    shift: Int32s = 0


class FixedPointStage(_Stage):
    """`x · multiplier / 2^(31 + shift) + zero_point`. Or give `real_multiplier` for both."""

    type: Literal["fixed_point"]
    dtype: Literal["uint8", "int8", "int16"]
    zero_point: Int32 = 0
    multiplier: Int32s | None = None
    shift: Int32s | None = None
    real_multiplier: Real32s | None = None
    rounding: Literal["double", "single"] = "double"


class FloatStage(_Stage):
    """`x · real_multiplier + zero_point`, in float32."""

    type: Literal["float"]
    dtype: Literal["uint8", "int8", "int16", "float32"]
    zero_point: Int32 = 0
    real_multiplier: Real32s
    rounding: Literal["half_even", "half_away"] = "half_even"


OutputStage = IntegerStage | FixedPointStage | FloatStage


class LowpInfo(AclFlags, ProductInfo):
    output_stage: Annotated[OutputStage, Field(discriminator="type")] | None = None


class Quantization(Frozen):
    """A stored `q` stands for `(q − zero_point) · scale`."""

    scale: Annotated[float, Field(allow_inf_nan=False, ge=1e-38, le=3.4e38)]
    zero_point: Int32 = 0


class MulQuantization(Frozen):
    a: Quantization | None = None
    b: Quantization | None = None
    out: Quantization | None = None


class Config(Frozen):
    """The fields of every operation."""

    op: ClassVar[str]

    engine: str = Field(default="auto", max_length=64)
    """`auto`, `cpu`, `opencl`, `opencl:1` for a second device, or `cluster`."""
    kernel: Annotated[KernelInfo | None, _short_for(KernelInfo, "name", str)] = None
    out: OutInfo = OutInfo()
    timeout_ms: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Work that has not finished by then is dropped."""


class ProductConfig(Config):
    top_k: Annotated[int, Field(ge=1, le=MAX_EXTENT)] | None = None
    """Reply with the `values` and `indices` of each row's k largest, in place of `out`."""


class Gemm(ProductConfig):
    """`out = activation(alpha · a @ b + beta · c + bias)`."""

    op = "gemm"

    alpha: Scalar = 1.0
    """A number, or `[re, im]`."""
    beta: Scalar = 1.0
    """`c` is never read when this is 0."""
    gemm_info: GemmInfo = GemmInfo()


class BlockScaledGemm(Gemm):
    """A document gives these as the `block` of an operand."""

    a_block: Block | None = None
    b_block: Block | None = None


class GemmLowp(ProductConfig):
    """`(a − a_zero_point) @ (b − b_zero_point) + bias`, exact in int32, then the output stage."""

    op = "gemmlowp"

    a_zero_point: Int32s = 0
    """A number, or one for each row of `a`."""
    b_zero_point: Int32s = 0
    """A number, or one for each column of `b`."""
    gemm_info: LowpInfo = LowpInfo()


Metric = Literal["dot", "cosine", "l2"]


class Search(Config):
    """For each query of `a`, the `k` rows of the table `b` that score best."""

    op = "search"

    k: Annotated[int, Field(ge=1, le=MAX_EXTENT)] = 10
    """Where fewer rows qualify, the rest have the index −1."""
    metric: Metric = "dot"
    """`l2` is the Euclidean distance, and the least comes first."""
    threshold: Real | None = None
    """Rows that score worse are left out."""


class Mul(Config):
    """`out = a · b · scale`, element by element, broadcast as in NumPy."""

    op = "mul"

    scale: Real = 1.0
    overflow: Literal["saturate", "wrap"] = "saturate"
    rounding: Literal["to_zero", "nearest_up", "nearest_even"] | None = None
    """The default is the one that the scale allows."""
    quantization: MulQuantization = MulQuantization()


class Add(Config):
    """`out = activation(alpha · a + beta · b)`, broadcast as in NumPy. `b` may be left out."""

    op = "add"

    alpha: Scalar = 1.0
    """A number, or `[re, im]`."""
    beta: Scalar = 1.0
    activation: OptionalActivation = None


class Normalize(Config):
    """`a` normalized along its last axis, then `· weight + bias`."""

    op = "normalize"

    kind: Literal["layer", "rms", "l2"] = "layer"
    epsilon: Real32 | None = None
    """By default 1e-5, 1e-6 and 1e-12 for the three kinds."""


class Softmax(Config):
    """The softmax of `scale · a` along its last axis, over the entries that `mask` leaves."""

    op = "softmax"

    scale: Annotated[float, Field(allow_inf_nan=False, ge=-3.4e38, le=3.4e38)] = 1.0
    causal: StrictBool = False
    """Row i of each matrix has only the columns up to i."""


class Take(Config):
    """`a[indices]`, along the first axis. Index −1 gives zeros."""

    op = "take"


Bound = Annotated[int, Field(strict=True, ge=-MAX_EXTENT, le=MAX_EXTENT)]


class View(Config):
    """`a`, sliced, then reshaped, then permuted."""

    op = "view"

    slice: tuple[tuple[Bound | None, Bound | None] | None, ...] = Field((), max_length=MAX_RANK)
    """`[start, stop]` or null for each leading axis. Bounds are as in Python."""
    reshape: Annotated[tuple[Bound, ...], Field(max_length=MAX_RANK)] | None = None
    """0 keeps the length of the axis at that place, and one −1 is inferred."""
    permute: Annotated[tuple[Bound, ...], Field(max_length=MAX_RANK)] | None = None
    """The axes in their new order."""
