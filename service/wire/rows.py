"""Row numbers in a query, and the operands of an edit."""

import re
from typing import Any

import numpy as np

from engines.ops.dtypes import ALL_DTYPES, Array
from engines.ops.request import TensorSpec
from service.errors import invalid, show
from service.store.editing import Edit, check_has_rows, no_such_row
from service.store.manifest import Manifest
from service.wire import fields, lists
from service.wire.body import Message
from service.wire.call import Reading
from service.wire.operands import read_typed
from service.wire.sources import Sources

OPERANDS = "rows", "values", "delete"

_SPAN = re.compile(r"(\d{1,18})|(\d{0,18}) *: *(\d{0,18})", re.ASCII)


def spans_of(text: str, tensor: Manifest) -> list[range]:
    """From `3,7,10:20`. A span may leave out either end."""
    check_has_rows(tensor)
    spans, count = [], tensor.shape[0]
    for item in filter(None, map(str.strip, text.strip("[] ").split(","))):
        if not (parts := _SPAN.fullmatch(item)):
            message = f"rows holds {show(item)}; write numbers from 0 and spans, such as 3,7,10:20"
            raise invalid("field.value", "rows", message)
        one, start, stop = parts.groups()
        spans.append(
            span := range(int(one), int(one) + 1)
            if one
            else range(int(start or 0), int(stop or count))
        )
        if max(span.start, span.stop) > count:
            raise no_such_row(tensor, max(span.start, span.stop - 1), "rows")
        if span.start > span.stop:
            raise invalid(
                "field.value", "rows", f"rows holds {show(item)}, which ends before it begins"
            )
    return spans


def read_edit(message: Message, tensor: Manifest) -> Edit:
    document = Reading(message, '{"rows": […], "values": […], "delete": […]}').document
    sources, given = Sources(message.attachments, _no_lookup), dict[str, Array]()
    for name in document.keys() - OPERANDS:
        raise invalid(
            "field.unknown",
            name,
            f"{show(name)} is not a known field; {fields.advice(name, OPERANDS)}",
        )
    for name in OPERANDS:
        if document.get(name) is not None:
            given[name] = _operand(name, document[name], sources, tensor.dtype)
        elif name in message.attachments:
            given[name] = _attached(sources, sources.attached(name))
    for violation in sources.unused(OPERANDS):
        raise invalid(violation.code, violation.field, violation.message)
    if not given or ("rows" in given) != ("values" in given):
        lacking = "values" if "rows" in given else "rows"
        raise invalid(
            "field.missing", lacking, "an edit has rows with their values, or delete, or both"
        )
    rows, delete = (
        _numbers(name, given.get(name, np.empty(0, int))) for name in ("rows", "delete")
    )
    return Edit.checked(tensor, rows, given.get("values"), delete)


def _no_lookup(name: str, field: str) -> Any:
    raise AssertionError("an edit names no stored tensor")


def _attached(sources: Sources, source: str) -> Array:
    array = sources.inputs[source]
    assert isinstance(array, np.ndarray)
    return array


def _operand(name: str, value: Any, sources: Sources, dtype: str) -> Array:
    if lists.is_bare(value):
        bare = "int64" if name != "values" else dtype if dtype in ALL_DTYPES else "float64"
        return lists.bare_array(value, bare, name)
    if "attached" in value:
        return _attached(sources, sources.read_attached(name, value))
    if isinstance(typed := read_typed(name, value, ["attached"]), TensorSpec):
        raise invalid("field.missing", f"{name}.data", f"{name} is only described; add its data")
    return typed


def _numbers(name: str, array: Array) -> Array:
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        message = f"{name} is {array.dtype.name} {list(array.shape)}; give a list of integers"
        raise invalid("field.value", name, message)
    return array
