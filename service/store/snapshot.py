"""Versions of stored tensors that must outlast the store's changes, and the process."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from service.errors import HttpError
from service.store import durable, manifest, segments
from service.store.catalog import Catalog, Tensor
from service.store.folder import Folder
from service.store.store import Store


class Snapshot:
    """A folder in the store's own layout. Segments never change, so it only links to them."""

    def __init__(self, store: Store, root: Path) -> None:
        self._store, self._folder = store, Folder(root)

    def write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            durable.make_folder(home := self._folder.home(tensor.name))
            for run, segment in zip(tensor.manifest.segments, tensor.stored.segments, strict=True):
                try:
                    (home / run.file).hardlink_to(self._store.home(tensor.name) / run.file)
                except OSError:  # It has just been replaced, or the file system has no links.
                    rows = segment.rows.reshape(-1).view("u1").data
                    durable.write(home / run.file, segments.HEADER, rows)
            durable.write(home / manifest.FILE, tensor.manifest.model_dump_json().encode())
            durable.sync(home)

    def get(self, name: str, field: str) -> Tensor:
        """The store's own tensor if it is still that version, since it has the prepared forms."""
        if (kept := Catalog(self._folder).find(name)) is None:
            raise manifest.damaged(name, manifest.FILE, "is missing from the job's folder")
        with suppress(HttpError):
            if (current := self._store.get(name, field)).etag == kept.etag:
                return current
        return kept
