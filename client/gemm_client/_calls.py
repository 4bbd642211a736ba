"""The request builder under both clients: what each call sends, and how it reads the answer.

Nothing here does I/O.
"""

import json
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import numpy as np

from gemm_client import _safetensors
from gemm_client._arrays import is_instance, like_operands, to_array
from gemm_client._documents import Attach, document, operation, to_json, written_input
from gemm_client._errors import refusal
from gemm_client._http import Headers
from gemm_client._labels import Axes
from gemm_client._lazy import Lazy
from gemm_client._lowering import Node, lowered
from gemm_client._operands import Scaled, Step, Tensor
from gemm_client._options import ChainOptions
from gemm_client._replies import Benchmark, Engine, Estimate, Result, Validation
from gemm_client._safetensors import Array
from gemm_client._shapes import product_shape

T = TypeVar("T")

_values_and_indices = itemgetter("values", "indices")

JSON = b"application/json"
SAFETENSORS = b"application/x-safetensors"


@dataclass(slots=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[Headers, memoryview], T]
    media_type: bytes = JSON  # Of the body, and of the reply where there is a choice.
    body: Sequence[bytes | memoryview] = ()
    suffix: str = ""  # The part of the URL that varies: a name, or a query.
    headers: Sequence[tuple[bytes, bytes]] = ()
    is_repeatable: bool = True
    body_type: bytes = b""  # If it is not the reply's.
    finish: Callable[[Any], Any] | None = (
        None  # Its errors are the caller's, unlike those of `read`.
    )

    def then(self, step: Callable[[Any], Any]) -> "Call[Any]":
        first = self.finish
        self.finish = (lambda value: step(first(value))) if first else step
        return self


def run(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Result]:
    fields, tensors = {"a": a, "b": b, **options}, dict[str, Array]()
    if Lazy in map(type, fields.values()):
        return _after_lazy_operands(op, fields)
    return _run(op, operation(op, fields, tensors.__setitem__), tensors)


def _after_lazy_operands(op: str, fields: dict[str, Any]) -> Call[Result]:
    whole = {name: fields.pop(name) for name in ChainOptions.__optional_keys__ if name in fields}
    call = chain(lowered({"out": Node(op, fields)}), whole)
    return call.then(lambda result: replace(result, outputs=_unprefixed(result.outputs)))


def compute(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Array]:
    """Like `run`, for the one array alone. Options that give another result are refused here."""
    if options.get("top_k") is not None:
        raise TypeError("top_k gives two arrays; call top_k(a, b, k), or run()")
    if options.get("store_as") is not None:
        raise TypeError("store_as gives no array; call run(), and read its result's stored")
    call: Call[Any] = run(op, a, b, options)
    call.read, call.finish = _read_out, None
    return _in_kind(call, a, b)


def ranked(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[tuple[Array, Array]]:
    call: Call[Any] = run(op, a, b, options)
    call.finish = None
    call.read = lambda _, body: _values_and_indices(_unprefixed(_safetensors.decode(body)))
    return _in_kind(call, a, b)


def _unprefixed(outputs: dict[str, Array]) -> dict[str, Array]:
    """With lazy operands, an operation is the step `out` of a chain."""
    return {name.removeprefix("out."): array for name, array in outputs.items()}


def _in_kind(call: Call[Any], a: Any, b: Any) -> Call[Any]:
    if "torch" in sys.modules and (convert := like_operands(a, b)):
        call.then(lambda x: tuple(map(convert, x)) if isinstance(x, tuple) else convert(x))
    return call


def matmul(a: Any, b: Any, out: Array | None, casting: Any, dtype: Any) -> Call[Any]:
    """Lists have NumPy's dtypes here, and so whole numbers stay whole."""
    x, y = (
        v if isinstance(v, Tensor | Scaled | Lazy) else to_array(n, v)
        for n, v in (("a", a), ("b", b))
    )
    if not (isinstance(x, Tensor | Scaled) or isinstance(y, Tensor | Scaled)):
        shape = product_shape(x.shape, y.shape)
        if out is not None and out.shape[max(out.ndim - len(shape), 0) :] != shape:
            message = f"matmul: out {out.shape} is non-broadcastable with the result {shape}"
            raise refusal("out.shape", "out", message)
    # Their labels are checked only if they come as they are.
    x, y = (
        v if is_instance(v, "pandas", "DataFrame", "Series") else w for v, w in ((a, x), (b, y))
    )
    call: Call[Any] = compute("gemm", x, y, {"out_dtype": dtype})
    if out is not None:
        return call.then(lambda result: _into(out, result, casting))
    return _in_kind(call, a, b).then(partial(_as_numpy_would, getattr(x, "dtype", None)))


def _as_numpy_would(dtype: Any, result: Any) -> Any:
    """A scalar for two vectors, and `longlong` where that is the operand's name for int64."""
    if not isinstance(result, np.ndarray):
        return result
    return result.view(
        dtype if isinstance(dtype, np.dtype) and dtype == result.dtype else result.dtype
    )[()]


def _into(out: Array, result: Array, casting: Any) -> Array:
    if not np.can_cast(result.dtype, out.dtype, casting):  # In the words that callers match.
        rule = f"from {result.dtype!r} to {out.dtype!r} with casting rule {casting!r}"
        raise TypeError(f"Cannot cast ufunc 'matmul' output {rule}")
    np.copyto(out, result, casting=casting)
    return out


def chain(steps: Sequence[Step], options: Mapping[str, Any]) -> Call[Result]:
    tensors: dict[str, Array] = {}

    def attach(name: str, array: Array) -> dict[str, str]:
        """An array that several steps read travels once."""
        sent = (key for key, other in tensors.items() if other is array)
        tensors[key := next(sent, f"{name}{len(tensors)}")] = array
        return {"attached": key}

    return _run("chain", chain_document(steps, options, attach), tensors)


def chain_document(
    steps: Sequence[Step], options: Mapping[str, Any], attach: Attach
) -> dict[str, Any]:
    labels: dict[str, Axes] = {}
    documents = [operation(x.fields["op"], {"id": x.id, **x.fields}, attach, labels) for x in steps]
    return document({"steps": documents, **options})


def saved_chain(name: str, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Call[Result]:
    tensors: dict[str, Array] = {}
    given = {x: written_input(x, value, tensors.__setitem__) for x, value in inputs.items()}
    written = {x: value for x, value in given.items() if value is not None}
    return _run("chain", document({"chain": name, "inputs": written or None, **options}), tensors)


def validate(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Validation]:
    return _ask(op, "validate", {"a": a, "b": b, **options}, expected="valid")


def estimate(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Estimate]:
    return _ask(op, "estimate", {"a": a, "b": b, **options}, expected="chosen")


def benchmark(op: str, a: Any, b: Any, options: Mapping[str, Any]) -> Call[Benchmark]:
    return _ask(op, "benchmark", {"a": a, "b": b, **options}, expected="ops_per_second")


def engines() -> Call[list[Engine]]:
    return Call("GET", "/v1/engines", lambda _, body: read_json(body, "engines")["engines"])


def escaped(text: str) -> str:
    """For a URL. Dots too, or the name `..` would be taken for a step up the path."""
    return quote(text, safe="", errors="replace").replace(".", "%2E")


def read_json(body: memoryview, expected: str) -> Any:
    reply = json.loads(bytes(body))
    if expected not in reply:
        raise KeyError(expected)
    return reply


def read_list(key: str, _: Headers, body: memoryview) -> list[Any]:
    reply = read_json(body, key)
    for each in reply.get("damaged", ()):
        warnings.warn(each["message"], stacklevel=5)  # At the caller of the client's method.
    return list(reply[key])


def read_nothing(_: Headers, body: memoryview) -> None:
    if body:
        raise ValueError("the service gives this call no reply")


def conditions(etag: str | None, overwrite: bool = True) -> list[tuple[bytes, bytes]]:
    """The headers that make a call depend on the version that is stored."""
    headers = [] if overwrite else [(b"if-none-match", b"*")]
    if etag is not None:
        headers.append((b"if-match", b'"%s"' % escaped(etag.strip().strip('"')).encode()))
    return headers


def _take_conditions(fields: dict[str, Any]) -> list[tuple[bytes, bytes]]:
    headers = conditions(fields.pop("etag", None), fields.pop("overwrite", True))
    if headers and "store_as" not in fields:
        message = "etag and overwrite are conditions on store_as, which is not given"
        raise refusal("field.missing", "store_as", message)
    return headers


def _run(op: str, fields: dict[str, Any], tensors: Mapping[str, Array]) -> Call[Result]:
    headers = _take_conditions(fields)
    body = _safetensors.encode(tensors, to_json(fields) if fields else "")
    # A stored result may replace one of its own operands.
    repeatable = "store_as" not in fields
    return Call("POST", f"/v1/{op}", read_result, SAFETENSORS, body, "", headers, repeatable)


def _ask(op: str, question: str, fields: Mapping[str, Any], expected: str) -> Call[Any]:
    made = operation(op, fields)
    _take_conditions(made)  # Nothing is stored.
    path, body = f"/v1/{op}/{question}", [to_json(made).encode()]
    return Call("POST", path, lambda _, reply: read_json(reply, expected), JSON, body)


def _read_out(_: Headers, body: memoryview) -> Array:
    return _safetensors.decode(body)["out"]


def read_result(headers: Headers, body: memoryview) -> Result:
    phases = (each.partition(";dur=") for each in headers["server-timing"].split(","))
    seconds = {name.strip(): float(ms.partition(";")[0]) / 1000 for name, _, ms in phases if ms}
    how = (
        headers["gemm-engine"],
        headers["gemm-kernel"],
        seconds,
        int(headers.get("gemm-merged", 1)),
    )
    if "location" in headers:
        return Result({}, *how, stored=read_json(body, "etag"))
    if not (outputs := _safetensors.decode(body)):
        raise ValueError("there is no result")
    return Result(outputs, *how)
