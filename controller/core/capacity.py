"""Learns a link's capacity from the rates that it carries. The config is the first guess."""

# A rate within this factor of the capacity agrees with it.
TOLERANCE = 1.15
# A link that is a share u full has a queue for up to that share of the time, so probes find one
# throughout a poll with a chance of about u ** PROBES_A_POLL. A capacity falls only after so many
# such polls that this explains them with less than MAX_CHANCE.
PROBES_A_POLL, MAX_CHANCE = 5, 1e-4
# A lowered capacity was wrong if the link carries it this many times in a row with no queue.
MAX_UNQUEUED = 4
# The schedulers avoid a link that was found slow, so nothing would show its recovery. The guess
# returns once the link has gone unused for this many times as long as it has run full.
RETRY_FACTOR = 20
MIN_RETRY_S, MAX_RETRY_S = 300.0, 6 * 3600.0


def agree(a_mbps: float, b_mbps: float) -> bool:
    """Whether two rates differ by no more than measurement noise."""
    return max(a_mbps, b_mbps) <= TOLERANCE * min(a_mbps, b_mbps)


class CapacityEstimator:
    """Every rate is a lower bound of the capacity, and a saturated link's rate is the capacity.

    A change takes two samples or more, and the one nearest to the present capacity counts. The
    first sample of a fall may include earlier traffic, so the next two that agree correct it.
    """

    def __init__(self, guess_mbps: float) -> None:
        self.guess_mbps = guess_mbps
        self.learnt_mbps: float | None = None
        self._higher_mbps: float | None = None  # a sample that waits for a second one
        self._lower_mbps: list[float] = []
        self._falling_mbps: float | None = None  # the last sample, while a fall goes on
        self._unqueued = 0
        self._full_for_s = 0.0
        self._retry_s = 0.0

    @property
    def mbps(self) -> float:
        """The present estimate."""
        return self.learnt_mbps or self.guess_mbps

    def update(
        self, now: float, span_s: float, rate_mbps: float, is_queued: bool, is_greedy: bool
    ) -> None:
        """Take the mean rate of the `span_s` up to `now`.

        `is_greedy` says that some of the traffic would have taken any spare capacity.
        """
        lower = self._lower_mbps
        falling_mbps, self._falling_mbps = self._falling_mbps, None
        if agree(rate_mbps, self.mbps):
            lower.clear()
            self._unqueued = 0 if is_queued else self._unqueued + 1
            if is_queued:
                self._higher_mbps = None
            elif self._unqueued >= MAX_UNQUEUED and self.mbps < self.guess_mbps:
                self._learn(self.guess_mbps)
        elif rate_mbps > self.mbps:
            lower.clear()
            first, self._higher_mbps = self._higher_mbps, rate_mbps
            if first:
                self._learn(min(first, rate_mbps))
        elif is_queued and is_greedy:
            lower.append(rate_mbps)
            self._higher_mbps = None
            chance = (max(lower) / self.mbps) ** (PROBES_A_POLL * len(lower))
            falls = len(lower) > 1 and chance < MAX_CHANCE
            if falling_mbps and agree(rate_mbps, falling_mbps):
                self._learn(max(rate_mbps, falling_mbps))
            elif falls:
                self._learn(max(lower))
            if falls or falling_mbps:
                self._falling_mbps = rate_mbps
        elif lower and not is_queued and TOLERANCE * rate_mbps > min(lower):
            lower.clear()  # The link has carried as much with no queue.
        if self.learnt_mbps and agree(rate_mbps, self.learnt_mbps):
            self._full_for_s += span_s
            self._postpone_retry(now)
        elif not self._retry_s:
            self._postpone_retry(now)

    def expire(self, now: float) -> None:
        """Go back to the guess, if a lower capacity has gone unconfirmed for long."""
        if self.mbps < self.guess_mbps and now > self._retry_s:
            self.learnt_mbps = None

    def _learn(self, mbps: float) -> None:
        self.learnt_mbps = None if agree(mbps, self.guess_mbps) else mbps
        self._higher_mbps, self._lower_mbps = None, []
        self._unqueued, self._retry_s = 0, 0.0

    def _postpone_retry(self, now: float) -> None:
        self._retry_s = now + min(max(RETRY_FACTOR * self._full_for_s, MIN_RETRY_S), MAX_RETRY_S)
