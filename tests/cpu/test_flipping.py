"""`gemv` computes a product of one column as its transpose."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from engines.cpu.gemv import Gemv
from engines.ops.configs import Gemm
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.cpu.guards import guarded
from tests.engines.harness import Subject, bytes_pair, tensors

SIZES = list(product((8, 9, 31, 33, 300), (1, 7, 16, 17, 700)))


@pytest.fixture
def gemv(crowded, monkeypatch):
    """It has only flipped plans."""
    splits = Gemv.splits
    monkeypatch.setattr(Gemv, "splits", lambda *x: (y for y in splits(*x) if y.is_flipped))
    return Subject(Runtime(crowded.engines), "cpu", "gemv")


@pytest.fixture(params=[False, True], ids=["plain", "transposed"])
def transposed(request):
    return request.param


def a_shape(m, k, transposed):
    return (k, m) if transposed else (m, k)


def bordered(arrays):
    copies = {name: guarded(x.shape, x.dtype) for name, x in arrays.items()}
    for name, copy in copies.items():
        copy[...] = arrays[name]
    return copies


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_floats_with_an_epilogue(gemv, transposed, dtype):
    info = {"transpose_a": transposed, "activation": "relu"}
    for (m, k), c_rows in product(SIZES, (1, None)):
        arrays = tensors(
            dtype, a=a_shape(m, k, transposed), b=(k, 1), c=(c_rows or m, 1), bias=(1,)
        )
        gemv.gemm({"alpha": 2, "beta": 0.5, "gemm_info": info}, **bordered(arrays))


def test_a_stored_narrow_vector(gemv, transposed):
    for m, k in SIZES:
        arrays = tensors(a=a_shape(m, k, transposed)) | tensors("bfloat16", b=(1, k))
        info = {"transpose_a": transposed, "transpose_b": True}
        replace(gemv, prepared=True).gemm({"gemm_info": info}, **arrays)


def test_bytes_keep_their_zero_points_and_their_stage(gemv, transposed):
    stage = {"type": "fixed_point", "dtype": "int8", "real_multiplier": 0.0003}
    for m, k in SIZES:
        arrays, info = bytes_pair(a_shape(m, k, transposed), (k, 1)), {"transpose_a": transposed}
        of_rows = {"a_zero_point": [row % 251 for row in range(m)]}
        for points in (of_rows, {"b_zero_point": 5}, of_rows | {"b_zero_point": -7}):
            gemv.gemmlowp({"gemm_info": info, **points}, **arrays)
        document = {"gemm_info": info | {"output_stage": stage}, **of_rows}
        gemv.gemmlowp(document, **arrays, bias=np.array([9000], np.int32))


@pytest.mark.parametrize("batches", [((3,), (3,)), ((3,), ()), ((2, 1), (1, 3))])
def test_batches_in_windows(gemv, transposed, batches):
    a, b = (*batches[0], *a_shape(600, 20, transposed)), (*batches[1], 20, 1)
    arrays = tensors(a=a, b=b, c=(*batches[0], 600, 1))
    document = {"gemm_info": {"transpose_a": transposed}}
    for window in (None, (1, 256, 1)):
        replace(gemv, window_shape=window).gemm(document, **arrays)


def test_a_transposed_matrix_is_not_copied(cpu):
    config = Gemm(kernel="gemv", gemm_info={"transpose_a": True})
    plans = cpu.judge(Request.of(config, tensors(a=(900, 800), b=(900, 1)))).plans
    assert {(plan.detail.is_flipped, plan.detail.staged_a) for plan in plans} == {(True, None)}
