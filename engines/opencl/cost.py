"""Predicts a job's time from host to host, and cuts it into windows and parts."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from engines.kernel import Terms, Window
from engines.opencl.device import Device
from engines.ops.problem import Problem
from engines.planner.tiling import balance, ceil_div, window_shape

Shape = tuple[int, int, int]

PART_COUNTS = (2, 3, 4, 6, 8, 12, 16)
GAP_SHARE = 0.2  # Of a part's commands: the time that the device idles between two parts.
EPILOGUE_DEPTH = 24  # Starting a tile and storing it take about as long as this much of K.


@dataclass(frozen=True)
class Pace:
    """The seconds that one work-group adds for each element of K."""

    alone: float = 1e-8  # With a compute unit to itself, so that it waits out every latency.
    crowded: float = 1e-8  # Among enough others to keep the unit busy.

    def seconds(self, groups: int, units: int) -> float:
        """The busiest unit decides, so a last wave that is nearly empty costs a whole one."""
        busiest = ceil_div(groups, units)
        return math.sqrt(self.alone**2 + (busiest**2 - 1) * self.crowded**2)


@dataclass(frozen=True)
class Rates:
    """Measured on the device. The defaults serve only to plan the measurements."""

    launch_seconds: float = 1e-4  # The round trip of a window that does next to nothing.
    part_seconds: float = 1e-4  # What each further part of a window adds.
    upload_bytes_per_second: float = 1e10
    download_bytes_per_second: float = 1e10
    memory_bytes_per_second: float = 1e11
    elements_per_second: float = 1e10  # Of element-wise products.
    packed_per_second: float = 1e10  # Elements.
    macs_per_second: float = 1e12  # Of float32, with the best tile.
    paces: dict[str, Pace] = field(default_factory=dict)  # Of float32, by kernel and tile.
    slowdowns: dict[str, float] = field(default_factory=dict)  # Against that, by accumulator.


class Work(NamedTuple):
    """The device's seconds for one launch."""

    mac: float
    prepare: float = 0.0
    merge: float = 0.0


class Schedule(NamedTuple):
    window_shape: Shape
    part_shape: Shape  # A part is uploaded, computed and downloaded while others are too.
    seconds: Terms


class Load(NamedTuple):
    """What a kernel asks of the device for a problem."""

    work: Callable[[Shape], Work]
    row_unit: int  # Windows and parts are multiples of these.
    column_unit: int
    other_bytes: int = 0  # Uploaded besides A and B.
    pack_seconds: float = 0.0
    streams: bool = False  # Operands are laid out like the result, so whole rows go together.


def schedule(problem: Problem, load: Load, device: Device, rates: Rates) -> Schedule:
    """More parts hide more of the transfers, but cost commands and leave waves part empty."""
    whole = problem.batch, problem.m, problem.n
    best = Schedule(whole, whole, _predict(problem, load, rates, whole, whole))
    units = load.row_unit, load.column_unit
    tallness = 1 / (problem.m * problem.n) ** 2 if load.streams else 1.0
    window = window_shape(problem, sum(best.seconds), *units, tallness)
    if window != whole:
        best = Schedule(window, window, _predict(problem, load, rates, window, window))
    if device.is_unified or best.seconds.transfer < 2 * rates.part_seconds:
        return best
    by_rows = window[1] > 1 if load.streams else 2 * window[1] >= window[2]
    axis = 0 if window[0] > 1 else 1 if by_rows else 2
    unit = (1, *units)[axis]
    for size in {balance(window[axis], ceil_div(window[axis], n), unit) for n in PART_COUNTS}:
        part = _within(tuple(size if i == axis else window[i] for i in range(3)), window)
        seconds = _predict(problem, load, rates, window, part)
        if sum(seconds) < sum(best.seconds):
            best = Schedule(window, part, seconds)
    return best


def groups_of(shape: Iterable[int], corner: Shape) -> int:
    """The work-groups that cover `shape`, if each computes a box the size of `corner`."""
    return math.prod(map(ceil_div, shape, corner))


def parts_of(window: Window, shape: Shape) -> Iterator[Window]:
    cuts = (
        [axis[start : start + size] for start in range(0, len(axis), size)]
        for axis, size in zip(window, shape, strict=True)
    )
    return (Window(*part) for part in product(*cuts))


def _within(shape: tuple[int, ...], limit: Shape) -> Shape:
    return min(shape[0], limit[0]), min(shape[1], limit[1]), min(shape[2], limit[2])


def _pieces(extent: int, window: int, part: int) -> list[tuple[int, int]]:
    """The sizes that windows, and then parts, cut an axis into, each with its count."""

    def cut(length: int, size: int) -> list[tuple[int, int]]:
        pairs = (size, length // size), (length % size, 1)
        return [(piece, count) for piece, count in pairs if piece and count]

    return [(size, i * j) for piece, i in cut(extent, window) for size, j in cut(piece, part)]


def _predict(problem: Problem, load: Load, rates: Rates, window: Shape, part: Shape) -> Terms:
    whole = problem.batch, problem.m, problem.n
    windows = math.prod(map(ceil_div, whole, window))
    parts, mac, prepare, merge = 0, 0.0, load.pack_seconds, 0.0
    for (batches, i), (rows, j), (columns, k) in product(*map(_pieces, whole, window, part)):
        count, work = i * j * k, load.work((batches, rows, columns))
        parts += count
        mac += count * work.mac
        prepare += count * work.prepare
        merge += count * work.merge

    # An operand that all parts of a window read must arrive before anything can overlap.
    a, b = problem.a, problem.b
    if part[0] < window[0]:
        shared = sum(stack.nbytes for stack in (a, b) if stack.count == 1)
    else:
        shared = 0 if load.streams else (b if part[1] < window[1] else a).nbytes
    streamed = a.nbytes + b.nbytes + load.other_bytes - shared
    compute = mac + prepare + merge
    download = problem.out_bytes / rates.download_bytes_per_second
    stages = streamed / rates.upload_bytes_per_second, compute, download
    overlapped = max(stages) + (sum(stages) - max(stages)) * windows / parts
    transfer = shared / rates.upload_bytes_per_second + overlapped - compute

    # The host enqueues later parts while the device works on earlier ones, if it can keep up.
    commands = (parts - windows) * rates.part_seconds
    hidden = compute + transfer - sum(stages) * windows / parts
    launch = windows * rates.launch_seconds + max(commands - hidden, GAP_SHARE * commands)
    return Terms(mac, prepare, merge, transfer, launch)
