"""Scaled operands, and their products by the oracle."""

from typing import NamedTuple

import numpy as np

from engines.ops.configs import BlockScaledGemm
from engines.ops.gemm_problem import FLOAT8_PRODUCT
from tests.support import oracle
from tests.support.harness import stored

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
DTYPES = "int8", "uint8", E4M3, E5M2
FLOAT8_SLACK = 1 << 10  # The fp8 instructions keep 14 bits as they add, and float32 has 24.


class Scaled(NamedTuple):
    values: np.ndarray
    parts: dict  # Its scale and zero point.
    block: tuple | None = None

    @property
    def reals(self):
        return oracle.scaled(self.values, **self.parts, block=self.block)

    def operands(self, name, keep=lambda x: x):
        parts = {f"{name}_{part}": keep(x) for part, x in self.parts.items()}
        return {name: keep(self.values), **parts}


def scaled(dtype, shape, by=(), zero_point=None, seed=0, scale="float32"):
    """`by` is the shape of its scale, or as a list, its block. `zero_point` is a dtype."""
    rng, block = np.random.default_rng(seed), tuple(by) if isinstance(by, list) else None
    if block:
        by = *shape[:-2], *(-(-x // y) for x, y in zip(shape[-2:], block, strict=True))
    size = 1 if "float8" in dtype else 1 / 128
    parts = {"scale": np.asarray(size * rng.uniform(0.5, 2, by)).astype(oracle.numpy_dtype(scale))}
    if zero_point:
        parts["zero_point"] = np.asarray(oracle.random(rng, by, zero_point))
    return Scaled(np.asarray(oracle.random(rng, shape, dtype)), parts, block)


def request_of(document, kept="b", **operands):
    """Its document and tensors, and the reals that they stand for. Those in `kept` are stored."""
    document, tensors, reals = dict(document), {}, {}
    for name, x in operands.items():
        keep = stored if name in kept.split() else lambda array: array
        is_scaled = isinstance(x, Scaled)
        tensors |= x.operands(name, keep) if is_scaled else {name: keep(x)}
        reals[name] = x.reals if is_scaled else x
        document |= {f"{name}_block": x.block} if is_scaled and x.block else {}
    return document, tensors, reals


def check(subject, document=None, kept="b", out="float32", **operands):
    """Return the problems that ran, which are none if the kernel does not take the request."""
    document, tensors, reals = request_of(document or {}, kept, **operands)
    (exact, mass), problems = oracle.gemm(document, **reals), []
    for job in subject.jobs(BlockScaledGemm, document, tensors):
        assert job.result.dtype.name == out
        slack = FLOAT8_SLACK if job.plan.problem.family == FLOAT8_PRODUCT else 1
        sums = "f8" if out in ("float64", "complex128") else "f4"
        oracle.assert_close(job.result, exact, slack * mass, sums)
        problems.append(job.plan.problem)
    return problems
