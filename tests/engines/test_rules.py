"""A request that trips each rule. Rules of OpenCL kernels alone are tripped in tests/opencl."""

import pytest

from engines.ops.configs import Add, Gemm, GemmLowp, Mul, Normalize, Search, Softmax, Take, View
from engines.ops.request import Request, TensorSpec
from engines.ops.rules import RULES
from tests.support.plans import Planned


def request(kind, dtypes, document=None, **operands):
    """An operand is a shape, or (dtype, shape). None leaves out a default one."""
    specs = {
        name: TensorSpec(*x) if x and isinstance(x[0], str) else TensorSpec(dtypes[name == "b"], x)
        for name, x in operands.items()
        if x is not None
    }
    return Request.of(kind(**(document or {})), specs)


def gemm(document=None, dtype="float32", a=(6, 4), b=(4, 5), **operands):
    return request(Gemm, (dtype, dtype), document, a=a, b=b, **operands)


def lowp(document=None, a=(6, 4), b=(4, 5), **operands):
    return request(GemmLowp, ("uint8", "int8"), document, a=a, b=b, **operands)


def mul(document=None, dtype="int16", a=(3, 4), b=(4,)):
    return request(Mul, (dtype, dtype), document, a=a, b=b)


def add(document=None, dtype="float32", a=(3, 4), b=(4,)):
    return request(Add, (dtype, dtype), document, a=a, b=b)


def other(kind, document=None, a=(3, 4), **operands):
    return request(kind, ("float32", "float32"), document, a=a, **operands)


def info(**fields):
    return {"gemm_info": fields}


def stage(kind="integer", **fields):
    defaults = {"multiplier": 1} if kind == "integer" else {}
    return info(output_stage={"type": kind, "dtype": "int8", **defaults, **fields})


def quantized(names="a b out", zero_point=0, **document):
    parts = {name: {"scale": 0.5, "zero_point": zero_point} for name in names.split()}
    return {"quantization": parts, **document}


FP8 = "float8_e5m2"
CONVOLUTION = info(convolution={})
IMAGE, FILTER = (1, 5, 5, 3), (3, 3, 3, 2)

# The code, the field that it names, a piece of the message, and the request.
CASES = [
    ("field.unknown", "c", "no operand c", lowp(c=(6, 5))),
    ("field.missing", "b", "needs the operand b", gemm(b=None)),
    ("field.missing", "gemm_info.activation.a", "needs a", gemm(info(activation="elu"))),
    ("field.missing", "gemm_info.output_stage.shift", "", lowp(stage("fixed_point", multiplier=1))),
    ("field.missing", "quantization.out", "", mul(quantized("a b"), "uint8")),
    (
        "field.value",
        "gemm_info.output_stage.shift",
        "",
        lowp(stage("fixed_point", shift=1, real_multiplier=1)),
    ),
    ("shape.too_large", "a", "9 axes", gemm(a=(1,) * 7 + (6, 4))),
    ("shape.too_large", "a", "2147483648", gemm(a=(2**31, 4))),
    ("engine.unavailable", "engine", "cluster", gemm({"engine": "cluster"})),
    ("kernel.unknown", "kernel.name", "warp", gemm({"kernel": "warp"})),
    ("kernel.unknown", "kernel.name", "elementwise", mul({"kernel": "hybrid"})),
    ("a.dtype.unsupported", "a", "convert it to float32", gemm(dtype="float8_e5m2fnuz")),
    ("b.dtype.mismatch", "b", "float128", gemm(b=("float128", (4, 5)))),
    ("lowp.a.dtype", "a", "float32", lowp(a=("float32", (6, 4)))),
    ("lowp.b.dtype", "b", "int16", lowp(b=("int16", (4, 5)))),
    ("a.rank", "a", "scalar", gemm(a=())),
    ("b.rank", "b", "scalar", gemm(b=())),
    (
        "convolution.unsupported",
        "gemm_info.convolution",
        "",
        gemm(CONVOLUTION | {"kernel": "gemv"}, a=IMAGE, b=FILTER),
    ),
    ("convolution.rank", "b", "[4, 5]", gemm(CONVOLUTION, a=IMAGE)),
    (
        "convolution.options",
        "gemm_info.transpose_b",
        "",
        gemm(info(convolution={}, transpose_b=True), a=IMAGE, b=FILTER),
    ),
    (
        "convolution.window",
        "b",
        "[7, 3]",
        gemm(info(convolution={"dilation": (3, 1)}), a=IMAGE, b=FILTER),
    ),
    (
        "convolution.groups",
        "gemm_info.convolution.groups",
        "groups is 7",
        gemm(info(convolution={"groups": 7}), a=IMAGE, b=FILTER),
    ),
    ("kernel.tiles", "kernel", "m0 6", gemm({"kernel": {"name": "hybrid", "lhs_info": {"m0": 5}}})),
    ("c.dtype.mismatch", "c", FP8, gemm(c=(FP8, (6, 5)))),
    ("shape.k.mismatch", "b", "K = 7", gemm(b=(7, 5))),
    ("shape.k.mismatch", "b", "transpose_b true", gemm(b=(5, 4))),
    ("shape.k.mismatch", "b", "channels", gemm(CONVOLUTION, a=IMAGE, b=(3, 3, 4, 2))),
    ("c.shape.broadcast", "c", "[1, 5]", gemm(info(broadcast_bias=True), c=(6, 5))),
    ("c.shape.full", "c", "[6, 5]", gemm(c=(5, 6))),
    ("a.shape.k", "kernel.k", "K = 4", gemm({"kernel": {"name": "hybrid", "k": 3}})),
    ("a.shape.m", "kernel.m", "M = 6", gemm({"kernel": {"name": "hybrid", "m": 3}})),
    ("b.shape", "kernel.n", "N = 5", gemm({"kernel": {"name": "hybrid", "n": 3}})),
    ("out.shape", "out.shape", "[6, 5]", gemm({"out": {"shape": (5, 6)}})),
    ("out.dtype.mismatch", "out.dtype", "int8", gemm({"out": {"dtype": "int8"}})),
    ("b.batch", "b", "[3]", gemm(a=(2, 6, 4), b=(3, 4, 5))),
    ("c.batch", "c", "[2, 6, 5]", gemm(c=(2, 6, 5))),
    (
        "gemm3d.depth.divides",
        "gemm_info.depth_output_gemm3d",
        "M = 6",
        gemm(info(depth_output_gemm3d=4)),
    ),
    ("bias.dtype", "bias", FP8, gemm(bias=(FP8, (5,)))),
    ("bias.shape", "bias", "[5]", gemm(bias=(6,))),
    ("scalar.dtype", "alpha", "1e+39", gemm({"alpha": 1e39})),
    (
        "out.dtype.mismatch",
        "out.dtype",
        "complex64",
        gemm({"alpha": (1, 2), "out": {"dtype": "float32"}}),
    ),
    (
        "out.dtype.mismatch",
        "out.dtype",
        "float64",
        gemm({"alpha": 0.5, "out": {"dtype": "int8"}}, "int8"),
    ),
    ("shape.k.mismatch", "b", "filter_layout to oihw", gemm(CONVOLUTION, a=IMAGE, b=(2, 3, 1, 1))),
    ("shape.k.mismatch", "b", "permute it", gemm(CONVOLUTION, a=(1, 3, 5, 5), b=(2, 3, 1, 1))),
    (
        "activation.dtype",
        "gemm_info.activation",
        "relu",
        gemm(info(activation="relu"), "complex64"),
    ),
    ("lowp.out.dtype", "out.dtype", "output_stage", lowp({"out": {"dtype": "int8"}})),
    ("lowp.zero_point.length", "b_zero_point", "N = 5", lowp({"b_zero_point": (1, 2)})),
    ("lowp.zero_point.length", "a_zero_point", "0 values", lowp({"a_zero_point": ()})),
    (
        "lowp.zero_point.length",
        "a_zero_point",
        "convolution",
        lowp(CONVOLUTION | {"a_zero_point": (1,) * 9}, IMAGE, FILTER),
    ),
    ("lowp.zero_point.range", "a_zero_point", "0 to 255", lowp({"a_zero_point": -1})),
    ("lowp.k.overflow", "a", "65793", lowp(a=(1, 65794), b=(65794, 1))),
    ("stage.out.dtype", "out.dtype", "int8", lowp(stage() | {"out": {"dtype": "uint8"}})),
    ("stage.bounds.order", "gemm_info.output_stage.min", "3", lowp(stage(min=3, max=2))),
    ("stage.bias.dtype", "bias", "int32", lowp(bias=("float32", (5,)))),
    ("stage.bias.shape", "bias", "[5]", lowp(bias=("int32", (6,)))),
    (
        "stage.per_channel.length",
        "gemm_info.output_stage.shift",
        "N = 5",
        lowp(stage(shift=(1, 2))),
    ),
    ("stage.shift.range", "gemm_info.output_stage.shift", "0 to 31", lowp(stage(shift=-1))),
    (
        "stage.shift.range",
        "gemm_info.output_stage.real_multiplier",
        "",
        lowp(stage("fixed_point", real_multiplier=2e9)),
    ),
    ("top_k.range", "top_k", "N = 5", gemm({"top_k": 6})),
    ("top_k.range", "top_k", "N = 5", lowp({"top_k": 6})),
    ("b.in_place", "b", "32768 bytes", gemm({"kernel": "direct"}, b=(4, 2049))),
    ("top_k.dtype", "top_k", "complex64", gemm({"top_k": 1}, "complex64")),
    (
        "b.quantize",
        "b.quantize",
        "is real",
        gemm({}, "complex64", b=("float32", (4, 5), False, True, "int8")),
    ),
    ("b.quantize", "b.quantize", "a matrix", gemm(b=("float32", (2, 4, 5), False, True, "int8"))),
    ("scale.dtype", "b", "int8", gemm(b_scale=())),
    ("scale.dtype", "b.scale", "float32", gemm(dtype=FP8, b_scale=("int32", ()))),
    (
        "scale.dtype",
        "a.zero_point",
        "bool",
        gemm(a=(FP8, (6, 4)), a_scale=(), a_zero_point=("bool", ())),
    ),
    (
        "scale.shape",
        "b.scale",
        "[4, 1] for each row or [5] for",
        gemm(b=(FP8, (4, 5)), b_scale=(4,)),
    ),
    ("b.quantize", "a.quantize", "only b", gemm(a=("float32", (6, 4), False, True, "int8"))),
    ("b.quantize", "b.quantize", "only b of gemm", lowp(b=("int8", (4, 5), False, True, "int4"))),
    ("cmul.dtype", "b", "float32", mul(dtype="complex64", b=("float32", (4,)))),
    ("cmul.broadcast", "b", "[5]", mul(dtype="complex64", b=(5,))),
    ("cmul.out.shape", "out.shape", "[3, 4]", mul({"out": {"shape": (4,)}}, "complex64")),
    ("mul.dtype.unsupported", "a", "without quantization", mul(dtype="int8")),
    ("mul.quant.mismatch", "quantization", "both", mul(quantized("a out"))),
    ("mul.quant.mismatch", "b", "uint8", mul(quantized(), b=("uint8", (4,)))),
    ("mul.quant.wrap", "overflow", "saturate", mul(quantized(overflow="wrap"))),
    (
        "mul.quant.zero_point",
        "quantization.a.zero_point",
        "200",
        mul(quantized(zero_point=200), "int8"),
    ),
    ("mul.broadcast", "b", "[3, 4]", mul(b=(3,))),
    ("mul.out.shape", "out.shape", "[3, 4]", mul({"out": {"shape": (12,)}})),
    ("mul.dtype.combination", "out.dtype", "int32", mul({"out": {"dtype": "int32"}})),
    (
        "mul.scale.widening",
        "scale",
        "0.5",
        mul(quantized("a b", scale=0.5, out={"dtype": "int32"})),
    ),
    ("mul.rounding", "rounding", "to_zero", mul({"rounding": "nearest_up"})),
    ("mul.scale.s32", "scale", "1/255", mul({"scale": 1 / 255}, "int32")),
    ("mul.scale.value", "scale", "0.3", mul({"scale": 0.3})),
    ("mul.scale.value", "scale", "-1", mul({"scale": -1}, "float32")),
    ("add.broadcast", "b", "[3, 4]", add(b=(3,))),
    ("add.dtype", "b", FP8, add(b=(FP8, (4,)))),
    ("add.out.dtype", "out.dtype", "int16", add({"out": {"dtype": "int16"}})),
    ("add.out.dtype", "out.dtype", "complex64", add({"out": {"dtype": "float32"}}, "complex64")),
    ("activation.dtype", "activation", "relu", add({"activation": "relu"}, "complex64")),
    ("scalar.dtype", "beta", "1e+39", add({"beta": (0, 1e39)})),
    ("search.dtype", "b", "int32", other(Search, b=("int32", (9, 4)))),
    ("search.filter.dtype", "only", "integers", other(Search, b=(9, 4), only=(2,))),
    ("search.filter.shape", "skip", "only 9", other(Search, b=(9, 4), skip=("bool", (10,)))),
    (
        "search.depth",
        "b",
        "scan",
        other(Search, {"engine": "cpu", "kernel": "screened"}, (70_000,), b=(1, 70_000)),
    ),
    ("row.dtype", "a", "int8", other(Softmax, a=("int8", (3,)))),
    ("normalize.shape", "weight", "[4]", other(Normalize, weight=(3,))),
    ("softmax.mask", "mask", "0 leaves", other(Softmax, mask=(4,))),
    ("softmax.mask", "mask", "[3, 4]", other(Softmax, mask=("bool", (2, 3, 4)))),
    ("take.dtype", "indices", "integers", other(Take, indices=("bool", (3,)))),
    ("view.slice", "slice", "[3, 4]", other(View, {"slice": (None,) * 3})),
    ("view.reshape", "reshape", "12 elements", other(View, {"reshape": (5, -1)})),
    ("view.reshape", "reshape", "one −1", other(View, {"reshape": (-1, -1)})),
    ("view.permute", "permute", "once", other(View, {"permute": (0, 0)})),
    ("out.too_large", "out", "40000000000 bytes", gemm(a=(10**5, 4), b=(4, 10**5))),
    ("out.too_large", "out", "", gemm(a=(10**9, 10**9, 0), b=(0, 0))),
]


@pytest.mark.parametrize(("code", "field", "words", "case"), CASES, ids=[c[0] for c in CASES])
def test_rule(runtime, code, field, words, case):
    deciding = Planned(runtime, case).violations[0]
    assert (deciding.code, deciding.field) == (code, field)
    assert words in deciding.message


def test_every_rule_of_requests_has_a_case():
    of_values = {"search.filter.range", "take.range"}  # The conformance suite trips these.
    codes = {code for code, rule in RULES.items() if rule.scope != "kernel"}
    assert codes <= {each[0] for each in CASES} | of_values


def test_all_violations_are_listed_in_the_order_of_the_table(runtime):
    case = gemm({"out": {"shape": (1,)}}, b=("float64", (7, 5)), bias=(2,))
    codes = [violation.code for violation in Planned(runtime, case).violations]
    assert codes == ["shape.k.mismatch", "out.shape", "bias.shape"]


@pytest.mark.parametrize(
    "case",
    [
        gemm({"beta": 0}, c=("int8", (9, 9, 9))),
        gemm({"out": {"shape": (1, 1, 6, 5)}}, c=(1, 1, 1, 5), bias=(1, 5)),
        gemm(info(fp_mixed_precision=True, fast_math=True, broadcast_bias=True), c=(5,)),
        gemm(info(activation="tanh")),
        lowp(a=(1, 65793), b=(65793, 1)),
        mul({"scale": 0.00392}),
    ],
)
def test_requests_at_the_edge_of_a_rule_are_valid(runtime, case):
    assert Planned(runtime, case).violations == ()
