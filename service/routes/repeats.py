"""A small call that differs from an earlier one only in its tensors' values, or in its factors.

Its HTTP head and its safetensors header have been parsed, admitted and validated before, so they
are the key to its call and to the form of its reply. What may have changed is looked at again: the
stored tensors, the engines and the memory budget. It then needs no task of its own. A tiny one is
computed at once. Others wait until the event loop has read all that has arrived: one that is alone
is then computed on the loop, and those with company are merged.
If that cannot be done, or if anything goes wrong, the request is treated as if it were new.
"""

import asyncio
import math
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from starlette.types import Scope

from engines.execution.executable import Executable
from engines.execution.job import Job
from engines.kernel import WINDOW_SECONDS
from engines.memo import Memo, Shared
from engines.operands.shelf import Segment
from engines.operands.tensors import Stored
from engines.ops.request import Arrays
from engines.planner.choice import Planner
from service.execution import Executor
from service.scheduling.budget import Reservation
from service.scheduling.groups import Group, Share
from service.scheduling.outcome import Outcome
from service.scheduling.scheduler import Start
from service.store.snapshot import Snapshot
from service.telemetry.observation import CALLER_LEFT, Observer
from service.wire import safetensors
from service.wire.call import Call
from service.wire.connection import HEADERS, RECEIVED, Promise, Whole
from service.wire.decoders import CALL_BYTES, EXPANSION, REMEMBERED_BYTES
from service.wire.factors import Factors
from service.wire.reply import BINARY, binary_reply
from service.wire.sources import Finder

END_OF_HEAD = b"\r\n\r\n"
TINY_SECONDS = 40e-6  # About what merging costs the event loop for each call.
MOST_RESULT_BYTES = 1 << 20  # A reply that its caller is slow to read is outside the budget.
INPUT_BYTES = 128  # Of a note on a call.

_changes_of = attrgetter("changes")


class _Known(NamedTuple):
    layout: safetensors.Layout
    call: Call  # Without its inputs.
    reads_store: bool
    media_type: str  # Of the reply.
    path: str
    given_id: bytes | None


class _Membership(NamedTuple):
    """How any call of one head joins others."""

    group: Group
    share: Share  # Without its own operands.
    own: Mapping[str, str]  # The input that each of those is.
    size: int  # Of their merged copy.


class _Found(NamedTuple):
    """What holds for a call until the store's epoch ends, or the engines or any forms change."""

    known: _Known
    planner: Planner
    changes: int  # Of the segments.
    segments: Sequence[Segment]  # Those whose forms the executable was planned for.
    executable: Executable
    is_small: bool
    stored: Mapping[str, Stored]
    finders: Mapping[str, Finder]  # Of its other inputs.
    membership: list[_Membership | None]  # One, once it has been asked for.


class _Repeat(NamedTuple):
    found: _Found
    inputs: Mapping[str, Any]
    start: Start
    size: int  # Of the memory that it needs.
    arrival: float
    decoded: float


class Repeats:
    def __init__(self, executor: Executor, observer: Observer) -> None:
        self._executor, self._scheduler, self._observer = executor, executor.scheduler, observer
        self._known, self._shared = Memo[_Known](REMEMBERED_BYTES), Shared()
        self._notes = Memo[Any](REMEMBERED_BYTES)  # Like an epoch's, for calls without one.
        self._arrived: list[tuple[_Repeat, Promise]] = []  # In this turn of the event loop.

    def remember(self, scope: Scope, call: Call, media_type: str) -> None:
        """A call in safetensors, which has been computed."""
        is_binary = media_type in BINARY and b"content-encoding" not in scope[HEADERS]
        if not (is_binary and (request := scope[RECEIVED])) or call.finders is None:
            return
        body_start, data_start = _starts(request)
        is_whole = scope[HEADERS].get(b"content-length") == b"%d" % (len(request) - body_start)
        if not is_whole or (head := request[:data_start]) in self._known:
            return
        layout = safetensors.layout_of(head[body_start + safetensors.PREFIX_BYTES :])
        reads_store, given_id = (
            Stored in map(type, call.inputs.values()),
            self._observer.given_id(scope),
        )
        known = _Known(
            layout, call._replace(inputs={}), reads_store, media_type, scope["path"], given_id
        )
        size = CALL_BYTES + EXPANSION * len(head) + INPUT_BYTES * len(call.inputs)
        if call.graph.nodes[1:]:  # Its text may be elsewhere. Calls of all shapes share the graph.
            size += self._shared.first_share(call.graph)
        self._known.keep(head, known, size)
        if factors := _factors_of(request, body_start, data_start):
            self._known.keep(factors.rest, known, size)

    def answer(self, request: bytes) -> Whole | Promise | None:
        arrival, (body_start, data_start) = time.perf_counter(), _starts(request)
        if data_start > len(request):  # As with any other form of body.
            return None
        key: Hashable = request[:data_start]
        factors = None if key in self._known else _factors_of(request, body_start, data_start)
        known = self._known.get(key := factors.rest if factors else key)
        if known and len(request) == data_start + known.layout.data_bytes:
            try:
                return self._answer(known, factors, request[data_start:], arrival)
            except Exception:  # Perhaps it reads a saved chain that has been replaced.
                del self._known[key]
        return None

    def _answer(
        self, known: _Known, factors: Factors | None, data: bytes, arrival: float
    ) -> Whole | Promise | None:
        call, attached = known.call, known.layout.tensors_in(data)
        snapshot = Snapshot(self._executor.store)
        if not (found := self._find(known, attached, snapshot)):
            return None
        executable, size = found.executable, len(data) + found.executable.memory_bytes
        if not found.is_small or not self._scheduler.budget.has_ample_room(size):
            return None
        inputs = {name: find(attached, snapshot.get) for name, find in found.finders.items()}
        inputs |= found.stored
        deadline = arrival + (call.timeout_ms or math.inf) / 1000
        graph = factors.put_into(call.graph) if factors else call.graph
        start = partial(Job.start, executable, graph, inputs, deadline)  # type: ignore[arg-type]
        repeat = _Repeat(found, inputs, start, size, arrival, time.perf_counter())
        # A deadline takes a task, and other factors another group.
        if executable.seconds <= TINY_SECONDS or call.timeout_ms or factors:
            return self._compute(repeat, is_alone=False)
        loop = asyncio.get_running_loop()
        if not self._arrived:
            loop.call_soon(self._begin_all)
        self._arrived.append((repeat, promise := loop.create_future()))
        return promise

    def _find(self, known: _Known, attached: Arrays, snapshot: Snapshot) -> _Found | None:
        call, runtime = known.call, self._scheduler.runtime
        epoch = snapshot.epoch if known.reads_store else None
        notes = epoch.notes if epoch else self._notes
        found: _Found | None = notes.get(id(known))  # It keeps `known` alive, and so its id.
        if found and found[1:3] == (runtime.planner, sum(map(_changes_of, found.segments))):
            return found
        inputs = call.find(attached, snapshot.get)
        stored = {name: x for name, x in inputs.items() if isinstance(x, Stored)}
        segments = [
            *{x for each in stored.values() for x in (each.segments[0], each.origin.segment)}
        ]
        changes = sum(map(_changes_of, segments))
        executable = runtime.planned(call.graph, call.on(inputs).specs)
        if not (executable and executable.compiled and snapshot.is_settled):
            return None
        finders = {name: x for name, x in (call.finders or {}).items() if name not in stored}
        result_bytes = sum([spec.nbytes for spec in executable.outputs.values()])
        is_small = executable.seconds <= WINDOW_SECONDS and result_bytes <= MOST_RESULT_BYTES
        found = _Found(
            known, runtime.planner, changes, segments, executable, is_small, stored, finders, []
        )
        if not snapshot.tensors or (epoch and snapshot.tensors.items() <= epoch.tensors.items()):
            notes.keep(id(known), found, executable.nbytes + INPUT_BYTES * len(inputs))
        return found

    def _begin_all(self) -> None:
        arrived, self._arrived = self._arrived, []
        for repeat, promise in arrived:
            whole = None
            with suppress(Exception):
                whole = self._compute(repeat, is_alone=True) if len(arrived) == 1 else None
                if not (whole or promise.cancelled()) and self._merge(repeat, promise):
                    continue
                whole = whole or self._compute(repeat, is_alone=False)
            if not promise.cancelled():
                promise.set_result(whole)

    def _compute(self, repeat: _Repeat, is_alone: bool) -> Whole | None:
        executable = repeat.found.executable
        if not (job := self._scheduler.run_inline(executable, repeat.start, is_alone)):
            return None
        return self._reply(repeat, Outcome(job.results, executable, job.seconds))

    def _membership(self, found: _Found, inputs: Mapping[str, Any]) -> _Membership | None:
        call, merger = found.known.call, self._executor.merger
        if not (joining := merger.joining(found.executable, call.graph, inputs, call.attached)):
            return None
        (group, share), names = joining, {id(x): name for name, x in inputs.items()}
        own = {name: names[id(x)] for name, x in share.own.items()}
        return _Membership(group, share._replace(own={}), own, group.nbytes(share))

    def _merge(self, repeat: _Repeat, promise: Promise) -> bool:
        """False if it is no call that can be merged."""
        found, inputs = repeat.found, repeat.inputs
        if not found.membership:
            found.membership.append(self._membership(found, inputs))
        if not (membership := found.membership[0]):
            return False
        (group, share, own, size), reservation = membership, Reservation(self._scheduler.budget)
        share = share._replace(own={name: inputs[source] for name, source in own.items()})
        try:
            reservation.add(repeat.size + size, "the result and a merged copy of the operands")
            member = self._executor.merge(group, share, repeat.start)
        except Exception:
            reservation.release()
            raise
        member.add_done_callback(partial(self._land, repeat, promise, reservation))
        promise.add_done_callback(lambda _: member.cancel())
        return True

    def _land(
        self, repeat: _Repeat, promise: Promise, reservation: Reservation,
        member: asyncio.Future[Outcome | None],
    ) -> None:  # fmt: skip
        whole, path = None, repeat.found.known.path
        with reservation, suppress(Exception):
            if not member.cancelled() and (outcome := member.result()) and not promise.cancelled():
                whole = self._reply(repeat, outcome)
        if promise.cancelled():
            seconds = time.perf_counter() - repeat.arrival
            self._observer.record("POST", path, path, CALLER_LEFT, seconds, None)
        else:
            promise.set_result(whole)

    def _reply(self, repeat: _Repeat, outcome: Outcome) -> Whole:
        known, arrival, decoded = repeat.found.known, repeat.arrival, repeat.decoded
        self._executor.count_work(outcome)
        phases = outcome.phases(decoded - arrival, (now := time.perf_counter()) - decoded)
        headers, pieces = binary_reply(outcome.results, known.media_type, outcome.facts, phases)
        headers.append(self._observer.identify(known.given_id))
        self._observer.record("POST", known.path, known.path, 200, now - arrival, phases)
        return headers, pieces


def _factors_of(request: bytes, body_start: int, data_start: int) -> Factors | None:
    header = request[body_start + safetensors.PREFIX_BYTES : data_start]
    return Factors.of(request[:body_start], header, len(request) - body_start)


def _starts(request: bytes) -> tuple[int, int]:
    """Of its body and of its tensors, if it is safetensors."""
    header = (body := request.find(END_OF_HEAD) + len(END_OF_HEAD)) + safetensors.PREFIX_BYTES
    return body, header + int.from_bytes(request[body:header], "little")
