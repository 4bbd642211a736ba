"""The table of operations. Routes, chains, jobs, OpenAPI and `/v2` serve whatever stands here."""

from collections.abc import Iterator

from engines.ops.add import ADD
from engines.ops.attention import ATTENTION
from engines.ops.gather import TAKE, VIEW
from engines.ops.gemm import GEMM
from engines.ops.gemmlowp import GEMMLOWP
from engines.ops.mul import MUL
from engines.ops.operation import Operation, Resolution
from engines.ops.request import Request
from engines.ops.rowwise import NORMALIZE, SOFTMAX
from engines.ops.rules import MAX_EXTENT, MAX_RANK, Violation, one_of
from engines.ops.search import SEARCH

OPERATIONS = {
    operation.name: operation
    for operation in (GEMM, GEMMLOWP, MUL, ADD, SEARCH, NORMALIZE, SOFTMAX, TAKE, VIEW)
}
ALL_OPERATIONS = OPERATIONS | {ATTENTION.name: ATTENTION}  # With those that only folding makes.


def resolve(request: Request) -> Resolution:
    operation = ALL_OPERATIONS[request.config.op]
    if violations := tuple(_check_operands(operation, request)):
        return Resolution(violations)
    return operation.resolve(request, request.config)


def _check_operands(operation: Operation, request: Request) -> Iterator[Violation]:
    op, specs = operation.name, request.operands
    for name in operation.required:
        if name not in specs:
            yield Violation("field.missing", name, f"{op} needs the operand {name}")
    for name, spec in request.specs:
        if name not in operation.operands + operation.scales:
            message = f"{op} has no operand {name}; it takes {one_of(operation.operands)}"
            yield Violation("field.unknown", name, message)
        elif spec.quantize and name not in operation.quantizable:
            message = f"{name} of {op} has quantize; only b of gemm takes it"
            yield Violation("b.quantize", f"{name}.quantize", message)
        elif len(spec.shape) > MAX_RANK:
            message = f"{name} has {len(spec.shape)} axes; the limit is {MAX_RANK}"
            yield Violation("shape.too_large", name, message)
        elif spec.shape and max(spec.shape) > MAX_EXTENT:
            message = f"{name} has shape {list(spec.shape)}; an axis is at most {MAX_EXTENT} long"
            yield Violation("shape.too_large", name, message)
