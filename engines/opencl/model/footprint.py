"""What a job holds on the device, and how it is cut if that is too much."""

import math
from collections.abc import Callable, Iterator
from typing import Generic

from engines.kernel import ProblemT
from engines.opencl.device.device import Device
from engines.opencl.model.cost import Load, Shape, tallness_of
from engines.operands.excerpts import Excerpt
from engines.ops.dtypes import DTYPES
from engines.ops.rules import Violation
from engines.planner.tiling import ceil_div, round_up

SCORES_BYTES = 256 << 20  # Of a window with top_k, which no bus holds back.


class Footprint(Generic[ProblemT]):
    def __init__(self, device: Device, packed_sizes: Callable[[ProblemT], list[int]]) -> None:
        self._device, self._packed_sizes = device, packed_sizes

    def sizes(self, problem: ProblemT) -> list[int]:
        """Of every buffer but the results'."""
        return [
            *(each.stack.nbytes for each in problem.inputs.values()),
            *self._packed_sizes(problem),
        ]

    def fits(self, problem: ProblemT) -> bool:
        sizes, device = self.sizes(problem), self._device
        return max(sizes) <= device.max_buffer_bytes and sum(sizes) <= device.operand_bytes

    def _holds(self, problem: ProblemT, shape: Shape) -> bool:
        return self.fits(Excerpt.largest(problem, shape).problem)

    def check(self, problem: ProblemT) -> Iterator[Violation]:
        """K is never cut, so what a single output reads must fit."""
        if self.fits(problem) or self._holds(problem, (1, 1, 1)):
            return
        sizes, device = self.sizes(Excerpt.largest(problem, (1, 1, 1)).problem), self._device
        seen, limit = f"{sum(sizes)} bytes", device.operand_bytes
        if max(sizes) > device.max_buffer_bytes:
            seen, limit = f"a buffer of {max(sizes)} bytes", device.max_buffer_bytes
        message = f"the job's smallest window needs {seen}; {device.name} allows {limit}"
        yield Violation("device.memory", "engine", message)

    def largest_window(self, problem: ProblemT, load: Load, fits: bool) -> Shape:
        """Halve the outputs until their results fit, and their operands unless all of them do."""
        limit = self._device.result_bytes
        if problem.top_k and not load.bytes_per_score:
            limit = min(limit, SCORES_BYTES)
        # Partial sums and candidates' columns take four bytes.
        size = load.bytes_per_score or max(DTYPES[problem.out_dtype].size, 4)
        shape = batches, rows, columns = problem.batch, problem.m, problem.n
        while shape != (1, 1, 1) and not (
            math.prod(shape) * size <= limit and (fits or self._holds(problem, shape))
        ):
            if batches > 1:
                batches = ceil_div(batches, 2)
            elif columns == 1 or (rows > 1 and rows >= columns * tallness_of(problem, load)):
                rows = _halve(rows, load.row_unit)
            else:
                columns = _halve(columns, load.column_unit)
            shape = batches, rows, columns
        return shape

    def excerpt_shape(self, problem: ProblemT, window: Shape) -> Shape:
        """An axis stays whole if it can, so that the operand along it is uploaded once."""
        (batches, rows, columns), m, n = window, problem.m, problem.n
        wider = (batches, m, n), (batches, rows, n), (batches, m, columns)
        return next((shape for shape in wider if self._holds(problem, shape)), window)


def _halve(size: int, unit: int) -> int:
    return round_up(ceil_div(size, 2), unit if size > unit else 1)
