"""The library's front door: it opens the engines, judges requests and starts jobs."""

import math
import os
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import platformdirs

from engines.cpu.engine import CpuEngine
from engines.job import Job
from engines.kernel import Engine, Operand
from engines.opencl.engine import open_engines
from engines.ops.configs import Config
from engines.ops.dtypes import Array
from engines.ops.request import Arrays, Request
from engines.planner.choice import Verdict, judge

DEFAULT_MAX_RESULT_BYTES = 2 << 30
REMEMBERED_VERDICTS = 1024


def default_cache_dir() -> Path:
    return Path(os.environ.get("GEMM_CACHE_DIR") or platformdirs.user_cache_path("gemm-service"))


class Runtime:
    def __init__(
        self, engines: Sequence[Engine], max_result_bytes: int = DEFAULT_MAX_RESULT_BYTES
    ) -> None:
        self.engines = tuple(engines)
        self._judge = lru_cache(REMEMBERED_VERDICTS)(
            lambda request: judge(request, self.engines, max_result_bytes)
        )

    @classmethod
    def open(
        cls,
        cache_dir: Path | None = None,
        threads: int | None = None,
        max_result_bytes: int = DEFAULT_MAX_RESULT_BYTES,
    ) -> Self:
        """Open the CPU and every OpenCL device. The first time, this compiles and calibrates."""
        cache_dir = cache_dir or default_cache_dir()
        return cls([CpuEngine(cache_dir, threads), *open_engines(cache_dir)], max_result_bytes)

    def judge(self, request: Request) -> Verdict:
        """Validate and plan, from dtypes and shapes alone."""
        return self._judge(request)

    def start(self, verdict: Verdict, arrays: Arrays, deadline: float = math.inf) -> Job:
        """Set the chosen plan to work on the arrays that the verdict's request describes."""
        plan, out = verdict.accepted()
        started = time.perf_counter()
        plan.kernel.engine.expect(plan)
        bound = verdict.bind(arrays) if 0 not in out.shape else {}
        job = Job(plan, {name: Operand(array) for name, array in bound.items()}, out, deadline)
        job.seconds = time.perf_counter() - started
        return job

    def run(self, config: Config, **arrays: Array) -> Array:
        """Validate, plan and compute on the calling thread."""
        deadline = time.perf_counter() + (config.timeout_ms or math.inf) / 1000
        return self.start(self.judge(Request.of(config, arrays)), arrays, deadline).finish()

    def close(self) -> None:
        for engine in self.engines:
            engine.close()
