"""The client of gemm-service: arrays in, arrays out."""

from gemm_client._clients import AsyncClient, Client
from gemm_client._errors import (
    AccessError,
    BusyError,
    DeadlineError,
    GemmError,
    InvalidRequestError,
    ServiceError,
    UnexpectedReplyError,
    UnreachableError,
)
from gemm_client._options import Spec
from gemm_client._replies import Benchmark, Engine, Estimate, Result, Validation, Violation

__all__ = [
    "AccessError",
    "AsyncClient",
    "Benchmark",
    "BusyError",
    "Client",
    "DeadlineError",
    "Engine",
    "Estimate",
    "GemmError",
    "InvalidRequestError",
    "Result",
    "ServiceError",
    "Spec",
    "UnexpectedReplyError",
    "UnreachableError",
    "Validation",
    "Violation",
]
