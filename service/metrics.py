"""What /metrics reports. Every label takes its values from a short, fixed list."""

from collections.abc import Iterator, Mapping
from functools import cache

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from service.scheduling.merging import Share
from service.scheduling.scheduler import Scheduler

MEDIA_TYPE = prometheus_client.CONTENT_TYPE_PLAIN_0_0_4
SECONDS = [round(first * 10.0**power, 6) for power in range(-4, 2) for first in (1, 2.5, 5)]
RATIOS = 0.25, 0.5, 0.8, 0.9, 1, 1.1, 1.25, 2, 4
PHASES = "decode", "queue", "compute"

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self._registry = own = prometheus_client.CollectorRegistry()
        own.register(_State(scheduler))
        prometheus_client.ProcessCollector(registry=own)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "gemm", registry=own)

        def histogram(name: str, meaning: str, label: str, *buckets: float) -> Histogram:
            return Histogram(name, meaning, [label], "gemm", registry=own, buckets=buckets)

        # Finding a series by its labels takes longer than updating it.
        self._requests = cache(counter("requests", "Requests.", "route", "status").labels)
        self._latency = cache(
            histogram("request_seconds", "From head to reply.", "route", *SECONDS).labels
        )
        phases = histogram("phase_seconds", "Phases of operations.", "phase", *SECONDS)
        self._phases = [(name, phases.labels(name)) for name in PHASES]
        self._runs = cache(counter("runs", "Operations that ran.", "engine", "kernel").labels)
        self._operations = cache(
            counter("arithmetic_operations", "2MNK for a product.", "engine", "kernel").labels
        )
        self._accuracy = cache(
            histogram("estimate_ratio", "Actual over estimated time.", "engine", *RATIOS).labels
        )
        self._merged = counter("merged_requests", "Requests that shared a product.")
        self.ended_jobs = counter("ended_jobs", "Jobs that this server ended.", "state")
        self.open_jobs = Gauge("gemm_open_jobs", "Jobs that are queued or running.", registry=own)

    def count_request(
        self, route: str, status: int, seconds: float, phases: Mapping[str, float] | None
    ) -> None:
        self._requests(route, status).inc()
        self._latency(route).observe(seconds)
        for name, series in self._phases if phases else ():
            series.observe(phases[name])  # type: ignore[index]

    def count_work(self, share: Share) -> None:
        estimate = 0.0
        for plan in share.verdict.chosen:
            engine, kernel = plan.kernel.engine.name, plan.kernel.name
            self._runs(engine, kernel).inc()
            self._operations(engine, kernel).inc(plan.problem.operations / share.merged)
            estimate += plan.seconds
        self._accuracy(engine).observe(share.seconds / estimate)
        if share.merged > 1:
            self._merged.inc()

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)


class _State(Collector):
    """What is read when it is asked for."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler, gauge, counter = self._scheduler, GaugeMetricFamily, CounterMetricFamily
        yield gauge("gemm_memory_held_bytes", "Reserved by requests.", scheduler.budget.held)
        yield gauge("gemm_memory_limit_bytes", "The requests' budget.", scheduler.budget.limit)
        if not scheduler.ready.is_set():
            return
        engines = {each.name: each for each in scheduler.runtime.engines if each.available}
        lanes, faults = scheduler.lanes, scheduler.faults.counts
        shelves = {name: engine.shelf for name, engine in engines.items()}
        for kind, name, meaning, read in (
            (gauge, "engine_up", "0 while it is set aside.", lambda x: not engines[x].fault),
            (counter, "engine_faults", "Times that it was set aside.", lambda x: faults[x]),
            (gauge, "queue_length", "Work that waits or runs.", lambda x: len(lanes[x])),
            (gauge, "queue_seconds", "Its estimated time.", lambda x: lanes[x].wait()),
            (gauge, "prepared_bytes", "Forms of stored tensors.", lambda x: shelves[x].held),
            (counter, "prepared_hits", "Uses of a kept form.", lambda x: shelves[x].hits),
            (counter, "prepared_misses", "Forms that were made.", lambda x: shelves[x].misses),
        ):
            family = kind(f"gemm_{name}", meaning, labels=["engine"])
            for engine in engines:
                family.add_metric([engine], float(read(engine)))
            yield family
