"""The table of activations.

Each formula is written once, over `Math`. An engine calls it with its own symbolic values, and so
traces it into LLVM IR or OpenCL C. Comparisons are arranged so that NaN passes through.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.polynomial import Polynomial

TAIL_END = 8.5  # From here on the normal distribution's tail is under 1e-17, and counts as 0.

Value = Any  # Supports + − × ÷, negation, < and >, with other values and with Python numbers.


class Math(Protocol):
    def where(self, condition: Value, then: Value, otherwise: Value, /) -> Value: ...
    def abs(self, x: Value, /) -> Value: ...
    def sqrt(self, x: Value, /) -> Value: ...
    def exp(self, x: Value, /) -> Value: ...
    def expm1(self, x: Value, /) -> Value: ...  # Needed for x ≤ 0.
    def log1p(self, x: Value, /) -> Value: ...  # Needed for 0 ≤ x ≤ 1.
    def tanh(self, x: Value, /) -> Value: ...
    def normal_cdf(self, x: Value, /) -> Value: ...


@dataclass(frozen=True)
class Function:
    text: str
    formula: Callable[[Math, Value, Value, Value], Value]  # (math, x, a, b)
    parameters: Mapping[str, float | None] = field(default_factory=dict)  # None: required.


def normal_tail(z: float) -> float:
    return math.erfc(z * math.sqrt(0.5)) / 2


def tail_exponent() -> list[float]:
    """Coefficients of the tail's log2, fitted most closely where the tail is large."""
    z = np.linspace(0, TAIL_END, 400)[1:]
    values = np.vectorize(normal_tail)(z)
    series = Polynomial.fit(z, np.log2(2 * values) / z, 9, w=z * np.sqrt(values))
    return [-1, *map(float, series.convert().coef)]


def _at_least(m: Math, x: Value, low: Value) -> Value:
    return m.where(x < low, low, x)


def _clip(m: Math, x: Value, low: Value, high: Value) -> Value:
    raised = _at_least(m, x, low)
    return m.where(raised > high, high, raised)


def _gelu_tanh(m: Math, x: Value, a: Value, b: Value) -> Value:
    # (1 + tanh u) / 2 is the logistic function of 2u, which does not cancel for negative x.
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (1 + m.exp(x * (scale + scale * 0.044715 * x * x)))


ACTIVATIONS = {
    "identity": Function("x", lambda m, x, a, b: x),
    "linear": Function("a·x + b", lambda m, x, a, b: a * x + b, {"a": None, "b": None}),
    "relu": Function("max(0, x)", lambda m, x, a, b: _at_least(m, x, 0)),
    "bounded_relu": Function(
        "min(a, max(0, x))", lambda m, x, a, b: _clip(m, x, 0, a), {"a": None}
    ),
    "lu_bounded_relu": Function(
        "min(a, max(b, x))", lambda m, x, a, b: _clip(m, x, b, a), {"a": None, "b": None}
    ),
    "leaky_relu": Function(
        "x if x > 0, else a·x", lambda m, x, a, b: m.where(x > 0, x, a * x), {"a": None}
    ),
    "soft_relu": Function(
        "ln(1 + e^x)", lambda m, x, a, b: _at_least(m, x, 0) + m.log1p(m.exp(-m.abs(x)))
    ),
    "elu": Function(
        "x if x > 0, else a·(e^x − 1)",
        lambda m, x, a, b: m.where(x > 0, x, a * m.expm1(x)),
        {"a": None},
    ),
    "logistic": Function("1 / (1 + e^−x)", lambda m, x, a, b: 1 / (1 + m.exp(-x))),
    "tanh": Function("a·tanh(b·x)", lambda m, x, a, b: a * m.tanh(b * x), {"a": 1.0, "b": 1.0}),
    "abs": Function("abs(x)", lambda m, x, a, b: m.abs(x)),
    "square": Function("x²", lambda m, x, a, b: x * x),
    "sqrt": Function("√x", lambda m, x, a, b: m.sqrt(x)),
    "hard_swish": Function(
        "x·clip(x + 3, 0, 6) / 6", lambda m, x, a, b: x * (_clip(m, x + 3, 0, 6) / 6)
    ),
    "swish": Function("x / (1 + e^(−a·x))", lambda m, x, a, b: x / (1 + m.exp(-a * x)), {"a": 1.0}),
    "gelu": Function("x·(1 + erf(x / √2)) / 2", lambda m, x, a, b: x * m.normal_cdf(x)),
    "gelu_tanh": Function("x·(1 + tanh(√(2/π)·(x + 0.044715·x³))) / 2", _gelu_tanh),
}
OTHER_NAMES = {"silu": "swish", "sigmoid": "logistic"}
