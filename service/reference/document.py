"""FastAPI describes its own routes. The operations' routes are plain ASGI, and are added here."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute

from engines.ops.configs import Gemm, ProductConfig
from engines.ops.gemm import GEMM
from engines.ops.table import OPERATIONS
from service import errors
from service.access.callers import OPEN_PATHS
from service.jobs.record import Job
from service.reference import examples, schemas, tensors
from service.reference.schemas import Operation
from service.wire import json, multipart, npy, safetensors
from service.wire.chain import ChainConfig

Object = dict[str, Any]

REFERENCE = "#/components/schemas/{model}"
DESCRIPTION = """Matrix multiplication on tuned CPU and OpenCL kernels.
The [console](./) tries them in a browser.

A request is one JSON document plus tensors. Send small operands inside the document, and large ones
as `.npy` parts or as safetensors. `Accept` chooses the form of the result.

A query parameter that a route does not list is refused with 422. A server without a key answers 403
to other sites' pages, and to DNS names that `GEMM_ALLOWED_HOSTS` does not list. A 429, and a 503
that may pass, carry `Retry-After`."""

_BINARY = {"type": "string", "format": "binary"}
_OTHER_FORMS = {
    x: {"schema": _BINARY} for x in (npy.MEDIA_TYPE, safetensors.MEDIA_TYPE, "text/csv")
}
_ANY_RESULT = {json.MEDIA_TYPE: {"schema": {"type": "object"}}, **_OTHER_FORMS}
_PREFER = {
    "name": "Prefer",
    "in": "header",
    "schema": {"type": "string"},
    "description": (
        "`respond-async` saves the request as a job, and answers at once. With `early-result` and "
        "`TE: trailers`, a large result may leave while it is computed; a failure is then told in "
        "the trailer `Gemm-Problem`."
    ),
}
_KEY = {
    "type": "http",
    "scheme": "bearer",
    "description": "`GEMM_API_KEY`, or else the file `api-key` in the server's data folder.",
}
_DRY_RUNS = {
    "validate": "Check a request, from dtypes and shapes alone",
    "estimate": "Price every kernel that could take a request",
    "benchmark": "Time a request on operands that the server makes",
}
_REPORTS: dict[str, tuple[type[BaseModel], type[BaseModel]]] = {  # Of an operation, and of a chain.
    "validate": (schemas.Validation, schemas.Validation),
    "estimate": (schemas.Estimate, schemas.ChainEstimate),
    "benchmark": (schemas.Benchmark, schemas.ChainBenchmark),
}
_RESULT_HEADERS = {
    "Gemm-Engine": "The engine that computed the result.",
    "Gemm-Kernel": "Its kernel. Of a chain, both headers list each name that its steps used.",
    "Gemm-Merged": "The requests that shared the product, this one included.",
    "Server-Timing": "`decode`, `queue`, `compute` and `estimate`, in milliseconds.",
}


def openapi_document(routes: Sequence[BaseRoute], keyed: bool) -> Object:
    document = get_openapi(
        title="gemm-service",
        version=version("gemm-service"),
        description=DESCRIPTION,
        routes=routes,
    )
    models: list[type[BaseModel]] = [schemas.Problem, schemas.StoredResult]
    models += [report for reports in _REPORTS.values() for report in reports]
    paths = {}
    operations: list[Operation] = [*(x.config for x in OPERATIONS.values()), ChainConfig]
    for operation in operations:
        plain, timed = (schemas.request_model(operation, benchmark) for benchmark in (False, True))
        models += [plain, timed, *_results(operation)]
        paths[f"/v1/{operation.op}"] = {"post": _run(operation, plain)}
        for action in _DRY_RUNS:
            model = timed if action == "benchmark" else plain
            paths[f"/v1/{operation.op}/{action}"] = {"post": _dry_run(operation, action, model)}
    models += tensors.MODELS
    document["paths"] = paths | tensors.paths(REFERENCE) | document["paths"]

    _, found = models_json_schema([(each, "validation") for each in models], ref_template=REFERENCE)
    document["components"]["schemas"] |= found["$defs"]
    for unused in ("HTTPValidationError", "ValidationError"):
        document["components"]["schemas"].pop(unused, None)
    job_result = document["paths"]["/v1/jobs/{id}/result"]["get"]["responses"]
    job_result |= {x: paths["/v1/gemm"]["post"]["responses"][x] for x in ("200", "201")}
    job_result["200"] = job_result["200"] | {"content": _ANY_RESULT}
    job_result["304"] = {"description": "`If-None-Match` names this form of the result."}
    problem = {"description": "A problem", "content": _content(errors.MEDIA_TYPE, schemas.Problem)}
    for path, methods in document["paths"].items():
        for route in methods.values():
            route["responses"]["default"] = problem
            route["responses"].pop("422", None)  # FastAPI's own form, which is never sent.
            if keyed and path not in OPEN_PATHS:
                route["security"] = [{"key": []}]
    if keyed:
        document["components"]["securitySchemes"] = {"key": _KEY}
    return document


def _results(operation: Operation) -> list[type[BaseModel]]:
    if operation.op in OPERATIONS and OPERATIONS[operation.op].is_ranked:
        return [schemas.RankedResult]
    if issubclass(operation, ProductConfig):
        return [schemas.Result, schemas.RankedResult]
    return [schemas.ChainResult if operation is ChainConfig else schemas.Result]


def _run(operation: Operation, model: type[BaseModel]) -> Object:
    text = {"schema": {"anyOf": [_reference(each) for each in _results(operation)]}}
    headers = {
        name: {"description": meaning, "schema": {"type": "string"}}
        for name, meaning in _RESULT_HEADERS.items()
    }
    result = {
        "description": "The results, named alike in JSON and safetensors. `.npy` holds only one.",
        "headers": headers,
        "content": {json.MEDIA_TYPE: text, **_OTHER_FORMS},
    }
    stored = {
        "description": "The result was stored. `If-Match` and `If-None-Match` apply to `store_as`.",
        "headers": headers,
        "content": _content(json.MEDIA_TYPE, schemas.StoredResult),
    }
    accepted = {"description": "The job was saved.", "content": _content(json.MEDIA_TYPE, Job)}
    shown = examples.WITH_DATA[operation.op] | (examples.WITH_STORE if operation is Gemm else {})
    return {
        "tags": [operation.op],
        "operationId": operation.op,
        "summary": (operation.__doc__ or "").replace("`", "").rstrip("."),
        "requestBody": _request_body(operation, model, shown),
        "parameters": [_PREFER, *tensors.CONDITIONS],
        "responses": {"200": result, "201": stored, "202": accepted},
    }


def _dry_run(operation: Operation, action: str, model: type[BaseModel]) -> Object:
    summary, reply = _DRY_RUNS[action], _REPORTS[action][operation is ChainConfig]
    shown = examples.DESCRIBED[operation.op] | examples.WITH_DATA[operation.op]
    return {
        "tags": [operation.op],
        "operationId": f"{action}_{operation.op}",
        "summary": summary,
        "requestBody": _request_body(operation, model, shown),
        "responses": {"200": {"description": "OK", "content": _content(json.MEDIA_TYPE, reply)}},
    }


def _request_body(operation: Operation, model: type[BaseModel], shown: Object) -> Object:
    part = _BINARY | {"description": "A .npy file, or a text table."}
    names = OPERATIONS[operation.op].operands if operation.op in OPERATIONS else GEMM.required
    parts: Object = dict.fromkeys(names, part)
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
