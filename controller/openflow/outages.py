"""When each switch was last heard, which tells an outage of many from the loss of one."""

import math

SAME_OUTAGE_S = 2.0


class OutageDetector:
    """Uses the time of the last message, since TCP may notice a dead connection only late.

    `clock_s` stops after a poll interval with no message from any switch. An outage, or a hang of
    the controller, is therefore one moment on it, however long it lasts.
    """

    def __init__(self, poll_interval_s: float) -> None:
        self.clock_s = 0.0
        self.heard_s: dict[int, float] = {}  # on that clock
        self._poll_s = poll_interval_s
        self._latest_s = -math.inf

    def hear(self, dpid: int, now: float) -> None:
        """Note a message from a switch."""
        self.clock_s += min(max(now - self._latest_s, 0.0), self._poll_s)
        self.heard_s[dpid], self._latest_s = self.clock_s, now

    def is_quiet(self, now: float) -> bool:
        """Whether the clock has stopped."""
        return now - self._latest_s > self._poll_s

    def lost_with(self, dpid: int) -> set[int]:
        """The other switches that were last heard at about the same time as this one."""
        own_s, near_s = self.heard_s.get(dpid, -math.inf), 2 * self._poll_s + SAME_OUTAGE_S
        return {n for n, heard_s in self.heard_s.items() if abs(heard_s - own_s) <= near_s} - {dpid}
