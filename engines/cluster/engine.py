"""The engine, and its one kernel."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from engines.cluster import costs
from engines.cluster.client import ClusterClient
from engines.cluster.fanout import Fanout
from engines.kernel import Engine, Kernel, Launch, Offer, Phases, Plan, Terms, Worker
from engines.operands.operand import Operand, Operands
from engines.ops.configs import KernelInfo
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GROUPED
from engines.ops.problem import Context, Problem, Window
from engines.ops.table import OPERATIONS

WINDOWS_IN_FLIGHT = 2  # For each worker, so that it has the next when it finishes one.


class ClusterEngine(Engine):
    """It sets its own `fault`, and clears it when the scheduler and a worker are back."""

    finishes_windows = False
    shards_weights = True

    def __init__(self, address: str, changed: Callable[[], object]) -> None:
        """`changed` is called, on another thread, when earlier plans no longer hold."""
        super().__init__("cluster", f"Dask at {address}")
        self.kernels, self.rates, self._changed = [Sharded(self)], costs.Rates(), changed
        self.cluster, self.busy_seconds = ClusterClient(address, self._follow), 0.0

    def _follow(self, ready: Sequence[costs.Measured], fault: str | None) -> None:
        self.rates, self.fault = costs.Rates.of(ready), fault
        self.stored_room = sum(each.abilities.room_bytes for each in ready)
        self._changed()

    def wait(self, timed: bool) -> Phases:
        """Windows stay in flight, since it is the last one of their step that waits."""
        seconds, self.busy_seconds = self.busy_seconds, 0.0
        return Phases(kernel=seconds)

    def describe_rates(self) -> Mapping[str, float]:
        workers, latency, bandwidth = self.rates
        if not workers:
            return {}
        return {
            "latency_seconds": latency,
            "link_bytes_per_second": bandwidth,
            "operations_per_second": sum(x.operations_per_second["float32"] for x in workers),
            "memory_bytes_per_second": sum(each.bytes_per_second for each in workers),
        }

    def describe_workers(self) -> Sequence[Worker]:
        return [
            Worker(x.name, () if x.reason else x.abilities.devices, x.shard_bytes, x.reason)
            for x in self.cluster.proxies.values()
        ]

    def close(self) -> None:
        self.cluster.close()


class Sharded(Kernel[Problem, None]):
    """A launch only sends its window off, so that no worker waits for another. The last waits."""

    name = "sharded"
    operations = (*OPERATIONS, GROUPED)
    engine: ClusterEngine

    def __init__(self, engine: ClusterEngine) -> None:
        self.engine = engine

    def estimate(self, problem: Problem) -> Sequence[Offer]:
        return [Offer(0.0, lambda: [self._plan(problem)])]

    def _plan(self, problem: Problem) -> Plan[Problem, None]:
        window, seconds = costs.schedule(problem, self.engine.rates)
        terms = Terms(*(each * self.engine.hertz for each in seconds))
        # What is in flight: copies of operands that are cut, and results.
        width = problem.top_k or window[2]
        results = window[0] * window[1] * width * DTYPES[problem.out_dtype].size
        copies = sum(each.stack.nbytes for each in costs.travelling(problem))
        scratch = copies + min(self._depth(problem) * results, problem.out_bytes)
        threads, tiles = len(self.engine.rates.workers), KernelInfo(name=self.name)
        return Plan(self, problem, tiles, threads, scratch, terms, window, None)

    def compile(self, plan: Plan[Problem, None]) -> Plan[Problem, None]:
        """Its program is the problem as workers see it: for any kernel, with nothing in place."""
        context = Context(plan.problem.context.op, None, frozenset(), frozenset())
        problem = replace(plan.problem, context=context)
        if problem.weights and not costs.sharded_weights(problem):
            problem = problem.piece(problem.n, is_kept=False)
        return replace(plan, program=problem)

    def launches(self, plan: Plan[Problem, None]) -> Iterable[Launch]:
        return (partial(self._send, plan.program, window) for window in plan.windows())

    def _send(self, problem: Problem, window: Window, operands: Operands, out: Operand) -> None:
        cluster, started, keeper = self.engine.cluster, time.perf_counter(), operands["scalars"]
        fanout = keeper.form(Fanout, lambda: Fanout(cluster, problem, operands, out))
        flight = keeper.form(Future, deque[Future[None]])
        flight.append(cluster.submit(fanout.compute(window)))
        is_last = tuple(axis.stop for axis in window) == problem.shape
        while len(flight) > (0 if is_last else self._depth(problem) - 1):
            flight.popleft().result()
        if is_last:  # A table's patches follow, with the same scalars.
            del keeper.forms[Fanout]
        self.engine.busy_seconds += time.perf_counter() - started

    def _depth(self, problem: Problem) -> int:
        workers = 1 if costs.sharded_weights(problem) else len(self.engine.rates.workers)
        return WINDOWS_IN_FLIGHT * max(workers, 1)
