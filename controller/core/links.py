"""The link store: what counters and probes say about each direction of each link."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass

from controller.config import ControllerConfig
from controller.core.capacity import TOLERANCE, CapacityEstimator
from sdn_protocol.messages import MAX_MBPS, MIN_MBPS, LinkState

log = logging.getLogger(__name__)

Link = tuple[int, int]
Window = tuple[float, ...]

WEIGHTS = (1, 3, 9)
MAX_LATENCY_S = 30.0
# A rate this many times the capacity is taken for a broken counter, unless it comes twice.
OUTLIER_FACTOR = 20.0
# Above this share of a link, the training itself fills the queue and slows background TCP.
TRAINING_SHARE = 0.1
# Probes are ignored for this many polls after that, since a loss is reported some time later.
IGNORED_POLLS = 2
# What was measured before the training took a link is kept for this long at most.
MAX_HOLD_S = 120.0
# Background TCP that has sent less than it could have for this long has ended or slowed down.
RELEASE_S = 4.0
# It could have sent more if the link is less full than this, or if it got less than this part of
# a training transfer's rate.
FULL_SHARE, FAIR_SHARE = 0.7, 0.5


@dataclass(frozen=True, slots=True)
class Load:
    """The mean rates on a link over the `span_s` up to `at_s`."""

    at_s: float
    span_s: float
    total_mbps: float
    training_mbps: float = 0.0
    tcp_mbps: float = 0.0  # of the background
    flows: int = 0  # of the background
    transfers: int = 1  # at most this many make up `training_mbps`
    is_queued: bool = False  # whether packets had to wait throughout
    is_bulk: bool = True  # false for acknowledgements and other small packets


def smoothed(window: Window) -> float:
    """The average of up to three samples, weighing oldest to newest 1:3:9; 0 with none."""
    if not window:
        return 0.0
    weights = WEIGHTS[-len(window) :]
    return sum(w * sample for w, sample in zip(weights, window, strict=True)) / sum(weights)


def _pushed(window: Window, sample: float) -> Window:
    return (*window[1 - len(WEIGHTS) :], sample)


@dataclass(slots=True)
class _Record:
    capacity: CapacityEstimator
    load: Load = Load(0.0, 0.0, 0.0)
    had_outlier: bool = False
    other_mbps: Window = ()  # background that is not TCP
    tcp_mbps: Window = ()
    latency_ms: Window = ()
    loss: Window = ()
    least_latency_ms: float = math.inf
    ignored_polls: int = 0  # while above 0, probes would measure the training's own queue
    # Latency, loss and background at the last poll without training.
    before_training: tuple[Window, Window, float] = ((), (), 0.0)
    training_for_s: float = 0.0
    tcp_held_for_s: float = 0.0
    tcp_slack_for_s: float = 0.0

    def add_load(self, load: Load) -> None:
        capacity_mbps = self.capacity.mbps
        background_mbps = min(max(load.total_mbps - load.training_mbps, 0.0), capacity_mbps)
        tcp_mbps = min(load.tcp_mbps, background_mbps)
        other_mbps = background_mbps - tcp_mbps
        if load.training_mbps <= TRAINING_SHARE * capacity_mbps:
            self.ignored_polls = max(self.ignored_polls - 1, 0)
            self.before_training = self.latency_ms, self.loss, background_mbps
            self.training_for_s = self.tcp_held_for_s = self.tcp_slack_for_s = 0.0
        else:
            # This interval shows what the training left of the link, not what it will find there.
            tcp_mbps = self._tcp_demand_mbps(load, tcp_mbps)
            self._hold_probes(load, other_mbps + tcp_mbps)
        self.other_mbps = _pushed(self.other_mbps, other_mbps)
        self.tcp_mbps = _pushed(self.tcp_mbps, tcp_mbps)

    def _tcp_demand_mbps(self, load: Load, tcp_mbps: float) -> float:
        """TCP's earlier rate, for as long as the training can be the cause of a lower one."""
        earlier_mbps = self.tcp_mbps[-1] if self.tcp_mbps else 0.0
        is_slowed = (
            load.total_mbps >= FULL_SHARE * self.capacity.mbps
            and tcp_mbps >= FAIR_SHARE * load.training_mbps / max(load.transfers, 1)
        )
        self.tcp_held_for_s += load.span_s
        self.tcp_slack_for_s = 0.0 if is_slowed else self.tcp_slack_for_s + load.span_s
        if (
            tcp_mbps < earlier_mbps
            and self.tcp_held_for_s < MAX_HOLD_S
            and self.tcp_slack_for_s < RELEASE_S
        ):
            return earlier_mbps
        self.tcp_held_for_s = self.tcp_slack_for_s = 0.0
        return tcp_mbps

    def _hold_probes(self, load: Load, background_mbps: float) -> None:
        """Keep the latency and loss from before the training, while their cause is still there."""
        latency_ms, loss, earlier_mbps = self.before_training
        if latency_ms and background_mbps < earlier_mbps / 2:
            latency_ms, loss = (self.least_latency_ms,), ()
            self.before_training = latency_ms, loss, background_mbps
        self.training_for_s += load.span_s
        self.ignored_polls = IGNORED_POLLS if self.training_for_s < MAX_HOLD_S else 0
        if latency_ms and self.ignored_polls:
            self.latency_ms, self.loss = latency_ms, loss

    def state(self, src: int, dst: int, is_tunnel: bool) -> LinkState:
        capacity_mbps = self.capacity.mbps
        other_mbps = min(smoothed(self.other_mbps), capacity_mbps)
        used_mbps = min(other_mbps + smoothed(self.tcp_mbps), capacity_mbps)
        return LinkState(
            src=src,
            dst=dst,
            capacity_mbps=capacity_mbps,
            used_mbps=round(used_mbps, 6),
            tcp_mbps=round(used_mbps - other_mbps, 6),
            latency_ms=round(smoothed(self.latency_ms), 6),
            loss=smoothed(self.loss),
            flows=self.load.flows,
            tunnel=is_tunnel,
        )


class LinkStore:
    """Holds the last three samples of each directed link. Samples of unknown links are ignored."""

    def __init__(self, config: ControllerConfig) -> None:
        self._config = config
        self._records: dict[Link, _Record] = {}
        self._tunnels: set[Link] = set()
        self._unstated_mbps = config.capacity_mbps  # the guess where the config states nothing
        self._now = -math.inf

    def add(self, src: int, dst: int, is_tunnel: bool = False) -> None:
        """Start keeping a link; one that is already kept keeps its samples."""
        if (src, dst) not in self._records:
            self._records[src, dst] = _Record(CapacityEstimator(self._guess_mbps(src, dst)))
            if is_tunnel:
                self._tunnels.add((src, dst))

    def remove(self, src: int, dst: int) -> None:
        """Forget a link, if it is kept."""
        self._records.pop((src, dst), None)
        self._tunnels.discard((src, dst))

    def capacity_mbps(self, src: int, dst: int) -> float:
        """A kept link's present capacity."""
        return self._records[src, dst].capacity.mbps

    def has_room(self, src: int, dst: int) -> bool:
        """Whether a kept link's last load was clearly below its capacity."""
        record = self._records[src, dst]
        return TOLERANCE * record.load.total_mbps < record.capacity.mbps

    def record_load(self, src: int, dst: int, load: Load) -> None:
        """Take one poll's rates. Impossible ones, and a lone outlier, are dropped."""
        record = self._records.get((src, dst))
        rates = load.total_mbps, load.training_mbps, load.tcp_mbps
        if record is None or not all(0 <= rate <= MAX_MBPS for rate in rates):
            return
        is_outlier = max(rates) > OUTLIER_FACTOR * record.capacity.mbps
        was_outlier, record.had_outlier = record.had_outlier, is_outlier
        if is_outlier and not was_outlier:
            return
        self._now, record.load = max(self._now, load.at_s), load
        self._learn_capacity(src, dst, load)
        record.add_load(load)

    def record_probe(self, src: int, dst: int, latency_s: float | None) -> None:
        """Take one probe's one-way latency, or None for a probe that was lost."""
        record = self._records.get((src, dst))
        if record is None or (record.ignored_polls and record.latency_ms):
            return
        record.loss = _pushed(record.loss, float(latency_s is None))
        if latency_s is not None and abs(latency_s) <= MAX_LATENCY_S:
            record.latency_ms = _pushed(record.latency_ms, max(latency_s, 0.0) * 1e3)
            record.least_latency_ms = min(record.least_latency_ms, record.latency_ms[-1])

    def links(self) -> list[LinkState]:
        """Every link's present state, in order of its ends."""
        for record in self._records.values():
            record.capacity.expire(self._now)
        return [self._records[x].state(*x, x in self._tunnels) for x in sorted(self._records)]

    def _guess_mbps(self, src: int, dst: int) -> float:
        config = self._config
        return config.capacity_of(src, dst) if config.states(src, dst) else self._unstated_mbps

    def _learn_capacity(self, src: int, dst: int, load: Load) -> None:
        capacity = self._records[src, dst].capacity
        before_mbps, rate_mbps = capacity.mbps, load.total_mbps
        is_greedy = load.is_bulk and load.training_mbps >= max(TRAINING_SHARE * rate_mbps, MIN_MBPS)
        if is_greedy and load.is_queued and rate_mbps < before_mbps and (src, dst) in self._tunnels:
            rate_mbps = min(self._through_queue_mbps(src, dst), before_mbps)
        capacity.update(load.at_s, load.span_s, rate_mbps, load.is_queued, is_greedy)
        if capacity.mbps == before_mbps:
            return
        message = "the link from switch %d to %d carries %.3g Mbit/s, not %.3g"
        log.info(message, src, dst, capacity.mbps, before_mbps)
        if capacity.mbps > capacity.guess_mbps and not self._config.states(src, dst):
            # The default is too low here. A guess above the best rate gets the other links tried.
            self._unstated_mbps, capacity.learnt_mbps = min(2 * capacity.mbps, MAX_MBPS), None
            for link, record in self._records.items():
                record.capacity.guess_mbps = self._guess_mbps(*link)

    def _through_queue_mbps(self, src: int, dst: int) -> float:
        """The most that may have passed the queue which a tunnel's probes have met.

        A gateway's probes reach the controller over the same routes as its tunnels. So the queue
        may be that of the other direction, or that of the access link of any site whose outgoing
        or incoming tunnels are all queued.
        """
        pair_mbps = 0.0
        site_mbps: dict[int, float] = defaultdict(float)
        unqueued_from, unqueued_to = set(), set()
        for link in self._tunnels:
            load = self._records[link].load
            pair_mbps += load.total_mbps if link in ((src, dst), (dst, src)) else 0.0
            for site in link:
                site_mbps[site] += load.total_mbps
            if not load.is_queued:
                unqueued_from.add(link[0])
                unqueued_to.add(link[1])
        unqueued = unqueued_from & unqueued_to
        return max([pair_mbps, *(mbps for n, mbps in site_mbps.items() if n not in unqueued)])
