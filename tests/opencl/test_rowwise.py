"""The programs of `rowwise` that only a GPU is given, on any device."""

import pytest

from engines.opencl.kernels.rowwise import Rowwise
from engines.ops.configs import Normalize
from tests.engines import test_rowwise_conformance as conformance
from tests.opencl.support import forced
from tests.support.harness import tensors


@pytest.fixture
def subject(engine, monkeypatch):
    monkeypatch.setattr(Rowwise, "specialize", True)
    return forced(engine, "rowwise")


def test_masks_of_rows_that_are_whole_quads(subject):
    conformance.test_masks(subject, 20, causal=False)


@pytest.mark.parametrize("n", [4, 20, 384, 1024])
def test_normalizing_rows_that_are_whole_quads(subject, n):
    conformance.check(subject, Normalize, {}, **tensors("float16", a=(2, 3, n), weight=n, bias=n))
