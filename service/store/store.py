"""What can be done to stored tensors. Only `get` and `check_writable` suit the event loop."""

import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from engines.ops.dtypes import Array, name_of
from service.errors import HttpError
from service.settings import Settings
from service.store import appending, durable, names
from service.store.catalog import Catalog, Tensor
from service.store.conditions import Conditions
from service.store.elements import Spec
from service.store.folder import Folder
from service.store.manifest import Manifest
from service.store.staging import Staging

__all__ = ["Store", "Tensor"]

UNCONDITIONAL = Conditions()


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._folder = Folder(settings.data_folder / "tensors")
        self._catalog = Catalog(self._folder)
        self._has_swept = False

    def get(self, name: str, field: str = "") -> Tensor:
        names.check(name, field)
        try:
            if tensor := self._catalog.find(name):
                return tensor
        except HttpError as error:
            raise HttpError(error.code, error.message, field) from None
        raise _unknown(name, field)

    def home(self, name: str) -> Path:
        """The folder of a tensor's segments."""
        return self._folder.home(name)

    def check_writable(self, name: str | None, field: str = "") -> None:
        if self.settings.read_only:
            message = "this server is read-only; send changes to one without --read-only"
            raise HttpError("store.read_only", message, field)
        if name is not None:
            names.check(name, field)

    def survey(self, prefix: str) -> tuple[list[Manifest], dict[str, HttpError]]:
        """The tensors that are whole, and what is wrong with each of the others."""
        whole, faults = [], {}
        with durable.disk_errors():
            if not self._folder.exists():
                return [], {}
            with self._folder.reading():
                for name in self._folder.names(prefix):
                    try:
                        if manifest := self._folder.manifest(name):
                            self._catalog.check(manifest)
                            whole.append(manifest)
                    except HttpError as error:
                        faults[name] = error
        return whole, faults

    def begin_put(self, specs: Mapping[str, Spec], conditions: Conditions) -> Staging:
        """Refuse now what `put` would. The caller fills the drafts, and closes the stage."""
        for name, spec in specs.items():
            names.check(name, "")
            conditions.check(name, self._etag(name))
            spec.checked(name)
        return self._stage(specs, replaced=specs)

    def put(self, stage: Staging, conditions: Conditions) -> tuple[list[Manifest], bool]:
        """Store all of the drafts or none. Also says whether any replaced a tensor."""
        with durable.disk_errors():
            stage.sync()
        with self._changing(list(stage.drafts)):
            return self._put(stage, conditions)

    def put_array(self, name: str, array: Array) -> Tensor:
        self.check_writable(name)
        specs = {name: Spec(name_of(array.dtype), array.shape)}
        with durable.disk_errors(), closing(self.begin_put(specs, UNCONDITIONAL)) as stage:
            stage.write_array(array)
            stage.sync()
            with self._changing([name]):
                self._put(stage, UNCONDITIONAL)
                return self.get(name)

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
        with self._changing([name]):
            old = self.get(name)
            conditions.check(name, old.etag)
            new, spec = old.manifest, appending.extended(old.manifest, draft.spec)
            if draft.run.rows:
                self._check_budget(draft.spec.nbytes, replaced=())
                new = Manifest.new(name, spec, appending.merge_tail(old, stage))
                stage.sync()
                self._folder.commit(stage, {name: new})
        return new, old.manifest.shape[0]

    def delete(self, name: str, conditions: Conditions) -> None:
        if not self._folder.exists():
            raise _unknown(name)
        with self._changing([name]):
            if (etag := self._etag(name)) is None:
                raise _unknown(name)
            conditions.check(name, etag)
            self._folder.remove(name)

    def delete_all(self, prefix: str, conditions: Conditions) -> None:
        if not self._folder.exists():
            return
        doomed: list[str] = []
        with self._changing(doomed), closing(self._folder.stage()) as stage:
            for name in self._folder.names(prefix):
                if etag := self._etag(name):
                    conditions.check(name, etag)
                    doomed.append(name)
            self._folder.commit(stage, dict.fromkeys(doomed))

    def keep_house(self) -> None:
        """Catch up with what other processes have deleted, or left behind when they died."""
        self._catalog.refresh()
        if not self.settings.read_only and self._folder.exists():
            with self._changing([]):
                if self._folder.sweep_stages() or not self._has_swept:
                    self._folder.tidy(self._folder.names())
            self._has_swept = True

    @contextmanager
    def _changing(self, tensors: list[str]) -> Iterator[None]:
        with durable.disk_errors(), self._folder.writing():
            yield
        self._catalog.refresh(tensors)

    def _etag(self, name: str) -> str | None:
        """Of the version that a write would replace. A damaged one may go; a newer format not."""
        try:
            current = self._folder.manifest(name)
        except HttpError as error:
            if error.code == "tensor.damaged":
                return "unreadable"
            raise
        return current.etag if current else None

    def _stage(self, specs: Mapping[str, Spec], replaced: Container[str]) -> Staging:
        size = sum(spec.nbytes for spec in specs.values())
        with durable.disk_errors():
            self._folder.create()
            if size > (free := shutil.disk_usage(self._folder.root).free):
                message = f"{size} bytes do not fit the data folder's disk, which has {free} free"
                raise HttpError("store.full", message)
            with self._folder.reading():
                self._check_budget(size, replaced)
                stage = self._folder.stage()
            try:
                stage.expect(specs)
            except BaseException:
                stage.close()
                raise
        return stage

    def _put(self, stage: Staging, conditions: Conditions) -> tuple[list[Manifest], bool]:
        new, replaces = {}, False
        for name, draft in stage.drafts.items():
            conditions.check(name, etag := self._etag(name))
            new[name] = Manifest.new(name, draft.spec, (draft.run,))
            replaces |= etag is not None
        self._check_budget(sum(each.spec.nbytes for each in new.values()), replaced=new)
        self._folder.commit(stage, new)
        return list(new.values()), replaces

    def _check_budget(self, size: int, replaced: Container[str]) -> None:
        if (limit := self.settings.max_store_bytes) is None:
            return
        held = 0
        for name in self._folder.names():
            with suppress(HttpError):
                if name not in replaced and (manifest := self._folder.manifest(name)):
                    held += manifest.spec.nbytes
        if held + size > limit:
            message = (
                f"{size} bytes do not fit beside the {held} that stay stored; "
                f"the store's budget is {limit}, so delete something first"
            )
            raise HttpError("store.full", message)


def _unknown(name: str, field: str = "") -> HttpError:
    message = f"no tensor is stored as {name}; GET /v1/tensors lists those that are"
    return HttpError("tensor.unknown", message, field)
