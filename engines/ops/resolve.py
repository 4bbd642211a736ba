"""From a request of any operation to its problem."""

from collections.abc import Callable, Iterator
from typing import Any

from engines.ops.configs import Config, Gemm, GemmLowp, Mul
from engines.ops.gemm import resolve_gemm
from engines.ops.gemmlowp import resolve_gemmlowp
from engines.ops.mul import resolve_mul
from engines.ops.problem import Resolution
from engines.ops.request import Request
from engines.ops.rules import MAX_EXTENT, MAX_RANK, Violation, one_of

OPERATIONS: dict[type[Config], Callable[[Request, Any], Resolution]] = {
    Gemm: resolve_gemm,
    GemmLowp: resolve_gemmlowp,
    Mul: resolve_mul,
}


def resolve(request: Request) -> Resolution:
    if violations := tuple(_check_operands(request)):
        return Resolution(violations)
    return OPERATIONS[type(request.config)](request, request.config)


def _check_operands(request: Request) -> Iterator[Violation]:
    config, specs = request.config, request.operands
    known = config.required_operands + config.optional_operands
    for name in config.required_operands:
        if name not in specs:
            yield Violation("field.missing", name, f"{config.op} needs the operand {name}")
    for name, spec in specs.items():
        if name not in known:
            message = f"{config.op} has no operand {name}; it takes {one_of(known)}"
            yield Violation("field.unknown", name, message)
        elif spec.quantize and (config.op, name) != ("gemm", "b"):
            message = f"{name} of {config.op} has quantize; only b of gemm takes it"
            yield Violation("b.quantize", f"{name}.quantize", message)
        elif len(spec.shape) > MAX_RANK:
            message = f"{name} has {len(spec.shape)} axes; the limit is {MAX_RANK}"
            yield Violation("shape.too_large", name, message)
        elif max(spec.shape, default=0) > MAX_EXTENT:
            message = f"{name} has shape {list(spec.shape)}; an axis is at most {MAX_EXTENT} long"
            yield Violation("shape.too_large", name, message)
