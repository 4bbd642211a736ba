"""The tensors that this process has open. The folder is the truth, and is asked every time."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engines.shelf import Segment
from engines.tensors import Stored
from service.errors import HttpError
from service.store import durable, names, segments
from service.store.elements import ELEMENTS
from service.store.folder import Folder
from service.store.manifest import Manifest, Run, damaged

# Touching the mapping of a file that someone has cut short kills the process. So sizes are checked
# again, but seldom enough to cost a busy tensor nothing.
RECHECK_SECONDS = 0.01


@dataclass(frozen=True, eq=False)
class Tensor:
    """One version. Its rows stay readable for as long as it is held, whatever the folder does."""

    manifest: Manifest
    stored: Stored

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def etag(self) -> str:
        return self.manifest.etag

    def describe(self) -> dict[str, Any]:
        return self.manifest.describe()


@dataclass(slots=True)
class _Entry:
    text: bytes
    tensor: Tensor
    sizes: dict[str, int]  # By path.
    checked: float

    def is_whole(self) -> bool:
        if (now := time.monotonic()) - self.checked > RECHECK_SECONDS:
            try:
                if any(os.stat(path).st_size != size for path, size in self.sizes.items()):  # noqa: PTH116
                    return False
            except OSError:
                return False
            self.checked = now
        return True


class Catalog:
    """Any thread may call this. Two that race both get a version that was current."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._open: dict[str, _Entry] = {}

    def find(self, name: str) -> Tensor | None:
        text, entry = self._folder.text(name), self._open.get(name)
        if entry and entry.text == text and entry.is_whole():
            return entry.tensor
        self._open.pop(name, None)
        while text is not None:
            try:
                self._open[name] = entry = self._load(name, text, entry)
                return entry.tensor
            except HttpError:
                failed, text = text, self._folder.text(name)
                if text == failed:  # Otherwise a writer has just removed the segments.
                    raise
        return None

    def refresh(self, tensors: list[str] | None = None) -> None:
        """Let go of the versions that are no longer current, and so of their disk and forms."""
        for name in list(self._open) if tensors is None else tensors:
            if name in self._open:
                with suppress(HttpError):
                    self.find(name)

    def check(self, manifest: Manifest) -> None:
        for run in manifest.segments:
            self._check(manifest, run)

    def _load(self, name: str, text: bytes, earlier: _Entry | None) -> _Entry:
        manifest = Manifest.parse(name, text)
        shared = (
            dict(zip(earlier.sizes, earlier.tensor.stored.segments, strict=True)) if earlier else {}
        )
        sizes, parts = {}, []
        for run in manifest.segments:
            path = self._check(manifest, run)
            sizes[path] = len(segments.HEADER) + manifest.spec_of(run).nbytes
            parts.append(shared.get(path) or self._map(manifest, run, path))
        tensor = Tensor(manifest, Stored(manifest.shape, tuple(parts)))
        return _Entry(text, tensor, sizes, time.monotonic())

    def _check(self, manifest: Manifest, run: Run) -> str:
        path = f"{self._folder.root}/{names.stem(manifest.name)}/{run.file}"
        if reason := segments.fault(path, manifest.spec_of(run).nbytes):
            raise damaged(manifest.name, run.file, reason)
        return path

    def _map(self, manifest: Manifest, run: Run, path: str) -> Segment:
        with durable.disk_errors():
            try:
                data = segments.mapped(path)
            except FileNotFoundError:
                raise damaged(manifest.name, run.file, "is missing") from None
        element = ELEMENTS[manifest.dtype]
        shape = (len(data),) if element.is_packed else manifest.spec_of(run).shape
        return Segment(data.view(element.numpy).reshape(shape))
