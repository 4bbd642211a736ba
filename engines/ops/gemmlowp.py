"""Integer GEMM: its rules, and the problem that a request stands for."""

from collections.abc import Callable, Iterator

import numpy as np

from engines.errors import InvalidRequestError
from engines.ops.configs import GemmLowp
from engines.ops.dtypes import DTYPES, Array
from engines.ops.gemm_problem import GemmProblem, IntegerEpilogue
from engines.ops.operation import Layer, Lender, Operation, Resolution
from engines.ops.output_stage import channel_parameters, check_stage, stage_kind, stage_scalars
from engines.ops.problem import Context
from engines.ops.product import (
    Product,
    can_stack,
    check_declared_sizes,
    infer_product,
    is_masked,
    lay_out,
    total_depth,
)
from engines.ops.request import Arrays, Request, TensorSpec
from engines.ops.rules import Violation
from engines.ops.scalars import Scalars
from engines.ops.shapes import significant

ZERO_POINTS = "a_zero_point", "b_zero_point"
INPUT_DTYPES = ("uint8", "int8")


def _resolve(request: Request, config: GemmLowp) -> Resolution:
    specs, info, stage = request.operands, config.gemm_info, config.gemm_info.output_stage
    a, b = specs["a"], specs["b"]
    violations = list(_check_dtypes(config, specs))
    try:
        product = infer_product(a.shape, b.shape, info)
    except InvalidRequestError as error:
        return Resolution((*violations, *error.violations))
    violations += [*product.violations, *check_declared_sizes(config, product)]
    if a.dtype in INPUT_DTYPES and b.dtype in INPUT_DTYPES:
        violations += _check_zero_points(config, specs, product)
    if (bias := specs.get("bias")) and significant(bias.shape) != significant((product.n,)):
        message = f"bias has shape {list(bias.shape)}; it must be [N] = [{product.n}]"
        violations.append(Violation("stage.bias.shape", "bias", message))
    if stage:
        violations += check_stage(stage, product.n)
    if violations:
        return Resolution(tuple(violations))

    layout = lay_out(product, a, b, info, fold=True, zeros=False)
    of_a, of_b = (bool(np.any(getattr(config, x))) and not layout.zeros for x in ZERO_POINTS)
    dtype, kind = (stage.dtype, stage_kind(stage)) if stage else ("int32", None)
    problem = GemmProblem(
        layout.batch, layout.m, layout.n, Context.of(request), layout.a, layout.b, layout.k,
        layout.patches, "int32", IntegerEpilogue(dtype, of_a, of_b, bias is not None, kind),
        config.top_k or 0, layout.constant_b, layout.weights_axis, is_masked(config, b, layout.n),
    )  # fmt: skip
    vectors = {x: _repeated(y.stack.columns) for x, y in problem.inputs.items() if x not in specs}
    return Resolution((), product.outputs(dtype, config.top_k), problem, layout.views | vectors)


def _repeated(length: int) -> Callable[[Array], Array]:
    """For one value, or one for each row of a batch, or all."""
    return lambda x: x if len(x) == length else x[None].repeat(length // len(x), axis=0)


def _arguments(config: GemmLowp) -> Arrays:
    stage = config.gemm_info.output_stage
    points = {name: np.array(getattr(config, name), np.int32, ndmin=1) for name in ZERO_POINTS}
    scalars = stage_scalars(stage) if stage else Scalars()
    fill = points["a_zero_point"][:1].sum()
    return (
        scalars._replace(fill=fill).operand | points | (channel_parameters(stage) if stage else {})
    )


def _bare_dtype(_: Operation, __: Lender, name: str, ___: object) -> str:
    if name == "bias":
        return "int32"
    message = f'{name} has no dtype; write {{"dtype": "uint8", "data": ...}}, or int8'
    raise InvalidRequestError([Violation(f"lowp.{name}.dtype", name, message)])


def _check_dtypes(config: GemmLowp, specs: dict[str, TensorSpec]) -> Iterator[Violation]:
    for name in ("a", "b"):
        if (dtype := specs[name].dtype) not in INPUT_DTYPES:
            yield Violation(f"lowp.{name}.dtype", name, f"{name} is {dtype}; use uint8 or int8")
    if (bias := specs.get("bias")) and bias.dtype != "int32":
        yield Violation("stage.bias.dtype", "bias", f"bias is {bias.dtype}; use int32")
    stage, wanted = config.gemm_info.output_stage, config.out.dtype
    if stage and wanted not in (None, stage.dtype):
        message = f"out.dtype is {wanted}, but the output stage gives {stage.dtype}"
        yield Violation("stage.out.dtype", "out.dtype", message)
    elif not stage and wanted not in (None, "int32"):
        message = f"out.dtype is {wanted}; without gemm_info.output_stage the result is int32"
        yield Violation("lowp.out.dtype", "out.dtype", message)


def _check_zero_points(
    config: GemmLowp, specs: dict[str, TensorSpec], product: Product
) -> Iterator[Violation]:
    # Padding holds A's zero point, so an image has only one.
    rows = (1, "a convolution takes one") if product.patches else (product.m, "")
    reaches = []
    for name, (length, advice) in (("a", rows), ("b", (product.n, ""))):
        field, dtype = f"{name}_zero_point", specs[name].dtype
        points, (least, most) = np.array(getattr(config, field), ndmin=1), DTYPES[dtype].limits
        if len(points) not in (1, length):
            advice = advice or f"give one, or {'M' if name == 'a' else 'N'} = {length}"
            message = f"{field} has {len(points)} values; {advice}"
            yield Violation("lowp.zero_point.length", field, message)
        if wrong := points[(points < least) | (points > most)].tolist():
            message = f"{field} holds {wrong[0]}; for {dtype} it must be {least} to {most}"
            yield Violation("lowp.zero_point.range", field, message)
            return
        reaches.append(int(np.maximum(points - least, most - points).max(initial=1)))
    deepest = (2**31 - 1) // (reaches[0] * reaches[1])
    if total_depth(product) > deepest:
        message = (
            f"K is {total_depth(product)}; with terms up to {reaches[0]} × {reaches[1]}, "
            f"an int32 sum is safe up to K = {deepest}"
        )
        yield Violation("lowp.k.overflow", "a", message)


GEMMLOWP = Operation(
    GemmLowp,
    _resolve,
    _arguments,
    required={"a": "uint8", "b": "int8"},
    usual_result="int32",
    optional=("bias",),
    tensor_fields=ZERO_POINTS,
    layer=Layer("a", "b", dict.fromkeys(INPUT_DTYPES, ("uint8", "int32")), can_stack),
    bare_dtype=_bare_dtype,
)
