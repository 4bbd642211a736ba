"""Both ways in which a few rows read a stored B, whichever calibration has chosen here."""

from dataclasses import replace
from itertools import product

import pytest

from engines.cpu.fetching import STRAIGHT
from engines.cpu.machine import TILE_ROWS
from engines.cpu.tile import Tile
from engines.ops.configs import Gemm
from engines.runtime import Runtime
from tests import oracle
from tests.engines.harness import Subject, bytes_pair, stored, tensors

SIZES = list(product([*range(1, TILE_ROWS + 2), 12, 17], (64, 129), (1, 15, 17, 2100)))


@pytest.fixture(params=[False, True], ids=["in runs", "straight"])
def engine(request, cpu, monkeypatch):
    engine = cpu.engines[0]
    monkeypatch.setattr(engine, "rates", replace(engine.rates, reads_straight=request.param))
    return engine


@pytest.fixture
def hybrid(engine, monkeypatch):
    load, routines = engine.compiler.routine, []
    monkeypatch.setattr(engine.compiler, "routine", lambda x: routines.append(x) or load(x))
    yield Subject(Runtime([engine]), "cpu", "hybrid", prepared=True)
    ways = {each.fetching for each in routines if isinstance(each, Tile)}
    assert (STRAIGHT in ways) == engine.rates.reads_straight


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats(hybrid, dtype):
    for m, n, k in SIZES:
        hybrid.gemm(**tensors(dtype, a=(m, k), b=(k, n)))


def test_bytes(hybrid):
    for m, n, k in SIZES:
        hybrid.gemmlowp({"a_zero_point": 3}, **bytes_pair((m, k), (k, n)))


def test_int8_weights(engine):
    gemv = Subject(Runtime([engine]), "cpu", "gemv")
    for m, n, k in SIZES:
        a, b = tensors(a=(m, k), b=(k, n)).values()
        expected = oracle.gemm({}, a, oracle.dequantized(b, "int8"))
        for result in gemv.results(Gemm, {}, {"a": a, "b": stored(b, quantize="int8")}):
            oracle.assert_close(result, *expected, "float32")
