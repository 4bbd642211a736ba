"""A real server whose jobs stand still or fail, while a file says so, once some rows are done."""

import asyncio
import io
import json
from contextlib import contextmanager
from http.client import parse_headers

import numpy as np
import pytest
import safetensors.numpy
from gemm_client import AsyncClient, BusyError, Client, DeadlineError, Tensor

from tests.jobs.support import until
from tests.service.stored import put, whole_numbers
from tests.store.support import same, storing
from tests.support.bodies import (
    JSON,
    NPY,
    SAFETENSORS,
    begun,
    long_job,
    post,
    refusal,
    reply_on,
    result,
    safetensors_file,
)
from tests.support.server import REMOTE_CALLERS, command_after, samples

A, B = whole_numbers(8192, 128), whole_numbers(128, 1024)  # The result outgrows a socket's buffers.
ASKING = {"Prefer": "wait=5, early-result", "TE": "trailers"}
LOAD = {
    SAFETENSORS: lambda x: safetensors.numpy.load(x)["out"],
    NPY: lambda x: np.load(io.BytesIO(x)),
}

# Windows are short, so that any machine needs many. The CPU looks slow, so `auto` prefers a device.
SCRIPT = f"""
    import os, pathlib, sys, time
    from engines.errors import DeviceError
    from engines.execution.job import Job
    from engines.ops.graph import Link
    from engines.runtime import Runtime
    from service.http import server
    from service.scheduling import opening

    {REMOTE_CALLERS}
    Runtime.open().close()  # Rates are kept, so they are measured with the usual windows.
    for module in [*sys.modules.values()]:
        if "WINDOW_SECONDS" in getattr(module, "__dict__", ()):
            module.WINDOW_SECONDS = 5e-4

    def advance(job, real=Job.advance):
        switches = os.listdir(os.environ["SWITCHES"]) * (job.finished_part(Link(0)) is not None)
        if "hold" in switches:
            return time.sleep(0.005)
        if "fail" in switches:
            pathlib.Path(os.environ["SWITCHES"], "fail").unlink()
            raise DeviceError("injected") if job.engine.can_fail else MemoryError()
        real(job)

    def open_slow_cpu(settings, real=opening.open_cpu):
        engine = real(settings)
        engine.hertz /= 100
        return engine

    Job.advance, opening.open_cpu = advance, open_slow_cpu
"""


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def served(switches, tmp_path_factory):
    options = {"command": command_after(SCRIPT), "env": {"SWITCHES": switches}}
    flags = "--device-retry-seconds", 0.05, "--max-work-seconds", 1e6
    with storing(tmp_path_factory.mktemp("data"), *flags, **options) as client:
        client.get("/v1/engines")  # It waits for them all.
        put(client, B, "b")
        # Until a tensor's checksums have passed, nothing leaves early.
        same(result(post(client, "/v1/gemm", SAFETENSORS, {"a": A[:1]}, stored_b())), A[:1] @ B)
        yield client


@pytest.fixture
def hold(switches):
    (path := switches / "hold").touch()
    yield path
    path.unlink(missing_ok=True)


def stored_b(**fields):
    return {"b": {"tensor": "b"}, "engine": "cpu", **fields}


def send(http, body, headers):
    headers = {"Content-Type": SAFETENSORS, "Content-Length": len(body), **headers}
    return begun(str(http.base_url), "/v1/gemm", headers, body)


class Early:
    """A reply of which the head has been read."""

    def __init__(self, connection, stream):
        assert stream.readline() == b"HTTP/1.1 200 OK\r\n"
        self.connection, self._stream, self.headers = connection, stream, parse_headers(stream)
        assert self.headers["Preference-Applied"] == "early-result"

    def finish(self):
        """The body and the trailers."""
        chunks = []
        while size := int(self._stream.readline(), 16):
            chunks.append(self._stream.read(size))
            assert self._stream.readline() == b"\r\n"
        return b"".join(chunks), parse_headers(self._stream)


@contextmanager
def early(http, accept=SAFETENSORS, **fields):
    body = safetensors_file({"a": A}, stored_b(**fields))
    with send(http, body, ASKING | {"Accept": accept}) as line, line.makefile("rb") as stream:
        yield Early(line, stream)


def phases(headers):
    return [each.partition(";")[0] for each in headers["Server-Timing"].split(", ")]


def count(http, status):
    return samples(http).get(("gemm_requests_total", "/v1/gemm", str(status)), 0)


def held(http):
    return samples(http)["gemm_memory_held_bytes",]


@pytest.mark.parametrize("form", LOAD)
def test_a_reply_begins_before_its_work_ends(served, hold, form):
    with early(served, form) as reply:
        hold.unlink()
        body, trailers = reply.finish()
        same(LOAD[form](body), A @ B)
        assert len(body) == int(reply.headers["Gemm-Length"])
        assert phases(reply.headers) + phases(trailers) == [
            "decode",
            "estimate",
            "queue",
            "compute",
        ]
        assert (reply.headers["Gemm-Engine"], trailers["Gemm-Engine"]) == ("cpu", None)
        reply.connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert reply_on(reply.connection).status_code == 200


@pytest.mark.parametrize(
    "headers", [{"TE": "trailers"}, {"Prefer": "early-result"}, ASKING | {"Accept": JSON}]
)
def test_other_callers_get_a_status(served, hold, headers):
    with send(served, safetensors_file({"a": A}, stored_b(timeout_ms=500)), headers) as connection:
        assert refusal(reply_on(connection), 504)["code"] == "timeout"


def test_a_caller_that_shares_the_cpu_gets_a_status(http):
    with send(http, long_job(timeout_ms=1500), ASKING) as connection:
        assert refusal(reply_on(connection), 504)["code"] == "timeout"


def test_a_failure_before_any_row_is_a_status(served):
    with send(served, safetensors_file({"a": A}, stored_b(timeout_ms=1e-6)), ASKING) as connection:
        assert refusal(reply_on(connection), 504)["code"] == "timeout"


@pytest.mark.parametrize("form", LOAD)
def test_a_late_failure_leaves_a_body_that_no_reader_takes(served, hold, form):
    before = count(served, 503)
    with early(served, form) as reply:
        hold.rename(hold.with_name("fail"))
        body, trailers = reply.finish()
    problem = json.loads(trailers["Gemm-Problem"])
    assert (problem["status"], problem["violations"][0]["code"]) == (503, "server.full")
    assert trailers["Retry-After"] == "1"
    with pytest.raises((ValueError, safetensors.SafetensorError)):
        LOAD[form](body)
    until(lambda: count(served, 503) == before + 1)


def test_a_late_deadline(served, hold):
    with early(served, timeout_ms=3000) as reply:
        body, trailers = reply.finish()
    assert json.loads(trailers["Gemm-Problem"])["status"] == 504
    assert 0 < len(body) < int(reply.headers["Gemm-Length"])


def test_hanging_up_drops_the_work(served, hold):
    before = count(served, 499)
    with early(served):
        assert held(served) >= (A @ B).nbytes
    until(lambda: count(served, 499) == before + 1 and not held(served))


def test_a_slow_reader_holds_its_memory_but_not_the_engine(served, hold):
    with early(served) as reply:
        assert samples(served)["gemm_queue_length", "cpu"] == 1
        hold.unlink()
        until(lambda: not samples(served)["gemm_queue_length", "cpu"])
        assert held(served) >= (A @ B).nbytes
        same(LOAD[SAFETENSORS](reply.finish()[0]), A @ B)
    until(lambda: not held(served))


@pytest.mark.opencl
def test_the_cpu_finishes_what_a_device_began(served, hold):
    with early(served, engine="auto") as reply:
        hold.rename(hold.with_name("fail"))
        body, trailers = reply.finish()
    same(LOAD[SAFETENSORS](body), A @ B)
    assert (reply.headers["Gemm-Engine"], trailers["Gemm-Engine"]) == ("opencl", "cpu")


def run_plainly(url, retry_seconds, **fields):
    with Client(url, retry_seconds=retry_seconds) as client:
        return client.run("gemm", A, Tensor("b"), engine="cpu", **fields)


def run_in_a_loop(url, retry_seconds, **fields):
    async def run():
        async with AsyncClient(url, retry_seconds=retry_seconds) as client:
            return await client.run("gemm", A, Tensor("b"), engine="cpu", **fields)

    return asyncio.run(run())


@pytest.mark.parametrize("run", [run_plainly, run_in_a_loop])
def test_the_clients_treat_a_late_failure_as_any_other(served, switches, run):
    url, fail = str(served.base_url), switches / "fail"
    fail.touch()
    with pytest.raises(BusyError, match="out of memory"):
        run(url, 0)
    fail.touch()
    answer = run(url, 60)
    assert not fail.exists()
    same(answer.out, A @ B)
    assert [*answer.seconds] == ["decode", "estimate", "queue", "compute"]  # So it came early.


def test_the_client_raises_a_late_deadline(served, hold):
    with pytest.raises(DeadlineError):
        run_plainly(str(served.base_url), 0, timeout_ms=1000)
