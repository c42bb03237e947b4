"""The pipeline of five tables, as functions from the network's state to rules.

ADMIT lets in frames from other switches and from known hosts. PATHS sends the training's packets
along their chosen paths. COUNT counts what arrives over each link, by kind. FORWARD carries all
other traffic. PUNT hands to the controller what nothing else could place.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from controller.openflow.messages import Rule, ofp
from controller.openflow.packets import ARP, IPV4, PROBE, TCP, Frame

ADMIT, PATHS, COUNT, FORWARD, PUNT = range(5)
# Priorities in COUNT, which also tell its entries apart in a stats reply.
ANY_BYTES, TCP_BYTES, ONE_FLOW, TRAINING_ELSEWHERE, TRAINING_BYTES = range(1, 6)
MUTE_S = 2
FLOW_IDLE_S = 10

_CONTROLLER = (ofp.OFPP_CONTROLLER,)
_TRAINING = ("metadata", 1)
_GROUP = ("eth_dst", ("01:00:00:00:00:00", "01:00:00:00:00:00"))
_IP = ("eth_type", IPV4)

FIXED = (
    Rule(ADMIT, 0, goto=PUNT),
    Rule(ADMIT, 3, (("eth_type", PROBE),), goto=PUNT),
    Rule(PATHS, 0, goto=COUNT),
    Rule(COUNT, 0, goto=FORWARD),
    Rule(COUNT, TRAINING_ELSEWHERE, (_TRAINING,)),
    Rule(FORWARD, 0, goto=PUNT),
    Rule(PUNT, 0, outputs=_CONTROLLER),
)


@lru_cache(maxsize=2**10)
def trunk(port: int, in_tree: bool) -> tuple[Rule, ...]:
    """For a port that leads to another switch. Off the spanning tree it takes no broadcasts."""
    here = ("in_port", port)
    return (
        Rule(ADMIT, 4, (here, ("eth_type", PROBE)), _CONTROLLER),
        Rule(ADMIT, 1, (here,), goto=PATHS),
        Rule(COUNT, TRAINING_BYTES, (here, _TRAINING)),
        Rule(COUNT, TCP_BYTES, (here, _IP, ("ip_proto", TCP)), goto=FORWARD),
        Rule(COUNT, ANY_BYTES, (here,), goto=FORWARD),
        *([] if in_tree else [Rule(FORWARD, 2, (here, _GROUP))]),
    )


@lru_cache(maxsize=2**13)
def admit(port: int, mac: str, has_address: bool) -> tuple[Rule, ...]:
    """For a host. Until its IP address is known, frames that show one go to the controller."""
    host = (("in_port", port), ("eth_src", mac))
    telling = () if has_address else (ARP, IPV4)
    return (
        Rule(ADMIT, 1, host, goto=PATHS),
        *(Rule(ADMIT, 2, (*host, ("eth_type", kind)), goto=PUNT) for kind in telling),
    )


@lru_cache(maxsize=2**10)
def flood(ports: tuple[int, ...]) -> Rule:
    """Send broadcasts to `ports`. A switch leaves out the port that a frame came in by."""
    return Rule(FORWARD, 1, (_GROUP,), ports)


@lru_cache(maxsize=2**16)
def unicast(mac: str, port: int) -> Rule:
    """Send ordinary traffic for a host one hop on."""
    return Rule(FORWARD, 3, (("eth_dst", mac),), (port,))


@lru_cache(maxsize=2**16)
def hop(src_ip: str, dst_ip: str, in_port: int, out_port: int) -> Rule:
    """One hop of a training path."""
    match = (("in_port", in_port), _IP, ("ipv4_src", src_ip), ("ipv4_dst", dst_ip))
    return Rule(PATHS, 2, match, (out_port,), goto=COUNT, mark=_TRAINING[1])


@lru_cache(maxsize=2**10)
def sample(port: int) -> Rule:
    """Copy a link's background packets to the controller, for a second at most."""
    return Rule(PATHS, 1, (("in_port", port), _IP), _CONTROLLER, goto=COUNT, hard_timeout_s=1)


def one_flow(port: int, frame: Frame) -> Rule:
    """Count the flow that `frame` belongs to, until it falls idle."""
    match = (
        ("in_port", port),
        _IP,
        ("ipv4_src", frame.src_ip),
        ("ipv4_dst", frame.dst_ip),
        ("ip_proto", frame.protocol),
        *_port_fields("tcp" if frame.protocol == TCP else "udp", frame.ports or ()),
    )
    return Rule(COUNT, ONE_FLOW, match, goto=FORWARD, idle_timeout_s=FLOW_IDLE_S)


def _port_fields(protocol: str, ports: Iterable[int]) -> Iterator[tuple[str, int]]:
    return zip((f"{protocol}_src", f"{protocol}_dst"), ports, strict=False)


def mute(port: int) -> Rule:
    """Stop a port's packets from reaching the controller for a while. They are still forwarded."""
    return Rule(PUNT, 1, (("in_port", port),), hard_timeout_s=MUTE_S)
