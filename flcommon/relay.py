"""What the server tells a site of its part in a relayed transfer. No I/O."""

from collections.abc import Mapping
from typing import Any, Self

from flwr.app import ConfigRecord, Message, RecordDict
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from flcommon.frames import Headers
from hybridflow_utils.errors import InputError

#: The entry that holds an order. Its config record stands where the relayed arrays belong.
ORDER = "hybridflow.relay"
#: Beside the order of a download: the arrays without their data, and the pieces' SHA-256 hashes.
ARRAYS, HASHES = "arrays", "hashes"
HASH_BYTES = 32
#: The type of the tasks that ask for a summand. They never reach the app.
SUM_TASK = "query.hybridflow_sum"
_PORT_HEADER, _CERTIFICATE_HEADER = "relay-port", "relay-certificate-bin"

#: A transfer may always lag by this much, and by `HOP_GRACE_S` more for each relay above a site,
#: so that the site nearest to a fault goes direct first, and those below it need not.
GRACE_S, HOP_GRACE_S = 2.0, 0.3
#: Its pieces may come this many times more slowly than was forecast.
SLOWDOWN = 2


def patience_s(expected_s: float) -> float:
    """When the last piece of a transfer with this forecast is overdue."""
    return GRACE_S + (1 + SLOWDOWN) * expected_s


def has_order(task: Message) -> bool:
    return task.has_content() and any(ORDER in r for r in task.content.config_records.values())


class Peer(BaseModel, frozen=True):
    """A site that listens."""

    name: str
    address: str
    #: The one certificate that it may show, as PEM; empty without TLS.
    certificate: str

    @staticmethod
    def headers(port: int, certificate: bytes) -> Headers:
        """How a site says that it listens. It names no host, so it cannot name a third party."""
        return [(_PORT_HEADER, str(port)), (_CERTIFICATE_HEADER, certificate)]

    @classmethod
    def from_headers(cls, name: str, ip_address: str, headers: Mapping[str, Any]) -> Self | None:
        """The site that calls from `ip_address`, if it listens. Raises `InputError`."""
        if (port := headers.get(_PORT_HEADER)) is None:
            return None
        if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
            raise InputError("its relay port is not a port")
        host = f"[{ip_address}]" if ":" in ip_address else ip_address
        certificate = headers.get(_CERTIFICATE_HEADER, b"").decode("ascii", "ignore")
        return cls(name=name, address=f"{host}:{port}", certificate=certificate)


class Branch(BaseModel, frozen=True):
    """A site's place in one tree, which carries the pieces from `start` up to `stop`."""

    start: NonNegativeInt
    stop: NonNegativeInt
    #: None for the server.
    parent: Peer | None = None
    relays_above: int = 0
    children: list[str] = []


class Order(BaseModel, frozen=True):
    """`size_bytes` are cut into pieces, and each tree carries a run of them."""

    transfer: str
    size_bytes: NonNegativeInt
    piece_bytes: PositiveInt
    expected_s: float = 0.0
    #: With none, a summand goes to the server as the task's reply.
    branches: list[Branch] = []
    #: The task whose summand is meant.
    summand_of: str = ""

    def span(self, piece: int) -> slice:
        return slice(piece * self.piece_bytes, min((piece + 1) * self.piece_bytes, self.size_bytes))

    def due_s(self, tree: int, piece: int) -> float:
        """When a piece is overdue, counted from the order. One forecast is left to fill a tree."""
        branch = self.branches[tree]
        share = (piece - branch.start) / (branch.stop - branch.start)
        grace_s = GRACE_S + HOP_GRACE_S * branch.relays_above
        return grace_s + self.expected_s * (1 + SLOWDOWN * share)

    def record(self, **entries: bytes) -> ConfigRecord:
        return ConfigRecord({ORDER: self.model_dump_json(), **entries})

    @classmethod
    def find(cls, content: RecordDict) -> tuple[str, Self] | None:
        """A task's order, with the name of its record. Raises `ValueError` if it is damaged."""
        for name, record in content.config_records.items():
            if ORDER in record:
                return name, cls.model_validate_json(str(record[ORDER]))
        return None
