"""Models of the documents that the operations' routes read and write. Only /docs uses them.

Requests are derived from the engines' configs. Tests hold real replies to the other models.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, create_model
from typing_extensions import TypeAliasType

from engines.ops.configs import Config, Frozen, KernelInfo
from engines.ops.dtypes import DTypeName
from service.wire.call import BenchmarkOptions
from service.wire.operands import TENSOR_FIELDS, AttachedOperand, TypedOperand, operand_names

Values = TypeAliasType(
    "Values",
    Annotated[
        list[Any] | float | Literal["NaN", "Infinity", "-Infinity"],
        Field(description="A number, or nested lists of numbers."),
    ],
)
Operand = TypeAliasType("Operand", Values | TypedOperand | AttachedOperand)


def request_model(operation: type[Config], benchmark: bool) -> type[Frozen]:
    operand = Field(default=None, description="Or attach a tensor of this name.")
    fields: dict[str, Any] = dict.fromkeys(operand_names(operation), (Operand, operand))
    for name in TENSOR_FIELDS.get(operation, ()):
        field = operation.model_fields[name]
        either = field.rebuild_annotation() | TypedOperand | AttachedOperand
        fields[name] = (either, Field(field.default, description=field.description))
    return create_model(
        operation.__name__ + ("Benchmark" if benchmark else "") + "Request",
        __base__=(BenchmarkOptions, operation) if benchmark else operation,
        __doc__=operation.__doc__,
        **fields,
    )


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


class Result(Frozen):
    out: Tensor = Field(examples=[{"dtype": "float64", "shape": [1, 2], "data": [[19.0, 22.0]]}])
    engine: str = Field(examples=["cpu"])
    kernel: str = Field(examples=["hybrid"])


class Validation(Frozen):
    valid: bool
    violations: list[Violation]
    out: Description | None
    """Null where the violations leave it open."""


class Terms(Frozen):
    """Cycles, with work already divided among threads."""

    mac: float
    prepare: float
    merge: float
    transfer: float
    launch: float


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


class RefusedCandidate(Frozen):
    """A kernel that cannot take the job."""

    engine: str
    kernel: str
    violations: list[Violation]


class Estimate(Frozen):
    chosen: Candidate
    candidates: list[Candidate | RefusedCandidate]
    """The fewest seconds first."""


class Seconds(Frozen):
    """Of the run of median duration."""

    compile: float
    """Spent once, before the runs, and no part of `total`."""
    pack: float
    transfer: float
    kernel: float
    total: float
    """From host operands to host result, like a result's `compute` timing."""


class Benchmark(Frozen):
    engine: str
    kernel: KernelInfo
    threads: int
    repeat: int
    """The runs that were timed."""
    estimate: float
    """The planner's prediction of `seconds.total`."""
    seconds: Seconds
    ops_per_second: float
