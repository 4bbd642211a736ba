"""What `screened` does on tables that are longer than those of the conformance suite."""

import numpy as np
import pytest

from engines.opencl.device.pipeline import Pipeline
from engines.opencl.kernels import search
from engines.opencl.model.cost import Rates
from engines.ops.configs import Search
from engines.ops.request import Request
from engines.runtime import Runtime
from tests.opencl.support import total
from tests.support.harness import Subject, stored, tensors
from tests.support.neighbours import assert_neighbours, merits
from tests.support.plans import Planned

ROWS = 9000


@pytest.fixture(autouse=True)
def _in_one_window(engine):
    engine.rates = Rates()


def check(engine, document, a, b, **filters):
    subject = Subject(Runtime([engine]), "opencl", "screened")
    (job,) = subject.jobs(Search, document, {"a": a, "b": stored(b), **filters})
    assert_neighbours(job.results, a, b, **document, **filters)
    return job.plan.problem


@pytest.mark.parametrize("k", [1, 7, 130, 1100])
@pytest.mark.parametrize("kind", ["distinct", "few values", "ascending"])
def test_slices_and_lists_that_fill_up(engine, monkeypatch, kind, k):
    monkeypatch.setattr(search, "SLICE_ROWS", 1)
    a, b = tensors(a=(1, 8), b=(ROWS, 8)).values()
    b = {"distinct": b, "few values": np.sign(b), "ascending": b[np.argsort(b @ a[0])]}[kind]
    check(engine, {"k": k}, a, b, skip=np.arange(ROWS) % 5 == 0)


def test_a_table_of_ties_is_scored_whole(engine):
    a, b = tensors(a=(2, 8), b=(1, 8)).values()
    check(engine, {"k": 3, "metric": "l2"}, a, b.repeat(2000, axis=0), skip=np.arange(1500))


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_most_blocks_are_never_scored(engine, monkeypatch, metric):
    a, b = (each + 2 for each in tensors(a=(1, 96), b=(ROWS, 96)).values())
    launch, highest = Pipeline.launch, np.empty(-(-ROWS // search.SPAN) * 8, np.float32)

    def spy(pipeline, program, groups, threads, *arguments, **phase):
        launch(pipeline, program, groups, threads, *arguments, **phase)
        if program.kernel.function_name == "screen":
            pipeline.read(highest, arguments[-1])

    monkeypatch.setattr(Pipeline, "launch", spy)
    check(engine, {"metric": metric}, a, b)
    best = np.argsort(-merits(a, b, metric)[0][0])[:10]
    bar = highest[best // search.SPAN * 8 + best % 8].min()
    assert np.count_nonzero(highest >= bar) < len(highest) / 10


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_with_room_for_the_bytes_alone_only_the_survivors_are_sent(engine, writes, metric):
    a, b = tensors(a=(2, 64), b=(4 * ROWS, 64)).values()
    engine.shelf.limit, engine.piece_bytes = b.nbytes // 2, b.nbytes // 3
    given = {"a": a, "b": stored(b, [1000]), "skip": np.arange(0, len(b), 3)}
    planned = Planned(Runtime([engine]), Request.of(Search(metric=metric), given))
    for _ in range(3):
        writes.clear()
        (job := planned.start(given)).finish()
        assert_neighbours(job.results, a, b, metric=metric, skip=given["skip"])
    assert total(writes) < b.nbytes / 10
    assert b.nbytes / 4 < engine.shelf.held < b.nbytes / 3


@pytest.mark.parametrize(("k", "skip"), [(3, 1500), (1100, 0), (5, 2000)])
def test_fetched_rows_may_be_all_or_none(engine, k, skip):
    a, b = tensors(a=(2, 64), b=(2, 64)).values()
    b = b.repeat(1000, axis=0)
    engine.shelf.limit = b.nbytes // 2
    assert not check(engine, {"k": k, "metric": "l2"}, a, b, skip=np.arange(skip)).keeps_rows
