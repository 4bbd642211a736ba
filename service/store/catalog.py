"""The tensors that this process has open. The folder is the truth, and is asked after a change."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from engines.memo import Memo, lazy
from engines.operands.edits import Edits, Patch
from engines.operands.shelf import Segment
from engines.operands.tensors import Stored
from service.errors import HttpError
from service.store import segments
from service.store.folder import Folder
from service.store.manifest import Manifest, Run
from service.store.segments import SegmentFile
from service.store.watch import Watch

NOTE_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Tensor:
    """One version. Its rows stay readable for as long as it is held, whatever the folder does.

    Nothing that was made of them may leave the server, or be stored, before `verify` has passed.
    """

    manifest: Manifest
    text: bytes  # Of the manifest.
    since: int  # A time, by `time.monotonic_ns`, at which this version had been committed.
    files: tuple[SegmentFile, ...]  # In the order of the manifest's runs.
    stored: Stored

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def etag(self) -> str:
        return self.manifest.etag

    @property
    def is_verified(self) -> bool:
        return all(file.is_verified for file in self.files)

    @property
    def is_doubted(self) -> bool:
        return any(file.is_doubted for file in self.files)

    def files_of(self, runs: Iterable[Run]) -> list[SegmentFile]:
        ids = {run.id for run in runs}
        return [file for file in self.files if file.run.id in ids]

    def verify(self, again: bool = False) -> None:
        """This may read all of it, so it does not suit the event loop."""
        segments.verify(self.files, again)

    def describe(self) -> dict[str, Any]:
        return self.manifest.describe()


class Epoch:
    """A time in which no open tensor has changed. All that it holds is dropped when it ends."""

    def __init__(self, changes: object) -> None:
        self.changes = changes
        self.tensors: dict[str, Tensor] = {}  # Found to be current and verified, and watched.
        self.notes = Memo[Any](NOTE_BYTES)  # Whatever callers have made of those.


class Catalog:
    """Any thread may call this. Two that race both get a version that was current."""

    def __init__(self, folder: Folder) -> None:
        self.outdated = WeakSet[Segment]()  # No current version has them, yet something does.
        self._folder = folder
        self._open: dict[str, Tensor] = {}
        self._watched = WeakKeyDictionary[Tensor, bool]()  # Whether all of its files could be.
        self._epoch = Epoch(None)

    @lazy
    def _watch(self) -> Watch:
        return Watch(self._folder.root)

    def epoch(self) -> Epoch | None:
        """The present one, if changes can be known."""
        changes = self._watch.changes(), SegmentFile.faults_found
        if (epoch := self._epoch).changes != changes:
            self._end_epoch()
            epoch = self._epoch = Epoch(changes)
        return None if changes[0] is None else epoch

    def _end_epoch(self) -> None:
        ended, self._epoch = self._epoch, Epoch(None)
        ended.tensors.clear()
        ended.notes.clear()

    def find(self, name: str, epoch: Epoch | None = None) -> Tensor | None:
        """A tensor enters the epoch only if it was watched before it was found to be current."""
        if not (epoch and (known := self._open.get(name))):
            return self._find(name)
        if known not in self._watched:
            self._watched[known] = all(self._watch.add_if_local(x.path) for x in known.files)
        is_watched = self._watched[known] and self._watch.add(self._folder.locate(name, "")[0])
        if (tensor := self._find(name)) is known and is_watched and known.is_verified:
            epoch.tensors[name] = known
        return tensor

    def _find(self, name: str) -> Tensor | None:
        text, known = self._folder.text(name), self._open.get(name)
        if known and known.text == text and all(map(SegmentFile.is_usable, known.files)):
            return known
        while text is not None:
            try:
                return self._replace(name, self._load(name, text, known))
            except HttpError:
                self._replace(name, None)
                failed, text = text, self._folder.text(name)
                if text == failed:  # Otherwise a writer has just removed the segments.
                    raise
        return self._replace(name, None)

    def _replace(self, name: str, tensor: Tensor | None) -> Tensor | None:
        old = self._open.get(name) if tensor else self._open.pop(name, None)
        if tensor:
            self._open[name] = tensor
        if old:
            kept = {file.segment for file in tensor.files} if tensor else set()
            self.outdated.update({file.segment for file in old.files} - kept)
        return tensor

    def refresh(self, tensors: list[str] | None = None) -> None:
        """Let go of the versions that are no longer current, and so of their disk and forms."""
        self._end_epoch()
        for name in list(self._open) if tensors is None else tensors:
            with suppress(HttpError, OSError):
                if (known := self._open.get(name)) and known.text != self._folder.text(name):
                    self.find(name)

    def check(self, manifest: Manifest) -> None:
        """Raise what can be known to be wrong with a tensor without reading its rows."""
        self._folder.check_segments(manifest)
        if (known := self._open.get(manifest.name)) and known.etag == manifest.etag:
            for file in known.files:
                file.raise_known_fault()

    def _load(self, name: str, text: bytes, earlier: Tensor | None) -> Tensor:
        since, manifest = time.monotonic_ns(), self._folder.parse(name, text)
        shared = {file.run.id: file for file in earlier.files} if earlier else {}
        files = tuple(
            shared[run.id].successor(manifest, run)
            if run.id in shared
            else SegmentFile(manifest, run, *self._folder.locate(name, run.file))
            for run in manifest.runs
        )
        rows = tuple(file.segment for file in files[: len(manifest.segments)])
        stored = Stored(manifest.shape, rows, edits=_edits_of(manifest, files))
        return Tensor(manifest, text, since, files, stored)


def _edits_of(manifest: Manifest, files: Sequence[SegmentFile]) -> Edits | None:
    """Row numbers are verified at once, since a damaged one would lead out of bounds."""
    if not (runs := manifest.edits):
        return None
    by_id = {file.run.id: file for file in files}
    segments.verify([by_id[run.id] for run in runs.lists])
    patches = [
        Patch(by_id[x.marks.id].segment.rows, by_id[x.values.id].segment) for x in runs.patches
    ]
    tombstones = (
        by_id[runs.tombstones.id].segment.rows if runs.tombstones else np.empty(0, np.int64)
    )
    return Edits(manifest.shape[0], tombstones, patches)
