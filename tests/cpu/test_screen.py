"""The screen's bound is never under a row's true score, and is tight enough to be of use."""

import numpy as np
import pytest

from engines.cpu.search.screen import ROW_ZERO
from engines.ops.configs import Search
from engines.runtime import Runtime
from tests.support.harness import open_runtime, stored
from tests.support.neighbours import merits

DEPTH = 64


def search(a, b, **fields):
    return Runtime(open_runtime("cpu").engines).run(Search(kernel="screened", **fields), a=a, b=b)


def worst_cases(rng, count):
    """Rounding errors that all point along the other vector, which is where the bound is met."""
    signs = rng.choice([-1.0, 1.0], (count, DEPTH))
    rows = signs[0] * (rng.integers(0, 3, (count, DEPTH)) + 0.499)
    rows[:, 0] = 127
    return signs[:1] * (1 + (rng.random((count, DEPTH)) < 0.5)), np.r_[rows, -rows, 0 * rows[:1]]


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
@pytest.mark.parametrize("scale", [1e-25, 1, 3e7])
def test_a_row_that_just_meets_the_threshold_is_never_dropped(metric, scale):
    """With a k that takes every row, the threshold alone is the bar."""
    rng = np.random.default_rng(0)
    queries, rows = (scale * each for each in worst_cases(rng, 40))
    for query in (queries[0], queries[1], rows[3], np.ones(DEPTH) * scale):
        exact, slack = (each[0] for each in merits(query, rows, metric))
        for row in range(len(rows)):
            least = exact[row] - 2 * slack[row]
            threshold = -least if metric == "l2" else least
            found = search(query, rows, metric=metric, k=len(rows), threshold=threshold)
            assert np.isfinite(found).sum() >= (exact >= exact[row]).sum()


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
@pytest.mark.parametrize("depth", [128, 150, 400])
def test_a_row_whose_tail_lies_along_the_querys_is_never_dropped(metric, depth):
    """That is where a stage's bound is met. The other rows are dropped early, and sum to zero."""
    rng = np.random.default_rng(0)
    for first in range(0, depth, 16):
        query = rng.integers(1, 60, depth) * (np.arange(depth) >= first) * 1.0
        others = rng.standard_normal((70, depth)) * (np.arange(depth) < 3)
        rows = np.r_[others, [query], -others, [-query]]
        exact, slack = (each[0, 70] for each in merits(query, rows, metric))
        threshold = (exact - 2 * slack) * (-1 if metric == "l2" else 1)
        assert np.isfinite(search(query, rows, metric=metric, k=1, threshold=threshold))


def test_it_reads_little_of_rows_that_are_far_from_near_neighbours():
    """Their later bytes are made to look like the query's, which shows if they are read."""
    rng, runtime = np.random.default_rng(0), Runtime(open_runtime("cpu").engines)
    rows = rng.standard_normal((4097, 256), np.float32) * 0.97 ** np.arange(256, dtype="f4")
    query, table = np.abs(rows[0]), stored(rows[1:])
    config = Search(kernel="screened", k=len(rows), threshold=float(query @ query))
    usual = runtime.run(config, a=query, b=table)
    [screen] = table.segments[0].forms.values()
    screen.form[screen.size // 2 :] = 127 + ROW_ZERO
    table.segments[0].rows[:] = 2 * query
    read = runtime.run(config, a=query, b=table)
    assert np.isfinite(usual).sum() <= np.isfinite(read).sum() < 20


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
@pytest.mark.parametrize("offset", [0, 30])
def test_it_reads_few_rows(metric, offset):
    """Once the screen is made, each row that is read again shows, by the score that it now has."""
    rng, runtime = np.random.default_rng(0), Runtime(open_runtime("cpu").engines)
    rows = (offset + rng.standard_normal((20_001, DEPTH))).astype(np.float32)
    query, table = rows[0], stored(rows[1:])
    config = Search(kernel="screened", metric=metric, k=len(rows), threshold=None)
    best = runtime.run(config, a=query, b=table)
    table.segments[0].rows[:] = table.segments[0].rows[merits(query, rows[1:], metric)[0].argmax()]
    read = runtime.run(config.model_copy(update={"threshold": float(best[9])}), a=query, b=table)
    assert 10 <= np.isfinite(read).sum() < 200
