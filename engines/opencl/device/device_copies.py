"""Device copies of operands, filled as far as the windows so far have needed.

Windows advance through batches, rows and columns in order, so what they have needed of an operand
is always a prefix of it. One mark per copy is then enough to upload each byte once, and on time.
"""

import sys

import numpy as np
import pyopencl as cl

from engines.opencl.device.device import Device, device_errors
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.operands.operand import Operand, Operands
from engines.operands.shelf import Shelf
from engines.ops.dtypes import Array
from engines.ops.gemm_problem import GemmProblem, IntegerEpilogue, Patches
from engines.ops.problem import Stack, Window

NARROWEST_RECTANGLE_BYTES = 256  # Narrower rows cross the bus slower than the whole matrix.


class DeviceCopy:
    def __init__(self, buffer: Buffer, host: Array | None = None) -> None:
        """Without a `host`, the buffer holds everything already."""
        self.buffer = buffer
        self._filled = sys.maxsize if host is None else 0  # Bytes from the start.
        self._columns = 0  # Bytes of each row of the matrix that begins there.
        host = np.empty(0, np.uint8) if host is None else host
        self._bytes, self._itemsize = bytes_of(host), host.itemsize

    @classmethod
    def of(cls, pipeline: Pipeline, operand: Operand) -> "DeviceCopy":
        device, host = pipeline.device, operand.host
        return operand.form(device, lambda: cls(device.allocate(host.nbytes), host))

    def fetch(self, device: Device, host: Array) -> None:
        """Fill `host`, after the launches that write this. Any thread may, and needs no lock."""
        with device_errors():
            cl.enqueue_copy(device.launches, bytes_of(host), self.buffer)

    def fill(self, pipeline: Pipeline, elements: int) -> Buffer:
        """Make sure of the first `elements`."""
        stop = elements * self._itemsize
        if stop > self._filled:
            pipeline.upload(self.buffer, self._bytes, self._filled, stop)
            self._filled, self._columns = stop, 0
        return self.buffer

    def fill_columns(self, pipeline: Pipeline, stack: Stack, matrix: int, columns: int) -> Buffer:
        """Make sure of the first `columns` of that matrix, and of the matrices before it."""
        size, pitch = stack.rows * stack.columns, stack.columns * self._itemsize
        start, stop = matrix * stack.rows * pitch, columns * self._itemsize
        if self._filled < start and stop < pitch:
            self.fill(pipeline, matrix * size)
        begun = self._filled == start and self._columns > 0
        if not begun and (self._filled != start or not NARROWEST_RECTANGLE_BYTES <= stop < pitch):
            return self.fill(pipeline, (matrix + 1) * size)
        if stop > self._columns:
            rows = range(matrix * stack.rows, (matrix + 1) * stack.rows)
            host = self._bytes.reshape(-1, pitch)
            pipeline.upload_columns(self.buffer, host, rows, range(self._columns, stop))
            self._columns = stop
        if self._columns == pitch:
            self._filled, self._columns = start + stack.rows * pitch, 0
        return self.buffer


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def keep(device: Device, shelf: Shelf, operand: Operand) -> None:
    """Give a stored operand a device copy that later jobs find, and that holds no host array."""

    def upload() -> DeviceCopy:
        buffer = device.allocate_lasting(size)
        with Pipeline(device, overlap=False) as pipeline:
            pipeline.upload(buffer, bytes_of(operand.host), 0, size)
        return DeviceCopy(buffer)

    size = operand.host.nbytes
    operand.kept_form(shelf, device, size, upload)


def last_matrix(stack: Stack, batches: range) -> int:
    """The last stored matrix that any of these batches reads, or one a little later."""
    last = 0
    for inner, length, stride in stack.runs:
        first_step, last_step = batches[0] // inner, batches[-1] // inner
        wraps = first_step // length != last_step // length
        last += (length - 1 if wraps else last_step % length) * stride
    return last


def whole(pipeline: Pipeline, operand: Operand) -> Buffer:
    return DeviceCopy.of(pipeline, operand).fill(pipeline, operand.host.size)


def lines(
    pipeline: Pipeline, operand: Operand, stack: Stack, matrix: int, count: int, are_rows: bool
) -> Buffer:
    """The first `count` stored rows or columns of that matrix, and the matrices before it."""
    copy = DeviceCopy.of(pipeline, operand)
    if are_rows:
        return copy.fill(pipeline, (matrix * stack.rows + min(count, stack.rows)) * stack.columns)
    return copy.fill_columns(pipeline, stack, matrix, min(count, stack.columns))


def a_rows(pipeline: Pipeline, problem: GemmProblem, a: Operand, window: Window) -> Buffer:
    stack = problem.a
    if problem.patches:
        pixels = _pixels_read(problem.patches, window.rows.stop)
        return DeviceCopy.of(pipeline, a).fill(pipeline, pixels * stack.columns)
    matrix = last_matrix(stack, window.batches)
    return lines(pipeline, a, stack, matrix, window.rows.stop, not stack.transposed)


def b_columns(pipeline: Pipeline, problem: GemmProblem, b: Operand, window: Window) -> Buffer:
    if problem.b.quantize:
        size = problem.b.quantize.nbytes(problem.k, window.columns.stop)
        return DeviceCopy.of(pipeline, b).fill(pipeline, size)
    matrix = last_matrix(problem.b, window.batches)
    return lines(pipeline, b, problem.b, matrix, window.columns.stop, problem.b.transposed)


def elements(pipeline: Pipeline, operand: Operand, stack: Stack, window: Window) -> Buffer:
    """What a window reads of an operand that broadcasts to the output."""
    row = last_matrix(stack, window.batches) * stack.rows + min(window.rows.stop, stack.rows) - 1
    stop = row * stack.columns + min(window.columns.stop, stack.columns)
    return DeviceCopy.of(pipeline, operand).fill(pipeline, stop)


def epilogue_buffers(
    pipeline: Pipeline, problem: GemmProblem, operands: Operands, window: Window
) -> list[Buffer | None]:
    """The pointers of EPILOGUE_PARAMETERS, but for `out`."""

    def vector(name: str) -> Buffer | None:
        return whole(pipeline, operands[name]) if name in operands else None

    epilogue = problem.epilogue
    if isinstance(epilogue, IntegerEpilogue):
        stage = ("a_scale", "b_scale") if epilogue.stage == "scaled" else ("multiplier", "shift")
        return [*map(vector, ("a_zero_point", "b_zero_point", "bias", *stage))]
    c = elements(pipeline, operands["c"], epilogue.c, window) if epilogue.c else None
    return [c, vector("bias")]


def _pixels_read(patches: Patches, rows: int) -> int:
    """How far into the images the first `rows` output pixels reach."""
    image, y = divmod((rows - 1) // patches.out_width, patches.out_height)
    lowest = y * patches.stride_y + (patches.filter_height - 1) * patches.dilation_y - patches.top
    return (image * patches.height + min(max(lowest + 1, 0), patches.height)) * patches.width
