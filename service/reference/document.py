"""FastAPI describes its own routes. The operations' routes are plain ASGI, and are added here."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute

from engines.ops.configs import Config
from engines.ops.resolve import OPERATIONS
from service import errors
from service.access import OPEN_PATHS
from service.reference import examples, schemas
from service.wire import json, multipart, npy, safetensors
from service.wire.operands import operand_names

Object = dict[str, Any]

REFERENCE = "#/components/schemas/{model}"
DESCRIPTION = """Matrix multiplication on tuned CPU and OpenCL kernels.

A request is one JSON document plus tensors. Send small operands inside the document, and large ones
as `.npy` parts or as safetensors. `Accept` chooses the form of the result."""

_BINARY = {"type": "string", "format": "binary"}
_DRY_RUNS: dict[str, tuple[str, type[BaseModel]]] = {
    "validate": ("Check a request, from dtypes and shapes alone", schemas.Validation),
    "estimate": ("Price every kernel that could take a request", schemas.Estimate),
    "benchmark": ("Time a request on operands that the server makes", schemas.Benchmark),
}
_RESULT_HEADERS = {
    "Gemm-Engine": "The engine that computed the result.",
    "Gemm-Kernel": "Its kernel.",
    "Server-Timing": "`decode`, `queue`, `compute` and `estimate`, in milliseconds.",
}


def openapi_document(routes: Sequence[BaseRoute], keyed: bool) -> Object:
    document = get_openapi(
        title="gemm-service",
        version=version("gemm-service"),
        description=DESCRIPTION,
        routes=routes,
    )
    models: list[type[BaseModel]] = [schemas.Problem, schemas.Result]
    models += [reply for _, reply in _DRY_RUNS.values()]
    paths = {}
    for operation in OPERATIONS:
        plain, timed = (schemas.request_model(operation, benchmark) for benchmark in (False, True))
        models += [plain, timed]
        paths[f"/v1/{operation.op}"] = {"post": _run(operation, plain)}
        for action in _DRY_RUNS:
            model = timed if action == "benchmark" else plain
            paths[f"/v1/{operation.op}/{action}"] = {"post": _dry_run(operation, action, model)}
    document["paths"] = paths | document["paths"]

    _, found = models_json_schema([(each, "validation") for each in models], ref_template=REFERENCE)
    document["components"]["schemas"] |= found["$defs"]
    problem = {"description": "A problem", "content": _content(errors.MEDIA_TYPE, schemas.Problem)}
    for path, methods in document["paths"].items():
        for route in methods.values():
            route["responses"]["default"] = problem
            if keyed and path not in OPEN_PATHS:
                route["security"] = [{"key": []}]
    if keyed:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document


def _run(operation: type[Config], model: type[BaseModel]) -> Object:
    binary = {"schema": _BINARY}
    result = {
        "description": "The result. In safetensors, it is the tensor `out`.",
        "headers": {
            name: {"description": text, "schema": {"type": "string"}}
            for name, text in _RESULT_HEADERS.items()
        },
        "content": _content(json.MEDIA_TYPE, schemas.Result)
        | {npy.MEDIA_TYPE: binary, safetensors.MEDIA_TYPE: binary},
    }
    return {
        "tags": [operation.op],
        "operationId": operation.op,
        "summary": (operation.__doc__ or "").replace("`", "").rstrip("."),
        "requestBody": _request_body(operation, model, examples.WITH_DATA[operation.op]),
        "responses": {"200": result},
    }


def _dry_run(operation: type[Config], action: str, model: type[BaseModel]) -> Object:
    summary, reply = _DRY_RUNS[action]
    shown = examples.DESCRIBED[operation.op] | examples.WITH_DATA[operation.op]
    return {
        "tags": [operation.op],
        "operationId": f"{action}_{operation.op}",
        "summary": summary,
        "requestBody": _request_body(operation, model, shown),
        "responses": {"200": {"description": "OK", "content": _content(json.MEDIA_TYPE, reply)}},
    }


def _request_body(operation: type[Config], model: type[BaseModel], shown: Object) -> Object:
    part = _BINARY | {"description": "A .npy file."}
    parts: Object = dict.fromkeys(operand_names(operation), part)
    parts["request"] = {
        "type": "string",
        "description": "The JSON document, if there is more to say.",
        "contentMediaType": json.MEDIA_TYPE,
        "contentSchema": _reference(model),
        "examples": ["{}"],
    }
    file = "Tensors by operand name. The document, if any, is the string `__metadata__.request`."
    content = {
        json.MEDIA_TYPE: {
            "schema": _reference(model),
            "examples": {title: {"summary": title, "value": shown[title]} for title in shown},
        },
        multipart.MEDIA_TYPE: {"schema": {"type": "object", "properties": parts}},
        safetensors.MEDIA_TYPE: {"schema": _BINARY | {"description": file}},
    }
    return {"required": True, "content": content}


def _content(media_type: str, model: type[BaseModel]) -> Object:
    return {media_type: {"schema": _reference(model)}}


def _reference(model: type[BaseModel]) -> Object:
    return {"$ref": REFERENCE.format(model=model.__name__)}
