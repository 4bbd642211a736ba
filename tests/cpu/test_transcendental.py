"""The conformance suite allows an absolute error, which would hide a wrong tail."""

import math

import numpy as np
import pytest

from engines.ops.configs import Add, Gemm


def gelu(cpu, x):
    return cpu.run(Gemm(gemm_info={"activation": "gelu"}), a=np.ones((1, 1), x.dtype), b=x[None])[0]


def test_gelu_keeps_its_digits_where_it_is_small(cpu):
    x = np.linspace(-12, 12, 48_001, dtype=np.float32)
    exact = np.array([each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()])
    y = gelu(cpu, x)
    np.testing.assert_allclose(y[x > -2], exact[x > -2], rtol=1e-6)
    np.testing.assert_allclose(y, exact, rtol=5e-6, atol=1e-10)


def test_gelu_is_relu_far_from_zero(cpu):
    large = np.geomspace(9, 3e38, 500).astype(np.float32)
    x = np.concatenate([large, -large, np.float32([np.inf, np.nan])])
    np.testing.assert_array_equal(gelu(cpu, x), np.maximum(x, 0))


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        ("logistic", lambda x: 1 / (1 + np.exp(-x))),
        ("soft_relu", lambda x: np.logaddexp(0, x)),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("tanh", np.tanh),
    ],
)
def test_float64_keeps_all_but_its_last_bits(cpu, function, exact):
    sizes = np.r_[np.geomspace(1e-300, 700, 5000), np.linspace(0, 40, 20_000)]
    x = np.r_[sizes, -sizes]
    y = cpu.run(Add(activation={"function": function, "a": 1, "b": 1}), a=x)
    np.testing.assert_allclose(y, exact(x), rtol=4 * np.finfo(float).eps)
