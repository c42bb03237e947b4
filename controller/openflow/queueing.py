"""Tells from the delay of probes whether a link has a standing queue."""

import math
from collections import deque

PROBES_A_SAMPLE = 8
MIN_QUEUE_S = 0.010  # less may be the jitter of a busy switch or controller
# The delay with no queue is the least of the last one or two such periods, since routes change.
BASE_PERIOD_S = 300.0


def low_delay_s(delays_s: deque[float]) -> float:
    """The second least of the last probes' delays, or the lesser of only two.

    Stalls and passing bursts add time to many probes; a late echo takes it from a few.
    """
    return sorted(delays_s)[1 if len(delays_s) > 2 else 0]


class QueueDetector:
    """Compares each probe that crosses one link with the link's base delay."""

    def __init__(self) -> None:
        self.is_queued = False  # whether the latest probe was delayed or lost
        self._latest_wait_s = self._least_wait_s = 0.0
        self._probes = 0
        self._delays_s: deque[float] = deque(maxlen=PROBES_A_SAMPLE)
        self._bases_s = math.inf, math.inf  # of the last period and of this one
        self._period = 0.0

    def add(self, delay_s: float | None, now: float) -> None:
        """Take a probe's delay, or None for one that was lost."""
        if now // BASE_PERIOD_S != self._period:
            self._period, self._bases_s = now // BASE_PERIOD_S, (self._bases_s[1], math.inf)
        if delay_s is not None:
            self._delays_s.append(delay_s)
            self._bases_s = self._bases_s[0], min(self._bases_s[1], low_delay_s(self._delays_s))
        self._latest_wait_s = math.inf if delay_s is None else delay_s - min(self._bases_s)
        self._least_wait_s = min(self._least_wait_s, self._latest_wait_s)
        self._probes += 1
        self.is_queued = self._latest_wait_s > MIN_QUEUE_S

    def end_interval(self, min_probes: int) -> float:
        """The least wait of the probes since the last call and the one before; 0 with too few."""
        wait_s = self._least_wait_s if self._probes >= min_probes else 0.0
        self._least_wait_s, self._probes = self._latest_wait_s, 0
        return wait_s
