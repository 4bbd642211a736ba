"""The functions that activations are made of, on vectors.

float32 has polynomials that are good to a few units in the last place; where erfc is under 0.001,
its error is under 1e-9 instead. float64 calls the C library lane by lane. Both pass NaN through.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from engines.cpu.code import F32, F64, I32, Code, Value

LN2_HIGH = 355 / 512  # So few bits that its multiples are exact.
# Below this, e^x counts as 0. Subnormal numbers, here or in what follows, take Intel's cores
# a hundred times as long.
LEAST_EXPONENT = -80
ERFC_END = 6  # From here on it is under 3e-17, and counts as 0.
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Near-minimax coefficients on [low, high], constant term first."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return [float(each) for each in series.convert(kind=Polynomial).coef]


def _erfc_exponent() -> list[float]:
    """Coefficients of log2(erfc z) / z, fitted most closely where erfc is large."""
    z = np.linspace(0, ERFC_END, 400)[1:]
    values = np.vectorize(math.erfc)(z)
    series = Polynomial.fit(z, np.log2(values) / z, 9, w=z * np.sqrt(values))
    return [float(each) for each in series.convert().coef]


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.lanewise("fmuladd", total, x, coefficient)
    return total


class DoubleMath:
    def __init__(self, code: Code) -> None:
        self.code = code

    def where(self, condition: Value, then: Value | float, otherwise: Value | float) -> Value:
        return self.code.where(condition, then, otherwise)

    def abs(self, x: Value) -> Value:
        return self.code.lanewise("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return self.code.lanewise("sqrt", x)

    def exp(self, x: Value) -> Value:
        return self._from_libm("exp", x)

    def expm1(self, x: Value) -> Value:
        return self._from_libm("expm1", x)

    def log1p(self, x: Value) -> Value:
        return self._from_libm("log1p", x)

    def tanh(self, x: Value) -> Value:
        return self._from_libm("tanh", x)

    def erfc(self, x: Value) -> Value:
        return self._from_libm("erfc", x)

    def _from_libm(self, name: str, x: Value) -> Value:
        builder, result = self.code.builder, x.ir
        for lane in map(I32, range(x.lanes)):
            argument = Value(self.code, builder.extract_element(x.ir, lane))
            result = builder.insert_element(result, self.code.call(name, F64, argument).ir, lane)
        return Value(self.code, result)


class SingleMath(DoubleMath):
    def _reduce(self, x: Value) -> tuple[Value, Value]:
        """Return (n, q) with e^x = 2^n · (1 + q). Only the low bits of n count."""
        shifted = self.code.lanewise("fmuladd", x, math.log2(math.e), ROUNDER)
        n = shifted - ROUNDER
        r = self.code.lanewise("fmuladd", n, -LN2_HIGH, x)
        r = self.code.lanewise("fmuladd", n, LN2_HIGH - math.log(2), r)
        tail = _fit(lambda t: sum(t**i / math.factorial(i + 2) for i in range(12)), -0.35, 0.35, 4)
        return shifted.view(I32), self.code.lanewise("fmuladd", r * r, _horner(r, tail), r)

    @staticmethod
    def _power_of_two(n: Value) -> Value:
        return (n + 127 << 23).view(F32)

    def exp(self, x: Value) -> Value:
        n, q = self._reduce(self.code.clip(x, LEAST_EXPONENT, 89))
        # Half of the power first, so that the top of the range reaches infinity.
        return self.where(x < LEAST_EXPONENT, 0, (q + 1) * self._power_of_two(n - 1) * 2)

    def expm1(self, x: Value) -> Value:
        n, q = self._reduce(self.code.clip(x, -30, 0))
        scale = self._power_of_two(n)
        return self.code.lanewise("fmuladd", scale, q, scale - 1)

    def log1p(self, x: Value) -> Value:
        s = x / (x + 2)  # ln(1 + x) = 2 atanh s
        return s * _horner(s * s, _fit(lambda u: 2 * math.atanh(u**0.5) / u**0.5, 0, 1 / 9, 4))

    def tanh(self, x: Value) -> Value:
        e = self.expm1(self.abs(x) * -2)
        return self.code.lanewise("copysign", e / (e + 2), x)

    def erfc(self, x: Value) -> Value:
        z = self.abs(x)
        near = self.where(z > ERFC_END, ERFC_END, z)
        exponent = near * _horner(near, _erfc_exponent())
        shifted = exponent + ROUNDER
        fraction = _horner(exponent - (shifted - ROUNDER), [1, *_fit(_exp2_slope, -0.5, 0.5, 5)])
        upper = self.where(z > ERFC_END, 0, fraction * self._power_of_two(shifted.view(I32)))
        return self.where(x < 0, 2 - upper, upper)


def math_for(x: Value) -> DoubleMath:
    return SingleMath(x.code) if x.element == F32 else DoubleMath(x.code)
