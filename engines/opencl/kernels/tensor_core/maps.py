"""Tensor maps, by which Hopper's copy engine finds its boxes (source/maps.cl)."""

from typing import NamedTuple

from engines.opencl.device import arguments
from engines.opencl.device.device import Device
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, source_of
from engines.opencl.kernels.tensor_core.ptx import Retarget

MAPS, MAP_BYTES, WARP = 3, 128, 32


class Map(NamedTuple):
    tensor: Buffer | None = None
    lines: bytes = bytes(32)  # As `Layout.record` has them.
    box_lines: int = 0
    rounds_to_tf32: bool = False


def writer_source() -> str:
    return source_of(["hopper", "maps"], {})


def build_writer(device: Device) -> Program:
    return device.programs.get("write_maps", writer_source(), rewrite=Retarget())


def write_maps(pipeline: Pipeline, writer: Program, *given: Map) -> Buffer:
    """They hold only addresses and sizes, so a recording writes them once."""
    maps = [*given, *[Map()] * (MAPS - len(given))]
    records = (x.lines + arguments.longs(x.box_lines, x.rounds_to_tf32) for x in maps)
    tensors = (x.tensor for x in maps)
    return pipeline.constant(MAPS * MAP_BYTES, writer, MAPS * WARP, *records, *tensors)
