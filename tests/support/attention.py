"""Attention by its formula in float64, beside a kernel's."""

import ml_dtypes
import numpy as np

from engines.ops.attention import Attention
from engines.ops.configs import View
from tests.engines.test_rowwise_conformance import softmax
from tests.support.harness import tensors


@np.errstate(all="ignore")
def attended(q, k, v, mask=True, scale=1, causal=False):
    scores = q.astype(np.float64) @ k.astype(np.float64).swapaxes(-1, -2)
    return softmax(scores, mask, scale, causal) @ v.astype(np.float64)


def assert_attended(found, expected):
    """For values of about 1, whose weights may be rounded like the results."""
    assert found.shape == expected.shape
    slack = 32 * np.finfo("f8" if found.dtype == np.float64 else "f4").eps
    tolerance = float(ml_dtypes.finfo(found.dtype).eps) + slack
    np.testing.assert_allclose(found.astype(np.float64), expected, tolerance, tolerance)


def check(kernel, heads=None, scale=0.3, causal=False, **arrays):
    """With `heads`, they lie side by side in the last axis of q, k, v and the result."""
    document, split = {"scale": scale, "causal": causal}, dict(arrays)
    if heads:
        view = View(reshape=(0, 0, heads, -1), permute=(0, 2, 1, 3))
        document |= {"views": [[view]] * 3, "joins_heads": True}
        split |= {
            x: arrays[x].reshape(*arrays[x].shape[:2], heads, -1).swapaxes(1, 2) for x in "qkv"
        }
    expected, results = attended(**split, scale=scale, causal=causal), []
    for found in kernel.results(Attention, document, arrays):
        assert_attended(found, expected.swapaxes(1, 2) if heads else expected)
        results.append(found)
    return results


def operands(dtype, m, keys, depth, width, lead=()):
    return tensors(dtype, q=(*lead, m, depth), k=(*lead, keys, depth), v=(*lead, keys, width))


def random_mask(*shape):
    return np.random.default_rng(1).integers(0, 2, shape) * 256
