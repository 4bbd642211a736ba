"""One executable serves many jobs. Each must get its own operands, scalars and results."""

import gc
import sys
import time
import weakref
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pytest

from engines import hurry, memory
from engines.cpu.threads.launch import Scratch
from engines.errors import DeadlineError
from engines.execution.steps import MOST_KEPT_LAUNCHES
from engines.ops.configs import Gemm, GemmLowp, Mul
from engines.ops.request import Request, TensorSpec
from engines.runtime import Runtime
from tests.support import oracle
from tests.support.harness import bytes_pair, open_runtime, stored, tensors
from tests.support.plans import Planned, chain_of, one_launch_at_a_time, start_graph


@pytest.fixture
def cpu():
    return Runtime(open_runtime("cpu").engines)


def run(runtime, config, **given):
    """The result, and the executable that made it."""
    job, executable = start_graph(runtime, chain_of((config, {x: x for x in given})), given)
    return job.finish()["out"], executable


def test_operands_that_were_one_array_are_told_apart(cpu):
    x, y = tensors(x=(9, 9), y=(9, 9)).values()
    (_, first), (result, second) = run(cpu, Mul(), a=x, b=x), run(cpu, Mul(), a=x, b=y)
    assert second is first
    np.testing.assert_array_equal(result, x * y)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["big-endian", "strided", "unaligned"],
)
def test_a_slot_notices_another_layout(cpu, change):
    arrays = tensors(a=(5, 7), b=(7, 9))
    _, first = run(cpu, Gemm(), **arrays)
    result, second = run(cpu, Gemm(), a=change(arrays["a"]), b=arrays["b"])
    assert second is first
    oracle.assert_close(result, *oracle.gemm({}, **arrays), "float32")


def test_other_factors_and_deadlines_share_an_executable(runtime):
    arrays = tensors(a=(5, 7), b=(7, 9), c=(5, 9))
    for engine in runtime.engines:
        executables = []
        for alpha, beta in [(2.5, 3), (-0.5, 7), (2.5, 3), (1, 3), (0, 3), (2, 0), (1e-9, 1e-9)]:
            document = {"alpha": alpha, "beta": beta}
            config = Gemm(**document, engine=engine.name, timeout_ms=1e6 + alpha)
            result, executable = run(runtime, config, **arrays)
            oracle.assert_close(result, *oracle.gemm(document, **arrays), "float32")
            executables.append(executable)
        assert executables[0] is executables[1] is executables[2]


def test_a_new_shape_keeps_its_own_factors(cpu):
    for rows, alpha in [(2, 2.5), (3, -4), (2, 7)]:
        result, _ = run(cpu, Gemm(alpha=alpha), a=np.ones((rows, 3)), b=np.ones((3, 2)))
        np.testing.assert_array_equal(result, np.full((rows, 2), 3 * alpha))


def test_a_long_chain_is_remembered_for_a_hundred_lengths(cpu):
    config = Mul()
    graph = chain_of(*[(config, {"a": x - 1 if x else "x", "b": "x"}) for x in range(400)])
    lengths = [(("x", TensorSpec("float32", (1, n))),) for n in range(1, 101)]
    executables = [cpu.plan(graph, specs) for specs in lengths]
    assert [cpu.planned(graph, specs) for specs in lengths] == executables


def test_a_factor_that_breaks_a_rule_is_refused_after_one_that_does_not(cpu):
    arrays = tensors(a=(5, 7), b=(7, 9))
    run(cpu, Gemm(alpha=2), **arrays)
    for alpha in (1e39, (2, 1e39)):
        (violation,) = Planned(cpu, Request.of(Gemm(alpha=alpha), arrays)).violations
        assert violation.code == "scalar.dtype"


def test_other_per_channel_values_share_a_plan(runtime):
    arrays = bytes_pair((8, 70), (70, 9))
    for engine in runtime.engines:
        plans = set()
        for seed in range(1, 4):
            stage = {"type": "float", "dtype": "int8", "zero_point": seed, "max": 100 + seed}
            stage["real_multiplier"] = [seed * column / 9000 for column in range(9)]
            document = {"a_zero_point": seed, "b_zero_point": [*range(seed, seed + 9)]}
            document["gemm_info"] = {"output_stage": stage}
            result, executable = run(runtime, GemmLowp(**document, engine=engine.name), **arrays)
            np.testing.assert_array_equal(result, oracle.gemmlowp(document, **arrays))
            plans |= {*executable.plans}
        assert len(plans) == 1


def test_each_convolution_is_padded_with_its_own_zero_point(runtime):
    arrays = bytes_pair((1, 4, 4, 3), (3, 3, 3, 5))
    for engine in runtime.engines:
        for point in (3, 200, 3):
            document = {"a_zero_point": point, "gemm_info": {"convolution": {"padding": [1] * 4}}}
            result, _ = run(runtime, GemmLowp(**document, engine=engine.name), **arrays)
            np.testing.assert_array_equal(result, oracle.gemmlowp(document, **arrays))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("cuts", [(), (3,)])
def test_another_tensor_of_the_same_shape_gives_its_own_answer(cpu, quantize, cuts):
    a, *matrices = tensors(a=(8, 70), first=(70, 90), second=(70, 90)).values()
    for matrix in matrices:
        expected = oracle.gemm({}, a, oracle.dequantized(matrix, quantize) if quantize else matrix)
        b = stored(matrix, cuts, quantize)
        for _ in range(3):
            oracle.assert_close(run(cpu, Gemm(kernel="hybrid"), a=a, b=b)[0], *expected, "float32")


def test_results_do_not_share_memory(cpu):
    arrays = tensors(a=(200, 200), b=(200, 200))
    assert not np.shares_memory(*(run(cpu, Mul(), **arrays)[0] for _ in range(2)))


@pytest.mark.parametrize("kernel", ["hybrid", "interleaved", "gemv"])
@pytest.mark.parametrize("keep", [np.asarray, stored])
@pytest.mark.parametrize("rows", [6, 6 * MOST_KEPT_LAUNCHES + 1], ids=["kept", "yielded"])
def test_jobs_of_one_plan_take_turns_while_their_forms_are_evicted(cpu, kernel, keep, rows):
    pairs = [bytes_pair((rows, 70), (70, 300), "int8", "int8", seed) for seed in (0, 2)]
    pairs = [[x.astype(np.float32) for x in pair.values()] for pair in pairs]  # Sums are exact.
    given = [{"a": a, "b": keep(b)} for a, b in pairs]
    planned = Planned(cpu, Request.of(Gemm(kernel=kernel), given[0]))
    plan = replace(planned.chosen, window_shape=(1, 6, 256))

    def turns(job):
        while not job.done:
            yield job.advance()

    jobs = [planned.start(each, plan) for each in given]
    with one_launch_at_a_time():
        rounds = [cpu.shelf.trim(0) for _ in zip_longest(*map(turns, jobs))]
    assert len(rounds) == plan.launch_count > 1
    for job, (a, b) in zip(jobs, pairs, strict=True):
        assert job.progress == 1
        np.testing.assert_array_equal(job.result, a.astype(np.int64) @ b.astype(np.int64))


def test_the_deadline_holds(cpu):
    arrays = tensors(a=(5,), b=(5,))
    job = Planned(cpu, Request.of(Mul(), arrays)).start(arrays, deadline=time.perf_counter())
    with pytest.raises(DeadlineError):
        job.advance()
    assert job.progress == 0


def test_a_result_goes_after_its_last_use(cpu, monkeypatch):
    x, made, alive = np.full((64, 64), 2, np.float32), [], []

    def allocator(shape, dtype, _):
        def allocate():
            made.append(weakref.ref(array := np.empty(shape, dtype)))
            alive.append(sum(each() is not None for each in made))
            return array

        return allocate

    monkeypatch.setattr(memory, "allocator", allocator)
    steps = [(Mul(), {"a": place - 1 if place else "x", "b": "x"}) for place in range(8)]
    job, executable = start_graph(cpu, chain_of(*steps, outputs={"early": 1, "last": 7}), {"x": x})
    results = job.finish()
    assert (results["early"] == 8).all()
    assert (results["last"] == 512).all()
    assert max(alive) == 3  # The early output, and a step's input and result.
    assert 3 * x.nbytes <= executable.memory_bytes < 4 * x.nbytes


def test_a_chain_of_small_steps_is_one_turn(cpu):
    steps = [(Mul(), {"a": place - 1 if place else "x", "b": "x"}) for place in range(8)]
    with one_launch_at_a_time():
        job, _ = start_graph(cpu, chain_of(*steps), {"x": np.ones(4)})
        job.advance()
    assert not job.done
    job.advance()
    assert job.done


def test_planning_that_is_cut_short_goes_on_where_it_stopped(cpu):
    arrays = tensors(a=(5, 7), b=(7, 9))
    with pytest.raises(hurry.NoTimeError):
        hurry.within(0, Planned, cpu, Request.of(Gemm(), arrays))
    assert not Planned(cpu, Request.of(Gemm(), arrays)).violations
    assert not hurry.within(0, Planned, cpu, Request.of(Gemm(), arrays)).violations


@pytest.fixture
def product(cpu):
    arrays = tensors(a=(2, 70), b=(70, 90))
    given = arrays | {"b": stored(arrays["b"])}
    for _ in range(4):
        cpu.run(Gemm(), **given)
    return lambda: cpu.run(Gemm(), **given), oracle.gemm({}, **arrays)


def test_jobs_leave_no_objects_behind(product):
    multiply, _ = product
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(2000):
        multiply()
    gc.collect()  # It empties the free lists too.
    assert sys.getallocatedblocks() - before < 500


def test_a_launch_that_gets_no_scratch_raises_and_the_next_works(cpu, product, monkeypatch):
    (multiply, expected), (engine,) = product, cpu.engines
    engine.launcher.use(engine.thread_pool, Scratch())
    monkeypatch.setattr(memory, "lasting", lambda size: np.empty(1 << 60, np.uint8))
    with pytest.raises(MemoryError):
        multiply()
    monkeypatch.undo()
    oracle.assert_close(multiply(), *expected, "float32")
