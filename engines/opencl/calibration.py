"""Measures a device's rates, by running the kernels as jobs do."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from engines import memory
from engines.calibration.timing import Timing, as_served, time_plan
from engines.execution.executable import Executable
from engines.execution.job import Job
from engines.kernel import AnyPlan, Plan
from engines.opencl.device.device import Device
from engines.opencl.device.pipeline import Pipeline
from engines.opencl.kernels.acl import DEFAULT_SIZE, GROUP_M, GROUP_N, AclKernel
from engines.opencl.kernels.elementwise import Elementwise
from engines.opencl.kernels.gemv import COLUMNS, Gemv, pace_name
from engines.opencl.kernels.streamed import Strip
from engines.opencl.kernels.tiled import Tiled
from engines.opencl.kernels.tiles import Tile
from engines.opencl.model.cost import EPILOGUE_DEPTH, Pace, Rates, Shape
from engines.ops import samples
from engines.ops.configs import Mul
from engines.ops.graph import Graph, Link, Node, Source
from engines.ops.problem import Window
from engines.ops.request import Request
from engines.ops.table import resolve
from engines.planner.choice import Planner
from engines.planner.placement import place

REPEAT = 3
CROWD = 12  # Groups for each compute unit.
PARTS, STEPS = 8, 32
OUTRUN = 2  # Times a kept rate. Beside a busy process, a launch on an H100 takes 20 times as long.


class Measured(Protocol):
    """An engine's device, and those of its kernels that are timed."""

    hardware: Device
    tiled: Tiled
    gemv: Gemv | None
    acl_kernels: Sequence[AclKernel]
    elementwise: Elementwise


def measure_rates(engine: Measured) -> Rates:
    device, tiled = engine.hardware, engine.tiled
    tiles = [tile for tile in tiled.tiles if tile.fits(device, "float32")]
    depth, speeds = 256 if device.is_cpu else 1024, list[float]()

    def run_tile(
        tile: Tile, crowd: int, dtype: str = "float32", transposed: bool = False
    ) -> Timing:
        problem = product_of(tile.m * device.units, tile.n * crowd, depth, dtype, transposed)
        return _time(tiled.plan_tile(problem, tile))

    def run_acl(kernel: AclKernel, crowd: int) -> Timing:
        m, n = DEFAULT_SIZE * GROUP_M * device.units, DEFAULT_SIZE * GROUP_N * crowd
        return _time(kernel.plans(product_of(m, n, depth))[0])

    def run_gemv(kernel: Gemv, crowd: int, transposed: bool) -> Timing:
        strip = Strip(kernel.heights[-1], crowd=0)
        problem = product_of(
            strip.rows * crowd, COLUMNS * device.units, depth, "float32", transposed
        )
        return _time(kernel.plan_strip(problem, strip))

    def pace(alone: Timing, crowded: Timing) -> Pace:
        steps = depth + EPILOGUE_DEPTH
        speeds.extend(map(_macs_per_second, (alone, crowded)))
        return Pace(alone.phases.kernel / steps, crowded.phases.kernel / steps / CROWD)

    crowded = {tile: run_tile(tile, CROWD) for tile in tiles}
    paces = {tile.name: pace(run_tile(tile, 1), job) for tile, job in crowded.items()}
    for tile in tiles:
        if (name := tiled.pace_name(tile, b_transposed=True)) not in paces:
            paces[name] = pace(*(run_tile(tile, crowd, transposed=True) for crowd in (1, CROWD)))
    for transposed in (False, True):
        if gemv := engine.gemv:
            paces[pace_name(transposed)] = pace(
                *(run_gemv(gemv, n, transposed) for n in (1, CROWD))
            )
    packed = packing_seconds = 0.0
    for kernel in engine.acl_kernels:
        job = run_acl(kernel, CROWD)
        paces[kernel.name] = pace(run_acl(kernel, 1), job)
        packed += sum(packing.size for packing in job.plan.detail.config.packings)
        packing_seconds += job.phases.pack

    slowdowns = {"complex64": 4.0}
    for accumulator, dtype in (("int32", "uint8"), ("float64", "float64")):
        if dtype != "float64" or device.has_float64:
            tile = next(tile for tile in tiles if tile.fits(device, accumulator))
            seconds = run_tile(tile, CROWD, dtype).phases.kernel
            slowdowns[accumulator] = seconds / crowded[tile].phases.kernel
    slowdowns["complex128"] = 4 * slowdowns.get("float64", 1.0)
    slowdowns |= {"uint32": slowdowns["int32"], "uint64": 4 * slowdowns["int32"]}

    tiny = _tiny_plan(engine)
    launch = _time(tiny, repeat=25).seconds
    in_parts = _time(tiny, (1, tiny.problem.m // PARTS, 4), repeat=25).seconds
    elements = 1 << (18 if device.is_cpu else 24)
    return Rates(
        launch,
        max(in_parts - launch, 0.0) / (PARTS - 1),
        *_measure_bandwidths(device),
        replay_seconds=(replay := _time_replay(engine, 1)),
        command_seconds=max(_time_replay(engine, 1 + STEPS) - replay, 0.0) / STEPS,
        elements_per_second=elements / _time_mul(engine.elementwise, elements),
        packed_per_second=packed / packing_seconds,
        macs_per_second=max(map(_macs_per_second, crowded.values())),
        most_macs_per_second=max(speeds),
        paces=paces,
        slowdowns=slowdowns,
    )


def _macs_per_second(job: Timing) -> float:
    return float(job.plan.problem.operations / 2 / job.phases.kernel)


def are_outrun(engine: Measured, rates: Rates) -> bool:
    """Whether the device is much quicker now, and so was shared when those rates were measured.

    Kernels keep their pace beside another process. It is launches and transfers that wait.
    """
    if engine.hardware.is_cpu:  # Other work on the CPU is seen directly, and more surely.
        return False
    up, down, _ = _measure_bandwidths(engine.hardware)
    gains = (
        rates.replay_seconds / _time_replay(engine, 1),
        up / rates.upload_bytes_per_second,
        down / rates.download_bytes_per_second,
    )
    return max(gains) > OUTRUN


def _time_replay(engine: Measured, count: int) -> float:
    """The median job of a chain of that many steps, which are all launch."""
    host, given = engine.elementwise.engine, {"x": np.ones(4, np.float32)}
    sources: list[Source] = ["x", *map(Link, range(count - 1))]
    graph = Graph(tuple([Node(Mul(), (("a", each), ("b", "x"))) for each in sources]))
    placement = place(Planner([host]), graph, Request.of(Mul(), given).specs, 1 << 10)
    executable, seconds = Executable(placement, host.shelf), []
    for _ in range(25):
        seconds.append(as_served(Job.start(executable, graph, given)).seconds)
    return statistics.median(seconds)


def _tiny_plan(engine: Measured) -> Plan[Any, Any]:
    """Of a product that is all launch, and can be cut into PARTS."""
    tiles = (tile for tile in engine.tiled.tiles if tile.fits(engine.hardware, "float32"))
    least = min(tiles, key=lambda tile: tile.m * tile.n)
    return engine.tiled.plan_tile(product_of(PARTS * least.m, 4, 4), least)


def product_of(m: int, n: int, k: int, dtype: str = "float32", transposed: bool = False) -> Any:
    return samples.problem_of(samples.product(m, n, k, dtype, transpose_b=transposed))


def in_one_window(plan: AnyPlan, part_shape: Shape | None = None) -> AnyPlan:
    """The same plan as one window: whole, or in parts of that shape."""
    whole = plan.problem.shape
    detail = plan.detail._replace(part_shape=part_shape or whole)
    return replace(plan, window_shape=whole, detail=detail)


def _time(plan: Plan[Any, Any], part_shape: Shape | None = None, repeat: int = REPEAT) -> Timing:
    return time_plan(in_one_window(plan, part_shape), repeat)


def _time_mul(kernel: Elementwise, elements: int) -> float:
    problem: Any = resolve(samples.elementwise(elements)).problem
    return _time(kernel.plans(problem)[0]).phases.kernel


def _measure_bandwidths(device: Device) -> tuple[float, float, float]:
    """Bytes per second up, down and within the device, where a copy counts twice."""
    size = min((16 if device.is_unified else 128) << 20, device.max_buffer_bytes)
    host = memory.empty((1, 1, size))
    host.fill(1)
    window = Window(*map(range, host.shape))
    source, target = device.allocate(size), device.allocate(size)
    up = down = within = math.inf
    for _ in range(1 + REPEAT):
        started = time.perf_counter()
        with Pipeline(device, overlap=False) as pipeline:
            pipeline.upload(source, host[0, 0], 0, size)
        uploaded = time.perf_counter()
        with Pipeline(device, overlap=False) as pipeline:
            pipeline.download(host, window, source, window)
        up, down = min(up, uploaded - started), min(down, time.perf_counter() - uploaded)
        copy = cl.enqueue_copy(device.launches, target, source, byte_count=size)
        copy.wait()
        within = min(within, 1e-9 * (copy.profile.end - copy.profile.start))
    return size / up, size / down, 2 * size / within
