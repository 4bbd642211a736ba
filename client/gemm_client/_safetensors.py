"""The safetensors format, without copies: 8 bytes of length, a JSON header, then the data.

The safetensors library would copy every tensor, and its NumPy binding lacks bfloat16.
"""

import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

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
}
OPERAND_CODES = frozenset(DTYPES)
DTYPES |= {  # These can only be stored.
    "BOOL": np.dtype("?"),
    "U16": np.dtype("<u2"),
    "U32": np.dtype("<u4"),
    "U64": np.dtype("<u8"),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
PACKED_CODES = ("F4", "F6_E2M3", "F6_E3M2")
CODES = {each: code for code, dtype in DTYPES.items() for each in (dtype, dtype.newbyteorder())}


class PackedError(ValueError):
    pass


def encode(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> list[memoryview]:
    """The header, then each tensor's bytes. Only arrays not in row-major order are copied."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    data = []
    end = 0
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        code = CODES[array.dtype]
        begin, end = end, end + array.nbytes
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": (begin, end)}
        data.append(np.ascontiguousarray(array, DTYPES[code]).ravel().view(np.uint8).data)
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return [memoryview(len(text).to_bytes(8, "little") + text), *data]


def decode(body: memoryview) -> dict[str, Array]:
    """Views of the tensors in `body`."""
    start = 8 + int.from_bytes(body[:8], "little")
    tensors = {}
    try:
        for name, entry in json.loads(str(body[8:start], "utf-8")).items():
            if name != "__metadata__":
                if entry["dtype"] in PACKED_CODES:
                    raise PackedError(f"no NumPy array can hold packed {entry['dtype']} values")
                begin, end = entry["data_offsets"]
                flat = np.frombuffer(body[start + begin : start + end], DTYPES[entry["dtype"]])
                tensors[name] = flat.reshape(entry["shape"])
    except PackedError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError("not safetensors of the service's dtypes") from error
    return tensors
