"""Whether callers' inputs to a graph may be joined along their first axis, and its results cut."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from engines.ops.attention import NAMES
from engines.ops.graph import Graph, Source
from engines.ops.request import Request, TensorSpec

Specs = Mapping[str, TensorSpec]


def _broadcasts(specs: Specs, stacked: Collection[str], rank: int) -> bool:
    """Stacked operands have the result's first axis, and the others are alike all along it."""
    return all(
        len(spec.shape) == rank if name in stacked else len(spec.shape) < rank or spec.shape[0] == 1
        for name, spec in specs.items()
    )


def _elementwise(config: Any, specs: Specs, stacked: Collection[str], rank: int) -> bool:
    return _broadcasts(specs, stacked, rank)


def _rowwise(config: Any, specs: Specs, stacked: Collection[str], rank: int) -> bool:
    is_apart = rank > 1 + getattr(config, "causal", False)
    return is_apart and {*stacked} - {"mask"} == {"a"} and _broadcasts(specs, stacked, rank)


def _product(config: Any, specs: Specs, stacked: Collection[str], rank: int) -> bool:
    info, a, b = config.gemm_info, len(specs["a"].shape), len(specs["b"].shape)
    is_3d = info.reinterpret_input_as_3d or info.depth_output_gemm3d
    is_by_row = isinstance(getattr(config, "a_zero_point", 0), tuple)
    if is_3d or is_by_row or "a" not in stacked or "bias" in stacked or a < 2 + info.transpose_a:
        return False
    is_apart = (
        (a == b > 2 and not info.convolution) if "b" in stacked else b <= 2 or info.convolution
    )
    addends = {x: specs[x] for x in specs.keys() & {"c"}}
    are_scales_apart = all(_scales_apart(config, specs, stacked, name) for name in "ab")
    return bool(is_apart) and are_scales_apart and _broadcasts(addends, stacked, rank)


def _scales_apart(config: Any, specs: Specs, stacked: Collection[str], name: str) -> bool:
    parts = {x: spec for x, spec in specs.items() if x.startswith(f"{name}_")}
    if name not in stacked:
        return not parts.keys() & stacked
    rank, block = len(specs[name].shape), getattr(config, f"{name}_block", None)
    if block and rank == 2 and (block[0] > 1 or not parts.keys() <= {*stacked}):
        return False
    return _broadcasts(parts, stacked, rank)


def _search(config: Any, specs: Specs, stacked: Collection[str], rank: int) -> bool:
    return rank > 1 and {*stacked} == {x for x in specs if x != "b" and len(specs[x].shape) > 1}


def _view(config: Any, specs: Specs, stacked: Collection[str], rank: int) -> bool:
    keeps = all(x is None or x[:1] == (0,) for x in (config.reshape, config.permute))
    return keeps and config.slice[:1] in ((), (None,))


def _attention(config: Any, specs: Specs, stacked: Collection[str], rank: int) -> bool:
    views = [view for each in config.views for view in each]
    mask = {x: specs[x] for x in specs.keys() & {"mask"}}
    is_apart = rank > 2 + config.joins_heads and all(_view(x, {}, (), 0) for x in views)
    return is_apart and {*stacked} >= {*NAMES} and _broadcasts(mask, stacked, rank)


KEEPS_FIRST_AXIS: dict[str, Callable[[Any, Specs, Collection[str], int], bool]] = {
    "gemm": _product, "gemmlowp": _product, "mul": _elementwise, "add": _elementwise,
    "normalize": _rowwise, "softmax": _rowwise, "search": _search, "view": _view,
    "take": lambda config, specs, stacked, rank: {*stacked} == {"indices"}, "attention": _attention,
}  # fmt: skip


def can_stack(
    graph: Graph, steps: Sequence[tuple[Request, Specs]], inputs: Collection[str]
) -> bool:
    """Each step comes with its results. The `inputs` have first axes of one length."""
    stacked, passed = set[Source](inputs), set[tuple[int, tuple[str, ...]]]()
    for wires, (request, results) in zip(graph.wires, steps, strict=True):
        own = tuple([x for x, source in wires.sources.items() if source in stacked])
        if not own or wires.results.get("out") in wires.ending:  # Or else no one reads it.
            continue
        # A model's layers share their requests.
        if (key := (id(request), own)) not in passed and not _keeps_apart(request, results, own):
            return False
        passed.add(key)
        stacked.update(wires.results.values())
    return stacked.issuperset(graph.links.values())


def _keeps_apart(request: Request, results: Specs, stacked: Collection[str]) -> bool:
    config, rank = request.config, len(next(iter(results.values())).shape)
    keeps = None if config.kernel or config.out.shape else KEEPS_FIRST_AXIS.get(config.op)
    return bool(keeps and keeps(config, request.operands, stacked, rank))
