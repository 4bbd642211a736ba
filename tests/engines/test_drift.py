from dataclasses import replace

import pytest

from engines import drift
from engines.drift import PLANS, Drift
from engines.ops.configs import Gemm
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.engines.harness import open_runtime, stored, tensors


def after(ratios, record=None, seconds=0.01):
    """Each ratio is of another plan."""
    record = record or Drift()
    for place, ratio in enumerate(ratios):
        estimate = seconds * (1 + place / 100)
        record.observe(estimate, ratio * estimate)
    return record


def test_it_follows_the_majority_of_the_latest_plans():
    assert after([1.3] * (PLANS // 2)).factor == 1
    slow = after([1.3] * PLANS + [50, 0.01])
    assert slow.factor == pytest.approx(1.3)
    assert after([0.8] * (PLANS // 2 + 1), slow, seconds=1).factor == pytest.approx(0.8)


def test_one_plan_cannot_move_it_however_often_it_runs():
    record = Drift()
    for _ in range(10 * PLANS):
        record.observe(0.01, 0.02)
    assert record.factor == 1


def test_brief_jobs_do_not_count():
    assert after([1.5] * PLANS, seconds=1e-5).factor == 1


def test_it_stays_within_a_factor_of_two():
    assert [after([ratio] * PLANS).factor for ratio in (0.01, 100)] == [0.5, 2]


@pytest.fixture
def cpu(monkeypatch):
    (engine,) = open_runtime("cpu").engines
    monkeypatch.setattr(engine, "drift", Drift())
    return engine


def test_new_plans_follow_it_and_keep_their_order_while_old_ones_stay(cpu):
    request = Request.of(Gemm(), tensors(a=(200, 300), b=(300, 400)))
    old = Runtime([cpu]).judge(request).plans
    after([1.5] * PLANS, cpu.drift)
    new = Runtime([cpu]).judge(request).plans
    assert [x.seconds for x in new] == pytest.approx([1.5 * x.seconds for x in old])
    assert [x.detail for x in new] == [x.detail for x in old]
    assert cpu.describe_rates()["drift"] == pytest.approx(1.5)


@pytest.mark.parametrize("top_k", [None, 2])
def test_every_finished_job_is_observed_once(cpu, monkeypatch, top_k):
    seen, runtime = [], Runtime([cpu])
    monkeypatch.setattr(drift.Drift, "observe", lambda _, *figures: seen.append(figures))
    a, b = tensors(a=(30, 20), b=(40, 20)).values()
    given, config = {"a": a, "b": stored(b)}, Gemm(gemm_info={"transpose_b": True}, top_k=top_k)
    verdict = runtime.judge(Request.of(config, given))
    verdict = replace(verdict, plans=(replace(verdict.plans[0], window_shape=(1, 12, 40)),))
    kinds = set()
    for _ in range(4):
        job = runtime.start(verdict, given)
        job.finish()
        job.step()
        kinds.add(type(job).__name__)
        assert seen == [(job.plan.calibrated_seconds, job.seconds)]
        seen.clear()
    assert ("SearchJob" if top_k else "ShortJob") in kinds
