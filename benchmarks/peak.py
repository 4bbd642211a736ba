"""The machine's measured limit: float32 multiply-adds that touch no memory, on every thread."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks.turns import Timer
from engines.cpu.code import F32, Code, Value, Variable, Vector
from engines.cpu.host import Host
from engines.cpu.jit import Routine
from engines.cpu.machine import ISA

CHAINS = ISA.registers * 3 // 4
LANES = ISA.vector_bytes // 4
TURNS = 1 << 22


@dataclass(frozen=True)
class MultiplyAdds(Routine):
    chains: int

    def emit(self, code: Code, cells: Value, turns: Value) -> None:
        x, y, *starts = (
            code.load(Vector(F32, LANES), cells, i * ISA.vector_bytes)
            for i in range(2 + self.chains)
        )
        totals = [Variable(start) for start in starts]
        with code.loop(0, turns):
            for total in totals:
                total.value = code.lanewise("fmuladd", x, y, total.value)
        for i, total in enumerate(totals):
            code.store(total.value, cells, (2 + i) * ISA.vector_bytes)


def peak_timer(host: Host, operations: float) -> Timer:
    """A contender that does that many float32 operations at the machine's peak."""
    address = host.compiler.routine(MultiplyAdds(CHAINS))
    routine = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address)

    def rate(seed: int) -> float:
        cells = np.random.default_rng(seed).uniform(-1, 1, (2 + CHAINS, LANES)).astype(np.float32)
        started = time.perf_counter()
        routine(cells.ctypes.data, TURNS)
        return 2 * TURNS * CHAINS * LANES / (time.perf_counter() - started)

    def timer() -> float:
        with ThreadPoolExecutor(host.team.size) as threads:
            return operations / sum(threads.map(rate, range(host.team.size)))

    return timer
