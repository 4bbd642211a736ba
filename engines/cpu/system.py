"""What Linux and macOS report of the processor: its name, its cores and caches, and Arm's features.

Where cores differ, only the big ones count. A plan gives its threads like shares, so a little core
would be the last to end by far.
"""

import ctypes
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

AT_HWCAP, AT_HWCAP2 = 16, 26
LEAST_CAPACITY = 0.5  # Of a big core, beside the biggest.


class ArmFeature(NamedTuple):
    hwcap: int  # The word of Linux's auxiliary vector, and the bit in it.
    bit: int
    sysctl: str


# By LLVM's names.
ARM_FEATURES = {
    "dotprod": ArmFeature(AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "bf16": ArmFeature(AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}


class Linux(NamedTuple):
    root: Path = Path("/")

    def name(self) -> str | None:
        lines = _read(self.root / "proc/cpuinfo").splitlines()
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(names, None)

    def has(self, feature: ArmFeature) -> bool:
        """The kernel reports only what all cores have."""
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)
        return bool(getauxval(("getauxval", ctypes.CDLL(None)))(feature.hwcap) >> feature.bit & 1)

    def cores(self) -> int:
        return len(self._big_cores())

    def cache_bytes(self) -> dict[str, int]:
        """Of the data caches that it knows, with a core's share of L2."""
        sizes = {}
        for folder in self._folder(self._big_cores()[0]).glob("cache/index*"):
            level, size = _read(folder / "level"), _read(folder / "size")
            if level in ("1", "2", "3") and size and _read(folder / "type") != "Instruction":
                sharers = int(_read(folder / "shared_cpu_map").replace(",", "") or "1", 16)
                share = sharers.bit_count() if level == "2" else 1
                sizes[f"l{level}"] = (int(size.rstrip("K")) << 10) // share
        return sizes

    def _big_cores(self) -> list[int]:
        """In the affinity mask, from the biggest down."""
        has_mask = hasattr(os, "sched_getaffinity")
        cores = sorted(os.sched_getaffinity(0) if has_mask else range(os.cpu_count() or 1))
        if os.uname().machine != "aarch64":  # The small cores of x86 are worth having.
            return cores
        capacity = {x: int(_read(self._folder(x) / "cpu_capacity") or 1) for x in cores}
        least = LEAST_CAPACITY * max(capacity.values())
        return sorted((x for x in cores if capacity[x] >= least), key=lambda x: -capacity[x])

    def _folder(self, core: int) -> Path:
        return self.root / f"sys/devices/system/cpu/cpu{core}"


class MacOS:
    """From what `sysctl` prints. Level 0 has the biggest cores, and keys of no level the least."""

    def __init__(self, listing: str) -> None:
        self._values = dict(line.split(": ", 1) for line in listing.splitlines() if ": " in line)
        self._levels = sorted(set(re.findall(r"^hw\.perflevel\d", listing, re.MULTILINE)))

    def name(self) -> str | None:
        return self._values.get("machdep.cpu.brand_string")

    def has(self, feature: ArmFeature) -> bool:
        return self._number(feature.sysctl) == 1

    def cores(self) -> int:
        top, lower = self._levels[:1], self._levels[1:]
        # Early releases name no level, and there the second is always the little one.
        big = [x for x in lower if self._values.get(f"{x}.name", "Efficiency") != "Efficiency"]
        count = sum(self._number(f"{level}.logicalcpu") for level in top + big)
        return count or os.cpu_count() or 1

    def cache_bytes(self) -> dict[str, int]:
        level = self._levels[0] if self._levels else "hw"
        l1, l2, l3 = (self._number(f"{level}.{name}cachesize") for name in ("l1d", "l2", "l3"))
        sharers = self._number(f"{level}.cpusperl2") or 1
        sizes = {"l1": l1, "l2": l2 // sharers, "l3": l3 or l2}  # Apple's L2 is its last level.
        return {name: size for name, size in sizes.items() if size}

    def _number(self, key: str) -> int:
        return int(self._values.get(key, 0))


System = Linux | MacOS


@cache
def this_system() -> System:
    if sys.platform != "darwin":
        return Linux()
    command = "/usr/sbin/sysctl", "hw", "machdep.cpu"
    return MacOS(subprocess.run(command, capture_output=True, text=True).stdout)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
