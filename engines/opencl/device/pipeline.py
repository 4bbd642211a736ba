"""The commands of some windows: uploads, launches and downloads that overlap, and their times."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyopencl as cl

from engines import memory
from engines.kernel import Phases
from engines.opencl.device.device import Device
from engines.opencl.device.launch_list import LaunchList
from engines.opencl.device.programs import Program
from engines.ops.dtypes import Array
from engines.ops.problem import Window

STAGED_CHUNK_BYTES = 4 << 20  # One chunk crosses the bus while the next is being copied.

Buffer = cl.Buffer

_copy: Callable[..., cl.Event] = cl.enqueue_copy  # Its stubs lack some keywords that it takes.


class Pipeline:
    """A launch waits for the uploads before it, and a download for the launch before it.

    With `overlap` nothing else waits, until `finish`.
    """

    def __init__(self, device: Device, overlap: bool, timed: bool = True) -> None:
        """Without `overlap` there is one queue, which saves the hops between three."""
        self.device = device
        self._launches = device.launches if timed else device.untimed
        self._uploads = device.uploads if overlap else self._launches
        self._downloads = device.downloads if overlap else self._launches
        self.overlap = overlap
        self._events: list[tuple[str, cl.Event]] = []  # Each with its phase.
        self._uploaded: list[cl.Event] = []
        self._launched: list[cl.Event] = []
        self._scratch: list[Buffer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def finish(self) -> None:
        """After an error too: no buffer may return to its pool while another queue uses it."""
        if self.overlap:
            self._uploads.finish()
            self._launches.finish()
        self._downloads.finish()
        self._scratch.clear()

    def end_window(self) -> None:
        """In one queue, whatever takes its scratch from the pool next runs after it anyway."""
        if self.overlap:
            self.finish()
        self._scratch.clear()

    @property
    def phases(self) -> Phases:
        """The device's time in each kind of command. They overlap, so may exceed the wall time."""
        seconds = dict.fromkeys(Phases._fields, 0.0)
        for phase, event in self._events:
            ask: Callable[[Any], Any] = event.get_profiling_info
            seconds[phase] += 1e-9 * (ask(cl.profiling_info.END) - ask(cl.profiling_info.START))
        return Phases(*seconds.values())

    def scratch(self, size: int) -> Buffer:
        self._scratch.append(self.device.allocate(size))
        return self._scratch[-1]

    def upload(self, buffer: Buffer, host: Array, start: int, stop: int) -> None:
        """Copy a range of the flat bytes `host` to the same place in `buffer`."""
        staging = self._staging(host, stop - start)
        step = STAGED_CHUNK_BYTES if staging else stop - start
        for at in range(start, stop, step):
            chunk = host[at : min(at + step, stop)]
            self._write(buffer, _staged(chunk, staging) if staging else chunk, dst_offset=at)

    def upload_columns(self, buffer: Buffer, host: Array, rows: range, columns: range) -> None:
        """Copy a rectangle of the byte matrix `host` to the same place in `buffer`."""
        width, pitch = len(columns), host.shape[1]
        staging = self._staging(host, len(rows) * width)
        step = max(STAGED_CHUNK_BYTES // width, 1) if staging else len(rows)
        for row in rows[::step]:
            chunk = host[row : min(row + step, rows.stop)]
            if staging:
                chunk = _staged(chunk[:, columns.start : columns.stop], staging)
            self._write(
                buffer,
                chunk,
                buffer_origin=(columns.start, row),
                host_origin=(0 if staging else columns.start, 0),
                region=(width, len(chunk)),
                buffer_pitches=(pitch,),
                host_pitches=(chunk.shape[1],),
            )

    def launch(
        self, program: Program, groups: int, threads: int, *args: object, phase: str = "kernel"
    ) -> None:
        event = program.launch(self._launches, groups, threads, args, self._uploaded)
        self._launched = self._record(phase, event, self._launches)

    def constant(self, size: int, program: Program, threads: int, *args: object) -> Buffer:
        """What one group writes to its last argument, without reading any buffer."""
        self.launch(program, 1, threads, *args, buffer := self.scratch(size), phase="pack")
        return buffer

    def launch_all(self, launches: LaunchList, timed: bool) -> None:
        """Only without `overlap`."""
        self._events += launches.enqueue(self._launches, timed)

    def copy(self, target: Buffer, source: Buffer, size: int) -> None:
        self._record(
            "kernel", _copy(self._launches, target, source, byte_count=size), self._launches
        )

    def copy_to_image(self, image: cl.Image, buffer: Buffer, rows: range, row_bytes: int) -> None:
        event = _copy(
            self._launches,
            image,
            buffer,
            offset=rows.start * row_bytes,
            origin=(0, rows.start),
            region=(image.width, len(rows)),
        )
        self._record("pack", event, self._launches)

    def download(self, out: Array, window: Window, buffer: Buffer, box: Window) -> None:
        """Fill that window of `out` from `buffer`, which holds the `box` around it densely."""
        target = out[tuple(slice(axis.start, axis.stop) for axis in window)]
        if box == window and target.flags.c_contiguous:
            self.read(target, buffer)
        else:
            self.read(out, buffer, **_rectangle(out, window, box, "buffer", "host"))

    def place(
        self, target: Buffer, like: Array, window: Window, buffer: Buffer, box: Window
    ) -> None:
        """Like `download`, into a `target` on the device that is laid out like that array."""
        event = _copy(self._launches, target, buffer, **_rectangle(like, window, box, "src", "dst"))
        self._record("kernel", event, self._launches)

    def read(self, host: Array, buffer: Buffer, **where: object) -> None:
        """Into pages that are not pinned, NVIDIA's is 30 µs quicker if it may block."""
        event = _copy(
            self._downloads, host.view(np.uint8), buffer,
            is_blocking=not self.overlap, wait_for=self._launched, **where,
        )  # fmt: skip
        self._record("transfer", event, self._downloads)

    def _staging(self, host: Array, size: int) -> memory.Pool | None:
        """The pool to copy through, unless the driver is as quick by itself."""
        pinned = self.device.pinned
        if pinned is None or size < memory.POOLED_FROM_BYTES or pinned.holds(host):
            return None
        return pinned.staging

    def _write(self, buffer: Buffer, host: Array, **where: object) -> None:
        event = _copy(self._uploads, buffer, host, is_blocking=False, **where)
        self._uploaded = self._record("transfer", event, self._uploads)

    def _record(self, phase: str, event: cl.Event, queue: cl.CommandQueue) -> list[cl.Event]:
        """Keep the event, which keeps its host array alive. Return what other queues wait for."""
        self._events.append((phase, event))
        if not self.overlap:
            return []
        queue.flush()
        return [event]


def _rectangle(
    out: Array, window: Window, box: Window, source: str, target: str
) -> dict[str, tuple[int, ...]]:
    """A copy's keywords, under the names that PyOpenCL has for its two sides."""
    (batches, rows, columns), size = window, out.itemsize
    pitch = len(box.columns) * size
    corner = (columns.start - box.columns.start) * size, rows.start - box.rows.start
    return {
        "region": (len(columns) * size, len(rows), len(batches)),
        f"{source}_origin": corner,
        f"{source}_pitches": (pitch, pitch * len(box.rows)),
        f"{target}_origin": (columns.start * size, rows.start, batches.start),
        f"{target}_pitches": (out.shape[2] * size, out[0].nbytes),
    }


def _staged(chunk: Array, pool: memory.Pool) -> Array:
    copy = pool.take(max(chunk.size, STAGED_CHUNK_BYTES))[: chunk.size].reshape(chunk.shape)
    copy[...] = chunk
    return copy
