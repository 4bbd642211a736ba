"""A recorded run must give each job what its steps would, and must hold on to nothing."""

import gc
import weakref

import numpy as np
import pytest

from engines import hurry
from engines.errors import InvalidRequestError
from engines.execution.job import Job
from engines.execution.steps import CompiledStep
from engines.operands.shelf import Shelf
from engines.ops.configs import Add, Gemm, Mul, Normalize, Search, Softmax, Take, View
from engines.ops.graph import Graph, Link
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.support.availability import engines_to_test
from tests.support.harness import open_runtime, stored, tensors
from tests.support.plans import chain_of

JOBS = 5  # The first makes forms, the next is planned with them, and the third records.
TABLE = {"transpose_b": True}


@pytest.fixture(params=[x for x in engines_to_test() if x in ("cpu", "opencl")])
def runtime(request, monkeypatch):
    engine = open_runtime(request.param).engines[0]
    monkeypatch.setattr(engine, "recordings", Shelf(engine.recordings.limit))
    monkeypatch.setattr("engines.kernel.WINDOW_SECONDS", 60)  # A busy machine has slow rates.
    return Runtime([engine])


@pytest.fixture
def bound(monkeypatch):
    """The steps that the latest job has bound or recorded in Python."""
    seen = []
    for name in ("run", "record"):
        method = getattr(CompiledStep, name)
        monkeypatch.setattr(CompiledStep, name, lambda *x, f=method: seen.append(0) or f(*x))
    monkeypatch.setattr(Job, "start", lambda *x, f=Job.start: seen.clear() or f(*x))
    return seen


def start(runtime, graph, given):
    return Job.start(runtime.plan(graph, Request.of(Mul(), given).specs), graph, given)


def repeat(runtime, graph, given):
    return [start(runtime, graph, given).finish() for _ in range(JOBS)][-1]


def layers(count, **fields):
    return chain_of(
        *[(Gemm(**fields), {"a": x - 1 if x else "x", "b": f"w{x}"}) for x in range(count)]
    )


def doubling(count, size=8):
    weights = {f"w{x}": stored(2 * np.eye(size, dtype=np.float32)) for x in range(count)}
    return weights | {"x": np.ones((3, size), np.float32)}


def close(result, expected):
    np.testing.assert_allclose(result.reshape(expected.shape), expected, rtol=1e-4, atol=1e-4)


def test_an_encoder_answers_each_job_without_binding_a_step(runtime, bound):
    words, w, bias = tensors(words=(50, 16), w=(16, 16), bias=(16,)).values()
    constants = {"words": stored(words), "w": stored(w, cuts=(5,)), "bias": stored(bias)}
    graph = chain_of(
        (Take(), {"a": "words", "indices": "ids"}),
        (Normalize(kind="l2"), {"a": 0}),
        (Gemm(), {"a": 1, "b": "w", "bias": "bias"}),
        (View(reshape=(6, 2, 8), permute=(1, 0, 2)), {"a": 2}),
        (Gemm(gemm_info=TABLE), {"a": 3, "b": 3}),
        (Softmax(), {"a": 4, "mask": "mask"}),
        (View(reshape=(12, 6)), {"a": 5}),
        (Gemm(), {"a": 6, "b": 0}),
        (View(reshape=(-1,)), {"a": 7}),
        outputs={"rows": 0, "heads": 3, "out": 7, "flat": 8},
    )
    answers = []
    for seed in range(JOBS):
        rng = np.random.default_rng(seed)
        ids, mask = rng.integers(50, size=6), rng.permutation(6) < 4
        job = start(runtime, graph, constants | {"ids": ids, "mask": mask})
        answers.append((ids, mask, job.finish()))
    assert not bound
    for ids, mask, results in answers:  # Later jobs have left earlier results alone.
        rows = words[ids].astype(np.float64)
        unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        heads = (unit @ w + bias).reshape(6, 2, 8).swapaxes(0, 1)
        weights = np.exp(heads @ heads.mT) * mask
        out = (weights / weights.sum(-1, keepdims=True)) @ rows
        for name, expected in {"rows": rows, "heads": heads, "out": out, "flat": out}.items():
            close(results[name], expected)
    with pytest.raises(InvalidRequestError, match="holds 50"):
        start(runtime, graph, constants | {"ids": ids * 0 + 50, "mask": mask}).finish()


@pytest.mark.parametrize("seed", range(6))
def test_results_outlast_their_readers_wherever_runs_are_cut(runtime, monkeypatch, seed):
    rng, steps = np.random.default_rng(seed), []
    # Shared, as the configs of layers are.
    add, copy, turn = Add(alpha=0.5, beta=-0.75), View(), View(permute=(1, 0))
    for place in range(14):
        a, b = (x - 1 if x else "x" for x in rng.integers(place + 1, size=2).tolist())
        kinds = [(add, {"a": a, "b": b}), (copy, {"a": a}), (turn, {"a": a})]
        steps.append([*kinds, kinds[0]][rng.integers(4)])
    outputs = {str(x): x for x in rng.choice(14, 4).tolist()}
    graph, given = chain_of(*steps, outputs=outputs), tensors(x=(9, 9))
    seconds = runtime.plan(graph, Request.of(Mul(), given).specs).seconds
    monkeypatch.setattr("engines.kernel.WINDOW_SECONDS", seconds * 2 / (1 + seed))
    for job in range(JOBS):
        values = dict(given := tensors(x=(9, 9), seed=job))
        for place, (config, sources) in enumerate(steps):
            a, *b = (values[x] for x in sources.values())
            values[place] = 0.5 * a - 0.75 * b[0] if b else a.transpose(config.permute or (0, 1))
        for name, result in start(runtime, graph, given).finish().items():
            close(result, values[int(name)])
    assert runtime.engines[0].recordings.hits


def test_layers_that_are_alike_share_a_step_but_not_their_operands(runtime):
    config, arrays = Gemm(), tensors(x=(3, 8), **{f"w{x}": (8, 8) for x in range(6)})
    graph = chain_of(*[(config, {"a": x - 1 if x else "x", "b": f"w{x}"}) for x in range(6)])
    given = {name: x if name == "x" else stored(x) for name, x in arrays.items()}
    expected = np.linalg.multi_dot([x.astype(np.float64) for x in arrays.values()])
    for _ in range(JOBS):
        close(start(runtime, graph, given).finish()["out"], expected)
    first, *middle, last = runtime.plan(graph, Request.of(Mul(), given).specs).steps
    assert len({*middle}) == 1
    assert len({first, *middle, last}) == 3  # One reads an input, and one is read by no step.


def test_a_result_that_the_host_converts_leaves_its_run(runtime):
    graph = chain_of(
        (Mul(), {"a": "n", "b": "n"}), (Mul(), {"a": 0, "b": "n"}),
        (Take(), {"a": "x", "indices": 1}), (Add(), {"a": 2, "b": 2}),
    )  # fmt: skip
    for seed in range(JOBS):
        given = tensors(x=(28, 3), seed=seed) | {"n": np.int32([seed % 4, 2, 1])}
        close(start(runtime, graph, given).finish()["out"], 2 * given["x"][given["n"] ** 3])


@pytest.mark.parametrize("cuts", [(), (40, 41)])
@pytest.mark.parametrize("config", [Gemm(top_k=3, gemm_info=TABLE), Search(k=3, metric="dot")])
def test_a_run_may_end_in_a_ranking(runtime, bound, config, cuts):
    table = stored(rows := tensors(rows=(90, 16))["rows"], cuts)
    graph = chain_of((Add(), {"a": "x", "b": "x"}), (config, {"a": 0, "b": "table"}))
    for seed in range(JOBS):
        given = tensors(x=(2, 16), seed=seed) | {"table": table}
        results, scores = start(runtime, graph, given).finish(), 2 * given["x"] @ rows.T
        np.testing.assert_array_equal(results["indices"], np.argsort(-scores)[:, :3])
        close(results["values"], -np.sort(-scores)[:, :3])
    assert not bound


def test_other_scalars_and_other_tensors_have_recordings_of_their_own(runtime, bound):
    first, second = doubling(3), doubling(3) | {"w1": stored(np.eye(8, dtype=np.float32))}
    cases = [(layers(3, alpha=3), first, 216), (layers(3, alpha=2), first, 64)]
    for graph, given, expected in [*cases, (layers(3, alpha=2), second, 32)] * JOBS:
        assert (start(runtime, graph, given).finish()["out"] == expected).all()
    assert not bound


def test_a_recording_goes_with_any_of_its_tensors(runtime):
    given, (engine,) = doubling(3), runtime.engines
    repeat(runtime, layers(3), given)
    assert engine.recordings.held
    gc.disable()
    try:
        rows = weakref.ref(given.pop("w1").segments[0].rows)
        assert (rows(), engine.recordings.held) == (None, 0)
    finally:
        gc.enable()


def test_forms_that_only_scripts_read_stay_hot_and_can_be_evicted(runtime):
    (engine,), hot, cold = runtime.engines, doubling(2, 64), doubling(2, 64)
    graph = layers(2, kernel="interleaved" if engine.name == "cpu" else "tiled")
    engine.shelf.trim(0)
    repeat(runtime, graph, hot)
    size = engine.shelf.held
    repeat(runtime, graph, cold)
    both = engine.recordings.held
    start(runtime, graph, hot).finish()
    engine.shelf.trim(size)
    assert hot["w0"].spec.forms
    assert not cold["w0"].spec.forms
    assert engine.recordings.held == both / 2


def test_recordings_keep_to_their_budget_and_reuse_dead_results(runtime, bound):
    given, recordings = tensors(x=(256, 256)), runtime.engines[0].recordings
    recordings.limit = 4 * 6 * given["x"].nbytes  # One may hold 6 of the 20 results.
    for alpha in range(2, 14):
        steps = [(Add(alpha=alpha), {"a": place - 1 if place else "x"}) for place in range(20)]
        result = repeat(runtime, chain_of(*steps), given)["out"]
        assert not bound
        assert recordings.held <= recordings.limit
        close(result / float(alpha) ** 20, given["x"])
    recordings.limit //= 8
    repeat(runtime, Graph(chain_of(*steps[:19]).nodes, (("out", Link(18)),)), given)
    assert bound


def test_a_run_that_is_evicted_again_and_again_is_seldom_recorded(runtime):
    graph, given, recordings = layers(3), doubling(3), runtime.engines[0].recordings
    for _ in range(40):
        assert (start(runtime, graph, given).finish()["out"] == 8).all()
        recordings.trim(0)
    assert recordings.misses == 3


def test_only_a_recorded_long_run_is_brief_enough_for_the_event_loop(runtime):
    graph, given = layers(40), doubling(40)
    for _ in range(2):
        start(runtime, graph, given).finish()
    executable = runtime.plan(graph, Request.of(Mul(), given).specs)
    repeat(runtime, graph, given)
    assert hurry.within(0, Job.start, executable, graph, given).finish()["out"][0, 0] == 2**40
    with pytest.raises(hurry.NoTimeError):
        hurry.within(0.002, Job.start, executable, graph, doubling(40))
