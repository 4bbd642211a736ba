"""The shortcut for `top_k` over a stored table, however many pieces it lies in.

Binding a piece on cold caches takes as long as scanning a megabyte of it.
"""

from collections.abc import Hashable, Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from engines import memory
from engines.errors import DeadlineError
from engines.job import NO_PHASES, TOO_LATE, Job, Piece, added, compile_plan
from engines.kernel import WINDOW_SECONDS, Launch, Plan
from engines.ops.dtypes import DTYPES, Array
from engines.ops.request import TensorSpec
from engines.ranking import Ranking
from engines.shelf import Part, Shelf
from engines.shortcut import LAYOUT_FLAGS
from engines.tensors import Intermediate, Stored, Tensors

LEAST_STEP_SECONDS = WINDOW_SECONDS / 4  # Small pieces share a step.

_Call = tuple[Launch, tuple[Array, ...]]


class _Scan(NamedTuple):
    """Of one piece."""

    segment: int
    part: Part
    form: Hashable | None  # None for the rows themselves.
    launches: Sequence[Launch]


class Search:
    def __init__(
        self, plan: Plan[Any, Any], out: TensorSpec, shelf: Shelf, layout: object,
        scans: list[_Scan],
    ) -> None:  # fmt: skip
        self.plan, self.out = plan, out
        self._shelf, self._layout, self._scans = shelf, layout, scans

    def start(self, tensors: Tensors, deadline: float) -> Job | None:
        """None if the queries or the segments are laid out otherwise, or a form has gone."""
        started, a, table = perf_counter(), _queries(tensors), cast(Stored, tensors["b"])
        if _layout(a, table) != self._layout:
            return None
        problem = self.plan.problem
        calls: list[_Call] = []
        ranking = Ranking(problem.batch, problem.m, problem.top_k)
        for place, part, form, launches in self._scans:
            segment = table.segments[place]
            b: Any = (
                self._shelf.find(segment, part, form) if form else segment.rows[part.first_row :]
            )
            if b is None:
                return None
            calls += [(launch, (a, b, ranking.host)) for launch in launches]
        return SearchJob(self, ranking, calls, deadline, started)


def _queries(tensors: Tensors) -> Any:
    return a.array if isinstance(a := tensors["a"], Intermediate) else a


def _layout(a: Array, table: Stored) -> object:
    return a.dtype, a.flags.num & LAYOUT_FLAGS, [len(segment.rows) for segment in table.segments]


class SearchJob(Job):
    done, _phases = False, NO_PHASES

    def __init__(
        self, search: Search, ranking: Ranking, calls: list[_Call],
        deadline: float, started: float,
    ) -> None:  # fmt: skip
        self.plan, self.deadline = search.plan, deadline
        self.result = np.empty(search.out.shape, DTYPES[search.out.dtype].numpy)
        self._results = {"values": self.result, "indices": np.empty(self.result.shape, np.int64)}
        self._ranking, self._calls, self._call_count = ranking, calls[::-1], len(calls)
        self.seconds = perf_counter() - started

    @property
    def progress(self) -> float:
        return 1 - len(self._calls) / self._call_count

    def step(self) -> None:
        if self.done:
            return
        with self.plan.kernel.engine.lock:
            started = perf_counter()
            if started > self.deadline:
                raise DeadlineError(TOO_LATE)
            while self._calls:
                launch, arrays = self._calls.pop()
                self._phases = added(self._phases, launch(arrays))
                if perf_counter() - started >= LEAST_STEP_SECONDS:
                    break
        if not self._calls:
            self._ranking.write(**self._results)
            self.done = True
        self.seconds += perf_counter() - started


def search_for(
    plan: Plan[Any, Any], tensors: Tensors, pieces: Iterable[Piece], out: TensorSpec, shelf: Shelf
) -> Search | None:
    """None if binding had to make or copy anything, or a piece takes many steps."""
    a, table = _queries(tensors), tensors["b"]
    if not (isinstance(pieces, list) and isinstance(a, np.ndarray) and isinstance(table, Stored)):
        return None
    if not a.flags.forc or memory.address(a) != memory.address(pieces[0].operands["a"].host):
        return None
    if not all(piece.plan.kernel.has_launches(piece.plan) for piece in pieces):
        return None
    scans = []
    for own, operands, first_column in pieces:
        compile_plan(own)
        segment, part = operands["b"].origin
        form = own.kernel.prepared_form(own) if own.prepares else None
        launches = own.kernel.launches_for(own, ["a", "b"], first_column)
        scans.append(_Scan(table.segments.index(segment), part, form, launches))
    return Search(plan, out, shelf, _layout(a, table), scans)
