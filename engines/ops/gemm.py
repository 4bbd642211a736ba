"""GEMM: its rules, and the problem that a request stands for."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engines.errors import InvalidRequestError
from engines.ops.configs import Gemm
from engines.ops.dtypes import COMPLEX, DTYPES, FLOAT8, FLOATS, HALVES
from engines.ops.gemm_problem import (
    FLOAT8_DEPTH,
    FloatEpilogue,
    GemmProblem,
    IntegerEpilogue,
    Phrasing,
)
from engines.ops.operation import LastingView, Layer, Lender, Operation, Recipe, Resolution
from engines.ops.problem import Context, Stack
from engines.ops.product import (
    Layout,
    Product,
    can_stack,
    check_declared_sizes,
    infer_product,
    is_masked,
    lay_out,
)
from engines.ops.promotion import check_known, promoted, typing_of
from engines.ops.request import Request, Shape, TensorSpec
from engines.ops.rules import Violation, one_of
from engines.ops.scalars import (
    NEGLIGIBLE,
    as_complex,
    check_parameters,
    check_scalars,
    factor_for,
    linear_scalars,
    ordinary_factors,
)
from engines.ops.scaled import (
    BYTES,
    LayingOut,
    Scaling,
    Widening,
    counted_dtypes,
    scalings_of,
    suit_float8_units,
    suit_integer_units,
)
from engines.ops.search import as_search
from engines.ops.shapes import batch_runs, broadcasts_to, significant, to_rank

MOST_COPIED_ELEMENTS = 4096  # Of a matrix of B. The kernel for such small ones needs one dtype.
ACTIVATION = "gemm_info.activation"
CODES = {
    "a": "a.dtype.unsupported", "b": "b.dtype.mismatch", "c": "c.dtype.mismatch",
    "bias": "bias.dtype",
}  # fmt: skip


def _resolve(request: Request, config: Gemm) -> Resolution:
    specs, info = request.operands, config.gemm_info
    a, b, phrasing = specs["a"], specs["b"], _phrasing(config, specs)
    alpha, beta = as_complex(config.alpha), as_complex(config.beta)
    if not (beta and "c" in specs):  # Then `c` is neither read nor examined.
        beta = 0
        specs.pop("c", None)

    scalings = scalings_of(config, specs)
    plain = {name: spec.dtype for name, spec in specs.items() if name in CODES.keys() - scalings}
    unknown = [x for name, dtype in plain.items() for x in check_known(name, dtype, CODES[name])]
    if unknown := unknown + [x for scaling in scalings.values() for x in scaling.check()]:
        return Resolution(tuple(unknown))
    addends = [specs[name].dtype for name in ("c", "bias") if name in specs]
    is_real = bool(config.top_k or (info.activation and info.activation.function != "identity"))
    factors = (alpha, beta) if beta else (alpha,)
    dtypes = counted_dtypes(plain.get("a"), plain.get("b"))
    typing = typing_of(dtypes, addends, factors, is_real, config.out.dtype)
    unclear = [
        *typing.check("out.dtype.mismatch"),
        *check_parameters(info.activation, ACTIVATION, typing.sums),
        *_check_complex(config, typing.sums),
        *(_check_quantize(b, typing.sums) if b.quantize else ()),
    ]
    try:
        product = infer_product(a.shape, b.shape, info)
    except InvalidRequestError as error:
        return Resolution((*unclear, *error.violations))
    unclear += product.violations
    misfits = [*check_declared_sizes(config, product), *_check_addends(config, specs, product)]
    if unclear:
        return Resolution((*unclear, *misfits))

    out, (a, b) = typing.out, _as_multiplied(a, b, typing.sums, scalings)
    accumulator = DTYPES[a.dtype].accumulator
    misfits += check_scalars(alpha, beta, info.activation, ACTIVATION, accumulator)

    c_shape = to_rank(specs["c"].shape, len(product.shape)) if "c" in specs and not misfits else ()
    c_rows = c_shape[: len(product.batch + product.rows)]
    fold = math.prod(c_rows) in (1, math.prod(product.batch + product.rows))
    layout = lay_out(product, a, b, info, fold=fold, zeros=alpha == 0)  # As in the BLAS.
    is_plain_sum = accumulator == "float32" and not (layout.zeros or layout.patches or "c" in specs)
    if is_integer := is_plain_sum and suit_integer_units(scalings, product.k):
        a, b = specs["a"], specs["b"]
        layout = lay_out(product, a, b, info, fold=True, zeros=False)
    c, views = None, layout.views
    for name, is_conjugated in (("a", info.conjugate_a), ("b", info.conjugate_b)):
        if is_conjugated and specs[name].dtype in COMPLEX and not layout.zeros:
            views[name] = LastingView((*filter(None, [views.get(name)]), np.conjugate))
    if "b" in views or b.dtype != specs["b"].dtype:  # Its copy is made whole, so it has no pieces.
        layout = layout._replace(weights_axis=None)
    if "c" in specs and not misfits and 0 not in product.shape:
        # Kernels widen it, so that a residual of 16 bits need not leave its device.
        is_half = specs["c"].dtype in HALVES and accumulator == "float32"
        c_dtype = specs["c"].dtype if is_half else accumulator
        c, expanded = _lay_out_c(c_shape, c_dtype, product, layout)
        if expanded != c_shape:
            views["c"] = lambda array: np.broadcast_to(array.reshape(c_shape), expanded)

    dtype = accumulator if config.top_k else out  # Scores are narrowed once they are ranked.
    activation = info.activation.function if info.activation else "identity"
    epilogue: FloatEpilogue | IntegerEpilogue = FloatEpilogue(
        dtype, None if alpha == 1 else factor_for(alpha), factor_for(beta) if c else None, c,
        "bias" in specs, activation,
    )  # fmt: skip
    recipes: dict[str, Recipe] = {}
    if is_integer:
        of_a, of_b, accumulator = "a_zero_point" in specs, "b_zero_point" in specs, "int32"
        epilogue = IntegerEpilogue(dtype, of_a, of_b, "bias" in specs, "scaled", activation)
        views |= scalings["a"].views_for_lines() | scalings["b"].views_for_lines()
    elif scalings and not layout.zeros:
        layout, recipes = _made_of_scaled(layout, scalings)
    if layout.b.quantize and specs["a"].dtype in HALVES:  # Tensor cores take it in fewer terms.
        layout = layout._replace(a=layout.a._replace(dtype=specs["a"].dtype))
    problem = GemmProblem(
        layout.batch, layout.m, layout.n, Context.of(request), layout.a, layout.b, layout.k,
        layout.patches, accumulator, epilogue, config.top_k or 0, layout.constant_b,
        layout.weights_axis, is_masked(config, b, layout.n), info.fast_math, phrasing,
    )  # fmt: skip
    outputs = product.outputs(out, config.top_k)
    resolution = Resolution(tuple(misfits), outputs, problem, views, recipes=recipes)
    is_bare = alpha == 1 and activation == "identity" and specs.keys() == {"a", "b"}
    if config.top_k and is_bare and layout.weights_axis == 0 and not (views or info.transpose_a):
        resolution = resolution._replace(equivalent=as_search(request, config.top_k, outputs))
    if layout.b.quantize and layout.batch == 1 and suit_float8_units(scalings):
        resolution = resolution._replace(equivalent=_in_float8(resolution, problem, scalings["a"]))
    is_widened = a.dtype == "float64" != specs["a"].dtype
    return resolution._replace(rephrase=_blame_widening) if is_widened else resolution


def _phrasing(config: Gemm, specs: Mapping[str, TensorSpec]) -> Phrasing:
    a, b, c, info = specs["a"], specs["b"], specs.get("c"), config.gemm_info
    return Phrasing(
        (a.dtype, b.dtype, config.out.dtype),
        (len(significant(a.shape)), len(significant(b.shape))),
        (c.dtype, c.shape) if c else None,
        abs(as_complex(config.beta)) > NEGLIGIBLE,
        info.broadcast_bias,
        info.reinterpret_input_as_3d or info.depth_output_gemm3d > 0,
        info.convolution is not None,
    )


def _blame_widening(violation: Violation) -> Violation:
    """Kernels speak of the dtype that `a` is multiplied in, which is wider than its own."""
    if "float64" not in violation.message:
        return violation
    cause = "another operand or out.dtype widens the product, so "
    return Violation(violation.code, violation.field, cause + violation.message)


def _as_multiplied(
    a: TensorSpec, b: TensorSpec, sums: str, scaled: Collection[str]
) -> tuple[TensorSpec, TensorSpec]:
    """Kernels sum in the accumulator of `a`, and can widen a float B as they read it."""
    a, b = (x._replace(dtype=sums) if name in scaled else x for name, x in (("a", a), ("b", b)))
    if b.quantize:  # Its error dwarfs that of float32, so kernels need meet no wider `a`.
        return a._replace(dtype="float32"), b
    common = promoted(a.dtype, b.dtype)
    dtype = common if common in HALVES and sums == "float32" else sums
    # In float64, a copy would take far longer than a product of few rows.
    is_large = dtype == "float64" and math.prod(b.shape[-2:]) > MOST_COPIED_ELEMENTS
    stays = b.dtype in FLOATS and dtype in FLOATS and (b.stored or is_large)
    return a._replace(dtype=dtype), b if stays else b._replace(dtype=dtype)


def _made_of_scaled(
    layout: Layout, scalings: Mapping[str, Scaling]
) -> tuple[Layout, dict[str, Recipe]]:
    """B stays narrow where it can. Any other scaled operand is widened."""
    recipes = {
        name: x.recipe(Widening(layout.a.dtype, x.block, layout.views.get(name)))
        for name, x in scalings.items()
    }
    if (b := scalings.get("b")) and layout.a.dtype == "float32" and (form := b.format):
        recipes["b"] = b.recipe(LayingOut(form, b.block, b.is_k_last))
        weights = Stack("float32", 1, layout.k, layout.n, quantize=form)
        layout = layout._replace(b=weights, weights_axis=-1 if layout.constant_b else None)
    return layout, recipes


def _in_float8(resolution: Resolution, problem: GemmProblem, a: Scaling) -> Resolution:
    """The same product, with `a` not widened."""
    count = -(-problem.k // FLOAT8_DEPTH) if a.depth else len(a.parts)
    return resolution._replace(
        problem=replace(problem, a=problem.a._replace(dtype=a.values.dtype), a_scales=count),
        views={**resolution.views, "a_scale": a.view_by_depth()},
        recipes={"b": resolution.recipes["b"]},
    )


def _lay_out_c(shape: Shape, dtype: str, product: Product, layout: Layout) -> tuple[Stack, Shape]:
    """Return `c` as a stack, and the shape it is expanded to where only some row axes repeat."""
    first, last = 0 if layout.folded else len(product.batch), len(product.batch + product.rows)
    batch, rows, columns = shape[:first], shape[first:last], shape[last:]
    if math.prod(rows) > 1:
        rows = product.shape[first:last]
    runs = batch_runs(batch, product.shape[:first])
    stack = Stack(dtype, math.prod(batch), math.prod(rows), math.prod(columns), runs)
    return stack, batch + rows + columns


def _check_complex(config: Gemm, sums: str) -> Iterator[Violation]:
    if config.top_k and sums in COMPLEX:
        yield Violation("top_k.dtype", "top_k", f"{sums} has no order; leave top_k out")
    if (info := config.gemm_info.convolution) and info.groups > 1 and sums in COMPLEX:
        message = f"the product is {sums}, and a convolution in groups must be real"
        yield Violation("convolution.groups", "gemm_info.convolution.groups", message)


def _check_quantize(b: TensorSpec, sums: str) -> Iterator[Violation]:
    if b.dtype not in FLOATS or len(b.shape) != 2:
        message = f"b is {b.dtype} {list(b.shape)}; quantize takes a matrix of {one_of(FLOATS)}"
        yield Violation("b.quantize", "b.quantize", message)
    elif sums in COMPLEX:
        message = f"the product is {sums}, and a quantized one is real; leave quantize out"
        yield Violation("b.quantize", "b.quantize", message)


def _check_addends(
    config: Gemm, specs: dict[str, TensorSpec], product: Product
) -> Iterator[Violation]:
    row = () if product.n == 1 else (product.n,)
    if (bias := specs.get("bias")) and significant(bias.shape) != row:
        message = f"bias has shape {list(bias.shape)}; it must be [N] = [{product.n}]"
        yield Violation("bias.shape", "bias", message)
    if not (c := specs.get("c")):
        return
    matrix = product.rows + product.columns
    seen = f"c has shape {list(c.shape)}"
    if config.gemm_info.broadcast_bias and significant(c.shape[-2:]) != row:
        message = f"{seen}; with broadcast_bias it must be one row, [1, {product.n}]"
        yield Violation("c.shape.broadcast", "c", message)
    elif not broadcasts_to(c.shape, product.shape):
        matrix_fits = broadcasts_to(c.shape[max(len(c.shape) - len(matrix), 0) :], matrix)
        message = f"{seen}; it must broadcast to the result's {list(product.shape)}"
        yield Violation("c.batch" if matrix_fits else "c.shape.full", "c", message)


def _is_scaled(name: str, lent: Lender, document: Mapping[str, Any]) -> bool:
    return lent(name) in FLOAT8 or (
        isinstance(given := document.get(name), dict) and "scale" in given
    )


def _bare_dtype(_: Operation, lent: Lender, name: str, document: Mapping[str, Any]) -> str:
    if name in GEMM.scales:  # A zero point is one of its operand's values.
        return lent(name[0]) if "zero_point" in name and lent(name[0]) in BYTES else "float64"
    a, b = counted_dtypes(*(None if _is_scaled(x, lent, document) else lent(x) for x in "ab"))
    match document.get("b"):
        case {"tensor": _} if name == "a" and b in HALVES:  # They are widened as they are read.
            return "float32"
    factors = promoted(*[x for x in (a, b) if x in DTYPES] or ["float64"])
    if name in ("a", "b"):
        return factors
    match document:  # A `c` or `bias` is added to the sums, so it is as wide as they are.
        case {"out": {"dtype": str(out)}} if out in DTYPES and out not in (factors, *HALVES):
            return promoted(factors, out)
        case {"kernel": str() | dict()} if factors == "float16":  # ACL's kernels need it so.
            return factors
    return "float32" if factors in HALVES else factors


GEMM = Operation(
    Gemm,
    _resolve,
    lambda config: linear_scalars(config.alpha, config.beta, config.gemm_info.activation).operand,
    required={"a": "float32", "b": "float32"},
    usual_result="float32",
    optional=("c", "bias"),
    quantizable=("b",),
    scalable=("a", "b"),
    layer=Layer("a", "b", {x: (DTYPES[x].accumulator,) * 2 for x in FLOATS}, can_stack),
    bare_dtype=_bare_dtype,
    widens_bare=True,
    stand_ins=lambda config: ordinary_factors(alpha=config.alpha, beta=config.beta),
)
