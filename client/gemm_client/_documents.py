"""From a call's arguments to its JSON document, and the tensors that travel beside it."""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gemm_client import _labels, _safetensors
from gemm_client._arrays import dtype_name, is_instance, to_array, to_rows
from gemm_client._errors import refusal
from gemm_client._lists import Listed, is_listed, settle
from gemm_client._operands import ELEMENTWISE, Scaled, Spec, Step, Tensor, Verbatim
from gemm_client._options import NESTED, OPERANDS, SELECTORS, ZERO_POINTS
from gemm_client._safetensors import Array

# Given an operand's name and its array, says what the document holds in its place, if anything.
Attach = Callable[[str, Array], object]

_REFERENCES = (Tensor, Scaled, Step, Spec, Verbatim, dict)


def operation(
    op: str,
    fields: Mapping[str, Any],
    attach: Attach | None = None,
    steps: dict[str, _labels.Axes] | None = None,
) -> dict[str, Any]:
    """The document of one operation. Without `attach`, arrays are only described.

    `steps` holds the labels of a chain's results so far, and gains this step's.
    """
    operands = {x: _read(x, fields[x]) for x in OPERANDS if fields.get(x) is not None}
    if Listed in map(type, operands.values()):
        operands = settle(op, operands)
    made = document({name: value for name, value in fields.items() if name not in OPERANDS}, op)
    # Labels come from pandas, or from xarray, which imports it.
    if "pandas" in sys.modules and not {*map(type, fields.values())} <= _labels.NEVER_LABELLED:
        _check_labels(op, fields, made.get("gemm_info"), {} if steps is None else steps)
    for name, operand in operands.items():
        if (written := _written(name, operand, attach)) is not None:
            made[name] = written
    return made


def document(options: Mapping[str, Any], op: str = "") -> dict[str, Any]:
    """The server judges every field, unknown ones too, so the client holds no rules for them."""
    made: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in NESTED and (NESTED[name][0] == "out" or op not in ELEMENTWISE):
            parent, key = NESTED[name]
            value = dtype_name(value) if key == "dtype" else value
            name, value = parent, {key: value}
        made[name] = _merged(name, made[name], value) if name in made else value
    return made


def _merged(name: str, first: Any, second: Any) -> dict[str, Any]:
    """An object such as `gemm_info` may be given whole as well as by its flattened fields."""
    if not (isinstance(first, Mapping) and isinstance(second, Mapping)):
        raise refusal("field.value", name, f"{name} should be a dict of its fields")
    for key in first.keys() & second.keys():
        if to_json(first[key]) != to_json(second[key]):
            field = f"{name}.{key}"
            raise refusal("field.value", field, f"{field} is given twice, with different values")
    return {**first, **second}


def written_input(name: str, value: Any, attach: Attach | None) -> object:
    """A list takes its dtype from the step that reads it."""
    operand = _read(name, value)
    return _written(name, operand.bare() if isinstance(operand, Listed) else operand, attach)


def describe(operand: Spec | Array) -> dict[str, Any]:
    return {"dtype": dtype_name(operand.dtype), "shape": operand.shape}


def _read(name: str, value: Any) -> Any:
    if type(value) is np.ndarray or isinstance(value, _REFERENCES):
        return value
    if name in SELECTORS:
        return to_rows(name, value)
    return Listed(name, value) if is_listed(value) else to_array(name, value)


def _check_labels(
    op: str, fields: Mapping[str, Any], info: Any, steps: dict[str, _labels.Axes]
) -> None:
    fields = {x: y.values if isinstance(y, Scaled) else y for x, y in fields.items()}
    axes = {
        name: steps.get(value.id, _labels.MATRIX)
        if isinstance(value, Step)
        else _labels.axes_of(name, value)
        for name in (*OPERANDS, *ZERO_POINTS)
        if (value := fields.get(name)) is not None
    }
    info = {"transpose_b": True} if op == "search" else info
    out = _labels.check(op, axes, info if isinstance(info, Mapping) else {})
    if isinstance(id := fields.get("id"), str):
        out = _labels.MATRIX if op in ("take", "view") else out  # They move axes about.
        steps[id] = tuple(x and x._replace(operand=f"step {id}") for x in out)


def _written(name: str, value: Any, attach: Attach | None) -> object:
    if isinstance(value, np.ndarray):
        if attach and _safetensors.CODES.get(value.dtype) in _safetensors.OPERAND_CODES:
            return attach(name, value)
        return describe(value)  # In a run the service lacks this dtype, which it will say.
    if isinstance(value, Tensor):
        given = {"tensor": value.name, "etag": value.etag, "quantize": value.quantize}
        return {key: each for key, each in given.items() if each is not None}
    if isinstance(value, Scaled):
        return _scaled(name, value, attach)
    if isinstance(value, Spec):
        return describe(value)
    if isinstance(value, Step):
        return {"step": value.id}
    return value.json if isinstance(value, Verbatim) else value


def _scaled(name: str, operand: Scaled, attach: Attach | None) -> dict[str, Any]:
    def written(key: str, value: Any) -> Any:
        given = written_input(key, value, attach)
        return {"attached": key} if given is None else given

    values = to_array(name, operand.values) if is_listed(operand.values) else operand.values
    parts = {"scale": operand.scale, "zero_point": operand.zero_point}
    made = {x: written(f"{name}.{x}", part) for x, part in parts.items() if part is not None}
    block = {} if operand.block is None else {"block": operand.block}
    return {**written(name, values), **made, **block}


def _plain(value: Any) -> Any:
    """Turn what `json` does not know into what it does."""
    if isinstance(value, complex):
        return value.real, value.imag
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Step):
        return value.id
    if isinstance(value, Tensor):  # As a zero point.
        return _written("", value, None)
    if isinstance(value, np.dtype | type) or is_instance(value, "torch", "dtype"):
        return dtype_name(value)
    if hasattr(value, "__array__"):
        return to_array("an option", value).tolist()
    raise TypeError(f"cannot send a {type(value).__name__} as an option")


to_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
