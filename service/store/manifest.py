"""One version of a tensor: its type, its shape and the segments that hold its rows."""

import math
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from service.errors import HttpError
from service.store import names
from service.store.elements import ELEMENTS, Spec

FORMAT = 1
FILE = "manifest.json"

_Count = Annotated[int, Field(ge=0)]
_Token = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


def new_token() -> str:
    return secrets.token_hex(8)


def damaged(name: str, file: str, reason: str) -> HttpError:
    message = (
        f"the tensor {name} is damaged: tensors/{names.stem(name)}/{file} {reason}; "
        "restore the file, store the tensor again or delete it"
    )
    return HttpError("tensor.damaged", message)


class Run(BaseModel, frozen=True):
    """The rows in one segment. A scalar counts as one row."""

    id: _Token
    rows: _Count

    @property
    def file(self) -> str:
        return f"{self.id}.segment"


class _Versioned(BaseModel, frozen=True):
    format: int


class Manifest(_Versioned, frozen=True):
    name: str
    etag: _Token
    dtype: Literal[tuple(ELEMENTS)]  # type: ignore[valid-type]
    shape: tuple[_Count, ...]
    segments: tuple[Run, ...] = Field(min_length=1)

    @classmethod
    def new(cls, name: str, spec: Spec, segments: tuple[Run, ...]) -> Self:
        return cls(format=FORMAT, name=name, etag=new_token(), segments=segments, **spec._asdict())

    @classmethod
    def parse(cls, name: str, text: bytes) -> Self:
        try:
            if (version := _Versioned.model_validate_json(text).format) > FORMAT:
                message = (
                    f"the tensor {name} has format {version}, and this server reads {FORMAT}; "
                    "use the newer gemm-service that wrote it"
                )
                raise HttpError("tensor.format", message)
            manifest = cls.model_validate_json(text)
        except ValidationError as error:
            raise damaged(name, FILE, f"is no manifest ({error.errors()[0]['msg']})") from None
        if manifest.name != name:
            raise damaged(name, FILE, "is that of another tensor")
        return manifest

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if not self.spec.is_possible:
            raise ValueError("no tensor has its shape")
        if sum(run.rows for run in self.segments) != math.prod(self.shape[:1]):
            raise ValueError("its segments do not add up to its shape")
        return self

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def spec_of(self, run: Run) -> Spec:
        return Spec(self.dtype, self.shape and (run.rows, *self.shape[1:]))

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype,
            "shape": list(self.shape),
            "bytes": self.spec.nbytes,
            "etag": self.etag,
        }
