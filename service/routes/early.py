"""A large result that starts to leave while the rest of it is being computed.

Its status is then sent before the outcome is known, so the caller must ask for this. The timings or
the problem follow in trailers. The last element waits for the work to succeed, so a result that
failed is shorter than its own header says, even if the trailers are lost on the way.

The work is a task of its own. It never waits for the reader, and ends on time whatever that does.
"""

import asyncio
import math

from starlette.types import ASGIApp, Receive, Scope, Send

from engines.cpu.engine import CpuEngine
from engines.execution.executable import Executable
from engines.execution.job import Job
from engines.kernel import WINDOW_SECONDS
from engines.ops.dtypes import Array
from service.access.api_key import is_loopback
from service.errors import Problem, problem
from service.routes.exchange import Exchange
from service.scheduling.outcome import Outcome
from service.wire import framing
from service.wire.call import Call
from service.wire.connection import CONNECTION, STATUS, Connection
from service.wire.framing import Headers
from service.wire.reply import (
    BINARY,
    bytes_of,
    fact_headers,
    file_header,
    result_reply,
    timing_header,
)

PREFERENCE = b"early-result"
LEAST_BYTES = 1 << 20  # Fewer take under a window's time, even at 1 Gbit/s.

Success = tuple[Outcome, dict[str, float]]  # With the seconds of its phases.


def may_leave_early(exchange: Exchange, executable: Executable, media_type: str) -> bool:
    """`TE` alone is no sign that the caller expects it: Firefox sends that with every request."""
    if executable.seconds <= WINDOW_SECONDS or media_type not in BINARY:
        return False
    first, *others = executable.outputs.values()
    return (
        first.nbytes >= LEAST_BYTES
        and not others
        and not exchange.snapshot.unverified  # Nothing of a damaged tensor may leave.
        and exchange.prefers(PREFERENCE)
        and exchange.lists(b"te", b"trailers")
        and exchange.scope["http_version"] == "1.1"
        and not _shares_the_cores(exchange, executable)
    )


def _shares_the_cores(exchange: Exchange, executable: Executable) -> bool:
    """On loopback there is no link to wait for. Copying would only hold up the CPU's threads."""
    host, _ = exchange.scope["client"] or ("", 0)
    return is_loopback(host) and any(isinstance(x, CpuEngine) for x in executable.engines)


class EarlyReply:
    def __init__(self, exchange: Exchange, media_type: str, decoded: float) -> None:
        self._exchange, self._media_type, self._decoded = exchange, media_type, decoded
        self._connection: Connection = exchange.scope[CONNECTION]
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._ready: tuple[Executable, Array] | None = None
        self._sent = 0  # Elements.
        self._makers: dict[Executable, None] = {}  # Of those. After a fault, another takes over.

    async def run(self, call: Call, executable: Executable) -> ASGIApp:
        """Return what sends the rest. If nothing has left by the end, the reply is a usual one."""
        self._work = work = asyncio.create_task(self._compute(call, executable))
        work.add_done_callback(lambda _: self._changed.set())
        try:
            while not work.done():
                self._changed.clear()
                ready, self._ready = self._ready, None
                await (self._send(*ready) if ready else self._changed.wait())
        finally:
            work.cancel()
        if self._sent:
            return self._conclude
        if isinstance(ending := work.result(), Problem):
            return ending
        outcome, seconds = ending
        return result_reply(outcome.results, self._media_type, outcome.facts, seconds)

    async def _compute(self, call: Call, executable: Executable) -> Success | Problem:
        """It leaves no cycle of references, which would keep the result until a collection."""
        exchange = self._exchange
        exchange.listener = self._listen
        try:
            outcome = await exchange.executor.run(call, executable, exchange)
        except Exception as error:
            return problem(error)
        finally:
            exchange.listener = None
        return outcome, exchange.timed(outcome, self._decoded)

    def _listen(self, executable: Executable, job: Job) -> None:
        """On a lane's thread."""
        if (part := job.finished_part(executable.written)) is not None and len(part) > self._sent:
            [spec] = executable.outputs.values()
            but_the_last = part[: math.prod(spec.shape) - 1]
            self._loop.call_soon_threadsafe(self._note, executable, but_the_last)

    def _note(self, executable: Executable, part: Array) -> None:
        self._ready = executable, part
        self._changed.set()

    async def _send(self, executable: Executable, part: Array) -> None:
        """What has not left yet of those first elements."""
        if len(part) <= self._sent:
            return
        pieces = framing.chunk(bytes_of(part[self._sent :]))
        if not self._sent:
            [(name, spec)] = executable.outputs.items()
            header = file_header(self._media_type, (name, part.dtype, spec.shape))
            headers = self._headers(executable, len(header) + spec.nbytes)
            pieces = [self._connection.begin_reply(headers, None), *framing.chunk(header), *pieces]
        self._sent, self._makers[executable] = len(part), None
        await self._connection.write(pieces)

    def _headers(self, executable: Executable, length: int) -> Headers:
        known = {"decode": self._decoded - self._exchange.arrival, "estimate": executable.seconds}
        return [
            *fact_headers(*_names(executable), ("merged", 1), ("length", length)),
            timing_header(known),
            (b"content-type", self._media_type.encode()),
            (b"preference-applied", PREFERENCE),
        ]

    async def _conclude(self, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(ending := self._work.result(), Problem):
            scope[STATUS] = ending.status_code  # For the metrics and the log.
            trailers = [x for x in ending.raw_headers if x[0] == b"retry-after"]
            trailers.append((b"gemm-problem", bytes(ending.body)))
        else:
            outcome, seconds = ending
            [result] = outcome.results.values()
            await self._send(outcome.executable, result.reshape(-1))
            trailers = [timing_header({x: seconds[x] for x in ("queue", "compute")})]
            for successor in [*self._makers][1:]:
                trailers += fact_headers(*_names(successor))
        await self._connection.write([framing.last_chunk(trailers)])
        self._connection.end_reply()


def _names(executable: Executable) -> list[tuple[str, str]]:
    return [("engine", executable.engine_names), ("kernel", executable.kernel_names)]
