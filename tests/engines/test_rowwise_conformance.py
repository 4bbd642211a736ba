"""`normalize` and `softmax` on every kernel, against their formulas in float64."""

from dataclasses import replace
from itertools import product

import ml_dtypes
import numpy as np
import pytest

from engines.ops.configs import Normalize, Softmax
from tests.support.harness import tensors

FLOATS = "float32", "float64", "float16", "bfloat16"
LENGTHS = 1, 3, 7, 8, 9, 15, 16, 17, 33, 64, 65, 384


@np.errstate(all="ignore")
def normalized(a, weight=1, bias=0, kind="layer", epsilon=None):
    x = a.astype(np.float64)
    epsilon = {"layer": 1e-5, "rms": 1e-6, "l2": 1e-12}[kind] if epsilon is None else epsilon
    if kind == "l2":
        x = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), epsilon)
    else:
        x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
    return x * np.float64(weight) + np.float64(bias)


@np.errstate(all="ignore")
def softmax(a, mask=True, scale=1, causal=False):
    is_kept = np.logical_and(mask, np.tri(*np.atleast_2d(a).shape[-2:]) if causal else True)
    x = np.where(is_kept, scale * a.astype(np.float64), -np.inf).reshape(a.shape)
    powers = np.where(x == -np.inf, 0, np.exp(x - x.max(-1, keepdims=True)))
    return np.where((total := powers.sum(-1, keepdims=True)) == 0, 0, powers / total)


def check(kernel, kind, document, **arrays):
    fields = {name: value for name, value in document.items() if name != "out"}
    expected = (normalized if kind is Normalize else softmax)(**arrays, **fields)
    results = [*kernel.results(kind, document, arrays)]
    assert results
    for found in results:
        assert found.dtype.name == document.get("out", {}).get("dtype", arrays["a"].dtype.name)
        info = ml_dtypes.finfo(found.dtype)
        slack = 32 * np.finfo("f8" if found.dtype == np.float64 else "f4").eps
        least = float(info.smallest_subnormal) + (slack if kind is Normalize else 1e-34)
        np.testing.assert_allclose(np.float64(found), expected, float(info.eps) / 2 + slack, least)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["layer", "rms", "l2"])
def test_normalize(row_kernel, kind, dtype):
    for n in LENGTHS:
        check(
            row_kernel, Normalize, {"kind": kind}, **tensors(dtype, a=(2, 3, n), weight=n, bias=n)
        )
    check(row_kernel, Normalize, {"kind": kind, "epsilon": 3}, **tensors(dtype, a=(9,)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(row_kernel, dtype):
    for n, scale in product(LENGTHS, [1, -7.3, 0]):
        check(row_kernel, Softmax, {"scale": scale}, **tensors(dtype, a=(2, 3, n)))


@pytest.mark.parametrize("n", [19, 20])
@pytest.mark.parametrize("causal", [False, True])
def test_masks(row_kernel, n, causal):
    for shape in [(), (n,), (5, 1), (2, 1, 1, n), (3, 5, n), (2, 1, 1, 1)]:
        mask = np.asarray(np.random.default_rng(1).integers(0, 2, shape) * 256)
        a = np.where(mask, tensors(a=(2, 3, 5, n))["a"], np.float32("nan"))
        check(row_kernel, Softmax, {"causal": causal}, a=a, mask=mask)
    check(row_kernel, Softmax, {"causal": causal}, **tensors(a=(2, n, 5)))


@pytest.mark.parametrize("kind", [Normalize, Softmax])
def test_long_rows_and_large_offsets(row_kernel, kind):
    for n, offset in [(300_001, 0), (300_001, 1e4), (100, -3e6)]:
        a = (offset + np.random.default_rng(0).standard_normal((2, n))).astype(np.float32)
        check(row_kernel, kind, {"scale": 0.3} if kind is Softmax else {}, a=a)


def test_values_that_are_not_finite(row_kernel):
    a = np.float32([[1, -np.inf, 2], [-np.inf] * 3, [1, np.inf, 2], [np.nan, 1, 2], [0, 0, 0]])
    check(row_kernel, Softmax, {}, a=a)
    for kind in ("layer", "rms", "l2"):
        check(row_kernel, Normalize, {"kind": kind}, a=a)


@pytest.mark.parametrize("kind", [Normalize, Softmax])
def test_other_results_windows_and_empty_axes(row_kernel, kind):
    check(row_kernel, kind, {"out": {"dtype": "float16"}}, **tensors("float64", a=(3, 21)))
    check(replace(row_kernel, window_shape=(1, 7, 1100)), kind, {}, **tensors(a=(3, 20, 1100)))
    for shape in [(0, 3), (3, 0), (2, 0, 4)]:
        assert [x.shape for x in row_kernel.results(kind, {}, tensors(a=shape))][:1] == [shape]
