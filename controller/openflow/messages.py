"""OpenFlow 1.3 messages as bytes, built by the framework's library.

The same rule goes to many switches and comes back round after round, so encodings are cached and
only the transaction id is filled in for each use.
"""

import hashlib
import struct
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from controller.framework import load

ofp = load("ofproto.ofproto_v1_3")
parser = load("ofproto.ofproto_v1_3_parser")
PROTOCOL = load("ofproto.ofproto_protocol").ProtocolDesc(ofp.OFP_VERSION)

ALL_ONES = 2**64 - 1
NXAST_LEARN2 = 45
LEARN_HEAD_BYTES = 22  # of the body of NXAST_LEARN, before its fields
_SIGNATURE = b"HF"


@dataclass(frozen=True)
class Learn:
    """Open vSwitch's `learn` action: the switch adds an entry for each flow, `limit` at most.

    The entry is `template` and the packet's own `fields`, which are (name, bits) pairs.
    """

    template: "Rule"
    fields: tuple[tuple[str, int], ...]
    limit: int

    def action(self) -> Any:
        """The action. The library knows only the older one with no limit, which this extends."""
        rule, bits = self.template, {"in_port": 32, "metadata": 64, "eth_type": 16, "ip_proto": 8}
        specs = [parser.NXFlowSpecMatch(value, (key, 0), bits[key]) for key, value in rule.match]
        specs += [parser.NXFlowSpecMatch((key, 0), (key, 0), n) for key, n in self.fields]
        body = parser.NXActionLearn(
            rule.table, specs, 0, rule.hard_timeout_s, rule.priority, rule.cookie
        ).serialize_body()
        body[LEARN_HEAD_BYTES:LEARN_HEAD_BYTES] = struct.pack("!I4x", self.limit)
        return parser.NXActionUnknown(NXAST_LEARN2, body)


@dataclass(frozen=True)
class Rule:
    """A flow entry. It sends to `outputs`, sets the metadata to `mark`, then goes to `goto`."""

    table: int
    priority: int
    match: tuple[tuple[str, Any], ...] = ()
    outputs: tuple[int, ...] = ()
    goto: int | None = None
    mark: int | None = None
    idle_timeout_s: int = 0
    hard_timeout_s: int = 0
    learn: Learn | None = field(default=None, repr=False)  # the cookie does not depend on it

    @property
    def slot(self) -> tuple[object, ...]:
        """What a switch identifies an entry by: a rule replaces another in the same slot."""
        return self.table, self.priority, self.match

    @cached_property
    def cookie(self) -> int:
        """A digest of the whole rule, so that a restarted controller knows its rules again."""
        digest = hashlib.blake2b(repr(self).encode(), digest_size=6).digest()
        return int.from_bytes(_SIGNATURE + digest)

    @cached_property
    def message(self) -> bytes:
        """The message that adds this rule."""
        instructions = []
        if actions := _actions(self.outputs) + ([self.learn.action()] if self.learn else []):
            instructions.append(parser.OFPInstructionActions(ofp.OFPIT_APPLY_ACTIONS, actions))
        if self.mark is not None:
            instructions.append(parser.OFPInstructionWriteMetadata(self.mark, ALL_ONES))
        if self.goto is not None:
            instructions.append(parser.OFPInstructionGotoTable(self.goto))
        lasting = not (self.idle_timeout_s or self.hard_timeout_s)
        return _encode(
            parser.OFPFlowMod,
            cookie=self.cookie,
            table_id=self.table,
            priority=self.priority,
            idle_timeout=self.idle_timeout_s,
            hard_timeout=self.hard_timeout_s,
            flags=ofp.OFPFF_SEND_FLOW_REM if lasting else 0,
            match=parser.OFPMatch(**dict(self.match)),
            instructions=instructions,
        )


def is_ours(cookie: int) -> bool:
    """Whether a HybridFLow controller made the rule with this cookie."""
    return cookie.to_bytes(8).startswith(_SIGNATURE)


def error_name(error: Any) -> str:
    """What the specification calls a switch's error, such as OFPFMFC_TABLE_FULL(1)."""
    if error.type == ofp.OFPET_EXPERIMENTER:  # it has no code
        return ofp.ofp_error_type_to_str(error.type)
    return ofp.ofp_error_code_to_str(error.type, error.code)


def _actions(ports: tuple[int, ...]) -> list[Any]:
    return [parser.OFPActionOutput(port, ofp.OFPCML_NO_BUFFER) for port in ports]


def _encode(kind: Any, **fields: Any) -> bytes:
    message = kind(PROTOCOL, **fields)
    message.set_xid(0)
    message.serialize()
    return bytes(message.buf)


BARRIER = _encode(parser.OFPBarrierRequest)
ECHO = _encode(parser.OFPEchoRequest)
PORT_STATS = _encode(parser.OFPPortStatsRequest)


@lru_cache
def flow_stats(table: int) -> bytes:
    """The request for one table's entries."""
    return _encode(parser.OFPFlowStatsRequest, table_id=table)


@lru_cache(maxsize=2**14)
def delete(cookie: int) -> bytes:
    """The message that deletes the rules with this cookie."""
    return _encode(
        parser.OFPFlowMod,
        command=ofp.OFPFC_DELETE,
        table_id=ofp.OFPTT_ALL,
        cookie=cookie,
        cookie_mask=ALL_ONES,
        out_port=ofp.OFPP_ANY,
        out_group=ofp.OFPG_ANY,
    )


@lru_cache(maxsize=2**12)
def _packet_out_head(ports: tuple[int, ...]) -> bytes:
    return _encode(
        parser.OFPPacketOut,
        buffer_id=ofp.OFP_NO_BUFFER,
        in_port=ofp.OFPP_CONTROLLER,
        actions=_actions(ports),
    )


def packet_out(ports: tuple[int, ...], frame: bytes) -> bytes:
    """The message that sends `frame` out of `ports`."""
    head = _packet_out_head(ports)
    return head[:2] + (len(head) + len(frame)).to_bytes(2) + head[4:] + frame


def numbered(message: bytes, xid: int) -> bytes:
    """`message` with a transaction id."""
    return message[:4] + xid.to_bytes(4) + message[8:]
