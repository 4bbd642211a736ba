"""A shared machine's speed drifts by a third within minutes, so estimates follow recent jobs."""

import threading
from collections import OrderedDict
from statistics import median

PLANS = 21
BRIEFEST_SECONDS = 1e-4  # A briefer job says more about its caches than about the machine.
FURTHEST = 2.0  # An engine that seemed slower still might never get the jobs that would clear it.


class Drift:
    """Each plan has one vote, however often it runs: its own error is no change of the machine."""

    def __init__(self) -> None:
        self._ratios: OrderedDict[float, float] = OrderedDict()  # By estimate; the latest last.
        self._lock = threading.Lock()

    def observe(self, estimate: float, seconds: float) -> None:
        """`estimate` is by the calibrated rates alone."""
        if estimate < BRIEFEST_SECONDS:
            return
        with self._lock:
            self._ratios[estimate] = seconds / estimate
            self._ratios.move_to_end(estimate)
            if len(self._ratios) > PLANS:
                self._ratios.popitem(last=False)

    @property
    def factor(self) -> float:
        """On calibrated estimates. Places that no plan has taken yet vote for 1."""
        with self._lock:
            votes = [*self._ratios.values(), *[1.0] * (PLANS - len(self._ratios))]
        return min(max(median(votes), 1 / FURTHEST), FURTHEST)
