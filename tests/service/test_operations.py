"""What an operator relies on: refusals under load, stopping, logs and metrics."""

import json
import re
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.jobs.support import until
from tests.store.support import storing
from tests.support.bodies import SAFETENSORS, begun, long_job, raw, refusal, reply_on, result
from tests.support.server import ROOT, free_port, samples, serve

SMALL = {"a": [2], "b": [3]}
LONG = long_job(filter_size=1024, channels=1)  # Over the limit on waiting, on dozens of cores too.


def occupy(http):
    body = LONG
    headers = {"Content-Type": SAFETENSORS, "Content-Length": len(body)}
    return begun(str(http.base_url), "/v1/gemm", headers, body)


def queue_length(http):
    return samples(http).get(("gemm_queue_length", "cpu"))


def test_a_long_wait_is_refused_and_small_work_still_passes(http):
    with occupy(http):
        until(lambda: queue_length(http))
        reply = http.post("/v1/gemm", **raw(LONG, SAFETENSORS))
        assert refusal(reply, 429)["code"] == "server.busy"
        backlog = samples(http)["gemm_queue_seconds", "cpu"]
        assert int(reply.headers["Retry-After"]) == pytest.approx(backlog - 10, abs=5)
        assert result(http.post("/v1/gemm", json=SMALL)) == 6
    until(lambda: not queue_length(http))
    assert samples(http)["gemm_requests_total", "/v1/gemm", "499"] >= 1


@pytest.mark.parametrize("stays", [False, True], ids=["while_decoded", "while_computed"])
def test_a_caller_is_seen_to_leave_after_a_body_that_paused_reading(http, stays):
    filters = {"dtype": "float32", "shape": [160, 160, 1, 2], "data": [1] * 51_200}
    info = {"convolution": {"padding": [0, 4000] * 2}}
    body = json.dumps({"a": [[[[1]]]], "b": filters, "engine": "cpu", "gemm_info": info}).encode()
    left = "gemm_requests_total", "/v1/gemm", "499"
    before = samples(http).get(left, 0)
    with begun(str(http.base_url), "/v1/gemm", {"Content-Length": len(body)}, body):
        until(lambda: not stays or queue_length(http))
    until(lambda: samples(http).get(left, 0) > before and not queue_length(http))


def test_endless_work_is_refused():
    with serve("--max-work-seconds", 60) as url:
        body = long_job(filter_size=2000, out_size=8000, channels=8)
        reply = httpx.post(f"{url}/v1/gemm", **raw(body, SAFETENSORS), timeout=60, trust_env=False)
    assert refusal(reply, 413)["code"] == "work.too_large"


def test_metrics_count_what_happened_under_bounded_labels(http):
    before = samples(http)
    reply = http.post("/v1/gemm", json={"a": [[1, 2, 3]], "b": [[1], [2], [3]], "engine": "cpu"})
    for name in ("one", "two"):
        http.get(f"/v1/tensors/{name}")
        http.get(f"/v1/jobs/{name}")
        http.request("PATCH", f"/{name}")
    after = samples(http)
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    kernel = reply.headers["Gemm-Kernel"]
    assert grown["gemm_requests_total", "/v1/gemm", "200"] == 1
    assert grown["gemm_arithmetic_operations_total", "cpu", kernel] == pytest.approx(6, abs=0.01)
    assert grown["gemm_phase_seconds_count", "compute"] == 1
    assert grown["gemm_estimate_ratio_count", "cpu"] == 1
    for route in ("/v1/tensors/{name}", "/v1/jobs/{id}", "other"):
        assert grown["gemm_requests_total", route, "404"] == 2
    assert after["gemm_memory_held_bytes",] == 0


def test_an_endless_head_is_refused(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=60) as peer:
        peer.sendall(b"GET / HTTP/1.1\r\nX: ")
        while not select.select([peer], [], [], 0.01)[0]:
            peer.sendall(b"x" * 20_000)
        assert refusal(reply_on(peer), 431)["code"] == "head.too_large"


def test_stalled_callers_are_dropped_but_patient_ones_are_not(tmp_path):
    arrays = {"a": np.ones((4000, 1)).tolist(), "b": np.ones((1, 2000)).tolist()}
    body, binary = json.dumps(arrays).encode(), {"Accept": SAFETENSORS}
    with storing(tmp_path, "--stall-seconds", 0.5) as http, occupy(http) as waiting:
        address = http.base_url.host, http.base_url.port
        with (
            socket.create_connection(address, 60) as mute,
            socket.create_connection(address) as slow,
        ):
            slow.sendall(b"POST /v1/gemm HTTP/1.1\r\nHo")
            assert refusal(reply_on(slow), 408)["code"] == "body.timeout"
            assert mute.recv(1) == b""
        until(lambda: queue_length(http))
        held = samples(http)["gemm_memory_held_bytes",]
        with begun(
            str(http.base_url), "/v1/gemm", binary | {"Content-Length": len(body)}, body
        ) as deaf:
            assert deaf.recv(12) == b"HTTP/1.1 200"
            until(lambda: samples(http)["gemm_memory_held_bytes",] == held)
        assert not select.select([waiting], [], [], 0)[0]


def test_sigterm_fails_readyz_finishes_what_it_can_and_exits(tmp_path):
    body = json.dumps(SMALL).encode()
    with storing(tmp_path, "--stop-notice-seconds", 2, "--drain-seconds", 2) as http:
        url = str(http.base_url)
        with (
            occupy(http) as endless,
            begun(url, "/v1/gemm", {"Content-Length": len(body)}, body[:5]) as unfinished,
        ):
            until(lambda: queue_length(http))
            http.process.terminate()
            until(lambda: http.get("/readyz").status_code == 503)
            assert result(http.post("/v1/gemm", json=SMALL)) == 6
            until(lambda: _is_closed(http))
            unfinished.sendall(body[5:])
            assert result(reply_on(unfinished)) == 6
            assert refusal(reply_on(endless), 503)["code"] == "server.stopping"
        assert http.process.wait(60) == 0


def _is_closed(http):
    try:
        http.get("/healthz")
    except httpx.TransportError:
        return True


def test_logs_are_json_with_the_requests_id(tmp_path):
    port = free_port()
    flags = "--port", str(port), "--data-dir", tmp_path, "--log-level", "debug"
    command = [sys.executable, "-m", "service", "serve", *flags]
    with (
        subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
        ThreadPoolExecutor() as reader,
    ):
        log = reader.submit(server.stderr.read)
        try:
            until(lambda: not _is_closed(http))
            own = http.get('/x%0A{"forged":1}', headers={"X-Request-Id": "trace-7"})
            odd = http.get("/healthz", headers={"X-Request-Id": 'a "b"'})
        finally:
            server.terminate()
    lines = [json.loads(line) for line in log.result().splitlines()]
    by_id = {line.get("request_id"): line for line in lines}
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    assert own.headers["X-Request-Id"] == "trace-7"
    assert (by_id["trace-7"]["path"], by_id["trace-7"]["status"]) == ('/x\n{"forged":1}', 404)
    assert re.fullmatch(r"[0-9a-f-]+", odd.headers["X-Request-Id"])
    assert by_id[odd.headers["X-Request-Id"]]["path"] == "/healthz"
    assert "GEMM_API_KEY" not in log.result()
