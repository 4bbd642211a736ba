"""Finds the devices, and holds what all kernels of one device share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from engines.cache import digest, fingerprint, open_folder
from engines.errors import DeviceError
from engines.opencl.device import pocl
from engines.opencl.device.pinned import PinnedMemory
from engines.opencl.device.programs import NVIDIA, Programs
from engines.ops.dtypes import Array

VENDORS = {NVIDIA: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x13B5: "arm"}
UNIT_REGISTERS = 1 << 16  # Of one of NVIDIA's compute units.
RESULT_BYTES = 1 << 30  # More than any bus carries in one window.


@contextmanager
def device_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"OpenCL failed: {error}") from error


def find_devices() -> list[cl.Device]:
    """Every device once, GPUs first. A platform may be installed twice."""
    found: dict[tuple[str, str, str, int], cl.Device] = {}
    for platform in cl.get_platforms():
        try:
            devices = platform.get_devices()
        except cl.Error:  # A driver without its hardware must not hide the other platforms.
            continue
        for place, device in enumerate(devices):
            found.setdefault((platform.name, platform.version, device.name, place), device)
    return sorted(
        found.values(), key=lambda each: (not each.type & cl.device_type.GPU, _is_unified(each))
    )


def _is_unified(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU or device.host_unified_memory)


class Device:
    def __init__(self, handle: cl.Device, cache_dir: Path) -> None:
        self._handle, self._cache_root = handle, cache_dir
        self.name = handle.name.strip()
        self.platform = handle.platform.name
        self.vendor = VENDORS.get(handle.vendor_id, "other")
        self.is_cpu = bool(handle.type & cl.device_type.CPU)
        self.is_unified = _is_unified(handle)  # Its buffers take the host's memory.
        self.units = handle.max_compute_units
        self.hertz = handle.max_clock_frequency * 1e6 or 1e9
        self.has_float64 = "cl_khr_fp64" in handle.extensions.split()
        self.max_threads = handle.max_work_group_size
        # A group of items that do not cooperate. Mali and Intel take 64 of any kernel.
        self.flat_threads = min(self.max_threads, 128 if self.vendor in ("nvidia", "amd") else 64)
        self.local_bytes = handle.local_mem_size
        self.memory_bytes = handle.global_mem_size
        self.max_buffer_bytes = handle.max_mem_alloc_size
        self.max_image = (
            (handle.image2d_max_width, handle.image2d_max_height) if handle.image_support else None
        )

        self.capability = (0, 0)  # NVIDIA's compute capability.
        if "cl_nv_device_attribute_query" in handle.extensions.split():
            self.capability = handle.compute_capability_major_nv, handle.compute_capability_minor_nv

        pocl.name_unknown_cpu(handle)
        self.context = cl.Context([handle])
        # A queue each, so that both directions of the bus and the arithmetic can be busy at once.
        self.uploads, self.launches, self.downloads = (
            cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            for _ in range(3)
        )
        self.untimed = cl.CommandQueue(self.context)  # Timestamps cost each command time.
        self.pinned = None if self.is_unified else PinnedMemory(self.context)
        self.pool = MemoryPool(ImmediateAllocator(self.uploads))
        self.idle_limit = min(self.memory_bytes // 8, (256 << 20) if self.is_unified else 4 << 30)

        facts = handle.platform.version, self.name, handle.driver_version, self.units
        version = fingerprint(Path(__file__).parents[1])
        self.cache_dir = open_folder(cache_dir / "opencl", version, digest(*facts))
        # Tuning takes minutes, so it outlasts a version of the code.
        self.tuned_path = cache_dir / "opencl" / f"tiles-{digest(*facts)}.json"
        self.programs = Programs(self.context, self.cache_dir)

    def reopened(self) -> "Device":
        """With a new context, since one that has seen a fault may refuse all else."""
        return Device(self._handle, self._cache_root)

    @property
    def operand_bytes(self) -> int:
        """What the operands of one job may take, and by default all kept forms together."""
        return self.memory_bytes * 3 // 4

    @property
    def result_bytes(self) -> int:
        """The most for a window's results, and for a result that stays."""
        return min(self.memory_bytes // 16, self.max_buffer_bytes, RESULT_BYTES)

    def allocate_lasting(self, size: int) -> cl.Buffer:
        """A buffer of just that size, which goes back to the driver when it is dropped."""
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    def holding(self, values: Array) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=values)

    def allocate(self, size: int) -> cl.Buffer:
        """A buffer that returns to the pool when it is dropped."""
        if self.pool.managed_bytes - self.pool.active_bytes > self.idle_limit:
            self.pool.free_held()
        if size > self.max_buffer_bytes // 2:  # The pool rounds sizes up, perhaps past the limit.
            return self.allocate_lasting(size)
        return cast(cl.Buffer, self.pool.allocate(size))
