"""Work that a product can do on its way: a sum or an activation after it, a transposition before.

Every node keeps its place, so reports and errors still speak of the caller's steps. A sum that is
folded becomes a view that hands its input on, and a step that no one reads any more an empty one.
A fold is made only if the product then resolves to the same results. fusing.py adds attention.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast

from engines import hurry
from engines.ops.configs import Add, Config, Gemm
from engines.ops.dtypes import FLOATS
from engines.ops.fusing import AttentionFold, find_attention
from engines.ops.gemm import GEMM
from engines.ops.graph import Graph, Link, Node, Source, view_on
from engines.ops.operation import Resolution
from engines.ops.request import Specs, TensorSpec
from engines.ops.strides import swaps
from engines.ops.table import resolve

T = TypeVar("T")

KEPT_FOLDINGS = 5  # Of one graph, with what is found in it.


class SumFold(NamedTuple):
    product: int  # Places.
    sum: int
    side: str  # The operand of the sum that is the product.
    role: str  # What its other one becomes, if it has one: `bias` or `c`.

    def apply(self, nodes: list[Node]) -> None:
        (gemm, sources, field), (add, terms, _) = nodes[self.product], nodes[self.sum]
        added = [(self.role, source) for name, source in terms if name != self.side]
        config = _with_sum(gemm, add, self.side, self.role if added else "")
        nodes[self.product] = Node(config, tuple(sorted([*sources, *added])), field)
        handing_on = view_on(add.engine, is_empty=False), (("a", Link(self.product)),)
        nodes[self.sum] = Node(*handing_on, nodes[self.sum].field)


class TranspositionFold(NamedTuple):
    product: int
    view: int
    operand: str
    is_last_reader: bool  # Of the view.

    def apply(self, nodes: list[Node]) -> None:
        (product, sources, field), view = nodes[self.product], nodes[self.view]
        read = dict(sources) | {self.operand: dict(view.sources)["a"]}
        nodes[self.product] = Node(_transposing(product, self.operand), (*read.items(),), field)
        if self.is_last_reader:
            nodes[self.view] = view.idle(read[self.operand])


Fold = SumFold | TranspositionFold | AttentionFold
Folds = tuple[Fold, ...]


def folded(graph: Graph, folds: Folds) -> Graph:
    """Folds that suit a graph suit all of the same key."""
    if not folds:
        return graph
    if (found := graph.foldings.get(folds)) is None:
        nodes = [*graph.nodes]
        for fold in folds:
            fold.apply(nodes)
        if len(graph.foldings) > KEPT_FOLDINGS:
            graph.foldings.clear()
        found = graph.foldings[folds] = Graph(tuple(nodes), graph.outputs)
    return cast(Graph, found)


def ways_to_fold(graph: Graph, inputs: Specs) -> Iterator[Folds]:
    """From the most folds to none. Attention has a kernel only for some shapes and engines."""
    if graph.nodes[1:]:
        if fused := _remembered(graph, find_attention):
            yield fused + _find_folds(folded(graph, fused), inputs)
        if folds := _find_folds(graph, inputs):
            yield folds
    yield ()


def _find_folds(graph: Graph, inputs: Specs) -> Folds:
    """There are none for a graph that breaks a rule."""
    if not _remembered(graph, _has_candidates):
        return ()
    folder = _Folder(graph, inputs)
    for place in range(len(graph.nodes)):
        hurry.need()
        if not folder.take(place):
            return ()
    return tuple(folder.folds)


def _remembered(graph: Graph, find: Callable[[Graph], T]) -> T:
    """What no shape changes."""
    if (found := graph.foldings.get(find)) is None:
        found = graph.foldings[find] = find(graph)
    return cast(T, found)


def _has_candidates(graph: Graph) -> bool:
    """Most graphs have none, and are spared being resolved twice."""
    return any(
        _is_pair(graph.nodes[source.place].config, node.config)
        for node in graph.nodes
        for _, source in node.sources
        if isinstance(source, Link)
    )


class _Folder:
    def __init__(self, graph: Graph, inputs: Specs) -> None:
        self.folds: list[Fold] = []
        self._nodes, self._known = [*graph.nodes], dict[Source, TensorSpec](inputs)
        outputs = [link for _, link in graph.outputs or ()]
        self._uses = Counter([*outputs, *(x for node in graph.nodes for _, x in node.sources)])
        self._sums: dict[Source, int] = {}  # For each that is folded, its product's place.
        self._resolved: dict[tuple[int, Specs], tuple[Config, Resolution]] = {}

    def take(self, place: int) -> bool:
        """Fold what that node allows. False if it is not valid."""
        node = self._nodes[place]
        if not (resolution := self._resolve(node)):
            return False
        self._known |= {Link(place, name): spec for name, spec in resolution.outputs.items()}
        for name, source in node.sources:
            if not isinstance(source, Link) or node.config.kernel:
                continue
            if isinstance(node.config, Gemm):
                self._fold_transposition(place, name, source)
            elif isinstance(node.config, Add) and self._fold_sum(place, name, source):
                break
        return True

    def _fold_sum(self, place: int, side: str, source: Link) -> bool:
        at, (add, terms, _) = self._sums.get(source, source.place), self._nodes[place]
        (gemm, sources, _), out = self._nodes[at], self._known[Link(place)]
        if not (isinstance(gemm, Gemm) and isinstance(add, Add)) or self._uses[source] > 1:
            return False
        is_open = not (gemm.kernel or gemm.top_k or gemm.out.dtype or gemm.gemm_info.activation)
        factor, weight = (add.alpha, add.beta)[:: 1 if side == "a" else -1]
        if not (is_open and factor == 1 and gemm.engine == add.engine and out.dtype in FLOATS):
            return False
        roles = [x for x in ("bias", "c") if x not in dict(sources)]
        for other in (x for name, x in terms if name != side):
            # `c` is not read under a weight of 0, so its NaNs would be lost.
            if weight in (0, (0, 0)) or (isinstance(other, Link) and other.place > at):
                return False
            is_row = weight == 1 and self._known[other].shape == out.shape[-1:]
            roles = [x for x in roles if x == "c" or is_row]
        folds = [SumFold(at, place, side, x) for x in (roles if terms[1:] else [""])]
        if is_folded := self._known[source][:2] == out[:2] and any(map(self._try, folds)):
            self._sums[Link(place)] = at
        return is_folded

    def _fold_transposition(self, place: int, name: str, source: Link) -> None:
        (product, sources, _), (view, read, _) = self._nodes[place], self._nodes[source.place]
        if not (isinstance(product, Gemm) and swaps(view, -2) and name in ("a", "b")):
            return
        info, spec = product.gemm_info, self._known[dict(read)["a"]]
        is_plain = not (info.convolution or info.reinterpret_input_as_3d or product.top_k)
        is_plain = is_plain and not spec.is_edited and dict(sources).keys().isdisjoint(GEMM.scales)
        fold = TranspositionFold(place, source.place, name, self._uses[source] == 1)
        if is_plain and self._try(fold):
            self._uses[source] -= 1
            self._uses[dict(read)["a"]] += 1

    def _try(self, fold: SumFold | TranspositionFold) -> bool:
        """Make it, unless the product would be summed otherwise, or would convert an operand."""
        fold.apply(nodes := [*self._nodes])
        old, new = (self._resolve(each[fold.product]) for each in (self._nodes, nodes))
        if not (old and new and new.outputs == old.outputs and {*new.views} <= {*old.views}):
            return False
        if _arithmetic(old) != _arithmetic(new) or "c" in new.views:
            return False
        self._nodes = nodes
        self.folds.append(fold)
        return True

    def _resolve(self, node: Node) -> Resolution | None:
        if (request := node.request(self._known)) is None:
            return None
        if (key := (id(node.config), request.specs)) not in self._resolved:
            self._resolved[key] = node.config, resolve(request)
        _, resolution = self._resolved[key]
        return None if resolution.violations else resolution


def _arithmetic(resolution: Resolution) -> Sequence[object]:
    problem = resolution.problem
    return (problem.shape, problem.dtype, problem.operations) if problem else ()


def _is_pair(first: Config, second: Config) -> bool:
    is_sum = isinstance(first, Gemm) and isinstance(second, Add)
    return is_sum or (isinstance(second, Gemm) and swaps(first, -2))


# Layers that share their configs share these too, and so are planned once.
@lru_cache
def _with_sum(gemm: Gemm, add: Add, side: str, role: str) -> Config:
    update: dict[str, object] = (
        {"beta": add.beta if side == "a" else add.alpha} if role == "c" else {}
    )
    if add.activation:
        update["gemm_info"] = gemm.gemm_info.model_copy(update={"activation": add.activation})
    return gemm.model_copy(update=update)


@lru_cache
def _transposing(product: Gemm, operand: str) -> Config:
    flag, info = f"transpose_{operand}", product.gemm_info
    flipped = info.model_copy(update={flag: not getattr(info, flag)})
    return product.model_copy(update={"gemm_info": flipped})
