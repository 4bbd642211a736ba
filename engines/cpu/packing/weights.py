"""Reads a weight-only B, and widens it into packed panels."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from engines.cpu.jit.code import CACHE_LINE, F32, I8, I16, I32, Code, Value, Vector
from engines.cpu.jit.compiler import Routine
from engines.cpu.jit.elements import lanes_of, load_as, widen
from engines.cpu.machine import ISA
from engines.ops.quantized import NIBBLE_ZERO, PANEL_COLUMNS, Format

LANES = lanes_of(F32)
AHEAD_BYTES = 3072  # In a lone run. Hardware prefetchers stop at each page.
STEPS = 4  # That are read together. Every block of K begins at a multiple of this.


def load_values(
    form: Format, group: Value, column: Value, step: Value, count: int = 1, skipped: Value | int = 0
) -> Iterator[Value]:
    """`count` vectors of adjacent columns, as float32, less their zero points."""
    code, row = (
        group.code,
        group + skipped + form.head_bytes + step // form.row_depth * form.row_bytes,
    )
    columns = [column + lane for lane in range(0, count * LANES, LANES)]
    if form.values == "int4":
        vectors = (_load_nibbles(row, first, step) for first in columns)
    elif form.values == "int8":
        vectors = (code.load(Vector(I8, LANES), row, first).to(F32) for first in columns)
    else:
        vectors = _load_fp8(form, row + column, count)
    for first, values in zip(columns, vectors, strict=True):
        if form.zero_points:
            points = load_as(F32, "float32", LANES, group + form.scales_bytes, first)
            yield values - (points * (1 / form.deficit) if form.deficit > 1 else points)
        else:
            yield values


def load_scales(form: Format, group: Value, column: Value) -> Value:
    """Those for `load_values`."""
    scales = load_as(F32, form.scale_dtype, LANES, group, column)
    return scales * form.deficit if form.deficit > 1 else scales


def _load_fp8(form: Format, start: Value, count: int) -> Generator[Value, None, None]:
    """The bits move to their places in a float16, subnormals and all."""
    code, shorts = start.code, start.code.load(Vector(I8, count * LANES), start).to(I16)
    halves = shorts << 8 if form.values == "float8_e5m2" else shorts << 7 & ~0x4000
    # AVX2 converts twice as fast from memory. LLVM cannot see through the address to undo that.
    spilled = code.spill(halves).pinned() if ISA.name == "avx2" and count > 1 else None
    for first in range(0, count * LANES, LANES):
        if spilled is None:
            yield widen(halves.pick(range(first, first + LANES)), "float16", F32)
        else:
            yield widen(code.load(Vector(I16, LANES), spilled, 2 * first), "float16", F32)


def _load_nibbles(row: Value, column: Value, step: Value) -> Value:
    code = row.code
    words = code.load(Vector(I32, LANES), row, column * 4) >> (step & 7).to(I32) * 4
    if ISA.name != "avx512":
        return ((words & 15) - NIBBLE_ZERO).to(F32)
    # A permutation looks up the low four bits of each lane, which masks, subtracts and converts.
    table = code.constant(Vector(F32, 16), [x - NIBBLE_ZERO for x in range(16)])
    return code.call("llvm.x86.avx512.permvar.sf.512", table.type, table, words)


def neighbouring_steps(code: Code, steps: Value) -> Iterator[list[Value]]:
    """Yield the steps of each turn, inside a loop over most of them and then one over the rest."""
    whole = steps // STEPS * STEPS
    with code.loop(0, whole, STEPS) as step:
        yield [step + d for d in range(STEPS)]
    with code.loop(whole, steps) as step:
        yield [step]


def fetch_ahead(form: Format, group: Value, step: Value, count: int) -> None:
    step_bytes = form.row_bytes // form.row_depth
    for line in range(0, count * step_bytes, CACHE_LINE):
        group.code.prefetch(group + step * step_bytes, form.head_bytes + AHEAD_BYTES + line)


@dataclass(frozen=True)
class PackWeights(Routine):
    """Pack `count` columns from `column` on, and `k` rows from `first` on."""

    form: Format
    panel_columns: int

    def emit(
        self, code: Code, b: Value, column_bytes: Value, column: Value, count: Value, first: Value,
        k: Value, target: Value, panel_bytes: Value,
    ) -> None:  # fmt: skip
        form, row_bytes = self.form, self.panel_columns * 4
        with code.loop(0, count, self.panel_columns) as line:
            within = column + line & PANEL_COLUMNS - 1
            source = b + (column + line - within) * column_bytes
            panel = target + line // self.panel_columns * panel_bytes
            for steps in neighbouring_steps(code, k):
                group, step = source, first + steps[0] & -len(steps)  # Lets LLVM share loads.
                if form.group:
                    group += step // form.group * form.group_bytes(0)
                    step &= form.group - 1
                fetch_ahead(form, group, step, len(steps))
                for lane in range(0, self.panel_columns, LANES):
                    scale = load_scales(form, group, within + lane)
                    for d, done in enumerate(steps):
                        (y,) = load_values(form, group, within + lane, step + d)
                        code.store(y * scale, panel, done * row_bytes + lane * 4)
