"""Where a window's results go: to the host, to the next job on the device, or into a ranking."""

import math
from functools import partial

import numpy as np

from engines import memory
from engines.kernel import AnyPlan
from engines.opencl.device.device import Device
from engines.opencl.device.device_copies import DeviceCopy, whole
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.output.selection import Selector
from engines.operands.operand import Operand, Operands
from engines.operands.ranking import Ranking
from engines.ops.dtypes import DTYPES, Array
from engines.ops.problem import LIVE, Problem, Window


class Results:
    """Each part is computed into a buffer that holds the `box` around it densely."""

    def __init__(self, problem: Problem, out: Operand) -> None:
        self._out, self._size = out, DTYPES[problem.out_dtype].size

    def buffer_for(self, pipeline: Pipeline, box: Window) -> Buffer:
        return pipeline.scratch(math.prod(map(len, box)) * self._size)

    def collect(self, pipeline: Pipeline, buffer: Buffer, part: Window, box: Window) -> None:
        pipeline.download(self._out.host, part, buffer, box)

    def deliver(self) -> None:
        """Called once the pipeline has finished, unless the window must be computed again."""


class Staying(Results):
    def __init__(self, problem: Problem, out: Operand, device: Device) -> None:
        super().__init__(problem, out)
        self._copy = staying_copy(out, device)

    def buffer_for(self, pipeline: Pipeline, box: Window) -> Buffer:
        is_all = tuple(map(len, box)) == self._out.host.shape
        return self._copy.buffer if is_all else super().buffer_for(pipeline, box)

    def collect(self, pipeline: Pipeline, buffer: Buffer, part: Window, box: Window) -> None:
        if buffer is not self._copy.buffer:
            pipeline.place(self._copy.buffer, self._out.host, part, buffer, box)


class Ranked(Results):
    def __init__(
        self, problem: Problem, out: Ranking, selector: Selector, live: Operand | None
    ) -> None:
        super().__init__(problem, out)
        self._live = live
        self._problem, self._ranking, self._selector = problem, out, selector
        self._offers: list[tuple[Window, Array, Array]] = []

    def collect(self, pipeline: Pipeline, buffer: Buffer, part: Window, box: Window) -> None:
        dtype, k = self._problem.out_dtype, self._problem.top_k
        live = whole(pipeline, self._live) if self._live else None
        best = self._selector.select(pipeline, buffer, dtype, k, part, box, live)
        self._offers.append((part, *best))

    def deliver(self) -> None:
        for offer in self._offers:
            self._ranking.offer(*offer)


class Selected(Results):
    """The kernel itself writes the best of each row, as a ranking's entries."""

    def __init__(self, problem: Problem, out: Ranking) -> None:
        super().__init__(problem, out)
        self._k, self._ranking = problem.top_k, out
        self._offers: list[tuple[Window, Array]] = []

    def _shape(self, box: Window) -> tuple[int, ...]:
        return len(box.batches), len(box.rows), min(self._k, len(box.columns)), 2

    def buffer_for(self, pipeline: Pipeline, box: Window) -> Buffer:
        return pipeline.scratch(8 * math.prod(self._shape(box)))

    def collect(self, pipeline: Pipeline, buffer: Buffer, part: Window, box: Window) -> None:
        entries = memory.empty(self._shape(box), np.int64)
        pipeline.read(entries, buffer)
        self._offers.append((part, entries[:, part.rows.start - box.rows.start :]))

    def deliver(self) -> None:
        for offer in self._offers:
            self._ranking.offer_sorted(*offer)


def staying_copy(out: Operand, device: Device) -> DeviceCopy:
    """Where a result lies on the device, from where the host fetches it if it must."""
    copy = out.form(device, lambda: DeviceCopy(device.allocate(out.host.nbytes)))
    out.fetch = partial(copy.fetch, device, out.host)
    return copy


def results_for(
    plan: AnyPlan, operands: Operands, out: Operand, device: Device, selector: Selector
) -> Results:
    if isinstance(out, Ranking) and plan.detail.load.bytes_per_score:
        return Selected(plan.problem, out)
    if isinstance(out, Ranking):
        return Ranked(plan.problem, out, selector, operands.get(LIVE))
    return Staying(plan.problem, out, device) if plan.stays else Results(plan.problem, out)
