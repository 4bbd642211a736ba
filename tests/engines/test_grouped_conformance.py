"""Convolutions in groups, against each group's own convolution in float64 and int64."""

from dataclasses import replace

import numpy as np
import pytest

from engines.ops.configs import Gemm
from engines.ops.request import Request
from tests.support import oracle
from tests.support.harness import bytes_pair, stored, tensors
from tests.support.plans import Planned

# Groups, and the channels and filters of each: depthwise, narrow, ragged, and over a tile.
GROUPS = [(36, 1, 1), (19, 1, 1), (9, 1, 2), (5, 4, 4), (7, 5, 3), (3, 40, 1), (2, 3, 70)]
GROUPS += [(147, 1, 1), (83, 2, 1), (21, 3, 8)]  # Several tiles, of several vectors.


def shapes(groups, channels, filters, images=(2, 5, 4), taps=(3, 2)):
    return {"a": (*images, groups * channels), "b": (*taps, channels, groups * filters)}


def document(groups, **fields):
    return {"gemm_info": {"convolution": {"groups": groups, "padding": [1, 0, 2, 1], **fields}}}


@pytest.mark.parametrize("sizes", GROUPS, ids=str)
def test_sizes_around_vectors_and_tiles(grouped_kernel, sizes):
    grouped_kernel.gemm(document(sizes[0]), **tensors(**shapes(*sizes)))


@pytest.mark.parametrize("fields", [{}, {"stride": [1, 2], "dilation": [2, 3], "padding": [9] * 4}])
def test_lines_of_many_strips(grouped_kernel, fields):
    grouped_kernel.gemm(document(8, **fields), **tensors(**shapes(8, 1, 1, (2, 5, 61))))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("sizes", [(20, 1, 1), (3, 2, 21)], ids=str)
def test_other_floats(grouped_kernel, dtype, sizes):
    grouped_kernel.gemm(document(sizes[0]), **tensors(dtype, **shapes(*sizes)))


def test_strides_an_epilogue_and_stored_narrow_filters_as_pytorch_has_them(grouped_kernel):
    plain, fields = (
        document(6, stride=[2, 1], dilation=[1, 2], **layout) | {"beta": 2}
        for layout in ({}, {"filter_layout": "oihw"})
    )
    plain["gemm_info"]["activation"] = fields["gemm_info"]["activation"] = {"function": "relu"}
    arrays = tensors(a=(2, 9, 7, 12), c=(2, 4, 8, 24), bias=(24,))
    filters = tensors("float16", b=(24, 2, 3, 2))["b"]
    expected = oracle.gemm(plain, b=filters.transpose(2, 3, 1, 0), **arrays)
    for result in grouped_kernel.results(Gemm, fields, arrays | {"b": stored(filters)}):
        oracle.assert_close(result, *expected, "float32")


@pytest.mark.parametrize("sizes", [(150, 2, 3), (5, 2, 90)], ids=str)
def test_windows_that_cut_groups(grouped_kernel, sizes):
    subject = replace(grouped_kernel, window_shape=(1, 13, 256))
    subject.gemm(document(sizes[0]), **tensors(**shapes(*sizes)))


@pytest.mark.parametrize("sizes", [(20, 1, 1), (3, 2, 21)], ids=str)
def test_bytes_with_zero_points(grouped_kernel, sizes):
    points = {"a_zero_point": 131, "b_zero_point": [*range(-5, sizes[0] * sizes[2] - 5)]}
    arrays = bytes_pair(*shapes(*sizes).values(), "uint8", "int8")
    grouped_kernel.gemmlowp(document(sizes[0]) | points, **arrays)


def test_integers_wrap(grouped_kernel):
    rng = np.random.default_rng(0)
    arrays = {x: rng.integers(2**62, size=y) for x, y in shapes(5, 2, 2).items()}
    expected = oracle.product(*arrays.values(), document(5)["gemm_info"])
    for result in grouped_kernel.results(Gemm, document(5), arrays):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_nan_stays_in_its_group(grouped_kernel):
    arrays = tensors(**shapes(5, 4, 4))
    arrays["a"][..., 9], fields = np.nan, document(5, padding=[0] * 4)
    for result in grouped_kernel.results(Gemm, fields, arrays):
        assert (np.isnan(result) == (np.arange(20) // 4 == 2)).all()


def test_long_sums_of_equal_terms(grouped_kernel):
    given = shapes(2, 40_000, 1, (1, 2, 2), (2, 2))
    arrays = {name: np.full(shape, 0.1, np.float32) for name, shape in given.items()}
    for result in grouped_kernel.results(Gemm, document(2, padding=[0] * 4), arrays):
        np.testing.assert_allclose(result, 160_000 * np.float64(np.float32(0.1)) ** 2, 1e-5)


def test_the_best_filters_of_each_pixel(grouped_kernel):
    arrays = tensors(**shapes(36, 1, 1))
    best = -np.sort(-oracle.gemm(document(36), **arrays)[0])[..., :3]
    for result in grouped_kernel.results(Gemm, document(36) | {"top_k": 3}, arrays):
        np.testing.assert_allclose(result, best, atol=1e-5)


@pytest.mark.parametrize(
    ("code", "dtype", "a", "b"),
    [
        ("convolution.groups", "float32", 8, (2, 6)),
        ("convolution.groups", "float32", 9, (2, 8)),
        ("shape.k.mismatch", "float32", 8, (8, 8)),
        ("convolution.groups", "complex64", 8, (2, 8)),
    ],
)
def test_refusals(runtime, code, dtype, a, b):
    request = Request.of(Gemm(**document(4)), tensors(dtype, a=(1, 3, 3, a), b=(2, 2, *b)))
    assert [x.code for x in Planned(runtime, request).violations] == [code]
