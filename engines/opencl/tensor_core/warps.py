"""How kernels on warp.cl fill the device: in one wave of groups, each with a span of K."""

from engines.opencl.streamed import THREADS
from engines.planner.tiling import ceil_div, round_up

STEP = 32  # Of K.
WARPS = THREADS // 32  # Of a work-group.
UNIT_REGISTERS = 1 << 16
SHORTEST_SPAN = 256  # The sums of shorter ones would outweigh their weights.


def span_for(depth: int, groups: int, wave: int) -> int:
    """If that many `groups` cover the outputs once, and a `wave` of them runs at a time."""
    spans = max(wave // groups, 1)
    return round_up(max(ceil_div(depth, spans), min(SHORTEST_SPAN, depth)), STEP)


def registers_for(crowd: int) -> int:
    """Of a work-item. Given a few more, the compiler would leave a group to a second wave."""
    return min(UNIT_REGISTERS // (crowd * THREADS) // 8 * 8, 255)


def options_for(crowd: int) -> list[str]:
    """The compiler ignores them for a kernel that has `reqd_work_group_size`."""
    return [f"-cl-nv-maxrregcount={registers_for(crowd)}"]
