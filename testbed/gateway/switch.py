"""Builds the switch and its tunnels, from inside the gateway's namespaces."""

import json
from collections.abc import Mapping
from ipaddress import IPv4Network

from hybridflow_utils.errors import InputError
from mininet_topos.linux import inside, run, works
from mininet_topos.ovs import OpenVSwitch
from mininet_topos.sandbox import OUTSIDE, PRIVATE
from sdn_protocol.messages import TUNNEL_PORT_PREFIX
from testbed.gateway.config import INTERFACE, PREFIX_BITS, GatewayConfig

BRIDGE, HOST_PORT = "gateway", "host"
CONTROLLER_SOCKET = PRIVATE / "controller.sock"
INIT_PID = 1  # names the gateway's network namespace, which that process never leaves
FIRST_VNI = 0x480000  # far from the small numbers that other users of VXLAN take


def build(config: GatewayConfig, name: str, endpoints: Mapping[str, str]) -> OpenVSwitch:
    """Start the switch of the site `name`, with a tunnel to each of `endpoints`.

    The tunnels are Linux's own VXLAN devices. One that is made in the machine's network namespace
    keeps its UDP socket there, and unlike Open vSwitch's has exact counters in either datapath.
    """
    ovs, site = OpenVSwitch(), config.sites[name]
    ports = {HOST_PORT: site.number}
    # The same MAC address after a restart keeps the other sites' ARP caches right.
    mac, mtu = "02:48:" + site.address.packed.hex(":"), config.mtu
    script = [
        f"link add {INTERFACE} address {mac} mtu {mtu} type veth "
        f"peer name {HOST_PORT} mtu {mtu} netns {INIT_PID}",
        f"address add {site.address}/{PREFIX_BITS} dev {INTERFACE}",
    ]
    for other, endpoint in endpoints.items():
        number = config.sites[other].number
        low, high = sorted((site.number, number))
        ports[port := f"{TUNNEL_PORT_PREFIX}{number}"] = number
        vni = FIRST_VNI + 256 * low + high
        script.append(
            f"link add {port} mtu {mtu} netns {INIT_PID} type vxlan id {vni} "
            f"remote {endpoint} dstport {config.port} nolearning"
        )
    with inside(OUTSIDE):
        _check_unused(config.subnet)
        run("ip", "-batch", "-", script="\n".join(script))
        _bring_up(INTERFACE)
        # A tunnel's far end may be a userspace datapath, which takes only finished packets.
        run("ethtool", "-K", INTERFACE, "tx", "off")
    for port in ports:
        run("ethtool", "-K", port, "gro", "off")
        _bring_up(port)
    commands = [
        f"add-br {BRIDGE}",
        f"set bridge {BRIDGE} protocols=OpenFlow13 fail_mode=secure "
        f"datapath_type={'system' if ovs.datapath == 'kernel' else 'netdev'} "
        f"other-config:datapath-id={site.number:016x} other-config:disable-in-band=true",
        *(f"add-port {BRIDGE} {port}" for port in ports),
        *(f"set interface {port} ofport_request={number}" for port, number in ports.items()),
        f"set-controller {BRIDGE} unix:{CONTROLLER_SOCKET}",
        # OpenFlow shares the site's link with the training, so an echo may wait in a long queue.
        f"set controller {BRIDGE} max_backoff=2000 inactivity_probe=15000",
    ]
    run("ovs-vsctl", *(word for command in commands for word in ("--", *command.split())))
    ovs.widen_buffers(BRIDGE)
    return ovs


def _bring_up(interface: str) -> None:
    works("ip", "link", "set", interface, "addrgenmode", "none")  # It fails where IPv6 is off.
    run("ip", "link", "set", interface, "up")


def _check_unused(subnet: IPv4Network) -> None:
    """Refuse addresses that would take traffic away from one of the machine's own routes."""
    for route in json.loads(run("ip", "-4", "-json", "route") or "[]"):
        used = IPv4Network(route["dst"].replace("default", "0.0.0.0/0"))
        if used.prefixlen >= 8 and used.overlaps(subnet):  # A VPN's two /1 are a default route.
            raise InputError(
                f"this machine has a route to {used}, which overlaps the sites' {subnet}: "
                "give the sites other addresses"
            )
