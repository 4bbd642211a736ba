"""A request as validation sees it, and what validation makes of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from engines.ops.configs import Config
from engines.ops.dtypes import DTYPES, Array, name_of

Shape = tuple[int, ...]
Arrays = Mapping[str, Array]
Binder = Callable[[Arrays], dict[str, Array]]


class TensorSpec(NamedTuple):
    dtype: str
    shape: Shape
    column_major: bool = False  # A Fortran-ordered matrix, which can be read as its transpose.

    @classmethod
    def of(cls, array: Array) -> Self:
        column_major = array.ndim == 2 and array.flags.fnc
        return cls(name_of(array.dtype), array.shape, column_major)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size


@dataclass(frozen=True)
class Request:
    """A config with the dtypes and shapes of its operands. It holds no data."""

    config: Config
    specs: tuple[tuple[str, TensorSpec], ...]

    @classmethod
    def of(cls, config: Config, operands: Mapping[str, Array | TensorSpec]) -> Self:
        specs = (
            (name, each if isinstance(each, TensorSpec) else TensorSpec.of(each))
            for name, each in operands.items()
        )
        return cls(config, tuple(sorted(specs)))

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return dict(self.specs)
