"""A layout brought to life in Mininet. There is one in a sandbox, and it ends with the sandbox."""

from ipaddress import IPv4Address
from pathlib import Path

from mininet.net import Mininet
from mininet.node import OVSSwitch, RemoteController

from mininet_topos.config import NetworkConfig
from mininet_topos.linux import inside, run, works
from mininet_topos.ovs import OpenVSwitch
from mininet_topos.topology import Host, Layout

OPENFLOW_PORT = 6653
ETHERNET_HEADER_BYTES = 14
BURST_S = 0.005

_BACKGROUND_BASE = IPv4Address("10.128.0.0")


def background_host(switch: int) -> Host:
    """The host that sends and takes a switch's background traffic."""
    return Host(f"b{switch}", str(_BACKGROUND_BASE + switch), switch)


class _Controller(RemoteController):
    """Switches keep calling, so the controller need not be up first."""

    def checkListening(self) -> None:
        pass


class EmulatedNetwork:
    """Switches s1..sN with shaped links, which call a controller on the sandbox's loopback."""

    def __init__(self, layout: Layout, config: NetworkConfig) -> None:
        self.layout, self.config = layout, config
        self.capacities = {ends: link.capacity_mbps for ends, link in layout.links.items()}
        """Each directed link's present rate in Mbit/s, which is 0 while it is down."""
        self.ovs = OpenVSwitch()
        self.netem = _has_netem()
        _silence_ipv6()
        Mininet.inited = True  # Its own set-up would change limits of the whole machine.
        self.mininet = Mininet(controller=None, switch=OVSSwitch)
        self.mininet.addController("c0", _Controller, ip="127.0.0.1", port=OPENFLOW_PORT)
        self._add_switches()
        hosts = [layout.server, *layout.clients]
        if config.background.protocol != "none":
            hosts += map(background_host, layout.graph)
        for host in hosts:
            self._add_host(host)
        for host in hosts[1 + len(layout.clients) :]:
            with inside(self.namespace(host.name)):
                _pace_smoothly()
        self._start()

    def namespace(self, host: str) -> Path:
        """A host's network namespace, for `linux.join` and `linux.inside`."""
        return Path(f"/proc/{self.mininet[host].pid}/ns/net")

    def interface(self, src: int, dst: int) -> str:
        """The port by which switch `src` sends to its neighbour `dst`."""
        return f"s{src}-s{dst}"

    def set_link(self, a: int, b: int, up: bool) -> None:
        """Pull a link's cable, or plug it in again."""
        for end in self.interface(a, b), self.interface(b, a):
            run("ip", "link", "set", end, "up" if up else "down")

    def set_capacities(self, capacities: dict[tuple[int, int], float]) -> None:
        """Give directed links new rates. A link is down while both directions have 0."""
        flipped = [
            (a, b)
            for (a, b), mbps in capacities.items()
            if a < b and bool(mbps) != bool(self.capacities[a, b])
        ]
        self.capacities |= capacities
        if script := "".join(self._shaping(*link) for link, mbps in capacities.items() if mbps):
            run("tc", "-batch", "-", script=script)
        for link in flipped:
            self.set_link(*link, up=bool(capacities[link]))

    def reconnect(self, switch: int) -> None:
        """Make a switch drop its OpenFlow connection and call again."""
        run("ovs-appctl", "bridge/reconnect", f"s{switch}")

    def rules(self, switch: int) -> list[str]:
        """A switch's flow entries with their counters, as `ovs-ofctl` prints them."""
        dump = run("ovs-ofctl", "-O", "OpenFlow13", "dump-flows", f"s{switch}")
        return [line.strip() for line in dump.splitlines() if "actions=" in line]

    def sent_bytes(self) -> dict[tuple[int, int], int]:
        """What has crossed each directed link so far, by the kernel's count."""
        rows = (line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
        sent = {row[0].rstrip(":"): int(row[9]) for row in rows}
        return {link: sent[self.interface(*link)] for link in self.layout.links}

    def _add_switches(self) -> None:
        for dpid in self.layout.graph:
            self.mininet.addSwitch(
                f"s{dpid}",
                dpid=f"{dpid:016x}",
                datapath=self.ovs.datapath,
                protocols="OpenFlow13",
                batch=True,
            )
        for a, b in self.layout.graph.edges:
            self._cable(f"s{a}", f"s{b}", self.interface(a, b), self.interface(b, a))

    def _add_host(self, host: Host) -> None:
        self.mininet.addHost(host.name, ip=f"{host.ip}/8")
        with inside(self.namespace(host.name)):
            _silence_ipv6()
        switch, port = f"s{host.switch}", f"{host.name}-eth0"
        mac = "02:00:" + IPv4Address(host.ip).packed.hex(":")
        self._cable(host.name, switch, port, f"{switch}-{host.name}", addr1=mac)

    def _cable(self, a: str, b: str, port_a: str, port_b: str, **options: str) -> None:
        # Mininet would start a process to bring up each end; _start does them all in one.
        self.mininet.addLink(a, b, intfName1=port_a, intfName2=port_b, up=None, **options)

    def _start(self) -> None:
        mtu = self.config.mtu
        self.mininet.build()
        for host in self.mininet.hosts:
            port = host.defaultIntf().name
            with inside(self.namespace(host.name)):
                # The userspace datapath does not finish checksums that a host leaves to its card.
                run("ethtool", "-K", port, "tx", "off")
                # A route can choose cubic even where the namespace's default may not.
                route = f"route change 10.0.0.0/8 dev {port} congctl cubic"
                run("ip", "-batch", "-", script=f"link set {port} mtu {mtu} up\n{route}\n")
        ports = [i.name for s in self.mininet.switches for i in s.intfList() if i.name != "lo"]
        run("ip", "-batch", "-", script="".join(f"link set {p} mtu {mtu} up\n" for p in ports))
        self.mininet.start()
        run("tc", "-batch", "-", script="".join(self._shaping(*link) for link in self.layout.links))
        self.ovs.widen_buffers(f"s{self.layout.server.switch}")

    def _shaping(self, src: int, dst: int) -> str:
        """The `tc` lines that give one direction of a link its rate, queue and delay."""
        link = self.layout.links[src, dst]
        bytes_per_s = self.capacities[src, dst] * 1e6 / 8
        frame = self.config.mtu + ETHERNET_HEADER_BYTES
        burst = round(max(2 * frame, BURST_S * bytes_per_s))
        queue = f"pfifo limit {self.config.queue_packets}"
        if self.netem:  # Its limit also counts the packets that are on the wire.
            on_wire = round(bytes_per_s * link.latency_ms / 1000 / frame)
            delay_us = round(link.latency_ms * 1000)
            queue = f"netem delay {delay_us}us limit {self.config.queue_packets + on_wire}"
        qdisc = f"qdisc replace dev {self.interface(src, dst)}"
        return (
            f"{qdisc} root handle 1: tbf rate {bytes_per_s:.0f}bps burst {burst} limit {burst}\n"
            f"{qdisc} parent 1:1 handle 2: {queue}\n"
        )


def _has_netem() -> bool:
    return works("tc", "qdisc", "add", "dev", "lo", "root", "netem") and works(
        "tc", "qdisc", "del", "dev", "lo", "root"
    )


def _pace_smoothly() -> None:
    """Keep this namespace's paced TCP from queueing on links that it does not fill.

    Since Linux 5.18 a flow whose round trip is under a millisecond sends bursts of up to 64 kB.
    """
    setting = Path("/proc/sys/net/ipv4/tcp_tso_rtt_log")
    if setting.exists():
        setting.write_text("0")


def _silence_ipv6() -> None:
    """New interfaces of this namespace send no router solicitations or multicast reports."""
    switch = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")
    if switch.exists():
        switch.write_text("1")
