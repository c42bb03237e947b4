"""Which ports are joined by a link, as shown by probes that cross it in both directions."""

import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from controller.core.links import Link, LinkStore
from controller.openflow import mtu, packets
from controller.openflow.queueing import PROBES_A_SAMPLE, QueueDetector, low_delay_s

log = logging.getLogger(__name__)

SETTLE_S = 0.5  # a new port is given this long to show a link before hosts are learnt on it
NEW_PORT_S = 10.0
PROBE_LIFE_S = 3.0
MAX_MISSES = 3
TUNNEL_MISSES = 10  # polls after which a tunnel between two connected gateways should be a link
MIN_SILENCE_S = 1.0

End = tuple[int, int]  # datapath id, port number


@dataclass(frozen=True)
class _Probe:
    source: End
    sent_s: float
    on_link: bool
    is_answer: bool = False
    is_extra: bool = False  # it watches a queue between polls, and gives no latency or loss
    mtu: int = 0  # its size, if it is padded to test the MTU


@dataclass
class _Port:
    up_s: float
    heard_s: float
    is_tunnel: bool
    mtu_search: mtu.MtuSearch  # this and `queue` are about the link that arrives here
    queue: QueueDetector = field(default_factory=QueueDetector)
    peer: End | None = None
    candidate: End | None = None  # a port whose probe arrived here, with none gone back yet
    misses: int = 0
    arrivals_s: deque[float] = field(default_factory=lambda: deque(maxlen=PROBES_A_SAMPLE))
    is_trunk: bool = False  # stays set while a link is silent, so that nothing is flooded into it
    is_settled: bool = False


class Topology:
    """Ports and links. It reports links and probe results to the link store.

    A probe holds only a random token, which is good once and for a short time. `version` changes
    whenever something changes that rules depend on.
    """

    def __init__(
        self,
        store: LinkStore,
        emit: Callable[[End, bytes], None],
        has_host: Callable[[End], bool],
        control_s: Callable[[int, int, float], float],
        hosts_mtu: int | None,
    ) -> None:
        self.version = 0
        self.links: dict[tuple[int, int], int] = {}  # (src, dst): port of src
        self._store, self._emit, self._hosts_mtu = store, emit, hosts_mtu
        self._avoided: tuple[int, set[Link]] = self.version, set()
        self._mtu_warnings: set[str] = set()
        self._has_host, self._control_s = has_host, control_s
        self._switches: dict[int, dict[int, _Port]] = {}
        self._probes: dict[bytes, _Probe] = {}
        self._unsettled: dict[End, _Port] = {}

    def port_up(self, end: End, is_tunnel: bool, now: float) -> None:
        """Add a port and probe it."""
        if self._port(end) is None:
            port = _Port(now, now, is_tunnel, mtu.MtuSearch(self._hosts_mtu))
            self._unsettled[end] = port
            self._switches.setdefault(end[0], {})[end[1]] = port
            self._probe(end, now)

    def port_down(self, end: End) -> None:
        """Remove a port and its link."""
        if self._port(end):
            self._cut(end, "its port or switch is down")
            del self._switches[end[0]][end[1]]
            self._unsettled.pop(end, None)
            self.version += 1

    def remove_switch(self, dpid: int) -> None:
        """Remove all the ports of a switch."""
        for number in list(self._switches.get(dpid, ())):
            self.port_down((dpid, number))
        self._switches.pop(dpid, None)

    def is_up(self, end: End) -> bool:
        """Whether the port is up, on a connected switch."""
        return self._port(end) is not None

    def is_trunk(self, end: End) -> bool:
        """Whether the port leads to another switch."""
        return (port := self._port(end)) is not None and port.is_trunk

    def is_edge(self, end: End) -> bool:
        """Whether the port may lead to hosts."""
        port = self._port(end)
        if port is None or port.is_trunk or port.is_tunnel:
            return False
        return port.is_settled or self._has_host(end)

    def trunks(self, dpid: int) -> list[int]:
        """A switch's ports that lead to other switches."""
        return [n for n, port in self._switches.get(dpid, {}).items() if port.is_trunk]

    def edges(self, dpid: int) -> list[int]:
        """A switch's ports that may lead to hosts."""
        return [n for n in self._switches.get(dpid, ()) if self.is_edge((dpid, n))]

    def link_into(self, end: End) -> tuple[int, int] | None:
        """The directed link in use that arrives at a port."""
        port = self._port(end)
        if port and port.peer and self.links.get((end[0], port.peer[0])) == end[1]:
            return port.peer[0], end[0]
        return None

    def graph(self) -> nx.Graph:
        """The links in use, in an order that does not depend on that of their discovery."""
        return nx.Graph(sorted(self.links.keys() - self.avoided()))

    def mtus(self) -> dict[Link, int | None]:
        """Each link's MTU, as far as it is known."""
        return {(a, b): self._switches[b][self.links[b, a]].mtu_search.mtu for a, b in self.links}

    def avoided(self) -> set[Link]:
        """The links that no route takes, since their MTU is too small and there is another way."""
        if self._avoided[0] != self.version:
            mtus = self.mtus()
            needed = self._hosts_mtu or mtu.needed_mtu(mtus)
            self._avoided = self.version, mtu.avoidable(mtus, needed)
            self._warn_of_mtus(mtus, needed)
        return self._avoided[1]

    def queue_into(self, end: End) -> QueueDetector:
        """The queue of the link that arrives at a port."""
        return self._switches[end[0]][end[1]].queue

    def probe_switch(self, dpid: int, now: float) -> None:
        """Probe each port that has no host, and give up links that have stayed silent."""
        for number, port in self._switches.get(dpid, {}).items():
            if port.peer and (far := self._port(port.peer)):
                far.misses += 1
                if far.misses > MAX_MISSES and now - far.heard_s > MIN_SILENCE_S:
                    self._cut((dpid, number), f"{MAX_MISSES} probes in a row were lost")
            elif port.is_tunnel and number in self._switches:  # It is numbered as its far end.
                port.misses += 1
                if port.misses == TUNNEL_MISSES:
                    log.warning(
                        "the tunnel from switch %d to %d does not work both ways: check both "
                        "sites' endpoints, and that their UDP port is open",
                        dpid,
                        number,
                    )
            if not self._has_host((dpid, number)):
                self._probe((dpid, number), now)

    def queued_ports(self, dpid: int) -> list[End]:
        """A switch's ports whose outgoing link has a queue, though it seems to have room."""
        return [
            end
            for end, link, far in self._leaving(dpid)
            if far.queue.is_queued and self._store.has_room(*link)
        ]

    def probe_queue(self, end: End, now: float) -> None:
        """Probe between two polls, to see whether a queue stands all the time."""
        self._probe(end, now, is_extra=True)

    def probe_mtus(self, dpid: int, now: float) -> None:
        """Send the padded probes that are due. A full queue would drop the large ones first."""
        for end, _, far in self._leaving(dpid):
            if not far.queue.is_queued:
                before = far.mtu_search.mtu
                for size in far.mtu_search.next_sizes():
                    self._probe(end, now, mtu=size)
                self.version += far.mtu_search.mtu != before

    def saw_traffic(self, end: End, now: float) -> None:
        """Note that a link delivers packets, so that a full queue is not taken for a failure."""
        if (port := self._port(end)) and port.peer:
            port.misses, port.heard_s = 0, now

    def receive(self, token: bytes, end: End, now: float) -> bool:
        """Take a probe that arrived at `end`, and say whether it was a credible one."""
        probe, here = self._probes.pop(token, None), self._port(end)
        if probe is None or here is None or now - probe.sent_s > PROBE_LIFE_S:
            return False
        there = self._port(probe.source)
        if there is None or probe.source[0] == end[0]:
            return False
        if here.peer != probe.source:
            # Only a port that has just appeared can show that our hosts were behind a switch.
            if here.peer or there.peer or (self._has_host(end) and not _is_new(probe, there, now)):
                return False
            here.candidate, here.heard_s = probe.source, now
            if there.candidate == end and now - there.heard_s <= PROBE_LIFE_S:
                self._join(probe.source, end)
            elif not probe.is_answer:
                self._probe(end, now, is_answer=True)
        self.saw_traffic(end, now)
        if link := self.link_into(end):
            self._measure(probe, link, here, now)
        return True

    def tick(self, now: float) -> None:
        """Count overdue probes as lost, and settle ports that have shown no link."""
        while self._probes:
            token, probe = next(iter(self._probes.items()))
            if now - probe.sent_s <= PROBE_LIFE_S:
                break
            del self._probes[token]
            if probe.on_link and not probe.mtu and (reverse := self.link_into(probe.source)):
                far, near = reverse
                self.queue_into((far, self.links[reverse])).add(None, now)
                if not probe.is_extra:
                    self._store.record_probe(near, far, None)
        for end, port in list(self._unsettled.items()):
            if now - port.up_s >= SETTLE_S:
                del self._unsettled[end]
                port.is_settled = True
                self.version += 1
                if not port.peer and not self._has_host(end):
                    self._probe(end, now)

    def _port(self, end: End) -> _Port | None:
        return self._switches.get(end[0], {}).get(end[1])

    def _leaving(self, dpid: int) -> Iterator[tuple[End, Link, _Port]]:
        """Each link in use that leaves a switch, between its near and its far port."""
        for number, port in self._switches.get(dpid, {}).items():
            if port.peer and (link := self.link_into(port.peer)):
                yield (dpid, number), link, self._switches[port.peer[0]][port.peer[1]]

    def _probe(self, end: End, now: float, **kind: Any) -> None:
        token = secrets.token_bytes(packets.TOKEN_BYTES)
        probe = self._probes[token] = _Probe(end, now, self.link_into(end) is not None, **kind)
        self._emit(end, packets.probe(token, probe.mtu))

    def _measure(self, probe: _Probe, link: Link, here: _Port, now: float) -> None:
        if probe.mtu:
            before = here.mtu_search.mtu
            here.mtu_search.arrived(probe.mtu)
            self.version += here.mtu_search.mtu != before
            return
        latency_s = max(0.0, now - probe.sent_s - self._control_s(*link, now))
        # A gateway's echoes may wait in the same queue as its probes, and so would hide it.
        here.queue.add(now - probe.sent_s if here.is_tunnel else latency_s, now)
        if not probe.is_extra:
            here.arrivals_s.append(latency_s)
            if len(here.arrivals_s) > 1:
                self._store.record_probe(*link, low_delay_s(here.arrivals_s))

    def _warn_of_mtus(self, mtus: dict[Link, int | None], needed: int) -> None:
        warnings = set()
        for (a, b), size in mtus.items():
            is_tunnel = self._switches[a][self.links[a, b]].is_tunnel
            usual = needed if is_tunnel or self._hosts_mtu else max(needed, mtu.ETHERNET_MTU)
            if size and size < usual:
                remedy = f"there is no way round it, so the hosts need an MTU of {size} or less"
                warnings.add(
                    f"the link from switch {a} to {b} carries packets of {size} bytes but not of "
                    f"{usual}: {'routing round it' if (a, b) in self._avoided[1] else remedy}"
                )
        for warning in sorted(warnings - self._mtu_warnings):
            log.warning(warning)
        self._mtu_warnings = warnings

    def _join(self, a: End, b: End) -> None:
        for near, far in ((a, b), (b, a)):
            port = self._switches[near[0]][near[1]]
            port.peer, port.candidate, port.misses, port.is_trunk = far, None, 0, True
        log.info("link up: switch %d port %d, switch %d port %d", *a, *b)
        self.version += 1
        if (a[0], b[0]) not in self.links:
            self._use(a, b)

    def _use(self, a: End, b: End) -> None:
        for near, far in ((a, b), (b, a)):
            self.links[near[0], far[0]] = near[1]
            self._store.add(near[0], far[0], self._switches[near[0]][near[1]].is_tunnel)

    def _cut(self, a: End, why: str) -> None:
        b = self._switches[a[0]][a[1]].peer
        if b is None:
            return
        log.warning("link down: switch %d port %d, switch %d port %d: %s", *a, *b, why)
        in_use = self.link_into(a) is not None
        self.version += 1
        for near, far in ((a, b), (b, a)):
            self._switches[near[0]][near[1]].peer = None
            if in_use:
                del self.links[near[0], far[0]]
                self._store.remove(near[0], far[0])
        for number, spare in self._switches[a[0]].items():
            if spare.peer and spare.peer[0] == b[0] and (a[0], b[0]) not in self.links:
                self._use((a[0], number), spare.peer)


def _is_new(probe: _Probe, source: _Port, now: float) -> bool:
    return not probe.is_answer and now - source.up_s < NEW_PORT_S
