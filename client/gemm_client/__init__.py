"""The client of gemm-service: arrays in, arrays out."""

from gemm_client._async_client import AsyncClient
from gemm_client._client import Client
from gemm_client._errors import (
    AccessError,
    BusyError,
    ConflictError,
    DeadlineError,
    GemmError,
    InvalidRequestError,
    NotFoundError,
    OperandError,
    ServiceError,
    StoreFullError,
    UnexpectedReplyError,
    UnreachableError,
)
from gemm_client._lazy import Lazy
from gemm_client._operands import Scaled, Spec, Step, Tensor
from gemm_client._replies import (
    Appended,
    Benchmark,
    Engine,
    Estimate,
    Job,
    Result,
    SavedChain,
    TensorInfo,
    Validation,
    Violation,
)

__all__ = [
    "AccessError",
    "Appended",
    "AsyncClient",
    "Benchmark",
    "BusyError",
    "Client",
    "ConflictError",
    "DeadlineError",
    "Engine",
    "Estimate",
    "GemmError",
    "InvalidRequestError",
    "Job",
    "Lazy",
    "NotFoundError",
    "OperandError",
    "Result",
    "SavedChain",
    "Scaled",
    "ServiceError",
    "Spec",
    "Step",
    "StoreFullError",
    "Tensor",
    "TensorInfo",
    "UnexpectedReplyError",
    "UnreachableError",
    "Validation",
    "Violation",
]
