"""Exact search: its rules, and the problem that a request stands for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np

from engines.memo import lazy
from engines.ops.configs import Metric, Search
from engines.ops.dtypes import FLOATS, Array
from engines.ops.filters import FILTERS, NO_ROW, check_filter, mask_of, sorted_lists
from engines.ops.operation import Layer, Lender, Merging, Operation, Resolution, whole_dtype_of
from engines.ops.problem import LIVE, Box, Context, Input, Problem, Stack, Window
from engines.ops.request import Arrays, Request, TensorSpec
from engines.ops.rules import Violation, one_of
from engines.ops.scalars import Scalars
from engines.ops.shapes import check_out_shape

DTYPES_TAKEN = (*FLOATS, "uint8", "int8")
SPARSE = 64  # A list of under one row in so many is quicker to read alone than to merge.
CENTRE_SAMPLES = 127
LEAST_SEARCHED_ROWS = 2048  # Under this, a screen would not repay `top_k` the pricing of it.
LEAST_MERGED_K = 16  # Requests merge if their k round up to one power of two, or to this.


@dataclass(frozen=True)
class SearchProblem(Problem):
    """The best `top_k` of n rows for each of m queries, by their scores in float64.

    A row qualifies if it is set in `only` and `live`, and clear in `skip`.
    """

    a: Stack
    b: Stack
    masks: tuple[tuple[str, Stack], ...]  # Each has one row, or one for each query.
    metric: Metric
    result: str  # The dtype of the values.
    top_k: int = 0
    sparsity: int = 1  # At most one row in so many qualifies.
    constant_b: bool = False
    is_product: bool = False  # It is gemm's `top_k`, which has no threshold and ranks NaN last.
    keeps_rows: bool = True  # Unless a device has room only for the screen of the whole table.

    @property
    def family(self) -> str:
        return Search.op

    @property
    def depth(self) -> int:
        return self.a.columns

    @property
    def lists(self) -> set[str]:
        return {name for name, stack in self.masks if stack.listed}

    @lazy
    def inputs(self) -> Mapping[str, Input]:
        masks = {name: Input(stack, "mn") for name, stack in self.masks}
        return {"a": Input(self.a, "m-"), "b": Input(self.b, "n-"), **masks}

    def resized(self, shape: Box, stacks: Mapping[str, Stack]) -> Self:
        masks = tuple([(name, stacks[name]) for name, _ in self.masks])
        return replace(self, m=shape[1], n=shape[2], a=stacks["a"], b=stacks["b"], masks=masks)

    @property
    def out_dtype(self) -> str:
        return "float64"

    @property
    def operations(self) -> int:
        return 2 * self.m * -(-self.n // self.sparsity) * self.depth

    @property
    def weights(self) -> str | None:
        return "b" if self.constant_b else None

    @property
    def weights_axis(self) -> int | None:
        return 0 if self.constant_b else None

    @property
    def sign(self) -> int:
        return -1 if self.metric == "l2" else 1

    def floor(self, scalars: Array) -> float:
        return math.nan if self.is_product else _floor(Scalars(*scalars.tolist()).low, self.result)

    def piece(self, n: int, is_kept: bool) -> Self:
        problem, _ = self.excerpt(Window(range(1), range(self.m), range(n)))
        return replace(problem, constant_b=is_kept)


def centre_of(rows: Array, metric: str) -> Array:
    """Medians, which no outlier moves. Any centre gives right answers; a good one, quick ones."""
    sample = rows[:: max(len(rows) // CENTRE_SAMPLES, 1)].astype(np.float64)
    if metric == "cosine":
        with np.errstate(all="ignore"):
            sample /= np.linalg.norm(sample, axis=1, keepdims=True)
    medians: Array = np.sort(sample, axis=0)[len(sample) // 2]
    return np.where(np.isfinite(medians), medians, 0)


@lru_cache
def _floor(least: float, result: str) -> float:
    """The least merit that is at least `least` once both are rounded to the result's dtype."""
    with np.errstate(over="ignore"):
        if result == "float64" or not math.isfinite(rounded := np.float32(least)):
            return least
        between = (float(rounded) + float(np.nextafter(rounded, -np.inf))) / 2
        return between if np.float32(between) == rounded else math.nextafter(between, math.inf)


def _least_merit(config: Search) -> float:
    if config.threshold is None:
        return -math.inf
    return -config.threshold if config.metric == "l2" else config.threshold


def _resolve(request: Request, config: Search) -> Resolution:
    specs = request.operands
    a, b = specs["a"], specs["b"]
    if violations := (*_check_operands(a, b),):
        return Resolution(violations)
    (*queries, depth), count, shape = a.shape, b.shape[0], (*a.shape[:-1], config.k)
    filters = {name: specs[name] for name in FILTERS if name in specs}
    result = config.out.dtype or ("float64" if b.dtype == "float64" else "float32")
    if violations := (
        *(x for each in filters.items() for x in check_filter(*each, queries, count)),
        *check_out_shape(config.out, shape),
        *_check_result(result),
    ):
        return Resolution(violations)

    m, n, views = max(math.prod(queries), 1), max(count, 1), dict[str, Any]()
    left, right = Stack(a.dtype, 1, m, depth), Stack(b.dtype, 1, n, depth)
    is_void = not count * depth
    if is_void:  # Rows of nothing score 0, and a row of NaN stands in for no rows.
        left, right = Stack("float32", 1, m, 1), Stack("float32", 1, n, 1)
        views["a"] = lambda _: np.zeros(m, np.float32)
        views["b"] = lambda _: np.full(n, 0 if count else np.nan, np.float32)
    masks = {LIVE: Stack("bool", 1, 1, n)} if b.is_edited else {}
    for name, spec in filters.items():
        masks[name] = Stack("bool", 1, m if len(spec.shape) > 1 else 1, n)
        if spec.dtype != "bool" or spec.shape[-1] != n:
            views[name] = partial(mask_of, name, count)
    problem = SearchProblem(
        1, m, n, Context.of(request), left, right, (*masks.items(),), config.metric, result,
        config.k, _sparsity(specs), b.stored and not is_void,
    )  # fmt: skip
    outputs = {"values": TensorSpec(result, shape), "indices": TensorSpec("int64", shape)}
    resolution = Resolution((), outputs, problem, views)
    if not (lengths := _short_lists(specs)) or not math.prod(queries):
        return resolution
    masks |= {x: masks[x]._replace(dtype="int64", listed=max(y, 1)) for x, y in lengths.items()}
    views = views | {name: partial(sorted_lists, name, count) for name in lengths}
    listed = Resolution((), outputs, replace(problem, masks=(*masks.items(),)), views)
    return resolution._replace(equivalent=listed)


def _short_lists(specs: Mapping[str, TensorSpec]) -> dict[str, int]:
    """The lengths of the filters that may stay lists. As masks, they would outweigh the search."""
    lists = {x: specs[x].shape for x in FILTERS if x in specs and specs[x].dtype != "bool"}
    lengths = {x: math.prod(y[-1:]) for x, y in lists.items() if x == "only" or len(y) > 1}
    return {x: y for x, y in lengths.items() if max(y, 1) * SPARSE <= specs["b"].shape[0]}


def as_search(request: Request, k: int, outputs: Mapping[str, TensorSpec]) -> Resolution | None:
    """For the `top_k` of `a` by the transpose of `b`, if that is a large stored table of floats."""
    a, b = request.operands["a"], request.operands["b"]
    is_table = b.stored and len(b.shape) == 2 and b.shape[0] >= LEAST_SEARCHED_ROWS
    if not is_table or b.quantize or 0 in a.shape or not {a.dtype, b.dtype} <= {*FLOATS}:
        return None
    (n, depth), m = b.shape, math.prod(a.shape[:-1])
    problem = SearchProblem(
        1, m, n, Context.of(request), Stack(a.dtype, 1, m, depth), Stack(b.dtype, 1, n, depth),
        ((LIVE, Stack("bool", 1, 1, n)),) if b.is_edited else (), "dot", outputs["values"].dtype,
        k, constant_b=True, is_product=True,
    )  # fmt: skip
    return Resolution((), outputs, problem)


def _sparsity(specs: Mapping[str, TensorSpec]) -> int:
    """A power of two, so that lists of similar lengths share their plans."""
    if not (only := specs.get("only")) or not (only.shape or only.dtype != "bool"):
        return 1
    most = max(specs["b"].shape[0] // max(math.prod(only.shape[-1:]), 1), 1)
    return 1 << most.bit_length() - 1


def _check_operands(a: TensorSpec, b: TensorSpec) -> Iterator[Violation]:
    for name, spec in (("a", a), ("b", b)):
        if spec.dtype not in DTYPES_TAKEN:
            message = f"{name} is {spec.dtype}; use {one_of(DTYPES_TAKEN)}"
            yield Violation("search.dtype", name, message)
    if not a.shape:
        yield Violation("a.rank", "a", "a is a scalar; queries are [..., K]")
    if len(b.shape) != 2:
        yield Violation("b.rank", "b", f"b has shape {list(b.shape)}; a table is [N, K]")
    elif a.shape and a.shape[-1] != b.shape[1]:
        message = f"the queries a are {a.shape[-1]} wide, but the rows of b are {b.shape[1]} wide"
        yield Violation("shape.k.mismatch", "b", message)


def _check_result(result: str) -> Iterator[Violation]:
    if result not in ("float32", "float64"):
        message = f"out.dtype is {result}; the values of a search are float32 or float64"
        yield Violation("out.dtype.mismatch", "out.dtype", message)


def _bare_dtype(_: Operation, lent: Lender, name: str, document: Mapping[str, Any]) -> str:
    if name in FILTERS:
        return whole_dtype_of(document[name])
    # So a row of the table, written as JSON, is that row again.
    return "float64" if lent("b" if name == "a" else "a") in ("float64", "") else "float32"


class _Merging(Merging):
    """Searches merge whatever their filters and thresholds, and if their k are alike."""

    own = FILTERS

    def shared(self, config: Search) -> Search:
        k = max(1 << (config.k - 1).bit_length(), LEAST_MERGED_K)
        return config.model_copy(update={"k": k, "threshold": None, "timeout_ms": None})

    def joined(self, shared: Search, requests: Sequence[Request]) -> Request:
        configs: list[Any] = [each.config for each in requests]
        loosest = min(configs, key=_least_merit).threshold
        config = shared.model_copy(update={"k": max(x.k for x in configs), "threshold": loosest})
        if not any(name in FILTERS for each in requests for name, _ in each.specs):
            return Request(config, ())
        shape = sum(map(_queries_of, requests)), requests[0].operands["b"].shape[0]
        return Request(config, (("only", TensorSpec("bool", shape)),))

    def fill(self, request: Request, own: Arrays, shares: Arrays) -> None:
        for allowed in shares.values():
            mask = partial(mask_of, count=request.operands["b"].shape[0])
            allowed[...] = mask("only", given=own["only"]) if "only" in own else True
            if "skip" in own:
                allowed &= ~mask("skip", given=own["skip"])

    def narrowed(self, config: Search, results: Arrays) -> Arrays:
        values, indices = (results[x][:, : config.k] for x in ("values", "indices"))
        sign = -1 if config.metric == "l2" else 1
        with np.errstate(over="ignore"):
            is_kept = sign * values >= values.dtype.type(_least_merit(config))
        values, indices = (
            np.where(is_kept, values, -sign * np.inf),
            np.where(is_kept, indices, NO_ROW),
        )
        return {"values": values, "indices": indices}


def _queries_of(request: Request) -> int:
    return math.prod(request.operands["a"].shape[:-1])


def _stacks(request: Request) -> bool:
    specs = request.operands
    is_worthwhile = 0 not in specs["b"].shape and _sparsity(specs) < SPARSE
    is_worthwhile &= not _short_lists(specs)
    return is_worthwhile and request.config.out.shape is None


SEARCH = Operation(
    Search,
    _resolve,
    lambda config: Scalars(low=_least_merit(config)).operand,
    required={"a": "float32", "b": "float32"},
    usual_result="float32",
    optional=FILTERS,
    layer=Layer("a", "b", {}, _stacks, _Merging()),
    bare_dtype=_bare_dtype,
    stand_ins=lambda _: {"threshold": None},
    is_ranked=True,
)
