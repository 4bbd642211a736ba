"""A request's `alpha` and `beta`, apart from the rest of it. Solvers change them with each call."""

import re
from collections.abc import Hashable
from typing import NamedTuple

import orjson

from engines.ops.graph import Graph
from engines.ops.scalars import ordinary_factors
from service.wire.safetensors import METADATA

_NAMES = re.compile(rb"alpha|beta")
_LENGTH = re.compile(rb"(?i)\r\ncontent-length: (\d+)(?=\r)")


class Factors(NamedTuple):
    values: dict[str, float]
    rest: Hashable  # Requests that share it are as valid as each other, and share their plans.

    @classmethod
    def of(cls, http_head: bytes, header: bytes, body_bytes: int) -> "Factors | None":
        """None unless it is in safetensors, and has some that no rule or kernel minds."""
        if not (_NAMES.search(header) and (length := _LENGTH.search(http_head))):
            return None
        try:
            entries = orjson.loads(header)
            document = orjson.loads(entries[METADATA].pop("request"))
            given = {x: document[x] for x in ("alpha", "beta") if x in document}
            numbers = {x: float(y) for x, y in given.items() if type(y) in (int, float)}
            stand_ins = ordinary_factors(**numbers)
            fields = orjson.dumps([entries, document | stand_ins])
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        if not stand_ins or length[1] != b"%d" % body_bytes:
            return None
        rest = http_head[: length.start()], http_head[length.end() :], fields
        return cls({name: numbers[name] for name in stand_ins}, rest)

    def put_into(self, graph: Graph) -> Graph:
        """That of another request with the same `rest`."""
        (node,) = graph.nodes
        return Graph((node._replace(config=node.config.model_copy(update=self.values)),))
