"""Finds attention among a graph's steps: a product, a softmax and a product, with their views.

Only configs and links decide it. Whether the shapes allow it is for attention.py to say.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, cast

from engines.ops.attention import NAMES, Attention
from engines.ops.configs import Config, Gemm, Softmax, View
from engines.ops.graph import Graph, Link, Node, Source
from engines.ops.scalars import GREATEST_FLOAT32
from engines.ops.strides import swaps


class AttentionFold(NamedTuple):
    """The last of its steps becomes `attention`, and the others idle."""

    views: tuple[tuple[int, ...], ...]  # Places. For q, k and v, from the first view on.
    # The product, the softmax, the product, and any view that puts the heads side by side.
    core: tuple[int, ...]

    def apply(self, nodes: list[Node]) -> None:
        scores, weights, mixing, *joining = (nodes[place] for place in self.core)
        configs = tuple([tuple([nodes[x].config for x in each]) for each in self.views])
        config = _attention(scores.config, weights.config, configs, bool(joining))
        sources, (*others, last) = dict(weights.sources[1:]), self.core
        for name, views, source in zip(NAMES, self.views, _read(scores, mixing), strict=True):
            sources[name] = nodes[views[0]].sources[0][1] if views else source
            for place in views:
                nodes[place] = nodes[place].idle(sources[name])
        for place in others:
            nodes[place] = nodes[place].idle(sources["q"])
        nodes[last] = Node(config, tuple(sorted(sources.items())), nodes[last].field)


def find_attention(graph: Graph) -> tuple[AttentionFold, ...]:
    nodes, taken, folds = graph.nodes, set[int](), []
    uses = Counter([*graph.links.values(), *(x for node in nodes for _, x in node.sources)])
    readers = {x: place for place, node in enumerate(nodes) for _, x in node.sources}

    def is_free(place: int, kind: type[Config]) -> bool:
        config, sources, _ = nodes[place]
        is_plain = not config.kernel and config.out.shape is None and not config.out.dtype
        has_operands = " ".join(name for name, _ in sources) in _OPERANDS[kind]
        is_near = config.engine == engine and place not in taken
        return type(config) is kind and is_plain and has_operands and is_near

    def maker(source: Source, kind: type[Config]) -> Iterator[int]:
        """The step of that kind whose result that is, unless another reads it too."""
        if isinstance(source, Link) and uses[source] == 1 and is_free(source.place, kind):
            yield source.place

    def views_before(source: Source) -> tuple[int, ...]:
        places = list[int]()
        while found := [*maker(source, View)]:
            places, source = found + places, nodes[found[0]].sources[0][1]
        return tuple(places)

    for place, mixing in enumerate(nodes):
        engine = mixing.config.engine
        if not (is_free(place, Gemm) and _only_multiplies(mixing.config, is_scores=False)):
            continue
        for weights in maker(mixing.sources[0][1], Softmax):
            for scores in maker(nodes[weights].sources[0][1], Gemm):
                if not _only_multiplies(nodes[scores].config, is_scores=True):
                    continue
                core, after = [scores, weights, place], readers.get(Link(place), place)
                if uses[Link(place)] == 1 and is_free(after, View):
                    core += [after] * swaps(nodes[after].config, -3)
                views = tuple(map(views_before, _read(nodes[scores], mixing)))
                taken.update(core)
                folds.append(AttentionFold(views, tuple(core)))
    return tuple(folds)


_OPERANDS = {Gemm: ["a b"], Softmax: ["a", "a mask"], View: ["a"]}


def _read(scores: Node, mixing: Node) -> list[Source]:
    """What they take for q, k and v."""
    return [source for _, source in (*scores.sources, mixing.sources[1])]


def _only_multiplies(config: Config, is_scores: bool) -> bool:
    """The scores may have a factor, and transposed keys."""
    gemm, free = cast(Gemm, config), {"fast_math", *["transpose_b"] * is_scores}
    has_factor = isinstance(gemm.alpha, float) and 0 < abs(gemm.alpha) <= GREATEST_FLOAT32
    is_plain = gemm.gemm_info.model_dump(exclude_defaults=True).keys() <= free and not gemm.top_k
    return is_plain and (has_factor if is_scores else gemm.alpha == 1)


# Layers that share their configs share this too, and so are planned once.
@lru_cache
def _attention(
    scores: Gemm, weights: Softmax, views: tuple[tuple[View, ...], ...], joins_heads: bool
) -> Config:
    return Attention(
        engine=scores.engine, views=views, is_k_across=not scores.gemm_info.transpose_b,
        scale=cast(float, scores.alpha) * weights.scale, causal=weights.causal,
        joins_heads=joins_heads,
    )  # fmt: skip
