"""Attention is found among a chain's steps, gives what they would, and leaves them all else."""

import numpy as np
import pytest

from engines.ops.configs import Add, Gemm, Softmax, View
from engines.ops.request import Request
from tests.engines.test_folding import launched
from tests.support.harness import open_runtime, tensors
from tests.support.plans import chain_of, start_graph

ACROSS = {"transpose_b": True}
STEPS = ["gemm", "softmax", "gemm"]
GIVEN = tensors(q=(2, 5, 8), k=(2, 7, 8), v=(2, 7, 3), across=(2, 8, 7), c=(5, 7), wide=(2, 7, 300))


@pytest.fixture
def cpu():
    return open_runtime("cpu")


def attention(scores=None, weights=None, mixing=None, at=0, q="q", k="k", v="v", **more):
    """Its steps, if the first has that place."""
    return [
        (
            scores or Gemm(gemm_info=ACROSS),
            {"a": q, "b": k} | {x: more[x] for x in more.keys() & {"c"}},
        ),
        (weights or Softmax(), {"a": at} | {x: more[x] for x in more.keys() & {"mask"}}),
        (mixing or Gemm(), {"a": at + 1, "b": v}),
    ]


def test_factors_masks_and_keys_either_way(cpu):
    given = GIVEN | {"mask": np.arange(7) % 3}
    for alpha, scale in [(2.5, 0.1), (-1.5, 0.3)]:  # These share an executable.
        steps = attention(
            Gemm(alpha=alpha), Softmax(scale=scale, causal=True), k="across", mask="mask"
        )
        assert launched(cpu, steps, given) == ["attention"]


def test_heads_are_read_and_written_through_their_views(cpu):
    split = View(reshape=(2, 5, 3, 4, 6), permute=(2, 0, 3, 1, 4))
    steps = [(Add(), {"a": "x", "b": "x"})]
    for part in (2, 1, 0):  # So the views of q come last.
        steps += [
            (split, {"a": 0}),
            (View(slice=[(part, part + 1)], reshape=(2, 4, 5, 6)), {"a": len(steps)}),
        ]
    steps += attention(at=7, q=6, k=4, v=2)
    steps += [(View(permute=(0, 2, 1, 3)), {"a": 9}), (View(reshape=(2, 5, 24)), {"a": 10})]
    assert launched(cpu, steps, tensors(x=(2, 5, 72))) == ["add", "attention"]
    outputs = {"out": 11, "k": 4, "heads": 9}
    left = launched(cpu, steps, tensors(x=(2, 5, 72)), outputs=outputs)
    assert left == ["add", "view", "view", "attention", "view"]


def test_one_attention_after_another(cpu):
    steps = [*attention(v="k"), (Softmax(), {"a": 2}), (Gemm(), {"a": 3, "b": "across"})]
    assert launched(cpu, steps, GIVEN) == ["attention", "softmax", "gemm"]
    steps = attention(v="k") + attention(at=3, q=2)
    assert launched(cpu, steps, GIVEN) == ["attention"] * 2


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (attention(c="c"), {}),
        (attention(Gemm(gemm_info=ACROSS | {"activation": "relu"})), {}),
        (attention(Gemm(gemm_info=ACROSS, alpha=0)), {}),
        (attention(mixing=Gemm(alpha=2)), {}),
        (attention(weights=Softmax(kernel="rowwise")), {}),
        (attention(weights=Softmax(out={"dtype": "float64"})), {}),
        (attention(v="wide"), {}),
        (attention(), {"keep": ["k"]}),
        (attention(), {"outputs": {"out": 2, "weights": 1}}),
    ],
)
def test_anything_else_runs_as_it_is_written(cpu, steps, options):
    assert launched(cpu, steps, GIVEN, **options) == STEPS


def test_few_queries_against_many_keys_are_left_to_kernels_that_divide_them(cpu):
    for queries, keys in [(20, 2000), (2, 100)]:
        given = tensors(q=(queries, 8), k=(keys, 8), v=(keys, 8))
        assert launched(cpu, attention(), given) == STEPS


def test_a_violation_is_of_the_step_as_it_was_written(cpu):
    specs = Request.of(Add(), GIVEN | {"mask": np.ones(6, bool)}).specs
    executable = cpu.plan(chain_of(*attention(mask="mask")), specs)
    assert [x.code for x in executable.violations] == ["softmax.mask"]


@pytest.mark.parametrize(("shape", "stacks"), [((2, 5, 8), True), ((5, 8), False)])
def test_callers_are_stacked_only_along_a_batch_axis(cpu, shape, stacks):
    _, executable = start_graph(cpu, chain_of(*attention(k="q", v="q")), tensors(q=shape))
    assert "attention" in executable.kernel_names
    assert executable.can_stack(frozenset("q")) == stacks
