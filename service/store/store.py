"""What can be done to stored tensors. Only `get` and `check_writable` suit the event loop."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from engines.ops.dtypes import Array, name_of
from service.errors import HttpError
from service.settings import Settings
from service.store import durable, names, segments
from service.store.catalog import Catalog, Tensor
from service.store.elements import Spec
from service.store.folder import Folder
from service.store.manifest import Manifest, Run
from service.store.staging import Staging

__all__ = ["Condition", "Store", "Tensor"]

MERGED_BYTES = 8 << 20  # The most that an append writes to keep segments few.

Condition = Callable[[str | None], None]  # Given the current etag, if any, it may raise.
DAMAGED_ETAG = "damaged"


def _always(etag: str | None) -> None:
    pass


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._folder = Folder(settings.data_folder / "tensors")
        self._catalog = Catalog(self._folder)

    def get(self, name: str, field: str = "") -> Tensor:
        names.check(name, field)
        try:
            if tensor := self._catalog.find(name):
                return tensor
        except HttpError as error:
            raise HttpError(error.code, error.message, field) from None
        raise _unknown(name, field)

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

    def etag(self, name: str) -> str | None:
        """Of the version that a write would replace. A damaged one may go; a newer format not."""
        try:
            current = self._folder.manifest(name)
        except HttpError as error:
            if error.code == "tensor.damaged":
                return DAMAGED_ETAG
            raise
        return current.etag if current else None

    def stage(self, specs: Mapping[str, Spec], *, replacing: bool = True) -> Staging:
        """Begin a write, unless it plainly will not fit. The caller fills it and closes it."""
        size = sum(spec.nbytes for spec in specs.values())
        with durable.disk_errors():
            if not self._folder.exists():
                self._folder.create()
            if size > (free := shutil.disk_usage(self._folder.root).free):
                message = f"{size} bytes do not fit the data folder's disk, which has {free} free"
                raise HttpError("store.full", message)
            with self._folder.reading():
                self._check_budget(size, specs if replacing else {})
                stage = self._folder.stage()
            try:
                stage.expect(specs)
            except BaseException:
                stage.close()
                raise
        return stage

    def put(self, stage: Staging, condition: Condition = _always) -> tuple[list[Manifest], bool]:
        """Store all of the drafts or none. Also says whether any replaced a tensor."""
        with durable.disk_errors():
            stage.sync()
        with self._changing(list(stage.drafts)):
            return self._put(stage, condition)

    def put_array(self, name: str, array: Array) -> Tensor:
        self.check_writable(name)
        spec = Spec(name_of(array.dtype), array.shape)
        with durable.disk_errors(), closing(self.stage({name: spec})) as stage:
            stage.write_array(array)
            stage.sync()
            with self._changing([name]):
                self._put(stage, _always)
                return self.get(name)

    def append(self, stage: Staging, condition: Condition) -> tuple[Manifest, int]:
        """Add the one draft's rows to its tensor. Also gives the index of the first of them."""
        [(name, draft)] = stage.drafts.items()
        if draft.spec.nbytes > MERGED_BYTES:
            with durable.disk_errors():
                stage.sync()  # Before other writers have to wait for it.
        with self._changing([name]):
            tensor = self.get(name)
            old = tensor.manifest
            condition(old.etag)
            check_rows(old, draft.spec)
            if not draft.run.rows:
                return old, old.shape[0]
            self._check_budget(draft.spec.nbytes, {})
            kept = _merge_tail(tensor, stage)
            stage.sync()
            spec = Spec(old.dtype, (old.shape[0] + draft.run.rows, *old.shape[1:]))
            new = Manifest.new(name, spec, (*kept, stage.drafts[name].run))
            self._folder.commit(stage, {name: new})
        return new, old.shape[0]

    def delete(self, name: str, condition: Condition) -> None:
        if self.etag(name) is None:  # The folder may not even exist.
            condition(None)
            raise _unknown(name)
        with self._changing([name]):
            condition(etag := self.etag(name))
            if etag is None:
                raise _unknown(name)
            self._folder.remove(name)

    def delete_all(self, prefix: str) -> None:
        doomed: list[str] = []
        if self._folder.exists():
            with self._changing(doomed), closing(self._folder.stage()) as stage:
                doomed += filter(self.etag, self._folder.names(prefix))
                self._folder.commit(stage, dict.fromkeys(doomed))

    def keep_house(self) -> None:
        """Catch up with what other processes have deleted, or left behind when they died."""
        self._catalog.refresh()
        if not self.settings.read_only and self._folder.exists():
            with self._changing([]):
                self._folder.sweep()

    @contextmanager
    def _changing(self, tensors: list[str]) -> Iterator[None]:
        with durable.disk_errors(), self._folder.writing():
            yield
        self._catalog.refresh(tensors)

    def _put(self, stage: Staging, condition: Condition) -> tuple[list[Manifest], bool]:
        etags = [self.etag(name) for name in stage.drafts]
        for etag in etags:
            condition(etag)
        new = {
            name: Manifest.new(name, spec, (run,)) for name, (spec, run, _) in stage.drafts.items()
        }
        self._check_budget(sum(each.spec.nbytes for each in new.values()), new)
        self._folder.commit(stage, new)
        return list(new.values()), any(etags)

    def _check_budget(self, size: int, replaced: Mapping[str, object]) -> None:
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


def check_rows(tensor: Manifest, rows: Spec) -> None:
    name, shape = tensor.name, tensor.shape
    if not shape:
        raise HttpError("rows.mismatch", f"{name} is a scalar, so it has no axis to append along")
    if rows.dtype != tensor.dtype or not rows.shape or rows.shape[1:] != shape[1:]:
        wanted = ", ".join(["n", *map(str, shape[1:])])
        message = (
            f"the rows are {rows.dtype} {list(rows.shape)}, but {name} is {tensor.dtype} "
            f"{list(shape)}; send {tensor.dtype} [{wanted}]"
        )
        raise HttpError("rows.mismatch", message)


def _merge_tail(tensor: Tensor, stage: Staging) -> list[Run]:
    """Fold small last segments into the draft, as a binary counter carries. Returns the others."""
    [(name, draft)] = stage.drafts.items()
    kept = list(zip(tensor.manifest.segments, tensor.stored.segments, strict=True))
    merged, rows, size = [segments.mapped(draft.path)], draft.run.rows, draft.spec.nbytes
    while kept:
        run, last = kept[-1]
        if run.rows >= 2 * rows or (run.rows and size + last.rows.nbytes > MERGED_BYTES):
            break
        kept.pop()
        merged.insert(0, last.rows)
        rows, size = rows + run.rows, size + last.rows.nbytes
    if rows > draft.run.rows:
        stage.expect({name: Spec(draft.spec.dtype, (rows, *draft.spec.shape[1:]))})
        for part in merged:
            stage.write_array(part)
    return [run for run, _ in kept]


def _unknown(name: str, field: str = "") -> HttpError:
    message = f"no tensor is stored as {name}; GET /v1/tensors lists those that are"
    return HttpError("tensor.unknown", message, field)
