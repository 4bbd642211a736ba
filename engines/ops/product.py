"""The geometry of a matrix product, which float and integer GEMM share."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np

from engines.errors import InvalidRequestError
from engines.ops.configs import Convolution, Gemm, GemmLowp, ProductConfig, ProductInfo
from engines.ops.dtypes import DTYPES, Array
from engines.ops.gemm_problem import Patches
from engines.ops.operation import LastingView
from engines.ops.problem import Stack
from engines.ops.quantized import FORMATS
from engines.ops.request import Request, Shape, TensorSpec
from engines.ops.rules import Violation
from engines.ops.shapes import batch_runs, broadcast, check_out_shape, significant

FROM_OIHW = 2, 3, 1, 0


class Product(NamedTuple):
    """A product in the caller's terms. The result's shape is batch + rows + columns."""

    batch: Shape
    rows: Shape  # No axis for a vector, two for 3D output, three for a convolution.
    columns: Shape
    k: int
    a_batch: Shape = ()
    b_batch: Shape = ()
    patches: Patches | None = None
    violations: tuple[
        Violation, ...
    ] = ()  # Violations that still leave a shape to check others by.

    @property
    def m(self) -> int:
        return math.prod(self.rows)

    @property
    def n(self) -> int:
        return math.prod(self.columns)

    @property
    def shape(self) -> Shape:
        return self.batch + self.rows + self.columns

    def out_shape(self, top_k: int | None) -> Shape:
        return (*self.batch, *self.rows, top_k) if top_k else self.shape

    def outputs(self, dtype: str, top_k: int | None) -> dict[str, TensorSpec]:
        out = TensorSpec(dtype, self.out_shape(top_k))
        return {"values": out, "indices": TensorSpec("int64", out.shape)} if top_k else {"out": out}


def infer_product(a: Shape, b: Shape, info: ProductInfo) -> Product:
    """Raises InvalidRequestError if the operands have no product to speak of."""
    if info.convolution:
        return _convolution(a, b, info, info.convolution)
    if scalars := [name for name, shape in (("a", a), ("b", b)) if not shape]:
        message = "{} is a scalar; it needs at least one axis"
        raise InvalidRequestError([Violation(f"{x}.rank", x, message.format(x)) for x in scalars])

    left = _swapped(a) if info.transpose_a else a
    right = _swapped(b) if info.transpose_b else b
    row_axes = 2 if info.reinterpret_input_as_3d else 1
    a_batch, rows, k = left[: -1 - row_axes], left[-1 - row_axes : -1], left[-1]
    b_batch, b_k, columns = (right[:-2], right[-2], right[-1:]) if len(b) > 1 else ((), b[0], ())
    m, depth = math.prod(rows), info.depth_output_gemm3d

    violations = []
    if k != b_k:
        message = f"a {list(a)} has K = {k} but b {list(b)} has K = {b_k}; they must be equal"
        if columns == (k,):
            message += f" (they are with transpose_b {str(not info.transpose_b).lower()})"
        violations.append(Violation("shape.k.mismatch", "b", message))
    batch = broadcast(a_batch, b_batch)
    if batch is None:
        message = (
            f"the batch axes of a, {list(a_batch)}, and of b, {list(b_batch)}, do not broadcast; "
            "each pair must be equal or hold a 1"
        )
        violations.append(Violation("b.batch", "b", message))
    if depth and m % depth:
        message = f"depth_output_gemm3d is {depth}; it must divide M = {m}"
        violations.append(
            Violation("gemm3d.depth.divides", "gemm_info.depth_output_gemm3d", message)
        )
    if batch is None or (depth and m % depth):
        raise InvalidRequestError(violations)
    rows = (depth, m // depth) if depth else (m,) if rows else ()
    return Product(batch, rows, columns, k, a_batch, b_batch, violations=tuple(violations))


def _swapped(shape: Shape) -> Shape:
    return shape[:-2] + shape[-2:][::-1]


def _convolution(a: Shape, b: Shape, info: ProductInfo, convolution: Convolution) -> Product:
    violations = [
        Violation("convolution.rank", name, f"{name} has shape {list(shape)}; it must be {form}")
        for name, shape, form in (("a", a, "[batch, H, W, C]"), ("b", b, "[kh, kw, C, N]"))
        if len(shape) != 4
    ]
    violations += [
        Violation("convolution.options", f"gemm_info.{name}", f"a convolution takes no {name}")
        for name in ProductInfo.model_fields
        if name != "convolution" and getattr(info, name)
    ]
    if violations:
        raise InvalidRequestError(violations)

    is_oihw = convolution.filter_layout == "oihw"
    images, height, width, channels = a
    taps_y, taps_x, depth, n = (b[axis] for axis in FROM_OIHW) if is_oihw else b
    (stride_y, stride_x), (dilation_y, dilation_x) = convolution.stride, convolution.dilation
    top, bottom, left, right = convolution.padding
    padded = [top + height + bottom, left + width + right]
    span = [(taps_y - 1) * dilation_y + 1, (taps_x - 1) * dilation_x + 1]
    hint = _layout_hint(a, b, is_oihw)
    groups = convolution.groups
    if channels % groups or n % groups:
        message = f"groups is {groups}; it must divide both C = {channels} and N = {n}"
        field = "gemm_info.convolution.groups"
        violations.append(Violation("convolution.groups", field, message))
    elif groups > 1 and channels != groups * depth:
        message = (
            f"each of {groups} groups has {channels // groups} of the channels of a {list(a)}, "
            f"but b {list(b)} has {depth}; they must agree"
        )
        violations.append(Violation("shape.k.mismatch", "b", message + hint))
    elif channels != groups * depth:
        message = (
            f"a {list(a)} has {channels} channels but b {list(b)} has {depth}; they must agree"
        )
        violations.append(Violation("shape.k.mismatch", "b", message + hint))
    if not (taps_y and taps_x and span[0] <= padded[0] and span[1] <= padded[1]):
        message = (
            f"the {taps_y}×{taps_x} filter spans {span} and the padded image is {padded}; "
            f"the filter must have taps and fit inside{hint}"
        )
        raise InvalidRequestError([*violations, Violation("convolution.window", "b", message)])
    out = (padded[0] - span[0]) // stride_y + 1, (padded[1] - span[1]) // stride_x + 1
    patches = Patches(
        height, width, *out, taps_y, taps_x, stride_y, stride_x, dilation_y, dilation_x, top, left
    )
    return Product(
        (), (images, *out), (n,), channels // groups, patches=patches, violations=tuple(violations)
    )


def _layout_hint(a: Shape, b: Shape, is_oihw: bool) -> str:
    if a[3] == b[1] != b[2] and not is_oihw:
        return " (b looks like PyTorch's [N, C, kh, kw]; set convolution.filter_layout to oihw)"
    if a[1] == b[1] != a[3]:
        layout = "" if is_oihw else ", and set convolution.filter_layout to oihw"
        return f" (a looks like PyTorch's [batch, C, H, W]; permute it by 0, 2, 3, 1{layout})"
    return ""


def _from_oihw(filters: Array) -> Array:
    return filters.transpose(FROM_OIHW)


def total_depth(product: Product) -> int:
    """K over all sections."""
    patches = product.patches
    return product.k * (patches.filter_height * patches.filter_width if patches else 1)


def check_declared_sizes(config: ProductConfig, product: Product) -> Iterator[Violation]:
    yield from check_out_shape(config.out, product.out_shape(config.top_k))
    if (config.top_k or 0) > product.n:
        message = f"top_k is {config.top_k}, but a row has only N = {product.n} results"
        yield Violation("top_k.range", "top_k", message)
    if not config.kernel:
        return
    sizes = (
        ("a.shape.k", "k", total_depth(product)),
        ("a.shape.m", "m", product.m),
        ("b.shape", "n", product.n),
    )
    for code, name, actual in sizes:
        declared = getattr(config.kernel, name)
        if declared not in (None, actual):
            message = (
                f"kernel.{name} is {declared}, but the operands give {name.upper()} = {actual}"
            )
            yield Violation(code, f"kernel.{name}", message)


class Layout(NamedTuple):
    """A product in a kernel's terms, and the way from the caller's `a` and `b` to that."""

    batch: int
    m: int
    n: int
    k: int
    a: Stack
    b: Stack
    views: dict[str, Callable[[Array], Array]]
    patches: Patches | None = None
    constant_b: bool = False
    weights_axis: int | None = None
    folded: bool = False  # The caller's batch axes have become rows.
    zeros: bool = False  # The sum is empty, so one column and one row of zeros stand in.


def lay_out(
    product: Product, a: TensorSpec, b: TensorSpec, info: ProductInfo, *, fold: bool, zeros: bool
) -> Layout:
    """`fold` allows batches that share one B to become rows; `zeros` says that no sum is needed."""
    batch, m, n, k = math.prod(product.batch), product.m, product.n, product.k
    if not batch * m * n:  # Nothing will run, but a reply still names an engine and a kernel.
        batch, m, n, zeros = 1, 1, 1, True
    if zeros or 0 in a.shape:
        left, right = Stack(a.dtype, 1, m, 1), Stack("float32" if b.quantize else b.dtype, 1, 1, n)
        stand_ins = {"a": _zeros_for(left), "b": _zeros_for(right)}
        return Layout(batch, m, n, 1, left, right, stand_ins, zeros=True)
    if product.patches:
        pixels = Stack(a.dtype, a.shape[0], a.shape[1] * a.shape[2], a.shape[3])
        filters, axis = (
            Stack(b.dtype, 1, total_depth(product), n),
            -1 if b.stored and k == a.shape[3] else None,
        )
        layout = Layout(1, m, n, k, pixels, filters, {}, product.patches, b.stored, axis)
        if info.convolution and info.convolution.filter_layout == "oihw":
            return layout._replace(views={"b": LastingView((_from_oihw,))}, weights_axis=None)
        return layout

    # A matrix of one row or column is its own transpose, so it is read along its length.
    a_transposed = info.transpose_a and min(m, k) > 1
    views: dict[str, Callable[[Array], Array]] = {}
    if a_transposed and info.reinterpret_input_as_3d:  # No strides describe these rows.
        a_transposed, views["a"] = False, np.matrix_transpose
    if b.column_major:
        views["b"] = np.matrix_transpose
    b_transposed = info.transpose_b != b.column_major if min(n, k) > 1 else n < k
    right = _stack(b.dtype, product.b_batch, product.batch, (k, n), b_transposed)
    if b.quantize:
        right = Stack("float32", 1, k, n, quantize=FORMATS[b.quantize])
    axis = (0 if info.transpose_b else -1) if b.stored and len(b.shape) == 2 else None
    if fold and batch > 1 and right.matrices == 1 and not a_transposed:
        left = Stack(a.dtype, 1, batch * m, k)
        return Layout(1, batch * m, n, k, left, right, views, None, b.stored, axis, folded=True)
    left = _stack(a.dtype, product.a_batch, product.batch, (m, k), a_transposed)
    return Layout(batch, m, n, k, left, right, views, None, b.stored, axis)


def _zeros_for(stack: Stack) -> Callable[[Array], Array]:
    return lambda _: np.zeros(stack.shape, DTYPES[stack.dtype].numpy)


def is_masked(config: Gemm | GemmLowp, b: TensorSpec, n: int) -> bool:
    """Whether `top_k` ranks the rows of a table, some of which may be deleted."""
    is_table = config.gemm_info.transpose_b and len(b.shape) == 2 and b.shape[0] == n
    return bool(config.top_k and is_table and b.is_edited)


def can_stack(request: Request) -> bool:
    """Whether nothing but `a` speaks of particular rows."""
    config, specs = cast(Gemm | GemmLowp, request.config), request.operands
    info, kernel = config.gemm_info, config.kernel
    is_3d = info.reinterpret_input_as_3d or info.depth_output_gemm3d
    is_declared = config.out.shape is not None or (kernel and kernel.m is not None)
    is_by_row = "c" in specs or np.size(getattr(config, "a_zero_point", 0)) > 1
    is_by_row |= bool(getattr(config, "a_block", None)) or any(
        significant(specs[x].shape) for x in ("a_scale", "a_zero_point") if x in specs
    )
    is_matrix = len(specs["b"].shape) == 2 and 0 not in specs["b"].shape
    is_own = info.transpose_a or info.convolution or is_3d or is_declared or is_by_row
    return is_matrix and not is_own


def _stack(dtype: str, own: Shape, batch: Shape, size: tuple[int, int], transposed: bool) -> Stack:
    rows, columns = size[::-1] if transposed else size
    return Stack(dtype, math.prod(own), rows, columns, batch_runs(own, batch), transposed)
