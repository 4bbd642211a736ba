"""Each way in which a few rows read a stored B, whichever calibration has chosen here."""

from dataclasses import replace
from itertools import product

import pytest

from engines.cpu.calibrate import DUELS
from engines.cpu.fetching import IN_CHUNKS, STRAIGHT
from engines.cpu.machine import TILE_ROWS
from engines.cpu.tile import Tile
from engines.ops.configs import Gemm
from engines.runtime import Runtime
from tests import oracle
from tests.engines.harness import Subject, bytes_pair, stored, tensors

SIZES = list(product([*range(1, TILE_ROWS + 2), 12, 17, 36, 37], (64, 129), (1, 15, 17, 129, 2101)))


@pytest.fixture(params=[False, True], ids=["in runs", "straight and in chunks"])
def engine(request, cpu, monkeypatch):
    engine, habits = cpu.engines[0], dict.fromkeys(DUELS, request.param)
    monkeypatch.setattr(engine, "rates", replace(engine.rates, **habits))
    return engine


@pytest.fixture
def hybrid(engine, monkeypatch):
    load, routines = engine.compiler.routine, []
    monkeypatch.setattr(engine.compiler, "routine", lambda x: routines.append(x) or load(x))
    yield Subject(Runtime([engine]), "cpu", "hybrid", prepared=True)
    ways = {each.fetching for each in routines if isinstance(each, Tile)}
    assert (STRAIGHT in ways) == engine.rates.reads_straight
    assert (IN_CHUNKS in ways) == engine.rates.fetches_into_l1


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats(hybrid, dtype):
    for m, n, k in SIZES:
        hybrid.gemm(**tensors(dtype, a=(m, k), b=(k, n)))


def test_bytes(hybrid):
    for m, n, k in SIZES:
        hybrid.gemmlowp({"a_zero_point": 3, "b_zero_point": 5}, **bytes_pair((m, k), (k, n)))


def test_sums_that_wait_outside_the_result(hybrid):
    stage = {"gemm_info": {"activation": "relu"}, "out": {"dtype": "float16"}}
    for m, n, k in SIZES:
        hybrid.gemm(stage, **tensors(a=(m, k), b=(k, n), bias=(n,)))


def test_int8_weights(engine):
    gemv = Subject(Runtime([engine]), "cpu", "gemv")
    for m, n, k in SIZES:
        a, b = tensors(a=(m, k), b=(k, n)).values()
        expected = oracle.gemm({}, a, oracle.dequantized(b, "int8"))
        for result in gemv.results(Gemm, {}, {"a": a, "b": stored(b, quantize="int8")}):
            oracle.assert_close(result, *expected, "float32")
