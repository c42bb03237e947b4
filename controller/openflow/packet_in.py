"""Handles the hosts' frames that the switches could not place, and looks for silent hosts."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice

from controller.openflow import messages, packets, rules
from controller.openflow.hosts import Hosts
from controller.openflow.switch import Switch
from controller.openflow.topology import End, Topology

log = logging.getLogger(__name__)

ARP_MESSAGES_PER_TICK = 4_000
MAX_WANTED = 16_384


class HostFrames:
    """Learns senders and delivers their frames straight to edge ports, never over a link."""

    def __init__(
        self, switches: Mapping[int, Switch], topology: Topology, hosts: Hosts, per_s: int
    ) -> None:
        self.switch_macs: dict[End, str] = {}
        self._switches, self._topology, self._hosts, self._per_s = switches, topology, hosts, per_s
        self._second = 0
        self._taken: Counter[End] = Counter()
        self._floods = 0
        self._asked: set[str] = set()
        self._wanted: dict[str, None] = {}

    def allow(self, end: End, now: float) -> bool:
        """Count a packet against its port's allowance, and mute a port that passes it."""
        if int(now) != self._second:
            self._second, self._floods = int(now), 0
            self._taken.clear()
            self._asked.clear()
        self._taken[end] += 1
        if self._taken[end] == self._per_s + 1:
            log.warning("muting switch %d port %d: over %d packets a second", *end, self._per_s)
            self._switches[end[0]].send(rules.mute(end[1]).message)
        return self._taken[end] <= self._per_s

    def take(self, data: bytes, end: End, now: float) -> None:
        """Learn from a frame and pass it on."""
        frame = packets.read(data)
        if frame is None:
            return
        is_from_host = not self._topology.is_trunk(end)
        if is_from_host and not self._admit(frame, end, now):
            return
        if target := self._hosts.places.get(frame.dst):
            if target != end and self._topology.is_up(target):
                self._switches[target[0]].send(messages.packet_out((target[1],), data))
        elif is_from_host and frame.dst != packets.CONTROLLER_MAC and self._floods < self._per_s:
            self._floods += 1
            self._flood([data], end)
            if frame.dst_ip and frame.dst_ip not in self._asked and not packets.is_group(frame.dst):
                self._asked.add(frame.dst_ip)
                self.ask_for([frame.dst_ip])

    def ask_for(self, ips: Iterable[str]) -> None:
        """Have these addresses asked for on every edge port."""
        self._wanted.update(dict.fromkeys(islice(ips, MAX_WANTED - len(self._wanted))))

    def tick(self) -> None:
        """Ask for as many of the wanted addresses as one tick allows."""
        count = 1 + ARP_MESSAGES_PER_TICK // (1 + len(self._switches))
        if batch := list(islice(self._wanted, count)):
            for ip in batch:
                del self._wanted[ip]
            self._flood([packets.who_has(ip) for ip in batch], None)

    def _admit(self, frame: packets.Frame, end: End, now: float) -> bool:
        if self._hosts.places.get(frame.src) != end:
            # Only behind a bridge's own port does a host have the MAC address of a switch's port.
            is_switch = end[1] != messages.ofp.OFPP_LOCAL and frame.src in self.switch_macs.values()
            if is_switch or not self._topology.is_edge(end):
                return False
        return self._hosts.hear(frame.src, frame.src_ip, end, now)

    def _flood(self, frames: list[bytes], source: End | None) -> None:
        for dpid, switch in self._switches.items():
            if ports := tuple(n for n in self._topology.edges(dpid) if (dpid, n) != source):
                for frame in frames:
                    switch.send(messages.packet_out(ports, frame))
