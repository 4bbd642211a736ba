"""What PoCL, the runtime for CPUs, needs before it can be trusted with the process."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pyopencl as cl
from llvmlite.binding import get_host_cpu_features

from engines.errors import DeviceError

PLATFORM = "Portable Computing Language"
ERRATIC = re.compile(r"PoCL 5\..*LLVM 1[6-9]\.")

# The build that the extra `pocl` installs, and where its devices point to their CPU's name.
WHEEL = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
CPU_NAME_AT = 0x280
CPU_NAMES = {"avx512f": b"skylake-avx512", "avx2": b"haswell", "sse2": b"x86-64"}

_TRIAL = """
import pyopencl as cl
from engines.opencl import pocl
device = next(each for each in cl.get_platforms() if each.name == pocl.PLATFORM).get_devices()[0]
pocl.name_unknown_cpu(device)
cl.Program(cl.Context([device]), "kernel void nothing() {}").build().binaries
"""


def configure(cache_dir: Path) -> None:
    """PoCL reads its environment once, when platforms are first listed."""
    os.environ.setdefault("POCL_CACHE_DIR", str(cache_dir / "opencl" / "pocl"))
    # Or it would compile each kernel again for every kind of launch, with the engine's lock held.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def check_version(platform_version: str) -> None:
    """In a few builds of a hundred, all work-items get one's copy of a value past a barrier.

    The same wrong code often comes twice in a row, so comparing two builds would not do.
    """
    if ERRATIC.search(platform_version):
        advice = "install gemm-service[pocl], or PoCL 6 or later"
        raise DeviceError(f"PoCL 5 with LLVM 16 or later miscompiles kernels at random; {advice}")


def name_unknown_cpu(device: cl.Device) -> None:
    """LLVM 14 calls a newer CPU, such as Zen 5, "generic", and then refuses to compile for that.

    The wheel has no successor and no setting for this, so the name is replaced where it lies.
    """
    if device.platform.version != WHEEL or "x86_64" not in device.version:
        return
    name = ctypes.c_char_p.from_address(device.int_ptr + CPU_NAME_AT)
    if name.value == b"generic":
        features = get_host_cpu_features()
        name.value = next(known for feature, known in CPU_NAMES.items() if features[feature])


def check_linker() -> None:
    """PoCL aborts its process if it cannot link a kernel, so another process tries first."""
    environment = os.environ | {"POCL_KERNEL_CACHE": "0"}
    command = [sys.executable, "-P", "-c", _TRIAL]  # The working folder may hold other `engines`.
    trial = subprocess.run(command, env=environment, capture_output=True)
    if trial.returncode:
        said = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        advice = "it needs a linker and the C library's files: on Debian, gcc and libc6-dev"
        raise DeviceError(f"PoCL cannot build a kernel ({said}); {advice}")
