"""The `network` section of a config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from hybridflow_utils.settings import Settings, canonical
from mininet_topos.quantities import unit

MAX_SWITCHES = 5_000
MAX_CLIENTS = 5_000
MAX_EMULATED_SWITCHES = 100
MAX_EMULATED_CLIENTS = 200
MIN_CAPACITY_MBPS, MAX_CAPACITY_MBPS = 0.01, 1_000_000
MAX_LATENCY_MS = 10_000
DEFAULT_CAPACITY_MBPS, DEFAULT_LATENCY_MS = 100.0, 2.0

LAWS = {
    "poisson": "mininet_topos.laws:poisson",
    "fleet": "mininet_topos.laws:fleet",
    "uniform": "mininet_topos.laws:uniform",
    "normal": "mininet_topos.laws:normal",
    "exponential": "mininet_topos.laws:exponential",
    "sine": "mininet_topos.laws:sine",
    "step": "mininet_topos.laws:step",
}
#: The background of the two testbeds of the paper's authors. The keys' defaults are SmartFLow's.
RECIPES: dict[str, dict[str, Any]] = {
    "smartflow": {},
    "fleet": {
        "law": "fleet",
        "load": 1.0,
        "min_share": 0,
        "max_share": 10,
        "period_s": 7.5,
        "catch_up": True,
    },
}
RULES = ("highest_degree", "lowest_degree", "central", "remote", "random")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"should be a datapath id or a label, not {value!r:.60}")
    return value


AnyCase = BeforeValidator(_lower)
Switch = Annotated[int | str, BeforeValidator(_not_boolean)]


class BackgroundConfig(Settings):
    """One rate-capped flow on each direction of each link between switches."""

    recipe: str = Field(
        "smartflow",
        exclude=True,  # A run's config.yaml states the keys that it stands for.
        description="`smartflow` or `fleet`: sets the defaults of the keys below.",
    )
    protocol: Annotated[Literal["tcp", "udp", "none"], AnyCase] = Field(
        "tcp", description="`tcp` gives way to other flows, `udp` does not, `none` sends nothing."
    )
    law: str = Field(
        "poisson",
        description="How a rate varies about its link's mean: `poisson`, `fleet`, `uniform`, "
        "`normal`, `exponential`, `sine`, `step` or an import path.",
    )
    load: float = Field(
        0.9, ge=0, le=10, description="Mean rate on the busiest link, as a share of its capacity."
    )
    min_share: float = Field(0.01, ge=0, le=1, description="Least rate, as a share of capacity.")
    max_share: float = Field(0.9, ge=0, le=10, description="Most rate, as a share of capacity.")
    period_s: float = Field(
        100,
        ge=1,
        le=1e6,
        description="Mean time between draws of a rate, or the period of `sine` and `step`.",
    )
    spread: float = Field(
        0.5,
        ge=0,
        le=1,
        description="As a share of the mean: the half-width of `uniform`, `sine` and `step`, "
        "and the standard deviation of `normal`.",
    )
    catch_up: bool = Field(
        False, description="A TCP flow that was held back makes up for it, until its next rate."
    )

    @model_validator(mode="before")
    @classmethod
    def _follow_recipe(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("recipe"), str):
            return given
        defaults = RECIPES[canonical(given["recipe"].replace(":", " "), RECIPES, "recipe")]
        if RECIPES["fleet"].keys() - {"catch_up"} <= given.keys():
            raise ValueError(
                "recipe has no effect where its keys are all set, as in a run's config.yaml; "
                f"remove {', '.join(RECIPES['fleet'])}"
            )
        return defaults | given

    @field_validator("law")
    @classmethod
    def _known_law(cls, name: str) -> str:
        return canonical(name, LAWS, "law")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_share > self.max_share:
            raise ValueError("min_share is above max_share")
        return self


class LinkConfig(Settings):
    """A link that differs from the rest: from `a` to `b`, and back unless that is listed too."""

    a: Switch = Field(description="Datapath id or label at one end.")
    b: Switch = Field(description="Datapath id or label at the other end.")
    capacity_mbps: float | None = Field(
        None, ge=MIN_CAPACITY_MBPS, le=MAX_CAPACITY_MBPS, description="Its rate."
    )
    latency_ms: float | None = Field(
        None, ge=0, le=MAX_LATENCY_MS, description="Its one-way delay."
    )
    load: float | None = Field(
        None, ge=0, le=1, description="Its mean background rate, as a share of its capacity."
    )
    trace: Path | None = Field(
        None, description="A CSV file of `time_s` and `capacity_mbps` that its rate follows."
    )


class EventConfig(Settings):
    """A change to a link or a client at a stated time. The controller is not told of it."""

    at_s: float = Field(ge=0, description="Seconds from the start of the first round.")
    link: tuple[Switch, Switch] | None = Field(
        None, description="Its two ends. Both directions change, unless each has an event."
    )
    capacity_mbps: float | None = Field(
        None, ge=0, le=MAX_CAPACITY_MBPS, description="The link's new rate; 0 is a failure."
    )
    client: str | None = Field(None, description="A client's name, such as `c3`.")
    online: bool | None = Field(
        None, description="`false` stops the client or fails the link; `true` brings it back."
    )

    @model_validator(mode="after")
    def _is_one_change(self) -> Self:
        if (self.link is None) == (self.client is None):
            raise ValueError("needs either a link or a client")
        if self.client is not None and (self.online is None or self.capacity_mbps is not None):
            raise ValueError("a client's event needs online, and takes no capacity_mbps")
        if (self.capacity_mbps is None) == (self.online is None):
            raise ValueError("a link's event needs either capacity_mbps or online")
        return self


class PlacementConfig(Settings):
    """Where the hosts sit. A rule ranks the switches; ties go to the lower datapath id."""

    server: Switch = Field(
        "highest_degree",
        description="A datapath id, a label, or the first switch by `highest_degree`, "
        "`lowest_degree`, `central`, `remote` or `random`.",
    )
    clients: Annotated[list[Switch], Field(min_length=1)] | str = Field(
        "lowest_degree",
        description="Datapath ids or labels that the clients go round, or a rule that ranks every "
        "switch but the server's.",
    )

    @field_validator("server", "clients")
    @classmethod
    def _rule_in_any_case(cls, value: Any) -> Any:
        return _lower(value) if _lower(value) in RULES else value


class NetworkConfig(Settings):
    """The wide-area network, emulated or simulated."""

    backend: Annotated[Literal["mininet", "sim"], AnyCase] = Field(
        "mininet", description="`mininet` emulates in real time; `sim` runs on a virtual clock."
    )
    topology: str = Field(
        "gabriel/15/9",
        min_length=1,
        description="A TopoHub name, or a `.graphml`, `.gml`, `.csv` or node-link `.json` file.",
    )
    capacity_mbps: float | None = Field(
        None,
        ge=MIN_CAPACITY_MBPS,
        le=MAX_CAPACITY_MBPS,
        description="Rate of each link between switches, each way; null takes what the topology "
        "states, or else 100.",
    )
    latency_ms: float | None = Field(
        None,
        ge=0,
        le=MAX_LATENCY_MS,
        description="One-way delay of each such link; null takes the topology's delay, length or "
        "coordinates, or else 2.",
    )
    units: dict[str, str] = Field(
        {}, description="Units of the topology's link attributes, as in `{capacity: bit/s}`."
    )
    scale: float = Field(
        1, gt=0, description="Multiplies every capacity, to fit a real network into an emulation."
    )
    capacity_spread: float = Field(
        0,
        ge=0,
        le=4,
        description="Gives links unequal capacities, by the seed: the standard deviation of the "
        "natural log of a factor whose median is 1.",
    )
    queue_packets: int = Field(
        1000, ge=2, le=1_000_000, description="Packets that each such link queues, each way."
    )
    mtu: int = Field(
        1500, ge=576, le=9000, description="Packet size; 9000 spares an emulation's CPU."
    )
    unevenness: float = Field(
        0.3,
        ge=0,
        le=2,
        description="In the simulator, how much chance sets a transfer's share of a link: the "
        "standard deviation of its log weight. 0 gives equal shares.",
    )
    links: list[LinkConfig] = Field([], description="Links that differ from the rest.")
    events: list[EventConfig] = Field(
        [], description="Link failures, capacity changes and client churn."
    )
    clients: int | None = Field(
        None, ge=1, le=MAX_CLIENTS, description="Number of clients; null gives one per switch."
    )
    placement: PlacementConfig = Field(
        default_factory=PlacementConfig, description="Where the server and the clients sit."
    )
    background: BackgroundConfig = Field(
        default_factory=BackgroundConfig, description="Traffic that competes with the training."
    )

    @field_validator("units")
    @classmethod
    def _known_units(cls, units: dict[str, str]) -> dict[str, str]:
        for name, spelt in units.items():
            if unit(spelt) is None:
                raise ValueError(f"{name}: '{spelt}' is not a unit such as Mbit/s, bit/s, ms or km")
        return units
