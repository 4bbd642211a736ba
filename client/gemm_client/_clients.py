"""The two clients. They differ only in how they wait."""

import asyncio
import time
from typing import Any, Self, TypeVar, Unpack, cast

import httpx
from numpy.typing import ArrayLike

from gemm_client import _calls
from gemm_client._bodies import Download
from gemm_client._calls import Call
from gemm_client._endpoint import Endpoint
from gemm_client._links import Exchange
from gemm_client._options import GemmLowpOptions, GemmOptions, MulOptions, Op, Spec
from gemm_client._replies import Benchmark, Engine, Estimate, Result, Validation
from gemm_client._safetensors import Array

T = TypeVar("T")
Operand = ArrayLike | Spec

TIMEOUT_SECONDS = 600.0
RETRY_SECONDS = 60.0  # Enough for a server's first start.


class Client:
    """Calls one server over kept connections. Threads may share it.

    Args:
        url: The server. Defaults to `GEMM_URL`, then to port 8000 of this machine.
        api_key: Defaults to `GEMM_API_KEY`.
        timeout: The longest silence from the server to put up with, in seconds.
        retry_seconds: For how long to keep trying a server that says it is busy.
        transport: An httpx transport, for client certificates, a Unix socket and the like.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = TIMEOUT_SECONDS,
        retry_seconds: float = RETRY_SECONDS,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._endpoint = Endpoint(url, api_key, timeout, retry_seconds)
        self._link = self._endpoint.link(transport)

    def gemm(self, a: ArrayLike, b: ArrayLike, **options: Unpack[GemmOptions]) -> Array:
        """`activation(alpha * a @ b + beta * c + bias)`, with the shapes of `numpy.matmul`."""
        return self.run("gemm", a, b, **options).out

    def gemmlowp(self, a: ArrayLike, b: ArrayLike, **options: Unpack[GemmLowpOptions]) -> Array:
        """`(a - a_zero_point) @ (b - b_zero_point) + bias` in int32, then the output stage."""
        return self.run("gemmlowp", a, b, **options).out

    def mul(self, a: ArrayLike, b: ArrayLike, **options: Unpack[MulOptions]) -> Array:
        """`a * b * scale`, element by element, broadcast as in NumPy."""
        return self.run("mul", a, b, **options).out

    def run(self, op: Op, a: ArrayLike, b: ArrayLike, **options: Any) -> Result:
        """Run an operation, and learn which kernel did it in what time."""
        return self._send(_calls.run(op, a, b, options))

    def validate(self, op: Op, a: Operand, b: Operand, **options: Any) -> Validation:
        """Which rules a run would break, or else what it would return. Arrays stay here."""
        return self._send(_calls.validate(op, a, b, options))

    def estimate(self, op: Op, a: Operand, b: Operand, **options: Any) -> Estimate:
        """Every kernel's predicted time, and the one that would run. Arrays stay here."""
        return self._send(_calls.estimate(op, a, b, options))

    def benchmark(self, op: Op, a: Operand, b: Operand, **options: Any) -> Benchmark:
        """Time `repeat` runs on operands that the server makes. Arrays stay here."""
        return self._send(_calls.benchmark(op, a, b, options))

    def engines(self) -> list[Engine]:
        """The server's engines, with their devices, kernels and measured rates."""
        return self._send(_calls.engines())

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call[T]) -> T:
        request, started = self._endpoint.request(call), time.monotonic()
        while True:
            try:
                response, body = self._link.exchange(request)
            except httpx.TransportError as error:
                raise self._endpoint.unreachable(error) from error
            if (pause := self._endpoint.pause(response, started)) is None:
                return self._endpoint.read(call, response, body)
            time.sleep(pause)


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. Tasks may share it."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = TIMEOUT_SECONDS,
        retry_seconds: float = RETRY_SECONDS,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._endpoint = Endpoint(url, api_key, timeout, retry_seconds)
        self._transport = transport or httpx.AsyncHTTPTransport(
            **self._endpoint.transport_options()
        )

    async def gemm(self, a: ArrayLike, b: ArrayLike, **options: Unpack[GemmOptions]) -> Array:
        return (await self.run("gemm", a, b, **options)).out

    async def gemmlowp(
        self, a: ArrayLike, b: ArrayLike, **options: Unpack[GemmLowpOptions]
    ) -> Array:
        return (await self.run("gemmlowp", a, b, **options)).out

    async def mul(self, a: ArrayLike, b: ArrayLike, **options: Unpack[MulOptions]) -> Array:
        return (await self.run("mul", a, b, **options)).out

    async def run(self, op: Op, a: ArrayLike, b: ArrayLike, **options: Any) -> Result:
        return await self._send(_calls.run(op, a, b, options))

    async def validate(self, op: Op, a: Operand, b: Operand, **options: Any) -> Validation:
        return await self._send(_calls.validate(op, a, b, options))

    async def estimate(self, op: Op, a: Operand, b: Operand, **options: Any) -> Estimate:
        return await self._send(_calls.estimate(op, a, b, options))

    async def benchmark(self, op: Op, a: Operand, b: Operand, **options: Any) -> Benchmark:
        return await self._send(_calls.benchmark(op, a, b, options))

    async def engines(self) -> list[Engine]:
        return await self._send(_calls.engines())

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, call: Call[T]) -> T:
        request, started = self._endpoint.request(call), time.monotonic()
        while True:
            try:
                response, body = await self._exchange(request)
            except httpx.TransportError as error:
                raise self._endpoint.unreachable(error) from error
            if (pause := self._endpoint.pause(response, started)) is None:
                return self._endpoint.read(call, response, body)
            await asyncio.sleep(pause)

    async def _exchange(self, request: httpx.Request) -> Exchange:
        response = await self._transport.handle_async_request(request)
        try:
            download = Download(response.headers)
            async for chunk in cast(httpx.AsyncByteStream, response.stream):
                download.add(chunk)
        finally:
            await response.aclose()
        return response, download.body
