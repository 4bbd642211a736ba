"""A large `top_k` is priced, and cut into steps like any other work."""

import numpy as np
import pytest

from engines.errors import DeadlineError
from engines.operands.ranking import STEP_ENTRIES, Ranking
from engines.ops.configs import Gemm
from engines.ops.problem import Window
from engines.ops.request import Request, TensorSpec
from tests.support import oracle
from tests.support.harness import stored
from tests.support.plans import Planned


def planned_for(runtime, engine, m, n, k):
    specs = {"a": TensorSpec("float32", (m, 8)), "b": TensorSpec("float32", (n, 8), stored=True)}
    config = Gemm(engine=engine, top_k=k, gemm_info={"transpose_b": True})
    return Planned(runtime, Request.of(config, specs))


def test_the_estimate_and_the_windows_grow_with_k(runtime):
    for engine in runtime.engines:
        few, all_of_them = (
            planned_for(runtime, engine.name, 24, 200_000, k).plans[0] for k in (10, 200_000)
        )
        assert all_of_them.seconds > 0.3  # Sorting 4.8 million entries takes longer.
        assert all_of_them.launch_count > 2 * few.launch_count


@pytest.mark.parametrize(
    ("rows", "k"), [(1, 1), (3, STEP_ENTRIES), (2, STEP_ENTRIES + 1), (1, 400_000), (700, 100)]
)
@pytest.mark.parametrize("distinct", [1, 50, 1 << 30])
def test_sorting_takes_steps_of_a_bounded_size(rows, k, distinct):
    scores = np.random.default_rng(0).integers(0, distinct, (1, rows, k)).astype(np.float64)
    scores[0, 0, k // 2] = np.nan
    ranking = Ranking(1, rows, k)
    columns = np.broadcast_to(np.arange(k), scores.shape)
    ranking.offer(Window(range(1), range(rows), range(k)), scores, columns)
    np.random.default_rng(1).shuffle(ranking.host[:, :, 1:], axis=2)
    values, indices = np.empty(scores.shape), np.empty(scores.shape, np.int64)
    *earlier, last = ranking.write(values, indices)
    assert last
    assert not any(earlier)
    assert len(earlier) + 1 >= rows * k / STEP_ENTRIES
    expected = oracle.top_k(scores, k)
    np.testing.assert_array_equal(values, expected[0])
    np.testing.assert_array_equal(indices, expected[1])


def test_a_whole_table_is_ranked_and_a_deadline_ends_its_sorting(runtime):
    rng, n = np.random.default_rng(0), 70_000
    a, b = (rng.integers(-9, 10, (rows, 8)).astype(np.float32) for rows in (2, n))
    given = {"a": a, "b": stored(b, [40_000])}
    for engine in runtime.engines:
        planned = planned_for(runtime, engine.name, 2, n, n)
        (job := planned.start(given)).finish()
        np.testing.assert_array_equal(job.results["indices"], oracle.top_k(a @ b.T, n)[1])
        job = planned.start(given)
        while (
            job.progress < 0.999999
        ):  # Threads fill a heap in any order, so its sort's steps vary.
            job.advance()
        assert not job.done
        job.deadline = 0
        with pytest.raises(DeadlineError):
            job.advance()
