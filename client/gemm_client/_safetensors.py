"""The safetensors format, without copies: 8 bytes of length, a JSON header, then the data.

The safetensors library would copy every tensor, and its NumPy binding lacks bfloat16.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Parts = list[bytes | memoryview]

COPIED_BYTES = 16 << 10  # Up to here, a copy is quicker to make than a view.
REMEMBERED_HEADERS = 256
ALIGNMENT = 64  # A cache line, and the widest vector that a kernel loads.

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U8": np.dtype("u1"),
    "I8": np.dtype("i1"),
    "I16": np.dtype("<i2"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "C64": np.dtype("<c8"),
    "BOOL": np.dtype("?"),
    "U16": np.dtype("<u2"),
    "U32": np.dtype("<u4"),
    "U64": np.dtype("<u8"),
    "C128": np.dtype("<c16"),  # This code is the service's own.
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
OPERAND_CODES = frozenset(DTYPES)
DTYPES |= {  # These can only be stored.
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
PACKED_CODES = ("F4", "F6_E2M3", "F6_E3M2")
CODES = {each: code for code, dtype in DTYPES.items() for each in (dtype, dtype.newbyteorder())}


class PackedError(ValueError):
    pass


def encode(tensors: Mapping[str, Array], request: str = "") -> Parts:
    """The header, then each tensor's bytes. Only small or reordered arrays are copied."""
    header, order = _header(request, *[(name, x.dtype, x.shape) for name, x in tensors.items()])
    return [header, *[_bytes_of(tensors[name], dtype) for name, dtype in order]]


def _bytes_of(array: Array, dtype: np.dtype[Any]) -> bytes | memoryview:
    if array.nbytes <= COPIED_BYTES and array.dtype == dtype:
        return array.tobytes()
    return np.ascontiguousarray(array, dtype).ravel().view(np.uint8).data


@lru_cache(REMEMBERED_HEADERS)
def _header(
    request: str, *tensors: tuple[str, np.dtype[Any], tuple[int, ...]]
) -> tuple[bytes, list[tuple[str, np.dtype[Any]]]]:
    """With the order in which the tensors follow it, and the dtypes that they travel in."""
    header: dict[str, Any] = {"__metadata__": {"request": request}} if request else {}
    order, end = [], 0
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    for name, dtype, shape in sorted(tensors, key=lambda each: -each[1].itemsize):
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (begin, end)}
        order.append((name, DTYPES[CODES[dtype]]))
    return head_of(header), order


def head_of(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def decode(body: memoryview) -> dict[str, Array]:
    """Views of the tensors in `body`."""
    start = 8 + int.from_bytes(body[:8], "little")
    try:
        return {
            name: np.ndarray(shape, dtype, body, start + begin)
            for name, shape, dtype, begin in _entries(bytes(body[8:start]))
        }
    except PackedError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError("not safetensors of the service's dtypes") from error


@lru_cache(REMEMBERED_HEADERS)
def _entries(header: bytes) -> list[tuple[str, tuple[int, ...], np.dtype[Any], int]]:
    entries = []
    for name, entry in json.loads(header).items():
        if name != "__metadata__":
            if entry["dtype"] in PACKED_CODES:
                raise PackedError(f"no NumPy array can hold packed {entry['dtype']} values")
            shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
            begin, end = entry["data_offsets"]
            if (
                begin < 0
                or min(shape, default=0) < 0
                or end - begin != math.prod(shape) * dtype.itemsize
            ):
                raise ValueError(f"the offsets of {name} do not fit its shape")
            entries.append((name, shape, dtype, begin))
    return entries
