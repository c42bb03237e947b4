"""A model of OpenFlow switches that obeys the controller's bytes and traces packets.

It knows the OpenFlow pipeline and nothing of our rules, so tests outlive any rewrite of them.
"""

import json
import struct
import time
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache

from netaddr import EUI
from os_ken.lib.packet import arp, ethernet, ipv4, packet, tcp, udp

from controller.config import ControllerConfig
from controller.openflow.messages import PROTOCOL, ofp, parser
from controller.saved_state import SavedState
from controller.service import Service

BROADCAST = "ff:ff:ff:ff:ff:ff"
STEP_S = 0.05


def frame(*layers):
    built = packet.Packet(protocols=list(layers))
    built.serialize()
    return bytes(built.data)


@lru_cache(maxsize=4096)
def fields_of(data):
    found = {}
    for layer in packet.Packet(data):
        match layer:
            case ethernet.ethernet():
                found |= {"eth_src": layer.src, "eth_dst": layer.dst, "eth_type": layer.ethertype}
            case ipv4.ipv4():
                found |= {"ipv4_src": layer.src, "ipv4_dst": layer.dst, "ip_proto": layer.proto}
            case tcp.tcp() | udp.udp():
                name = layer.protocol_name
                found |= {f"{name}_src": layer.src_port, f"{name}_dst": layer.dst_port}
            case arp.arp() if layer.opcode == arp.ARP_REQUEST:
                found |= {"asks_for": layer.dst_ip, "asker": layer.src_ip}
    return found


@dataclass
class Host:
    mac: str
    ip: str
    end: tuple
    answers: bool = True
    inbox: list = field(default_factory=list)

    def arp(self, ip, mac=BROADCAST):
        opcode = arp.ARP_REQUEST if mac == BROADCAST else arp.ARP_REPLY
        link = ethernet.ethernet(mac, self.mac, 0x0806)
        return frame(link, arp.arp_ip(opcode, self.mac, self.ip, mac, ip))

    def data(self, to, size=1000, protocol="tcp", port=1):
        number, layer = (6, tcp.tcp(port, 2)) if protocol == "tcp" else (17, udp.udp(port, 2))
        head = ethernet.ethernet(to.mac, self.mac), ipv4.ipv4(src=self.ip, dst=to.ip, proto=number)
        return frame(*head, layer, bytes(size - 34 - len(layer)))


@dataclass
class Entry:
    mod: object
    added_s: float
    used_s: float
    packets: int = 0
    size: int = 0

    def matches(self, fields):
        for key, wanted in self.mod.match.items():
            if isinstance(wanted, tuple):
                if int(EUI(fields[key])) & int(EUI(wanted[1])) != int(EUI(wanted[0])):
                    return False
            elif fields.get(key) != wanted:
                return False
        return True

    def has_expired(self, now):
        hard, idle = self.mod.hard_timeout, self.mod.idle_timeout
        return 0 < hard <= now - self.added_s or 0 < idle <= now - self.used_s


@dataclass
class Switch:
    ports: dict = field(default_factory=dict)  # number: whether it is up
    entries: dict = field(default_factory=dict)
    received: Counter = field(default_factory=Counter)
    is_connected: bool = False
    is_hung: bool = False
    refuses: object = lambda mod: False


@lru_cache(maxsize=2**16)
def _flow_mod(body):
    data = struct.pack("!BBHI", 4, ofp.OFPT_FLOW_MOD, 8 + len(body), 0) + body
    return parser.OFPFlowMod.parser(PROTOCOL, 4, ofp.OFPT_FLOW_MOD, len(data), 0, data)


def _reply(message, xid=0):
    message.xid = xid
    return message


class Network:
    """Switches, cables and hosts on a virtual clock. Host i has the address 10.0.0.(i + 1)."""

    def __init__(self, links, hosts, **config):
        self.now = 1000.0
        self.config = ControllerConfig(**{"scheduler": "greedy", **config})
        self.switches, self.cables, self.hosts = {}, {}, {}
        self.silent = set()  # ends into which nothing arrives, though the port stays up
        self.mtus = {}  # by the end into which larger packets do not arrive
        self.port_names = {}  # by end
        self.drops_probes = False
        self.after_flow_mod = lambda: None
        self.saved = self.service = None
        self.flow_mods = self.packet_ins = 0
        self.controller_s = 0.0
        self.delay_s = lambda dpid, message: 0.0  # added to the time at which a message is read
        self._to_controller = deque()
        for a, b in links:
            near, far = self.new_port(a), self.new_port(b)
            self.cables |= {near: far, far: near}
        for index, (name, dpid) in enumerate(hosts.items(), 1):
            mac, ip = f"02:00:00:00:{index >> 8:02x}:{index & 255:02x}", _address(index)
            self.hosts[name] = Host(mac, ip, self.new_port(dpid))

    def new_port(self, dpid):
        ports = self.switches.setdefault(dpid, Switch()).ports
        ports[len(ports) + 1] = True
        return dpid, len(ports)

    def start(self, connect=None, settle_s=1.0):
        """Start a controller, with what the last one saved."""
        saved = SavedState.model_validate_json(self.saved) if self.saved else None
        self.service = Service(self.config, self.now, self.offload, self._save, saved)
        for dpid in self.switches if connect is None else connect:
            self.connect(dpid)
        self.run(settle_s)
        return self

    def kill(self):
        self.service = None
        self._to_controller.clear()
        for switch in self.switches.values():
            switch.is_connected = False

    def connect(self, dpid):
        self.switches[dpid].is_connected = True
        self.service.fabric.connect(dpid, [self._port(dpid, n) for n in self.switches[dpid].ports])
        self.pump()

    def disconnect(self, dpid):
        self.switches[dpid].is_connected = False
        self.service.fabric.disconnect(dpid)

    def ends(self, a, b):
        return next((x, y) for x, y in self.cables.items() if (x[0], y[0]) == (a, b))

    def set_ports(self, ends, up):
        for dpid, number in ends:
            self.switches[dpid].ports[number] = up
            self.tell(
                dpid, parser.OFPPortStatus(PROTOCOL, ofp.OFPPR_MODIFY, self._port(dpid, number))
            )
        self.pump()

    def delete(self, dpid, condition):
        entries = self.switches[dpid].entries
        for slot in [slot for slot, entry in entries.items() if condition(entry)]:
            mod = entries.pop(slot).mod
            if mod.flags & ofp.OFPFF_SEND_FLOW_REM:
                self.tell(dpid, parser.OFPFlowRemoved(PROTOCOL, cookie=mod.cookie))

    def rules(self):
        return {(n, e.mod.cookie) for n, s in self.switches.items() for e in s.entries.values()}

    def offload(self, work):
        future = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future

    def run(self, seconds, each_step=lambda: None):
        for _ in range(round(seconds / STEP_S)):
            self.now += STEP_S
            for dpid in self.switches:
                self.delete(dpid, lambda entry: entry.has_expired(self.now))
            each_step()
            if self.service:
                self._timed(self.service.tick, self.now)
                self.pump()

    def pump(self):
        """Carry messages both ways until there are none."""
        while self.service:
            self._timed(self.service.advance, self.now)
            batches = self.service.fabric.drain()
            for dpid, batch in batches.items():
                assert self.switches[dpid].is_connected
                while batch and not self.switches[dpid].is_hung:
                    _, kind, length, xid = struct.unpack_from("!BBHI", batch)
                    self._obey(dpid, kind, xid, batch[8:length])
                    batch = batch[length:]
            if not (batches or self._to_controller):
                return
            while self._to_controller:
                event = self._to_controller.popleft()
                self._timed(self.service.fabric.receive, *event, self.now + self.delay_s(*event))

    def ask(self, request):
        replies = []
        data = request if isinstance(request, bytes) else json.dumps(request).encode()
        self._timed(self.service.submit, data, replies.append)
        self.pump()
        deadline = self.now + 30
        while not replies:
            assert self.now < deadline
            self.run(STEP_S)
        (reply,) = replies
        return json.loads(reply.model_dump_json())

    def estimate(self, clients=None, **keys):
        """Ask for the named hosts, or for all but the first, which is the server."""
        server, *others = self.hosts
        addresses = {name: self.hosts[name].ip for name in others}
        request = {"type": "estimate", "round": 1, "model_bytes": 10**6}
        return self.ask(
            {**request, "server": self.hosts[server].ip, "clients": clients or addresses, **keys}
        )

    def links(self):
        return {(x["src"], x["dst"]): x for x in self.ask({"type": "snapshot"})["links"]}

    def inject(self, end, data, times=1):
        """Send a frame in at a port; return (host, switches passed) for each copy delivered."""
        return list(self._arrive(end, data, times, ()))

    def trace(self, src, dst):
        """The switches that carry a packet between two hosts unaided; None if it is lost."""
        arrivals = self.inject(self.hosts[src].end, self.hosts[src].data(self.hosts[dst]))
        assert [name for name, _ in arrivals] in ([], [dst])
        return list(arrivals[0][1]) if arrivals else None

    def greet(self):
        """Let every host speak, so that all are known."""
        for host in self.hosts.values():
            self.inject(host.end, host.arp("10.9.9.9"))
        self.run(0.5)
        return self

    def tell(self, dpid, message):
        if self.switches[dpid].is_connected and not self.switches[dpid].is_hung:
            self._to_controller.append((dpid, message))

    def _timed(self, call, *args):
        start = time.process_time()
        call(*args)
        self.controller_s += time.process_time() - start

    def _save(self, saved):
        self.saved = saved.model_dump_json()

    def _port(self, dpid, number):
        state = 0 if self.switches[dpid].ports[number] else ofp.OFPPS_LINK_DOWN
        mac = f"06:00:00:{dpid >> 8:02x}:{dpid & 255:02x}:{number & 255:02x}"
        return parser.OFPPort(
            number, mac, self.port_names.get((dpid, number), b""), 0, state, 0, 0, 0, 0, 0, 0
        )

    def _arrive(self, end, data, times, passed):
        dpid, in_port = end
        switch = self.switches[dpid]
        assert len(passed) <= 2 * len(self.switches), f"a frame is going round a loop: {passed}"
        fields = {**fields_of(data), "in_port": in_port, "metadata": 0}
        is_dropped = self.drops_probes and fields["eth_type"] == 0x88B5
        is_dropped |= len(data) - 14 > self.mtus.get(end, 1500)
        if end in self.silent or not switch.ports[in_port] or is_dropped:
            return
        switch.received[in_port] += len(data) * times
        table = 0
        while table is not None:
            fitting = [e for slot, e in switch.entries.items() if slot[0] == table]
            fitting = [entry for entry in fitting if entry.matches(fields)]
            if not fitting:
                return
            entry = max(fitting, key=lambda entry: entry.mod.priority)
            assert [e.mod.priority for e in fitting].count(entry.mod.priority) == 1, "an overlap"
            entry.packets += times
            entry.size += len(data) * times
            entry.used_s, table = self.now, None
            for step in entry.mod.instructions:
                if isinstance(step, parser.OFPInstructionGotoTable):
                    table = step.table_id
                elif isinstance(step, parser.OFPInstructionWriteMetadata):
                    fields["metadata"] = step.metadata
                for action in getattr(step, "actions", ()):
                    if isinstance(action, parser.NXActionUnknown):
                        self._learn(switch, bytes(action.data), fields)
                    elif action.port == ofp.OFPP_CONTROLLER:
                        self.packet_ins += 1
                        self.tell(dpid, packet_in(in_port, data, entry.mod.table_id))
                    elif action.port != in_port:
                        yield from self._leave((dpid, action.port), data, times, (*passed, dpid))

    def _learn(self, switch, body, fields):
        """Open vSwitch's NXAST_LEARN2, which is NXAST_LEARN with a limit before its fields."""
        learn, limit = parser.NXActionLearn.parser(body[:22] + body[30:]), body[22:26]
        match = {
            spec.dst[0]: fields[spec.src[0]] if isinstance(spec.src, tuple) else spec.src
            for spec in learn.specs
        }
        if sum(e.mod.cookie == learn.cookie for e in switch.entries.values()) < int.from_bytes(
            limit
        ):
            keys = ("cookie", "table_id", "priority", "hard_timeout")
            copied = {key: getattr(learn, key) for key in keys}
            self._add(switch, parser.OFPFlowMod(PROTOCOL, match=parser.OFPMatch(**match), **copied))

    def _add(self, switch, mod):
        slot = mod.table_id, mod.priority, frozenset(mod.match.items())
        switch.entries[slot] = Entry(mod, self.now, self.now)

    def _leave(self, end, data, times, passed):
        if not self.switches[end[0]].ports[end[1]]:
            return
        if end in self.cables:
            yield from self._arrive(self.cables[end], data, times, passed)
            return
        for name, host in self.hosts.items():
            if host.end == end:
                host.inbox.append(data)
                yield name, passed
                fields = fields_of(data)
                if host.answers and fields.get("asks_for") == host.ip:
                    self.inject(end, host.arp(fields["asker"], fields["eth_src"]))

    def _obey(self, dpid, kind, xid, body):
        if kind == ofp.OFPT_FLOW_MOD:
            self._modify(dpid, _flow_mod(body), xid)
        elif kind == ofp.OFPT_PACKET_OUT:
            data_at = 16 + struct.unpack_from("!H", body, 8)[0]
            for at in range(16, data_at, ofp.OFP_ACTION_OUTPUT_SIZE):
                list(
                    self._leave(
                        (dpid, parser.OFPAction.parser(body, at).port), body[data_at:], 1, ()
                    )
                )
        elif kind == ofp.OFPT_MULTIPART_REQUEST:
            self.report(dpid, xid, body)
        else:
            answers = {
                ofp.OFPT_BARRIER_REQUEST: parser.OFPBarrierReply,
                ofp.OFPT_ECHO_REQUEST: parser.OFPEchoReply,
            }
            self.tell(dpid, _reply(answers[kind](PROTOCOL), xid))

    def _modify(self, dpid, mod, xid):
        switch = self.switches[dpid]
        self.flow_mods += 1
        if mod.command == ofp.OFPFC_DELETE:
            self.delete(dpid, lambda e: not (e.mod.cookie ^ mod.cookie) & mod.cookie_mask)
        elif switch.refuses(mod):
            error = parser.OFPErrorMsg(PROTOCOL, ofp.OFPET_FLOW_MOD_FAILED, ofp.OFPFMFC_TABLE_FULL)
            self.tell(dpid, _reply(error, xid))
        else:
            self._add(switch, mod)
        self.after_flow_mod()

    def report(self, dpid, xid, body):
        """Answer a stats request, always in several parts."""
        switch = self.switches[dpid]
        if struct.unpack_from("!H", body)[0] == ofp.OFPMP_PORT_STATS:
            kind = parser.OFPPortStatsReply
            rows = [
                parser.OFPPortStats(n, 0, 0, switch.received[n], *[0] * 11) for n in switch.ports
            ]
        else:
            kind = parser.OFPFlowStatsReply
            rows = [
                parser.OFPFlowStats(
                    priority=entry.mod.priority,
                    cookie=entry.mod.cookie,
                    packet_count=entry.packets,
                    byte_count=entry.size,
                    match=entry.mod.match,
                )
                for entry in switch.entries.values()
                if body[8] in (entry.mod.table_id, ofp.OFPTT_ALL)
            ]
        for part, flags in ((rows[:1], ofp.OFPMPF_REPLY_MORE), (rows[1:], 0)):
            self.tell(dpid, _reply(kind(PROTOCOL, body=part, flags=flags), xid))


def packet_in(port, data, table=4):
    return parser.OFPPacketIn(
        PROTOCOL, table_id=table, match=parser.OFPMatch(in_port=port), data=data
    )


def _address(index):
    return f"10.0.{index >> 8}.{index & 255}"


SQUARE = [(1, 2), (2, 3), (1, 4), (4, 3)]


def square(**config):
    """Two equal ways from the server to `a`, with every host known."""
    return Network(SQUARE, {"server": 1, "a": 3, "b": 2, "c": 4}, **config).start().greet()
