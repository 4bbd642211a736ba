"""The products that a load test asks for, and their right answers."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from gemm_client._operands import Op
from gemm_client._safetensors import Array

OPS: dict[str, Op] = {
    **dict.fromkeys(("float64", "float32", "float16", "bfloat16"), "gemm"),
    **dict.fromkeys(("uint8", "int8"), "gemmlowp"),
}
_SYNTAX = re.compile(r"(\d+)[x×](\d+)[x×](\d+)(?::([a-z]\w*))?(?::(\d+\.?\d*|\.\d+))?")


@dataclass(frozen=True)
class Workload:
    m: int
    n: int
    k: int
    dtype: str
    weight: float  # Its share of the requests, relative to the others'.

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _SYNTAX.fullmatch(re.sub(r"\s*([x×:])\s*", r"\1", text.strip().lower()))
        if not match:
            raise ValueError(f"{text!r} is not MxNxK[:DTYPE][:WEIGHT], such as 64x64x64:int8:3")
        m, n, k = map(int, match.groups()[:3])
        dtype, weight = match[4] or "float32", float(match[5] or 1)
        if dtype not in OPS:
            raise ValueError(f"{text!r} has the dtype {dtype}; use one of {', '.join(OPS)}")
        if not (m and n and k and 0 < weight < math.inf):
            raise ValueError(f"{text!r} needs extents and a weight above 0")
        return cls(m, n, k, dtype, weight)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}:{self.dtype}"

    @property
    def op(self) -> Op:
        return OPS[self.dtype]

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


def read_mix(path: Path) -> list[Workload]:
    """One workload a line. `#` starts a comment."""
    mix = []
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        if text := line.partition("#")[0].strip():
            try:
                mix.append(Workload.parse(text))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    if not mix:
        raise ValueError("it lists no shape")
    return mix


def constant_b(workload: Workload) -> Array:
    """The same in every process, so that it can be stored. It has yet to be given its dtype."""
    return _small(
        workload, (workload.k, workload.n), np.random.default_rng([workload.k, workload.n])
    )


def _small(workload: Workload, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    least = 0 if workload.dtype == "uint8" else -2
    return rng.integers(least, 3, shape, np.int8).astype(np.float32)


class Operands:
    """Small integers, whose sums every kernel gets exactly, so answers are compared for equality.

    Each lane has its own rows of `a`, which shows up a reply that went to the wrong caller.
    """

    def __init__(self, workload: Workload, lanes: int, rng: np.random.Generator) -> None:
        a, b = _small(workload, (workload.m + lanes, workload.k), rng), constant_b(workload)
        self._rows = workload.m
        self._a, self.b = a.astype(workload.dtype), b.astype(workload.dtype)
        self._out = (a @ b).astype(workload.dtype if workload.op == "gemm" else "int32")

    def a(self, lane: int) -> Array:
        return self._a[lane : lane + self._rows]

    def is_answer(self, lane: int, out: Array) -> bool:
        expected = self._out[lane : lane + self._rows]
        return out.dtype == expected.dtype and np.array_equal(out, expected)
