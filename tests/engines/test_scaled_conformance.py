"""Scaled operands on every kernel, against float64 products of the values that they stand for."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from engines.ops.configs import BlockScaledGemm, Gemm
from engines.ops.gemm_problem import MOST_PLAIN_TERMS
from engines.ops.request import Request
from engines.ops.scaled import MOST_INTEGER_TERMS
from engines.ops.table import resolve
from tests.support import oracle
from tests.support.harness import tensors
from tests.support.scaled import DTYPES, E4M3, E5M2, Scaled, check, request_of, scaled

TRANSPOSED = {"gemm_info": {"transpose_b": True}}
K, N = 300, 133  # Short last blocks, groups and panels.

# The dtype of B, its scale's shape or its block, and the dtype of its zero point.
NARROW = [
    ("int8", (), None),
    ("uint8", (N,), "uint8"),
    ("int8", [32, 1], "int8"),
    ("uint8", [192, 50], None),
    (E4M3, (1, N), None),
    (E4M3, [128, 128], None),
    (E4M3, [256, 7], "float32"),
    (E5M2, [1000, 3], None),
]


def floats(*shape, dtype="float32"):
    return tensors(dtype, x=shape)["x"]


def transposed(x):
    parts = {name: np.atleast_2d(part).T for name, part in x.parts.items()}
    return Scaled(x.values.T.copy(), parts, x.block and x.block[::-1])


def problem_of(document=None, **operands):
    document, given, _ = request_of(document or {}, **operands)
    return resolve(Request.of(BlockScaledGemm(**document), given)).problem


@pytest.mark.parametrize("case", NARROW, ids=str)
def test_weights_are_read_at_their_own_width(float_kernel, case):
    dtype, by, zero_point = case
    b = scaled(dtype, (K, N), by, zero_point)
    assert problem_of(a=floats(1, K), b=b).b.nbytes < 2.6 * K * N  # With all of its padding.
    check(float_kernel, a=floats(1, K), b=b)
    check(float_kernel, TRANSPOSED, a=floats(11, K), b=transposed(b))
    check(float_kernel, kept="", a=floats(3, 1), b=scaled(dtype, (1, 16), (), zero_point))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_a_meets_narrow_weights_as_it_is(float_kernel, dtype):
    b, wide = scaled(E4M3, (K, N), [128, 128]), {"out": {"dtype": "float32"}}
    assert problem_of(a=floats(1, K, dtype=dtype), b=b).a.dtype == dtype
    check(float_kernel, out=dtype, a=floats(1, K, dtype=dtype), b=b)
    check(
        float_kernel, wide | {"gemm_info": {"transpose_a": True}}, a=floats(K, 11, dtype=dtype), b=b
    )


def test_in_windows_with_an_epilogue(float_kernel):
    x = tensors(a=(2, 3, 70), c=(2, 3, 600), bias=(600,))
    b = scaled("int8", (70, 600), [32, 100], "int8", scale="bfloat16")
    subject = replace(float_kernel, window_shape=(1, 4, 256))
    check(subject, {"alpha": 0.5, "beta": 2}, b=b, **x)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_code_of_fp8(float_kernel, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)[None]
    one = np.ones((1, 1), np.float32)
    for arrays in ({"a": one, "b": codes}, {"a": codes.T.copy(), "b": one}):
        for result in float_kernel.results(Gemm, {}, arrays):
            np.testing.assert_array_equal(result.ravel(), codes.ravel().astype(np.float32))


@pytest.mark.parametrize("wide", ["float16", "bfloat16"])
@pytest.mark.parametrize("dtype", ["int8", E4M3, E5M2])
def test_every_code_against_16_bits(float_kernel, dtype, wide):
    b = Scaled(np.arange(256, dtype=np.uint8).view(dtype)[None], {"scale": np.ones(1)})
    check(float_kernel, {"out": {"dtype": "float32"}}, a=np.ones((1, 1), wide), b=b)


@pytest.mark.parametrize(("dtype", "by"), [(E4M3, [128, 128]), (E5M2, [1000, 3])])
def test_nan_stays_in_its_row_or_column(float_kernel, dtype, by):
    a, b = scaled(dtype, (5, K), (5, 1)), scaled(dtype, (K, N), by, seed=1)
    a.values[3, 7] = b.values[K - 1, 70] = np.nan
    b.values[0, 2] = -b.values[K - 1, 70]
    assert np.isnan(a.reals @ b.reals).sum() == N + 2 * 4
    check(float_kernel, a=a, b=b)


def test_a_long_sum_in_blocks(float_kernel):
    k = MOST_PLAIN_TERMS + 40
    check(float_kernel, a=floats(2, k), b=scaled("uint8", (k, 17), [256, 1], "uint8"))
    check(float_kernel, a=floats(2, k), b=scaled("uint8", (k, 17), (17,), "uint8"))


@pytest.mark.parametrize(("left", "right"), [*product(DTYPES, repeat=2)])
def test_every_pairing(float_kernel, left, right):
    a = scaled(left, (9, K), (9, 1), left if "int" in left else None)
    b = scaled(right, (K, N), (N,), "uint8" if right == "uint8" else None, seed=1)
    assert (problem_of(a=a, b=b).accumulator == "int32") == ("int" in left and "int" in right)
    check(float_kernel, a=a, b=b)


# The scale of A, and that of B.
FLOAT8_SCALES = [
    (None, None),
    ((), ()),
    ((131, 1), (200,)),
    ([1, 128], [128, 128]),
    ([50, 256], [32, 7]),
]


@pytest.mark.parametrize("scales", FLOAT8_SCALES, ids=str)
def test_fp8_by_fp8(float_kernel, scales):
    a, b = (
        scaled(E4M3, shape, by or (), seed=seed)
        for seed, (shape, by) in enumerate(zip([(131, K), (K, 200)], scales, strict=True))
    )
    a, b = (x if scales[0] is not None else x._replace(parts={}) for x in (a, b))
    for problem in check(float_kernel, a=a, b=b):
        assert (problem.a.dtype == E4M3) == (float_kernel.kernel == "tensor_scaled")


def test_fp8_by_fp8_loses_nothing_to_a_long_k(float_kernel):
    k, rng = MOST_PLAIN_TERMS + 200, np.random.default_rng(0)
    a, b = rng.integers(0, 8, (3, k)), rng.integers(0, 8, (k, 16))
    for result in float_kernel.results(Gemm, {}, {"a": a.astype(E5M2), "b": b.astype(E4M3)}):
        np.testing.assert_array_equal(result, a @ b)


def test_fp8_by_fp8_in_windows_with_an_epilogue(float_kernel):
    document = {"alpha": 0.5, "beta": 2, "out": {"dtype": "bfloat16"}}
    document |= {"gemm_info": {"transpose_b": True, "activation": "gelu"}}
    a, b = scaled(E4M3, (2, 75, 256), [1, 128]), scaled(E4M3, (600, 256), [128, 128], seed=1)
    x = tensors(c=(2, 75, 600), bias=(600,))
    check(replace(float_kernel, window_shape=(1, 70, 256)), document, out="bfloat16", a=a, b=b, **x)


@pytest.mark.parametrize(("out", "activation"), [("bfloat16", "gelu"), ("float16", "relu")])
def test_an_8_bit_layer(float_kernel, out, activation):
    info = {"transpose_b": True, "activation": activation}
    document = {"alpha": 0.25, "out": {"dtype": out}, "gemm_info": info}
    a = scaled("uint8", (2, 35, 70), (2, 35, 1), "uint8")
    b = scaled("int8", (300, 70), [16, 128], "int8", seed=1, scale="float16")
    x = {"a": a, "b": b, "bias": floats(300, dtype="bfloat16")}
    assert problem_of(document, **x).accumulator == "int32"
    check(replace(float_kernel, window_shape=(1, 48, 256)), document, out=out, **x)
    x |= {"a": scaled("int8", (70,)), "b": scaled("int8", (300, 70))}
    check(float_kernel, document, kept="", out=out, **x)


def test_integer_sums_that_could_overflow_are_not_taken(runtime):
    for k, accumulator in ((MOST_INTEGER_TERMS, "int32"), (MOST_INTEGER_TERMS + 1, "float32")):
        x = Scaled(np.zeros(k, np.uint8), {"scale": np.ones(1), "zero_point": np.uint8([255])})
        assert problem_of(a=x, b=x).accumulator == accumulator
        result = runtime.run(Gemm(), **x.operands("a"), **x.operands("b"))
        assert result == pytest.approx(255**2 * k, 1e-5)


# Requests in which a scaled operand is widened, or whose dtypes are not the usual ones.
OTHERS = {
    "a scale for each k": ({}, floats(3, 40), scaled("int8", (40, 19), (40, 1), "int32")),
    "shallow blocks": ({}, floats(3, 40), scaled(E4M3, (40, 19), [16, 2])),
    "blocks of a": ({}, scaled("int8", (5, 70), [2, 32], "int8"), scaled("int8", (70, 19))),
    "batches of b": ({}, scaled("int8", (3, 40)), scaled("uint8", (2, 40, 19), [32, 4], "uint8")),
    "a vector": ({}, floats(3, 40), scaled(E5M2, (40,), (40,))),
    "a transposed": (
        {"gemm_info": {"transpose_a": True}},
        scaled("int8", (40, 3), (3,)), scaled("int8", (40, 19)),
    ),
    "batches of a transposed": (
        {"gemm_info": {"transpose_a": True}},
        scaled("int8", (2, 40, 3), (2, 1, 3)), scaled("int8", (40, 19)),
    ),
    "planes of a": (
        {"gemm_info": {"reinterpret_input_as_3d": True}},
        scaled("int8", (2, 3, 4, 40), (4, 1)), scaled("int8", (40, 19)),
    ),
    "filters": (
        {"gemm_info": {"convolution": {"padding": [1, 1, 1, 1]}}},
        scaled("uint8", (1, 4, 4, 3), (), "uint8"), scaled("int8", (3, 3, 3, 5), (5,)),
    ),
    "by columns in memory": (
        TRANSPOSED, floats(3, 40), Scaled(np.asfortranarray(scaled(E4M3, (19, 40)).values), {})
    ),
    "nothing to sum": ({}, scaled("int8", (3, 0)), scaled("int8", (0, 19), [32, 4])),
    "no rows": ({}, scaled("int8", (0, 4), (0, 1)), scaled(E4M3, (4, 19))),
    "alpha of 0": ({"alpha": 0}, scaled(E5M2, (3, 4)), scaled("int8", (4, 19))),
    "float16": ({}, floats(3, 40, dtype="float16"), scaled("int8", (40, 19))),
    "bfloat16": ({}, scaled(E4M3, (3, 40)), floats(40, 19, dtype="bfloat16")),
    "float64": ({}, floats(3, 40, dtype="float64"), scaled("int8", (40, 19), (19,), scale="f8")),
    "complex64": ({}, floats(3, 40, dtype="complex64"), scaled("int8", (40, 19))),
}  # fmt: skip


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_scaled_product(float_kernel, name):
    document, a, b = OTHERS[name]
    out = name if name in ("float16", "bfloat16", "float64", "complex64") else "float32"
    check(float_kernel, document, "", out, a=a, b=b)
    check(float_kernel, document, "a b", out, a=a, b=b)


@pytest.mark.parametrize("a", [floats(3, 64), scaled("int8", (3, 64), (3, 1))], ids=["f32", "int8"])
def test_top_k(float_kernel, a):
    document, given, reals = request_of(TRANSPOSED, a=a, b=scaled("int8", (N, 64), (N, 1)))
    values, indices = oracle.top_k(reals["a"] @ reals["b"].T, 4)
    for job in float_kernel.jobs(Gemm, document | {"top_k": 4}, given):
        np.testing.assert_array_equal(job.results["indices"], indices)
        np.testing.assert_allclose(job.results["values"], values, 1e-5)
