"""Polls one switch, and feeds the load of its incoming links to the link store."""

from collections import defaultdict
from typing import Any

from controller.config import ControllerConfig
from controller.core.links import LinkStore
from controller.openflow import messages, packets, rules
from controller.openflow.counters import HEADER_BYTES, LinkMeter
from controller.openflow.switch import Switch
from controller.openflow.topology import Topology

POLL_PATIENCE_S = 5.0
SAMPLE_PACKETS = 16
MAX_FLOWS_PER_LINK = 32


class Monitor:
    """A switch is not polled while its last poll is open, unless that is long overdue.

    Where a link carries background that no per-flow entry accounts for, a few of its packets are
    sampled to make such entries. A steady network therefore costs no packet-ins but the probes.
    """

    def __init__(
        self,
        switch: Switch,
        topology: Topology,
        store: LinkStore,
        config: ControllerConfig,
        first_poll_s: float,
    ) -> None:
        self._switch, self._topology, self._store, self._config = switch, topology, store, config
        self._due_s = first_poll_s
        self._open_since_s: float | None = None
        self._port_bytes: tuple[float, dict[int, int]] | None = None
        self._entries: list[Any] | None = None
        self._meters: dict[int, LinkMeter] = {}
        self._sampled_port = 0
        self._samples_left = 0
        self._listed: set[int] = set()

    def tick(self, now: float) -> None:
        """Poll and probe, if it is time."""
        if now < self._due_s:
            return
        interval_s = self._config.poll_interval_s
        self._due_s += interval_s * (1 + (now - self._due_s) // interval_s)
        if self._open_since_s is not None and now - self._open_since_s < POLL_PATIENCE_S:
            return
        self._open_since_s, self._port_bytes, self._entries = now, None, None
        self._switch.abandon_requests()
        self._switch.ping(now)
        self._topology.probe_switch(self._switch.dpid, now)
        self._switch.ask(messages.PORT_STATS)
        self._switch.ask(messages.flow_stats(rules.COUNT))

    def take_ports(self, ports: list[Any], now: float) -> None:
        """Take the whole reply to the port stats request."""
        known = (port for port in ports if port.rx_bytes != messages.ALL_ONES)  # "not available"
        self._port_bytes = now, {port.port_no: port.rx_bytes for port in known}
        self._finish()

    def take_entries(self, entries: list[Any]) -> None:
        """Take the whole reply to the flow stats request."""
        self._entries = entries
        self._finish()

    def take_sample(self, port: int, data: bytes) -> None:
        """Give a sampled packet's flow an entry of its own."""
        if port != self._sampled_port or not self._samples_left:
            return
        self._samples_left -= 1
        if not self._samples_left:
            self._switch.send(messages.delete(rules.sample(port).cookie))
        frame = packets.read(data) if len(data) > HEADER_BYTES else None
        if frame and frame.src_ip and frame.dst_ip:
            rule = rules.one_flow(port, frame)
            if rule.cookie not in self._listed:
                self._listed.add(rule.cookie)
                self._switch.send(rule.message)

    def _finish(self) -> None:
        if self._port_bytes is None or self._entries is None:
            return
        self._open_since_s = None
        now, port_bytes = self._port_bytes
        by_port = defaultdict(list)
        for entry in self._entries:
            by_port[entry.match.get("in_port")].append(entry)
        meters, unlisted = {}, []
        for port in self._topology.trunks(self._switch.dpid):
            end = self._switch.dpid, port
            if (link := self._topology.link_into(end)) is None:
                continue
            meters[port] = self._meters.get(port) or LinkMeter(self._config.capacity_of(*link))
            if port not in port_bytes:
                continue
            if (sample := meters[port].update(now, port_bytes[port], by_port[port])) is None:
                continue
            self._store.record_counters(
                *link,
                now,
                sample.total_bytes,
                sample.training_bytes,
                sample.tcp_bytes,
                sample.flows,
            )
            if sample.carried_packets:
                self._topology.saw_traffic(end, now)
            if sample.has_unlisted_flow and sample.listed_flows < MAX_FLOWS_PER_LINK:
                unlisted.append(port)
        self._meters = meters
        if unlisted:
            self._listed = {entry.cookie for entry in self._entries}
            self._sample_next(unlisted)

    def _sample_next(self, ports: list[int]) -> None:
        """Sample one port a poll, taking them in turn."""
        if self._samples_left:
            self._switch.send(messages.delete(rules.sample(self._sampled_port).cookie))
            self._switch.send(messages.BARRIER)
        self._sampled_port = min(ports, key=lambda port: (port <= self._sampled_port, port))
        self._samples_left = SAMPLE_PACKETS
        self._switch.send(rules.sample(self._sampled_port).message)
