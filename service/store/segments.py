"""Segment files: a header of one cache line, then C-ordered rows that never change."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from xxhash import xxh3_64, xxh3_64_hexdigest

from engines.cpu.machine import usable_threads
from engines.operands.shelf import Segment
from service.store import durable, mapping
from service.store.checksums import MIN_BLOCK_BYTES, Checksums, DamageError, check_size
from service.store.elements import ELEMENTS
from service.store.manifest import Manifest, Run, damaged

HEADER = b"gemm-service segment, format 1".ljust(63) + b"\n"
COPIED_BYTES = 1 << 20  # At a time.


def check(path: str, nbytes: int) -> os.stat_result:
    """Raises DamageError unless the file has a segment's header and `nbytes` after it."""
    with durable.read_errors(), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        status, header = os.fstat(file.fileno()), file.read(len(HEADER))
    check_size(status.st_size, len(HEADER) + nbytes)
    if header != HEADER:
        raise DamageError("does not begin as a segment does")
    return status


class SegmentFile:
    """A mapped segment, and what is known of its bytes for as long as the file is left alone."""

    faults_found = 0  # In all files. Damage may come with no change that a watch would see.

    def __init__(self, manifest: Manifest, run: Run, path: str, label: str) -> None:
        """`label` is the path as errors give it."""
        self.run, self.path, self._name, self._label = run, path, manifest.name, label
        spec = manifest.spec_of(run)
        with self._named(), durable.read_errors():
            self._status = check(path, spec.nbytes)
            self.data = mapping.mapped(path, len(HEADER))
        element = ELEMENTS[spec.dtype]
        shape = (len(self.data),) if element.is_packed else spec.shape
        self.segment = Segment(self.data.view(element.numpy).reshape(shape))
        self.is_verified = run.checksums is None
        self.is_doubted = False  # If so, nothing may be computed from it before it is verified.
        self._fault: tuple[int, str] | None = None  # A block, and what is wrong with it.
        self._first_block = 0
        self._lock = threading.RLock()

    def is_usable(self) -> bool:
        return self._fault is None and self._is_untouched()

    def successor(self, manifest: Manifest, run: Run) -> "SegmentFile":
        """What serves `run`, which names the same file. Prepared forms stay where they can."""
        if run == self.run and self.is_usable():
            return self
        fresh = SegmentFile(manifest, run, self.path, self._label)
        if self._fault:
            fresh.is_doubted, fresh._first_block = True, self._fault[0]
        elif self.is_verified and _contents(fresh._status) == _contents(self._status):
            fresh.data, fresh.segment = self.data, self.segment
            fresh.is_doubted = not fresh.is_verified
        return fresh

    def raise_known_fault(self) -> None:
        if self._fault and self._is_untouched():
            raise damaged(self._name, self._label, self._fault[1])

    def with_checksums(self) -> Run:
        """Only a segment of format 1 is read for this, so damage never gets fresh checksums."""
        if self.run.checksums:
            return self.run
        return self.run.model_copy(update={"checksums": Checksums.of(self.data.data)})

    def copies(self) -> Iterator[memoryview]:
        """The rows in pieces. A block's last piece comes only if its copies match its checksum."""
        sums = self.run.checksums
        spans = map(sums.span, range(len(sums.xxh3))) if sums else [slice(0, len(self.data))]
        for block, span in enumerate(spans):
            data, state = self.data[span], xxh3_64()
            for start in range(0, len(data), COPIED_BYTES):
                piece = data[start : start + COPIED_BYTES].copy().data  # NumPy drops the GIL.
                state.update(piece)
                if sums and start + COPIED_BYTES >= len(data):
                    with self._named(block):
                        sums.verify_block(block, state.hexdigest())
                yield piece

    def _is_untouched(self) -> bool:
        """Asked at each use. A mapping shows changes at once, and is fatal past its file's end."""
        try:
            now, then = os.stat(self.path), self._status  # noqa: PTH116
        except OSError:
            return False
        if now.st_ctime_ns == then.st_ctime_ns and now.st_size == then.st_size:
            return now.st_ino == then.st_ino
        if now.st_nlink == then.st_nlink or _contents(now) != _contents(then):
            return False
        self._status = now  # A job has linked to it, or let go of it.
        return True

    def _verify_block(self, block: int) -> None:
        assert self.run.checksums
        data = self.data[self.run.checksums.span(block)]
        with self._named(block), durable.read_errors():
            mapping.populate(data)
            self.run.checksums.verify_block(block, xxh3_64_hexdigest(data.data))

    def _blocks(self) -> list[int]:
        """One that failed before comes first, so that a damaged table is refused at once."""
        if self._fault:  # What was computed or prepared from this mapping cannot be trusted.
            raise damaged(self._name, self._label, self._fault[1])
        blocks = range(len(self.run.checksums.xxh3) if self.run.checksums else 0)
        return [*blocks[self._first_block :], *blocks[: self._first_block]]

    @contextmanager
    def _named(self, block: int | None = None) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            if block is not None:
                self._fault, self.is_verified = (block, str(error)), False
                SegmentFile.faults_found += 1
            raise damaged(self._name, self._label, str(error)) from None


def verify(files: Sequence[SegmentFile], again: bool = False) -> None:
    """Hash those that are not verified yet, or all of them. Callers that come together share it."""
    with ExitStack() as stack:
        if not again:
            for file in files:  # Every version of a tensor has its files in the same order.
                stack.enter_context(file._lock)
            files = [file for file in files if file._fault or not file.is_verified]
        blocks = [(file, block) for file in files for block in file._blocks()]
        spread = map
        if sum(len(file.data) for file in files) > MIN_BLOCK_BYTES:
            threads = ThreadPoolExecutor(usable_threads(), "hasher")
            stack.callback(threads.shutdown, cancel_futures=True)
            spread = threads.map  # type: ignore[assignment]
        list(spread(lambda each: each[0]._verify_block(each[1]), blocks))
        for file in files:
            file.is_verified, file.is_doubted = True, False


def _contents(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
