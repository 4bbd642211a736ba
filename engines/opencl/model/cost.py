"""Predicts a job's time from host to host, and cuts it into windows and parts."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

from engines.kernel import Terms
from engines.opencl.device.device import Device
from engines.operands.ranking import Ranking
from engines.ops.dtypes import DTYPES
from engines.ops.gemm_problem import GemmProblem
from engines.ops.problem import Input, Problem, Window
from engines.planner.tiling import balance, ceil_div, window_shape

Shape = tuple[int, int, int]

PART_COUNTS = (2, 3, 4, 6, 8, 12, 16)
GAP_SHARE = 0.2  # Of a part's commands: the time that the device idles between two parts.
EPILOGUE_DEPTH = 24  # Starting a tile and storing it take about as long as this much of K.
LAUNCH_SHARE = 0.25  # Of what a part adds: one more launch.
SELECTION_PASSES = 6  # Selecting from scores takes about as long as reading them this often.
OFFER_SECONDS, CANDIDATE_SECONDS = 5e-5, 6e-8  # The host's, to merge a part's best into a ranking.
ENTRY_SECONDS = 2e-8  # Likewise, where the best come sorted and need no merge.
RANKING_SECONDS = 7e-5  # To make a ranking, and to turn it into results.
RANKED_TALLNESS = 1 / 1024  # Each window of a row costs the host a merge, so they are wide.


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
    replay_seconds: float = 1e-4  # The round trip of a job that is replayed.
    command_seconds: float = 1e-5  # What each further launch of a script adds.
    elements_per_second: float = 1e10  # Of element-wise products.
    packed_per_second: float = 1e10  # Elements.
    macs_per_second: float = 1e12  # Of float32, with the best tile.
    most_macs_per_second: float = 1e12  # Likewise, with any kernel that is timed.
    paces: dict[str, Pace] = field(default_factory=dict)  # Of float32, by kernel and tile.
    slowdowns: dict[str, float] = field(default_factory=dict)  # Against that, by accumulator.

    def least_seconds(self, problem: Problem, peak: float) -> float:
        """For a kernel whose rate is at most `peak` times the best that was measured."""
        if not isinstance(problem, GemmProblem):
            return 0.0
        slowdown = min(self.slowdowns.get(problem.accumulator, 1), 1)
        return problem.operations / 2 * slowdown / (peak * self.most_macs_per_second)


class LaunchCost(NamedTuple):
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

    work: Callable[[Shape], LaunchCost]
    row_unit: int  # Windows and parts are multiples of these.
    column_unit: int
    pack_seconds: float = 0.0  # But for B.
    b_pack_seconds: float = 0.0
    launches: int = 1  # For each part.
    streams: bool = False  # Operands are laid out like the result, so whole rows go together.
    window_commands: int = 0  # Besides those of its parts.
    replays: bool = False  # If the job is one part.
    bytes_per_score: float = 0.0  # That it holds, if it ranks by itself and so writes no scores.
    stays: bool = False  # Its result is left on the device, for a later step.


Uploads = list[tuple[float, Input]]  # The bytes of each that a job is charged for.


def tallness_of(problem: Problem, load: Load) -> float:
    """The rows that a window should have for each column."""
    if load.streams:
        return 1 / (problem.m * problem.n) ** 2
    return RANKED_TALLNESS if problem.top_k else 1.0


def schedule(
    problem: Problem, load: Load, device: Device, rates: Rates, uploads: Uploads, largest: Shape
) -> Schedule:
    """More parts hide more of the transfers, but cost commands and leave waves part empty."""
    predict = partial(_predict, problem, load, rates, uploads)
    best = Schedule(largest, largest, predict(largest, largest))
    units = load.row_unit, load.column_unit
    window = window_shape(problem, sum(best.seconds), *units, tallness_of(problem, load))
    if (window := _within(window, largest)) != largest:
        best = Schedule(window, window, predict(window, window))
    if device.is_unified or best.seconds.transfer < 2 * rates.part_seconds:
        return best
    by_rows = window[1] > 1 if load.streams else 2 * window[1] >= window[2]
    axis = 0 if window[0] > 1 else 1 if by_rows else 2
    unit = (1, *units)[axis]
    for size in {balance(window[axis], ceil_div(window[axis], n), unit) for n in PART_COUNTS}:
        part = _within(tuple(size if i == axis else window[i] for i in range(3)), window)
        seconds = predict(window, part)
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


def _predict(
    problem: Problem, load: Load, rates: Rates, uploads: Uploads, window: Shape, part: Shape
) -> Terms:
    whole = problem.batch, problem.m, problem.n
    windows = math.prod(map(ceil_div, whole, window))
    parts, mac, prepare, merge = 0, 0.0, load.pack_seconds + load.b_pack_seconds, 0.0
    for (batches, i), (rows, j), (columns, k) in product(*map(_pieces, whole, window, part)):
        count, work = i * j * k, load.work((batches, rows, columns))
        parts += count
        mac += count * work.mac
        prepare += count * work.prepare
        merge += count * work.merge

    launches, downloaded, offering = load.launches, problem.out_bytes * (not load.stays), 0.0
    if (top_k := problem.top_k) and load.bytes_per_score:
        entries, merges = problem.batch * problem.m * top_k, ceil_div(problem.n, part[2]) - 1
        downloaded *= 1 + merges
        offering = parts * OFFER_SECONDS + entries * (ENTRY_SECONDS + merges * CANDIDATE_SECONDS)
    elif top_k:
        size = DTYPES[problem.out_dtype].size
        merge += SELECTION_PASSES * math.prod(whole) * size / rates.memory_bytes_per_second
        candidates = problem.batch * problem.m * ceil_div(problem.n, part[2]) * top_k
        launches, downloaded = launches + 3, candidates * (size + 4)
        offering = parts * OFFER_SECONDS + candidates * CANDIDATE_SECONDS
        offering += Ranking.sorting_seconds(problem.batch * problem.m, top_k)

    # An operand that all parts of a window read must arrive before anything can overlap.
    axis = "b" if part[0] < window[0] else "m" if part[1] < window[1] else "n"
    shared = sum(size for size, x in uploads if axis not in x.axes + "b" * (x.stack.matrices > 1))
    streamed = sum(size for size, _ in uploads) - shared
    compute = mac + prepare + merge
    download = downloaded / rates.download_bytes_per_second
    stages = streamed / rates.upload_bytes_per_second, compute, download
    overlapped = max(stages) + (sum(stages) - max(stages)) * windows / parts
    transfer = shared / rates.upload_bytes_per_second + overlapped - compute

    # The host enqueues later parts while the device works on earlier ones, if it can keep up.
    further = (launches - 1) * LAUNCH_SHARE * rates.part_seconds
    commands = (parts - windows) * (rates.part_seconds + further)
    hidden = compute + transfer - sum(stages) * windows / parts
    launch = windows * (rates.launch_seconds + further) + max(
        commands - hidden, GAP_SHARE * commands
    )
    launch += windows * load.window_commands * LAUNCH_SHARE * rates.part_seconds
    if load.replays and parts == 1:
        issuing = (launches + load.window_commands) * rates.command_seconds
        launch = rates.replay_seconds - rates.command_seconds + issuing
        if load.stays:  # A later step waits, and is issued while the device works on this one.
            launch = max(issuing - compute, GAP_SHARE * issuing)
    return Terms(mac, prepare, merge + offering + RANKING_SECONDS * bool(top_k), transfer, launch)
