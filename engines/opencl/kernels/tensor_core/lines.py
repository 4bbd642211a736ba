"""Operands as tensor cores read them: lines that are contiguous along K (source/k_major.cl)."""

import sys
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from engines.opencl.device import arguments, device_copies
from engines.opencl.device.device import Device
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, source_of
from engines.opencl.kernels.tensor_core.shapes import STEP_BYTES, TERMS, Format, Tile
from engines.operands.operand import Operand
from engines.operands.shelf import Shelf
from engines.ops.dtypes import ALL_DTYPES, COMPLEX
from engines.ops.gemm_problem import GemmProblem, IntegerEpilogue
from engines.ops.problem import Stack
from engines.planner.tiling import ceil_div, round_up

OFTEN_ROWS = 1024


class Layout(NamedTuple):
    stack: Stack
    along_k: bool  # As it is stored.
    size: int
    is_split: bool
    alignment: int  # That lines must have, to be read where they lie.
    summed: bool  # The other operand has zero points.
    sections: int = 1  # Of K. Each is padded to whole units.
    is_doubled: bool = False  # Each column of a complex B is two lines.
    is_gathered: bool = False  # Its lines are pixels, which are read a unit at a time.
    may_be_across: bool = False  # The instruction can also read it with K as the slower axis.
    unit: int = 16  # Bytes, to which lines and sections are padded.

    @property
    def planes(self) -> int:
        return TERMS[self.stack.dtype] if self.is_split else 1

    @property
    def lines(self) -> int:
        return (self.stack.rows if self.along_k else self.stack.columns) << self.is_doubled

    @property
    def depth(self) -> int:
        stack = self.stack
        return (stack.columns if self.along_k else stack.rows) * ALL_DTYPES[stack.dtype].lanes

    @property
    def line_bytes(self) -> int:
        return self.sections * round_up(self.depth // self.sections * self.size, self.unit)

    @property
    def in_place(self) -> bool:
        if self.is_split or self.is_doubled or not (self.along_k or self.may_be_across):
            return False
        is_padded = self.sections > 1 and self.line_bytes > self.depth * self.size
        return not is_padded and self._stored_bytes % self.alignment == 0

    @property
    def is_across(self) -> bool:
        return self.in_place and not self.along_k

    @property
    def _stored_bytes(self) -> int:
        return self.stack.columns * ALL_DTYPES[self.stack.dtype].size

    @property
    def pitch(self) -> int:
        is_tight = self.in_place or self.is_gathered
        return self.line_bytes if is_tight else round_up(self.line_bytes, STEP_BYTES)

    @property
    def packed_bytes(self) -> int:
        return 0 if self.in_place else self.stack.matrices * self.planes * self.lines * self.pitch

    @property
    def packing_traffic(self) -> int:
        """The bytes that are read and written to lay it out."""
        return 0 if self.in_place else self.stack.nbytes + self.packed_bytes

    @property
    def record(self) -> bytes:
        matrices = self.stack.matrices * self.planes
        if self.is_across:
            return arguments.longs(self.depth, matrices, self._stored_bytes, self._stored_bytes)
        return arguments.longs(self.lines, matrices, self.line_bytes, self.pitch)

    @property
    def sums_bytes(self) -> int:
        return 4 * self.stack.matrices * self.lines * self.summed

    def key(self, device: Device) -> Hashable:
        """Without the count of lines, which differs between a table and its pieces."""
        how = self.along_k, self.size, self.is_split, self.summed, self.sections, self.is_doubled
        return "lines", device, self.stack.matrices, self.depth, self.pitch, self.in_place, how


def layouts(problem: GemmProblem, form: Format, tile: Tile) -> tuple[Layout, Layout]:
    """Lines that straddle cache lines load slowly. A B that is read often is worth a copy."""
    a, b, epilogue, summed = problem.a, problem.b, problem.epilogue, (False, False)
    if isinstance(epilogue, IntegerEpilogue):
        summed = epilogue.b_zero_point, epilogue.a_zero_point
    transposes = tile.instruction == "wgmma" and form.size == 2 and not form.is_split
    alignment = STEP_BYTES if problem.constant_b or problem.m > OFTEN_ROWS else 16
    wider = 1 + form.is_split  # Than its terms. A pixel must be as long as a section of B.
    unit = 16 * wider if problem.patches else 16
    return (
        Layout(
            a, not a.transposed, wider * form.size, False, unit, summed[0],
            is_gathered=bool(problem.patches), may_be_across=transposes and tile.m >= 64, unit=unit,
        ),
        Layout(
            b, b.transposed, form.size, form.is_split, alignment, summed[1], problem.sections,
            is_doubled=b.dtype in COMPLEX, may_be_across=transposes and tile.n >= 64,
        ),
    )  # fmt: skip


class Packers(NamedTuple):
    pack: Program
    add_up: Program | None

    @classmethod
    def build(cls, device: Device, layout: Layout) -> "Packers":
        dtype, kernel = ALL_DTYPES[layout.stack.dtype], device.programs.get
        size = dtype.size // dtype.lanes
        defines = {"SIZE": size, "TERMS": layout.planes * layout.is_split}
        defines |= {"LANES": dtype.lanes, "DOUBLED": layout.is_doubled}
        pack = kernel("k_major", source_of(["k_major"], defines))
        adding = source_of(["line_sums"], {"THREADS": device.flat_threads})
        return cls(pack, kernel("line_sums", adding) if layout.summed else None)


class Flag:
    """A word that a launch sets if it meets a value that bfloat16 terms cannot stand for."""

    def __init__(self, device: Device, allocate: Callable[[int], Buffer]) -> None:
        self.buffer = allocate(4)
        cl.enqueue_fill_buffer(device.launches, self.buffer, np.zeros(1, np.int32), 0, 4)

    def is_set(self, device: Device) -> bool:
        word = np.zeros(1, np.int32)
        cl.enqueue_copy(device.launches, word, self.buffer)
        return bool(word[0])


class Lines:
    """Like a device copy, it is filled as far as windows have needed."""

    def __init__(self, device: Device, layout: Layout, allocate: Callable[[int], Buffer]) -> None:
        self.layout = layout
        self.buffer = None if layout.in_place else allocate(layout.packed_bytes)
        self.sums = allocate(layout.sums_bytes) if layout.summed else None
        self._flag = Flag(device, allocate) if layout.is_split else None
        self._filled = 0  # Lines, through all matrices.
        self._checked, self._faithful = 0, True

    @classmethod
    def of(cls, device: Device, operand: Operand, layout: Layout) -> "Lines":
        return operand.form(layout.key(device), lambda: cls(device, layout, device.allocate))

    @classmethod
    def keep(
        cls, device: Device, shelf: Shelf, packers: Packers, operand: Operand, layout: Layout
    ) -> None:
        """Lay a stored operand out for later jobs too. A plain copy stays only if it is read."""

        def lay_out() -> Lines:
            lines = cls(device, layout, device.allocate_lasting)
            plain = operand if layout.in_place else Operand(operand.host)
            with Pipeline(device, overlap=False) as pipeline:
                lines.fill(pipeline, packers, plain, layout.stack.matrices - 1, sys.maxsize)
            return lines

        if layout.in_place:
            device_copies.keep(device, shelf, operand)
        size = layout.packed_bytes + layout.sums_bytes
        operand.kept_form(shelf, layout.key(device), size, lay_out)

    def fill(
        self, pipeline: Pipeline, packers: Packers, operand: Operand, matrix: int, count: int
    ) -> Buffer:
        """Make sure of the first `count` rows or columns of that matrix, and those before it."""
        layout, threads = self.layout, pipeline.device.flat_threads
        new = range(
            self._filled, matrix * layout.lines + min(count << layout.is_doubled, layout.lines)
        )
        if self.buffer and not new:
            return self.buffer
        stored = device_copies.lines(pipeline, operand, layout.stack, matrix, count, layout.along_k)
        lines, units = self.buffer or stored, layout.pitch // 16
        if new:
            if self.buffer:
                shape = layout.lines, layout.depth, layout.sections
                sizes = *shape, layout.along_k, units, new.start, len(new)
                pipeline.launch(
                    packers.pack, ceil_div(len(new) * units, threads), threads,
                    *map(arguments.longs, sizes), stored, lines, self._flag and self._flag.buffer,
                    phase="pack",
                )  # fmt: skip
            if packers.add_up and self.sums:
                sizes_of_sum = arguments.DTYPE_CODES[layout.stack.dtype], units, new.start
                pipeline.launch(
                    packers.add_up, len(new), threads,
                    *map(arguments.longs, sizes_of_sum), lines, self.sums, phase="pack",
                )  # fmt: skip
            self._filled = new.stop
        return lines

    def is_faithful(self, device: Device) -> bool:
        """False if the lines so far held a value that bfloat16 terms cannot stand for."""
        if self._flag and self._checked < self._filled:
            self._checked, self._faithful = self._filled, not self._flag.is_set(device)
        return self._faithful
