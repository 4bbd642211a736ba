"""Problems: requests with every default, broadcast and empty case settled. Kernels see only these.

Every problem is `batch × m × n` outputs, each extent at least 1, written to a C-ordered array of
that shape. It holds no value that `scalars` could, so it is the key of its plans. Its `inputs`
arrive C-ordered, aligned and in native byte order, in any shape.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from engines.ops.configs import KernelInfo
from engines.ops.dtypes import ALL_DTYPES, DTYPES, Array
from engines.ops.quantized import Format
from engines.ops.request import Request
from engines.ops.rules import MAX_RANK

Box = tuple[int, int, int]  # Batches, rows and columns.
LIVE = "live"  # This input is no operand of a request. It comes with the stored `b`.


class Window(NamedTuple):
    """A box of the output, to be computed over all of K.

    It may start at any batch and row. Its first column is a multiple of 256, or of the column
    step that the plan itself chose.
    """

    batches: range
    rows: range
    columns: range


class BatchRun(NamedTuple):
    """Adjacent batch axes along which an operand is not broadcast."""

    inner: int  # Output batches per step along the run.
    length: int
    stride: int  # Stored matrices per step.


MAX_BATCH_RUNS = (MAX_RANK - 1) // 2


class Stack(NamedTuple):
    """An operand's stored matrices, and which of them each output batch reads."""

    dtype: str
    matrices: int
    rows: int  # As stored, so swapped if transposed and 1 if broadcast.
    columns: int
    runs: tuple[BatchRun, ...] = ()
    transposed: bool = False
    quantize: Format | None = None  # Then it is one float32 matrix, not transposed.
    # If above 0 it is a mask, held as so many ascending int64 for each row: the columns that are
    # set. They may repeat, and those outside it mean nothing.
    listed: int = 0

    def matrix_of(self, batch: int) -> int:
        return sum(batch // run.inner % run.length * run.stride for run in self.runs)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.matrices, self.rows, self.columns

    @property
    def nbytes(self) -> int:
        if self.quantize:
            return self.quantize.nbytes(self.rows, self.columns)
        count = self.matrices * self.rows * (self.listed or self.columns)
        return count * ALL_DTYPES[self.dtype].size


class Input(NamedTuple):
    """An operand as kernels read it."""

    stack: Stack
    axes: str  # What its rows and its columns run along: m, n, or "-" if a window needs them all.


class Cut(NamedTuple):
    """The part of an input that a window reads. None is all of an axis."""

    stack: Stack
    batches: range | None
    rows: range | None
    columns: range | None

    @property
    def part(self) -> Stack:
        stack, batches, rows, columns = self
        if batches:
            stack = stack._replace(matrices=len(batches), runs=(BatchRun(1, len(batches), 1),))
        return stack._replace(
            rows=len(rows or ()) or stack.rows, columns=len(columns or ()) or stack.columns
        )


class Context(NamedTuple):
    """What a plan depends on besides the arithmetic."""

    op: str
    kernel: KernelInfo | None  # If the caller forces one.
    stored: frozenset[str]  # Operands whose forms may be kept.
    forms: frozenset[tuple[str, Hashable]]  # Those that exist, each with its operand's name.

    @classmethod
    def of(cls, request: Request) -> Self:
        config, specs = request
        stored = frozenset([name for name, spec in specs if spec.stored])
        forms = frozenset([(name, key) for name, spec in specs for key in spec.forms])
        return cls(config.op, config.kernel, stored, forms)


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    context: Context

    top_k = 0  # If above 0, results are offered to a `Ranking` instead of being written.
    is_copy = False  # Whether the result is its input `a`, which is then handed on as it is.

    @property
    def family(self) -> str:
        """What a kernel must list among its `operations`, to be offered this."""
        return self.context.op

    @property
    def sign(self) -> int:
        """A ranked value times this is its *merit*, of which more is better."""
        return 1

    def floor(self, scalars: Array) -> float:
        """The least merit that is ranked. NaN is lower than any number."""
        return math.nan

    @property
    def inputs(self) -> Mapping[str, Input]:
        """All but `scalars`."""
        raise NotImplementedError

    @property
    def dtype(self) -> str:
        """The one that decides the arithmetic."""
        return next(iter(self.inputs.values())).stack.dtype

    def resized(self, shape: Box, stacks: Mapping[str, Stack]) -> Self:
        """The same operation, with that many outputs of those inputs."""
        raise NotImplementedError

    @property
    def out_dtype(self) -> str:
        raise NotImplementedError

    @property
    def operations(self) -> int:
        """Real arithmetic operations, as peers count them."""
        raise NotImplementedError

    @property
    def weights(self) -> str | None:
        """The stored input that kernels may keep packed, and that workers may hold."""
        return None

    @property
    def weights_axis(self) -> int | None:
        """That of the stored weights along which N runs, if they are one matrix or filter.

        Weights whose rows are columns make a *table*, which is multiplied a piece at a time.
        """
        return None

    @property
    def units(self) -> Box:
        """An excerpt begins and ends on multiples of these."""
        return 1, 1, 1

    @property
    def shape(self) -> Box:
        return self.batch, self.m, self.n

    @property
    def out_bytes(self) -> int:
        if self.top_k:
            return self.batch * self.m * self.top_k * 16
        return self.batch * self.m * self.n * DTYPES[self.out_dtype].size

    def excerpt(self, window: Window) -> tuple[Self, dict[str, Cut]]:
        """The window as a problem of its own, and the cuts of the inputs that it reads in part."""
        axes = [x if len(x) < size else None for x, size in zip(window, self.shape, strict=True)]
        cuts, stacks = dict[str, Cut](), {}
        for name in self.inputs:
            cut, stacks[name] = self._cut(name, *axes)
            cuts |= {name: cut} if any(cut[1:]) else {}
        batches, rows, columns = map(len, window)
        return self.resized((batches, rows, columns), stacks), cuts

    def _cut(
        self, name: str, batches: range | None, rows: range | None, columns: range | None
    ) -> tuple[Cut, Stack]:
        stack, axes = self.inputs[name]
        wanted = batches, *({"m": rows, "n": columns}.get(axis) for axis in axes)
        # An axis of length 1 is broadcast, and so stays.
        cut = Cut(stack, *(x if n > 1 else None for x, n in zip(wanted, stack.shape, strict=True)))
        return cut, cut.part

    def piece(self, n: int, is_kept: bool) -> Self:
        """With `n` of the columns of its weights, whose forms may be kept or not."""
        raise NotImplementedError
