"""A replay must read each job's own operands, and keep on the device what belongs there."""

import numpy as np
import pytest

from engines.errors import DeviceError
from engines.execution.job import Job
from engines.opencl.device.launch_list import LaunchList
from engines.opencl.device.pinned import PinnedMemory
from engines.opencl.device.pipeline import Pipeline
from engines.opencl.kernels.script import Recorder
from engines.ops.configs import Gemm
from engines.runtime import Runtime
from tests.support import oracle
from tests.support.harness import stored, tensors
from tests.support.plans import chain_of, start_graph

KERNELS = "tiled", "gemv", "native", "reshaped", "reshaped_only_rhs"


@pytest.fixture
def runtime(engine):
    return Runtime([engine])


@pytest.fixture
def recordings(monkeypatch):
    made, init = [], Recorder.__init__
    monkeypatch.setattr(Recorder, "__init__", lambda *x: made.append(None) or init(*x))
    return made


def start(runtime, config, given):
    return start_graph(runtime, chain_of((config, {x: x for x in given})), given)[0]


@pytest.fixture
def replay(runtime, recordings):
    def check(config, given, arrays, practice=None):
        """After some jobs on `practice`, one on `given` is right, and records nothing."""
        for _ in range(3):
            start(runtime, config, practice or given).finish()
        assert recordings
        count, job = len(recordings), start(runtime, config, given)
        oracle.assert_close(job.finish()["out"], *oracle.gemm({}, **arrays), "float32")
        assert len(recordings) == count
        assert job.phases.kernel > 0

    return check


@pytest.mark.parametrize("kernel", KERNELS)
def test_new_values_are_uploaded(replay, kernel):
    first, second = (tensors(a=(5, 70), b=(70, 90), seed=seed) for seed in (1, 2))
    replay(Gemm(kernel=kernel), second, second, practice=first)


def test_a_b_in_column_order_goes_up_as_it_lies(replay):
    arrays = tensors(a=(5, 70), b=(70, 90))
    arrays["b"] = np.asfortranarray(arrays["b"])
    replay(Gemm(), arrays, arrays)


@pytest.mark.parametrize("kernel", KERNELS)
def test_stored_matrices_of_one_shape_take_turns(runtime, replay, kernel):
    a, *matrices = tensors(a=(5, 70), first=(70, 90), second=(70, 90)).values()
    first, second = ({"a": a, "b": stored(b)} for b in matrices)
    for given, b in [*zip((first, second), matrices, strict=True)] * 2:
        replay(Gemm(kernel=kernel), given, {"a": a, "b": b})


def test_stored_operands_that_were_one_are_told_apart(runtime):
    arrays, config = tensors(a=(20, 20), b=(20, 20)), Gemm(kernel="tiled")
    a, b = map(stored, arrays.values())
    for given in ({"a": b, "b": b}, {"a": a, "b": a}, {"a": a, "b": a}, {"a": a, "b": b}):
        result = start(runtime, config, given).finish()["out"]
    oracle.assert_close(result, *oracle.gemm({}, **arrays), "float32")


def test_only_what_is_not_stored_goes_up(runtime, writes):
    arrays = tensors(a=(5, 70), b=(70, 90), bias=(90,))
    given = arrays | {name: stored(arrays[name]) for name in ("b", "bias")}
    for _ in range(3):
        writes.clear()
        result = start(runtime, Gemm(kernel="tiled"), given).finish()["out"]
    oracle.assert_close(result, *oracle.gemm({}, **arrays), "float32")
    assert [size for _, size in writes] == [arrays["a"].nbytes]


def test_an_evicted_form_is_made_again(runtime, engine, replay):
    arrays = tensors(a=(5, 70), b=(70, 90))
    given = arrays | {"b": stored(arrays["b"])}
    replay(Gemm(), given, arrays)
    early = start(runtime, Gemm(), given)
    engine.shelf.trim(0)
    assert not engine.recordings.held
    for job in (early, start(runtime, Gemm(), given)):
        oracle.assert_close(job.finish()["out"], *oracle.gemm({}, **arrays), "float32")
    assert engine.shelf.held


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", "ab")
def test_an_earlier_result_is_read_where_it_lies(runtime, writes, reads, kernel, name):
    second = Gemm(kernel=kernel), {"a": "z", "b": "z"} | {name: 0}
    graph = chain_of((Gemm(), {"a": "x", "b": "y"}), second)
    for seed in range(3):
        arrays = tensors(x=(40, 40), y=(40, 40), z=(40, 40), seed=seed)
        x, y, z = (each.astype(np.float64) for each in arrays.values())
        del writes[:], reads[:]
        result = start_graph(runtime, graph, arrays)[0].finish()["out"]
        np.testing.assert_allclose(result, x @ y @ z if name == "a" else z @ x @ y, atol=1e-4)
        assert (len(writes), len(reads)) == (3, 1)


def test_a_chain_waits_for_the_device_once(runtime, monkeypatch):
    steps = [(Gemm(), {"a": place - 1 if place else "x", "b": "w"}) for place in range(6)]
    given = {"x": np.ones((2, 8), np.float32), "w": stored(2 * np.eye(8, dtype=np.float32))}
    for _ in range(3):
        start_graph(runtime, chain_of(*steps), given)[0].finish()
    waits, finish = [], Pipeline.finish
    monkeypatch.setattr(Pipeline, "finish", lambda self: waits.append(finish(self)))
    monkeypatch.setattr("engines.kernel.WINDOW_SECONDS", 60)
    executable = start_graph(runtime, graph := chain_of(*steps), given)[1]
    assert (Job.start(executable, graph, given).finish()["out"] == 64).all()
    assert len(waits) == 1


def test_an_engine_that_is_set_aside_replays_nothing(runtime, engine):
    job = start(runtime, Gemm(), tensors(a=(5, 70), b=(70, 90)))
    runtime.set_aside(engine, "it fell off the bus")
    with pytest.raises(DeviceError, match="fell off"):
        job.advance()


def test_small_transfers_pass_through_pinned_memory(runtime, engine, writes, reads):
    engine.hardware.pinned = pinned = PinnedMemory(engine.hardware.context)
    for seed in range(3):
        arrays = tensors(a=(5, 70), b=(70, 90), seed=seed)
        del writes[:], reads[:]
        oracle.assert_close(runtime.run(Gemm(), **arrays), *oracle.gemm({}, **arrays), "float32")
    assert [pinned.holds(host) for host, _ in writes + reads] == [True] * 3


def test_a_launch_that_the_driver_refuses_is_a_device_error(engine):
    program, launches = engine.elementwise.build(None, None), LaunchList()
    launches.add(program, 1, 1, (), "kernel")  # With no arguments.
    with pytest.raises(DeviceError, match="clEnqueueNDRangeKernel"):
        launches.enqueue(engine.hardware.untimed, timed=False)
