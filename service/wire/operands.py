"""The ways in which a document gives its operands."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from engines.errors import InvalidRequestError
from engines.ops.configs import Config, Frozen, GemmLowp
from engines.ops.dtypes import DTYPES, Array, DTypeName, name_of
from engines.ops.request import Arrays, TensorSpec
from engines.ops.rules import Violation, one_of
from service.errors import MAX_VIOLATIONS, clip, invalid, show
from service.wire import fields, lists

# Lists of a config that may be long, and so may also arrive as tensors.
TENSOR_FIELDS: dict[type[Config], tuple[str, ...]] = {GemmLowp: ("a_zero_point", "b_zero_point")}


class TypedOperand(Frozen):
    """Without `data` this is a description, which serves validate, estimate and benchmark."""

    dtype: DTypeName
    shape: tuple[Annotated[int, Field(strict=True, ge=0, lt=2**63)], ...] | None = Field(
        default=None, max_length=64, fail_fast=True
    )
    """Needed only where `data` is flat, empty or absent."""
    data: Any = None
    """Nested or flat lists of numbers. A complex number is `[re, im]`."""


class AttachedOperand(Frozen):
    attached: str
    """The name of a tensor in the same body."""


def operand_names(operation: type[Config]) -> tuple[str, ...]:
    return operation.required_operands + operation.optional_operands


class Operands:
    """Takes an operation's operands out of its document, and collects what is wrong with them."""

    def __init__(
        self, operation: type[Config], document: dict[str, Any], attachments: Arrays
    ) -> None:
        self.found: dict[str, Array | TensorSpec] = {}
        self.violations: list[Violation] = []
        self._operation = operation
        self._attachments = attachments
        self._used: set[str] = set()

        given = {name: document.pop(name) for name in operand_names(operation) if name in document}
        for name in TENSOR_FIELDS.get(operation, ()):
            if isinstance(document.get(name), dict):
                given[name] = document.pop(name)
        for name in operand_names(operation) + TENSOR_FIELDS.get(operation, ()):
            if name in attachments and name not in given and name not in document:
                self.found[name] = attachments[name]
                self._used.add(name)
        # Bare lists come last, as they take their dtype from the others.
        for name in sorted(given, key=lambda name: not isinstance(given[name], dict)):
            try:
                self.found[name] = self._read(name, given[name])
            except InvalidRequestError as error:
                self.violations += error.violations
        for name in operation.required_operands:
            if name not in given and name not in self.found:
                message = f"{operation.op} needs {name}, in the document or as an attached tensor"
                self.violations.append(Violation("field.missing", name, message))
        if len(self._used) < len(attachments):
            self.violations += islice(self._unused(), MAX_VIOLATIONS)

    def _read(self, name: str, value: Any) -> Array | TensorSpec:
        if isinstance(value, dict):
            return self._read_attached(name, value) if "attached" in value else _typed(name, value)
        if value is None:
            raise invalid("field.value", name, f"{name} is null; give it values, or leave it out")
        return lists.to_array(value, self._bare_dtype(name), name)

    def _read_attached(self, name: str, value: dict[str, Any]) -> Array:
        source = fields.validate(AttachedOperand, value, name).attached
        if source not in self._attachments:
            present = one_of(map(clip, islice(self._attachments, 8))) if self._attachments else ""
            message = f"no tensor {show(source)} is attached; the body has {present or 'none'}"
            raise invalid("field.missing", f"{name}.attached", message)
        self._used.add(source)
        return self._attachments[source]

    def _bare_dtype(self, name: str) -> str:
        if self._operation is GemmLowp:
            if name == "bias":
                return "int32"
            message = f'{name} has no dtype; write {{"dtype": "uint8", "data": ...}}, or int8'
            raise invalid(f"lowp.{name}.dtype", name, message)
        typed = (self.found[each] for each in operand_names(self._operation) if each in self.found)
        dtypes = (x.dtype if isinstance(x, TensorSpec) else name_of(x.dtype) for x in typed)
        return next((dtype for dtype in dtypes if dtype in DTYPES), "float64")

    def _unused(self) -> Iterator[Violation]:
        known = operand_names(self._operation) + TENSOR_FIELDS.get(self._operation, ())
        for name in self._attachments:
            if name not in self._used:
                reason = (
                    "the document gives it too" if name in known else fields.advice(name, known)
                )
                message = f"the attached tensor {show(name)} is not used; {reason}"
                yield Violation("field.unknown", name, message)


def _typed(name: str, value: dict[str, Any]) -> Array | TensorSpec:
    operand = fields.validate(TypedOperand, value, name, siblings=["attached"])
    if "data" in value:
        return lists.to_array(operand.data, operand.dtype, f"{name}.data", operand.shape)
    if operand.shape is None:
        raise invalid("field.missing", f"{name}.data", f"{name} needs data, or at least a shape")
    return TensorSpec(operand.dtype, operand.shape)
