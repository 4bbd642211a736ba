"""What may stand where an array does."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import ArrayLike, DTypeLike

Op = Literal["gemm", "gemmlowp", "mul", "add", "search", "normalize", "softmax", "take", "view"]
ELEMENTWISE = ("mul", "add")


class Spec(NamedTuple):
    """Stands for an operand in `validate`, `estimate` and `benchmark`, which need no data."""

    dtype: DTypeLike
    shape: Sequence[int]


@dataclass(frozen=True)
class Tensor:
    """A stored tensor. `etag` pins its version, and `quantize` narrows it as the `b` of gemm."""

    name: str
    _: KW_ONLY
    etag: str | None = None
    quantize: Literal["int8", "int4"] | None = None


@dataclass(frozen=True, eq=False)
class Scaled:
    """An int8, uint8 or fp8 `a` or `b` of gemm, which stands for `(values − zero_point) · scale`.

    The scale and the zero point broadcast against the values, or have an entry for each `block`
    of so many rows and columns.
    """

    values: "ArrayLike | Tensor | Step | Spec"
    scale: "ArrayLike | Tensor | Step | Spec"
    zero_point: "ArrayLike | Tensor | Step | Spec | None" = None
    _: KW_ONLY
    block: Sequence[int] | None = None


@dataclass(frozen=True)
class Verbatim:
    """An operand from a document of the HTTP API, which keeps the meaning that it has there."""

    json: Any


Operand = ArrayLike | Tensor | Scaled


class Step:
    """One operation of a chain. As an operand of a later step, it stands for its result."""

    def __init__(self, id: str, op: Op, a: Any, b: Any = None, **options: Any) -> None:
        self.id = id
        self.fields = {"op": op, "a": a, "b": b, **options}

    @property
    def values(self) -> dict[str, str]:
        """Of a search, or with `top_k`, this and `indices` are the operands that the step gives."""
        return {"step": f"{self.id}.values"}

    @property
    def indices(self) -> dict[str, str]:
        return {"step": f"{self.id}.indices"}
