"""What runs on a Dask worker: an actor that holds shards, and works on them."""

import logging
import threading
from collections.abc import Iterator, Sequence
from functools import cache, partial

import distributed
import numpy as np
import psutil

from engines import memory
from engines.cluster.messages import Abilities, Columns, Payload, Task
from engines.errors import DeviceError
from engines.execution.job import Job
from engines.execution.slots import Binding
from engines.execution.steps import Piece
from engines.kernel import AnyPlan
from engines.operands.operand import Operand, Operands
from engines.operands.shelf import Segment
from engines.operands.tensors import Rows, Stored
from engines.ops.dtypes import COMPLEX, FLOATS, Array
from engines.ops.problem import Problem
from engines.ops.samples import problem_of, product
from engines.runtime import Runtime

MEMORY_SHARE = 0.65  # Of the worker's limit. Dask begins to spill, pause and kill from 0.7 on.
IDLE_SHARE = 0.03  # Of that limit, for buffers that wait to be used again.

log = logging.getLogger(__name__)
_opening = threading.Lock()


@cache
def _runtime(threads: int) -> tuple[Runtime, int]:
    """One for the process, however many front ends call it. Also the memory that it takes idle."""
    return Runtime.open(threads=threads), psutil.Process().memory_info().rss


class Actor:
    """Dask calls an actor's methods on one thread. The front end decides which shards it keeps."""

    def __init__(self) -> None:
        worker = distributed.get_worker()
        with _opening:
            self._runtime, resident = _runtime(worker.state.nthreads)
        limit = worker.memory_manager.memory_limit or psutil.virtual_memory().total
        memory.POOL.ceiling = limit * IDLE_SHARE
        self._room = max(int(limit * MEMORY_SHARE) - resident, 0)
        self._shards: dict[int, Segment] = {}

    def describe(self) -> Abilities:
        """By this machine's own planner."""

        def seconds(dtype: str, m: int, n: int, k: int) -> float:
            return self._plan(problem_of(product(m, n, k, dtype, stored=True))).seconds

        rates = {
            dtype: (8 if dtype in COMPLEX else 2) * 2**32 / seconds(dtype, 512, 8192, 1024)
            for dtype in (*FLOATS, *COMPLEX, "uint8", "int8", "uint32", "uint64")
        }
        devices = [each.device for each in self._runtime.engines if each.device]
        return Abilities(devices, self._room, rates, 2**28 / seconds("float32", 1, 2**16, 1024))

    def ping(self, payload: Payload) -> None:
        pass

    def keep(self, dropped: Sequence[int], shard: int = 0, payload: Payload | None = None) -> None:
        for each in dropped:
            self._shards.pop(each, None)
        if payload:
            rows = payload.arrays["rows"]
            own = memory.lasting(rows.nbytes).view(rows.dtype).reshape(rows.shape)
            own[...] = rows  # Onto huge pages, which go back to the system with the shard.
            self._shards[shard] = Segment(own)
        shelf = self._runtime.shelf  # Packed forms have what room the shards leave.
        shelf.limit = max(self._room - sum(x.rows.nbytes for x in self._shards.values()), 0)
        shelf.trim(shelf.limit)

    def multiply(self, task: Task) -> Payload:
        problem = task.problem
        operands = {name: _operand(array) for name, array in task.operands.items()}
        pieces = [*self._pieces(task)] or [Piece(self._plan(problem))]
        try:
            return Payload(Job.of(problem, pieces, operands).finish())
        except DeviceError as error:
            for engine in {piece.plan.kernel.engine for piece in pieces}:
                if engine.can_fail:
                    log.error("Setting %s aside: %s", engine.name, error)
                    self._runtime.set_aside(engine, str(error))
            return self.multiply(task)

    def _pieces(self, task: Task) -> Iterator[Piece]:
        problem, shelf, place = task.problem, self._runtime.shelf, 0
        room = shelf.limit - shelf.held if task.shards else 0
        plan_for = cache(lambda count, packs: self._plan(problem.piece(count, packs)))
        for columns in task.shards:
            # Without room for a packed form it is read as it is, or each would evict the next.
            segment = self._shards[columns.shard]
            room -= 0 if segment.forms else segment.rows.nbytes
            plan = plan_for(columns.count, bool(segment.forms) or room >= 0)
            first = columns.first if problem.top_k else place
            yield Piece(plan, first, partial(self._bind, task, columns, plan.prepares))
            place += columns.count

    def _bind(
        self, task: Task, columns: Columns, is_kept: bool, _: object, shared: Operands
    ) -> Binding:
        segment, problem, shelf = self._shards[columns.shard], task.problem, self._runtime.shelf
        stored = Stored(segment.rows.shape, (segment,), task.quantize)
        rows = Rows(0, 0, columns.count)
        weights = stored.piece(shelf, rows) if problem.weights_axis == 0 else stored.whole(shelf)
        own = {name: _operand(array) for name, array in columns.operands.items()}
        return {**shared, **own, str(problem.weights): weights if is_kept else weights.twin()}, None

    def _plan(self, problem: Problem) -> AnyPlan:
        planner = self._runtime.planner
        return planner.choose(problem, planner.kernels_for(problem.family, "auto"))


def _operand(array: Array) -> Operand:
    return Operand(np.require(array, requirements=["C", "A"]))
