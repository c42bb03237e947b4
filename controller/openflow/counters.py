"""From a port's counters to the load on the link that arrives there.

Port counters are exact but cannot tell traffic apart. The entries of the COUNT table can, but
Open vSwitch brings them up to date only twice a second. So the port gives the amount where the
entries show nothing but background, and the entries give it where the training shares the link.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from controller.core.links import Load
from controller.openflow import rules
from controller.openflow.messages import ALL_ONES
from controller.openflow.packets import TCP
from controller.openflow.queueing import MIN_QUEUE_S

HEADER_BYTES = 100  # a packet of this size or less is taken for an acknowledgement
ACTIVE_SHARE = 0.004  # of the link's capacity; a slower flow is not counted
MIN_BULK_BYTES = 20_000  # of payload in one poll; probes and keep-alives stay below it
MIN_QUEUE_BYTES = 3_000  # on a slow link, a probe waits long behind a single packet
LAG_S = 1.0
IDLE_BYTES = 2_000
# Two readings closer than this share of the poll interval give too noisy a rate.
SHORTEST_SAMPLE = 0.25


@dataclass(frozen=True)
class _Growth:
    priority: int
    is_tcp: bool
    size: int
    packets: int

    @property
    def payload(self) -> int:
        return max(0, self.size - HEADER_BYTES * self.packets)


class LinkMeter:
    """Follows the counters of one incoming link from poll to poll."""

    def __init__(self, poll_interval_s: float) -> None:
        self.has_unlisted_flow = False  # whether some background has no entry of its own
        self.carried_packets = False
        self._shortest_s = SHORTEST_SAMPLE * poll_interval_s
        self._last: tuple[float, Any] | None = None
        self._entries: dict[int, tuple[int, int]] = {}

    def update(
        self,
        now: float,
        port: Any,
        entries: list[Any],
        capacity_mbps: float,
        transfers: int,
        wait_s: float,
    ) -> Load | None:
        """Take one poll's port stats and entries, and the least time that probes were queued.

        There is no load at the first poll or after a reset. Nor is there one if the poll is too
        early or the entries lag; the next then covers both.
        """
        self.has_unlisted_flow = self.carried_packets = False
        if port.rx_bytes == ALL_ONES:  # "not available"
            return None
        then, port_then = self._last or (now, port)
        arrived, grown = port.rx_bytes - port_then.rx_bytes, list(map(self._growth, entries))
        counted, span_s = _size(grown), _span_s(now - then, _age_s(port) - _age_s(port_then))
        lags = not counted and arrived > IDLE_BYTES and now - then < LAG_S
        if self._last and (lags or span_s < self._shortest_s):
            return None
        is_first, self._last = not self._last, (now, port)
        self._entries = {e.cookie: (e.byte_count, e.packet_count) for e in entries}
        if is_first or arrived < 0:
            return None
        if not counted and arrived <= IDLE_BYTES:  # our own probes
            arrived = 0

        others = [growth for growth in grown if growth.priority != rules.TRAINING_BYTES]
        background = _size(others)
        only_background = background == counted and (arrived <= 2 * counted or not counted)
        background_arrived = arrived if only_background else min(background, arrived)
        tcp_share = _size(growth for growth in others if growth.is_tcp) / (background or 1)
        mbps_per_byte = 8e-6 / span_s
        least = ACTIVE_SHARE * capacity_mbps / mbps_per_byte
        active = [growth.priority for growth in others if growth.payload > least]
        self.has_unlisted_flow = any(priority != rules.ONE_FLOW for priority in active)
        self.carried_packets = counted > 0
        is_bulk = sum(growth.payload for growth in grown) > max(counted / 2, MIN_BULK_BYTES)
        queued_bytes = wait_s * arrived / span_s
        return Load(
            now,
            span_s,
            total_mbps=arrived * mbps_per_byte,
            training_mbps=(arrived - background_arrived) * mbps_per_byte,
            tcp_mbps=background_arrived * tcp_share * mbps_per_byte,
            flows=len(active),
            transfers=transfers,
            is_queued=wait_s > MIN_QUEUE_S and (queued_bytes > MIN_QUEUE_BYTES or not is_bulk),
            is_bulk=is_bulk,
        )

    def _growth(self, entry: Any) -> _Growth:
        size, packets = self._entries.get(entry.cookie, (0, 0))
        if entry.byte_count < size:  # the entry was reset, and has counted from zero
            size = packets = 0
        is_tcp = entry.match.get("ip_proto") == TCP
        return _Growth(
            entry.priority, is_tcp, entry.byte_count - size, entry.packet_count - packets
        )


def _size(grown: Iterable[_Growth]) -> int:
    return sum(growth.size for growth in grown)


def _age_s(port: Any) -> float:
    return port.duration_sec + port.duration_nsec / 1e9


def _span_s(ours_s: float, switch_s: float) -> float:
    """The switch's own clock is free of the control channel's jitter, if it runs and is fine."""
    return switch_s if switch_s % 1 and 0 < switch_s < ours_s + 60 else ours_s
