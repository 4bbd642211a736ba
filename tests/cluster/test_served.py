"""A server in front of a cluster whose workers and scheduler come and go."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from engines.cluster.shards import MOST_BYTES
from tests.cluster.support import Dask
from tests.jobs.support import until
from tests.service.stored import assert_results, best, put, whole_numbers
from tests.store.support import append, same, storing
from tests.support.availability import hiding_opencl
from tests.support.bodies import SAFETENSORS, post, refusal, result
from tests.support.server import ROOT, START_SECONDS, command_after, peak_bytes

TABLE, QUERIES = whole_numbers(100_000, 128), whole_numbers(40, 128)
SEARCH = {"b": {"tensor": "table"}, "gemm_info": {"transpose_b": True}, "top_k": 5}


@pytest.fixture(scope="module")
def dask():
    with Dask() as processes:
        processes.running = {"scheduler": processes.scheduler()}
        yield processes


@pytest.fixture(scope="module")
def served(dask, tmp_path_factory):
    """No collection comes by chance, so what a failed request holds shows every time."""
    folder, command = (
        tmp_path_factory.mktemp("data"),
        command_after("import gc; gc.set_threshold(0)"),
    )
    with storing(folder, "--cluster", dask.address, command=command) as client:
        yield client


@pytest.fixture
def http(dask, served):
    """With the workers `one` and `two` at work, and the table stored."""
    for name in ("one", "two"):
        if name not in dask.running or dask.running[name].poll() is not None:
            dask.running[name] = dask.worker(name)
    until(lambda: shard_bytes(served).keys() == {"one", "two"}, START_SECONDS)
    put(served, TABLE, "table")
    return served


def cluster(http):
    return http.get("/v1/engines").json()["engines"][-1]


def shard_bytes(http):
    return {x["name"]: x["shard_bytes"] for x in cluster(http)["workers"] if not x["reason"]}


def search(http, a=QUERIES, table=TABLE, engine="cluster"):
    reply = post(http, "/v1/gemm", SAFETENSORS, {"a": a}, SEARCH | {"engine": engine})
    assert_results(reply, best(a @ table.T, 5))
    return reply.headers["Gemm-Engine"]


def test_shards_are_spread_and_follow_appends_and_deletion(http):
    search(http)
    until(lambda: sum(shard_bytes(http).values()) == TABLE.nbytes)
    before = shard_bytes(http)
    assert min(before.values()) > TABLE.nbytes / 3
    append(http, "table", 4 * QUERIES)
    search(http, table=np.concatenate([TABLE, 4 * QUERIES]))
    grown = [size - before[name] for name, size in shard_bytes(http).items()]
    assert sorted(grown) == [0, QUERIES.nbytes]
    http.delete("/v1/tensors/table")
    until(lambda: not any(shard_bytes(http).values()))


def test_a_worker_dies_in_mid_query_and_another_takes_its_share(http, dask):
    search(http)
    victim, queries = psutil.Process(dask.running["two"].pid), whole_numbers(300, 128)
    victim.suspend()  # So that the query cannot end before the worker does.
    with ThreadPoolExecutor() as caller:
        query = caller.submit(search, http, queries)
        until(lambda: 'gemm_queue_length{engine="cluster"} 1' in http.get("/metrics").text)
        victim.kill()
        assert query.result() == "cluster"
    until(lambda: shard_bytes(http) == {"one": TABLE.nbytes})

    dask.running["two"] = dask.worker("two")
    until(lambda: "two" in shard_bytes(http), START_SECONDS)
    search(http)
    until(lambda: sum(shard_bytes(http).values()) == TABLE.nbytes)
    assert shard_bytes(http)["two"] > TABLE.nbytes / 4


def test_auto_keeps_small_work_at_home(http):
    assert http.post("/v1/gemm", json={"a": [2], "b": [3]}).headers["Gemm-Engine"] == "cpu"
    candidates = http.post("/v1/gemm/estimate", json={"a": [2], "b": [3]}).json()["candidates"]
    [remote] = (each for each in candidates if each["engine"] == "cluster")
    assert remote["seconds"] >= cluster(http)["rates"]["latency_seconds"]


def test_a_deadline_frees_the_workers(http, dask):
    a, b = whole_numbers(6000, 128), whole_numbers(128, 50)
    request = SEARCH | {"engine": "cluster", "timeout_ms": 100}
    assert refusal(post(http, "/v1/gemm", SAFETENSORS, {"a": a}, request), 504)
    reply = post(http, "/v1/gemm", SAFETENSORS, {"a": a, "b": b}, {"engine": "cluster"})
    same(result(reply), a @ b)


def test_a_worker_of_another_version_is_refused_by_name(http, dask, tmp_path):
    (folder := tmp_path / "gemm_service-0.0.1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: gemm-service\nVersion: 0.0.1\n")
    old = dask.worker("old", PYTHONPATH=str(tmp_path))
    until(lambda: any("old has gemm-service 0.0.1" in str(x) for x in cluster(http)["workers"]))
    search(http)
    assert shard_bytes(http).keys() == {"one", "two"}
    old.kill()


def test_without_its_scheduler_auto_runs_locally_and_the_engine_returns(http, dask):
    for process in dask.running.values():
        process.kill()
        process.wait()
    forced = post(http, "/v1/gemm", SAFETENSORS, {"a": QUERIES}, SEARCH | {"engine": "cluster"})
    assert refusal(forced, 503)["code"] == "device.failed"
    until(lambda: f"{dask.address} cannot be reached" in cluster(http)["fault"])
    assert search(http, engine="auto") in ("cpu", "opencl")
    dask.running = {"scheduler": dask.scheduler(), "one": dask.worker("one")}
    until(lambda: not cluster(http)["fault"], START_SECONDS)
    assert search(http) == "cluster"
    http.delete("/v1/tensors/table")
    until(lambda: not any(shard_bytes(http).values()), 30)


@pytest.mark.linux
def test_a_table_larger_than_any_workers_memory(tmp_path):
    """No worker's peak passes its limit, and the front end's own memory never holds the table."""
    limit, block, blocks = 900 << 20, whole_numbers(50_000, 384), 13
    assert blocks * block.nbytes > limit
    queries = whole_numbers(3, 384)
    without_gpu = hiding_opencl(tmp_path)  # Its driver would take much of a worker's memory.
    with Dask() as dask, storing(tmp_path / "data", "--cluster", dask.address) as http:
        dask.scheduler()
        workers = [dask.worker(name, limit, **without_gpu) for name in ("one", "two")]
        scores = []
        for number in range(blocks):
            rows = np.roll(block, number, axis=1)
            append(http, "table", rows) if number else put(http, rows, "table")
            scores.append(queries @ rows.T)
        until(lambda: len(shard_bytes(http)) == 2, START_SECONDS)
        for _ in range(2):
            reply = post(
                http, "/v1/gemm", SAFETENSORS, {"a": queries}, SEARCH | {"engine": "cluster"}
            )
            assert_results(reply, best(np.concatenate(scores, axis=1), 5))
        assert min(shard_bytes(http).values()) > MOST_BYTES
        assert all(peak_bytes(each.pid) < limit for each in workers)
        front = psutil.Process(http.process.pid).memory_info()
        assert front.rss - front.shared < blocks * block.nbytes / 2


def test_one_command_starts_a_local_cluster(tmp_path):
    command = [sys.executable, "-m", "service", "cluster", "--workers=1", "--port=0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as local:
        try:
            address = local.stdout.readline().split()[0].removeprefix("GEMM_CLUSTER=")
            with storing(tmp_path, env={"GEMM_CLUSTER": address}) as http:
                until(lambda: shard_bytes(http), START_SECONDS)
                assert result(http.post("/v1/mul", json={"a": 2, "b": 3, "engine": "cluster"})) == 6
        finally:
            local.terminate()
    assert local.returncode == 0


def test_scaled_weights_stay_on_the_workers_until_their_scale_is_replaced(http):
    values = whole_numbers(70_000, 128, dtype=np.int8)
    b = put(http, values) | {"scale": {"tensor": "scale"}, "block": [1000, 32]}
    for seed in (1, 2):
        put(http, scale := whole_numbers(70, 4, seed=seed), "scale")
        document = SEARCH | {"b": b, "engine": "cluster"}
        reply = post(http, "/v1/gemm", SAFETENSORS, {"a": QUERIES}, document)
        assert_results(
            reply, best(QUERIES @ (values * np.kron(scale, np.ones((1000, 32), "f4"))).T, 5)
        )
    until(lambda: values.size < sum(shard_bytes(http).values()) < 2 * values.size, 30)
