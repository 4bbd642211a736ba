"""The layout of `tensors/`, and the order of steps that makes each change atomic.

A change to one tensor is a rename or removal of its manifest. A change to many is the rename of a
folder of manifests to `.pending`, where readers look first; they are then moved to their places, by
the next writer if this one dies. Writers take turns under a lock, which a lookup never needs.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from service.errors import HttpError
from service.store import durable, manifest, names, staging
from service.store.manifest import Manifest, damaged
from service.store.staging import Staging

_READ_BYTES = 16 << 10
_DELETED = b""  # As a pending manifest.


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = root / ".lock"
        self._pending = root / ".pending"
        self._incoming = root / ".incoming"

    def text(self, name: str) -> bytes | None:
        """A tensor's manifest as of now. Reading it is as quick as a stat, and cannot be fooled."""
        stem = names.stem(name)
        try:
            if os.access(pending := f"{self._pending}/{stem}", os.F_OK):
                with suppress(FileNotFoundError):  # It has just been moved to its place.
                    return _read(pending) or None
            return _read(f"{self.root}/{stem}/{manifest.FILE}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise damaged(name, manifest.FILE, f"cannot be read ({error.strerror})") from None

    def manifest(self, name: str) -> Manifest | None:
        text = self.text(name)
        return None if text is None else Manifest.parse(name, text)

    def home(self, name: str) -> Path:
        return self.root / names.stem(name)

    def names(self, prefix: str = "") -> list[str]:
        """Of every tensor, and perhaps of some that a crash left without a manifest."""
        found = (names.from_stem(path.name) for path in self.root.iterdir())
        return sorted(name for name in found if name and name.startswith(prefix))

    def exists(self) -> bool:
        return self.root.is_dir()

    def create(self) -> None:
        durable.make_folder(self.root)
        if not self._lock.exists():
            self._lock.touch()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Nothing changes within the block."""
        with ExitStack() as stack:
            with suppress(FileNotFoundError):  # Nothing has been written here yet.
                stack.enter_context(durable.locked(self._lock, shared=True))
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        with durable.locked(self._lock):
            self._settle()
            yield

    def stage(self) -> Staging:
        """Call this under either lock, or a sweep could take the folder before it is locked."""
        durable.make_folder(self._incoming)
        return Staging(self._incoming)

    def commit(self, stage: Staging, changes: Mapping[str, Manifest | None]) -> None:
        """Make all the changes or none, while `writing`. None deletes. Drafts must be synced."""
        batch = stage.path / "manifests"
        with ExitStack() as stack:
            stack.callback(self.tidy, changes)  # The old segments, or on failure the new ones.
            batch.mkdir()
            for name, new in changes.items():
                text = new.model_dump_json().encode() if new else _DELETED
                durable.write(batch / names.stem(name), text)
            for name, draft in stage.drafts.items():
                durable.make_folder(self.home(name))
                durable.rename(draft.path, self.home(name) / draft.path.name)
            match list(changes.items()):
                case [(name, Manifest())]:
                    durable.rename(batch / names.stem(name), self.home(name) / manifest.FILE)
                case _:
                    durable.sync(batch)
                    durable.rename(batch, self._pending)
                    self._settle()

    def remove(self, name: str) -> None:
        """Delete one tensor, while `writing`. This needs no room, so it works on a full disk."""
        self._unname(name)
        self.tidy([name])

    def sweep_stages(self) -> bool:
        """Remove those of writers that have died, while `writing`. Says whether there were any."""
        return sum(map(staging.remove_if_dead, self._incoming.glob("*"))) > 0

    def tidy(self, tensors: Iterable[str]) -> None:
        """Remove the segments that no manifest lists. If one cannot be read, its segments stay."""
        for name in tensors:
            with suppress(HttpError, OSError):
                current, home = self.manifest(name), self.home(name)
                listed = {run.file for run in current.segments} if current else set()
                for path in home.iterdir():
                    if path.suffix == ".segment" and path.name not in listed:
                        path.unlink()
                if not current:
                    home.rmdir()

    def _settle(self) -> None:
        if not self._pending.exists():
            return
        for path in list(self._pending.iterdir()):
            name = names.from_stem(path.name)
            if name and path.stat().st_size:
                durable.rename(path, self.home(name) / manifest.FILE)
                continue
            if name:
                self._unname(name)
            path.unlink()
        self._pending.rmdir()
        durable.sync(self.root)

    def _unname(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.home(name) / manifest.FILE).unlink()
            durable.sync(self.home(name))


def _read(path: str) -> bytes:
    """In three system calls, where `open` and `read` would make seven."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        text = chunk = os.read(descriptor, _READ_BYTES)
        while len(chunk) == _READ_BYTES:
            text += (chunk := os.read(descriptor, _READ_BYTES))
        return text
    finally:
        os.close(descriptor)
