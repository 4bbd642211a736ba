"""Repeated jobs play a run's script, and do not bind its steps.

Binding a small step takes Python longer than computing it takes an engine. So the second job that
meets the same stored tensors and scalars records the run, and later ones supply only what varies.
A recording is forgotten as soon as one of those tensors, or a kept form that it reads, is gone.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np

from engines import hurry
from engines.execution.runs import Run
from engines.execution.slots import Values
from engines.execution.steps import Due
from engines.kernel import PLAN_BYTES, Script
from engines.operands.operand import Operand
from engines.operands.shelf import Origin, Part, Segment, Shelf, Shelved
from engines.operands.tensors import Stored

BINDING_SECONDS = 1e-4  # About what Python takes to launch a step on a device, or to record it.
LEAST_GAIN = 0.01
MOST_SIGHTINGS = 256  # For each run, the kinds of job whose visits are counted.
LEAST_SHARE, LARGEST_SHARE = 1 / 1024, 1 / 4  # Of the engine's budget, for one recording.

Key = tuple[bytes, *tuple[int, ...]]  # A graph's arguments, and which tensors it reads.

_segment_of = attrgetter("origin.segment")


class Stage(NamedTuple):
    """A run as one job takes it: step by step, or by its script."""

    seconds: float
    run: Callable[[Values], Iterator[Due]]


class _Recording(NamedTuple):
    script: Script
    forms: Sequence["weakref.ref[Shelved]"]
    segments: Sequence["weakref.ref[Segment]"]


class Replay:
    def __init__(self, run: Run, shelf: Shelf) -> None:
        """`shelf` keeps what is made of stored tensors in the host's memory."""
        self._run, self._begins = run, run.steps[0].begins
        self._engine = engine = self._begins.engine
        self._shelves, self._sightings = {shelf, engine.shelf}, Counter[int]()
        self._unrecorded = Stage(run.seconds, run.bind)
        binding = len(run.launched) * BINDING_SECONDS
        is_long_enough = len(run.launched) >= engine.shortest_script
        self._is_worthwhile = is_long_enough and binding > LEAST_GAIN * run.seconds
        # Its recordings are shelved as forms of this, and so go when the executable does.
        self._origin = Origin(Segment(np.empty(0)), Part(None, None))

    def stage(self, values: Values, arguments: bytes, timed: bool) -> Stage:
        """What a job on those inputs does for this run. `arguments` are those of its graph."""
        run = self._run
        if not self._is_worthwhile:
            return self._unrecorded
        key: Key = arguments, *map(id, map(_segment_of, map(values.__getitem__, run.stored)))
        if not (recording := self._engine.recordings.find(self._origin, key)):
            hurry.need(len(run.steps) * BINDING_SECONDS)
            if not self._is_due(hash(key)):
                return self._unrecorded
        return Stage(run.seconds, partial(self._play, key, recording, timed))

    def _is_due(self, sighting: int) -> bool:
        """On the 2nd, 8th, 32nd, ... visit, so that one which is often evicted costs little."""
        if len(self._sightings) > MOST_SIGHTINGS:
            self._sightings.clear()
        count = self._sightings[sighting] = self._sightings[sighting] + 1
        return count.bit_count() == 1 and count.bit_length() % 2 == 0

    def _play(self, key: Key, found: object, timed: bool, values: Values) -> Iterator[Due]:
        run, recording = self._run, cast(_Recording | None, found)
        yield Due(self._engine, run.seconds)
        for step, wires in run.copies:
            step.hand_on(values, wires)
        given = [slot(step.given(values, wires)) for slot, (step, wires) in run.varying.values()]
        if recording:
            script = recording.script
            for form in recording.forms:
                if shelved := form():
                    shelved.use()
        else:
            script = yield from self._record(key, values, given)
        outs = [step.begin(values, wires) for step, wires in run.leaving.values()]
        script.play(given, outs, timed)
        for link, root in run.outliving.items():
            if link != root:
                values[link] = values[root]
        if outs:
            yield from run.steps[-1].end(values, run.wires[-1], outs[-1])
        for dead in run.ending:
            del values[dead]

    def _record(
        self, key: Key, values: Values, given: Sequence[Operand]
    ) -> Generator[Due, None, Script]:
        run, script, form = self._run, self._engine.script(), self._engine.result_form
        tensors: list[Stored] = [values[source] for source in run.stored]
        segments = {
            segment for tensor in tensors for segment in (*tensor.segments, _segment_of(tensor))
        }
        shelved = [each for segment in segments for each in [*segment.forms.values()]]
        last_uses, changes, misses = [x.last_use for x in shelved], _changes(segments), 0
        operands = dict(zip(run.varying, map(script.given, given), strict=True))
        launches = [*run.launches()]
        last_readers = {x: link for link, _, keys in launches for x in (link, *keys.values())}
        for link, (step, wires), keys in launches:
            yield Due(self._engine, BINDING_SECONDS)
            misses -= sum(shelf.misses for shelf in self._shelves)
            like, stays = step.begin({**values}, wires), run.stays(link)
            is_leaving = link in run.leaving
            operands[link] = script.leaving(like, stays) if is_leaving else script.resident(like)
            found = {name: operands[each].twin(form) for name, each in keys.items()}
            step.record(script, step.given(values, wires), found, operands[link])
            misses += sum(shelf.misses for shelf in self._shelves)
            for read in {link, *keys.values()}:
                if last_readers[read] == link and read in run.roots and read not in run.leaving:
                    script.release(operands.pop(read))
        script.finish()
        # Or else it may hold a form that no shelf accounts for, and serves only this job.
        if not misses and changes == _changes(segments):
            used = [x for x, use in zip(shelved, last_uses, strict=True) if x.last_use != use]
            self._keep(key, script, used, [*map(_segment_of, tensors)])
        return script

    def _keep(
        self, key: Key, script: Script, forms: list[Shelved], segments: list[Segment]
    ) -> None:
        shelf, (anchor, part) = self._engine.recordings, self._origin
        size = script.nbytes + len(self._run.launched) * PLAN_BYTES + len(key[0])
        if size > shelf.limit * LARGEST_SHARE:
            self._is_worthwhile = False
            return
        forget = partial(_forget, weakref.ref(anchor), (part, key))
        recording = _Recording(
            script,
            [weakref.ref(x, forget) for x in forms],
            [weakref.ref(x, forget) for x in segments],
        )
        size = max(size, int(shelf.limit * LEAST_SHARE))
        shelf.fetch(self._origin, key, size, lambda: recording)


def _changes(segments: set[Segment]) -> int:
    return sum([segment.changes for segment in segments])


def _forget(anchor: "weakref.ref[Segment]", key: tuple[Part, Hashable], _: object) -> None:
    """Any thread may call this, at any time, so it takes no lock."""
    if segment := anchor():
        segment.forms.pop(key, None)
