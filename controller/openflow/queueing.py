"""Tells from the delay of probes whether a link has a standing queue."""

import math
from collections import deque

PROBES_A_SAMPLE = 8
MIN_QUEUE_S = 0.005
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
        self._was_always_queued = False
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
        self.is_queued = delay_s is None or delay_s > min(self._bases_s) + MIN_QUEUE_S
        self._was_always_queued &= self.is_queued

    def end_interval(self) -> bool:
        """Say whether the queue has stood since before the last call."""
        always, self._was_always_queued = self._was_always_queued, self.is_queued
        return always
