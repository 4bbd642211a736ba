"""The functions that activations are made of, on vectors.

They are polynomials that are good to a few units in the last place, and pass NaN through. Where
float32's normal distribution is under 0.001, its error is under 1e-9 instead. That of float64 calls
the C library lane by lane.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from engines.cpu.jit.code import F32, F64, I32, I64, Code, Type, Value, Vector
from engines.cpu.machine import ISA
from engines.ops.activations import TAIL_END, normal_tail, tail_exponent

PIECES = 16  # Of a table, which is one AVX-512 register.
PIECE_WIDTH = 15 / 32  # Its multiples are exact. The last piece is under 6e-12, and counts as 0.
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Near-minimax coefficients on [low, high], constant term first."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return [float(each) for each in series.convert(kind=Polynomial).coef]


def _tail_piece(index: int) -> list[float]:
    """Coefficients of the tail, by the distance from that multiple of PIECE_WIDTH."""
    middle, half = index * PIECE_WIDTH, PIECE_WIDTH / 2
    return _fit(lambda offset: normal_tail(middle + offset), -min(half, middle), half, 6)


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x


def _horner(x: Value, coefficients: Sequence[Value | float]) -> Value:
    _, total = x.code.alike(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.lanewise("fmuladd", total, x, coefficient)
    return total


class Math:
    """Of float64."""

    bits: Type = I64  # An integer of the same size.
    fraction_bits, bias = 52, 1023
    ln2_high = round(math.log(2) * 2**32) / 2**32  # So few bits that its multiples are exact.
    # Below this, e^x counts as 0. Subnormal numbers, here or in what follows, take Intel's cores
    # a hundred times as long.
    least_exponent = -707

    def __init__(self, code: Code) -> None:
        self.code = code

    def where(self, condition: Value, then: Value | float, otherwise: Value | float) -> Value:
        return self.code.where(condition, then, otherwise)

    def abs(self, x: Value) -> Value:
        return self.code.lanewise("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return self.code.lanewise("sqrt", x)

    def exp(self, x: Value) -> Value:
        overflowing = math.ceil((self.bias + 1) * math.log(2))
        n, q = self._reduce(self.code.clip(x, self.least_exponent, overflowing))
        # Half of the power first, so that the top of the range reaches infinity.
        return self.where(x < self.least_exponent, 0, (q + 1) * self._power_of_two(n - 1, x) * 2)

    def expm1(self, x: Value) -> Value:
        """Of at most 0."""
        n, q = self._reduce(self.code.clip(x, -self.fraction_bits, 0))
        scale = self._power_of_two(n, x)
        return self.code.lanewise("fmuladd", scale, q, scale - 1)

    def log1p(self, x: Value) -> Value:
        """Of 0 to 1."""
        s = x / (x + 2)  # ln(1 + x) = 2 atanh s
        return s * _horner(s * s, self._atanh_series())

    def tanh(self, x: Value) -> Value:
        e = self.expm1(self.abs(x) * -2)
        return self.code.lanewise("copysign", e / (e + 2), x)

    def normal_cdf(self, x: Value) -> Value:
        builder, lanes = self.code.builder, (x * -math.sqrt(0.5)).ir
        for lane in map(I32, range(x.lanes)):
            argument = Value(self.code, builder.extract_element(lanes, lane))
            lanes = builder.insert_element(lanes, self.code.call("erfc", F64, argument).ir, lane)
        return Value(self.code, lanes) * 0.5

    def _exp_series(self) -> list[float]:
        """Of (e^r − 1 − r) / r², for r within ln 2 / 2."""
        return [1 / math.factorial(i + 2) for i in range(12)]

    def _atanh_series(self) -> list[float]:
        """Of 2 atanh s / s, by s² up to 1/9."""
        return [2 / (2 * i + 1) for i in range(17)]

    def _reduce(self, x: Value) -> tuple[Value, Value]:
        """Return (n, q) with e^x = 2^n · (1 + q). Only the low bits of n count."""
        rounder, ln2_low = 1.5 * 2**self.fraction_bits, Decimal(2).ln() - Decimal(self.ln2_high)
        shifted = self.code.lanewise("fmuladd", x, math.log2(math.e), rounder)
        n = shifted - rounder
        r = self.code.lanewise("fmuladd", n, -self.ln2_high, x)
        r = self.code.lanewise("fmuladd", n, -float(ln2_low), r)
        q = self.code.lanewise("fmuladd", r * r, _horner(r, self._exp_series()), r)
        return shifted.view(self.bits), q

    def _power_of_two(self, n: Value, like: Value) -> Value:
        return (n + self.bias << self.fraction_bits).view(like.element)


class SingleMath(Math):
    bits, fraction_bits, bias, ln2_high, least_exponent = I32, 23, 127, 355 / 512, -80

    def _exp_series(self) -> list[float]:
        return _fit(Polynomial(super()._exp_series()), -0.35, 0.35, 4)

    def _atanh_series(self) -> list[float]:
        return _fit(Polynomial(super()._atanh_series()), 0, 1 / 9, 4)

    def normal_cdf(self, x: Value) -> Value:
        tail = self._normal_tail(self.abs(x))
        return self.where(x < 0, tail, 1 - tail)

    def _normal_tail(self, z: Value) -> Value:
        exponent = _horner(self.where(z > TAIL_END, TAIL_END, z), tail_exponent())
        shifted = exponent + ROUNDER
        fraction = _horner(exponent - (shifted - ROUNDER), [1, *_fit(_exp2_slope, -0.5, 0.5, 5)])
        return self.where(z > TAIL_END, 0, fraction * self._power_of_two(shifted.view(I32), z))


class TableMath(SingleMath):
    """With AVX-512 each lane looks up a short polynomial of its own, in half the time."""

    def _normal_tail(self, z: Value) -> Value:
        end = (PIECES - 1) * PIECE_WIDTH
        near = self.where(z > end, end, z)
        shifted = self.code.lanewise("fmuladd", near, 1 / PIECE_WIDTH, ROUNDER)
        offset = self.code.lanewise("fmuladd", shifted - ROUNDER, -PIECE_WIDTH, near)
        tables = zip(*map(_tail_piece, range(PIECES - 1)), strict=True)
        return _horner(offset, [self._look_up([*each, 0], shifted.view(I32)) for each in tables])

    def _look_up(self, entries: list[float], index: Value) -> Value:
        """Only the low bits of `index` count. It is one register, or two."""
        table = self.code.constant(Vector(F32, PIECES), entries)
        first, *second = (
            self.code.call("llvm.x86.avx512.permvar.sf.512", table.type, table, index.pick(lanes))
            for lanes in np.arange(index.lanes).reshape(-1, PIECES).tolist()
        )
        return first.pick(range(index.lanes), *second)


def math_for(x: Value) -> Math:
    if x.element != F32:
        return Math(x.code)
    return TableMath(x.code) if ISA.name == "avx512" else SingleMath(x.code)
