"""`weight_only`, whose matrix instruction is emulated where the device lacks it."""

from dataclasses import replace

import numpy as np
import pytest

from engines.opencl.kernels.tensor_core import weight_only
from engines.opencl.kernels.tensor_core.weight_only import Strip
from engines.ops.configs import Gemm
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.engines.test_precision_conformance import LONGEST_PLAIN, check_long, equal_terms
from tests.opencl.support import forced, plan_on
from tests.opencl.warp_emulation import add_kernel
from tests.support import oracle
from tests.support.harness import Subject, stored, tensors
from tests.support.plans import Planned
from tests.support.scaled import E4M3, E5M2, scaled
from tests.support.scaled import check as check_scaled

# Around an octet and a strip; a quad and a panel; a quarter, a step and a batch of them.
SIZES = [
    (1, 1, 1), (7, 63, 31), (8, 65, 33), (9, 255, 129), (16, 257, 257), (17, 3, 64), (33, 130, 530),
    (64, 70, 32), (2, 5, 1064),
]  # fmt: skip


@pytest.fixture(params=["int8", "int4"])
def quantize(request):
    return request.param


@pytest.fixture
def subject(engine, monkeypatch):
    add_kernel("weight_only", engine, monkeypatch)
    return Subject(Runtime([engine]), engine.name, "weight_only")


def multiply(subject, quantize, document=None, **arrays):
    given = arrays | {"b": stored(arrays["b"], quantize=quantize)}
    (result,) = subject.results(Gemm, document or {}, given)
    return result


def check(subject, quantize, document=None, **arrays):
    expected = oracle.gemm(
        document or {}, **arrays | {"b": oracle.dequantized(arrays["b"], quantize)}
    )
    oracle.assert_close(multiply(subject, quantize, document, **arrays), *expected, "float32")


@pytest.mark.parametrize(
    "case",
    [("uint8", (70,), "uint8"), ("int8", [64, 3], "int8"), (E4M3, [128, 128]), (E5M2, (70,))],
    ids=str,
)
def test_scaled_weights(subject, case):
    dtype, *scaling = case
    for k in (296, 37):
        assert check_scaled(subject, **tensors(a=(3, k)), b=scaled(dtype, (k, 70), *scaling))


@pytest.mark.parametrize("dtype", ["int8", E4M3, E5M2])
def test_every_code(subject, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    # A quad with a sum that is not finite is taken again, without the instruction.
    b = np.repeat(codes, 4)[None]
    given = {"a": np.ones((1, 1), np.float32), "b": b, "b_scale": np.ones(1)}
    (result,) = subject.results(Gemm, {}, given)
    np.testing.assert_array_equal(result, b.astype(np.float32))


def test_a_long_sum_is_carried(subject, quantize):
    a, b = equal_terms(1, 2, LONGEST_PLAIN + 9000)
    given = {"a": a, "b": stored(b, quantize=quantize)}
    check_long(subject, {}, given, b=oracle.dequantized(b, quantize))


def test_sizes_around_every_edge(subject, quantize):
    for m, n, k in SIZES:
        x = tensors(a=(m, k), b=(k, n), bias=(n,))
        x["b"] *= np.logspace(-3, 3, n, dtype=np.float32)
        check(subject, quantize, {"gemm_info": {"activation": "relu"}}, **x)


@pytest.mark.parametrize(("quantize", "dtype"), [("int8", "float16"), ("int4", "bfloat16")])
def test_batches_of_a_narrow_transposed_a_in_windows(subject, quantize, dtype):
    x = tensors(dtype, a=(3, 300, 7), b=(300, 200))
    x["b"][5, 3], x["b"][40, 130] = np.nan, np.inf
    document = {"gemm_info": {"transpose_a": True}, "out": {"dtype": "float32"}}
    check(replace(subject, window_shape=(2, 5, 100)), quantize, document, **x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_a_in_aligned_rows(subject, quantize, dtype):
    check(subject, quantize, {"out": {"dtype": "float32"}}, **tensors(dtype, a=(9, 72), b=(72, 70)))


def test_every_bit_of_a_counts_at_any_magnitude(subject, quantize):
    greatest, rng = {"int8": 127, "int4": 7}[quantize], np.random.default_rng(0)
    exponents = np.array([-149, -135, -126, -115, -81, -79, 0, 126])[:, None]
    a = (rng.uniform(-2, 2, (8, 32)) * 2.0**exponents).astype(np.float32)
    a[:, 0] = 0
    b = np.eye(32, dtype=np.float32)
    b[0] = greatest  # So that every scale is 1.
    np.testing.assert_array_equal(multiply(subject, quantize, a=a, b=b), a)


def test_a_small_a_meets_huge_weights(subject, quantize):
    a = np.repeat(np.float32([[2**-41], [2**-81]]), 64, axis=1)
    check(subject, quantize, a=a, b=np.full((64, 5), 2**126, np.float32))


def test_infinity_and_nan_stay_in_their_rows(subject, quantize):
    x = tensors(a=(5, 40), b=(40, 70))
    x["a"][0, 3], x["a"][2, 39] = np.inf, -np.inf
    x["a"].view(np.uint32)[3, 7] = 0x7F800001  # A NaN whose leading half is infinity's.
    with np.errstate(invalid="ignore"):
        check(subject, quantize, **x)


@pytest.mark.parametrize("strip", [Strip(1, 8), Strip(2, 4), Strip(4, 2)], ids=str)
def test_every_strip(subject, quantize, strip, monkeypatch):
    kind = weight_only.WeightOnly
    monkeypatch.setattr(kind, "plans", lambda self, problem: [self.plan_strip(problem, strip)])
    check(subject, quantize, **tensors(a=(35, 328), b=(328, 67)))


def test_a_plain_b_is_refused(subject):
    planned = plan_on(subject.runtime.engines[0], {"kernel": "weight_only"}, a=(4, 32), b=(32, 64))
    assert [each.code for each in planned.violations] == ["b.quantize"]


def test_if_it_fails_its_self_test_it_is_dropped_and_tiled_serves(subject, engine, monkeypatch):
    source_for = weight_only.source_for
    monkeypatch.setattr(weight_only, "source_for", lambda x: source_for(x).replace("c308", "c307"))
    a, b = tensors(a=(5, 70), b=(70, 40)).values()
    given = {"a": a, "b": stored(b, quantize="int4")}
    (result,) = forced(engine, "weight_only").results(Gemm, {}, given)
    oracle.assert_close(result, *oracle.gemm({}, a, oracle.dequantized(b, "int4")), "float32")
    assert "were wrong" in engine.dropped["weight_only"]

    later = Planned(Runtime([engine]), Request.of(Gemm(), given))
    assert {plan.kernel.name for plan in later.plans} - {"tensor_scaled"} == {"tiled", "gemv"}
