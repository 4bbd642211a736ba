"""One operation as validation sees it."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol, Self

import numpy as np

from engines.ops.configs import Config
from engines.ops.dtypes import ALL_DTYPES, Array, name_of
from engines.ops.quantized import FormatName

Shape = tuple[int, ...]
Arrays = Mapping[str, Array]


class TensorSpec(NamedTuple):
    dtype: str
    shape: Shape
    column_major: bool = False  # A Fortran-ordered matrix, which can be read as its transpose.
    stored: bool = False
    quantize: FormatName | None = None
    forms: frozenset[Hashable] = frozenset()  # Keys of the packed and device forms that exist.
    runs: tuple[int, ...] = ()  # The rows of each segment, if it is stored.
    patches: tuple[int, ...] | None = None  # Likewise of each patch, if any row has been edited.

    @classmethod
    def of(cls, operand: "Array | TensorSpec | Described") -> "TensorSpec":
        if isinstance(operand, np.ndarray):
            return cls(
                name_of(operand.dtype), operand.shape, operand.ndim == 2 and operand.flags.fnc
            )
        return operand if isinstance(operand, TensorSpec) else operand.spec

    @property
    def is_edited(self) -> bool:
        return self.patches is not None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ALL_DTYPES[self.dtype].size


Specs = tuple[tuple[str, TensorSpec], ...]


class Described(Protocol):
    @property
    def spec(self) -> TensorSpec: ...


class Request(NamedTuple):
    """A config with the dtypes and shapes of its operands. It holds no data."""

    config: Config
    specs: Specs

    @classmethod
    def of(cls, config: Config, operands: Mapping[str, Array | TensorSpec | Described]) -> Self:
        return cls(
            config, tuple((name, TensorSpec.of(operands[name])) for name in sorted(operands))
        )

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return dict(self.specs)
