"""Tells, in two system calls, that nothing has happened to any of the files that it watches.

Looking one tensor up takes five, and a model has hundreds. Linux's inotify queues an event before
the call that changed a file returns, whichever process made it. It knows nothing of other hosts,
so only local file systems are watched, and elsewhere every lookup goes to the folder.
"""

import ctypes
import os
import select
import threading
import weakref
from contextlib import suppress
from pathlib import Path

# IN_MODIFY, IN_ATTRIB, both ends of a move, IN_CREATE, IN_DELETE, IN_DELETE_SELF and IN_MOVE_SELF.
CHANGES = 0x002 | 0x004 | 0x0C0 | 0x100 | 0x200 | 0x400 | 0x800
# By the numbers that statfs gives: ext2 to ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS.
LOCAL_KINDS = 0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630, 0x2FC12FC1, 0xF2F52010
STATFS_WORDS, EVENT_BYTES = 64, 64 << 10

_libc = ctypes.CDLL(None)


class Watch:
    """Any thread may call this."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock, self._count = str(root), threading.Lock(), 0
        self._identity: tuple[int, int] | None = None  # Of the root, whose parents may be renamed.
        self._is_watching, self._descriptor = False, -1
        if hasattr(_libc, "inotify_init1"):
            self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)
            self._poll = select.poll()
            self._poll.register(self._descriptor, select.POLLIN)

    def changes(self) -> int | None:
        """A number that differs after any change. None if changes cannot be known."""
        if self._descriptor < 0:
            return None
        with self._lock:
            try:
                status = os.stat(self._root)  # noqa: PTH116
            except OSError:
                return None
            if (status.st_dev, status.st_ino) != self._identity or self._poll.poll(0):
                self._count, self._identity = self._count + 1, (status.st_dev, status.st_ino)
                with suppress(BlockingIOError):
                    while os.read(self._descriptor, EVENT_BYTES):
                        pass
                self._is_watching = self.add_if_local(self._root)
            return self._count if self._is_watching else None

    def add(self, path: str) -> bool:
        """Whether it is watched now, as it will be for as long as it exists."""
        return bool(_libc.inotify_add_watch(self._descriptor, os.fsencode(path), CHANGES) >= 0)

    def add_if_local(self, path: str) -> bool:
        return _is_local(os.fsencode(path)) and self.add(path)


def _is_local(path: bytes) -> bool:
    """The kind is the first field of what statfs fills in."""
    record = (ctypes.c_ulong * STATFS_WORDS)()
    return not _libc.statfs(path, record) and record[0] in LOCAL_KINDS
