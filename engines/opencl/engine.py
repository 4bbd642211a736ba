"""One engine for each OpenCL device."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyopencl as cl

from engines import memory
from engines.cache import digest
from engines.calibration.rates import calibrated
from engines.calibration.self_test import SelfTest
from engines.errors import DeviceError
from engines.kernel import Engine, Plan
from engines.opencl.calibration import are_outrun, measure_rates
from engines.opencl.device import pocl
from engines.opencl.device.device import Device, device_errors, find_devices
from engines.opencl.device.launch_list import native_loop
from engines.opencl.host import DeviceHost
from engines.opencl.kernels.acl import AclKernel, Native, Reshaped, ReshapedOnlyRhs
from engines.opencl.kernels.add import Add
from engines.opencl.kernels.base import DeviceKernel
from engines.opencl.kernels.elementwise import Elementwise
from engines.opencl.kernels.gather import Gather
from engines.opencl.kernels.gemv import Gemv
from engines.opencl.kernels.grouped import Grouped
from engines.opencl.kernels.rowwise import Rowwise
from engines.opencl.kernels.script import DeviceScript
from engines.opencl.kernels.search import Screened
from engines.opencl.kernels.streamed import THREADS
from engines.opencl.kernels.tensor_core.attention import Attention
from engines.opencl.kernels.tensor_core.gemv import TensorGemv
from engines.opencl.kernels.tensor_core.kernel import TensorCore
from engines.opencl.kernels.tensor_core.scaled import TensorScaled
from engines.opencl.kernels.tensor_core.shapes import instructions_for
from engines.opencl.kernels.tensor_core.weight_only import WeightOnly
from engines.opencl.kernels.tiled import Tiled
from engines.opencl.model.cost import Rates
from engines.ops.problem import Problem

FIRST = "opencl"  # Later devices are "opencl:1" and so on.
PINNED_IDLE_BYTES = 2 << 30  # Pinning takes longer than multiplying, so more blocks are kept.

log = logging.getLogger(__name__)


class OpenClEngine(DeviceHost):
    can_fail = True
    shortest_script = 1

    def __init__(self, name: str, device: Device) -> None:
        super().__init__(name, device)
        self.tiled = Tiled(self)
        self.gemv = Gemv(self) if device.max_threads >= THREADS else None
        self.acl_kernels: Sequence[AclKernel] = Native(self), Reshaped(self), ReshapedOnlyRhs(self)
        self.elementwise = Elementwise(self)
        others = self.elementwise, Add(self), Screened(self), Rowwise(self), Gather(self)
        self.kernels = tuple(filter(None, (self.tiled, self.gemv, *self.acl_kernels, *others)))
        self.kernels += (Grouped(self),)
        if instructions := instructions_for(device.capability):
            self.kernels += TensorCore(self, instructions), TensorGemv(self), WeightOnly(self)
            self.kernels += (Attention(self),)
        if "wgmma" in instructions:
            self.kernels += (TensorScaled(self),)
        self._unpinned = memory.POOL.source, memory.POOL.idle_limit

    def pin_host_memory(self) -> None:
        """Have request bodies and results allocated where this device reaches them by DMA."""
        if self.hardware.pinned:
            memory.POOL.switch(self.hardware.pinned.allocate, PINNED_IDLE_BYTES)

    def calibrate(self) -> None:
        # A device that pins the pool has other transfer rates than its twin that does not.
        device = self.hardware
        path = device.cache_dir / f"rates-{digest(self.name, self.tiled.tiles)}.bin"
        if device.platform == pocl.PLATFORM and not path.exists():
            pocl.check_room()
            pocl.check_linker()
        self._check_kernels()
        native_loop()
        threads = device.units if device.is_cpu else 1
        self.rates = calibrated(
            path, Rates, partial(measure_rates, self), threads, partial(are_outrun, self)
        )

    def _check_kernels(self) -> None:
        self.tiled.drop_failing_tiles()
        self._check_gemv()

    def _check_gemv(self) -> None:
        """If it does not build, or is wrong, `tiled` serves."""
        if not (gemv := self.gemv):
            return
        self_test = SelfTest(size=(7, 264, 301))
        if failure := gemv.find_failure(self_test, gemv.plans(self_test.problem)[0]):
            self.gemv, self.dropped[gemv.name] = None, failure
            self.kernels = tuple(kernel for kernel in self.kernels if kernel is not gemv)

    def fallback(self, problem: Any) -> Plan[Any, Any]:
        return min(self.tiled.plans(problem), key=lambda each: each.seconds)

    def least_seconds(self, problem: Problem) -> float:
        peaks = (each.peak for each in self.kernels if isinstance(each, DeviceKernel))
        return self.rates.least_seconds(problem, max(peaks))

    def script(self) -> DeviceScript:
        return DeviceScript(self)

    def describe_rates(self) -> Mapping[str, float]:
        return {name: rate for name, rate in vars(self.rates).items() if isinstance(rate, float)}

    def reopened(self) -> "OpenClEngine":
        with device_errors():
            engine = OpenClEngine(self.name, self.hardware.reopened())
        engine.rates, engine.shelf.limit = self.rates, self.shelf.limit
        engine._check_kernels()
        if self.name == FIRST:
            engine.pin_host_memory()
        return engine

    def close(self) -> None:
        pinned = self.hardware.pinned
        if pinned and memory.POOL.source == pinned.allocate:
            memory.POOL.switch(*self._unpinned)
        self.recordings.trim(0)
        self.shelf.trim(0)
        with device_errors():
            self.hardware.pool.free_held()


def open_engines(cache_dir: Path) -> list[Engine]:
    """Return an engine for each device that works, or one that says why there is none."""
    pocl.configure(cache_dir)
    try:
        handles = find_devices()
    except cl.Error as error:
        advice = "install a GPU driver, or gemm-service[pocl] to run OpenCL on the CPU"
        return [Engine(FIRST, reason=f"no OpenCL runtime was found ({error}); {advice}")]

    engines: list[Engine] = []
    failures = []
    for handle in handles:
        try:
            engines.append(_open(len(engines), handle, cache_dir))
        except DeviceError as error:
            log.warning("Leaving out %s: %s", handle.name, error)
            failures.append(f"{handle.name}: {error}")
    reason = "; ".join(failures) or pocl.explain_absence() or "the OpenCL runtime lists no device"
    return engines or [Engine(FIRST, reason=reason)]


def _open(place: int, handle: cl.Device, cache_dir: Path) -> OpenClEngine:
    with device_errors():
        pocl.check_version(handle.platform.version)
        engine = OpenClEngine(f"{FIRST}:{place}" if place else FIRST, Device(handle, cache_dir))
    if not place:
        engine.pin_host_memory()
    try:
        with device_errors():
            engine.calibrate()
    except DeviceError:
        engine.close()
        raise
    return engine
