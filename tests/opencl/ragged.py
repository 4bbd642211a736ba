"""Runs every kernel at ragged sizes, in buffers of exact size. oclgrind_check.py watches it."""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from engines.opencl.device.device import Device, find_devices
from engines.opencl.engine import OpenClEngine
from engines.opencl.kernels.tiles import SMALLEST
from engines.opencl.output import selection
from engines.ops.configs import Gemm, Normalize, Search, Softmax, Take, View
from engines.ops.quantized import FORMATS
from tests.engines import test_grouped_conformance as grouped
from tests.engines.test_gather_conformance import check as check_copy
from tests.engines.test_rowwise_conformance import check as check_rows
from tests.opencl.support import forced, tiles
from tests.opencl.test_residency import check_ranking, run, whole_numbers
from tests.opencl.test_tiles import ALL_TILES, check_layout
from tests.opencl.warp_emulation import add_kernel
from tests.support.attention import check as check_attention
from tests.support.attention import operands, random_mask
from tests.support.harness import bytes_pair, stored, tensors
from tests.support.neighbours import assert_neighbours
from tests.support.scaled import E4M3, scaled
from tests.support.scaled import check as check_scaled

LAYOUTS = list(product([False, True], repeat=2))
PADDED = {"convolution": {"padding": (1, 2, 2, 1), "stride": (1, 2), "dilation": (2, 1)}}
FAULTS = {
    "overrun": ("panel.lines - 1", "panel.lines"),
    "race": ("barrier(CLK_LOCAL_MEM_FENCE)", "barrier(CLK_GLOBAL_MEM_FENCE)"),
}


def every_tile(engine):
    for tile in ALL_TILES.values():
        engine.tiled.tiles = (tile,)
        for layout in LAYOUTS[::3]:
            check_layout(forced(engine, "tiled"), 5, 7, 2 * tile.k + 3, *layout)


def floats(engine):
    subject = forced(engine, "tiled")
    for size, layout in product([(33, 35, 21), (4, 36, 20), (2, 2, 19), (1, 1, 1)], LAYOUTS):
        check_layout(subject, *size, *layout)
    for dtype in ("float16", "bfloat16", "float64", "complex64"):
        arrays = tensors(dtype, a=(2, 5, 19), b=(2, 19, 7), c=(2, 5, 7), bias=(7,))
        forced(engine, "tiled", (2, 5, 5)).gemm(**arrays)
    for channels in (3, 4):
        subject.gemm({"gemm_info": PADDED}, **tensors(a=(2, 4, 3, channels), b=(3, 2, channels, 5)))


def integers(engine):
    subject = forced(engine, "tiled")
    stage = {"type": "fixed_point", "dtype": "int8", "real_multiplier": [0.01] * 7}
    points = {"a_zero_point": 9, "b_zero_point": list(range(7))}
    arrays = bytes_pair((33, 21), (21, 7)) | tensors("int32", bias=(7,))
    subject.gemmlowp(points | {"gemm_info": {"output_stage": stage}}, **arrays)
    subject.gemmlowp(points | {"gemm_info": PADDED}, **bytes_pair((1, 4, 3, 3), (3, 2, 3, 7)))


def acl(engine):
    for dtype, transpose, n in product(["float32", "float16"], [False, True], [1, 13]):
        shapes = {"a": (2, 9, 5) if transpose else (2, 5, 9), "b": (2, 9, n), "c": (5, n)}
        flags = {"h0": 2, "transpose": transpose}
        for kernel in (
            tiles("native", {"m0": 3}, n0=3, k0=8),
            tiles("reshaped", {"m0": 3, "v0": 2}, n0=16, k0=3, **flags),
            tiles("reshaped_only_rhs", {"m0": 2}, n0=4, k0=4, export_to_cl_image=True, **flags),
        ):
            document = {"gemm_info": {"transpose_a": transpose}}
            forced(engine, kernel).gemm(document, **tensors(dtype, **shapes))


def elementwise(engine):
    for dtype in ("float32", "float16", "complex64", "uint8", "int16"):
        forced(engine, "elementwise", (2, 3, 5)).mul(**tensors(dtype, a=(3, 1, 7), b=(5, 7)))
    for dtype in ("float16", "float64", "complex64"):
        forced(engine, "add", (2, 3, 5)).add({}, dtype, **tensors(dtype, a=(3, 1, 7), b=(5, 7)))


def gemv(engine):
    for specialize in (False, True):
        engine.gemv.specialize, engine.gemv.heights = specialize, (8 if specialize else 2,)
        for size, layout in product([(3, 67, 131), (4, 4, 68), (1, 1, 1)], LAYOUTS):
            check_layout(forced(engine, "gemv"), *size, *layout)
        forced(engine, "gemv", (2, 2, 5)).gemm(**tensors("float16", a=(2, 3, 133), b=(2, 133, 7)))


def weights(engine):
    for kernel, (k, n) in product(["tiled", "gemv"], [(291, 67), (36, 8), (1, 1)]):
        a, b = whole_numbers(a=(3, k), b=(k, n))
        for quantize, greatest in (("int8", 127), ("int4", 7)):
            b[::32] = greatest  # So that every scale is 1.
            job = run(engine, Gemm(kernel=kernel), a=a, b=stored(b, (), quantize))
            np.testing.assert_array_equal(job.result, a @ b)
        for transposed in (False, True):
            halves = stored((b.T if transposed else b).astype(np.float16))
            config = Gemm(kernel=kernel, gemm_info={"transpose_b": transposed})
            np.testing.assert_array_equal(run(engine, config, a=a, b=halves).result, a @ b)


def scales(engine):
    for kernel, (k, n) in product(["tiled", "gemv"], [(291, 67), (1, 16)]):
        a = scaled("uint8", (3, k), (3, 1), "uint8")
        for dtype, by, points in [
            ("int8", [32, 5], "int8"),
            (E4M3, [128, 128], None),
            ("int8", (n,), None),
        ]:
            b = scaled(dtype, (k, n), by, points)
            check_scaled(forced(engine, kernel), a=a, b=b, bias=np.ones(n, np.float32))


def weight_only(engine):
    add_kernel("weight_only", engine, pytest.MonkeyPatch())
    kernel = engine.kernels[-1]
    kernel.find_failure = lambda *_: None  # Its self-test would take minutes here.
    for (m, n, k), quantize in product([(3, 67, 163), (9, 1, 1)], ["int8", "int4"]):
        a, b = whole_numbers(a=(m, k), b=(k, n))
        b[::32] = FORMATS[quantize].greatest
        job = run(engine, Gemm(kernel=kernel.name), a=a, b=stored(b, (), quantize))
        np.testing.assert_array_equal(job.result, a @ b)
    for k, case in ((40, ("uint8", [32, 5], "uint8")), (35, (E4M3, (67,)))):
        a, b = tensors("bfloat16", a=(3, k))["a"], scaled(case[0], (k, 67), *case[1:])
        a[0, 0] = np.inf  # Its row is taken again.
        check_scaled(forced(engine, kernel.name), out="bfloat16", a=a, b=b)


def tensor_gemv(engine):
    add_kernel("tensor_gemv", engine, pytest.MonkeyPatch())
    engine.kernels[-1].find_failure = lambda *_: None
    subject = forced(engine, "tensor_gemv")
    for size, layout in product([(3, 67, 37), (4, 4, 36)], LAYOUTS[::3]):
        check_layout(subject, *size, *layout)
    a, b = np.full((9, 40), np.inf, np.float16), np.ones((3, 40), np.float16)
    subject.gemm({"gemm_info": {"transpose_b": True}}, a=a, b=b)


def attention(engine):
    add_kernel("attention", engine, pytest.MonkeyPatch())
    engine.kernels[-1].find_failure = lambda *_: None
    given = operands("bfloat16", 3, 65, 8, 8)
    assert check_attention(forced(engine, "attention"), **given, mask=random_mask(3, 65))


def top_k(engine):
    selection.CHUNK = 64  # So that short rows take several rounds.
    a, b = whole_numbers(a=(2, 3, 2), b=(2, 2, 203))
    for dtype, k, windows in product(["float16", "float64"], [1, 9, 203], [None, (1, 2, 101)]):
        config = Gemm(kernel="tiled", top_k=k, out={"dtype": dtype})
        check_ranking(run(engine, config, window_shape=windows, a=a, b=b), a @ b, k)


def search(engine):
    for metric, (m, n, k) in zip(
        ["dot", "cosine", "l2"], [(1, 1, 1), (9, 67, 17), (2, 5, 3)], strict=True
    ):
        a, b = tensors("float16", a=(m, k), b=(n, k)).values()
        skip = np.arange(m * n).reshape(m, n) % 3 == 1
        job = run(engine, Search(metric=metric, k=7), a=a, b=b, skip=skip)
        assert_neighbours(job.results, a, b, metric=metric, k=7, skip=skip)
    a, b = tensors(a=(2, 64), b=(90, 64)).values()
    limit, engine.shelf.limit = engine.shelf.limit, b.nbytes  # Its rows are fetched.
    assert_neighbours(run(engine, Search(k=7), a=a, b=stored(b)).results, a, b, k=7)
    engine.shelf.limit = limit


def wide_dtypes(engine):
    for dtype in ("int8", "int64", "complex128"):
        a, b = tensors(dtype, a=(5, 19), b=(19, 7)).values()
        np.testing.assert_allclose(run(engine, Gemm(kernel="tiled"), a=a, b=b).result, a @ b)


def groups(engine):
    subject = forced(engine, "grouped")
    for sizes in [(8, 1, 1), (3, 2, 4), (7, 2, 3)]:
        document, shapes = grouped.document(sizes[0]), grouped.shapes(*sizes, (2, 3, 3))
        subject.gemm(document, **tensors(**shapes))
    points = {"a_zero_point": 3, "b_zero_point": 5}
    subject.gemmlowp(document | points, **bytes_pair(*shapes.values()))


def between_products(engine):
    rowwise, gather = forced(engine, "rowwise"), forced(engine, "gather")
    for dtype, n in [("float16", 1), ("float32", 67), ("float64", 5)]:
        a, weight = tensors(dtype, a=(2, 3, n), weight=n).values()
        check_rows(rowwise, Normalize, {}, a=a, weight=weight, bias=weight)
        check_rows(rowwise, Softmax, {"causal": True}, a=a, mask=weight > 0)
        check_copy(gather, View, {"permute": (2, 1, 0)}, a.T, a=a)
        check_copy(gather, Take, {}, np.stack([a[1], 0 * a[0]]), a=a, indices=np.array([1, -1]))


GROUPS = {
    each.__name__: each
    for each in (
        every_tile, floats, integers, acl, elementwise, gemv, weights, scales, weight_only,
        tensor_gemv, attention, top_k, search, wide_dtypes, groups, between_products,
    )
}  # fmt: skip


def main(group, fault=None):
    """A `fault` is planted to show that the check finds it."""
    with TemporaryDirectory() as folder:
        device = Device(find_devices()[0], Path(folder))
        assert "Oclgrind" in device.name
        device.allocate = device.allocate_lasting
        if fault:
            get, (sound, faulty) = device.programs.get, FAULTS[fault]
            device.programs.get = lambda name, source, *options: get(
                name, source.replace(sound, faulty), *options
            )
        engine = OpenClEngine("opencl", device)
        engine.tiled.tiles, engine.tiled.specialize = (SMALLEST,), False
        GROUPS[group](engine)


if __name__ == "__main__":
    main(*sys.argv[1:])
