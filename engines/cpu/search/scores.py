"""The one routine that gives a row its final score, and what it needs of a query."""

from dataclasses import dataclass

from engines.cpu.jit.code import F64, I64, Code, Value
from engines.cpu.jit.compiler import Routine
from engines.cpu.output.selection import offer_scores, worst_of
from engines.cpu.search.layout import Query
from engines.cpu.search.rows import WIDE, Total, chunks_of, widen_row
from engines.cpu.search.screen import quantize_query, set_bar
from engines.cpu.work import field
from engines.ops.configs import Metric


@dataclass(frozen=True)
class _OfSearch(Routine):
    dtype: str  # Of the query, or of the row.
    metric: Metric
    screens: bool


@dataclass(frozen=True)
class PrepareQuery(_OfSearch):
    def emit(
        self, code: Code, work: Value, query: Value, record: Value, wide: Value, heap: Value,
        spare: Value,
    ) -> None:  # fmt: skip
        squares = widen_row(query, self.dtype, field(work, "k"), wide)
        code.store(code.lanewise("sqrt", squares), record, Query.NORM)
        if self.screens:
            quantize_query(work, self.metric, record, wide, spare)
            set_bar(work, self.metric, record, worst_of(heap))


@dataclass(frozen=True)
class Rescore(_OfSearch):
    """Offer the row's merit to the query's heap: its score, or its distance negated."""

    def emit(
        self, code: Code, work: Value, row: Value, record: Value, wide: Value, heap: Value,
        column: Value,
    ) -> None:  # fmt: skip
        total, squares = Total(code), Total(code)
        for at, x in chunks_of(row, self.dtype, field(work, "k")):
            query = code.load(WIDE, wide, at)
            total.add(query - x) if self.metric == "l2" else total.add(query, x)
            if self.metric == "cosine":
                squares.add(x)
        merit = -total.root if self.metric == "l2" else total.sum
        if self.metric == "cosine":
            norms = squares.root * code.load(F64, record, Query.NORM)
            merit = code.where(norms.equals(0), 0, code.clip(merit / norms, -1, 1))
        with code.when(~(merit < worst_of(heap))):
            offer_scores(work, heap, merit.splat(1), column, code.constant(I64, 1))
        if self.screens:
            set_bar(work, self.metric, record, worst_of(heap))
