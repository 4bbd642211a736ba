"""Traces the table of activations into OpenCL C."""

import math
from collections.abc import Callable
from functools import cache
from typing import cast

from engines.ops.activations import ACTIVATIONS, Math, tail_exponent


def _text(value: "Expression | float") -> str:
    return value.text if isinstance(value, Expression) else f"(real4)(REAL({float(value)!r}))"


def _operator(form: str) -> Callable[["Expression", "Expression | float"], "Expression"]:
    return lambda self, other: Expression(form.format(self.text, _text(other)))


class Expression:
    """The source of a vector of four reals."""

    def __init__(self, text: str) -> None:
        self.text = text

    __add__, __radd__ = _operator("({0} + {1})"), _operator("({1} + {0})")
    __sub__, __rsub__ = _operator("({0} - {1})"), _operator("({1} - {0})")
    __mul__, __rmul__ = _operator("({0} * {1})"), _operator("({1} * {0})")
    __truediv__, __rtruediv__ = _operator("({0} / {1})"), _operator("({1} / {0})")
    __lt__, __gt__ = _operator("({0} < {1})"), _operator("({0} > {1})")

    def __neg__(self) -> "Expression":
        return Expression(f"(-{self.text})")


class _Builtins:
    """OpenCL names its functions as `Math` does, but for `abs` and `where`."""

    def where(self, condition: Expression, then: Expression, otherwise: Expression) -> Expression:
        return Expression(f"select({_text(otherwise)}, {_text(then)}, {condition.text})")

    def __getattr__(self, name: str) -> Callable[[Expression], Expression]:
        return lambda x: Expression(f"{'fabs' if name == 'abs' else name}({x.text})")


def _normal_cdf() -> str:
    """In float32 it is the CPU's polynomial, since NVIDIA's `erfc` takes fifteen times as long."""
    z, x = Expression("z"), Expression("x")
    exponent: Expression | float
    *lower, exponent = tail_exponent()
    for coefficient in reversed(lower):
        exponent = z * exponent + coefficient
    return f"""INLINE real4 normal_cdf(const real4 x) {{
#if STORED == FLOAT64
  return erfc({(x * -math.sqrt(0.5)).text}) / 2;
#else
  // Past the range that it was fitted on, the polynomial only falls.
  const real4 z = fabs(x), tail = powers_of_two({_text(exponent)});
  return select(1 - tail, tail, x < 0);
#endif
}}
"""


@cache
def activation_source() -> str:
    """`activate`, which switches on an activation's place in the table."""
    arguments = cast(Math, _Builtins()), Expression("x"), Expression("a"), Expression("b")
    cases = "".join(
        f"    case {code}: return {function.formula(*arguments).text};\n"
        for code, function in enumerate(ACTIVATIONS.values())
    )
    return (
        f"#if ACTIVATED\n{_normal_cdf()}"
        "INLINE real4 activate(const int function, const real4 x, const real4 a, const real4 b) {\n"
        f"  switch (function) {{\n{cases}  }}\n  return x;\n}}\n"
        "#endif\n"
    )
