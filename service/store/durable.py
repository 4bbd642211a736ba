"""Writes that survive a crash, and what a caller is told when the disk refuses one."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from service.errors import HttpError, shortage
from service.store.checksums import DamageError

log = logging.getLogger(__name__)

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORBIDDEN = (errno.EROFS, errno.EACCES, errno.EPERM)


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if shortage(error):
            raise
        log.error("The data folder failed: %s", error)
        if error.errno in _FULL:
            message = f"the data folder has no room ({error.strerror}); delete something first"
            raise HttpError("store.full", message) from None
        code = "store.read_only" if error.errno in _FORBIDDEN else "store.failed"
        raise HttpError(code, f"the server cannot use its data folder: {error.strerror}") from None


@contextmanager
def read_errors() -> Iterator[None]:
    """A file that cannot be read is damaged, unless it is the server that lacks something."""
    try:
        yield
    except FileNotFoundError:
        raise DamageError("is missing") from None
    except OSError as error:
        if shortage(error):
            raise
        raise DamageError(f"cannot be read ({error.strerror})") from None


def _flush(descriptor: int) -> None:
    """On macOS `fsync` stops at the drive's cache, and only some file systems can go further."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync(path: Path) -> None:
    """Of a file's bytes, or of the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, text: bytes) -> None:
    write_pieces(path, [text])


def write_pieces(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        _flush(file.fileno())


def rename(source: Path, target: Path) -> None:
    """Name what is already synced. Readers see the old target or the new one."""
    source.replace(target)
    sync(target.parent)


def names_in(folder: Path) -> list[str]:
    """Unlike `glob`, this takes no error but the folder's absence for an empty folder."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except FileNotFoundError:
        return []


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Holds between threads and between processes, and ends when its process does."""
    with path.open("rb" if shared else "ab") as file:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(file, kind if wait else kind | fcntl.LOCK_NB)
        yield
