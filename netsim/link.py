"""One direction of a simulated link, with the counters that its switch would keep."""

import math
from dataclasses import dataclass, field

from controller.core.links import LinkStore, Load
from controller.core.sharing import LEAST_SHARE, LOCAL_MBPS, Pipe
from mininet_topos.topology import Host

# Probes meet a queue throughout a poll in which a link is this full.
QUEUED_SHARE = 0.95
# A queue in which each TCP flow holds w packets drops (DROP_WINDOW / w) ** 2 of what arrives, up
# to the share at which the flows time out instead. Both figures are fitted to cubic on Mininet.
DROP_WINDOW = 1.6
MOST_DROPS = 0.08


def drop_share(capacity_mbps: float, udp_mbps: float, transfers: int, queue_packets: int) -> float:
    """The share of its packets that UDP loses in a queue that `transfers` keep full.

    TCP gets the rate t = free + udp * drops, and t / capacity of the queue's packets. That makes
    a cubic equation in t, with one real root.
    """
    free_mbps = max(capacity_mbps - udp_mbps, LEAST_SHARE * capacity_mbps)
    push_mbps = DROP_WINDOW * transfers * capacity_mbps / queue_packets
    bend = math.acosh(1 + 13.5 * udp_mbps * push_mbps**2 / free_mbps**3)
    tcp_mbps = free_mbps / 3 * (1 + 2 * math.cosh(bend / 3))
    return min((push_mbps / tcp_mbps) ** 2, MOST_DROPS)


@dataclass(slots=True)
class SimLink:
    """A shaped link with one rate-capped background flow, which gives way if it is `tcp`.

    With a `catch_up_s`, the flow tries to send within that time what it was kept from sending.
    """

    src: int
    dst: int
    capacity_mbps: float
    latency_s: float
    queue_packets: int
    tcp: bool
    read_s: float
    catch_up_s: float | None = None
    backlog_mbit: float = 0.0
    transfers: int = 0
    training_mbit: float = 0.0  # since `read_s`
    _rate_mbps: float = 0.0
    _surplus_mbit: float = 0.0  # offered since `read_s`, beyond `_rate_mbps` all the while
    _extra_room_mbit: float = 0.0  # since `read_s`, beyond `capacity_mbps` all the while

    def pipe(self) -> Pipe:
        """The link as a transfer meets it now."""
        if self.tcp:
            extra_mbps = self.backlog_mbit / self.catch_up_s if self.catch_up_s else 0.0
            return Pipe.loaded(self.capacity_mbps, 0.0, self._rate_mbps + extra_mbps, flows=1)
        drops = drop_share(self.capacity_mbps, self._rate_mbps, self.transfers, self.queue_packets)
        return Pipe.loaded(self.capacity_mbps, self._rate_mbps * (1 - drops), 0.0, flows=1)

    def offer(self, rate_mbps: float, now: float) -> None:
        """Change the rate at which the background tries to send."""
        self._surplus_mbit += (self._rate_mbps - rate_mbps) * (now - self.read_s)
        self._rate_mbps, self.backlog_mbit = rate_mbps, 0.0

    def resize(self, capacity_mbps: float, now: float) -> None:
        """Change the link's capacity."""
        self._extra_room_mbit += (self.capacity_mbps - capacity_mbps) * (now - self.read_s)
        self.capacity_mbps = capacity_mbps

    def read_into(self, store: LinkStore, now: float) -> None:
        """Give the link store what one probe and one poll at `now` would."""
        span_s = now - self.read_s
        if span_s < 1e-6:
            return
        training_mbps = self.training_mbit / span_s
        capacity_mbps = self.capacity_mbps + self._extra_room_mbit / span_s
        offered_mbps = self._rate_mbps + (self._surplus_mbit + self.backlog_mbit) / span_s
        background_mbps = max(min(offered_mbps, capacity_mbps - training_mbps), 0.0)
        total_mbps = training_mbps + background_mbps
        if self.catch_up_s:
            self.backlog_mbit = max(offered_mbps - background_mbps, 0.0) * span_s
        self.read_s = now
        self.training_mbit = self._surplus_mbit = self._extra_room_mbit = 0.0
        store.record_probe(self.src, self.dst, self.latency_s)
        load = Load(
            now,
            span_s,
            total_mbps,
            training_mbps,
            tcp_mbps=background_mbps if self.tcp else 0.0,
            flows=int(self._rate_mbps > 0),
            transfers=self.transfers,
            is_queued=total_mbps >= QUEUED_SHARE * capacity_mbps,
        )
        store.record_load(self.src, self.dst, load)


@dataclass(slots=True)
class Transfer:
    src: Host
    dst: Host
    left_mbit: float  # when it was last counted
    weight: float
    start_s: float
    links: list[int] = field(default_factory=list)
    stalled: bool = False  # for want of a path
    rtt_s: float = 0.0
    alone_mbps: float = LOCAL_MBPS
