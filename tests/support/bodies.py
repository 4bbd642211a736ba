"""Writes requests and reads replies with NumPy and the safetensors library, not with our code."""

import io
import json
import socket
from contextlib import contextmanager
from http.client import HTTPResponse

import httpx
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

JSON = "application/json"
NPY = "application/x-npy"
MULTIPART = "multipart/form-data"
SAFETENSORS = "application/x-safetensors"

_SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": ml_dtypes.bfloat16,
    "U8": "uint8", "I8": "int8", "I16": "int16", "I32": "int32", "C64": "complex64",
    "I64": "int64", "U16": "uint16", "U32": "uint32", "U64": "uint64", "BOOL": "bool",
}  # fmt: skip


def described(dtype, *shape):
    return {"dtype": dtype, "shape": list(shape)}


def typed(array):
    values = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    values = values if array.dtype.kind in "iu" else values.astype(np.float64)
    return described(array.dtype.name, *array.shape) | {"data": values.tolist()}


def npy_file(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def safetensors_file(arrays, document=None):
    return safetensors.numpy.save(arrays, document and {"request": json.dumps(document)})


def long_job(filter_size=256, out_size=2000, channels=4, **fields):
    """A convolution over padding: minutes of work, from a small body to a small result."""
    a, b = np.ones((1, 1, 1, 1), np.float32), np.ones((filter_size, filter_size, 1, channels))
    margin = filter_size + out_size - 2
    document = {"engine": "cpu", "gemm_info": {"convolution": {"padding": [0, margin] * 2}}}
    return safetensors_file({"a": a, "b": b.astype(np.float32)}, document | fields)


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def raw(content, media_type=JSON):
    """Arguments for `httpx.post`."""
    return {"content": content, "headers": {"Content-Type": media_type}}


def encode(form, arrays, document=None):
    """Arguments for `httpx.post`."""
    if form == SAFETENSORS:
        return raw(safetensors_file(arrays, document), SAFETENSORS)
    if form == MULTIPART:
        files = {name: npy_file(array) for name, array in arrays.items()}
        data = document and {"request": json.dumps(document)}
        return {"files": files, "data": data, "headers": {}}
    operands = {name: typed(array) for name, array in arrays.items()}
    return raw(json.dumps(operands | (document or {})))


def post(http, path, form, arrays, document=None, accept="*/*"):
    arguments = encode(form, arrays, document)
    arguments["headers"]["Accept"] = accept
    return http.post(path, **arguments)


def result(reply):
    assert reply.status_code == 200, reply.text
    if reply.headers["Content-Type"] == NPY:
        return np.load(io.BytesIO(reply.content))
    if reply.headers["Content-Type"] == SAFETENSORS:
        [(name, out)] = safetensors.deserialize(reply.content)
        assert name == "out"
        return np.frombuffer(out["data"], _SAFETENSORS_DTYPES[out["dtype"]]).reshape(out["shape"])
    out = reply.json()["out"]
    values = np.array(out["data"], np.float64)
    if out["dtype"] == "complex64" and values.size:
        values = values.view(np.complex128)[..., 0]
    assert values.shape == tuple(out["shape"]) or not values.size
    return values.astype(out["dtype"]).reshape(out["shape"])


def refusal(reply, status):
    """Check that `reply` is a well-formed problem, and return its deciding violation."""
    assert reply.status_code == status, reply.text
    problem = reply.json()
    is_of_v2 = "error" in problem
    assert reply.headers["Content-Type"] == (JSON if is_of_v2 else "application/problem+json")
    assert problem["status"] == status
    assert problem["detail"] == problem["violations"][0]["message"]
    return problem["violations"][0]


@contextmanager
def begun(url, path, headers, body=b""):
    """A socket on which a POST has been sent, perhaps with only part of its body."""
    address = httpx.URL(url)
    lines = [f"POST {path} HTTP/1.1", "Host: test", *(f"{k}: {v}" for k, v in headers.items())]
    with socket.create_connection((address.host, address.port), timeout=120) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        yield connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())
