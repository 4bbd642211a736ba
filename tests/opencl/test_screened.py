"""What `screened` does on tables that are longer than those of the conformance suite."""

import numpy as np
import pytest

from engines.opencl.device.pipeline import Pipeline
from engines.opencl.kernels import search
from engines.opencl.model.cost import Rates
from engines.ops.configs import Search
from engines.runtime import Runtime
from tests.support.harness import Subject, stored, tensors
from tests.support.neighbours import assert_neighbours, merits

ROWS = 9000


@pytest.fixture(autouse=True)
def _in_one_window(engine):
    engine.rates = Rates()


def check(engine, document, a, b, **filters):
    subject = Subject(Runtime([engine]), "opencl", "screened")
    (job,) = subject.jobs(Search, document, {"a": a, "b": stored(b), **filters})
    assert_neighbours(job.results, a, b, **document, **filters)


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
