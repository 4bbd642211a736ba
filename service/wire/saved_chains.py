"""From a request that names a saved chain, or spells out its inputs, to a plain chain."""

import json as python_json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from engines.errors import InvalidRequestError
from engines.memo import memo
from engines.ops.dtypes import ALL_DTYPES, Array, name_of
from engines.ops.gather import VIEW
from engines.ops.graph import Source
from engines.ops.operation import SCALE_PARTS, Operation
from engines.ops.outline import outline
from engines.ops.request import TensorSpec
from engines.ops.table import OPERATIONS
from service.errors import invalid, show
from service.store import names
from service.store.store import Tensor
from service.wire import json, lists
from service.wire.body import Message
from service.wire.call import Call, Object, Reading
from service.wire.chain import read_chain
from service.wire.operands import read_bare, read_typed
from service.wire.sources import Lookup, Sources

WHOLE_OPERANDS = "indices", "mask", "only", "skip"
LONGEST_REMEMBERED = 256 << 10


class Use(NamedTuple):
    """Where a chain reads one of its inputs."""

    operation: Operation
    operand: str
    step: Object

    def dtype(self, lookup: Lookup) -> str:
        """The one that bare values would have there."""
        return name_of(self.read([], lookup).dtype)

    def read(self, values: Any, lookup: Lookup) -> Array:
        def lent(name: str) -> str:
            match self.step.get(name):
                case {"tensor": str(tensor)}:
                    return str(lookup(tensor, f"{name}.tensor").manifest.dtype)
                case {"dtype": str(dtype)}:
                    return dtype
            return ""

        return read_bare(self.operation, lent, self.operand, self.step | {self.operand: values})


def uses_in(document: Any) -> dict[str, Use]:
    """For each input, the first of its uses that say most about its dtype."""
    uses: dict[str, Use] = {}
    for name, use in _uses(document):
        uses[name] = max(uses.get(name, use), use, key=_weight)
    return uses


def _uses_in_text(text: bytes) -> dict[str, Use]:
    return uses_in(json.parse(text, "the chain"))


_known_uses = memo(_uses_in_text)  # Reading a model's steps takes as long as running it.


def _weight(use: Use) -> tuple[bool, bool]:
    return use.operand in WHOLE_OPERANDS, use.operation is not VIEW


def _uses(document: Any) -> Iterator[tuple[str, Use]]:
    """A view of an input counts as that input. What is malformed is left to the chain's reader."""
    steps = document.get("steps") if isinstance(document, dict) else None
    views: Object = {}
    for step in steps if isinstance(steps, list) else ():
        if not (isinstance(step, dict) and (operation := OPERATIONS.get(str(step.get("op"))))):
            continue
        step = step | _scales_in(operation, step)
        for operand in operation.operands + operation.tensor_fields + operation.scales:
            given = step.get(operand)
            match views.get(str(given.get("step")), given) if isinstance(given, dict) else None:
                case {"attached": str(name)} as source:
                    yield name, Use(operation, operand, step | {operand: source})
                    views |= {str(step.get("id")): source} if operation is VIEW else {}


def _scales_in(operation: Operation, step: Object) -> Object:
    scaled = {x: step[x] for x in operation.scalable if isinstance(step.get(x), dict)}
    return {f"{x}_{part}": y[part] for x, y in scaled.items() for part in SCALE_PARTS if part in y}


def text_of(saved: Tensor) -> bytes:
    return saved.stored.segments[0].rows.tobytes()


def compact(document: object) -> bytes:
    return python_json.dumps(document, separators=(",", ":")).encode()


def outlined(text: bytes, lookup: Lookup) -> tuple[Call, dict[Source, TensorSpec]]:
    """With the specs that do not depend on its inputs. Raises if no inputs could make it work."""
    inputs: Any = {
        name: np.zeros(1, np.int32) if use.operand in use.operation.tensor_fields
        else TensorSpec(_asked(use) or use.dtype(lookup), ())
        for name, use in uses_in(json.parse(text, "the chain")).items()
    }  # fmt: skip
    call, sources = read_chain(Message(text, inputs), lookup, None)
    constants = {name: x for name, x in sources.inputs.items() if name not in call.attached}
    (call := call.on(constants)).require_data()
    violations, known = outline(call.graph, dict(call.specs))
    if violations:
        raise InvalidRequestError(violations)
    return call, known


def _asked(use: Use) -> str | None:
    return dtype if (dtype := str(use.step[use.operand].get("dtype"))) in ALL_DTYPES else None


def may_unfold(message: Message) -> bool:
    text = message.document or b""
    return "chain" in message.implied or b'"chain"' in text or b'"inputs"' in text


def unfolded(message: Message, lookup: Lookup) -> Message:
    reading = Reading(message, '{"chain": "name", "inputs": {"x": …}}')
    for violation in reading.violations:
        raise invalid(violation.code, violation.field, violation.message)
    document = reading.document
    name, inputs = document.pop("chain", None), document.pop("inputs", {})
    if not isinstance(inputs, dict):
        raise invalid("field.value", "inputs", f"inputs is {show(inputs)}; give operands by name")
    text = compact(document)
    if name is not None:
        if not isinstance(name, str) or "steps" in document:
            raise invalid("field.value", "chain", "give either steps, or a saved chain's name")
        # Of two equal keys the later wins, so the request's fields override the saved ones.
        saved = lookup(names.of_chain(name), "chain")
        saved.verify()
        text = text_of(saved)[:-1] + b"," * bool(document) + text[1:]
    return Message(text, _attachments(inputs, text, message, lookup))


def _attachments(
    inputs: Object, text: bytes, message: Message, lookup: Lookup
) -> Mapping[str, Any]:
    found: dict[str, Any] = {**message.attachments}
    read_uses = _known_uses if len(text) <= LONGEST_REMEMBERED else _uses_in_text
    uses = read_uses(text) if inputs else {}
    sources = Sources(message.attachments, lookup)
    for name, value in inputs.items():
        field = f"inputs.{show(name)[1:-1]}"
        if name not in uses:
            advice = f"no step reads {show(name)}; the inputs are {show([*uses])}"
            raise invalid("field.unknown", field, advice)
        if lists.is_bare(value):
            operand: Any = uses[name].read(value, lookup)
        elif "tensor" in value:
            operand = sources.inputs[sources.read_stored(field, value)]
        elif "attached" in value:
            operand = sources.inputs[sources.read_attached(field, value)]
            found.pop(value["attached"], None)
        else:
            operand = read_typed(field, value, ["attached", "tensor"])
        if name in found:
            raise invalid("field.value", field, f"{show(name)} is attached too; give it once")
        found[name] = operand
    return found
