"""Opens the engines in the order that lets requests be served soonest."""

import asyncio
import gc
import logging
import threading
from importlib.util import find_spec
from pathlib import Path

from engines import memory
from engines.cpu.costs import TYPICAL_RATES
from engines.cpu.engine import CpuEngine
from engines.kernel import Engine
from engines.opencl import engine as opencl
from engines.runtime import Runtime, default_cache_dir
from service.scheduling.quiet import Quiet
from service.scheduling.scheduler import Scheduler
from service.settings import Settings, usable_memory

IDLE_SHARE = 1 / 4  # Of the memory budget, for buffers that wait to be used again.

log = logging.getLogger(__name__)


async def open_engines(scheduler: Scheduler) -> None:
    settings, loop = scheduler.settings, asyncio.get_running_loop()
    memory.POOL.ceiling = settings.max_memory_bytes * IDLE_SHARE
    scheduler.add(cpu := await asyncio.to_thread(open_cpu, settings))
    scheduler.serving.set()
    for device in await asyncio.to_thread(open_devices, settings):
        scheduler.add(device)
    scheduler.add(await asyncio.to_thread(_open_cluster, settings, scheduler.runtime, loop))
    gc.freeze()  # Or every full collection would walk the compiler's objects, mid-request.
    scheduler.ready.set()
    log.info("Ready")
    if isinstance(cpu, CpuEngine) and cpu.rates is TYPICAL_RATES:
        threading.Thread(
            None, _calibrate, "calibration", (scheduler, cpu, loop), daemon=True
        ).start()


def open_cpu(settings: Settings) -> Engine:
    cpu = CpuEngine(_cache_dir(settings), settings.threads, TYPICAL_RATES)
    cpu.use(cpu.kept_rates() or TYPICAL_RATES)
    cpu.shelf.limit, cpu.stored_room = settings.max_prepared_bytes, usable_memory()
    cpu.recordings.limit = min(cpu.recordings.limit, cpu.shelf.limit)
    return cpu


def open_devices(settings: Settings) -> list[Engine]:
    engines = opencl.open_engines(_cache_dir(settings))
    for each in engines:
        if isinstance(each, opencl.OpenClEngine):
            each.shelf.limit = int(each.hardware.memory_bytes * settings.max_device_prepared_share)
            each.stored_room = usable_memory()
    return engines


def _open_cluster(settings: Settings, runtime: Runtime, loop: asyncio.AbstractEventLoop) -> Engine:
    if not (address := settings.cluster):
        return Engine("cluster", reason="GEMM_CLUSTER names no Dask scheduler")
    if not find_spec("distributed"):
        return Engine("cluster", reason="Dask is missing; install gemm-service[cluster]")
    from engines.cluster.engine import ClusterEngine

    return ClusterEngine(address, lambda: loop.call_soon_threadsafe(runtime.forget_plans))


def _calibrate(scheduler: Scheduler, cpu: CpuEngine, loop: asyncio.AbstractEventLoop) -> None:
    try:
        rates = cpu.calibrate_aside(Quiet(lambda: scheduler.is_busy, lambda: scheduler.runs).run)
    except Exception as error:  # Such as a shortage of memory.
        log.error("Calibration failed, so the CPU stays on typical rates: %r", error)
        return
    loop.call_soon_threadsafe(cpu.use, rates)
    loop.call_soon_threadsafe(scheduler.runtime.forget_plans)
    log.info("The CPU is calibrated")


def _cache_dir(settings: Settings) -> Path:
    return settings.engine_cache_dir or default_cache_dir()
