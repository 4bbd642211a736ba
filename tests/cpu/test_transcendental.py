"""The conformance suite allows an absolute error, which would hide a wrong tail."""

import math

import numpy as np

from engines.ops.configs import Gemm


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
