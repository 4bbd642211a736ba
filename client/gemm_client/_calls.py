"""The request builder under both clients: what each call sends, and how it reads the answer.

Nothing here does I/O.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import httpx
import numpy as np

from gemm_client import _safetensors
from gemm_client._options import NESTED, OPERANDS, Spec
from gemm_client._replies import Benchmark, Engine, Estimate, Result, Validation
from gemm_client._safetensors import Array

T = TypeVar("T")

JSON = b"application/json"
SAFETENSORS = b"application/x-safetensors"


@dataclass(slots=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[httpx.Headers, memoryview], T]
    media_type: bytes = JSON  # Of the body and of the reply.
    body: Sequence[memoryview] = ()


def run(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Result]:
    document, tensors = _document({"a": a, "b": b, **options}, attach=True)
    body = _safetensors.encode(tensors, {"request": _to_json(document)} if document else {})
    return Call("POST", f"/v1/{op}", _read_result, SAFETENSORS, body)


def validate(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Validation]:
    return _ask(f"/v1/{op}/validate", {"a": a, "b": b, **options}, expected="valid")


def estimate(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Estimate]:
    return _ask(f"/v1/{op}/estimate", {"a": a, "b": b, **options}, expected="chosen")


def benchmark(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Benchmark]:
    return _ask(f"/v1/{op}/benchmark", {"a": a, "b": b, **options}, expected="ops_per_second")


def engines() -> Call[list[Engine]]:
    return Call("GET", "/v1/engines", lambda _, body: _read_json(body, "engines")["engines"])


def _ask(path: str, fields: Mapping[str, Any], expected: str) -> Call[Any]:
    document, _ = _document(fields, attach=False)
    body = [memoryview(_to_json(document).encode())]
    return Call("POST", path, lambda _, reply: _read_json(reply, expected), JSON, body)


def _document(fields: Mapping[str, Any], attach: bool) -> tuple[dict[str, Any], dict[str, Array]]:
    """Sort a call's arguments into the document and the tensors that travel beside it.

    The server judges every field, unknown ones too, so the client holds no rules of its own.
    """
    document: dict[str, Any] = {}
    tensors = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name in NESTED:
            parent, key = NESTED[name]
            value = _dtype_name(value) if key == "dtype" else value
            document[parent] = {**document.get(parent, {}), key: value}
        elif name not in OPERANDS:
            document[name] = {**document[name], **value} if name in document else value
        elif isinstance(value, Spec):
            document[name] = _describe(value)
        elif type(value) in (list, tuple, int, float):
            document[name] = value  # Untyped: the server gives it the other operands' dtype.
        elif (array := np.asarray(value)).dtype in _safetensors.CODES and attach:
            tensors[name] = array
        else:  # In a run this is a dtype that the service lacks, which it will say.
            document[name] = _describe(array)
    return document, tensors


def _describe(operand: Spec | Array) -> dict[str, Any]:
    return {"dtype": _dtype_name(operand.dtype), "shape": operand.shape}


def _dtype_name(dtype: Any) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def _plain(value: Any) -> Any:
    """Turn what `json` does not know into what it does."""
    if isinstance(value, complex):
        return value.real, value.imag
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.dtype | type):
        return _dtype_name(value)
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    raise TypeError(f"cannot send a {type(value).__name__} as an option")


_to_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode


def _read_json(body: memoryview, expected: str) -> Any:
    reply = json.loads(bytes(body))
    if expected not in reply:
        raise KeyError(expected)
    return reply


def _read_result(headers: httpx.Headers, body: memoryview) -> Result:
    phases = (each.partition(";dur=") for each in headers["server-timing"].split(","))
    seconds = {name.strip(): float(ms.partition(";")[0]) / 1000 for name, _, ms in phases if ms}
    out = _safetensors.decode(body)["out"]
    return Result(out, headers["gemm-engine"], headers["gemm-kernel"], seconds)
