"""What calls return. JSON replies stay dictionaries, so a newer server's fields come through."""

from dataclasses import dataclass
from typing import Any, TypedDict

from gemm_client._safetensors import Array


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """An operation's output, and how the server came by it."""

    out: Array
    engine: str
    kernel: str
    seconds: dict[str, float]
    """`decode`, `queue` and `compute`, and the planner's `estimate` of `compute`."""


class Violation(TypedDict):
    code: str
    field: str
    message: str


class Description(TypedDict):
    dtype: str
    shape: list[int]


class Validation(TypedDict):
    valid: bool
    violations: list[Violation]
    out: Description | None


class Plan(TypedDict):
    engine: str
    kernel: str
    tiles: dict[str, Any]
    threads: int
    scratch_bytes: int
    cycles: float
    seconds: float
    terms: dict[str, float]


class Refusal(TypedDict):
    engine: str
    kernel: str
    violations: list[Violation]


class Estimate(TypedDict):
    chosen: Plan
    candidates: list[Plan | Refusal]


class Benchmark(TypedDict):
    engine: str
    kernel: dict[str, Any]
    threads: int
    repeat: int
    estimate: float
    seconds: dict[str, float]
    ops_per_second: float


class Engine(TypedDict):
    name: str
    available: bool
    reason: str | None
    device: str | None
    kernels: list[str]
    dropped: dict[str, str]
    rates: dict[str, float]
