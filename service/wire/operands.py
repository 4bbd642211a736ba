"""The ways in which a document gives its operands."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field

from engines.errors import InvalidRequestError
from engines.ops.configs import Block, Frozen
from engines.ops.dtypes import DTYPES, AnyDTypeName, Array
from engines.ops.graph import Source
from engines.ops.operation import SCALE_PARTS, Lender, Operation
from engines.ops.request import TensorSpec
from engines.ops.rules import Violation
from service.errors import invalid
from service.wire import fields, lists
from service.wire.sources import Sources


class TypedOperand(Frozen):
    """Without `data` this is a description, which serves validate, estimate and benchmark."""

    dtype: AnyDTypeName
    shape: tuple[Annotated[int, Field(strict=True, ge=0, lt=2**63)], ...] | None = Field(
        default=None, max_length=64, fail_fast=True
    )
    """Needed only where `data` is flat, empty or absent."""
    data: Any = None
    """Nested or flat lists of numbers. A complex number is `[re, im]`."""


class ComplexValues(Frozen):
    """Pairs of `[re, im]`, as wide as bare values would be in their place."""

    dtype: Literal["complex"]
    data: Any


class Scaled(Frozen):
    """With these, `a` or `b` of gemm stands for `(values − zero_point) · scale`."""

    scale: Any = None
    """An operand that broadcasts to the values as they are stored, or has one for each block."""
    zero_point: Any = None
    """Likewise."""
    block: Block | None = None
    """The rows and columns that share a scale. The last blocks may be short."""


class Operands:
    """Takes an operation's operands out of its document, and collects what is wrong with them."""

    def __init__(
        self, operation: Operation, document: dict[str, Any], sources: Sources,
        implied: Iterable[str],
    ) -> None:  # fmt: skip
        """An operand in `implied` that the document leaves out is the attachment of its name."""
        self.found: dict[str, Source] = {}
        self.blocks: dict[str, Block] = {}  # As fields of the config.
        self.violations: list[Violation] = []
        self._operation, self._document, self._sources = operation, document.copy(), sources

        given = {name: document.pop(name) for name in operation.operands if name in document}
        for name in operation.tensor_fields:
            if isinstance(document.get(name), dict):
                given[name] = document.pop(name)
        for name in implied:
            if name in sources.attachments and name not in given and name not in document:
                self.found[name] = sources.attached(name)
        for name in operation.scalable:
            given |= self._take_scales(name, given.get(name))
        # Bare lists come last, as they take their dtype from the others.
        for name in sorted(given, key=lambda name: lists.is_bare(given[name])):
            try:
                self.found[name] = self._read(name, given[name])
            except InvalidRequestError as error:
                self.violations += error.violations
        for name in operation.required:
            if name not in given and name not in self.found:
                message = f"{operation.name} needs {name}, in the document or as an attached tensor"
                self.violations.append(Violation("field.missing", name, message))

    def _take_scales(self, name: str, value: Any) -> dict[str, Any]:
        """The operand without them, and they as operands of their own."""
        if not (isinstance(value, dict) and value.keys() & Scaled.model_fields.keys()):
            return {}
        rest = dict(value)
        own = {key: rest.pop(key) for key in Scaled.model_fields if key in rest}
        try:
            if block := fields.validate(Scaled, own, name).block:
                self.blocks[f"{name}_block"] = block
        except InvalidRequestError as error:
            self.violations += error.violations
        return {name: rest} | {f"{name}_{x}": own[x] for x in SCALE_PARTS if x in own}

    def _read(self, name: str, value: Any) -> Source:
        operation, sources = self._operation, self._sources
        field = field_of(operation, name)
        match value:
            case {"tensor": _}:
                return sources.read_stored(field, value)
            case {"attached": _}:
                return sources.read_attached(field, value)
            case {"step": _} if name not in operation.tensor_fields:
                return sources.read_step(field, value)
            case {"step": _}:
                message = f"{name} cannot be a step's result: rules read its values beforehand"
                raise invalid("field.value", name, message)
            case dict() if not lists.is_bare(value):
                return sources.written(read_typed(field, value, ["attached", "tensor", "step"]))
            case None:
                message = f"{field} is null; give it values, or leave it out"
                raise invalid("field.value", field, message)
        document = self._document | {name: value}
        return sources.written(read_bare(operation, self._lent_dtype, name, document))

    def _lent_dtype(self, name: str) -> str:
        return self._sources.dtype_of(self.found[name]) if name in self.found else ""


def field_of(operation: Operation, name: str) -> str:
    """Where a document gives that operand."""
    return name.replace("_", ".", 1) if name in operation.scales else name


def read_bare(operation: Operation, lent: Lender, name: str, document: Mapping[str, Any]) -> Array:
    dtype, field = operation.bare_dtype(operation, lent, name, document), field_of(operation, name)
    if operation.widens_bare and DTYPES[dtype].is_whole:
        with suppress(InvalidRequestError):
            return lists.bare_array(document[name], dtype, field)
        dtype = "float64"
    return lists.bare_array(document[name], dtype, field)


def read_typed(name: str, value: dict[str, Any], siblings: Iterable[str]) -> Array | TensorSpec:
    operand = fields.validate(TypedOperand, value, name, siblings)
    if "data" in value:
        return lists.to_array(operand.data, operand.dtype, f"{name}.data", operand.shape)
    if operand.shape is None:
        raise invalid("field.missing", f"{name}.data", f"{name} needs data, or at least a shape")
    return TensorSpec(operand.dtype, operand.shape)
