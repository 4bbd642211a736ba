"""From a document and its attachments to a call: the engines' request, and its arrays."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import Field

from engines.errors import InvalidRequestError
from engines.ops.configs import Config, Frozen
from engines.ops.dtypes import Array
from engines.ops.request import Request, TensorSpec
from engines.ops.rules import Violation, ranked
from service.errors import invalid, show, unreadable
from service.wire import fields
from service.wire.body import Message
from service.wire.json import parse
from service.wire.operands import TENSOR_FIELDS, Operands, operand_names

REMEMBERED_CONFIG_BYTES = 4096
MAX_CONFIG_BYTES = 4 << 20
MAX_TENSOR_FIELD_LENGTH = 1 << 19


class BenchmarkOptions(Frozen):
    repeat: int = Field(default=5, strict=True, ge=1, le=1000)
    """Timed runs, after one that warms up. Fewer are made if they take over 10 seconds."""


class Call(NamedTuple):
    request: Request
    arrays: dict[str, Array]  # Operands that were only described are not among them.
    options: Any  # An instance of the route's own model, if it has one.

    def require_data(self) -> None:
        if len(self.arrays) < len(self.request.specs):
            advice = "add its data, or post to validate, estimate or benchmark"
            raise InvalidRequestError([
                Violation("field.missing", f"{name}.data", f"{name} is only described; {advice}")
                for name, _ in self.request.specs
                if name not in self.arrays
            ])  # fmt: skip


def decode(operation: type[Config], message: Message, options: type[Frozen] | None = None) -> Call:
    """`options` is a model of fields that the route takes besides the operation's."""
    document = {} if message.document is None else parse(message.document, "the document")
    if not isinstance(document, dict):
        text = f'the document is {show(document)}; it must be an object like {{"a": …, "b": …}}'
        raise invalid("field.value", "", text)

    operands = Operands(operation, document, message.attachments)
    found, violations, chosen = operands.found, operands.violations, None
    for name in TENSOR_FIELDS.get(operation, ()):
        if name in found:
            try:
                document[name] = _as_list(name, found.pop(name))
            except InvalidRequestError as error:
                violations += error.violations
    if options:
        own = {name: document.pop(name) for name in options.model_fields if name in document}
        try:
            chosen = fields.validate(options, own)
        except InvalidRequestError as error:
            violations += error.violations
    try:
        config = _config(operation, document)
    except InvalidRequestError as error:
        violations += error.violations
    if violations:
        raise InvalidRequestError(ranked(violations))
    arrays = {name: each for name, each in found.items() if not isinstance(each, TensorSpec)}
    return Call(Request.of(config, found), arrays, chosen)


def _as_list(name: str, operand: Array | TensorSpec) -> Any:
    if isinstance(operand, TensorSpec):
        raise invalid("field.missing", f"{name}.data", f"{name} needs data: rules read its values")
    is_vector = operand.size == max(operand.shape, default=1) <= MAX_TENSOR_FIELD_LENGTH
    if operand.dtype.kind not in "iu" or not is_vector:
        message = (
            f"{name} is {operand.dtype.name} {list(operand.shape)}; "
            f"it must be one row or column of at most {MAX_TENSOR_FIELD_LENGTH} integers"
        )
        raise invalid("field.value", name, message)
    return operand.ravel().tolist()


def _config(operation: type[Config], document: dict[str, Any]) -> Config:
    try:
        text = json.dumps(document) if document else "{}"  # Unlike a dict, it tells true from 1.
    except RecursionError:
        raise unreadable("the document is nested too deeply") from None
    if len(text) <= REMEMBERED_CONFIG_BYTES:
        return _remembered_config(operation, text)
    if len(text) > MAX_CONFIG_BYTES:
        message = (
            f"the fields that are not operands, {show(list(document))}, "
            f"take {len(text)} bytes; the limit is {MAX_CONFIG_BYTES}"
        )
        raise invalid("field.value", "", message)
    return _validated_config(operation, document)


@lru_cache(1024)
def _remembered_config(operation: type[Config], text: str) -> Config:
    return _validated_config(operation, parse(text.encode(), "the document"))


def _validated_config(operation: type[Config], document: dict[str, Any]) -> Config:
    config = fields.validate(operation, document, siblings=operand_names(operation))
    if violations := list(fields.booleans_taken_as_numbers(document, config)):
        raise InvalidRequestError(violations)
    return config
