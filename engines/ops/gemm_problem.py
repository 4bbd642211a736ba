"""The problem of a matrix product, float or integer. Its inputs are:

a             [count, m, k], or [count, k, m] if transposed; [images, H, W, C] with patches
b             [count, sections · k, n], or [count, n, k] if transposed; or the bytes of
              quantized.py. It may be of a narrower float than `a`
c             [count, m or 1, n or 1], in the accumulator's dtype or, for float32, in 16 bits
bias          [n], in the accumulator's dtype; float32 for the stage `scaled`
a_scale       [m] float32; or for an fp8 `a`, [a_scales, m]
b_scale       [n] float32
a_zero_point  [m] int32
b_zero_point  [n] int32
multiplier    [n] int32, or float32 for a float stage
shift         [n] int32
live          [n] bool: the rows of an edited table that `top_k` may return
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from engines.memo import lazy
from engines.ops.dtypes import COMPLEX, FLOAT8
from engines.ops.problem import LIVE, BatchRun, Box, Cut, Input, Problem, Stack, Window
from engines.ops.quantized import PANEL_COLUMNS
from engines.ops.request import Shape
from engines.ops.scalars import Factor

# Families of problems that have kernels of their own.
GROUPED, FLOAT8_PRODUCT = "grouped convolution", "fp8 product"
FLOAT8_DEPTH = 128  # Of K, for each scale of an fp8 `a` that has several in a row.

# Float32 sums of more terms than this are long, and are accumulated in blocks. Up to here the
# fastest order keeps a sum of random positive terms within 1e-5; in blocks, even equal terms are.
MOST_PLAIN_TERMS = 1 << 15
BLOCK_STEPS = 256  # The most additions in a row, in a long sum.


class Patches(NamedTuple):
    """A's rows as K-sections of images.

    Row (image, y, x) has one section for each filter tap (ky, kx): the channels of the pixel at
    (y · stride_y + ky · dilation_y − top, x · stride_x + kx · dilation_x − left). Outside the
    image it reads the scalar `fill`. A section that is longer than a pixel goes on into the next.
    """

    height: int
    width: int
    out_height: int
    out_width: int
    filter_height: int
    filter_width: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    top: int
    left: int


class FloatEpilogue(NamedTuple):
    """`activation(alpha · sum + beta · c + bias)`, rounded once to `dtype`, or wrapped."""

    dtype: str
    alpha: Factor = None
    beta: Factor = None  # None without `c`.
    c: Stack | None = None
    bias: bool = False
    activation: str = "identity"


StageKind = Literal["integer", "double", "single", "half_even", "half_away", "dequantize", "scaled"]


class IntegerEpilogue(NamedTuple):
    """Zero points are subtracted, bias is added with saturation, and the stage scales to `dtype`.

    `double` and `single` are the fixed-point stage's roundings, the next three the float stage's.
    `scaled` is gemm's, in float32: `activation(alpha · a_scale · b_scale · sum + bias)`.
    Sums may wrap on the way: validation has shown that the corrected sum fits int32.
    """

    dtype: str
    a_zero_point: bool = False
    b_zero_point: bool = False
    bias: bool = False
    stage: StageKind | None = None
    activation: str = "identity"

    @property
    def vectors(self) -> dict[str, str]:
        """The dtypes of its inputs. Those of `a` run along M, and the others along N."""
        wanted = "a_zero_point", "b_zero_point", "bias"
        vectors = {name: "int32" for name in wanted if getattr(self, name)}
        if self.stage == "scaled":
            return vectors | dict.fromkeys(["a_scale", "b_scale"] + ["bias"] * self.bias, "float32")
        if self.stage in ("half_even", "half_away", "dequantize"):
            return vectors | {"multiplier": "float32"}
        return vectors | ({"multiplier": "int32", "shift": "int32"} if self.stage else {})


class Phrasing(NamedTuple):
    """How the caller put a float product. It changes no result, but ACL's rules speak of it."""

    dtypes: tuple[str, str, str | None]  # Of `a` and `b`, and `out.dtype`.
    ranks: tuple[int, int]  # Of `a` and `b`, leading 1s aside.
    c: tuple[str, Shape] | None
    reads_c: bool  # Whether beta is more than negligible.
    broadcast_bias: bool | None
    is_3d: bool
    is_convolution: bool


@dataclass(frozen=True)
class GemmProblem(Problem):
    a: Stack
    b: Stack
    k: int  # Of one section.
    patches: Patches | None
    accumulator: str
    epilogue: FloatEpilogue | IntegerEpilogue
    top_k: int = 0
    constant_b: bool = False  # B is stored, so a form of it may be kept.
    weights_axis: int | None = None
    is_masked: bool = False  # It has the input `live`.
    fast_math: bool = False
    phrasing: Phrasing | None = None
    a_scales: int = 0  # For each row of an fp8 `a`.

    @lazy
    def inputs(self) -> Mapping[str, Input]:
        a, b, epilogue = self.a, self.b, self.epilogue
        inputs = {
            "a": Input(a, "-m" if a.transposed else "m-"),
            "b": Input(b, "n-" if b.transposed else "-n"),
        }
        if self.a_scales:
            inputs["a_scale"] = Input(Stack("float32", 1, self.a_scales, self.m), "-m")
        if isinstance(epilogue, FloatEpilogue):
            inputs |= {"c": Input(epilogue.c, "mn")} if epilogue.c else {}
            vectors = {"bias": self.accumulator} if epilogue.bias else {}
        else:
            vectors = epilogue.vectors
        for name, dtype in (vectors | ({LIVE: "bool"} if self.is_masked else {})).items():
            length, axes = (self.m, "-m") if name.startswith("a_") else (self.n, "-n")
            inputs[name] = Input(Stack(dtype, 1, 1, length), axes)
        return inputs

    def resized(self, shape: Box, stacks: Mapping[str, Stack]) -> Self:
        (batch, m, n), a, b, epilogue = shape, stacks["a"], stacks["b"], self.epilogue
        if isinstance(epilogue, FloatEpilogue):
            epilogue = epilogue._replace(c=stacks.get("c"))
        return replace(self, batch=batch, m=m, n=n, a=a, b=b, epilogue=epilogue)

    @property
    def sections(self) -> int:
        return self.patches.filter_height * self.patches.filter_width if self.patches else 1

    @property
    def groups(self) -> int:
        """Of a convolution. Each has `k` of the channels, and its share of the columns."""
        return max(self.a.columns // self.k, 1) if self.patches else 1

    @property
    def family(self) -> str:
        if self.a.dtype in FLOAT8:
            return FLOAT8_PRODUCT
        return GROUPED if self.groups > 1 else self.context.op

    @property
    def has_long_sums(self) -> bool:
        is_single = self.accumulator in ("float32", "complex64")
        return is_single and self.sections * self.k > MOST_PLAIN_TERMS

    @property
    def out_dtype(self) -> str:
        return self.epilogue.dtype

    @property
    def operations(self) -> int:
        per_product = 8 if self.accumulator in COMPLEX else 2
        return per_product * self.batch * self.m * self.n * self.sections * self.k

    @property
    def weights(self) -> str | None:
        return "b" if self.constant_b else None

    @property
    def units(self) -> Box:
        """Images, quantized panels and filters in groups are not cut."""
        pixels = self.patches.out_height * self.patches.out_width if self.patches else 1
        return 1, pixels, PANEL_COLUMNS if self.b.quantize else self.n if self.groups > 1 else 1

    def _cut(
        self, name: str, batches: range | None, rows: range | None, columns: range | None
    ) -> tuple[Cut, Stack]:
        a, b, pixels = self.a, self.b, self.units[1]
        if name == "a" and self.patches:  # Its images are cut as batches are.
            images = rows and range(rows.start // pixels, rows.stop // pixels)
            cut = Cut(a._replace(runs=(BatchRun(1, a.matrices, 1),)), images, None, None)
            return cut, cut.part._replace(runs=())
        if name == "b" and b.quantize and columns:
            ends = (b.quantize.nbytes(b.rows, n) for n in (columns.start, columns.stop))
            cut = Cut(Stack("uint8", 1, 1, b.nbytes), None, None, range(*ends))
            return cut, b._replace(columns=len(columns))
        return super()._cut(name, batches, rows, columns)

    def piece(self, n: int, is_kept: bool) -> Self:
        problem, _ = self.excerpt(Window(range(self.batch), range(self.m), range(n)))
        return replace(problem, constant_b=is_kept)
