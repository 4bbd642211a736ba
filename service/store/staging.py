"""Where a write's files are made, out of every reader's sight."""

import math
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engines.ops.dtypes import Array
from service.store import durable, segments
from service.store.elements import Spec
from service.store.manifest import Run, new_token

LOCK = "lock"
REORDERED_VALUES = 256 << 10  # At a time.


class Draft(NamedTuple):
    spec: Spec
    run: Run
    path: Path


class Staging:
    """A folder that is locked for as long as its writer lives, so that a sweep passes it by."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / new_token()
        self.drafts: dict[str, Draft] = {}
        self._unfilled: deque[tuple[Path, int]] = deque()
        with ExitStack() as stack:
            self.path.mkdir()
            stack.callback(shutil.rmtree, self.path, ignore_errors=True)
            stack.enter_context(durable.locked(self.path / LOCK))
            self.close = stack.pop_all().close

    def expect(self, specs: Mapping[str, Spec]) -> None:
        """Begin a segment for each tensor. `write` fills them in this order."""
        for name, spec in specs.items():
            run = Run(id=new_token(), rows=math.prod(spec.shape[:1]))
            draft = self.drafts[name] = Draft(spec, run, self.path / run.file)
            draft.path.write_bytes(segments.HEADER)
            self._unfilled.append((draft.path, spec.nbytes))

    def write(self, data: memoryview) -> None:
        while data:
            path, lacking = self._unfilled.popleft()
            with path.open("ab") as file:
                written = file.write(data[:lacking])
            if written < lacking:
                self._unfilled.appendleft((path, lacking - written))
            data = data[written:]

    def write_array(self, array: Array) -> None:
        for values in in_order(array):
            self.write(values.reshape(-1).view(np.uint8).data)

    def reorder(self, name: str, written_as: np.dtype[Any], fortran_order: bool) -> None:
        """Rewrite a draft whose bytes came in another order."""
        spec, _, path = self.drafts[name]
        values = segments.mapped(path).view(written_as)
        array = values.reshape(spec.shape, order="F" if fortran_order else "C")
        self.expect({name: spec})
        self.write_array(array)

    def sync(self) -> None:
        for draft in self.drafts.values():
            durable.sync(draft.path)


def remove_if_dead(path: Path) -> bool:
    with suppress(OSError), durable.locked(path / LOCK, wait=False):
        shutil.rmtree(path)
        return True
    return False


def in_order(array: Array) -> Iterator[Array]:
    """The values in C order and native byte order, without a copy of them all."""
    if array.flags.c_contiguous and array.dtype.isnative:
        yield array
    elif array.size <= REORDERED_VALUES:
        yield np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    elif step := REORDERED_VALUES // (array.size // len(array)):
        for start in range(0, len(array), step):
            yield from in_order(array[start : start + step])
    else:
        for row in array:
            yield from in_order(row)
