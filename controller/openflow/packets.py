"""The frames that the controller sends, and what it reads from those that it is handed."""

import struct
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address

from controller.framework import load
from sdn_protocol.messages import is_host_address

_ethernet = load("lib.packet.ethernet").ethernet
_vlan = load("lib.packet.vlan").vlan
_arp = load("lib.packet.arp")
_ipv4 = load("lib.packet.ipv4").ipv4

IPV4, ARP, VLAN = 0x0800, 0x0806, 0x8100
PROBE = 0x88B5  # IEEE 802 local experimental
TCP, UDP = 6, 17
CONTROLLER_MAC = "02:48:46:00:00:01"
TOKEN_BYTES = 16
MAX_FRAME_BYTES = 16_384

_NEAREST_BRIDGE = "01:80:c2:00:00:0e"
_BROADCAST = "ff:ff:ff:ff:ff:ff"


@dataclass(frozen=True)
class Frame:
    """A frame's addresses. `src_ip` is set only where it can be a host's."""

    src: str
    dst: str
    src_ip: str | None = None
    dst_ip: str | None = None


def _frame(dst: str, kind: int, payload: bytes) -> bytes:
    padded = bytearray(payload)  # the library pads it to Ethernet's minimum in place
    return bytes(_ethernet(dst, CONTROLLER_MAC, kind).serialize(padded, None) + padded)


_PROBE_HEAD = _frame(_NEAREST_BRIDGE, PROBE, b"")[:14]


def probe(token: bytes, mtu: int = 0) -> bytes:
    """A probe, padded to fill `mtu`. It carries a random token and nothing else."""
    return _PROBE_HEAD + token.ljust(max(mtu, 46), b"\0")


def probe_token(data: bytes) -> bytes | None:
    """The token of a frame that claims to be a probe."""
    return data[14 : 14 + TOKEN_BYTES] if data[12:14] == _PROBE_HEAD[12:] else None


@lru_cache(maxsize=2**12)
def who_has(ip: str) -> bytes:
    """An ARP probe (RFC 5227), which a host answers without caching anything about us."""
    request = _arp.arp_ip(_arp.ARP_REQUEST, CONTROLLER_MAC, "0.0.0.0", "00:00:00:00:00:00", ip)
    return _frame(_BROADCAST, ARP, request.serialize(b"", None))


def is_group(mac: str) -> bool:
    """Whether `mac` is a multicast or the broadcast address."""
    return bool(int(mac[:2], 16) & 1)


def read(data: bytes) -> Frame | None:
    """Read a frame's headers; None if they are damaged or no host can have sent them."""
    if len(data) > MAX_FRAME_BYTES:
        return None
    try:
        frame = _read(data)
    except struct.error:
        return None
    return None if is_group(frame.src) or frame.src == CONTROLLER_MAC else frame


def _read(data: bytes) -> Frame:
    link, _, rest = _ethernet.parser(data)
    kind = link.ethertype
    if kind == VLAN:
        tag, _, rest = _vlan.parser(rest)
        kind = tag.ethertype
    if kind == ARP:
        return Frame(link.src, link.dst, _host(_arp.arp.parser(rest)[0].src_ip))
    if kind != IPV4:
        return Frame(link.src, link.dst)
    header = _ipv4.parser(rest)[0]
    return Frame(link.src, link.dst, _host(header.src), header.dst)


def _host(ip: str) -> str | None:
    return ip if is_host_address(IPv4Address(ip)) else None
