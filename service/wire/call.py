"""From a document and its attachments to a call: a graph, and its inputs."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import Field

from engines.errors import InvalidRequestError
from engines.memo import MODEL_BYTES, Memo
from engines.operands.tensors import Stored, array_of
from engines.ops.configs import BlockScaledGemm, Frozen
from engines.ops.graph import Graph, Node, within
from engines.ops.operation import Operation
from engines.ops.request import Arrays, Specs, TensorSpec
from engines.ops.rules import Violation, ranked
from engines.ops.table import OPERATIONS
from service.errors import invalid, show, unreadable
from service.wire import fields
from service.wire.body import Message
from service.wire.json import parse
from service.wire.operands import Operands, field_of
from service.wire.sources import Finder, Input, Lookup, Sources

ModelT = TypeVar("ModelT", bound=Frozen)

REMEMBERED_CONFIG_BYTES = 4096
MAX_CONFIG_BYTES = 4 << 20
MAX_TENSOR_FIELD_LENGTH = 1 << 19
CONFIG_EXPANSION = 64  # Bytes of models for a byte of text, at most.

_configs = Memo[Frozen]()


class BenchmarkOptions(Frozen):
    repeat: int = Field(default=5, strict=True, ge=1, le=1000)
    """Timed runs, after one that warms up. Fewer are made if they take over 10 seconds."""


Object = dict[str, Any]


class Call(NamedTuple):
    graph: Graph
    timeout_ms: float | None
    store_as: str | None
    options: Any  # An instance of the route's own model, if it has one.
    # From a report on each node, and what a report on several adds, to that on the call.
    report: Callable[[list[Object], Object], Object] = lambda nodes, _: nodes[0]
    attached: frozenset[str] = frozenset()  # The inputs of a chain that other callers' may join.
    finders: Mapping[str, Finder] | None = None  # Unless its reading depended on its tensors.
    inputs: Mapping[Any, Any] = {}  # Tensors or, for a dry run, perhaps their descriptions.
    specs: Specs = ()

    def find(self, attachments: Arrays, lookup: Lookup) -> dict[str, Any]:
        """The inputs of a later message that has the same document."""
        assert self.finders is not None
        return {name: find(attachments, lookup) for name, find in self.finders.items()}

    def on(self, inputs: Mapping[str, Input]) -> "Call":
        specs = tuple([(name, TensorSpec.of(each)) for name, each in inputs.items()])
        return Call(*self[:-2], inputs, specs)

    def require_data(self) -> None:
        if TensorSpec not in map(type, self.inputs.values()):
            return
        advice = "add its data, or post to validate, estimate or benchmark"
        for config, sources, field in self.graph.nodes:
            described = [x for x, y in sources if type(self.inputs.get(y)) is TensorSpec]
            if names := [field_of(OPERATIONS[config.op], x) for x in described]:
                missing = (
                    Violation("field.missing", f"{x}.data", f"{x} is only described; {advice}")
                    for x in names
                )
                raise InvalidRequestError(within(field, missing))


class Reading:
    """A document that is being taken apart. All that is wrong with it is reported at once."""

    def __init__(self, message: Message, example: str) -> None:
        document = {} if message.document is None else parse(message.document, "the document")
        if not isinstance(document, dict):
            text = f"the document is {show(document)}; it must be an object like {example}"
            raise invalid("field.value", "", text)
        self.document: dict[str, Any] = document
        self.violations: list[Violation] = []
        for name, value in message.implied.items():
            if name in document:
                text = (
                    f"{name} is {show(value)} by the model or a parameter; leave it out of request"
                )
                self.violations.append(Violation("field.value", name, text))
            document[name] = value

    def take(self, model: type[ModelT] | None) -> ModelT | None:
        """Take the fields of `model` out of the document."""
        if model is None:
            return None
        document = self.document
        own = {name: document.pop(name) for name in model.model_fields if name in document}
        try:
            return fields.validate(model, own)
        except InvalidRequestError as error:
            self.violations += error.violations
            return None

    def take_store_as(self) -> str | None:
        name = self.document.pop("store_as", None)
        if name is None or isinstance(name, str):
            return name
        message = f"store_as is {show(name)}; it should be the name of a tensor"
        self.violations.append(Violation("field.value", "store_as", message))
        return None

    def refuse_store_as(self, outputs: Iterable[str]) -> None:
        message = f"store_as keeps a single output, but there are several: {', '.join(outputs)}"
        self.violations.append(Violation("field.value", "store_as", message))


def read_call(
    operation: Operation, message: Message, lookup: Lookup, options: type[Frozen] | None
) -> tuple[Call, Sources]:
    """`options` is a model of fields that the route takes besides the operation's."""
    reading, sources = Reading(message, '{"a": …, "b": …}'), Sources(message.attachments, lookup)
    chosen, store_as = reading.take(options), reading.take_store_as()
    if store_as is not None and len(results := operation.results(reading.document)) > 1:
        reading.refuse_store_as(results)
    names = operation.operands + operation.tensor_fields
    try:
        node = read_node(operation, reading.document, sources, names)
    except InvalidRequestError as error:
        reading.violations += error.violations
    if violations := reading.violations + sources.unused(names):
        raise InvalidRequestError(ranked(violations))
    return Call(Graph((node,)), node.config.timeout_ms, store_as, chosen), sources


def read_node(
    operation: Operation, document: Object, sources: Sources, implied: Iterable[str]
) -> Node:
    operands = Operands(operation, document, sources, implied)
    found, violations = operands.found, operands.violations
    for name in operation.tensor_fields:
        if name in found:
            sources.is_repeatable = False
            try:
                document[name] = _as_list(name, sources.inputs[cast(str, found.pop(name))])
            except InvalidRequestError as error:
                violations += error.violations
    try:
        config = read_config(operation.config, document, operation.operands)
        if operands.blocks:
            config = read_config(BlockScaledGemm, document | operands.blocks, ())
    except InvalidRequestError as error:
        violations += error.violations
    if violations:
        raise InvalidRequestError(violations)
    return Node(config, tuple(sorted(found.items())), sources.field)


def _as_list(name: str, operand: Input) -> Any:
    if isinstance(operand, TensorSpec):
        raise invalid("field.missing", f"{name}.data", f"{name} needs data: rules read its values")
    if isinstance(operand, Stored) and operand.quantize:
        raise invalid("b.quantize", f"{name}.quantize", "only b of gemm takes quantize")
    dtype = TensorSpec.of(operand).dtype
    is_vector = math.prod(operand.shape) == max(operand.shape, default=1) <= MAX_TENSOR_FIELD_LENGTH
    if "int" not in dtype or not is_vector:
        message = (
            f"{name} is {dtype} {list(operand.shape)}; "
            f"it must be one row or column of at most {MAX_TENSOR_FIELD_LENGTH} integers"
        )
        raise invalid("field.value", name, message)
    return array_of(operand).ravel().tolist()


def read_config(model: type[ModelT], document: Object, taken_out: Iterable[str]) -> ModelT:
    """`taken_out` are other names that the document may have had."""
    try:
        text = repr(document)  # Unlike a dict, it tells true from 1.
    except RecursionError:
        raise unreadable("the document is nested too deeply") from None
    if known := _configs.get((model, text)):
        return cast(ModelT, known)
    if len(text) > MAX_CONFIG_BYTES:
        message = (
            f"the fields that are not operands, {show(list(document))}, "
            f"take {len(text)} bytes; the limit is {MAX_CONFIG_BYTES}"
        )
        raise invalid("field.value", "", message)
    config = fields.validate(model, document, siblings=(*taken_out, "store_as"))
    if violations := list(fields.booleans_taken_as_numbers(document, config)):
        raise InvalidRequestError(violations)
    if len(text) <= REMEMBERED_CONFIG_BYTES:
        _configs.keep((model, text), config, MODEL_BYTES + CONFIG_EXPANSION * len(text))
    return config
