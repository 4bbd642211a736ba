"""The tensors that a document names instead of spelling out: attached, stored, or a step's."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from engines.operands.tensors import Stored
from engines.ops.configs import Frozen
from engines.ops.dtypes import AnyDTypeName, Array
from engines.ops.graph import Link, Source
from engines.ops.quantized import FormatName
from engines.ops.request import Arrays, TensorSpec
from engines.ops.rules import Violation, one_of
from service.errors import MAX_VIOLATIONS, HttpError, clip, invalid, show
from service.store.conditions import version_of
from service.store.store import Tensor
from service.wire import fields

Lookup = Callable[[str, str], Tensor]  # From a name and its field. A name keeps its version.


class AttachedOperand(Frozen):
    attached: str
    """The name of a tensor in the same body."""
    dtype: AnyDTypeName | None = None
    """What a text table is read as. Any other attachment must have this dtype."""


class StoredOperand(Frozen):
    tensor: str
    """The name of a stored tensor."""
    etag: str | None = None
    """Pins its version. With any other, the answer is 412."""
    quantize: FormatName | None = None
    """On `b` of gemm: multiply by a weight-only quantized form, which is made on first use."""


class StepOperand(Frozen):
    step: str
    """In a chain, the id of an earlier step; after `top_k`, `id.values` or `id.indices`."""


Input = Array | Stored | TensorSpec
Finder = Callable[[Arrays, Lookup], Input]  # Of an input, among a call's attachments and tensors.


class Sources:
    """The inputs of one call's graph. The steps of a chain share them."""

    def __init__(self, attachments: Arrays, lookup: Lookup) -> None:
        self.attachments = attachments
        self.inputs: dict[str, Input] = {}
        self.finders: dict[str, Finder] = {}  # For later calls with the same document.
        self.is_repeatable = True  # False once the reading has depended on a tensor.
        self.field = ""  # Of the operation that is being read.
        self._lookup = lookup
        self._names: dict[Hashable, str] = {}

    def _add(self, key: Hashable, find: Finder) -> str:
        """Inputs are numbered, so that graphs do not differ by the names of their tensors."""
        if key not in self._names:
            name = str(len(self.inputs))
            self.inputs[name] = find(self.attachments, self._lookup)
            self._names[key], self.finders[name] = name, find
        return self._names[key]

    def written(self, value: Array | TensorSpec) -> str:
        return self._add(id(value), lambda *_: value)

    def attached(self, name: str) -> str:
        return self._add(name, lambda attachments, _: attachments[name])

    def read_attached(self, name: str, value: dict[str, Any]) -> str:
        operand = fields.validate(AttachedOperand, value, name)
        if (source := operand.attached) not in self.attachments:
            present = one_of(map(clip, islice(self.attachments, 8))) if self.attachments else ""
            message = f"no tensor {show(source)} is attached; the body has {present or 'none'}"
            raise invalid("field.missing", f"{name}.attached", message)
        found = self.attached(source)
        if operand.dtype and (own := self.dtype_of(found)) != operand.dtype:
            message = f"{show(source)} is {own}; dtype converts only a text table"
            raise invalid("field.value", f"{name}.dtype", message)
        return found

    def read_stored(self, name: str, value: dict[str, Any]) -> str:
        operand, field = fields.validate(StoredOperand, value, name), f"{self.field}.{name}"
        key = operand.tensor, operand.etag, operand.quantize
        return self._add(key, partial(_find_stored, operand, field.lstrip(".")))

    def read_step(self, name: str, value: dict[str, Any]) -> Link:
        raise invalid("field.unknown", f"{name}.step", f"{name} names a step; post to /v1/chain")

    def dtype_of(self, source: Source) -> str:
        """Empty if it cannot be told."""
        self.is_repeatable = False
        return TensorSpec.of(self.inputs[source]).dtype if isinstance(source, str) else ""

    @property
    def given(self) -> frozenset[str]:
        """The inputs that are attached."""
        return frozenset([name for key, name in self._names.items() if isinstance(key, str)])

    def unused(self, implied: Sequence[str]) -> list[Violation]:
        names = islice((x for x in self.attachments if x not in self._names), MAX_VIOLATIONS)
        message = "the attached tensor {} is not used; {}"
        return [
            Violation("field.unknown", x, message.format(show(x), self._how_to_use(x, implied)))
            for x in names
        ]

    def _how_to_use(self, name: str, implied: Sequence[str]) -> str:
        return "the document gives it too" if name in implied else fields.advice(name, implied)


def _find_stored(operand: StoredOperand, field: str, _: Arrays, lookup: Lookup) -> Stored:
    version = lookup(operand.tensor, f"{field}.tensor")
    if operand.etag is not None and version_of(operand.etag) != version.etag:
        message = f"{operand.tensor} now has the etag {version.etag}, not {show(operand.etag)}"
        raise HttpError("etag.mismatch", message, f"{field}.etag")
    return version.stored.quantized(operand.quantize) if operand.quantize else version.stored
