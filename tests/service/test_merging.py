"""Requests that wait with the same stored B run as one product."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from engines.operands.shelf import Segment
from engines.operands.tensors import Stored
from engines.ops.configs import Gemm, GemmLowp
from engines.ops.graph import Graph
from engines.runtime import Runtime
from service.execution import Executor
from service.scheduling.budget import Reservation
from service.scheduling.scheduler import Scheduler
from service.settings import Settings
from service.telemetry.metrics import Metrics
from service.wire.call import Call
from tests.service.stored import best, put, whole_numbers
from tests.support.bodies import JSON, SAFETENSORS, post, result
from tests.support.harness import open_runtime

K, N = 33, 70
B, BIAS = whole_numbers(K, N), whole_numbers(N)


def stored(array):
    return Stored(array.shape, (Segment(array),))


def row(seed, *shape, dtype=np.float32):
    return whole_numbers(*shape, K, dtype=dtype, seed=seed)


class Caller:
    deadline, watcher, listener, snapshot = math.inf, None, None, None

    def __init__(self, scheduler):
        self.reservation = Reservation(scheduler.budget)

    @asynccontextmanager
    async def while_wanted(self):
        yield


@pytest.fixture
def together(monkeypatch):
    """Runs calls that arrive in order while the engine is busy. Those in `leaving` give up."""

    monkeypatch.setattr(Runtime, "close", lambda self: None)

    def blocked(gate):
        gate.wait()
        yield

    async def scenario(calls, leaving, settings):
        scheduler, gate = Scheduler(Settings(**settings)), threading.Event()
        scheduler.add(*open_runtime("cpu").engines)
        scheduler.serving.set()
        scheduler.ready.set()
        executor = Executor(scheduler, None, Metrics(scheduler))
        scheduler.lanes["cpu"].submit(blocked(gate), 0)

        calls = [
            Call(Graph.of(config, x), config.timeout_ms, None, None).on(x) for config, x in calls
        ]
        for call in calls:  # Or some would be planned on a thread, and lose their turn.
            scheduler.runtime.plan(call.graph, call.specs)

        async def run(call):
            caller = Caller(scheduler)
            return await executor.run(call, await executor.accept(call, caller), caller)

        try:
            tasks = [asyncio.create_task(run(call)) for call in calls]
            for _ in range(2):  # In its first turn, a brief call looks whether it is alone.
                await asyncio.sleep(0)
            for place in leaving:
                tasks[place].cancel()
            await asyncio.sleep(0)
            gate.set()
            return await asyncio.gather(*(x for i, x in enumerate(tasks) if i not in leaving))
        finally:
            gate.set()
            scheduler.close()

    return lambda calls, leaving=(), **settings: asyncio.run(
        asyncio.wait_for(scenario(calls, leaving, settings), 120)
    )


def merged(outcomes):
    return [outcome.merged for outcome in outcomes]


def test_the_first_goes_alone_and_those_who_wait_go_together(together):
    shared = {"b": stored(B), "bias": stored(BIAS)}
    rows = [row(0, 1), row(1), row(2, 2, 3), np.asfortranarray(row(3, 4)), row(4, 1).astype(">f4")]
    rows[2][1, 1, 5] = np.nan
    configs = [Gemm(alpha=2, timeout_ms=1e6 + place) for place in range(5)]
    outcomes = together(
        [(config, {"a": a} | shared) for config, a in zip(configs, rows, strict=True)]
    )
    assert merged(outcomes) == [1, 4, 4, 4, 4]
    for a, outcome in zip(rows, outcomes, strict=True):
        assert_array_equal(outcome.results["out"], 2 * a @ B + BIAS, strict=True)


@pytest.mark.parametrize(("side", "second_product"), [(16, 60), (3072, 30)])
def test_a_crowd_goes_in_halves_if_its_product_is_long(together, side, second_product):
    weight = whole_numbers(side, side)
    b, rows = stored(weight), [whole_numbers(4, side, seed=seed) for seed in range(61)]
    outcomes = together([(Gemm(), {"a": a, "b": b}) for a in rows])
    assert merged(outcomes)[: 1 + second_product] == [1] + [second_product] * second_product
    assert_array_equal([outcome.results["out"] for outcome in outcomes], rows @ weight)


def test_top_k_of_an_integer_product(together):
    table = whole_numbers(N, K, dtype=np.int8)
    config, b = GemmLowp(a_zero_point=2, top_k=4, gemm_info={"transpose_b": True}), stored(table)
    rows = [row(seed, 1 + seed, dtype=np.uint8) for seed in range(4)]
    outcomes = together([(config, {"a": a, "b": b}) for a in rows])
    assert merged(outcomes) == [1, 3, 3, 3]
    for a, outcome in zip(rows, outcomes, strict=True):
        for name, expected in best((a.astype(np.int32) - 2) @ table.T, 4).items():
            assert_array_equal(outcome.results[name], expected, strict=True)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"merge_rows": 0}, [1, 1, 1, 1, 1, 1]),
        ({"merge_rows": 7}, [1, 3, 3, 3, 2, 2]),
        ({"max_result_bytes": 4 * N * 4}, [1, 2, 2, 1, 2, 2]),
    ],
)
def test_limits(together, settings, counts):
    b = stored(B)
    outcomes = together([(Gemm(), {"a": row(i, 2), "b": b}) for i in range(6)], **settings)
    assert merged(outcomes) == counts
    for seed, outcome in enumerate(outcomes):
        assert_array_equal(outcome.results["out"], row(seed, 2) @ B)


@pytest.mark.parametrize("leaving", [(0,), (2,), (0, 1, 2)])
def test_a_caller_who_leaves_affects_nobody(together, leaving):
    b, staying = stored(B), [seed for seed in range(5) if seed not in leaving]
    outcomes = together([(Gemm(), {"a": row(i), "b": b}) for i in range(5)], leaving)
    assert outcomes[-1].merged == len(set(staying) - {0})
    for seed, outcome in zip(staying, outcomes, strict=True):
        assert_array_equal(outcome.results["out"], row(seed) @ B)


def test_only_what_may_be_stacked_is(together):
    b, bytes_b, a = stored(B), stored(B.astype(np.int8)), row(0, 2)
    kinds = [
        (Gemm(), {"a": a, "b": b, "c": stored(whole_numbers(2, N))}),
        (Gemm(), {"a": a, "b": b, "bias": BIAS}),
        (Gemm(), {"a": a, "b": B}),
        (Gemm(gemm_info={"transpose_a": True}), {"a": a.T, "b": b}),
        (Gemm(gemm_info={"depth_output_gemm3d": 2}), {"a": a, "b": b}),
        (Gemm(out={"shape": [2, N]}), {"a": a, "b": b}),
        (GemmLowp(a_zero_point=(1, 2)), {"a": a.astype(np.int8), "b": bytes_b}),
    ]
    unlike = [(Gemm(alpha=alpha), {"a": a, "b": b}) for alpha in (2, 3, 4)]
    versions = [(Gemm(), {"a": a, "b": stored(B)}) for _ in range(3)]
    assert set(merged(together(kinds * 3 + unlike + versions))) == {1}


def test_replies_say_how_many_were_merged(http):
    weight = whole_numbers(1024, 2048)
    document = {"b": put(http, weight), "engine": "cpu"}

    def ask(seed):
        a = whole_numbers(8, 1024, seed=seed)
        timeout = {"timeout_ms": 1e-6} if seed % 5 == 4 else {}
        reply = post(http, "/v1/gemm", SAFETENSORS, {"a": a}, document | timeout)
        if timeout:
            assert reply.status_code == 504
            return None
        return reply, a

    with ThreadPoolExecutor(16) as pool:
        answered = list(filter(None, pool.map(ask, range(80))))
    for reply, a in answered:
        assert_array_equal(result(reply), a @ weight)
    assert max(int(reply.headers["Gemm-Merged"]) for reply, _ in answered) > 1
    assert post(http, "/v1/gemm", JSON, {"a": weight[:, 0]}, document).json()["merged"] == 1
