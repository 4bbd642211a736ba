"""What the engine needs to know of its host: instruction set, caches and usable cores."""

import ctypes
import math
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from numba.core import codegen, config
from numba.core.registry import cpu_target

from engines import cgroups
from engines.cpu.system import ARM_FEATURES, System, this_system

TILE_ROWS = 6


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bytes: int
    registers: int
    masked_bytes: float  # The narrowest element that is masked. On Arm LLVM goes lane by lane.
    features: frozenset[str]

    @property
    def tile_vectors(self) -> int:
        """A tile keeps TILE_ROWS × this many sums in registers, beside a row of B and one of A."""
        return (self.registers - 1) // (TILE_ROWS + 1)

    @property
    def is_avx(self) -> bool:
        return self.name in ("avx2", "avx512")

    @property
    def is_neon(self) -> bool:
        return self.name == "neon"

    def __contains__(self, feature: str) -> bool:
        return feature in self.features


def arm_flags(system: System) -> str:
    """LLVM mostly goes by a core's name, which it may not know, and Numba does not see the outcome.

    SVE is turned off, so that every core with the same features runs the same instructions.
    """
    flags = (("+" if system.has(each) else "-") + name for name, each in ARM_FEATURES.items())
    return ",".join([*flags, "-sve"])


if platform.machine() in ("aarch64", "arm64") and config.CPU_FEATURES is None:
    _flags = codegen.get_host_cpu_features(), arm_flags(this_system())
    config.CPU_FEATURES = ",".join(filter(None, _flags))

# Numba's target rather than the host's, so that NUMBA_CPU_FEATURES narrows ours too.
TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
IS_X86 = TARGET[0].startswith("x86")


def _instruction_set(triple: str, flags: str) -> InstructionSet:
    signs = {flag[1:]: flag[:1] for flag in flags.split(",")}  # Of two, the later one holds.
    features = frozenset(name for name, sign in signs.items() if sign == "+")
    if {"avx512f", "avx512bw", "avx512vl"} <= features:
        return InstructionSet("avx512", 64, 32, 1, features)
    if {"avx2", "fma"} <= features:
        return InstructionSet("avx2", 32, 16, 4, features)
    if triple.startswith(("aarch64", "arm64")):
        return InstructionSet("neon", 16, 32, 4, features | {"neon"})
    return InstructionSet("generic", 16, 16, math.inf, features)


ISA = _instruction_set(TARGET[0], TARGET[2])


def request_amx() -> bool:
    """Linux lends the matrix registers only to a process that has asked for them."""
    arch_prctl, ask_permission, tile_data = 158, 0x1023, 18
    is_there = ISA.name == "avx512" and {"amx-bf16", "amx-int8"} <= ISA.features
    if not is_there or sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(arch_prctl, ask_permission, tile_data) == 0)


@dataclass(frozen=True)
class Caches:
    """Bytes of data cache. The defaults are modest, for systems that do not say."""

    l1: int = 32 << 10
    l2: int = 512 << 10  # A thread's share.
    l3: int = 8 << 20
    strip_share: float = 0.625  # Of L1, for a strip of A.
    block_share: float = 0.5  # Of L2, for a block of B. Strips of A and sums pass through the rest.

    @property
    def strip_bytes(self) -> int:
        return int(self.l1 * self.strip_share)

    @property
    def block_bytes(self) -> int:
        return int(self.l2 * self.block_share)


def read_caches() -> Caches:
    return Caches(**this_system().cache_bytes())


def usable_threads(root: Path = cgroups.ROOT) -> int:
    """The cores that the process may use, or as many as the cgroup's quota keeps busy."""
    return max(1, math.floor(min(this_system().cores(), cgroups.cpu_limit(root))))


def describe_cpu() -> str:
    return f"{this_system().name() or 'CPU'} ({TARGET[1]}, {ISA.name})"
