"""What can be done to stored tensors.

Only `get` and the checks suit the event loop. Whatever writes may wait for the store's lock, and so
belongs on the threads of `WRITERS`.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

from engines.ops.dtypes import Array, name_of
from service.errors import HttpError
from service.settings import Settings
from service.store import appending, compaction, durable, editing, names
from service.store.catalog import Catalog, Epoch, Tensor
from service.store.conditions import Conditions
from service.store.elements import Spec
from service.store.folder import Folder, Receipt
from service.store.manifest import Manifest
from service.store.staging import Staging
from service.store.usage import Usage

__all__ = ["Store", "Tensor"]

UNCONDITIONAL = Conditions()

log = logging.getLogger(__name__)

# Surrounds the commit of that version. It may refuse it, and may give a receipt to go with it.
Witness = Callable[[Manifest], AbstractContextManager[Receipt | None]]


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = Folder(settings.data_folder, "tensors")
        self._catalog = Catalog(self.folder)
        self.outdated = self._catalog.outdated
        self._usage = Usage(self.folder)
        self._has_swept = False

    def get(self, name: str, field: str = "", epoch: Epoch | None = None) -> Tensor:
        """It is at least as recent as the `epoch`, or else as this call."""
        if epoch and (tensor := epoch.tensors.get(name)):
            return tensor
        names.check(name, field)
        try:
            if tensor := self._catalog.find(name, epoch):
                return tensor
        except HttpError as error:
            raise HttpError(error.code, error.message, field) from None
        raise _unknown(name, field)

    def epoch(self) -> Epoch | None:
        return self._catalog.epoch()

    def unchanging(self) -> AbstractContextManager[None]:
        """Writers wait for the end of the block."""
        return self.folder.reading()

    def check_writable(self, name: str | None, field: str = "") -> None:
        if self.settings.read_only:
            message = "this server is read-only; send changes to one without --read-only"
            raise HttpError("store.read_only", message, field)
        if name is not None:
            names.check(name, field)

    def check_conditions(self, name: str, conditions: Conditions) -> None:
        conditions.check(name, self._etag(name) if self.folder.text(name) is not None else None)

    def survey(self, prefix: str) -> tuple[list[Manifest], dict[str, HttpError]]:
        """The tensors that are whole, and what is wrong with each of the others."""
        whole, faults = [], {}
        with durable.disk_errors():
            if not self.folder.exists():
                return [], {}
            with self.folder.reading():
                for name in self._listed(prefix):
                    try:
                        if manifest := self.folder.manifest(name):
                            self._catalog.check(manifest)
                            whole.append(manifest)
                    except HttpError as error:
                        faults[name] = error
        return whole, faults

    def begin_put(self, specs: Mapping[str, Spec], conditions: Conditions) -> Staging:
        """Refuse now what `put` would. The caller fills the drafts, and closes the stage."""
        for name, spec in specs.items():
            names.check(name, "")
            self.check_conditions(name, conditions)
            spec.checked(name)
        return self._stage(specs, replaced=specs)

    def put(self, stage: Staging, conditions: Conditions) -> tuple[list[Manifest], bool]:
        """Store all of the drafts or none. Also says whether any replaced a tensor."""
        with durable.disk_errors():
            stage.sync()
        with self._changing(list(stage.drafts)):
            new, replaces = self._approve(stage, conditions)
            self._commit(stage, new)
        return list(new.values()), replaces

    def put_array(
        self, name: str, array: Array, conditions: Conditions = UNCONDITIONAL,
        witness: Witness | None = None,
    ) -> Manifest:  # fmt: skip
        self.check_writable(name)
        specs = {name: Spec(name_of(array.dtype), array.shape)}
        with durable.disk_errors(), closing(self.begin_put(specs, conditions)) as stage:
            stage.write_array(array)
            stage.sync()
            with self._changing([name]):
                new, _ = self._approve(stage, conditions)
                with witness(new[name]) if witness else nullcontext() as receipt:
                    self._commit(stage, new, receipt)
        return new[name]

    def begin_append(self, specs: Mapping[str, Spec], conditions: Conditions) -> Staging:
        [(name, rows)] = specs.items()
        current = self.get(name).manifest
        conditions.check(name, current.etag)
        appending.extended(current, rows)
        return self._stage(specs, replaced=())

    def append(self, stage: Staging, conditions: Conditions) -> tuple[Manifest, int]:
        """Add the one draft's rows to its tensor. Also gives the index of the first of them."""
        [(name, draft)] = stage.drafts.items()
        if draft.spec.nbytes > appending.MERGED_BYTES:
            with durable.disk_errors():
                stage.sync()  # Before other writers have to wait for it.
        hashed = {file.run.id: file.with_checksums() for file in self.get(name).files}  # Likewise.
        with self._changing([name]):
            old = self.get(name)
            conditions.check(name, old.etag)
            new, spec = old.manifest, appending.extended(old.manifest, draft.spec)
            if draft.rows:
                self._check_budget(draft.spec.nbytes, replaced=())
                runs = appending.merge_tail(old, stage, hashed)
                new = Manifest.new(name, spec, runs, old.manifest.edits)
                stage.sync()
                self._commit(stage, {name: new})
        return new, old.manifest.shape[0]

    def edit(self, name: str, edit: editing.Edit, conditions: Conditions) -> Manifest:
        hashed = {file.run.id: file.with_checksums() for file in self.get(name).files}
        with durable.disk_errors(), closing(self._stage({}, (), edit.spec.nbytes)) as stage:
            is_large = edit.spec.nbytes > appending.MERGED_BYTES  # Then other writers do not wait.
            written = edit.write(name, stage) if is_large else None
            stage.sync()
            with self._changing([name]):
                old = self.get(name)
                conditions.check(name, old.etag)
                edit.check_fits(new := old.manifest)
                if len(edit.marks):
                    files, edits = (
                        old.files_of(new.segments),
                        editing.with_edit(old, edit, written, stage),
                    )
                    runs = tuple(hashed.get(x.run.id) or x.with_checksums() for x in files)
                    stage.sync()
                    self._commit(stage, {name: (new := Manifest.new(name, new.spec, runs, edits))})
        return new

    def compact(self, name: str) -> None:
        if not (tensor := self.get(name)).stored.patches:
            return
        work = compaction.Compaction(tensor)
        with durable.disk_errors(), closing(self._stage({}, (), work.nbytes)) as stage:
            work.rewrite(tensor, stage)
            with self._changing([name]):
                if new := work.finish(self.get(name), stage):
                    self._commit(stage, {name: new})

    def compact_all(self) -> None:
        """Those that are due, whichever server edited them."""
        for name in (
            self.folder.names() if self.folder.exists() and not self.settings.read_only else ()
        ):
            try:
                text = self.folder.text(name) or b""
                if b'"marks"' in text and compaction.is_due(self.folder.parse(name, text)):
                    self.compact(name)
            except HttpError as error:
                log.error("%s was not compacted: %s", name, error.message)

    def delete(self, name: str, conditions: Conditions) -> None:
        if not self.folder.exists():
            raise _unknown(name)
        with self._changing([name]):
            if (etag := self._etag(name)) is None:
                raise _unknown(name)
            conditions.check(name, etag)
            with self._usage.changing([name]):
                self.folder.remove(name)

    def delete_all(self, prefix: str, conditions: Conditions) -> None:
        if not self.folder.exists():
            return
        doomed: list[str] = []
        with self._changing(doomed), closing(self.folder.stage()) as stage:
            for name in self._listed(prefix):
                if etag := self._etag(name):
                    conditions.check(name, etag)
                    doomed.append(name)
            self._commit(stage, dict.fromkeys(doomed))

    def keep_house(self) -> None:
        """Catch up with what other processes have deleted, or left behind when they died."""
        self._catalog.refresh()
        if self.settings.read_only or not self.folder.exists():
            return
        with self._changing([]):
            is_littered = self.folder.sweep_stages() or not self._has_swept
        self._has_swept = False  # Until this sweep has got to its end.
        with durable.disk_errors():
            if self.settings.max_store_bytes is not None:
                self._usage.recount()
            for name in self.folder.names() if is_littered else ():
                with self.folder.writing():  # For one at a time, so that no writer waits for all.
                    self.folder.tidy([name])
        self._has_swept = True

    @contextmanager
    def _changing(self, tensors: list[str]) -> Iterator[None]:
        with durable.disk_errors(), self.folder.writing():
            yield
        self._catalog.refresh(tensors)

    def _listed(self, prefix: str) -> list[str]:
        return [name for name in self.folder.names(prefix) if names.is_listed(name, prefix)]

    def _etag(self, name: str) -> str | None:
        """Of the version that a write would replace. A damaged one may go; a newer format not."""
        try:
            current = self.folder.manifest(name)
        except HttpError as error:
            if error.code == "tensor.damaged":
                return "unreadable"
            raise
        return current.etag if current else None

    def _stage(
        self, specs: Mapping[str, Spec], replaced: Collection[str], more: int = 0
    ) -> Staging:
        """It needs `more` bytes of the disk than its drafts, which the budget does not count."""
        size = sum(spec.nbytes for spec in specs.values())
        with durable.disk_errors():
            self.folder.create()
            if size + more > (free := shutil.disk_usage(self.folder.root).free):
                message = (
                    f"{size + more} bytes do not fit the data folder's disk, which has {free} free"
                )
                raise HttpError("store.full", message)
            with self.folder.reading():
                if specs:  # Rows may be deleted from a store that is over its budget.
                    self._check_budget(size, replaced)
                stage = self.folder.stage()
            try:
                stage.expect(specs)
            except BaseException:
                stage.close()
                raise
        return stage

    def _approve(self, stage: Staging, conditions: Conditions) -> tuple[dict[str, Manifest], bool]:
        """The drafts' manifests, and whether any of them would replace a tensor."""
        new, replaces = {}, False
        for name, draft in stage.drafts.items():
            conditions.check(name, etag := self._etag(name))
            new[name] = Manifest.new(name, draft.spec, (draft.run,))
            replaces |= etag is not None
        self._check_budget(sum(each.spec.nbytes for each in new.values()), replaced=new)
        return new, replaces

    def _commit(
        self, stage: Staging, changes: Mapping[str, Manifest | None], receipt: Receipt | None = None
    ) -> None:
        with self._usage.changing(changes):
            self.folder.commit(stage, changes, receipt)

    def _check_budget(self, size: int, replaced: Collection[str]) -> None:
        if (limit := self.settings.max_store_bytes) is None:
            return
        held = self._usage.beside(replaced)
        if held + size > limit:
            message = (
                f"{size} bytes do not fit beside the {held} that stay stored; "
                f"the store's budget is {limit}, so delete something first"
            )
            raise HttpError("store.full", message)


def _unknown(name: str, field: str = "") -> HttpError:
    if isinstance(name, names.OfChain):
        message = f"no chain is saved as {name[1:]}; GET /v1/chains lists those that are"
        return HttpError("chain.unknown", message, field)
    message = f"no tensor is stored as {name}; GET /v1/tensors lists those that are"
    return HttpError("tensor.unknown", message, field)
