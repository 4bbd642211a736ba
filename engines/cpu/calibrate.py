"""Finds the cycles of each unit of the cost model, by timing plans and fitting their counts."""

import ctypes
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engines.cpu.code import I64, Code, Value, Variable
from engines.cpu.costs import UNITS, Rates
from engines.cpu.host import Host, job_counts
from engines.cpu.jit import Routine
from engines.job import compile_plan
from engines.ops.configs import Config, Gemm, GemmInfo, GemmLowp, Mul
from engines.ops.quantized import FormatName
from engines.ops.request import Request, TensorSpec
from engines.planner.choice import judge
from engines.planner.probe import time_plan

SECONDS_PER_PLAN = 0.02
TRUST_IN_TYPICAL = (
    0.03  # A unit that is twice as dear as typical weighs like this error in a probe.
)
CHAIN_LINKS = 16


@dataclass(frozen=True)
class _Chain(Routine):
    """Instructions of one cycle, each of which waits for the one before."""

    def emit(self, code: Code, cell: Value) -> None:
        count, x = code.load(I64, cell), Variable(cell)
        with code.loop(0, count):
            for _link in range(CHAIN_LINKS // 2):
                x.value = (x.value ^ count) + cell
        code.store(x.value, cell, 8)


def measure_hertz(host: Host) -> float:
    cell, address = np.array([1 << 18, 0]), host.compiler.routine(_Chain())
    chain = ctypes.CFUNCTYPE(None, ctypes.c_int64)(address)
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        chain(cell.ctypes.data)
        seconds.append(time.perf_counter() - started)
    return float(cell[0] * CHAIN_LINKS / min(seconds))


def _product(m: int, n: int, k: int, dtype: str = "float32", **info: object) -> Request:
    a = (k, m) if info.get("transpose_a") else (m, k)
    b = (n, k) if info.get("transpose_b") else (k, n)
    config: Config = (
        GemmLowp() if dtype == "uint8" else Gemm(gemm_info=GemmInfo.model_validate(info))
    )
    b_dtype = "int8" if dtype == "uint8" else dtype
    return Request.of(config, {"a": TensorSpec(dtype, a), "b": TensorSpec(b_dtype, b)})


def _stored(m: int, n: int, k: int, quantize: FormatName | None = None) -> Request:
    b = TensorSpec("float32", (k, n), stored=True, quantize=quantize)
    return Request.of(Gemm(), {"a": TensorSpec("float32", (m, k)), "b": b})


def _probes(host: Host) -> Iterator[Request]:
    """Shapes in which different units dominate."""
    far = math.isqrt(min(host.caches.l3 * 2, 256 << 20) // 4)  # A square that outgrows L3.
    for shape in [
        (6, 16, 8), (48, 64, 64), (120, 192, 160), (300, 320, 400), (720, 700, 650),
        (3000, 130, 12), (5000, 20, 300), (2000, 3, 700), (24, 1100, 900), (2, 300, 250),
        (300, 2500, 15), (45, 1100, 110), (17, 700, 6), (5, 1900, 1501), (900, 50, 40),
        (1, 1200, 1100), (4, 900, 1500), (1, far, far), (10, far, far), (far, 70, far // 2),
    ]:  # fmt: skip
        yield _product(*shape)
    for shape in [
        (1, 400, 200),
        (3, 2000, 48),
        (4, 1000, 1000),
        (30, 700, 600),
        (1500, 10, 1100),
        (1, far, far),
    ]:
        yield _product(*shape, transpose_b=True)
    yield from (_stored(5, 1000, 900), _stored(3, far, far), _stored(2, 1500, 700, "int4"))
    yield _product(500, 130, 400, transpose_a=True)
    yield _product(600, 256, 32, activation="relu")
    yield _product(600, 256, 32, activation="gelu")
    for dtype in ("float64", "complex64", "bfloat16", "uint8"):
        yield _product(360, 384, 512, dtype)
    yield Request.of(Gemm(), dict.fromkeys("ab", TensorSpec("float32", (300, 20, 20))))
    for length in (4000, 40_000, 600_000):
        yield Request.of(Mul(), dict.fromkeys("ab", TensorSpec("float32", (length,))))


def measure_rates(host: Host) -> Rates:
    """Each probe runs on every kernel that has a chance with it. This fills the code cache too."""
    plans = []
    for request in _probes(host):
        offered = judge(request, [host], max_result_bytes=1 << 40).plans
        plans += [
            plan
            for plan in offered
            if plan.threads in (1, host.team.size)
            and plan.seconds < 4 * offered[0].seconds * host.team.size / plan.threads
        ]
    for plan in plans:
        compile_plan(plan)

    hertz = measure_hertz(host)
    seconds = np.full(len(plans), np.inf)
    for _ in range(2):  # Two passes, so that a busy moment on the machine spoils neither.
        for index, plan in enumerate(plans):
            repeat = min(max(int(SECONDS_PER_PLAN / 2 / plan.seconds), 1), 15)
            seconds[index] = min(seconds[index], time_plan(plan, repeat).seconds)

    counts = [job_counts(p.problem, p.window_shape, p.threads, p.detail) for p in plans]
    typical = np.array([unit.typical_cycles for unit in UNITS.values()])
    shares = np.array([[each.get(name, 0) for name in UNITS] for each in counts]) * typical
    factors = _fit(shares / (seconds * hertz)[:, None])
    return Rates(hertz, dict(zip(UNITS, (factors * typical).tolist(), strict=True)))


def _fit(shares: np.ndarray) -> np.ndarray:
    """Positive factors that bring `shares @ factors` near 1, by Gauss-Newton on their logs."""
    logs, prior = np.zeros(shares.shape[1]), TRUST_IN_TYPICAL / math.log(2)
    for _ in range(40):
        parts = shares * np.exp(logs)
        ratios = parts.sum(axis=1)
        weights = 1 / np.hypot(1, np.log(ratios) / 0.15)  # Outliers count less.
        slopes = np.vstack([parts / ratios[:, None] * weights[:, None], prior * np.eye(len(logs))])
        errors = np.concatenate([np.log(ratios) * weights, prior * logs])
        logs -= 0.5 * np.linalg.lstsq(slopes, errors)[0]
    return np.exp(logs)
