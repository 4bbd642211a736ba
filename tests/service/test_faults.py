"""A real server whose OpenCL calls fail while a file says so."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.support import finished, submit, until
from tests.service.stored import put, whole_numbers
from tests.store.support import get, same, storing
from tests.support.bodies import SAFETENSORS, encode, post, refusal, result

pytestmark = pytest.mark.opencl

A, B = whole_numbers(9, 30), whole_numbers(30, 20)

# The CPU is made to look slow, so that `auto` prefers the device.
SCRIPT = """
    import asyncio, os, pathlib, pyopencl
    from engines.opencl.device.device import Device
    from engines.opencl.device.pipeline import Pipeline
    from service.cli.main import main
    from service.execution import Executor
    from service.scheduling import opening

    def fail(owner, name, switch, error):
        def call(*arguments, real=getattr(owner, name), **options):
            if pathlib.Path(os.environ["SWITCHES"], switch).exists():
                raise error(f"injected: {switch}")
            return real(*arguments, **options)
        setattr(owner, name, call)

    def open_slow_cpu(settings, real=opening.open_cpu):
        engine = real(settings)
        engine.hertz /= 1000
        return engine

    async def accept_late(*arguments, real=Executor.accept):
        executable = await real(*arguments)
        late = pathlib.Path(os.environ["SWITCHES"], "late")
        if late.exists():
            late.unlink()
            await asyncio.sleep(1)
        return executable

    Executor.accept = accept_late
    fail(Device, "allocate", "out of memory", pyopencl.MemoryError)
    fail(Pipeline, "launch", "lost", pyopencl.RuntimeError)
    fail(pyopencl, "Context", "lost", pyopencl.RuntimeError)
    opening.open_cpu = open_slow_cpu
    main()
"""


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def http(switches):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT)]
    options = {"command": command, "env": {"SWITCHES": switches}}
    with storing(switches / "data", "--device-retry-seconds", 0.05, **options) as client:
        device(client)  # Until it is open, the CPU would serve.
        yield client


def device(http):
    return next(x for x in http.get("/v1/engines").json()["engines"] if x["name"] == "opencl")


def multiply(http, b, a=A):
    reply = post(http, "/v1/gemm", SAFETENSORS, {"a": a}, {"b": b})
    same(result(reply), a @ B)
    return reply.headers["Gemm-Engine"]


@pytest.fixture(params=["out of memory", "lost"])
def switch(request, http, switches):
    yield (path := switches / request.param)
    path.unlink(missing_ok=True)
    until(lambda: not device(http)["fault"])


def test_the_cpu_takes_over_until_the_device_works_again(http, switch):
    b = put(http, B, "weight")
    assert multiply(http, b) == "opencl"
    switch.touch()
    with ThreadPoolExecutor(6) as callers:  # Some of them wait, and are merged.
        assert set(callers.map(lambda i: multiply(http, b, A + i), range(12))) == {"cpu"}
    assert switch.name in device(http)["fault"]
    assert 'gemm_engine_up{engine="opencl"} 0' in http.get("/metrics").text
    forced = post(http, "/v1/gemm", SAFETENSORS, {"a": A}, {"b": b, "engine": "opencl"})
    assert switch.name in refusal(forced, 503)["message"]
    assert int(forced.headers["Retry-After"]) >= 1
    same(get(http, "weight"), B)

    switch.unlink()
    until(lambda: not device(http)["fault"])
    assert multiply(http, b) == "opencl"


def test_a_call_that_was_planned_before_the_fault_goes_to_the_cpu(http, switch):
    b = put(http, B, "weight")
    switch.touch()
    (late := switch.with_name("late")).touch()
    with ThreadPoolExecutor() as callers:
        earlier = callers.submit(multiply, http, b)
        until(lambda: not late.exists())
        assert multiply(http, b) == earlier.result() == "cpu"


def test_a_job_of_several_steps_outlives_the_fault(http, switch):
    steps = [{"id": "h", "op": "gemm"}, {"id": "y", "op": "mul", "a": {"step": "h"}, "b": 2}]
    switch.touch()
    job = submit(http, "/v1/chain", **encode(SAFETENSORS, {"a": A, "b": B}, {"steps": steps}))
    assert (reply := finished(http, job)).headers["Gemm-Engine"] == "cpu"
    assert reply.content.endswith((2 * A @ B).tobytes())
    assert device(http)["fault"]


def test_a_request_that_forces_the_device_is_told_of_its_fault(http, switch):
    switch.touch()
    reply = post(http, "/v1/gemm", SAFETENSORS, {"a": A, "b": B}, {"engine": "opencl"})
    assert refusal(reply, 503)["code"] == "device.failed"
