"""`attention` on every kernel, against its formula in float64."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.attention import check, operands, random_mask
from tests.support.harness import tensors

# Queries, keys, depth and width: around a vector, a task or a group, and a block of keys.
SIZES = [
    (1, 1, 8, 8), (15, 63, 16, 24), (17, 64, 40, 8), (25, 65, 32, 32), (64, 129, 64, 64),
    (65, 7, 128, 128), (130, 200, 72, 96),
]  # fmt: skip
RAGGED = [(3, 5, 1, 1), (9, 70, 17, 33), (49, 9, 255, 3)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_sizes_around_every_edge(attention_kernel, dtype):
    for sizes in SIZES + RAGGED:
        check(attention_kernel, scale=sizes[2] ** -0.5, **operands(dtype, *sizes))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("causal", [False, True])
def test_heads_and_masks(attention_kernel, dtype, causal):
    for m, keys in [(70, 150), (140, 66)]:
        given = operands(dtype, m, keys, 3 * 16, 3 * 8, (2,))
        check(attention_kernel, 3, causal=causal, **given)
        for shape in [(keys,), (m, 1), (2, 1, 1, keys), (3, m, keys), (2, 1, 1, 1)]:
            check(attention_kernel, 3, causal=causal, **given, mask=random_mask(*shape))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_broadcast_batches_and_windows(attention_kernel, dtype):
    shared = tensors(dtype, q=(2, 3, 4, 9, 16), k=(2, 3, 1, 20, 16), v=(1, 3, 1, 20, 8))
    check(attention_kernel, **shared)
    windowed = replace(attention_kernel, window_shape=(1, 64, 32))
    check(windowed, 2, causal=True, **operands(dtype, 150, 150, 32, 32, (2,)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_many_groups_and_a_long_row(attention_kernel, dtype):
    check(attention_kernel, **operands(dtype, 3000, 3000, 8, 8))
    many = operands(dtype, 200, 70, 8 * 32, 8 * 32, (26,))
    check(attention_kernel, 8, causal=True, **many, mask=random_mask(26, 1, 1, 70))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_any_scale(attention_kernel, dtype):
    given = operands(dtype, 9, 90, 16, 16)
    given["q"], given["k"] = np.rint(4 * given["q"]), np.rint(4 * given["k"])  # Exact scores.
    for scale in [0, -0.7, 3e38]:
        check(attention_kernel, scale=scale, **given, mask=random_mask(90))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_values_that_are_not_finite_stay_in_their_rows(attention_kernel, dtype):
    given = operands(dtype, 9, 70, 8, 8)
    given["k"][:, 0] = 1
    given["q"][:3, 0], given["k"][66, 1] = [np.nan, np.inf, -np.inf], np.nan
    for found in check(attention_kernel, **given, mask=np.arange(70) != 66):
        assert np.isnan(found).all(-1).tolist() == [True, True] + [False] * 7
