"""What PoCL, the runtime for CPUs, needs before it can be trusted with the process."""

import os
import subprocess
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

import pyopencl as cl
from pyopencl.characterize import get_pocl_version

from engines.errors import DeviceError

PLATFORM = "Portable Computing Language"
MOST_BUILDS = 5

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


def needs_second_build(platform: cl.Platform) -> bool:
    """PoCL 5 now and then gives all work-items one's copy of a value that outlives a barrier.

    Nothing says that later versions are cured.
    """
    return (get_pocl_version(platform) or (0, 0)) >= (5, 0)


def agreed_build(build: Callable[[str], cl.Program]) -> cl.Program:
    """Build until two builds have the same machine code. `build` takes one more option."""
    seen = set()
    for _ in range(MOST_BUILDS):
        program = build(f"-DBUILD_{uuid.uuid4().hex}")  # Or PoCL would answer from its cache.
        binary = bytes(program.binaries[0])
        code = binary[binary.index(b"\x7fELF") :]  # What comes before names temporary files.
        if code in seen:
            return program
        seen.add(code)
    raise DeviceError(f"PoCL compiled one program in {MOST_BUILDS} different ways")
