"""Arm's instructions that LLVM would not find by itself. Operands are vectors of 16 bytes."""

from engines.cpu.jit.code import I8, I16, I32, BFloat, Value, Vector


def dot(total: Value, a: Value, b: Value, dtype: str) -> Value:
    """Each int32 gains the four products of its bytes, which all have that dtype."""
    name = f"llvm.aarch64.neon.{'udot' if dtype == 'uint8' else 'sdot'}.v4i32.v16i8"
    return total.code.call(name, total.type, total, b.view(I8), a.view(I8))


def mmla(total: Value, a: Value, b: Value, dtype: str) -> Value:
    """The 2 × 2 sums gain A @ Bᵀ, where each half of `a` and of `b` is a row.

    `dtype` is A's. B is bfloat16 if that is, and otherwise int8.
    """
    if dtype == "bfloat16":
        halves = (x.view(I16).cast("bitcast", BFloat()) for x in (a, b))
        return total.code.call("llvm.aarch64.neon.bfmmla", total.type, total, *halves)
    name = f"llvm.aarch64.neon.{'usmmla' if dtype == 'uint8' else 'smmla'}.v4i32.v16i8"
    return total.code.call(name, total.type, total, a.view(I8), b.view(I8))


def wide_products(a: Value, b: Value) -> tuple[Value, Value]:
    """Of the low and of the high int16 lanes. LLVM fuses each with its addition, as `smlal`."""
    low, high = (
        a.code.call("llvm.aarch64.neon.smull.v4i32", Vector(I32, 4), a.pick(half), b.pick(half))
        for half in (range(4), range(4, 8))
    )
    return low, high
