"""Polls one switch, and feeds the load of its incoming links to the link store."""

import random
from collections import Counter, defaultdict
from typing import Any

from controller.core.capacity import PROBES_A_POLL
from controller.core.links import Link, LinkStore
from controller.openflow import messages, rules
from controller.openflow.counters import LinkMeter
from controller.openflow.switch import Switch
from controller.openflow.topology import Topology

POLL_TIMEOUT_S = 5.0
# A link that is queued though it seems to have room is probed between polls too. With fewer probes
# than this, a stall of the controller could look like a queue that stood all the time.
MIN_QUEUE_PROBES = 4
MIN_PROBE_GAP_S = 0.15


class Monitor:
    """A switch is not polled while its last poll is open, unless that is long overdue.

    Where a link carries background that no per-flow entry accounts for, the switch is asked to
    note the headers that pass. The next poll reads them, and each flow gets an entry.
    `transfers` counts the training paths on each link.
    """

    def __init__(
        self,
        switch: Switch,
        topology: Topology,
        store: LinkStore,
        transfers: Counter[Link],
        interval_s: float,
        first_poll_s: float,
    ) -> None:
        self._switch, self._topology, self._store = switch, topology, store
        self._transfers, self._interval_s = transfers, interval_s
        self._min_probes = min(MIN_QUEUE_PROBES, int(interval_s / MIN_PROBE_GAP_S))
        self._due_s = self._queue_probe_s = first_poll_s
        self._open_since_s: float | None = None
        self._ports: tuple[float, dict[int, Any]] | None = None
        self._entries: list[Any] | None = None
        self._meters: dict[int, LinkMeter] = {}
        self._sampled_port = 0
        self._random = random.Random(switch.dpid)

    def tick(self, now: float) -> None:
        """Poll and probe, if it is time."""
        if now < min(self._due_s, self._queue_probe_s):
            return
        # Even gaps could keep step with a sender's bursts.
        gap_s = self._random.uniform(0.3, 1.4) * self._interval_s / PROBES_A_POLL
        self._queue_probe_s = now + gap_s
        if now < self._due_s:
            for end in self._topology.queued_ports(self._switch.dpid):
                if not self._switch.is_pinged:
                    self._switch.ping(now)
                self._topology.probe_queue(end, now)
            return
        self._due_s += self._interval_s * (1 + (now - self._due_s) // self._interval_s)
        if self._open_since_s is not None and now - self._open_since_s < POLL_TIMEOUT_S:
            return
        self._open_since_s, self._ports, self._entries = now, None, None
        self._switch.abandon_requests()
        self._switch.ping(now)
        self._topology.probe_switch(self._switch.dpid, now)
        self._switch.ask(messages.PORT_STATS)
        self._switch.ask(messages.flow_stats(rules.COUNT))
        self._topology.probe_mtus(self._switch.dpid, now)  # last, as they are slow to send

    def take_ports(self, ports: list[Any], now: float) -> None:
        """Take the whole reply to the port stats request."""
        self._ports = now, {port.port_no: port for port in ports}
        self._finish()

    def take_entries(self, entries: list[Any]) -> None:
        """Take the whole reply to the flow stats request."""
        self._entries = entries
        self._finish()

    def _finish(self) -> None:
        if self._ports is None or self._entries is None:
            return
        self._open_since_s = None
        now, ports = self._ports
        counters: dict[int, list[Any]] = defaultdict(list)
        samples: dict[int, list[Any]] = defaultdict(list)
        for entry in self._entries:
            kind = samples if entry.priority == rules.SAMPLED else counters
            kind[entry.match.get("in_port")].append(entry)
        meters, unlisted = {}, []
        for port in self._topology.trunks(self._switch.dpid):
            end = self._switch.dpid, port
            if (link := self._topology.link_into(end)) is None or port not in ports:
                continue
            meter = meters[port] = self._meters.get(port) or LinkMeter(self._interval_s)
            min_probes = self._min_probes if self._store.has_room(*link) else 0
            if load := meter.update(
                now,
                ports[port],
                counters[port],
                self._store.capacity_mbps(*link),
                self._transfers[link],
                self._topology.queue_into(end).end_interval(min_probes),
            ):
                self._store.record_load(*link, load)
            if meter.carried_packets:
                self._topology.saw_traffic(end, now)
            if samples[port]:
                self._list_flows(port, samples[port], counters[port])
            elif meter.has_unlisted_flow and _room(counters[port]):
                unlisted.append(port)
        self._meters = meters
        if unlisted and rules.SAMPLING not in self._switch.lacks:
            # One port a poll, taking them in turn.
            self._sampled_port = min(unlisted, key=lambda n: (n <= self._sampled_port, n))
            for rule in rules.sample(self._sampled_port):
                self._switch.send(rule.message)

    def _list_flows(self, port: int, samples: list[Any], counters: list[Any]) -> None:
        """Give each sampled flow an entry of its own."""
        listed = {entry.cookie for entry in counters}
        wanted = (rules.one_flow(port, sample.match) for sample in samples)
        for rule in [rule for rule in wanted if rule.cookie not in listed][: _room(counters)]:
            self._switch.send(rule.message)
        for cookie in {sample.cookie for sample in samples}:
            self._switch.send(messages.delete(cookie))


def _room(counters: list[Any]) -> int:
    listed = sum(entry.priority == rules.ONE_FLOW for entry in counters)
    return max(rules.MAX_FLOWS_PER_LINK - listed, 0)
