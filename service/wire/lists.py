"""From the nested lists of a JSON document to an array, refusing what NumPy would guess at."""

import math
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from engines.ops.dtypes import ALL_DTYPES, FLOAT8, Array, DType
from engines.ops.promotion import promoted
from engines.ops.request import Shape
from engines.ops.rules import MAX_RANK
from service.errors import invalid, show

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
PAIRS = {"dtype", "data"}
SLICE = 32 << 10  # Values converted in one call. Other threads get the GIL between calls.


def to_array(data: Any, dtype_name: str, field: str, shape: Shape | None = None) -> Array:
    """`shape`, if given, must be that of `data`, unless `data` is flat or empty."""
    dtype = ALL_DTYPES[dtype_name]
    values, nesting = _flatten(data, field)
    found = nesting
    if dtype.kind == "complex" and values:
        if nesting[-1:] != (2,):
            message = f"{field} has shape {list(nesting)}; write complex numbers as [re, im] pairs"
            raise invalid("field.value", field, message)
        found = nesting[:-1]

    real = ALL_DTYPES[dtype.real]
    flat = np.empty(len(values), real.numpy)
    for start in range(0, len(values), SLICE):
        part = values[start : start + SLICE]
        if (array := converted(part, real)) is None:
            _refuse(part, start, nesting, real, field)
        flat[start : start + SLICE] = array
    return _reshape(flat.view(dtype.numpy), found, found if shape is None else shape, field)


def is_bare(value: Any) -> bool:
    """Whether its dtype comes from what it meets. `complex` says only that it is pairs."""
    return not isinstance(value, dict) or (value.get("dtype") == "complex" and {*value} == PAIRS)


def bare_array(data: Any, dtype_name: str, field: str) -> Array:
    """Values that name no dtype are real, or a matrix of two columns might be taken for pairs."""
    if isinstance(data, dict):
        is_whole = ALL_DTYPES[dtype_name].is_whole
        wanted = "complex128" if is_whole else promoted(dtype_name, "complex64")
        return to_array(data["data"], wanted, f"{field}.data")
    dtype = ALL_DTYPES[dtype_name]
    return to_array(data, dtype.real, field).astype(dtype.numpy, copy=False)


def _flatten(data: Any, field: str) -> tuple[list[Any], Shape]:
    level: list[Any] = [data]
    shape: Shape = ()
    while level and type(level[0]) is list:
        if len(shape) > MAX_RANK:  # One more is for complex pairs.
            raise invalid("shape.too_large", field, f"{field} has more than {MAX_RANK} axes")
        length = len(level[0])
        values: list[Any] = []
        for index, row in enumerate(level):
            if type(row) is not list or len(row) != length:
                seen = f"has length {len(row)}" if type(row) is list else f"is {show(row)}"
                message = (
                    f"{_place(field, index, shape)} {seen} but {_place(field, 0, shape)} "
                    f"has length {length}; lists along an axis must be equally long"
                )
                raise invalid("field.value", field, message)
            values += row
        level, shape = values, (*shape, length)
    return level, shape


def converted(values: list[Any], dtype: DType) -> Array | None:
    """Return None if any value is not one of the dtype."""
    types = set(map(type, values))
    if dtype.kind == "bool":
        is_truth = types <= {bool, int} and set(values) <= {0, 1}
        return np.array(values, bool) if is_truth else None
    try:
        if dtype.kind == "integer":
            if types != {int}:
                values = [int(x) if type(x) is float and x.is_integer() else x for x in values]
                types = set(map(type, values))
            return np.array(values, dtype.numpy) if types == {int} else None
        if str in types:
            values = [NON_FINITE.get(x, x) if type(x) is str else x for x in values]
            types = set(map(type, values))
        return narrowed(np.array(values, np.float64), dtype) if types <= {int, float} else None
    except OverflowError:
        return None


def narrowed(wide: Array, dtype: DType) -> Array | None:
    """From float64 or int64. None if a value does not fit."""
    if wide.dtype == dtype.numpy:
        return wide
    if dtype.is_whole:
        least, most = (0, 1) if dtype.kind == "bool" else dtype.limits
        return wide.astype(dtype.numpy) if least <= wide.min() <= wide.max() <= most else None
    with np.errstate(over="ignore", invalid="ignore"):
        source = _round_to_odd(wide) if dtype.name in ("bfloat16", *FLOAT8) else wide
        narrow = source.astype(dtype.numpy)
        if np.isfinite(narrow).all():
            return narrow
        # float8_e4m3fn has no infinity, and overflows to NaN.
        overflowed = (np.isinf(narrow) != np.isinf(wide)).any()
        overflowed |= (np.isnan(narrow) > np.isnan(wide)).any()
    return None if overflowed else narrow


def _round_to_odd(wide: Array) -> Array:
    """To float32, with a sticky last bit: rounding that again is as good as rounding once."""
    narrow = wide.astype(np.float32)
    inexact, grew = narrow != wide, np.abs(narrow) > np.abs(wide)
    rounded: Array = ((narrow.view(np.uint32) - grew) | inexact).view(np.float32)
    return rounded


def _refuse(values: list[Any], start: int, shape: Shape, dtype: DType, field: str) -> NoReturn:
    while len(values) > 1:  # Halve towards the first bad value.
        half = len(values) // 2
        if converted(values[:half], dtype) is None:
            values = values[:half]
        else:
            values, start = values[half:], start + half
    if dtype.kind == "bool":
        wanted = "true and false"
    elif dtype.kind == "integer":
        wanted = "whole numbers from {} to {}".format(*dtype.limits)
    else:
        greatest = float(ml_dtypes.finfo(dtype.numpy).max)
        wanted = f'numbers up to ±{greatest:.5g}, "NaN", "Infinity" and "-Infinity"'
        if dtype.name == "float8_e4m3fn":
            wanted = f'numbers up to ±{greatest:.5g} and "NaN"'
    message = f"{_place(field, start, shape)} is {show(values[0])}; {dtype.name} takes {wanted}"
    raise invalid("field.value", field, message)


def _reshape(flat: Array, found: Shape, shape: Shape, field: str) -> Array:
    if math.prod(shape) != flat.size or (found != shape and len(found) > 1 and flat.size):
        message = (
            f"{field} has shape {list(found)}, but the shape given is {list(shape)}; "
            f"nest it that way, or give a flat list of {math.prod(shape)} values"
        )
        raise invalid("field.value", field, message)
    try:
        return flat.reshape(shape)
    except ValueError:
        message = f"no array can have the shape {list(shape)}, even an empty one"
        raise invalid("shape.too_large", field, message) from None


def _place(field: str, index: int, shape: Shape) -> str:
    return field + "".join(f"[{each}]" for each in np.unravel_index(index, shape))
