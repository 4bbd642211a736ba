"""The library's front door: it opens the engines, and turns graphs into executables."""

import math
import os
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

import platformdirs

from engines.cpu.engine import CpuEngine
from engines.execution.executable import Executable
from engines.execution.job import Job
from engines.kernel import DEFAULT_SHELF_BYTES, Engine
from engines.memo import Memo, Shared
from engines.opencl.engine import open_engines
from engines.operands.shelf import Shelf
from engines.operands.tensors import Tensor
from engines.ops.configs import Config
from engines.ops.dtypes import Array
from engines.ops.graph import Graph
from engines.ops.request import Request, Specs
from engines.planner.choice import Planner
from engines.planner.placement import place

DEFAULT_MAX_RESULT_BYTES = 2 << 30
REMEMBERED_EXECUTABLE_BYTES = 64 << 20


def default_cache_dir() -> Path:
    return Path(os.environ.get("GEMM_CACHE_DIR") or platformdirs.user_cache_path("gemm-service"))


class Runtime:
    def __init__(
        self, engines: Sequence[Engine], max_result_bytes: int = DEFAULT_MAX_RESULT_BYTES
    ) -> None:
        self.engines: tuple[Engine, ...] = ()
        self.shelf, self._max_result_bytes = Shelf(DEFAULT_SHELF_BYTES), max_result_bytes
        self.forget_plans()
        for engine in engines:
            self.add(engine)

    @classmethod
    def open(cls, cache_dir: Path | None = None, threads: int | None = None) -> Self:
        """Open the CPU and every OpenCL device. The first time, this compiles and calibrates."""
        cache_dir = cache_dir or default_cache_dir()
        return cls([CpuEngine(cache_dir, threads), *open_engines(cache_dir)])

    def add(self, engine: Engine) -> None:
        self.engines = (*self.engines, engine)
        if isinstance(
            engine, CpuEngine
        ):  # Quantized and joined tensors lie beside its packed ones.
            self.shelf = engine.shelf
        self.forget_plans()

    def set_aside(self, engine: Engine, fault: str) -> None:
        """Plan for it from now on only where a request leaves no other engine."""
        engine.fault = fault
        self.forget_plans()

    def replace(self, old: Engine, new: Engine) -> None:
        new.stored_room = old.stored_room
        self.engines = tuple(new if engine is old else engine for engine in self.engines)
        self.forget_plans()

    def forget_plans(self) -> None:
        """The memos are replaced, so a thread that is planning meanwhile fills only the old."""
        self.planner = Planner(self.engines)
        self._executables = Memo[tuple[Executable, Graph]](REMEMBERED_EXECUTABLE_BYTES)
        self._graphs, self._shared = WeakValueDictionary[Hashable, Graph](), Shared()

    def plan(self, graph: Graph, inputs: Specs) -> Executable:
        """Validate and plan, from dtypes and shapes alone."""
        known = self._executables
        if executable := self.planned(graph, inputs):
            return executable
        # The executables of all shapes share one graph, and so all that it works out.
        graph = self._graphs.setdefault(graph.key, graph)
        placement = place(self.planner, graph, inputs, self._max_result_bytes)
        executable = Executable(placement, self.shelf)
        size = executable.nbytes + self._shared.first_share(graph) * (1 + bool(placement.folds))
        known.keep((graph.key, inputs), (executable, graph), size)
        return executable

    def planned(self, graph: Graph, inputs: Specs) -> Executable | None:
        """What `plan` would return, if it remembers that."""
        found = self._executables.get((graph.key, inputs))
        return found[0] if found else None

    def run(self, config: Config, **tensors: Tensor) -> Array:
        """Validate, plan and compute one operation on this thread. Return its first result."""
        deadline = time.perf_counter() + (config.timeout_ms or math.inf) / 1000
        graph = Graph.of(config, tensors)
        executable = self.plan(graph, Request.of(config, tensors).specs)
        return next(iter(Job.start(executable, graph, tensors, deadline).finish().values()))

    def close(self) -> None:
        for engine in self.engines:
            engine.close()
