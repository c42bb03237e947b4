"""The pipeline of five tables, as functions from the network's state to rules.

ADMIT lets in frames from other switches and from known hosts. PATHS sends the training's packets
along their chosen paths. COUNT counts what arrives over each link, by kind. FORWARD carries all
other traffic. PUNT hands to the controller what nothing else could place.
"""

from functools import lru_cache
from typing import Any

from controller.openflow.messages import Learn, Rule, ofp
from controller.openflow.packets import ARP, IPV4, PROBE, TCP, UDP

ADMIT, PATHS, COUNT, FORWARD, PUNT = range(5)
# Priorities in COUNT, which also tell its entries apart in a stats reply.
ANY_BYTES, TCP_BYTES, ONE_FLOW, TRAINING_ELSEWHERE, TRAINING_BYTES, SAMPLED = range(1, 7)
MUTE_S = 2
FLOW_IDLE_S = 10
SAMPLE_LIFE_S = 120  # longer than any poll interval; the poll that reads a sample deletes it
MAX_FLOWS_PER_LINK = 64

_CONTROLLER = (ofp.OFPP_CONTROLLER,)
_TRAINING = ("metadata", 1)
_NO_PACKET = ("metadata", 2)
_FLOW_FIELDS = ("ipv4_src", "ipv4_dst", "ip_proto", "tcp_src", "tcp_dst", "udp_src", "udp_dst")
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
    with_address = () if has_address else (ARP, IPV4)
    return (
        Rule(ADMIT, 1, host, goto=PATHS),
        *(Rule(ADMIT, 2, (*host, ("eth_type", kind)), goto=PUNT) for kind in with_address),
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
def sample(port: int) -> tuple[Rule, ...]:
    """For one second, have the switch note the headers of a link's flows as entries of COUNT.

    No packet matches those entries, and none goes to the controller. A packet-in would carry
    the payload too, since Open vSwitch ignores an output action's `max_len`.
    """

    def learning(protocol: int, name: str) -> Rule:
        match = (("in_port", port), _IP, ("ip_proto", protocol))
        noted = Rule(COUNT, SAMPLED, (*match, _NO_PACKET), hard_timeout_s=SAMPLE_LIFE_S)
        fields = ("ipv4_src", 32), ("ipv4_dst", 32), (f"{name}_src", 16), (f"{name}_dst", 16)
        learn = Learn(noted, fields, MAX_FLOWS_PER_LINK)
        return Rule(PATHS, 1, match, goto=COUNT, hard_timeout_s=1, learn=learn)

    return learning(TCP, "tcp"), learning(UDP, "udp")


def one_flow(port: int, sampled: Any) -> Rule:
    """Count the flow of a sampled entry's match, until it falls idle."""
    fields = ((key, sampled[key]) for key in _FLOW_FIELDS if key in sampled)
    match = (("in_port", port), _IP, *fields)
    return Rule(COUNT, ONE_FLOW, match, goto=FORWARD, idle_timeout_s=FLOW_IDLE_S)


def mute(port: int) -> Rule:
    """Stop a port's packets from reaching the controller for a while. They are still forwarded."""
    return Rule(PUNT, 1, (("in_port", port),), hard_timeout_s=MUTE_S)


_UNUSED_PORT = 0xFEFF  # the highest that Open vSwitch gives out


def _trial(table: int, *match: tuple[str, Any], **instructions: Any) -> Rule:
    return Rule(table, 99, (("in_port", _UNUSED_PORT), *match), hard_timeout_s=1, **instructions)


SAMPLING = "Open vSwitch's learn action, which tells background flows apart"
#: A rule for each feature that the tables use. A new switch is tried with them.
TRIALS = {
    "five flow tables": _trial(PUNT),
    "the goto-table instruction": _trial(ADMIT, goto=PATHS),
    "writing all 64 bits of metadata": _trial(PATHS, mark=1),
    "matching on metadata": _trial(COUNT, _TRAINING),
    "matching on IPv4 addresses": _trial(PATHS, _IP, ("ipv4_src", "192.0.2.1")),
    "matching on a masked MAC address": _trial(FORWARD, _GROUP),
    SAMPLING: sample(_UNUSED_PORT)[0],
}
