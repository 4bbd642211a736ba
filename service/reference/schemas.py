"""Models of the documents that the operations' routes read and write. Only /docs uses them.

Requests are derived from the engines' configs. Tests hold real replies to the other models.
"""

from functools import cache
from typing import Annotated, Any, Literal, Union, cast

from pydantic import ConfigDict, Field, create_model
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType

from engines.ops.configs import Config, Frozen, KernelInfo
from engines.ops.dtypes import DTypeName
from engines.ops.operation import SCALE_PARTS
from engines.ops.table import OPERATIONS
from service.wire.call import BenchmarkOptions
from service.wire.chain import MAX_STEPS, ChainConfig, StepId
from service.wire.operands import ComplexValues, Scaled, TypedOperand
from service.wire.sources import AttachedOperand, StepOperand, StoredOperand

Values = TypeAliasType(
    "Values",
    Annotated[
        list[Any] | float | Literal["NaN", "Infinity", "-Infinity"],
        Field(description="A number, or nested lists of numbers."),
    ],
)
Operand = TypeAliasType(
    "Operand", Values | TypedOperand | ComplexValues | AttachedOperand | StoredOperand
)

Operation = type[Config] | type[ChainConfig]


def request_model(operation: Operation, benchmark: bool) -> type[Frozen]:
    fields: dict[str, Any]
    if issubclass(operation, Config):
        fields = _operand_fields(operation, Operand)
    else:
        step: Any = Union[tuple(_step_model(x.config) for x in OPERATIONS.values())]  # noqa: UP007
        fields = {
            "steps": (list[step], Field(None, min_length=1, max_length=MAX_STEPS)),
            "chain": (str, Field(None, description="A saved chain, in place of `steps`.")),
            "inputs": (dict[str, Operand], Field(None, description="In place of attachments.")),
        }
    keep = "Keep the single output as this stored tensor, and reply 201 with its description only."
    return create_model(
        operation.__name__.removesuffix("Config") + ("Benchmark" if benchmark else "") + "Request",
        __base__=(BenchmarkOptions, operation) if benchmark else operation,
        __doc__=operation.__doc__,
        store_as=(str | None, Field(None, description=keep)),
        **fields,
    )


@cache
def _step_model(operation: type[Config]) -> type[Frozen]:
    fields: dict[str, Any] = {
        "id": (StepId, ...),
        "kind": (Literal[operation.op], Field(alias="op")),
        "timeout_ms": (
            Annotated[None, cast(Any, SkipJsonSchema)()],
            None,
        ),  # It belongs to the chain.
        **_operand_fields(operation, Operand | StepOperand),
    }
    name = operation.__name__ + "Step"
    return create_model(name, __base__=operation, __doc__=operation.__doc__, **fields)


def _operand_fields(operation: type[Config], operand: Any) -> dict[str, Any]:
    absent = Field(default=None, description="Or attach a tensor.")
    fields: dict[str, Any] = dict.fromkeys(OPERATIONS[operation.op].operands, (operand, absent))
    for name in OPERATIONS[operation.op].scalable:
        fields[name] = (operand | _scaled(operand), absent)
    for name in OPERATIONS[operation.op].tensor_fields:
        field = operation.model_fields[name]
        either = field.rebuild_annotation() | TypedOperand | AttachedOperand | StoredOperand
        fields[name] = (either, Field(field.default, description=field.description))
    return fields


@cache
def _scaled(operand: Any) -> Any:
    """The kinds of `operand` that are objects, with a scale and a zero point of any kind."""
    is_in_chain = operand is not Operand
    kinds: Any = TypedOperand, AttachedOperand, StoredOperand, *[StepOperand] * is_in_chain
    parts: dict[str, Any] = {
        name: (operand, Field(None, description=Scaled.model_fields[name].description))
        for name in SCALE_PARTS
    }
    models = [
        create_model(
            f"Scaled{kind.__name__}{'InChain' * is_in_chain}", __base__=(Scaled, kind),
            __doc__=Scaled.__doc__, **parts,
        )
        for kind in kinds
    ]  # fmt: skip
    return Union[tuple(models)]  # noqa: UP007


class Violation(Frozen):
    code: str
    field: str
    """The dotted path of the field at fault, or the name of a header."""
    message: str
    """The values seen, and what would be right."""


class Problem(Frozen):
    """An error, as in RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    violations: list[Violation]
    """The deciding one is first."""


class Description(Frozen):
    dtype: DTypeName
    shape: list[int]


class Tensor(Description):
    data: Values


class Facts(Frozen):
    engine: str = Field(examples=["cpu"])
    kernel: str = Field(examples=["hybrid"])
    merged: int = Field(examples=[1])
    """The requests that shared the product, this one included."""


class Result(Facts):
    out: Tensor = Field(examples=[{"dtype": "float64", "shape": [1, 2], "data": [[19.0, 22.0]]}])


class RankedResult(Facts):
    """Of `search`, or with `top_k`."""

    values: Tensor
    """Each row's best first."""
    indices: Tensor


class ChainResult(Facts):
    """Each output is a field, named by its step's id."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Tensor]


class StoredResult(Description):
    """With `store_as`."""

    name: str
    bytes: int
    etag: str
    deleted: int = 0


class Validation(Frozen):
    valid: bool
    violations: list[Violation]
    out: Description | None
    """The first of `outputs`. Null where the violations leave it open."""
    outputs: dict[str, Description]
    """By their names in a result."""


class Terms(Frozen):
    """Cycles, with work already divided among threads."""

    mac: float
    prepare: float
    merge: float
    transfer: float
    launch: float


class Tiling(Frozen):
    """Tiles of `lines` rows of A or columns of B by `depth` of K, `tiles` to a packed row."""

    lines: int
    depth: int
    tiles: int
    interleave: bool
    along_k: bool


class Candidate(Frozen):
    engine: str
    kernel: str
    tiles: KernelInfo
    """Sent as `kernel`, this selects the same tiles."""
    threads: int
    scratch_bytes: int
    cycles: float
    seconds: float
    terms: Terms
    packed: dict[str, Tiling] | None
    """By operand. Empty if the plan reads in place, and null if the kernel does not say."""


class RefusedCandidate(Frozen):
    """A kernel that cannot take the job."""

    engine: str
    kernel: str
    violations: list[Violation]


class Estimate(Frozen):
    chosen: Candidate
    candidates: list[Candidate | RefusedCandidate]
    """The fewest seconds first."""


class StepEstimate(Estimate):
    id: str


class ChainEstimate(Frozen):
    seconds: float
    steps: list[StepEstimate]


class Seconds(Frozen):
    """Of the run of median duration."""

    compile: float
    """Spent once, before the runs, and no part of `total`."""
    pack: float
    transfer: float
    kernel: float
    total: float
    """From host operands to host result, like a result's `compute` timing."""


class Timing(Frozen):
    engine: str
    repeat: int
    """The runs that were timed."""
    estimate: float
    """The planner's prediction of `seconds.total`."""
    seconds: Seconds
    ops_per_second: float


class Benchmark(Timing):
    kernel: KernelInfo
    threads: int


class StepBenchmark(Frozen):
    id: str
    engine: str
    kernel: KernelInfo
    threads: int
    estimate: float


class ChainBenchmark(Timing):
    steps: list[StepBenchmark]
