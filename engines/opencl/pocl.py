"""What PoCL, the runtime for CPUs, needs before it can be trusted with the process."""

import os
import subprocess
import sys
from pathlib import Path

from engines.errors import DeviceError

PLATFORM = "Portable Computing Language"

_TRIAL = f"""
import pyopencl as cl
platform = next(each for each in cl.get_platforms() if each.name == {PLATFORM!r})
cl.Program(cl.Context(platform.get_devices()), "kernel void nothing() {{}}").build().binaries
"""


def configure(cache_dir: Path) -> None:
    """PoCL reads its environment once, when platforms are first listed."""
    os.environ.setdefault("POCL_CACHE_DIR", str(cache_dir / "opencl" / "pocl"))
    # Or it would compile each kernel again for every kind of launch, with the engine's lock held.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


def check_linker() -> None:
    """PoCL aborts its process if it cannot link a kernel, so another process tries first."""
    environment = os.environ | {"POCL_KERNEL_CACHE": "0"}
    trial = subprocess.run([sys.executable, "-c", _TRIAL], env=environment, capture_output=True)
    if trial.returncode:
        said = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        advice = "it needs a linker and the C library's files: on Debian, gcc and libc6-dev"
        raise DeviceError(f"PoCL cannot build a kernel ({said}); {advice}")
