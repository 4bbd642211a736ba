"""Runs every kernel at ragged sizes, in buffers of exact size. oclgrind_check.py watches it."""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import pyopencl as cl

from engines.opencl.device import Device, find_devices
from engines.opencl.engine import OpenClEngine
from engines.opencl.tiles import SMALLEST
from tests.engines.harness import bytes_pair, tensors
from tests.opencl.support import forced, tiles
from tests.opencl.test_tiles import ALL_TILES, check_layout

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


GROUPS = {each.__name__: each for each in (every_tile, floats, integers, acl, elementwise)}


def main(group, fault=None):
    """A `fault` is planted to show that the check finds it."""
    with TemporaryDirectory() as folder:
        device = Device(find_devices()[0], Path(folder))
        assert "Oclgrind" in device.name
        device.allocate = lambda size: cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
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
