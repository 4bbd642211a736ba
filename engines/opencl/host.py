"""What the OpenCL kernels need of their engine. It knows none of them."""

from functools import reduce
from typing import Any

from engines.kernel import AnyPlan, Engine, Phases
from engines.opencl.device.device import Device, device_errors
from engines.opencl.device.pipeline import Pipeline
from engines.opencl.model.cost import Rates
from engines.opencl.output.selection import Selector


class DeviceHost(Engine):
    def __init__(self, name: str, device: Device) -> None:
        super().__init__(name, device.name)
        self.hardware = device
        self.hertz = device.hertz
        self.rates = Rates()
        self.shelf.limit, self.result_form = device.operand_bytes, device
        if not device.is_unified:
            self.recordings.limit = device.memory_bytes // 32
            # Each piece costs launches, and the host a merge or a copy.
            self.piece_bytes = min(device.memory_bytes // 32, device.max_buffer_bytes)
        self.selector = Selector(device)
        self._pipelines: list[Pipeline] = []  # Of the turn of launches that is under way.

    def fallback(self, problem: Any) -> AnyPlan:
        """A plan of the most general kernel, for a product that another has failed at."""
        raise NotImplementedError

    def make_room(self, size: int) -> None:
        """Kept forms make way for a job that needs their memory."""
        if (room := self.hardware.memory_bytes * 7 // 8 - size) < self.shelf.limit:
            self.shelf.trim(max(room, 0))

    def pipeline(self, overlap: bool = False) -> Pipeline:
        """Windows that need one queue share a pipeline, so that none waits for the one before."""
        pipelines = self._pipelines
        if not pipelines or overlap or pipelines[-1].overlap:
            if pipelines:
                pipelines[-1].finish()
            pipelines.append(Pipeline(self.hardware, overlap))
        return pipelines[-1]

    def pipeline_apart(self, timed: bool) -> Pipeline:
        """For a script, which finishes it. Unless it is `timed`, it is spared the timestamps."""
        if timed:
            return self.pipeline()
        for pipeline in self._pipelines[-1:]:
            pipeline.finish()
        return Pipeline(self.hardware, overlap=False, timed=False)

    def wait(self, timed: bool) -> Phases | None:
        pipelines, self._pipelines = self._pipelines, []
        with device_errors():
            for pipeline in pipelines[-1:]:
                pipeline.finish()
            return reduce(Phases.plus, (x.phases for x in pipelines), Phases()) if timed else None
