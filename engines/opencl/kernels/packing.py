"""ACL's packed layout, and operands that are packed into it on the device."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import pyopencl as cl

from engines.opencl.device import arguments, device_copies
from engines.opencl.device.device import Device
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, source_of
from engines.operands.operand import Operand
from engines.operands.shelf import Shelf
from engines.ops.dtypes import DTYPES
from engines.ops.problem import Stack
from engines.planner.tiling import ceil_div, round_up

CHANNEL_TYPES = {"float32": cl.channel_type.FLOAT, "float16": cl.channel_type.HALF_FLOAT}


class Packing(NamedTuple):
    """One operand in the layout of source/packed.cl. Its lines are A's rows or B's columns."""

    stack: Stack
    lines_are_rows: bool  # As the operand is stored.
    tile_lines: int
    tile_depth: int
    tiles: int
    interleave: bool
    along_k: bool
    image: bool = False

    @property
    def lines(self) -> int:
        return self.stack.rows if self.lines_are_rows else self.stack.columns

    @property
    def rows(self) -> int:
        return ceil_div(self.lines, self.tile_lines * self.tiles)

    @property
    def depth(self) -> int:
        return self.stack.columns if self.lines_are_rows else self.stack.rows

    @property
    def width(self) -> int:
        return round_up(self.depth, self.tile_depth) * self.tile_lines * self.tiles

    @property
    def size(self) -> int:
        return self.stack.matrices * self.rows * self.width

    @property
    def buffer_sizes(self) -> list[int]:
        return [self.size * DTYPES[self.stack.dtype].size] * (1 + self.image)

    @property
    def record(self) -> bytes:
        tile = self.tile_lines, self.tile_depth, self.tiles, self.interleave, self.along_k
        return arguments.longs(*tile, self.rows, self.width)

    def key(self, device: Device) -> Hashable:
        """Without the count of lines, which differs between a table and its pieces."""
        return "packed", device, self.stack.matrices, self.depth, self[1:]


NO_PACKING = bytes(7 * 8)


def build_packer(device: Device) -> Program:
    return device.programs.get("pack", source_of(["packed", "pack"], {}))


class Packed:
    """A packed copy on the device, which is filled as far as windows have needed."""

    def __init__(self, device: Device, packing: Packing, allocate: Callable[[int], Buffer]) -> None:
        self.packing = packing
        self.buffer = allocate(packing.buffer_sizes[0])
        self.image = None
        if packing.image:
            self.image = cl.create_image(
                device.context,
                cl.mem_flags.READ_ONLY,
                cl.ImageFormat(cl.channel_order.RGBA, CHANNEL_TYPES[packing.stack.dtype]),
                shape=(packing.width // 4, packing.stack.matrices * packing.rows),
            )
        self._filled = 0  # Packed rows, over all matrices.

    @classmethod
    def of(cls, device: Device, operand: Operand, packing: Packing) -> "Packed":
        return operand.form(packing.key(device), lambda: cls(device, packing, device.allocate))

    @classmethod
    def keep(
        cls, device: Device, shelf: Shelf, packer: Program, operand: Operand, packing: Packing
    ) -> None:
        """Pack a stored operand for later jobs too. The plain copy is dropped."""

        def pack() -> Packed:
            packed, plain = cls(device, packing, device.allocate_lasting), Operand(operand.host)
            with Pipeline(device, overlap=False) as pipeline:
                packed.fill(pipeline, packer, plain, packing.stack.matrices - 1, packing.lines)
            return packed

        operand.kept_form(shelf, packing.key(device), sum(packing.buffer_sizes), pack)

    def fill(
        self, pipeline: Pipeline, packer: Program, operand: Operand, matrix: int, lines: int
    ) -> cl.MemoryObject:
        """Make sure of the first `lines` of that matrix, and of the matrices before it."""
        packing, threads = self.packing, pipeline.device.flat_threads
        stack, lines_per_row = packing.stack, packing.tile_lines * packing.tiles
        lines = round_up(lines, lines_per_row)
        if rows := range(self._filled, matrix * packing.rows + lines // lines_per_row):
            pipeline.launch(
                packer,
                ceil_div(len(rows) * packing.width, threads),
                threads,
                packing.record,
                arguments.stack_record(stack),
                *map(arguments.longs, (packing.lines_are_rows, rows.start, len(rows))),
                device_copies.lines(
                    pipeline, operand, stack, matrix, lines, packing.lines_are_rows
                ),
                self.buffer,
                phase="pack",
            )
            if self.image:
                row_bytes = packing.width * DTYPES[stack.dtype].size
                pipeline.copy_to_image(self.image, self.buffer, rows, row_bytes)
            self._filled = rows.stop
        return self.image or self.buffer
