"""The table of multiply-add instructions that tiles are built from.

A *word* is what one lane of an instruction consumes from each operand: `depth` neighbours along K,
in the packed dtype. It is as large as a sum. A *step* is one word along K.
"""

from dataclasses import dataclass

from llvmlite import ir

from engines.cpu.code import I16, I32, Value, Vector
from engines.cpu.elements import STORAGE
from engines.cpu.machine import ISA
from engines.ops.dtypes import DTYPES


@dataclass(frozen=True)
class Arithmetic:
    name: str
    a: str  # The packed dtypes.
    b: str
    accumulator: str

    @property
    def word_bytes(self) -> int:
        return DTYPES[self.accumulator].size

    @property
    def depth(self) -> int:
        return self.word_bytes // DTYPES[self.a].size

    @property
    def words_per_vector(self) -> int:
        return ISA.vector_bytes // self.word_bytes

    @property
    def panel_columns(self) -> int:
        return ISA.tile_vectors * self.words_per_vector

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        """All three are vectors of the accumulator's storage type."""
        code = total.code
        if self.name == "bfloat16":
            pairs = (x.view(I16).cast("bitcast", _BFloat()) for x in (a, b))
            return code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)
        if self.name == "int8":
            unsigned, signed = (a, b) if self.a == "uint8" else (b, a)
            name = f"llvm.x86.avx512.vpdpbusd.{8 * ISA.vector_bytes}"
            return code.call(name, total.type, total, unsigned, signed)
        if self.name == "int16":
            # LLVM folds this into pmaddwd or smull. The faster pmaddubsw would saturate.
            terms = a.view(I16).to(I32) * b.view(I16).to(I32)
            even, odd = (terms.pick(range(first, terms.lanes, 2)) for first in (0, 1))
            return total + (even + odd)
        return code.lanewise("fmuladd", a, b, total)

    @property
    def vector(self) -> Vector:
        lanes = self.words_per_vector * (2 if self.accumulator == "complex64" else 1)
        return Vector(STORAGE[self.accumulator], lanes)


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for this type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


HAS_VNNI = "avx512vnni" in ISA if ISA.name == "avx512" else ISA.name == "avx2" and "avxvnni" in ISA
HAS_BFLOAT16 = ISA.name == "avx512" and "avx512bf16" in ISA


def arithmetic_for(dtype: str) -> Arithmetic:
    """The fastest exact way to multiply an A of this dtype."""
    accumulator = DTYPES[dtype].accumulator
    if accumulator == "int32" and HAS_VNNI:
        # The instruction takes one operand of each sign. B is shifted to suit, as it is packed.
        return Arithmetic("int8", dtype, "int8" if dtype == "uint8" else "uint8", accumulator)
    if accumulator == "int32":
        return Arithmetic("int16", "int16", "int16", accumulator)
    if dtype == "bfloat16" and HAS_BFLOAT16:
        return Arithmetic(dtype, dtype, dtype, accumulator)
    return Arithmetic(accumulator, accumulator, accumulator, accumulator)


def packing_shift(source: str, packed: str) -> int:
    """What packing adds to every value, to move it into the other sign's range."""
    return {("uint8", "int8"): -128, ("int8", "uint8"): 128}.get((source, packed), 0)
