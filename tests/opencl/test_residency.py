"""What stays on the device: stored operands, scores, and the results of a chain."""

import copy
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from engines.opencl.device.device_copies import DeviceCopy
from engines.opencl.kernels.packing import Packed
from engines.ops.configs import Gemm, Mul
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.opencl.support import total
from tests.support.harness import open_runtime, stored, tensors
from tests.support.plans import Planned, chain_of, start_graph

KERNELS = ["tiled", "gemv", "native", "reshaped", "reshaped_only_rhs"]
TABLE = {"transpose_b": True}


def run(engine, config, window_shape=None, **operands):
    planned = Planned(Runtime([engine]), Request.of(config, operands))
    plan = replace(planned.chosen, window_shape=window_shape or planned.chosen.window_shape)
    (job := planned.start(operands, plan)).finish()
    return job


def whole_numbers(**shapes):
    """Their products are exact, and often tie."""
    return [np.round(4 * each) for each in tensors(**shapes).values()]


def check_ranking(job, scores, k):
    best = np.argsort(-scores, axis=-1, kind="stable")[..., :k]
    np.testing.assert_array_equal(job.results["indices"], best)
    np.testing.assert_array_equal(job.results["values"], np.take_along_axis(scores, best, -1))


@pytest.mark.parametrize("kernel", KERNELS)
def test_stored_operands_are_uploaded_and_packed_once(engine, writes, kernel):
    a, b, bias = whole_numbers(a=(37, 23), b=(23, 51), bias=(51,))
    operands = {"a": a, "b": stored(b), "bias": stored(bias)}
    first, second = (run(engine, Gemm(kernel=kernel), **operands) for _ in range(2))
    assert total(writes) == 2 * a.nbytes + b.nbytes + bias.nbytes
    assert second.plan.seconds < first.plan.seconds
    np.testing.assert_array_equal(second.result, a @ b + bias)
    (shelved,) = operands["b"].segments[0].forms.values()
    assert isinstance(shelved.form, Packed if "reshaped" in kernel else DeviceCopy)


def test_a_query_against_a_resident_table_moves_only_itself_and_its_answer(engine, writes, reads):
    engine.piece_bytes = 1000 * 32 * 4
    query, rows = whole_numbers(a=(3, 32), b=(2900, 32))
    table, pieces = stored(rows, [2500]), 4
    kernels = [each.name for each in engine.kernels if "gemm" in each.operations]
    for kernel in sorted({*kernels} - {"weight_only", "tensor_scaled"}):  # Those need `quantize`.
        config = Gemm(kernel=kernel, gemm_info=TABLE, top_k=10)
        run(engine, config, a=query, b=table)
        del writes[:], reads[:]
        job = run(engine, config, a=query, b=table)
        check_ranking(job, query @ rows.T, 10)
        assert total(writes) == query.nbytes
        assert total(reads) == pieces * 3 * 10 * (4 + 4)
        key, _ = job.plan.kernel.kept_form(job.plan.problem, job.plan.detail.config)
        assert ("b", key) in job.plan.problem.context.forms


@pytest.mark.parametrize("k", [1, 10, 1100, 20_000])
def test_long_rows_are_selected_from_in_rounds(engine, reads, k):
    a, b = whole_numbers(a=(2, 3), b=(3, 20_000))
    job = run(engine, Gemm(kernel="gemv", top_k=k), window_shape=(1, 2, 20_000), a=a, b=b)
    check_ranking(job, a @ b, k)
    assert total(reads) == 2 * k * (4 + 4)


def test_evicted_and_dropped_tensors_leave_the_device(engine):
    a, b = whole_numbers(a=(2, 23), b=(23, 51))
    engine.shelf.limit, pool = b.nbytes, engine.hardware.pool
    gc.collect()
    pooled, kept, device_copies = pool.active_bytes, [stored(b), stored(b)], []
    for tensor in kept:
        run(engine, Gemm(kernel="tiled"), a=a, b=tensor)
        device_copies += [weakref.ref(each.form) for each in tensor.segments[0].forms.values()]
    assert [bool(each()) for each in device_copies] == [False, True]
    assert pool.active_bytes == pooled  # So the driver has the memory back, and not the pool.
    rows = weakref.ref(tensor.segments[0].rows)
    del kept, tensor
    assert (rows(), device_copies[1](), engine.shelf.held) == (None, None, 0)


def test_what_outgrows_the_shelf_is_uploaded_each_time(engine, writes):
    a, b = whole_numbers(a=(2, 23), b=(51, 23))
    engine.shelf.limit, table = b.nbytes - 1, stored(b, [20])
    for _ in range(2):
        job = run(engine, Gemm(kernel="tiled", gemm_info=TABLE), a=a, b=table)
    np.testing.assert_array_equal(job.result, a @ b.T)
    assert (total(writes), engine.shelf.held) == (2 * (a.nbytes + b.nbytes), 0)


def test_kept_forms_make_way_for_a_large_job(engine):
    a, b = whole_numbers(a=(2, 64), b=(64, 64))
    engine.hardware.memory_bytes, weights = 2 * b.nbytes, stored(b)
    run(engine, Gemm(kernel="tiled"), a=a, b=weights)
    assert engine.shelf.held == b.nbytes
    run(engine, Gemm(kernel="tiled"), a=a, b=b)
    assert engine.shelf.held == 0


@pytest.mark.parametrize("window_seconds", [10, 0], ids=["whole", "in windows"])
def test_a_chains_intermediates_never_cross_the_bus(
    engine, writes, reads, monkeypatch, window_seconds
):
    monkeypatch.setattr("engines.planner.tiling.WINDOW_SECONDS", window_seconds or 1e-12)
    x, w, v = whole_numbers(x=(2, 37, 23), w=(2, 23, 51), v=(51, 5))
    steps = (Gemm(), {"a": "x", "b": "w"}), (Mul(), {"a": 0, "b": 0}), (Gemm(), {"a": 1, "b": "v"})
    given, runtime = {"x": x, "w": w, "v": v}, Runtime([engine])
    job, executable = start_graph(runtime, chain_of(*steps), given)
    del writes[:], reads[:]  # Those of self-tests.
    result = job.finish()["out"]
    assert (executable.plans[0].launch_count == 1) == bool(window_seconds)
    np.testing.assert_allclose(result, (x @ w) ** 2 @ v, rtol=1e-5)
    assert (total(writes), total(reads)) == (x.nbytes + w.nbytes + v.nbytes, result.nbytes)
    from_host = run(engine, Gemm(), a=(x @ w) ** 2, b=v)
    assert executable.plans[2].terms.transfer < from_host.plan.terms.transfer

    job, _ = start_graph(runtime, chain_of(*steps, outputs={"hidden": 0, "last": 2}), given)
    np.testing.assert_array_equal(job.finish()["hidden"], x @ w)


def test_an_intermediate_that_must_be_cut_is_fetched_first(engine):
    x, w = whole_numbers(x=(70, 3), w=(3, 51))
    engine.hardware.max_buffer_bytes, engine.hardware.memory_bytes = 20_000, 1 << 20
    steps = (Gemm(), {"a": "x", "b": "w"}), (Mul(), {"a": 0, "b": "y"})
    y = np.arange(9, dtype=np.float32).reshape(9, 1, 1) * np.ones((70, 51), np.float32)
    job, executable = start_graph(Runtime([engine]), chain_of(*steps), {"x": x, "w": w, "y": y})
    assert executable.plans[0].stays
    assert executable.plans[1].detail.excerpt_shape
    np.testing.assert_array_equal(job.finish()["out"], x @ w * y)


def test_a_chain_goes_to_a_device_that_would_lose_each_of_its_steps(engine):
    cpu, x = copy.copy(open_runtime("cpu").engines[0]), np.ones((8, 64), np.float32)
    cpu.kernels = [type(kernel)(cpu) for kernel in cpu.kernels]
    given = {"x": x, "w": stored(np.eye(64, dtype=np.float32))}
    steps = [(Gemm(), {"a": place - 1 if place else "x", "b": "w"}) for place in range(20)]

    def planned(engines, count):
        return start_graph(Runtime(engines), chain_of(*steps[:count]), given)[1]

    engine.rates = replace(engine.rates, launch_seconds=1, replay_seconds=1)
    cpu.hertz *= planned([cpu], 1).seconds / 0.9
    assert planned([cpu, engine], 1).engines == [cpu]
    assert planned([cpu, engine], 20).engines == [engine]
