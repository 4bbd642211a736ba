"""Which requests may run as one, how their operands are stacked, and how results are cut."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np

from engines import memory
from engines.execution.executable import Executable
from engines.memo import lazy
from engines.operands.shelf import Shelf
from engines.operands.tensors import Stored, Tensor, Tensors
from engines.ops.configs import Config
from engines.ops.dtypes import ALL_DTYPES, name_of
from engines.ops.graph import Graph
from engines.ops.operation import Layer
from engines.ops.request import Arrays, Request, Specs, TensorSpec
from engines.ops.table import OPERATIONS


class Share(NamedTuple):
    """What one request brings."""

    executable: Executable
    request: Request
    own: Tensors  # Its operands that are not the group's.
    rows: int


def with_rows(shares: Sequence[Share]) -> Iterator[tuple[Share, slice]]:
    for share, stop in zip(shares, accumulate([x.rows for x in shares]), strict=True):
        yield share, slice(stop - share.rows, stop)


@dataclass(frozen=True)
class Group:
    """What requests must have in common. A replaced tensor is another, and so another group."""

    constants: tuple[tuple[str, Stored], ...]

    @lazy
    def _hash(self) -> int:
        """A model's chain has hundreds of tensors, and a group is looked up for every member."""
        return hash(tuple([getattr(self, x.name) for x in fields(self) if x.compare]))

    def joined(self, shares: Sequence[Share]) -> tuple[Graph, Specs]:
        """With the specs of its inputs that are stacked."""
        raise NotImplementedError

    def fill(self, share: Share, stacks: Arrays, shelf: Shelf) -> None:
        """Write the request's rows of those inputs."""
        raise NotImplementedError

    def cut(self, share: Share, results: Arrays) -> Arrays:
        """The request's results, from its rows of the joined ones."""
        return results

    def taken(self, count: int) -> int:
        """How many of so many requests should go together."""
        return count

    def nbytes(self, share: Share) -> int:
        return sum([spec.nbytes for _, spec in self.joined([share])[1]])

    def planned(self, shares: Sequence[Share]) -> tuple[Graph, Specs]:
        graph, stacked = self.joined(shares)
        return graph, (*[(name, TensorSpec.of(x)) for name, x in self.others().items()], *stacked)

    def others(self) -> dict[str, Tensor]:
        return dict(self.constants)

    def stacked(self, shares: Sequence[Share], shelf: Shelf) -> tuple[Graph, Tensors]:
        graph, specs = self.joined(shares)
        stacks = {name: memory.empty(x.shape, ALL_DTYPES[x.dtype].numpy) for name, x in specs}
        for share, rows in with_rows(shares):
            self.fill(share, {name: stack[rows] for name, stack in stacks.items()}, shelf)
        return graph, {**stacks, **self.others()}


@dataclass(frozen=True)
class LayerGroup(Group):
    """One operation, of rows by a stored matrix."""

    config: Config
    dtype: str  # Of the rows.
    depth: int

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def of(cls, executable: Executable, graph: Graph, tensors: Tensors) -> "Joining | None":
        """None unless all that is the request's own can be stacked."""
        (config, sources, _), *others = graph.nodes
        if others or not (layer := OPERATIONS[config.op].layer):
            return None
        operands = {name: tensors[cast(str, source)] for name, source in sources}
        own = {x: operands.pop(x) for x in (layer.rows, *layer.merging.own) if x in operands}
        constants = tuple([(name, x) for name, x in operands.items() if isinstance(x, Stored)])
        rows = own[layer.rows]
        if len(constants) < len(operands) or not isinstance(rows, np.ndarray) or not rows.size:
            return None
        request = Request(config, executable.steps[0].request.specs)  # With its own scalars.
        if not layer.stacks(request):
            return None
        group = cls(constants, layer.merging.shared(config), name_of(rows.dtype), rows.shape[-1])
        return group, Share(executable, request, own, rows.size // group.depth)

    @property
    def _layer(self) -> Layer:
        return cast(Layer, OPERATIONS[self.config.op].layer)

    def joined(self, shares: Sequence[Share]) -> tuple[Graph, Specs]:
        config, specs = self._layer.merging.joined(self.config, [x.request for x in shares])
        rows = TensorSpec(self.dtype, (sum([x.rows for x in shares]), self.depth))
        specs = (self._layer.rows, rows), *specs
        return Graph.of(config, [*dict(specs), *dict(self.constants)]), specs

    def fill(self, share: Share, stacks: Arrays, shelf: Shelf) -> None:
        own = {x: y.whole(shelf).host if isinstance(y, Stored) else y for x, y in share.own.items()}
        stacks, name = dict(stacks), self._layer.rows
        stacks.pop(name)[...] = own.pop(name).reshape(-1, self.depth)
        self._layer.merging.fill(share.request, own, stacks)

    def cut(self, share: Share, results: Arrays) -> Arrays:
        own, results = share.executable, self._layer.merging.narrowed(share.request.config, results)
        return {x: results[own.links[x].result].reshape(y.shape) for x, y in own.outputs.items()}


@dataclass(frozen=True)
class ChainGroup(Group):
    """One document of a chain. It is remembered, so its graph is the same object each time."""

    graph: Graph
    rows: Specs  # Of one row of each attached input.
    written: Arrays = field(compare=False)  # The values that the document itself holds.

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def of(
        cls, executable: Executable, graph: Graph, tensors: Tensors, attached: Collection[str]
    ) -> "Joining | None":
        own = {x: y for x, y in tensors.items() if x in attached and isinstance(y, np.ndarray)}
        counts = {len(x) if x.ndim and x.size else 0 for x in own.values()}
        if len(counts) != 1 or 0 in counts or not executable.can_stack(frozenset(own)):
            return None
        rows = tuple([(x, TensorSpec(name_of(y.dtype), y.shape[1:])) for x, y in own.items()])
        constants = tuple([(x, y) for x, y in tensors.items() if isinstance(y, Stored)])
        written = {x: y for x, y in tensors.items() if x not in own and isinstance(y, np.ndarray)}
        share = Share(executable, executable.steps[0].request, own, counts.pop())
        return cls(constants, graph, rows, written), share

    def others(self) -> dict[str, Tensor]:
        return {**dict(self.constants), **self.written}

    def joined(self, shares: Sequence[Share]) -> tuple[Graph, Specs]:
        count = sum([share.rows for share in shares])
        return self.graph, tuple([(x, y._replace(shape=(count, *y.shape))) for x, y in self.rows])

    def fill(self, share: Share, stacks: Arrays, shelf: Shelf) -> None:
        for name, stack in stacks.items():
            stack[...] = share.own[name]

    def taken(self, count: int) -> int:
        """A power of two, since each size has to be planned, step by step."""
        return 1 << count.bit_length() - 1


Joining = tuple[Group, Share]
