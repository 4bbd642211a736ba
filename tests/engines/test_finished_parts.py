"""What a job calls finished may leave the server, so it must be what the job ends with."""

from dataclasses import replace

import numpy as np
import pytest

from engines.ops.configs import Add, Gemm, View
from engines.ops.graph import Link
from engines.ops.request import Request, TensorSpec
from tests.support.abilities import takes
from tests.support.harness import open_runtime, stored, tensors
from tests.support.plans import Planned, chain_of, one_launch_at_a_time


def finished_sizes(job, link):
    parts = []
    with one_launch_at_a_time():
        while not job.done:
            if (part := job.finished_part(link)) is not None:
                parts.append(part.copy())
            job.advance()
    [result] = job.results.values()
    for part in parts:
        np.testing.assert_array_equal(part, result.reshape(-1)[: len(part)])
    return sorted({len(part) for part in parts})


@pytest.mark.parametrize(
    ("window", "rows"),
    [((1, 37, 256), [37, 74, 80, 117, 154, 160, 197, 234]), ((2, 80, 256), [160])],
)
def test_bands_of_rows_are_final_once_their_last_window_is(float_kernel, window, rows):
    arrays = tensors(a=(3, 80, 90), b=(3, 90, 530))
    config = Gemm(engine=float_kernel.engine, kernel=float_kernel.kernel)
    planned = Planned(float_kernel.runtime, request := Request.of(config, arrays))
    if not takes(float_kernel.engine, float_kernel.kernel, request):
        assert planned.violations
        return
    job = planned.start(arrays, replace(planned.chosen, window_shape=window))
    expected = [] if float_kernel.engine == "cluster" else [530 * each for each in rows]
    assert finished_sizes(job, Link(0)) == expected


def test_a_window_of_several_batches_finishes_only_the_first_of_them_by_rows():
    arrays = tensors(a=(3, 80, 90), b=(3, 90, 530))
    planned = Planned(open_runtime("cpu"), Request.of(Gemm(), arrays))
    job = planned.start(arrays, replace(planned.chosen, window_shape=(2, 37, 256)))
    assert finished_sizes(job, Link(0)) == [530 * x for x in (37, 74, 160, 197, 234)]


def test_a_window_in_slices_is_final_after_the_last():
    arrays = tensors(a=(3000, 6000), b=(6000, 1000))
    planned = Planned(open_runtime("cpu"), Request.of(Gemm(), arrays))
    plan = next(each for each in planned.plans if each.slices > 1)
    job = planned.start(arrays, replace(plan, window_shape=(1, 1000, plan.window_shape[2])))
    assert finished_sizes(job, Link(0)) == [1_000_000, 2_000_000]


@pytest.mark.parametrize(
    ("last", "place"),
    [(Add(activation="relu"), 0), (View(reshape=(-1,)), 0), (View(slice=((1, 9),)), 1)],
)
def test_an_output_lies_in_the_result_that_it_only_hands_on(last, place):
    arrays = tensors(x=(9, 7), w=(7, 5))
    specs = ("x", TensorSpec.of(arrays["x"])), ("w", stored(arrays["w"]).spec)
    graph = chain_of((Gemm(), {"a": "x", "b": "w"}), (last, {"a": 0}))
    assert open_runtime("cpu").plan(graph, specs).written == Link(place)
