"""The table of element types."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np

from engines.memo import lazy

Array = np.ndarray[Any, np.dtype[Any]]

DTypeName = Literal[
    "float64", "float32", "float16", "bfloat16",
    "uint8", "int8", "int16", "int32", "int64", "complex64",
    "bool", "uint16", "uint32", "uint64", "complex128",
]  # fmt: skip
Float8Name = Literal["float8_e4m3fn", "float8_e5m2"]
AnyDTypeName = Literal[DTypeName, Float8Name]


@dataclass(frozen=True)
class DType:
    name: str
    numpy: np.dtype[Any]
    kind: Literal["float", "integer", "complex", "bool"]
    # What sums of its products are kept in: int32 where they are exact, unsigned where they wrap.
    accumulator: str
    datatype: str | None  # Its name in the Open Inference Protocol.

    @lazy
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def lanes(self) -> int:
        """The real numbers in an element."""
        return 2 if self.kind == "complex" else 1

    @property
    def is_whole(self) -> bool:
        return self.kind in ("integer", "bool")

    @property
    def real(self) -> str:
        """The dtype of a lane."""
        return f"float{4 * self.size}" if self.kind == "complex" else self.name

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", np.dtype(np.float64), "float", "float64", "FP64"),
        DType("float32", np.dtype(np.float32), "float", "float32", "FP32"),
        DType("float16", np.dtype(np.float16), "float", "float32", "FP16"),
        DType("bfloat16", np.dtype(ml_dtypes.bfloat16), "float", "float32", "BF16"),
        DType("uint8", np.dtype(np.uint8), "integer", "int32", "UINT8"),
        DType("int8", np.dtype(np.int8), "integer", "int32", "INT8"),
        DType("int16", np.dtype(np.int16), "integer", "int32", "INT16"),
        DType("int32", np.dtype(np.int32), "integer", "int32", "INT32"),
        DType("int64", np.dtype(np.int64), "integer", "int64", "INT64"),
        DType("complex64", np.dtype(np.complex64), "complex", "complex64", None),
        DType("bool", np.dtype(np.bool_), "bool", "bool", "BOOL"),
        DType("uint16", np.dtype(np.uint16), "integer", "uint32", "UINT16"),
        DType("uint32", np.dtype(np.uint32), "integer", "uint32", "UINT32"),
        DType("uint64", np.dtype(np.uint64), "integer", "uint64", "UINT64"),
        DType("complex128", np.dtype(np.complex128), "complex", "complex128", None),
    )
}
assert tuple(DTYPES) == get_args(DTypeName)

# These are only the values of scaled operands. No sum or result is of them.
FLOAT8 = {
    name: DType(name, np.dtype(getattr(ml_dtypes, name)), "float", "float32", None)
    for name in get_args(Float8Name)
}
ALL_DTYPES = DTYPES | FLOAT8

FLOATS = tuple(name for name, dtype in DTYPES.items() if dtype.kind == "float")
HALVES = "float16", "bfloat16"
COMPLEX = "complex64", "complex128"
DOUBLES = "float64", "complex128"

_NAMES = {dtype.numpy: name for name, dtype in ALL_DTYPES.items()}


def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy's name for any dtype. `dtype.name` takes microseconds, so ours are looked up."""
    return _NAMES.get(dtype) or dtype.name
