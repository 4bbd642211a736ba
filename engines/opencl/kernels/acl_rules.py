"""The limits of ACL's kernels, as they stood in November 2023."""

from collections.abc import Iterator, Sequence

from engines.opencl.device.device import Device
from engines.opencl.kernels.packing import CHANNEL_TYPES, Packing
from engines.ops.configs import LhsInfo, RhsInfo
from engines.ops.gemm_problem import GemmProblem
from engines.ops.rules import Violation, one_of
from engines.ops.shapes import significant

VECTOR_SIZES = (1, 2, 3, 4, 8, 16)
PIXEL_MULTIPLES = (4, 8, 16)


def check_operands(problem: GemmProblem, kernel: str) -> Iterator[Violation]:
    assert problem.phrasing
    (dtype, b_dtype, out), ranks, c, reads_c, broadcast_bias, is_3d, convolves = problem.phrasing
    multiplied = dtype if problem.accumulator == "float32" else problem.accumulator
    if multiplied not in ("float32", "float16"):
        message = f"a is {multiplied}; {kernel} takes float32 or float16"
        yield Violation("a.dtype.unsupported", "a", message)
    if b_dtype != dtype and not problem.b.quantize:
        message = f"b is {b_dtype} but a is {dtype}; {kernel} needs one dtype; use tiled"
        yield Violation("b.dtype.mismatch", "b", message)
    if out not in (None, dtype):
        message = f"out.dtype is {out}; {kernel} gives the dtype of a, {dtype}"
        yield Violation("out.dtype.mismatch", "out.dtype", message)
    if convolves:
        message = f"{kernel} cannot read K-sections; use the kernel tiled"
        yield Violation("convolution.unsupported", "gemm_info.convolution", message)
        return
    for name, rank, most in zip("ab", ranks, (4, 3), strict=True):
        if rank > most:
            message = f"{name} has {rank} axes; {kernel} takes at most {most}"
            yield Violation(f"{name}.rank", name, message)
    if not c:
        return
    c_dtype, c_shape = c
    one_row = len(significant(c_shape)) <= 1 if broadcast_bias is None else broadcast_bias
    if is_3d and not one_row:
        message = (
            f"c has shape {list(c_shape)} and is not broadcast; in a 3D mode, {kernel} takes it "
            "only as one row, with broadcast_bias"
        )
        yield Violation("c.3d_needs_broadcast", "c", message)
    if reads_c and c_dtype != dtype:
        message = f"c is {c_dtype}; {kernel} needs the dtype of a, {dtype}"
        yield Violation("c.dtype.mismatch", "c", message)


def check_native(lhs: LhsInfo, rhs: RhsInfo) -> Iterator[Violation]:
    yield from _among("lhs_info.m0", lhs.m0, range(1, 9))
    yield from _among("rhs_info.k0", rhs.k0, VECTOR_SIZES)
    yield from _among("rhs_info.n0", rhs.n0, VECTOR_SIZES)
    if rhs.export_to_cl_image:
        message = "native reads B unpacked; for an image, use reshaped or reshaped_only_rhs"
        yield Violation("image.unsupported", "kernel.rhs_info.export_to_cl_image", message)


def check_reshaped_only_rhs(lhs: LhsInfo, rhs: RhsInfo) -> Iterator[Violation]:
    yield from _among("lhs_info.m0", lhs.m0, range(1, 9))
    yield from _among("rhs_info.k0", rhs.k0, VECTOR_SIZES[1:])
    yield from _among("rhs_info.n0", rhs.n0, VECTOR_SIZES[1:])
    yield from _positive("rhs_info.h0", rhs.h0)
    yield from _check_pixels(rhs)


def check_reshaped(lhs: LhsInfo, rhs: RhsInfo) -> Iterator[Violation]:
    if lhs.k0 != rhs.k0:
        message = f"lhs_info.k0 is {lhs.k0} and rhs_info.k0 is {rhs.k0}; they must be equal"
        yield Violation("tiles.k0.mismatch", "kernel.rhs_info.k0", message)
    if lhs.transpose == rhs.transpose:
        message = f"transpose is {str(lhs.transpose).lower()} on both sides; set it on exactly one"
        yield Violation("tiles.transpose.same", "kernel.rhs_info.transpose", message)
    yield from _among("lhs_info.m0", lhs.m0, range(2, 9))
    if lhs.transpose:
        yield from _among(
            "lhs_info.m0", lhs.m0, (2, 3, 4, 8), "lhs_info.m0.transposed", "transposed, "
        )
    yield from _among("lhs_info.k0", lhs.k0, VECTOR_SIZES)
    yield from _positive("lhs_info.v0", lhs.v0)
    yield from _among("rhs_info.k0", rhs.k0, VECTOR_SIZES)
    yield from _among("rhs_info.n0", rhs.n0, VECTOR_SIZES)
    yield from _positive("rhs_info.h0", rhs.h0)
    if rhs.transpose and rhs.k0 == 1:
        yield from _among(
            "rhs_info.k0", 1, VECTOR_SIZES[1:], "rhs_info.k0.transposed", "transposed, "
        )
    yield from _check_pixels(rhs)


def check_image(dtype: str, packing: Packing | None, device: Device) -> Iterator[Violation]:
    """`packing` is absent if the tiles are too wrong to give B a packed shape."""
    field = "kernel.rhs_info.export_to_cl_image"
    if dtype not in CHANNEL_TYPES:
        yield Violation(
            "image.dtype", field, f"b is {dtype}; an image holds {one_of(CHANNEL_TYPES)}"
        )
    if device.max_image is None:
        yield Violation("image.device", field, f"{device.name} has no images; set it to false")
    elif packing:
        widest, tallest = device.max_image
        if (width := packing.width // 4) > widest:
            message = f"packed B is {width} pixels wide, and the limit is {widest}; lower h0 or n0"
            yield Violation("image.width", field, message)
        if (height := packing.stack.matrices * packing.rows) > tallest:
            message = (
                f"packed B is {height} pixels high, and the limit is {tallest}; raise h0 or n0"
            )
            yield Violation("image.height", field, message)


def _check_pixels(rhs: RhsInfo) -> Iterator[Violation]:
    if rhs.export_to_cl_image:
        name, value = ("k0", rhs.k0) if rhs.transpose else ("n0", rhs.n0)
        when = f"in an image with transpose {str(rhs.transpose).lower()}, "
        yield from _among(f"rhs_info.{name}", value, PIXEL_MULTIPLES, f"image.{name}", when)


def _among(
    field: str, value: int | None, allowed: Sequence[int], code: str = "", when: str = ""
) -> Iterator[Violation]:
    if value not in allowed:
        message = f"{field} is {value}; {when}it must be {one_of(allowed)}"
        yield Violation(code or f"{field}.range", f"kernel.{field}", message)


def _positive(field: str, value: int | None) -> Iterator[Violation]:
    if value is None or value < 1:
        message = f"{field} is {value}; it must be at least 1"
        yield Violation(f"{field}.range", f"kernel.{field}", message)
