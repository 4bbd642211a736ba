"""The calls on stored tensors. A file is mapped here, and read only as it is sent."""

import os
import warnings
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import ArrayLike

from gemm_client import _safetensors
from gemm_client._calls import JSON, SAFETENSORS, Call, escaped, read_json
from gemm_client._documents import describe, is_untyped, to_json
from gemm_client._errors import GemmError
from gemm_client._replies import Appended, TensorInfo
from gemm_client._safetensors import Array

File = str | os.PathLike[str]
Values = ArrayLike | File

PATH = "/v1/tensors"
ANY_FILE = b"application/octet-stream"  # The server tells the forms apart.


def put(name: str, values: Values, etag: str | None, overwrite: bool) -> Call[TensorInfo]:
    conditions = _conditions(etag, overwrite)
    return Call("PUT", PATH, _read_description, *_body(values), _named(name), conditions)


def append(name: str, rows: Values, etag: str | None) -> Call[Appended]:
    target = f"{_named(name)}/rows", _conditions(etag)
    return Call("POST", PATH, _read_description, *_body(rows), *target, is_repeatable=False)


def import_checkpoint(file: File, prefix: str, overwrite: bool) -> Call[list[TensorInfo]]:
    conditions = _conditions(None, overwrite)
    return Call("POST", PATH, _read_list, SAFETENSORS, _mapped(file), _within(prefix), conditions)


def get(name: str, etag: str | None) -> Call[Array]:
    return Call("GET", PATH, _read_array, SAFETENSORS, (), _named(name), _conditions(etag))


def tensors(prefix: str) -> Call[list[TensorInfo]]:
    return Call("GET", PATH, _read_list, suffix=_within(prefix))


def delete(name: str, etag: str | None) -> Call[None]:
    return Call("DELETE", PATH, _read_nothing, suffix=_named(name), headers=_conditions(etag))


def delete_all(prefix: str) -> Call[None]:
    return Call("DELETE", PATH, _read_nothing, suffix=_within(prefix))


def _named(name: str) -> str:
    return f"/{escaped(name)}"


def _within(prefix: str) -> str:
    return f"?prefix={escaped(prefix)}"


def _conditions(etag: str | None, overwrite: bool = True) -> list[tuple[bytes, bytes]]:
    headers = [] if overwrite else [(b"if-none-match", b"*")]
    if etag is not None:
        headers.append((b"if-match", b'"%s"' % escaped(etag.strip().strip('"')).encode()))
    return headers


def _body(values: Values) -> tuple[bytes, list[memoryview]]:
    if isinstance(values, str | os.PathLike):
        return ANY_FILE, _mapped(values)
    if is_untyped(values):
        return JSON, [memoryview(to_json(values).encode())]
    if (array := np.asarray(values)).dtype in _safetensors.CODES:
        return SAFETENSORS, _safetensors.encode({"tensor": array}, {})
    return JSON, [memoryview(to_json(describe(array)).encode())]  # The server refuses the dtype.


def _mapped(file: File) -> list[memoryview]:
    path = Path(file)
    if path.stat().st_size:
        return [np.memmap(path, np.uint8, "r").data]
    return [memoryview(path.read_bytes())]  # An empty file or a pipe, which cannot be mapped.


def _read_description(_: httpx.Headers, body: memoryview) -> Any:
    return read_json(body, "etag")


def _read_list(_: httpx.Headers, body: memoryview) -> list[TensorInfo]:
    reply = read_json(body, "tensors")
    for each in reply.get("damaged", ()):
        warnings.warn(each["message"], stacklevel=5)  # At the caller of the client's method.
    return list(reply["tensors"])


def _read_array(_: httpx.Headers, body: memoryview) -> Array:
    try:
        [array] = _safetensors.decode(body).values()
    except _safetensors.PackedError as error:
        raise GemmError(f"{error}; fetch the tensor as a safetensors file over HTTP") from None
    return array


def _read_nothing(_: httpx.Headers, body: memoryview) -> None:
    if body:
        raise ValueError("a deletion has no reply")
