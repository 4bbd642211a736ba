"""How dtypes meet: in what a result comes, and in what its sums are kept."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from engines.ops.dtypes import DTYPES, FLOAT8
from engines.ops.rules import Violation, one_of
from engines.ops.scalars import is_whole

KINDS = "bool", "integer", "float", "complex"  # Each holds the values of those before it.


@cache
def promoted(*dtypes: str) -> str:
    """As `numpy.result_type`. Neither of the 16-bit floats holds the other."""
    common = np.result_type(*["float16" if x == "bfloat16" else x for x in dtypes]).name
    if common == "float16" and "bfloat16" in dtypes:
        return "float32" if "float16" in dtypes else "bfloat16"
    return common


class Typing(NamedTuple):
    usual: str  # The result's dtype, unless the request names another.
    out: str
    sums: str

    def check(self, code: str) -> Iterator[Violation]:
        least = KINDS.index(DTYPES[self.usual].kind)
        if KINDS.index(DTYPES[self.out].kind) < least:
            able = [name for name, dtype in DTYPES.items() if dtype.kind == KINDS[least]]
            message = f"out.dtype is {self.out}, but the result is {self.usual}; use {one_of(able)}"
            yield Violation(code, "out.dtype", message)


def typing_of(
    operands: Collection[str], addends: Collection[str], factors: Collection[complex],
    needs_reals: bool, out: str | None,
) -> Typing:  # fmt: skip
    """The `operands` decide the result. The rest change it only if they are of a later kind."""
    usual, common = promoted(*operands), promoted(*operands, *addends)
    if DTYPES[usual].is_whole:
        usual = common
    if DTYPES[usual].is_whole and (needs_reals or not all(map(is_whole, factors))):
        usual = "float64"
    elif usual == "bool" and any(each != 1 for each in factors):
        usual = "int64"
    if DTYPES[common].kind == "complex" or any(each.imag for each in factors):
        usual = promoted(usual, "complex64")
    if DTYPES[out := out or usual].is_whole:  # Sums that wrap agree in their low bits.
        return Typing(usual, out, "uint64" if DTYPES[out].size == 8 else "uint32")
    return Typing(usual, out, promoted("float32", common, out))


def check_known(name: str, dtype: str, code: str) -> Iterator[Violation]:
    if dtype not in DTYPES:
        takers = "only a and b of gemm may be" if dtype in FLOAT8 else "no operation takes"
        message = f"{name} is {dtype}, which {takers}; convert it to float32 or float64"
        yield Violation(code, name, message)
