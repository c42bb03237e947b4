"""The requests and replies that travel between the server and the controller.

Times are seconds, pairs are (server to client, client to server), and a path lists datapath ids
in the order that the data travels.
"""

from ipaddress import IPv4Address
from statistics import median
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from hybridflow_utils.errors import InputError

MAX_REQUEST_BYTES = 4 * 2**20
MAX_REPLY_BYTES = 64 * 2**20
MAX_CLIENTS = 10_000
MAX_MODEL_BYTES = 10**12
MAX_SECONDS = 10**7
MIN_MBPS, MAX_MBPS = 1e-3, 1e9
MAX_SWITCHES = 2_000
MAX_LINKS = 100_000  # directed
#: A switch port whose name starts so is a tunnel, and shares its site's access link with the rest.
TUNNEL_PORT_PREFIX = "hfvx"


def is_host_address(address: IPv4Address) -> bool:
    """Whether one host can have this address."""
    return not (address.is_multicast or address.is_unspecified or address.is_reserved)


def _host_address(text: str) -> str:
    if not is_host_address(IPv4Address(text)):
        raise ValueError(f"{text} is not the address of one host")
    return text


def _whole(value: object) -> object:
    """JSON has one kind of number, so 14.2e6 is as good a size as 14200000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Address = Annotated[str, AfterValidator(_host_address)]
ClientId = Annotated[str, Field(min_length=1, max_length=128)]
DatapathId = Annotated[int, Field(ge=0, lt=2**64)]
Round = Annotated[int, Field(ge=0, lt=2**63)]
Size = Annotated[int, Field(gt=0, le=MAX_MODEL_BYTES), BeforeValidator(_whole)]
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS)]
Rate = Annotated[float, Field(ge=0)]
Capacity = Annotated[float, Field(ge=MIN_MBPS, le=MAX_MBPS)]


class Message(BaseModel):
    """A part of the protocol: immutable, finite, and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class RelayRequest(Message):
    """Asks for trees over which sites forward a shared download, and add up their uploads."""

    members: list[ClientId] = Field(description="Clients that take part; busy ones are left out")
    relays: list[ClientId] = Field(description="Those of them that accept other sites")
    download_bytes: Size | None = Field(None, description="What all download; null if nothing")
    summand_bytes: Size | None = Field(None, description="Size of a sum; null for direct uploads")


class EstimateRequest(Message):
    """Asks for each client's two paths, installed, and the time a transfer takes on them."""

    type: Literal["estimate"] = "estimate"
    round: Round
    model_bytes: Size
    server: Address
    clients: dict[ClientId, Address] = Field(max_length=MAX_CLIENTS)
    upload_bytes: Size | None = Field(None, description="Size of an update; model_bytes if null")
    busy: list[ClientId] = Field([], description="Clients in mid-task: they keep their paths")
    compute_s: dict[ClientId, Seconds] = Field({}, description="Expected compute times")
    relaxed: list[ClientId] = Field([], description="Clients that the round will not wait for")
    stagger: bool = Field(False, description="Whether the server honours the reply's start_s")
    relay: RelayRequest | None = None

    @property
    def usual_compute_s(self) -> float:
        """The compute time of a client that has none stated."""
        return median(self.compute_s.values() or [0.0])

    @model_validator(mode="after")
    def _names_only_its_clients(self) -> Self:
        lists = {key: getattr(self, key) for key in ("busy", "compute_s", "relaxed")}
        if self.relay:
            lists["relay"] = self.relay.members + self.relay.relays
        for key, names in lists.items():
            if unknown := set(names).difference(self.clients):
                raise ValueError(f"{key} names {min(unknown)!r}, which is not in clients")
        return self


class ReportRequest(Message):
    """Gives measured transfer times. `round` is that of the estimate that chose their paths."""

    type: Literal["report"] = "report"
    round: Round
    measurements: dict[ClientId, tuple[Seconds, Seconds]] = Field(max_length=MAX_CLIENTS)
    sizes: dict[ClientId, tuple[Size, Size]] = Field(
        {}, max_length=MAX_CLIENTS, description="Bytes sent, where not those of the estimate"
    )
    relayed_s: tuple[Seconds, Seconds] = Field(
        (0.0, 0.0), description="Measured download_s and upload_s of the latest relay plan, or 0"
    )


class SnapshotRequest(Message):
    """Asks for the controller's view of the network."""

    type: Literal["snapshot"] = "snapshot"


class Paths(Message):
    """A client's two paths."""

    s2c: tuple[DatapathId, ...]
    c2s: tuple[DatapathId, ...]


class Tree(Message):
    """Carries `share` of the bytes. A client whose parent is null is a child of the server."""

    share: float = Field(gt=0, le=1)
    parents: dict[ClientId, ClientId | None]

    @model_validator(mode="after")
    def _lists_parents_first(self) -> Self:
        seen: set[str | None] = {None}
        for client, parent in self.parents.items():
            if parent not in seen:
                raise ValueError(f"{client!r} comes before its parent {parent!r}")
            seen.add(client)
        return self


class RelayPlan(Message):
    """An exchange over trees. A direction with no trees goes direct.

    A direction's trees all span the same clients, and their shares add up to 1.
    """

    download: list[Tree] = []
    upload: list[Tree] = []
    estimates: dict[ClientId, tuple[float, float]] = Field(description="Each member's times")
    download_s: float = Field(description="Until the last member has the download")
    upload_s: float = Field(description="From the last member's end of compute to the last byte")
    exchange_s: float = Field(description="The members' whole exchange, with their compute")
    direct_exchange_s: float = Field(description="The same without trees")
    paths: list[tuple[Address, Address, tuple[DatapathId, ...]]] = Field(
        [], description="Source, destination and installed path of each hop of the trees"
    )


class EstimateReply(Message):
    """Each requested client is either in `estimates` and `paths`, or in `unreachable`."""

    ok: Literal[True] = True
    round: Round
    estimates: dict[ClientId, tuple[float, float]]
    paths: dict[ClientId, Paths]
    unreachable: list[ClientId] = []
    start_s: dict[ClientId, float] = Field({}, description="Wait before starting the download")
    relay: RelayPlan | None = Field(None, description="Given only where it beats going direct")


class LinkState(Message):
    """One direction of a link between switches."""

    src: DatapathId
    dst: DatapathId
    capacity_mbps: Capacity
    used_mbps: Rate = Field(0.0, description="Load, leaving out the training's own traffic")
    tcp_mbps: Rate = Field(0.0, description="The part of used_mbps that TCP carries")
    latency_ms: float = Field(0.0, ge=0, le=1e7)
    loss: float = Field(0.0, ge=0, le=1)
    flows: int = Field(0, ge=0, le=10**9, description="Active background flows")
    tunnel: bool = Field(False, description="Whether it shares both its gateways' access links")


class Snapshot(Message):
    """The links, and the switch of each known host."""

    ok: Literal[True] = True
    links: list[LinkState]
    hosts: dict[Address, DatapathId]


class PlanInput(Snapshot, EstimateRequest):
    """A snapshot and an estimate request in one object; it serves as either."""

    round: Round = 0

    @model_validator(mode="before")
    @classmethod
    def _has_few_enough_links(cls, content: Any) -> Any:
        links = content.get("links") if isinstance(content, dict) else None
        if isinstance(links, list) and len(links) > MAX_LINKS:
            raise ValueError(
                f"links has {len(links):,} entries; the controller takes at most {MAX_LINKS:,}, "
                f"among {MAX_SWITCHES:,} switches"
            )
        return content

    @model_validator(mode="after")
    def _has_few_enough_switches(self) -> Self:
        ends = {end for link in self.links for end in (link.src, link.dst)}
        if (count := len(ends.union(self.hosts.values()))) > MAX_SWITCHES:
            raise ValueError(
                f"links and hosts name {count:,} switches; the controller takes at most "
                f"{MAX_SWITCHES:,}"
            )
        return self


class Done(Message):
    """The reply to a report."""

    ok: Literal[True] = True


class ErrorReply(Message):
    """The reply to a request that was refused and changed nothing."""

    ok: Literal[False] = False
    error: str


Request = EstimateRequest | ReportRequest | SnapshotRequest
_REQUEST: TypeAdapter[Request] = TypeAdapter(
    Annotated[Request, Field(discriminator="type")], config=ConfigDict(defer_build=True)
)


def describe(error: ValidationError) -> str:
    """Name the first offending key and the cause, in one short line."""
    first = error.errors(include_url=False, include_input=False)[0]
    key = ".".join(map(str, first["loc"]))[:200]
    cause = first["msg"].removeprefix("Value error, ")[:300]
    return f"{key}: {cause}" if key else cause


def parse_request(data: bytes) -> Request:
    """Read one request from the wire, or raise InputError."""
    if len(data) > MAX_REQUEST_BYTES:
        raise InputError(f"a request may have at most {MAX_REQUEST_BYTES} bytes")
    try:
        return _REQUEST.validate_json(data, strict=True)
    except ValidationError as error:
        raise InputError(describe(error)) from error
