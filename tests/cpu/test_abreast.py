"""Up to three rows take several panels of a stored B at once, unless vectors are wide."""

from itertools import product

import numpy as np
import pytest

from engines.cpu.fetching import IS_WIDE
from engines.ops.configs import Gemm, GemmLowp
from engines.ops.request import Request
from tests import oracle
from tests.engines.harness import Subject, bytes_pair, stored, tensors

DEPTHS = 1, 2, 7, 35


@pytest.fixture(params=["hybrid", "interleaved"])
def subject(request, cpu):
    return Subject(cpu, "cpu", request.param, prepared=True)


def blocks_for(subject, kind, arrays):
    given = arrays | {"b": stored(arrays["b"])}
    verdict = subject.runtime.judge(Request.of(kind(kernel=subject.kernel), given))
    return verdict.plans[0].detail.blocks


def sizes(blocks):
    """Around every count of panels up to two groups, and over several blocks of K."""
    width = blocks.arithmetic.panel_columns
    widths = [width * panels + excess for panels in range(2, 10) for excess in (-1, 0, 1)]
    deep = 3 * blocks.usual_steps * blocks.arithmetic.depth + 1
    return [*product((1, 2, 3), widths, DEPTHS), *product((1, 2, 3), [5 * width + 3], [deep])]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_floats(subject, dtype, transposed):
    blocks = blocks_for(subject, Gemm, tensors(dtype, a=(1, 40), b=(40, 600)))
    assert blocks.abreast == (1 if IS_WIDE else 4)
    document = {"gemm_info": {"transpose_a": transposed, "activation": "relu"}}
    for m, n, k in sizes(blocks):
        a = (k, m) if transposed else (m, k)
        subject.gemm(document, **tensors(dtype, a=a, b=(k, n), bias=(n,)))


@pytest.mark.parametrize("staged", [False, True])
def test_bytes(subject, staged):
    blocks = blocks_for(subject, GemmLowp, bytes_pair((2, 40), (40, 600)))
    assert blocks.abreast == (1 if IS_WIDE else 3)
    stage = {"type": "fixed_point", "dtype": "int8", "real_multiplier": 0.001}
    for m, n, k in sizes(blocks):
        document = {"a_zero_point": [3, 200, 9][:m], "b_zero_point": [j % 50 for j in range(n)]}
        document["gemm_info"] = {"output_stage": stage} if staged else {}
        subject.gemmlowp(document, **bytes_pair((m, k), (k, n)))


def test_the_best_columns_are_found_in_any_panel(subject):
    a, b = bytes_pair((1, 40), (40, 1000)).values()
    (expected,) = oracle.gemmlowp({}, a, b)
    jobs = list(subject.jobs(GemmLowp, {"top_k": 50}, {"a": a, "b": b}))
    assert jobs
    for job in jobs:
        np.testing.assert_array_equal(job.result[0], np.sort(expected)[::-1][:50])
        np.testing.assert_array_equal(expected[job.results["indices"]], job.result)
