"""The CPU's cycle model.

A plan counts what its busiest thread does, in the units below. Calibration finds the cycles that
each unit takes on this machine, and a term is the sum over its units.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple, Protocol

from engines.cpu.jit.code import CACHE_LINE
from engines.cpu.machine import Caches
from engines.cpu.output.epilogue import TRANSCENDENTAL, only_copies
from engines.kernel import Terms
from engines.operands.ranking import COMPARISON_SECONDS
from engines.ops.gemm_problem import FloatEpilogue, GemmProblem
from engines.ops.problem import Box, Problem
from engines.planner.tiling import ceil_div, largest_share

Counts = Mapping[str, float]

STORED_REACH = 0.75  # Of L2: half of the lines then come from beyond it.


class Unit(NamedTuple):
    term: str
    typical_cycles: float  # Where calibration starts from.


UNITS = {
    # Vector multiply-adds in a tile, by arithmetic.
    "mac.float32": Unit("mac", 0.8),
    "mac.float64": Unit("mac", 0.8),
    "mac.complex64": Unit("mac", 1.7),
    "mac.complex128": Unit("mac", 1.7),
    "mac.uint32": Unit("mac", 1.2),
    "mac.uint64": Unit("mac", 2.2),
    "mac.bfloat16": Unit("mac", 1.0),
    "mac.int8": Unit("mac", 0.8),
    "mac.int16": Unit("mac", 1.2),
    "mac.bytewise": Unit("mac", 1.1),
    "mac.step": Unit("mac", 1.0),  # What a tile's loop does beside them.
    "mac.idle": Unit("mac", 0.4),  # The place of one, in a tile of too few sums.
    "mac.widen": Unit("mac", 0.8),  # A vector of a narrow panel.
    "mac.in_place": Unit("mac", 0.8),  # What a vector of a B that is not packed adds.
    # The matrix unit's work, in vectors of sums and steps.
    "mac.amx.bfloat16": Unit("mac", 0.11),
    "mac.amx.int8": Unit("mac", 0.11),
    # In `gemv`: vectors of B loaded, multiply-adds, elements of A broadcast, vectors of sums
    # stored, and dot products closed.
    "stream.load": Unit("mac", 1.0),
    "stream.mac": Unit("mac", 1.0),
    "stream.pairs": Unit("mac", 0.8),  # In place of a multiply-add, for bytes.
    "stream.woven": Unit("mac", 1.0),  # Likewise, if the pairs are made of two rows of B.
    "stream.ragged": Unit("mac", 15.0),  # A row's last elements, which are too narrow to mask.
    "stream.widen": Unit("mac", 0.8),  # In place of a load, for a weight-only B.
    "stream.digits": Unit("mac", 0.6),  # In place of that and a multiply-add, for `int4`.
    "stream.line": Unit("mac", 0.6),  # What a dot product's loads of both operands add.
    "stream.broadcast": Unit("mac", 2.0),
    "stream.sum": Unit("merge", 2.0),
    "stream.dot": Unit("merge", 4.0),
    "direct.mac": Unit("mac", 0.7),
    "multiply": Unit("mac", 2.0),
    "gather": Unit("mac", 1.5),  # An element that is moved on its own.
    # Of a search: a vector of float64, a vector of the screen, and a cache line of it that is made.
    "score": Unit("mac", 1.0),
    "screen.mac": Unit("mac", 0.8),
    "screen.make": Unit("prepare", 150.0),
    # Vectors packed, and elements of A copied by NumPy.
    "pack.across": Unit("prepare", 3.0),
    "pack.along": Unit("prepare", 6.0),
    "pack.copy": Unit("prepare", 6.0),
    "pack.split": Unit("prepare", 14.0),  # And split into signs and magnitudes, for `bytewise`.
    "stage": Unit("prepare", 4.0),
    # Calls of a routine, vectors of sums stored, and vectors finished.
    "call": Unit("merge", 40.0),
    "merge": Unit("merge", 2.0),
    "finish": Unit("merge", 2.0),
    "finish.costly": Unit("merge", 25.0),
    "scatter": Unit("merge", 2.0),  # A result of a flipped product, which is stored on its own.
    # With `top_k`: levels of a heap that an offered score passes, and comparisons of the last sort.
    "rank.level": Unit("merge", 24.0),
    "rank.shared": Unit("transfer", 30.0),  # What a level adds, if other threads use that heap.
    "rank.sort": Unit("merge", 3e9 * COMPARISON_SECONDS),
    # Cache lines that come from L3, and from memory, without arithmetic to hide behind.
    "line.l3": Unit("transfer", 2.0),
    "line.memory": Unit("transfer", 10.0),
    # What the first line of a part of a row adds, since no prefetcher foresaw it.
    "line.l3.first": Unit("transfer", 12.0),
    "line.memory.first": Unit("transfer", 90.0),
    # Lines that `gemv` reads again for later rows.
    "line.l3.again": Unit("transfer", 1.0),
    "line.memory.again": Unit("transfer", 10.0),
    # Lines of B as it is packed, in short runs.
    "line.l3.packed": Unit("transfer", 5.0),
    "line.memory.packed": Unit("transfer", 20.0),
    # The same for strips of A and of sums, which tiles mostly hide.
    "line.l3.passing": Unit("transfer", 1.0),
    "line.memory.passing": Unit("transfer", 3.0),
    # The same for a prepared B, as far as the tiles' prefetches cannot hide them.
    "line.l3.prepared": Unit("transfer", 3.0),
    "line.memory.prepared": Unit("transfer", 10.0),
    # Lines that another core wrote last: of a B that all packed, of splits' sums, and of results.
    "line.shared": Unit("transfer", 20.0),
    "line.band": Unit("transfer", 20.0),
    "line.moved": Unit("transfer", 8.0),
    # Rows of results that another thread continues: prefetchers take lines from beyond the border.
    "row.border": Unit("transfer", 100.0),
    # A thread's tasks, and waiting for all threads.
    "task": Unit("launch", 300.0),
    "barrier": Unit("launch", 3e3),
    # What the whole pool loses, for each typical cycle of its arithmetic and of its transfers, by
    # sharing cores, power and memory.
    "crowd.mac": Unit("mac", 0.1),
    "crowd.transfer": Unit("transfer", 0.2),
    # The Python of a job that is one launch, of a window of another, and of staging A.
    "launch": Unit("launch", 10e3),
    "window": Unit("launch", 60e3),
    "ranking": Unit("launch", 150e3),  # To make one, and to turn it into results.
    "stage.call": Unit("launch", 15e3),
    # Bringing in other threads, and each of them.
    "team": Unit("launch", 3e3),
    "team.thread": Unit("launch", 1e3),
}
_TERM_OF = {name: Terms._fields.index(unit.term) for name, unit in UNITS.items()}


@dataclass(frozen=True)
class Rates:
    hertz: float
    cycles: dict[str, float]  # For each unit.
    # Prefetching that helps one CPU hinders another, so calibration times each way.
    reads_straight: bool = False  # Whether memory delivers a prepared B faster in one run.
    fetches_near: bool = False  # Whether a tile must help to bring its panel from L2.
    # Whether memory delivers more to a loop with fences in it. They gain Ice Lake up to a quarter,
    # and cost Emerald Rapids up to a tenth.
    paces_reads: bool = False

    def least_seconds(self, problem: Problem) -> float:
        """For the Python of a job, in however many windows."""
        launch, window, ranking = (self.cycles[x] for x in ("launch", "window", "ranking"))
        return (window + ranking if problem.top_k else min(launch, 2 * window)) / self.hertz

    def total(self, counts: Counts) -> float:
        return math.fsum(map(mul, counts.values(), map(self.cycles.__getitem__, counts)))

    def terms(self, counts: Counts) -> Terms:
        totals, cycles = [0.0] * len(Terms._fields), self.cycles
        for name, count in counts.items():
            totals[_TERM_OF[name]] += count * cycles[name]
        return Terms(*totals)


TYPICAL_RATES = Rates(3e9, {name: unit.typical_cycles for name, unit in UNITS.items()})


def share_beyond(cache: int, footprint: float) -> float:
    """Of the lines that are used again, the part that has left a cache of that size."""
    return min(max(2 * footprint / cache - 1, 0), 1)


def line_counts(caches: Caches, footprint: float, moved: float, way: str = "") -> dict[str, float]:
    """Split `moved` bytes by where they come from, given the `footprint` of the whole job."""
    if 2 * footprint <= caches.l2:
        return {}
    beyond_l3 = min(max(2 * footprint / caches.l3 - 0.75, 0), 1)
    lines = moved / CACHE_LINE * share_beyond(caches.l2, footprint)
    return {f"line.l3{way}": lines * (1 - beyond_l3), f"line.memory{way}": lines * beyond_l3}


def reach_of_b(problem: GemmProblem, caches: Caches, footprint: float) -> float:
    """The footprint to price B's lines by. A stored B takes turns with others, and may be cold."""
    return max(footprint, STORED_REACH * caches.l2) if problem.constant_b else footprint


def offering_counts(problem: Problem, rows: int, columns: int, threads: int) -> dict[str, float]:
    """For the first `columns` scores of those rows. Threads take turns at a row's heap."""
    if not (k := problem.top_k):
        return {}
    return {"rank.level": rows / min(threads, rows) * _heap_levels(k, columns)}


def _heap_levels(k: int, columns: int) -> float:
    """In random order, the i-th score is among the best k so far with a chance of k / i."""
    offers = columns if columns <= k else k * (1 + math.log(columns / k))
    return offers * math.log2(1 + k)


def ranking_counts(problem: Problem, threads: int) -> dict[str, float]:
    rows, k = problem.batch * problem.m, problem.top_k
    sorting = {"ranking": 1, "rank.sort": rows * k * math.log2(1 + k)} if k else {}
    return offering_counts(problem, rows, problem.n, threads) | sorting


def epilogue_counts(problem: GemmProblem, vectors: float) -> dict[str, float]:
    if only_copies(problem):
        return {}
    epilogue = problem.epilogue
    if isinstance(epilogue, FloatEpilogue):
        costly = epilogue.activation in TRANSCENDENTAL
    else:
        costly = epilogue.stage is not None
    if not costly and problem.out_dtype == "bfloat16":  # It is rounded by integer arithmetic.
        return {"finish": 4 * vectors}
    return {"finish.costly" if costly else "finish": vectors}


class Divided(Protocol):
    """What the model asks of a kernel's way to divide a window among threads."""

    task: Box
    counts: Counts
    slices: int
    is_flipped: bool

    def task_count(self, window: Box) -> int: ...


def window_counts(
    problem: Problem, window: Box, partition: Divided, threads: int
) -> dict[str, float]:
    """The partition's own counts, and those of handing out its tasks."""
    counts = {**partition.counts, "task": partition.task_count(window) * partition.slices / threads}
    if threads > 1:
        results = problem.out_bytes * math.prod(window) / (problem.batch * problem.m * problem.n)
        counts["line.moved"] = results / CACHE_LINE / threads
        across = 1 if partition.is_flipped else ceil_div(window[2], partition.task[2])
        side_by_side = min(across, ceil_div(threads, window[0]))
        counts["row.border"] = window[0] * window[1] * 2 * (side_by_side - 1) / threads
        if problem.top_k and side_by_side > 1:
            rows = math.prod(window) / problem.n
            counts["rank.shared"] = rows * _heap_levels(problem.top_k, problem.n)
    return counts


def job_counts(
    problem: Problem, window: Box, partition: Divided, threads: int, pool_size: int
) -> dict[str, float]:
    """A whole job's counts, from those of one full window."""
    share, windows = 1.0, partition.slices
    for size, step in zip(problem.shape, window, strict=True):
        share, windows = share * max(size / step, 1), windows * ceil_div(size, step)
    counts = {x: n * share for x, n in window_counts(problem, window, partition, threads).items()}
    if threads > 1:
        typical, crowding = TYPICAL_RATES.terms(counts), (threads - 1) / (pool_size - 1)
        counts["crowd.mac"] = crowding * (typical.mac + typical.prepare + typical.merge)
        counts["crowd.transfer"] = crowding * typical.transfer
        counts |= {"team": windows, "team.thread": windows * threads}
    is_launch = windows == 1 and not problem.top_k
    counts |= ranking_counts(problem, threads)
    return counts | {"launch" if is_launch else "window": windows}


def fullness(sizes: Sequence[int], task: Sequence[int]) -> float:
    """The mean task over the largest, since those at the edges may be slivers."""
    return math.prod(
        max(x / step, 1) / ceil_div(x, step) for x, step in zip(sizes, task, strict=True)
    )


def busiest_share(
    tasks: float, threads: int, full: float = 1.0, in_line: bool = False, parts: int = 1
) -> float:
    """The part of the work that the last thread to finish has done.

    Threads never run in step, so one that is handed large tasks ends after the others, and the
    more threads there are, the later the last. Of tasks `in_line`, only the last is not full,
    and each may be dealt out in several `parts`.
    """
    if threads == 1:
        return 1.0
    most = (
        largest_share(tasks * full, 1 / parts, threads) if in_line else -(-tasks // threads) * full
    )
    largest_tasks = max(most, 1) + (0.2 + 0.08 * math.log2(threads)) / parts
    return min(1.0, largest_tasks / (tasks * full))
