"""Every request is a graph: operations in order, which read its inputs and earlier results."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

from engines.memo import lazy, weight
from engines.ops.configs import Config, View
from engines.ops.dtypes import Array
from engines.ops.request import Request, TensorSpec
from engines.ops.rules import Violation
from engines.ops.table import ALL_OPERATIONS

NODE_BYTES = 2 << 10


class Link(NamedTuple):
    """A result of the node at that place."""

    place: int
    result: str = "out"


class Argument(NamedTuple):
    """What kernels read of the config of the node at that place."""

    place: int
    name: str


Source = str | Link  # A string names an input.


class Node(NamedTuple):
    config: Config
    sources: tuple[tuple[str, Source], ...]  # Of its operands, in the order of their names.
    field: str = ""  # Where its own fields stand in the caller's document.

    def request(self, known: Mapping[Source, TensorSpec]) -> Request | None:
        """None if it reads a result that violations leave open."""
        try:
            return Request(self.config, tuple([(name, known[x]) for name, x in self.sources]))
        except KeyError:
            return None

    def idle(self, source: Source) -> "Node":
        """In its place, a view of none of that. No step may read it."""
        return Node(view_on(self.config.engine, is_empty=True), (("a", source),), self.field)


@lru_cache
def view_on(engine: str, is_empty: bool) -> Config:
    """Of all of its input, or of none. Nodes that share a config can share a step."""
    return View(engine=engine, slice=((0, 0),) * is_empty)


class Wires(NamedTuple):
    """How a node is joined to the rest of its graph, whatever the shapes."""

    place: int
    sources: Mapping[str, Source]
    linked: frozenset[str]  # The operands that are earlier results.
    results: Mapping[str, Link]
    ending: tuple[Link, ...]  # The results that may go once it has run.


def within(field: str, violations: Iterable[Violation]) -> list[Violation]:
    """Those of a part of a document, as the document's."""
    if not field:
        return [*violations]
    return [
        Violation(x.code, f"{field}.{x.field}".rstrip("."), f"in {field}, {x.message}")
        for x in violations
    ]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[str, Link], ...] | None = None  # By default, the last node's results.

    @classmethod
    def of(cls, config: Config, operands: Iterable[str]) -> Self:
        """One operation, on inputs that have the names of its operands."""
        return cls((Node(config, tuple([(name, name) for name in sorted(operands)])),))

    @lazy
    def key(self) -> Hashable:
        """The same for all graphs that differ only in their `arguments`. A set keeps its hash."""
        nodes = [(ALL_OPERATIONS[x.op].key(x), sources, field) for x, sources, field in self.nodes]
        return frozenset([*enumerate(nodes), self.outputs])

    @lazy
    def wires(self) -> tuple[Wires, ...]:
        """For each node."""
        ending: dict[int, tuple[Link, ...]] = {}
        for link, place in self.last_uses.items():
            ending[place] = *ending.get(place, ()), link
        return tuple([
            Wires(
                place, dict(sources), frozenset([x for x, y in sources if isinstance(y, Link)]),
                self._results[place], ending.get(place, ()),
            )
            for place, (_, sources, _) in enumerate(self.nodes)
        ])  # fmt: skip

    @lazy
    def links(self) -> Mapping[str, Link]:
        """Of its outputs."""
        return dict(self.outputs) if self.outputs else self._results[-1]

    @lazy
    def last_uses(self) -> Mapping[Link, int]:
        """The place after which each result may go. Outputs outlast them all."""
        uses: dict[Link, int] = {}
        for place, node in enumerate(self.nodes):
            read = [x for _, x in node.sources if isinstance(x, Link)]
            uses |= dict.fromkeys([*self._results[place].values(), *read], place)
        return uses | dict.fromkeys(self.links.values(), len(self.nodes))

    @lazy
    def _results(self) -> list[dict[str, Link]]:
        return [
            {name: Link(place, name) for name in ALL_OPERATIONS[config.op].results(vars(config))}
            for place, (config, _, _) in enumerate(self.nodes)
        ]

    @lazy
    def foldings(self) -> dict[Hashable, Any]:
        """What folding.py has made of it lately."""
        return {}

    @lazy
    def nbytes(self) -> int:
        return sum([NODE_BYTES + weight(node.config) for node in self.nodes])

    @lazy
    def arguments(self) -> Mapping[Argument, Array]:
        """Only a valid graph has them."""
        return {
            Argument(place, name): array
            for place, (config, _, _) in enumerate(self.nodes)
            for name, array in ALL_OPERATIONS[config.op].arguments(config).items()
        }

    @lazy
    def argument_bytes(self) -> bytes:
        """What tells it from other graphs of the same `key`."""
        return b"".join([array.tobytes() for array in self.arguments.values()])
