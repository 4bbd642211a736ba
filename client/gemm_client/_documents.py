"""From a call's arguments to its JSON document, and the tensors that travel beside it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gemm_client import _safetensors
from gemm_client._operands import Spec, Step, Tensor
from gemm_client._options import NESTED, OPERANDS
from gemm_client._safetensors import Array

# Given an operand's name and its array, says what the document holds in its place, if anything.
Attach = Callable[[str, Array], object]


def document(fields: Mapping[str, Any], attach: Attach | None = None) -> dict[str, Any]:
    """Without `attach`, arrays are only described.

    The server judges every field, unknown ones too, so the client holds no rules of its own.
    """
    made: dict[str, Any] = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name in NESTED:
            parent, key = NESTED[name]
            value = _dtype_name(value) if key == "dtype" else value
            made[parent] = {**made.get(parent, {}), key: value}
        elif name not in OPERANDS:
            made[name] = {**made[name], **value} if name in made else value
        elif (operand := _operand(name, value, attach)) is not None:
            made[name] = operand
    return made


def is_untyped(value: object) -> bool:
    """The server gives such a value the dtype of the tensors that it meets."""
    return type(value) in (list, tuple, int, float)


def describe(operand: Spec | Array) -> dict[str, Any]:
    return {"dtype": _dtype_name(operand.dtype), "shape": operand.shape}


def _operand(name: str, value: Any, attach: Attach | None) -> object:
    if isinstance(value, Tensor):
        given = {"tensor": value.name, "etag": value.etag, "quantize": value.quantize}
        return {key: each for key, each in given.items() if each is not None}
    if isinstance(value, Spec):
        return describe(value)
    if isinstance(value, Step):
        return {"step": value.id}
    if is_untyped(value) or isinstance(value, dict):
        return value
    array = np.asarray(value)
    if attach and _safetensors.CODES.get(array.dtype) in _safetensors.OPERAND_CODES:
        return attach(name, array)
    return describe(array)  # In a run this is a dtype that the service lacks, which it will say.


def _dtype_name(dtype: Any) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def _plain(value: Any) -> Any:
    """Turn what `json` does not know into what it does."""
    if isinstance(value, complex):
        return value.real, value.imag
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Step):
        return value.id
    if isinstance(value, np.dtype | type):
        return _dtype_name(value)
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    raise TypeError(f"cannot send a {type(value).__name__} as an option")


to_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
