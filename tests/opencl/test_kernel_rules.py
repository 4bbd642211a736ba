"""Each rule that belongs to an OpenCL kernel, and the tiles that complete a caller's."""

from itertools import product

import pytest

from engines.ops.configs import Gemm, Mul
from engines.ops.request import Request, TensorSpec
from engines.ops.rules import RULES
from engines.runtime import Runtime
from tests.opencl.support import plan_on, tiles
from tests.support.plans import Planned

RHS, IMAGE = "reshaped_only_rhs", {"export_to_cl_image": True}
HALF_C = TensorSpec("float16", (37, 51))


def case(code, kernel, document=None, device=None, **operands):
    return pytest.param(
        code, {"kernel": kernel, **(document or {})}, device or {}, operands, id=code
    )


CASES = [
    case("a.dtype.unsupported", "native", dtype="bfloat16"),
    case("device.float64", "tiled", device={"has_float64": False}, dtype="float64"),
    case("device.float64", "tiled", {"out": {"dtype": "float64"}}, {"has_float64": False}),
    case("a.dtype.unsupported", "gemv", dtype="complex64"),
    case("b.dtype.mismatch", RHS, b=TensorSpec("float16", (23, 51), stored=True)),
    case("b.quantize", "native", b=TensorSpec("float32", (23, 51), stored=True, quantize="int4")),
    case("a.rank", "native", a=(2, 2, 2, 37, 23)),
    case("b.rank", RHS, b=(2, 2, 23, 51)),
    case("convolution.unsupported", "reshaped", {"gemm_info": {"convolution": {}}},
         a=(1, 5, 5, 3), b=(2, 2, 3, 4)),
    case("tiles.k0.mismatch", tiles("reshaped", {"k0": 8}, k0=4)),
    case("tiles.transpose.same", tiles("reshaped", {"transpose": True}, transpose=True)),
    case("lhs_info.m0.range", tiles(RHS, {"m0": 9})),
    case("lhs_info.m0.range", tiles("native", {"m0": 0})),
    case("lhs_info.m0.range", tiles("reshaped", {"m0": 1})),
    case("lhs_info.m0.transposed", tiles("reshaped", {"m0": 5, "transpose": True})),
    case("lhs_info.k0.range", tiles("reshaped", {"k0": 5})),
    case("lhs_info.v0.range", tiles("reshaped", {"v0": 0})),
    case("rhs_info.k0.range", tiles(RHS, k0=1)),
    case("rhs_info.n0.range", tiles("native", n0=32)),
    case("rhs_info.n0.range", tiles(RHS, n0=-4)),
    case("rhs_info.h0.range", tiles(RHS, h0=0)),
    case("rhs_info.k0.transposed", tiles("reshaped", k0=1, transpose=True)),
    case("kernel.tiles", tiles("tiled", {"m0": 5})),
    case("c.3d_needs_broadcast", RHS, {"beta": 0, "gemm_info": {"depth_output_gemm3d": 1}},
         c=(37, 51)),
    case("image.unsupported", tiles("native", **IMAGE)),
    case("image.n0", tiles(RHS, n0=2, transpose=False, **IMAGE)),
    case("image.k0", tiles("reshaped", k0=3, transpose=True, **IMAGE)),
    case("image.device", tiles(RHS, **IMAGE), device={"max_image": None}),
    case("image.width", tiles(RHS, n0=4, k0=4, h0=2, **IMAGE), device={"max_image": (47, 7)}),
    case("image.height", tiles(RHS, n0=4, k0=4, h0=2, **IMAGE), device={"max_image": (48, 6)}),
    case("c.dtype.mismatch", "native", c=HALF_C),
    case("out.dtype.mismatch", RHS, {"out": {"dtype": "float16"}}),
    case("device.memory", tiles(RHS, h0=2**31 - 1)),
    case("device.memory", tiles("reshaped", {"v0": 2**31 - 1})),
    case("device.memory", "tiled", device={"max_buffer_bytes": 23 * 4 - 1}),
    case("device.memory", "tiled", device={"memory_bytes": 200}),
]  # fmt: skip


def planned_for(engine, document, device=(), **operands):
    vars(engine.hardware).update(device)
    return plan_on(engine, document, **{"a": (37, 23), "b": (23, 51)} | operands)


@pytest.mark.parametrize(("code", "document", "device", "operands"), CASES)
def test_rule(engine, code, document, device, operands):
    assert planned_for(engine, document, device, **operands).violations[0].code == code


def test_an_image_of_another_dtype_breaks_two_rules(engine):
    violations = planned_for(engine, {"kernel": tiles(RHS, **IMAGE)}, dtype="float64").violations
    assert [each.code for each in violations] == ["a.dtype.unsupported", "image.dtype"]


def test_every_rule_of_kernels_has_a_case():
    codes = {code for code, rule in RULES.items() if rule.scope != "request"}
    of_the_cpu = {"b.in_place", "search.depth"}
    assert codes == {each.id for each in CASES} | {"image.dtype"} | of_the_cpu


def test_requests_at_the_edge_of_a_rule_are_valid(engine):
    image = {"kernel": tiles(RHS, n0=4, k0=4, h0=2, **IMAGE)}
    assert not planned_for(engine, image, {"max_image": (48, 7)}).violations
    assert not planned_for(engine, {"kernel": "native", "beta": 1e-5}, c=HALF_C).violations
    assert not planned_for(engine, {"kernel": "native"}, a=(1, 2, 2, 37, 23)).violations
    in_3d = {"kernel": RHS, "gemm_info": {"depth_output_gemm3d": 1}}
    assert not planned_for(engine, in_3d, c=(1, 51)).violations


def test_quantized_products_need_float64(engine):
    engine.hardware.has_float64 = False
    document = {"quantization": {name: {"scale": 0.5} for name in ("a", "b", "out")}}
    planned = plan_on(engine, document, Mul, "uint8", a=(3,), b=(3,))
    assert [each.code for each in planned.violations] == ["device.float64"]


PARTIAL_TILES = [
    ({"m0": 5}, {}), ({"k0": 8}, {}), ({"transpose": True}, {}), ({"k0": 1}, {}), ({"v0": 9}, {}),
    ({}, {"k0": 2}), ({}, {"n0": 3}), ({}, {"transpose": False}), ({}, {"h0": 7}),
]  # fmt: skip


@pytest.mark.parametrize("name", ["native", "reshaped", RHS])
def test_defaults_complete_any_valid_part_of_a_config(engine, name):
    for (lhs, rhs), m in product(PARTIAL_TILES, [1, 37]):
        plan = planned_for(engine, {"kernel": tiles(name, lhs, **rhs)}, a=(m, 23)).chosen
        assert None not in (plan.tiles.lhs_info.m0, plan.tiles.rhs_info.n0, plan.tiles.rhs_info.k0)
        again = planned_for(engine, {"kernel": plan.tiles}, a=(m, 23)).chosen
        assert again.detail._replace(load=None) == plan.detail._replace(load=None)


@pytest.mark.parametrize("name", ["reshaped", RHS])
def test_defaults_suit_an_image(engine, name):
    for rhs, limits in [
        ({"k0": 2}, (99, 99)),
        ({"n0": 3}, (99, 99)),
        ({}, (24, 13)),
        ({}, (999, 1)),
    ]:
        document = {"kernel": tiles(name, **rhs, **IMAGE)}
        assert not planned_for(engine, document, {"max_image": limits}).violations


@pytest.mark.parametrize("kernel", ["gemv", "native"])
def test_a_refusal_says_what_widened_the_product(engine, kernel):
    specs = dict.fromkeys("ab", TensorSpec("float32", (4, 4)))
    specs["bias"] = TensorSpec("float64", (4,))
    (violation,) = Planned(Runtime([engine]), Request.of(Gemm(kernel=kernel), specs)).violations
    assert violation.message.startswith("another operand or out.dtype widens the product, so a ")
