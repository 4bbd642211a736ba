"""Weights in each narrow format, as a checkpoint would have them."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from engines.operands.shelf import Segment
from engines.operands.tensors import Stored
from engines.ops.configs import Block
from engines.ops.dtypes import Array
from engines.ops.quantized import FormatName


class Weights(NamedTuple):
    operands: dict[str, Stored]  # `b`, with its scale and zero point.
    block: Block | None = None


def _stored(array: Array, quantize: FormatName | None = None) -> Stored:
    return Stored(array.shape, (Segment(np.ascontiguousarray(array)),), quantize)


def narrowed(x: Array, dtype: str, block: Block) -> dict[str, Array]:
    """Values, and what spreads each block over their range, by the suffixes of their names."""
    extents = [(length, min(side, length)) for length, side in zip(x.shape, block, strict=True)]

    def of_blocks(reduce: np.ufunc, y: Array) -> Array:
        for axis, (length, side) in enumerate(extents):
            y = reduce.reduceat(y, range(0, length, side), axis)
        return y

    def of_each(y: Array) -> Array:
        return y[np.ix_(*(np.arange(length) // side for length, side in extents))]

    low, high = of_blocks(np.minimum, x).clip(max=0), of_blocks(np.maximum, x).clip(min=1e-30)
    if dtype == "uint8":
        scale = (high - low) / 255
        zero_point = np.rint(-low / scale)
        values = (np.rint(x / of_each(scale)) + of_each(zero_point)).clip(0, 255)
        return {"": values.astype(dtype), "_scale": scale, "_zero_point": zero_point.astype(dtype)}
    scale = np.maximum(high, -low) / (127 if dtype == "int8" else float(ml_dtypes.finfo(dtype).max))
    values = x / of_each(scale)
    return {"": (np.rint(values) if dtype == "int8" else values).astype(dtype), "_scale": scale}


def _scaled(dtype: str, block: Block) -> Callable[[Array], Weights]:
    return lambda x: Weights(
        {f"b{suffix}": _stored(part) for suffix, part in narrowed(x, dtype, block).items()}, block
    )


ALL = 2**31 - 1
FORMATS: dict[str, Callable[[Array], Weights]] = {  # Each takes a float32 matrix [K, N].
    "float32": lambda x: Weights({"b": _stored(x)}),
    "float16": lambda x: Weights({"b": _stored(x.astype("float16"))}),
    "bfloat16": lambda x: Weights({"b": _stored(x.astype("bfloat16"))}),
    "quantize int8": lambda x: Weights({"b": _stored(x, "int8")}),
    "quantize int4": lambda x: Weights({"b": _stored(x, "int4")}),
    "int8 by tensor": _scaled("int8", (ALL, ALL)),
    "int8 by column": _scaled("int8", (ALL, 1)),
    "uint8 by 128 × 1": _scaled("uint8", (128, 1)),
    "e4m3 by column": _scaled("float8_e4m3fn", (ALL, 1)),
    "e4m3 by 128 × 128": _scaled("float8_e4m3fn", (128, 128)),
    "e5m2 by column": _scaled("float8_e5m2", (ALL, 1)),
}
