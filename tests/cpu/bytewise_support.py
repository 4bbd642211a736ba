"""`bytewise` runs on any x86 with AVX2, though an engine with VNNI does not list it."""

import copy

import pytest

from engines.cpu.bytewise.kernel import Bytewise
from engines.cpu.machine import ISA

NEEDS_AVX2 = pytest.mark.skipif(not ISA.is_avx, reason="needs AVX2")
BYTEWISE = pytest.param("bytewise", marks=NEEDS_AVX2)


def with_bytewise(engine):
    """A copy of the engine that has it."""
    engine = copy.copy(engine)
    others = (kernel for kernel in engine.kernels if not isinstance(kernel, Bytewise))
    engine.kernels = [*others, Bytewise(engine)]
    return engine
