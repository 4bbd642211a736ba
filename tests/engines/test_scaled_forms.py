"""What is kept of a stored operand and its scales, and when callers of one may be stacked."""

import gc
import weakref

import numpy as np
import pytest

from engines.ops.configs import BlockScaledGemm, Gemm
from engines.ops.graph import Graph
from engines.ops.product import can_stack
from engines.ops.request import Request
from tests.support.harness import open_runtime, stored
from tests.support.plans import chain_of, start_graph

A, W = np.ones((2, 40), np.float32), np.ones((40, 70), np.int8)


@pytest.fixture
def cpu():
    return open_runtime("cpu")


def times(runtime, b, scale):
    return runtime.run(Gemm(), a=A, b=b, b_scale=scale)[0, 0] / 40


@pytest.mark.parametrize("keep", [stored, np.copy])
def test_a_stored_b_is_laid_out_once(cpu, keep):
    b, scale = stored(W, cuts=(7,)), keep(np.full(70, 2, np.float32))
    assert times(cpu, b, scale) == 2
    misses = cpu.shelf.misses
    assert times(cpu, b, scale if keep is stored else scale.copy()) == 2
    assert cpu.shelf.misses == misses
    request = Request.of(Gemm(), {"a": A, "b": b, "b_scale": scale})
    executable = cpu.plan(Graph.of(request.config, request.operands), request.specs)
    assert executable.is_warm == (keep is stored)  # The next request's scale may be another.


def test_outdated_forms_go_and_hold_no_scale(cpu):
    b, lasting = stored(W), stored(np.float32([9]))
    assert times(cpu, b, lasting) == 9
    for value in range(4):
        scale = stored(np.float32([value]))
        assert times(cpu, b, scale) == times(cpu, b, np.float32([value])) == value
        segment, scale = weakref.ref(scale.segments[0]), None
        gc.collect()
        assert segment() is None
    assert len(b.segments[0].forms) == 3  # The lasting scale's, and the latest of the two others'.
    misses = cpu.shelf.misses
    assert (times(cpu, b, lasting), cpu.shelf.misses) == (9, misses)


@pytest.mark.parametrize(
    ("own", "shape", "block", "in_a_chain", "alone"),
    [
        ("a", (), None, True, True),
        ("a", (2, 1), None, False, False),
        ("a a_scale", (2, 1), None, True, False),
        ("a a_scale", (2, 2), (1, 32), True, False),
        ("a", (1, 2), (2, 32), False, False),
        ("a a_scale b_scale", (2, 1), None, False, False),
    ],
)
def test_rows_are_stacked_only_with_their_scales(cpu, own, shape, block, in_a_chain, alone):
    given = {"a": A.astype("i1"), "a_scale": np.ones(shape), "b": stored(W), "b_scale": np.ones(1)}
    request = Request.of(BlockScaledGemm(a_block=block), given)
    executable = cpu.plan(Graph.of(request.config, given), request.specs)
    executable.check()
    assert executable.can_stack(frozenset(own.split())) == in_a_chain
    assert can_stack(request) == alone


def test_repeated_chains_read_the_scales_that_each_is_given(runtime):
    """Engines record what is repeated, and play that with only what varies."""
    steps = [
        {"a": "x", "a_scale": "first", "b": "w"},
        {"a": "x", "a_scale": "second", "b": "w"},
        {"a": 1, "b": "bytes", "b_scale": "kept"},
        {"a": 2, "b": "bytes", "b_scale": "first"},
    ]
    given = {
        "x": A.astype("i1"),
        "w": stored(W.astype("f4")),
        "bytes": stored(np.eye(70, dtype="i1")),
    }
    for engine in runtime.engines:
        config = Gemm(engine=engine.name)
        graph = chain_of(*[(config, step) for step in steps], outputs={"first": 0, "out": 3})
        for first, second, kept in [(1, 2, 3), (4, 5, 6)]:
            given |= {"kept": stored(np.float32([kept]))}
            for turn in range(1, 5):
                given |= {"first": np.float32([first * turn]), "second": np.float32([second])}
                results = start_graph(runtime, graph, given)[0].finish()
                assert (results["first"] == 40 * first * turn).all()
                assert (results["out"] == 40 * second * kept * first * turn).all()
