"""Every pair of NumPy's dtypes, against `numpy.matmul` itself."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.ops.configs import Add, Gemm, Mul
from tests.support import oracle
from tests.support.harness import stored, tensors

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
EDGES = st.sampled_from([1, 2, 3, 5, 6, 7, 8, 9, 15, 17, 31, 33, 70])


def drawn(rng, shape, dtype, beside="int8"):
    """Integers take their whole range, unless a float has to hold their sums."""
    if dtype == "bool":
        return rng.random(shape) < 0.3
    values = oracle.random(rng, shape, dtype)
    return (
        values % 7 if np.result_type(dtype, beside).kind in "fc" and dtype in INTEGERS else values
    )


def assert_same(found, expected, a, b):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
    else:
        oracle.assert_close(found, *oracle.gemm({}, a, b), np.result_type(expected, "f4"))


@pytest.mark.parametrize("left", DTYPES)
def test_every_pair(runtime, left):
    rng = np.random.default_rng(0)
    for right, engine in product(DTYPES, runtime.engines):
        a, b = drawn(rng, (2, 7, 9), left, right), drawn(rng, (9, 5), right, left)
        for operand in (b, stored(b, (4,))):
            assert_same(runtime.run(Gemm(engine=engine.name), a=a, b=operand), a @ b, a, b)


@pytest.mark.parametrize("dtype", ["bool", "int16", "int32", "uint64", "complex128"])
@settings(max_examples=12)
@given(m=EDGES, n=EDGES, k=EDGES, transposed=st.booleans(), is_stored=st.booleans())
def test_sizes_around_edges(float_kernel, dtype, m, n, k, transposed, is_stored):
    rng, info = np.random.default_rng(0), {"transpose_a": transposed, "transpose_b": transposed}
    a, b = drawn(rng, (m, k), dtype), drawn(rng, (k, n), dtype)
    arrays = {"a": a.T.copy(), "b": b.T.copy()} if transposed else {"a": a, "b": b}
    kernel = replace(float_kernel, prepared=is_stored)
    for found in kernel.results(Gemm, {"gemm_info": info}, arrays):
        assert_same(found, a @ b, a, b)


@pytest.mark.parametrize("dtype", ["int32", "int64", "complex128"])
def test_many_blocks(float_kernel, dtype):
    for m, n, k in [(70, 150, 1100), (3, 2, 9000)]:
        a, b = tensors(dtype, a=(m, k), b=(k, n)).values()
        for found in float_kernel.results(Gemm, {}, {"a": a, "b": b}):
            assert_same(found, a @ b, a, b)


@pytest.mark.parametrize("transposed", [False, True])
def test_one_long_integer_among_short_ones(float_kernel, transposed):
    rng, info = np.random.default_rng(0), {"transpose_a": transposed}
    short = rng.choice([-(2**31), -1, 0, 2**31 - 1, 12345], (2, 36, 37))
    for side, row, k, long in [
        (0, 0, 0, 5), (0, 5, 36, 2**31), (0, 8, 18, -(2**31) - 1), (1, 0, 0, 2**32),
        (1, 7, 36, 2**31), (1, 31, 1, -(2**63)),
    ]:  # fmt: skip
        (both := short.copy())[side, row, k] = long
        a, b = both[0], both[1].T.copy()
        arrays = {"a": a.T.copy() if transposed else a, "b": b}
        for found in float_kernel.results(Gemm, {"gemm_info": info}, arrays):
            assert_same(found, a @ b, a, b)


def test_whole_factors_and_addends_stay_exact(float_kernel):
    arrays = tensors("int64", a=(7, 9), b=(9, 5), c=(7, 1)) | tensors("int8", bias=(5,))
    a, b, c, bias = arrays.values()
    for found in float_kernel.results(Gemm, {"alpha": -3, "beta": 5}, arrays):
        np.testing.assert_array_equal(found, -3 * (a @ b) + 5 * c + bias, strict=True)


@pytest.mark.parametrize(
    ("dtype", "document", "out"),
    [
        ("int8", {"alpha": 0.5}, "float64"), ("int8", {"out": {"dtype": "int32"}}, "int32"),
        ("int8", {"gemm_info": {"activation": "relu"}}, "float64"), ("bool", {"alpha": 2}, "int64"),
        ("bool", {"out": {"dtype": "uint16"}}, "uint16"),
        ("float32", {"alpha": (0, 1)}, "complex64"),
        ("complex128", {"out": {"dtype": "complex64"}}, "complex64"),
    ],
)  # fmt: skip
def test_a_result_of_another_dtype(runtime, dtype, document, out):
    rng = np.random.default_rng(0)
    a, b = drawn(rng, (7, 9), dtype), drawn(rng, (9, 5), dtype)
    for engine in runtime.engines:
        found = runtime.run(Gemm(engine=engine.name, **document), a=a, b=b)
        assert found.dtype == out
        np.testing.assert_allclose(found, oracle.gemm(document, a, b)[0], atol=1e-5)


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "float32"])
def test_conjugates(runtime, dtype):
    a, b = tensors(dtype, a=(9, 7), b=(5, 9)).values()
    for engine, left, right in product(runtime.engines, [False, True], [False, True]):
        info = {"transpose_a": True, "transpose_b": True, "conjugate_a": left, "conjugate_b": right}
        x, y = (a.conj() if left else a).T, (b.conj() if right else b).T
        for operands in (
            {"a": a, "b": np.asfortranarray(b)},
            {"a": stored(a), "b": stored(b, (2,))},
        ):
            assert_same(
                runtime.run(Gemm(engine=engine.name, gemm_info=info), **operands), x @ y, x, y
            )


def test_a_stored_operand_is_converted_once(runtime):
    a, b = tensors("int16", a=(300, 9), b=(9,)).values()
    table, config = stored(a, (100,)), Gemm(engine=runtime.engines[0].name)
    first = runtime.run(config, a=table, b=b / 2)
    table.segments[0].rows[:] = 0  # No version really changes, so this shows what is read again.
    np.testing.assert_array_equal(runtime.run(config, a=table, b=b / 2), first)
    np.testing.assert_array_equal(first, a @ (b / 2))


def test_pytorchs_filter_layout(float_kernel):
    a, b = tensors(a=(2, 6, 5, 3), b=(2, 4, 3, 7)).values()
    document = {"gemm_info": {"convolution": {"filter_layout": "oihw"}}}
    for is_stored in (False, True):
        kernel, arrays = (
            replace(float_kernel, prepared=is_stored),
            {"a": a, "b": b.transpose(3, 2, 0, 1)},
        )
        for found in kernel.results(Gemm, document, arrays):
            oracle.assert_close(found, *oracle.gemm({"gemm_info": {"convolution": {}}}, a, b), "f4")


@pytest.mark.parametrize(
    ("left", "right"),
    [("bool", "bool"), ("int8", "uint8"), ("uint32", "int8"), ("uint64", "uint16"),
     ("uint64", "int64"), ("bool", "float32"), ("float64", "complex64")],
)  # fmt: skip
def test_sums(add_kernel, left, right):
    rng = np.random.default_rng(0)
    a, b = drawn(rng, (3, 21), left), drawn(rng, (21,), right)
    for found in add_kernel.results(Add, {}, {"a": a, "b": b}):
        np.testing.assert_array_equal(found, a + b, strict=True)


def test_complex128_element_by_element(mul_kernel):
    a, b = tensors("complex128", a=(3, 9), b=(3, 1)).values()
    for found in mul_kernel.results(Mul, {"scale": 0.1}, {"a": a, "b": b}):
        np.testing.assert_allclose(found, a * b * 0.1, rtol=1e-14, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_c_of_16_bits_is_widened_however_it_is_broadcast(float_kernel, dtype):
    for (m, n), (rows, columns) in product([(7, 37), (70, 3)], [(1, 1), (1, 0), (0, 1)]):
        c = tensors(dtype, c=(m if rows else 1, n if columns else 1))
        float_kernel.gemm({"beta": 3}, **tensors(a=(m, 9), b=(9, n)), **c)
