"""The machine's measured limits, on every thread: multiply-adds that touch no memory, and reads."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from benchmarks.turns import Timer
from engines import memory
from engines.cpu.arithmetic import Arithmetic, arithmetic_for, byte_products, paired_products
from engines.cpu.bytewise.kernel import Bytewise
from engines.cpu.bytewise.routines import SIGNED
from engines.cpu.host import Host
from engines.cpu.jit.code import CACHE_LINE, F32, I8, I16, I64, Code, Value, Variable, Vector
from engines.cpu.jit.compiler import Routine
from engines.cpu.machine import ISA, request_amx
from engines.cpu.microkernels import amx
from engines.ops.dtypes import Array

CHAINS = ISA.registers * 3 // 4
TURNS = 1 << 20
L3_MULTIPLE = 6
SKEW_BYTES = 1049 * CACHE_LINE  # Off each stream, or all would enter new pages at once.


@dataclass(frozen=True)
class MultiplyAdds(Routine):
    arithmetic: Arithmetic
    chains: int

    def emit(self, code: Code, cells: Value, turns: Value) -> None:
        x, y, *starts = (
            code.load(self.arithmetic.vector, cells, i * ISA.vector_bytes)
            for i in range(2 + self.chains)
        )
        totals = [Variable(start) for start in starts]
        with code.loop(0, turns):
            before = [total.value for total in totals]
            for i, total in enumerate(totals):
                # Of two constants, LLVM would take the 16-bit product out of the loop.
                factor = before[i - 1] if self.arithmetic.name in ("int16", SIGNED.name) else x
                if self.arithmetic == SIGNED:
                    pairs = byte_products(factor.view(I8), y.view(I8))
                    total.value = (total.value + paired_products(pairs, x.view(I16))).pinned()
                else:
                    total.value = self.arithmetic.multiply_add(total.value, factor, y)
        for i, total in enumerate(totals):
            code.store(total.value, cells, (2 + i) * ISA.vector_bytes)


@dataclass(frozen=True)
class MatrixMultiplyAdds(Routine):
    arithmetic: Arithmetic

    def emit(self, code: Code, cells: Value, turns: Value) -> None:
        unit = amx.Registers(code)
        unit.fit(*[code.constant(I64, 2 * amx.SIDE)] * 2)
        for register in range(amx.REGISTERS):
            unit.load(register, cells, code.constant(I64, amx.ROW_BYTES))
        with code.loop(0, turns):
            for sums in range(4):
                unit.multiply_add(self.arithmetic, sums, amx.LEFT + sums // 2, amx.RIGHT + sums % 2)
        unit.release()


@dataclass(frozen=True)
class Read(Routine):
    """Add up `size` bytes as several streams, which keep more requests in flight than one."""

    streams: int
    ahead: int  # Bytes, of its prefetches.
    level: int  # Of the cache that they fill.
    is_paced: bool = False

    def emit(self, code: Code, start: Value, size: Value) -> None:
        line, length = Vector(F32, CACHE_LINE // 4), size // self.streams
        totals = [Variable(code.constant(line, 0)) for _ in range(self.streams)]
        with code.loop(0, length, CACHE_LINE) as offset:
            for i, total in enumerate(totals):
                code.prefetch(start + length * i, offset + self.ahead, self.level)
                total.value += code.load(line, start + length * i, offset)
            if self.is_paced:
                code.fence()
        code.store(sum((total.value for total in totals), code.constant(line, 0)), start)


def _native(host: Host, routine: Routine) -> Callable[[int, int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(host.compiler.routine(routine))


def _total_rate(host: Host, work: Callable[[int], float]) -> float:
    """`work` takes a thread's number, and returns how much it did.

    All start together on CPUs of their own: one that ran alone would have the memory to itself.
    """
    cpus, line = sorted(os.sched_getaffinity(0)), threading.Barrier(host.thread_pool.size)

    def rate(thread: int) -> float:
        os.sched_setaffinity(0, [cpus[thread]])
        line.wait()
        started = time.perf_counter()
        return work(thread) / (time.perf_counter() - started)

    with ThreadPoolExecutor(host.thread_pool.size) as threads:
        return sum(threads.map(rate, range(host.thread_pool.size)))


def peak_timer(host: Host, operations: float, dtype: str = "float32") -> Timer:
    """A contender that does that many operations at the peak of the exact instructions for A."""
    arithmetic = arithmetic_for(dtype)
    if arithmetic.accumulator == "int32" and any(isinstance(x, Bytewise) for x in host.kernels):
        arithmetic = SIGNED
    routine, vectors, turns = _native(host, MultiplyAdds(arithmetic, CHAINS)), CHAINS, TURNS
    if arithmetic.depth > 1 and request_amx():
        routine = _native(host, MatrixMultiplyAdds(arithmetic))
        vectors, turns = 4 * amx.SIDE**2, TURNS // 4

    count = host.thread_pool.size, (2 + CHAINS) * ISA.vector_bytes // arithmetic.sum_bytes
    starts = np.random.default_rng(0).uniform(-1, 1, count)

    def multiply(thread: int) -> float:
        cells = starts[thread].astype(np.float64 if dtype == "float64" else np.float32)
        routine(cells.ctypes.data, turns)
        return 2.0 * turns * vectors * arithmetic.words_per_vector * arithmetic.depth

    return lambda: operations / _total_rate(host, multiply)


@cache
def _far_memory(threads: int, size: int) -> Array:
    parts = memory.lasting(threads * size).reshape(threads, size)
    parts[...] = 1  # Pages of zeros may be shared.
    return parts


def bandwidth_timers(host: Host, size: float) -> dict[str, Timer]:
    """Contenders that read that many bytes from memory, each in its own way."""
    parts = _far_memory(
        host.thread_pool.size, L3_MULTIPLE * host.caches.l3 // host.thread_pool.size >> 12 << 12
    )

    def timer(way: Read) -> Timer:
        routine = _native(host, way)
        length = way.streams * ((parts.shape[1] // way.streams >> 12 << 12) - SKEW_BYTES)

        def read(thread: int) -> float:
            routine(parts[thread].ctypes.data, length)
            return float(length)

        return lambda: size / _total_rate(host, read)

    into_l2 = Read(1, 4096, 2), Read(4, 512, 2), Read(4, 4096, 2), Read(8, 512, 2)
    into_l1 = Read(16, 512, 1), Read(12, 1024, 1, is_paced=True)
    return {str(way): timer(way) for way in (*into_l2, *into_l1)}
