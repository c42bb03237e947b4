"""All the switches as one network: takes their messages, and keeps their rules right."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

from controller.config import ControllerConfig
from controller.core.links import Link, LinkStore
from controller.openflow import forwarding, messages, packets, rules
from controller.openflow.forwarding import Pair, Path
from controller.openflow.hosts import Hosts
from controller.openflow.messages import Rule, ofp, parser
from controller.openflow.monitor import Monitor
from controller.openflow.outages import OutageDetector
from controller.openflow.packet_in import HostFrames
from controller.openflow.switch import Outbox, Switch
from controller.openflow.topology import End, Topology
from sdn_protocol.messages import MAX_SWITCHES, TUNNEL_PORT_PREFIX, Snapshot

log = logging.getLogger(__name__)

RETRY_S = 5.0
_GOLDEN = (math.sqrt(5) - 1) / 2  # spreads any number of polls evenly over the interval


class Fabric:
    """The live network.

    `routes` are the wanted training paths; one that the network cannot carry has no rules, so its
    traffic goes the ordinary way. While `frozen`, the switches keep the rules that they have.
    `on_join` is told of each switch that is ready: its id, and whether it held rules of ours.
    """

    def __init__(
        self, config: ControllerConfig, on_join: Callable[[int, bool, float], None]
    ) -> None:
        self.switches: dict[int, Switch] = {}
        self.routes: dict[Pair, Path] = {}
        self.frozen = False
        self.counts: Counter[str] = Counter()
        self._config, self._on_join = config, on_join
        self._store = LinkStore(config)
        self.outages = OutageDetector(config.poll_interval_s)
        self.hosts = Hosts(self._emit)
        self.topology = Topology(
            self._store, self._emit, self.hosts.has_address, self._control_s, config.mtu
        )
        self.host_frames = HostFrames(
            self.switches, self.topology, self.hosts, config.packet_in_per_s
        )
        self._outbox: Outbox = defaultdict(list)
        self._joining: dict[int, tuple[Switch, dict[int, Any]]] = {}
        self._monitors: dict[int, Monitor] = {}
        self._spare: dict[Pair, Path] = {}  # during a change: first the new paths, then the old
        self._transfers: Counter[Link] = Counter()  # how many of the routes cross each link
        self._applied = self.version
        self._resend_s = math.inf

    @property
    def version(self) -> tuple[int, int]:
        """Changes whenever the links or the hosts do."""
        return self.topology.version, self.hosts.version

    def drain(self) -> dict[int, bytes]:
        """Hand over what is to be sent to each switch."""
        batches = {dpid: b"".join(messages) for dpid, messages in self._outbox.items()}
        self._outbox.clear()
        return batches

    def snapshot(self) -> Snapshot:
        """The usable links, and the hosts on connected switches."""
        places = {ip: self.hosts.places[mac] for ip, mac in self.hosts.macs.items()}
        hosts = {ip: end[0] for ip, end in places.items() if self.topology.is_up(end)}
        avoided = self.topology.avoided()
        links = [link for link in self._store.links() if (link.src, link.dst) not in avoided]
        return Snapshot(links=links, hosts=hosts)

    def connect(self, dpid: int, ports: Iterable[Any]) -> None:
        """Take a new connection, and start by reading the rules that the switch has."""
        self.disconnect(dpid)
        if len(self.switches) + len(self._joining) >= MAX_SWITCHES:
            log.error("ignoring switch %d: the limit is %d switches", dpid, MAX_SWITCHES)
            return
        switch = Switch(dpid, self._outbox)
        self._joining[dpid] = switch, {port.port_no: port for port in ports}
        switch.ask(messages.flow_stats(ofp.OFPTT_ALL))

    def disconnect(self, dpid: int) -> None:
        """Route around a switch that has gone."""
        self._joining.pop(dpid, None)
        self._outbox.pop(dpid, None)
        if dpid in self.switches:
            log.warning("switch %d has gone", dpid)
            self.topology.remove_switch(dpid)
            del self.switches[dpid], self._monitors[dpid]
            macs = self.host_frames.switch_macs
            self.host_frames.switch_macs = {end: mac for end, mac in macs.items() if end[0] != dpid}

    def receive(self, dpid: int, message: Any, now: float) -> None:
        """Take one parsed message from a switch."""
        if dpid in self._joining:
            self._receive_while_joining(dpid, message, now)
        if (switch := self.switches.get(dpid)) is None:
            return
        self.outages.hear(dpid, now)
        match message:
            case parser.OFPPacketIn():
                self._packet_in(dpid, message, now)
            case parser.OFPPortStatsReply() if (ports := switch.gather(message)) is not None:
                self._monitors[dpid].take_ports(ports, now)
            case parser.OFPFlowStatsReply() if (entries := switch.gather(message)) is not None:
                self._monitors[dpid].take_entries(entries)
            case parser.OFPBarrierReply():
                switch.barrier_passed(message.xid)
            case parser.OFPEchoReply():
                switch.pong(message.xid, now)
            case parser.OFPPortStatus():
                self._set_port(dpid, message.desc, message.reason != ofp.OFPPR_DELETE, now)
            case parser.OFPFlowRemoved():
                switch.removed(message.cookie)
            case parser.OFPErrorMsg():
                self._error(switch, message, now)

    def tick(self, now: float) -> None:
        """Do what is due. Call it many times in a poll interval."""
        self.topology.tick(now)
        if self.switches and not self.frozen and not self.outages.is_quiet(now):
            self.hosts.tick(now)  # in an outage no host could answer for its address
        self.host_frames.tick()
        self.refresh(now)
        for monitor in self._monitors.values():
            monitor.tick(now)

    def ping_all(self) -> None:
        """Send every switch an echo request."""
        for switch in self.switches.values():
            switch.send(messages.ECHO)

    def refresh(self, now: float) -> None:
        """Bring the rules up to date with any change in the network."""
        if self.frozen or (self._applied == self.version and now < self._resend_s):
            return
        self.hosts.forget_where(lambda _, end: self.topology.is_trunk(end))
        self._applied, self._resend_s = self.version, math.inf
        ordinary = forwarding.ordinary_rules(self.switches, self.topology, self.hosts)
        for dpid, switch in self.switches.items():
            switch.put("fixed", rules.FIXED)
            switch.put("ordinary", ordinary[dpid])
        self._put_paths()
        for switch in self.switches.values():
            switch.sweep()

    def prepare_paths(self, routes: Mapping[Pair, Path]) -> None:
        """Step 1 of a change: add the rules of new paths that no packet can reach yet."""
        self._spare = _differing(routes, self.routes)
        if self._spare:
            self._put_paths()

    def switch_paths(self, routes: Mapping[Pair, Path]) -> None:
        """Step 2: turn the traffic onto the new paths, leaving the old ones whole."""
        old = dict(self.routes)
        self.routes.update(routes)
        self._spare = _differing(old, self.routes)
        self._put_paths()

    def finish_paths(self) -> None:
        """Step 3: delete the rules that no route needs."""
        self._spare = {}
        self._put_paths()

    def lacking(self, pair: Pair, path: Path) -> set[int] | None:
        """The switches that have not confirmed their rule of a path; None if the path is broken."""
        hops = forwarding.path_rules(pair, path, self.topology, self.hosts)
        if hops is None:
            return None
        return {dpid for dpid, rule in hops if not self.switches[dpid].holds("paths", rule)}

    def _put_paths(self) -> None:
        self._transfers.clear()
        self._transfers.update(link for path in self.routes.values() for link in pairwise(path))
        used, spare = self._rules_of(self.routes), self._rules_of(self._spare, skip=1)
        for dpid, switch in self.switches.items():
            switch.put("paths", _overlay(used.get(dpid, []), spare.get(dpid, [])))

    def _rules_of(self, routes: Mapping[Pair, Path], skip: int = 0) -> dict[int, list[Rule]]:
        wanted = defaultdict(list)
        for pair, path in routes.items():
            hops = forwarding.path_rules(pair, path, self.topology, self.hosts) or []
            for dpid, rule in hops[skip:]:
                wanted[dpid].append(rule)
        return wanted

    def _emit(self, end: End, frame: bytes) -> None:
        if switch := self.switches.get(end[0]):
            switch.send(messages.packet_out((end[1],), frame))

    def _control_s(self, src: int, dst: int, now: float) -> float:
        """The part of a probe's time that was spent off the link.

        An echo leaves with the probe, and meets the same stalls of the sender and the controller.
        """
        sender = self.switches[src]
        return sender.round_trip_s(now) - sender.delay_s + self.switches[dst].delay_s

    def _receive_while_joining(self, dpid: int, message: Any, now: float) -> None:
        switch, ports = self._joining[dpid]
        match message:
            case parser.OFPPortStatus() if message.reason == ofp.OFPPR_DELETE:
                ports.pop(message.desc.port_no, None)
            case parser.OFPPortStatus():
                ports[message.desc.port_no] = message.desc
            case parser.OFPFlowStatsReply() if (entries := switch.gather(message)) is not None:
                del self._joining[dpid]
                switch.leftovers = {entry.cookie for entry in entries}
                self._join(switch, ports.values(), now)
            case parser.OFPErrorMsg():
                self._name_lack(dpid, "flow statistics", message)

    def _join(self, switch: Switch, ports: Iterable[Any], now: float) -> None:
        dpid = switch.dpid
        log.info("switch %d connected, holding %d rules", dpid, len(switch.leftovers))
        has_our_rules = any(map(messages.is_ours, switch.leftovers))
        if not has_our_rules:
            # It may be cabled anew. If no other is left, so may all be, as when Mininet restarts.
            self.hosts.forget_where(lambda _, end: end[0] == dpid or not self.switches)
        self._on_join(dpid, has_our_rules, now)
        self.switches[dpid] = switch
        phase = 1 - (self.counts["switch_connections"] * _GOLDEN) % 1
        self.counts["switch_connections"] += 1
        interval_s = self._config.poll_interval_s
        self._monitors[dpid] = Monitor(
            switch,
            self.topology,
            self._store,
            self._transfers,
            interval_s,
            now + phase * interval_s,
        )
        if not has_our_rules:
            switch.try_features(rules.TRIALS)
        switch.put("fixed", rules.FIXED)
        switch.ping(now)
        for port in ports:
            self._set_port(dpid, port, True, now)
        self.hosts.forget_where(lambda _, end: end[0] == dpid and not self.topology.is_up(end))
        self._resend_s = now

    def _set_port(self, dpid: int, port: Any, exists: bool, now: float) -> None:
        if port.port_no > ofp.OFPP_MAX and port.port_no != ofp.OFPP_LOCAL:
            return
        end = dpid, port.port_no
        if exists and not (port.state & ofp.OFPPS_LINK_DOWN or port.config & ofp.OFPPC_PORT_DOWN):
            self.host_frames.switch_macs[end] = port.hw_addr
            self.topology.port_up(end, port.name.startswith(TUNNEL_PORT_PREFIX.encode()), now)
        else:
            self.host_frames.switch_macs.pop(end, None)
            self.topology.port_down(end)
            self.hosts.forget_where(lambda _, place: place == end)

    def _packet_in(self, dpid: int, message: Any, now: float) -> None:
        end, data = (dpid, message.match.get("in_port")), bytes(message.data)
        self.counts["packet_ins"] += 1
        if not self.topology.is_up(end):
            return
        token = packets.probe_token(data)
        if token and self.topology.receive(token, end, now):
            return
        if not self.host_frames.allow(end, now):
            self.counts["packet_ins_dropped"] += 1
        elif token is None:
            self.host_frames.take(data, end, now)
        else:
            self.counts["probes_rejected"] += 1

    def _error(self, switch: Switch, error: Any, now: float) -> None:
        self.counts["switch_errors"] += 1
        if feature := switch.failed_trial(error.xid):
            self._name_lack(switch.dpid, feature, error)
        elif switch.refused(error.xid):
            log.warning("switch %d refused a rule: %s", switch.dpid, messages.error_name(error))
            self._resend_s = min(self._resend_s, now + RETRY_S)

    def _name_lack(self, dpid: int, feature: str, error: Any) -> None:
        message = "switch %d lacks %s: it answered %s. Only Open vSwitch is tested"
        log.error(message, dpid, feature, messages.error_name(error))


def _differing(routes: Mapping[Pair, Path], others: Mapping[Pair, Path]) -> dict[Pair, Path]:
    return {pair: path for pair, path in routes.items() if others.get(pair) != path}


def _overlay(top: list[Rule], bottom: list[Rule]) -> list[Rule]:
    """All of `top`, and those of `bottom` that would not replace one of them."""
    taken = {rule.slot for rule in top}
    return top + [rule for rule in bottom if rule.slot not in taken]
