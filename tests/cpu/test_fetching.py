"""Both ways in which a few rows read a prepared B, whichever calibration has chosen here."""

from dataclasses import replace
from itertools import product

import pytest

from engines.cpu.fetching import STRAIGHT
from engines.cpu.machine import TILE_ROWS
from engines.cpu.tile import Tile
from engines.runtime import Runtime
from tests.engines.harness import Subject, bytes_pair, tensors

SIZES = list(product([*range(1, TILE_ROWS + 2), 12, 17], (64, 129), (1, 15, 17, 2100)))


@pytest.fixture(params=[False, True], ids=["in runs", "straight"])
def hybrid(request, cpu, monkeypatch):
    engine, routines = cpu.engines[0], []
    load = engine.compiler.routine
    monkeypatch.setattr(engine, "rates", replace(engine.rates, reads_straight=request.param))
    monkeypatch.setattr(engine.compiler, "routine", lambda x: routines.append(x) or load(x))
    yield Subject(Runtime([engine]), "cpu", "hybrid", prepared=True)
    assert any(x.fetching == STRAIGHT for x in routines if isinstance(x, Tile)) == request.param


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats(hybrid, dtype):
    for m, n, k in SIZES:
        hybrid.gemm(**tensors(dtype, a=(m, k), b=(k, n)))


def test_bytes(hybrid):
    for m, n, k in SIZES:
        hybrid.gemmlowp({"a_zero_point": 3}, **bytes_pair((m, k), (k, n)))
