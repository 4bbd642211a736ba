"""Where the rows of A begin. Those of a convolution are patches, with a section for each tap."""

from dataclasses import replace
from typing import Any

import numpy as np

from engines.cpu.jit.native import compiled, copy, write
from engines.cpu.work import Work
from engines.operands.operand import Operand, Operands
from engines.ops.dtypes import DTYPES, Array
from engines.ops.gemm_problem import GemmProblem, Patches
from engines.ops.problem import Stack
from engines.ops.scalars import Scalars


def with_taps_joined(problem: GemmProblem) -> GemmProblem:
    """A row of adjacent taps lies in one piece in A, as it does in B, so it can be one section.

    With few channels, beginning a section takes longer than multiplying it.
    """
    if not (patches := problem.patches) or patches.dilation_x > 1:
        return problem
    k = problem.k * patches.filter_width
    return replace(problem, k=k, patches=patches._replace(filter_width=1))


def describe_patches(work: Work, patches: Patches | None, a: Stack) -> None:
    if patches:
        for name, value in patches._asdict().items():
            setattr(work, name, value)
        work.convolving, work.a_row_stride, work.a_runs[0] = True, a.columns * work.a_size, 0


def find_padding(k: int, a: Stack, operands: Operands, _: Operand) -> Array:
    """A section of `k` elements, and zeros up to the length of a row of `a`."""

    def make() -> Array:
        padding = np.zeros(max(k, a.columns), DTYPES[a.dtype].numpy)
        padding[:k] = Scalars(*operands["scalars"].host).fill
        return padding

    return operands["scalars"].form(a, make)


@compiled
def point_at_rows(
    work: Any, table: int, a: int, row: int, rows: int, block: tuple[int, int, int, int], spare: int
) -> None:
    """Fill the table with where each section of each row begins. See `k_range` for the `block`.

    One that crosses an image's margin is put together in `spare`, which has room for them all.
    """
    section, sections, first, k = block
    if not work.convolving:
        start = a + row * work.a_row_stride + first * work.a_column_stride
        for i in range(rows):
            write(table + 8 * i, start + i * work.a_row_stride)
        return
    line, x = divmod(row, work.out_width)
    image, y = divmod(line, work.out_height)
    first_tap_y, first_tap_x = divmod(section, work.filter_width)
    pixel_bytes, size, skipped = work.a_row_stride, k * work.a_size, first * work.a_size
    line_bytes, padding = work.width * pixel_bytes, work.padding + skipped
    for i in range(rows):
        tap_y, tap_x = first_tap_y, first_tap_x
        top, left = y * work.stride_y - work.top, x * work.stride_x - work.left
        for each in range(sections):
            pixel_y = top + tap_y * work.dilation_y
            at = (left + tap_x * work.dilation_x) * pixel_bytes + skipped
            start = a + (image * work.height + pixel_y) * line_bytes + at
            low, high = max(-at, 0), min(line_bytes - at, size)  # Its bytes within the image.
            if low >= high or not 0 <= pixel_y < work.height:
                start = padding
            elif high - low < size:
                copy(spare, padding, low)
                copy(spare + low, start + low, high - low)
                copy(spare + high, padding, size - high)
                start, spare = spare, spare + size
            write(table + 8 * (each * work.strip_rows + i), start)
            tap_y, tap_x = (tap_y, tap_x + 1) if tap_x + 1 < work.filter_width else (tap_y + 1, 0)
        x += 1
        if x == work.out_width:
            x, y = 0, y + 1
            if y == work.out_height:
                y, image = 0, image + 1
