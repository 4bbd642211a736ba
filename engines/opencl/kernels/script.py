"""A run's commands on a device: uploads, one list of launches, downloads, and one wait."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from pyopencl.tools import PooledBuffer

from engines import memory
from engines.kernel import AnyPlan, Script
from engines.opencl.device.device import Device, device_errors
from engines.opencl.device.device_copies import DeviceCopy, bytes_of
from engines.opencl.device.launch_list import LaunchList
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.opencl.device.programs import Program
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.base import DeviceKernel
from engines.opencl.output.results import Results, results_for, staying_copy
from engines.operands.operand import Operand, Operands
from engines.operands.ranking import Ranking
from engines.ops.dtypes import Array


class Recorder(Pipeline):
    """It notes launches and downloads. What it uploads is constant, and so goes up at once."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, overlap=False)
        self.launches = LaunchList()
        self.reads: list[tuple[Array, Buffer, dict[str, Any]]] = []
        self.spares = memory.Spares(device.allocate)

    def scratch(self, size: int) -> Buffer:
        self._scratch.append(self.spares.take(size))
        return self._scratch[-1]

    def end_window(self) -> None:
        while self._scratch:
            self.spares.give_back(self._scratch.pop())

    def launch(
        self, program: Program, groups: int, threads: int, *args: object, phase: str = "kernel"
    ) -> None:
        self.launches.add(program, groups, threads, args, phase)

    def constant(self, size: int, program: Program, threads: int, *args: object) -> Buffer:
        super().launch(program, 1, threads, *args, buffer := self.device.allocate(size))
        return buffer

    def read(self, host: Array, buffer: Buffer, **where: object) -> None:
        self.reads.append((host, buffer, where))
        self._scratch = [x for x in self._scratch if x is not buffer]  # It is read at the end.


class DeviceScript(Script):
    def __init__(self, engine: DeviceHost) -> None:
        self._engine, self._device = engine, engine.hardware
        self._recorder = Recorder(self._device)
        self._launches, self._reads = self._recorder.launches, self._recorder.reads
        # Each with the pinned bytes that it passes through, if it is small.
        self._given: list[tuple[Buffer, Array | None]] = []
        self._leaving: list[tuple[Buffer, Array | None, bool]] = []  # And whether it stays.
        self._ranking: Ranking | None = None
        self._ranked: list[tuple[Results, int]] = []  # Each with its first index.

    def given(self, like: Operand) -> Operand:
        with device_errors():
            buffer = self._device.allocate(like.host.nbytes)
            self._given.append((buffer, self._pinned(like.host.nbytes)))
        return self._in(buffer, like)

    def resident(self, like: Operand) -> Operand:
        with device_errors():
            return self._in(self._recorder.spares.take(like.host.nbytes), like)

    def leaving(self, like: Operand, stays: bool) -> Operand:
        if isinstance(like, Ranking):
            self._ranking = like
            return like
        result, size = self.resident(like), like.host.nbytes
        self._leaving.append(
            (self._buffer_of(result), None if stays else self._pinned(size), stays)
        )
        return result

    def release(self, result: Operand) -> None:
        self._recorder.spares.give_back(self._buffer_of(result))

    def add(self, plan: AnyPlan, operands: Operands, out: Operand) -> None:
        kernel = cast(DeviceKernel[Any, Any], plan.kernel)
        recorder, whole = self._recorder, next(plan.windows())
        with device_errors():
            kernel.keep_stored(plan, operands)
            if isinstance(out, Ranking):
                results = results_for(plan, operands, out, self._device, self._engine.selector)
                buffer = results.buffer_for(recorder, whole)
                kernel.enqueue(recorder, plan, operands, whole, buffer)
                results.collect(recorder, buffer, whole, whole)
                self._ranked.append((results, out.first_index))
            else:
                kernel.enqueue(recorder, plan, operands, whole, self._buffer_of(out))
            recorder.end_window()

    def finish(self) -> None:
        with device_errors():
            self._recorder.finish()
        del self._recorder  # With the host's copies of what it uploaded.
        own = (x for x in self._launches.arguments.values() if isinstance(x, PooledBuffer))
        self.nbytes += sum(x.size for x in own) + sum(host.nbytes for host, _, _ in self._reads)

    def play(self, given: Sequence[Operand], leaving: Sequence[Operand], timed: bool) -> None:
        device, fetched = self._device, []
        with device_errors(), self._engine.pipeline_apart(timed) as pipeline:
            for operand, (buffer, pinned) in zip(given, self._given, strict=True):
                size = operand.host.nbytes
                if copy := operand.forms.get(device):
                    pipeline.copy(buffer, cast(DeviceCopy, copy).buffer, size)
                    continue
                host = bytes_of(operand.host)
                if pinned is not None:
                    pinned[:] = host
                pipeline.upload(buffer, host if pinned is None else pinned, 0, size)
            pipeline.launch_all(self._launches, timed)
            for operand, (buffer, pinned, stays) in zip(leaving, self._leaving, strict=False):
                if stays:
                    pipeline.copy(staying_copy(operand, device).buffer, buffer, operand.host.nbytes)
                elif pinned is None:
                    pipeline.read(operand.host, buffer)
                else:
                    pipeline.read(pinned, buffer)
                    fetched.append((operand.host, pinned))
            for host, buffer, where in self._reads:
                pipeline.read(host, buffer, **where)
        for host, pinned in fetched:
            bytes_of(host)[:] = pinned
        if ranking := self._ranking:
            ranking.host = leaving[-1].host
            for results, ranking.first_index in self._ranked:
                results.deliver()

    def _in(self, buffer: Buffer, like: Operand) -> Operand:
        """Kernels ask its `host` only for sizes."""
        operand = Operand(np.empty_like(like.host))
        operand.forms[self._device] = DeviceCopy(buffer)
        return operand

    def _buffer_of(self, operand: Operand) -> Buffer:
        return cast(DeviceCopy, operand.forms[self._device]).buffer

    def _pinned(self, size: int) -> Array | None:
        """Larger arrays are pinned already, or are staged by the pipeline."""
        if not (pinned := self._device.pinned) or size >= memory.POOLED_FROM_BYTES:
            return None
        self.nbytes += memory.POOLED_FROM_BYTES
        return pinned.staging.take(memory.POOLED_FROM_BYTES)[:size]
