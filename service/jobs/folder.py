"""The layout of `jobs/`. Each change of state is one rename of a synced folder.

A job enters `open/`, and ends by appearing in `ended/`. Nothing can be renamed onto a folder that
has files, so of two endings the first stands. Every call here may block.
"""

import errno
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from engines.ops.request import Arrays
from service.errors import HttpError, show
from service.jobs.record import ID_PATTERN, Record
from service.store import durable, staging
from service.store.snapshot import Snapshot
from service.store.store import Store, Tensor
from service.wire import safetensors
from service.wire.body import Message

RECORD, DOCUMENT, OPERANDS, TENSORS = "job.json", "request.json", "operands.safetensors", "tensors"
RESULTS, PROGRESS, CRASHES, LOCK = "results.safetensors", "progress", "crashes", "lock"
UNLOCKED_SECONDS = 10  # A new stage is left alone for this long, as it may not be locked yet.


class JobFolder:
    def __init__(self, store: Store) -> None:
        root = store.settings.data_folder / "jobs"
        self._store, self._ttl = store, store.settings.job_ttl_seconds
        self._open, self._ended, self._incoming = root / "open", root / "ended", root / ".incoming"

    def open_ids(self) -> list[str]:
        """The oldest first."""
        return _ids_in(self._open)

    def ids(self) -> list[str]:
        return sorted({*self.open_ids(), *_ids_in(self._ended)})

    def is_open(self, job: str) -> bool:
        return (self._open / job).exists() and not (self._ended / job).exists()

    def read(self, job: str) -> Record:
        # It may move between the first two looks.
        for place in (self._ended, self._open, self._ended) if _is_id(job) else ():
            with _reading(job), suppress(FileNotFoundError):
                record = Record.model_validate_json((place / job / RECORD).read_bytes())
                if place is self._open:
                    return _with_progress(record, place / job / PROGRESS)
                if self._has_expired(place / job):
                    break
                return record.now("cancelled") if record.job.state == "queued" else record
        raise HttpError("job.unknown", f"there is no job {show(job)}; it may have expired")

    def add(self, record: Record, message: Message, tensors: Iterable[Tensor]) -> None:
        with self._staged(record, self._open) as folder:
            if message.document is not None:
                durable.write(folder / DOCUMENT, message.document)
            safetensors.write_file(folder / OPERANDS, message.attachments)
            Snapshot(self._store, folder / TENSORS).write(tensors)

    def request(self, job: str) -> tuple[Message, Snapshot]:
        folder = self._open / job
        with _reading(job):
            document = (folder / DOCUMENT).read_bytes() if (folder / DOCUMENT).exists() else None
            attachments = safetensors.read_file(folder / OPERANDS).attachments
        return Message(document, attachments), Snapshot(self._store, folder / TENSORS)

    def results(self, job: str) -> Arrays:
        with _reading(job):
            return safetensors.read_file(self._ended / job / RESULTS).attachments

    @contextmanager
    def claim(self, job: str) -> Iterator[int | None]:
        """Yield how many servers have died with it, or None if it has ended or another has it."""
        folder = self._open / job
        with ExitStack() as stack:
            try:
                stack.enter_context(durable.locked(folder / LOCK, wait=False))
            except OSError:
                yield None
                return
            if not self.is_open(job):
                shutil.rmtree(folder, ignore_errors=True)
                yield None
                return
            with suppress(FileNotFoundError):  # Only a crash leaves this file behind.
                (folder / PROGRESS).rename(folder / f"{CRASHES}.{time.time_ns()}")
            stack.callback((folder / PROGRESS).unlink, missing_ok=True)
            self.report(job, 0)
            yield len(list(folder.glob(f"{CRASHES}.*")))

    def report(self, job: str, progress: float) -> None:
        """For every server on this folder to read. It need not survive a crash."""
        draft = self._open / job / f"{PROGRESS}.new"
        with suppress(OSError):
            draft.write_text(str(progress))
            draft.replace(draft.with_suffix(""))

    def end(self, record: Record, results: Arrays | None = None) -> None:
        if self.is_open(record.job.id):
            with self._staged(record, self._ended) as folder:
                if results is not None:
                    safetensors.write_file(folder / RESULTS, results)
        shutil.rmtree(self._open / record.job.id, ignore_errors=True)

    def cancel(self, job: str) -> bool:
        """False unless it was open. This needs no room, so it works on a full disk."""
        with durable.disk_errors():
            if not _is_id(job) or not _move(self._open / job, self._ended / job):
                return False
            (self._ended / job).touch()
        shutil.rmtree(self._ended / job / TENSORS, ignore_errors=True)
        for name in (DOCUMENT, OPERANDS):
            (self._ended / job / name).unlink(missing_ok=True)
        return True

    def forget(self, job: str) -> bool:
        if is_known := _is_id(job) and (self._ended / job).exists():
            with durable.disk_errors():
                shutil.rmtree(self._open / job, ignore_errors=True)  # Or it would run again.
                (self._ended / job / RECORD).unlink(missing_ok=True)
                shutil.rmtree(self._ended / job, ignore_errors=True)
        return is_known

    def keep_house(self) -> None:
        if self._store.settings.read_only:
            return
        for job in _ids_in(self._ended):
            with suppress(FileNotFoundError):
                if self._has_expired(self._ended / job):
                    self.forget(job)
        for stage in self._incoming.glob("*"):
            with suppress(FileNotFoundError):
                if time.time() - stage.stat().st_mtime > UNLOCKED_SECONDS:
                    staging.remove_if_dead(stage)

    def _has_expired(self, folder: Path) -> bool:
        return time.time() - folder.stat().st_mtime > self._ttl

    @contextmanager
    def _staged(self, record: Record, place: Path) -> Iterator[Path]:
        with durable.disk_errors():
            for each in (self._open, self._ended, self._incoming):
                durable.make_folder(each)
            with closing(staging.Staging(self._incoming)) as stage:
                (folder := stage.path / record.job.id).mkdir()
                (folder / RECORD).write_text(record.model_dump_json(), "utf-8")
                yield folder
                for path in (*folder.iterdir(), folder):
                    durable.sync(path)
                _move(folder, place / folder.name)


def _is_id(text: str) -> bool:
    return bool(re.fullmatch(ID_PATTERN, text))


def _ids_in(place: Path) -> list[str]:
    return sorted(path.name for path in place.glob("*") if _is_id(path.name))


def _move(source: Path, target: Path) -> bool:
    try:
        durable.rename(source, target)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _with_progress(record: Record, path: Path) -> Record:
    try:
        return record.now("running", progress=float(path.read_text()))
    except (FileNotFoundError, ValueError):
        return record


@contextmanager
def _reading(job: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, HttpError) as error:
        is_record = isinstance(error, ValidationError)
        reason = f"{RECORD} is damaged, or has a newer format" if is_record else "a file is damaged"
        raise HttpError("job.damaged", f"in the folder of job {job}, {reason}") from error
