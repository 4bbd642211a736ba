"""Every way of sharing work, on a pool larger than most test machines, so that threads lag."""

import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

from engines.cpu.threads import pool
from engines.cpu.threads.pool import SPIN_SECONDS_PER_THREAD
from engines.ops.configs import Gemm, GemmLowp, Mul
from engines.ops.request import Request, TensorSpec
from engines.runtime import Runtime
from tests.cpu.amx_emulation import AMX, with_amx
from tests.cpu.conftest import THREADS
from tests.support import oracle
from tests.support.harness import bytes_pair, stored, tensors
from tests.support.plans import Planned, one_launch_at_a_time


def every_partition(runtime, config, arrays):
    planned = Planned(runtime, Request.of(config, arrays))
    plan = planned.plans[0]
    whole = plan.problem.batch, plan.problem.m, plan.problem.n
    partitions = list(plan.kernel.partitions(plan.problem, whole, THREADS))
    assert len(partitions) > 1
    for partition in partitions:
        variant = replace(plan, threads=THREADS, window_shape=whole, detail=partition, slices=1)
        job = planned.start(arrays, variant)
        yield job.finish()


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid"])
@pytest.mark.parametrize(("dtype", "batch"), [("float32", 1), ("float16", 2), ("float16", 1)])
def test_float_partitions(crowded, kernel, dtype, batch):
    arrays = tensors(dtype, a=(batch, 151, 1500), b=(batch, 1500, 201), bias=(201,))
    expected = oracle.gemm({}, **arrays)
    for result in every_partition(crowded, Gemm(kernel=kernel), arrays):
        oracle.assert_close(result, *expected, "float32")


def every_sliced_way(runtime, config, arrays, seconds):
    planned = Planned(runtime, Request.of(config, arrays))
    plan = planned.plans[0]
    ways = list(plan.kernel.sliced(plan.problem, seconds, THREADS))
    together = {bool(partition.sharing.pack_columns) for _, partition in ways}
    assert together == ({False} if plan.prepares else {False, True})
    for window, partition in ways:
        assert partition.slices > 1
        variant = replace(
            plan, threads=THREADS, window_shape=window, detail=partition, slices=partition.slices,
        )  # fmt: skip
        for _ in range(3):
            job = planned.start(arrays, variant)
            with one_launch_at_a_time():
                job.advance()
            assert 0 < job.progress < 1
            yield job.finish()


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("seconds", [0.025, 1], ids=["several blocks", "several windows"])
def test_slices_of_k_finish_once(crowded, kernel, dtype, seconds):
    arrays = tensors(dtype, a=(2, 151, 3100), b=(2, 3100, 301), c=(151, 301), bias=(301,))
    arrays = arrays if seconds == 1 else arrays | {"a": arrays["a"][0], "b": arrays["b"][0]}
    document = {"alpha": 0.5, "gemm_info": {"activation": "relu"}}
    expected = oracle.gemm(document, **arrays)
    for result in every_sliced_way(crowded, Gemm(**document, kernel=kernel), arrays, seconds):
        oracle.assert_close(result, *expected, "float32")


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid", AMX])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("seconds", [0.025, 0.2], ids=["several blocks", "several windows"])
def test_slices_of_a_prepared_b(crowded, kernel, dtype, seconds):
    # Rounded already, so that `fast_math` changes nothing.
    arrays = tensors("bfloat16", a=(151, 4100), b=(4100, 301), bias=(301,))
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    runtime = Runtime([with_amx(crowded.engines[0])])
    config = Gemm(kernel=kernel, gemm_info={"fast_math": kernel == "amx"})
    expected, given = oracle.gemm({}, **arrays), arrays | {"b": stored(arrays["b"])}
    for result in every_sliced_way(runtime, config, given, seconds):
        oracle.assert_close(result, *expected, "float32")


@pytest.mark.parametrize("keep", [np.asarray, stored])
def test_slices_of_k_subtract_their_own_zero_points(crowded, keep):
    arrays, document = bytes_pair((151, 9000), (9000, 201)), {"a_zero_point": 9, "b_zero_point": 4}
    expected = oracle.gemmlowp(document, **arrays)
    arrays["b"] = keep(arrays["b"])
    for result in every_sliced_way(crowded, GemmLowp(**document, kernel="hybrid"), arrays, 0.1):
        np.testing.assert_array_equal(result, expected)


def test_integer_partitions(crowded):
    arrays = bytes_pair((151, 5000), (5000, 601), "uint8", "uint8")
    stage = {"type": "fixed_point", "dtype": "int16", "real_multiplier": 0.01}
    document = {"a_zero_point": 127, "b_zero_point": 128, "gemm_info": {"output_stage": stage}}
    expected = oracle.gemmlowp(document, **arrays)
    for result in every_partition(crowded, GemmLowp(**document, kernel="hybrid"), arrays):
        np.testing.assert_array_equal(result, expected)


def test_jobs_that_come_as_workers_fall_asleep(crowded):
    arrays = tensors(a=(96, 64), b=(64, 256))
    planned = Planned(crowded, Request.of(Gemm(kernel="hybrid"), arrays))
    plan = replace(planned.chosen, threads=THREADS)
    first = planned.start(arrays, plan).finish()
    oracle.assert_close(first, *oracle.gemm({}, **arrays), "float32")
    for pause in np.random.default_rng(0).uniform(0, 2 * THREADS * SPIN_SECONDS_PER_THREAD, 1000):
        time.sleep(pause)
        job = planned.start(arrays, plan)
        np.testing.assert_array_equal(job.finish(), first)


def latest_workers():
    threads = [t for t in threading.enumerate() if t.name.startswith("gemm-cpu")]
    assert len(threads) >= THREADS - 1
    return [psutil.Process(t.native_id) for t in threads[1 - THREADS :]]


def await_sleep(workers):
    """Return how often each has fallen asleep."""
    for _ in range(500):
        time.sleep(0.01)
        if all(worker.status() == "sleeping" for worker in workers):
            return np.array([worker.num_ctx_switches().voluntary for worker in workers])
    pytest.fail("workers are still spinning")


@pytest.mark.parametrize("threads", range(2, THREADS + 1))
def test_just_the_wanted_workers_wake_and_then_sleep(crowded, threads):
    workers = latest_workers()
    arrays = tensors(a=(4 * THREADS, 1 << 16), b=(1,))
    planned = Planned(crowded, Request.of(Mul(), arrays))
    (partition,) = planned.chosen.kernel.partitions(
        planned.chosen.problem, planned.chosen.problem.shape, THREADS
    )
    plan = replace(planned.chosen, threads=threads, detail=partition)
    planned.start(arrays, plan).finish()  # This compiles.
    before = await_sleep(workers)
    planned.start(arrays, plan).finish()
    woken = await_sleep(workers) > before
    assert woken.tolist() == [worker < threads for worker in range(1, THREADS)]


def test_workers_sleep_after_a_job(crowded):
    crowded.run(Gemm(), **tensors(a=(500, 500), b=(500, 500)))
    assert await_sleep(latest_workers()).all()


def test_workers_stop_spinning_while_their_cores_are_wanted(cpu, monkeypatch):
    for name in ("SPIN_SECONDS_PER_THREAD", "LONGEST_SPIN_SECONDS"):
        monkeypatch.setattr(pool, name, 3600)
    with closing(pool.ThreadPool(cpu.engines[0].compiler, THREADS)):
        workers = latest_workers()
        time.sleep(0.1)
        assert all(x.status() == psutil.STATUS_RUNNING for x in workers)
        with pool.cores_wanted():
            assert await_sleep(workers).all()


def test_callers_on_several_threads(cpu):
    results = {}

    def work(seed):
        arrays = tensors(seed=seed, a=(200, 300), b=(300, 200))
        results[seed] = arrays, [cpu.run(Gemm(), **arrays) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 4
    for arrays, products in results.values():
        for result in products:
            oracle.assert_close(result, *oracle.gemm({}, **arrays), "float32")


@pytest.mark.parametrize("kernel", ["interleaved", "hybrid"])
def test_scratch_does_not_grow_with_b(cpu, kernel):
    engine = cpu.engines[0]
    for size in (2048, 16384, 65536):
        specs = {"a": TensorSpec("float32", (512, size)), "b": TensorSpec("float32", (size, size))}
        for plan in Planned(cpu, Request.of(Gemm(kernel=kernel), specs)).plans:
            rows, columns = plan.detail.task[1], plan.detail.sharing.columns
            totals = 8 * rows * columns * plan.problem.has_long_sums  # Of one block.
            assert plan.scratch_bytes <= plan.threads * (engine.caches.l2 + totals)
