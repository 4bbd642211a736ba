"""Narrow weights in the order of wgmma's registers (source/shuffled.cl)."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

from engines.opencl.device import arguments
from engines.opencl.device.device import Device
from engines.opencl.device.device_copies import DeviceCopy
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program, source_of
from engines.operands.operand import Operand
from engines.operands.shelf import Shelf
from engines.ops.gemm_problem import FLOAT8_DEPTH
from engines.ops.problem import Stack
from engines.ops.quantized import PANEL_COLUMNS, Format
from engines.planner.tiling import ceil_div

STEP = FLOAT8_DEPTH  # Of K, in a block. The kernel takes one scale of A for each.


class Order(NamedTuple):
    stack: Stack
    as_bytes: bool  # For instructions that take fp8.

    @property
    def form(self) -> Format:
        return cast(Format, self.stack.quantize)

    @property
    def steps(self) -> int:
        return ceil_div(self.stack.rows, STEP)

    @property
    def head_depth(self) -> int:
        return min(self.form.group or STEP, STEP)

    @property
    def block_bytes(self) -> int:
        return self.form._replace(group=self.head_depth).panel_bytes(STEP)

    def blocks(self, columns: int) -> int:
        return ceil_div(columns, PANEL_COLUMNS) * self.steps

    @property
    def nbytes(self) -> int:
        return self.blocks(self.stack.columns) * self.block_bytes

    @property
    def defines(self) -> dict[str, int]:
        return arguments.weights_defines(self.stack) | {"AS_BYTES": self.as_bytes}

    def key(self, device: Device) -> Hashable:
        return "shuffled", device, self.form, self.as_bytes

    def build(self, device: Device) -> Program:
        source = source_of(["weights", "shuffled", "shuffle"], self.defines)
        return device.programs.get("shuffle_weights", source)


class Shuffled:
    """Like a device copy, it is filled as far as windows have needed."""

    def __init__(self, order: Order, allocate: Callable[[int], Buffer]) -> None:
        self._order, self.buffer = order, allocate(order.nbytes)
        self._filled = 0  # Blocks.

    @classmethod
    def of(cls, device: Device, operand: Operand, order: Order) -> "Shuffled":
        return operand.form(order.key(device), lambda: cls(order, device.allocate))

    @classmethod
    def keep(
        cls, device: Device, shelf: Shelf, shuffler: Program, operand: Operand, order: Order
    ) -> None:
        """Shuffle stored weights for later jobs too. The plain copy is dropped."""

        def shuffle() -> Shuffled:
            shuffled = cls(order, device.allocate_lasting)
            with Pipeline(device, overlap=False) as pipeline:
                shuffled.fill(pipeline, shuffler, Operand(operand.host), order.stack.columns)
            return shuffled

        operand.kept_form(shelf, order.key(device), order.nbytes, shuffle)

    def fill(self, pipeline: Pipeline, shuffler: Program, operand: Operand, columns: int) -> Buffer:
        """Make sure of the first `columns`."""
        order, threads = self._order, pipeline.device.flat_threads
        if new := range(self._filled, order.blocks(columns)):
            depth = order.stack.rows
            plain = DeviceCopy.of(pipeline, operand).fill(
                pipeline, order.form.nbytes(depth, columns)
            )
            pipeline.launch(
                shuffler, ceil_div(len(new) * order.block_bytes // 4, threads), threads,
                *map(arguments.longs, (depth, new.start, len(new))), plain, self.buffer,
                phase="pack",
            )  # fmt: skip
            self._filled = new.stop
        return self.buffer
