"""The controller's settings: the `controller` section of a config, or a file of its own."""

import os
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from pydantic import Field, model_validator

from hybridflow_utils.config_files import locate, read_config, validate
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import Settings
from sdn_protocol.keys import is_loopback, require_protection
from sdn_protocol.messages import Capacity, DatapathId

Section = TypeVar("Section", bound=Settings)

#: The top level of an experiment's file, which the controller takes as it is.
EXPERIMENT_KEYS = (
    *("method", "seed", "network", "controller", "training", "data", "model", "client"),
    *("per_method", "target_from", "import_from", "derived", "extends", "variants", "sweep"),
)


class LinkCapacity(Settings):
    """The capacity of the link from `a` to `b`, and back unless that is listed too."""

    a: DatapathId = Field(description="Datapath id at one end")
    b: DatapathId = Field(description="Datapath id at the other end")
    capacity_mbps: Capacity = Field(description="Its rate; list both ways where they differ")


class Tls(Settings):
    """PEM files for OpenFlow over TLS."""

    key: Path = Field(description="The controller's private key")
    certificate: Path = Field(description="The controller's certificate")
    ca: Path = Field(description="The authority that signed the switches' certificates")


class ControllerConfig(Settings):
    """Everything that the controller can be told."""

    listen: str = Field("tcp://127.0.0.1:5555", description="ZeroMQ endpoint, tcp:// or ipc://")
    keys: Path | None = Field(None, description="Folder of CURVE keys, from `hybridflow keys`")
    insecure: bool = Field(False, description="Listen beyond loopback without keys or TLS")
    capacity_mbps: Capacity = Field(
        100.0, description="First guess for every link between switches not listed in links"
    )
    links: tuple[LinkCapacity, ...] = Field((), description="Links of another capacity")
    mtu: int | None = Field(
        None,
        ge=576,
        le=16_000,
        description="The hosts' MTU; routes avoid links with less. Where null, that of most links",
    )
    poll_interval_s: float = Field(
        1.0, ge=0.05, le=60, description="Time between two polls and probes of a switch"
    )
    scheduler: str = Field("tuned", description="A bundled scheduler, or package.module:Name")
    beta: float = Field(
        0.5, gt=0, le=1, description="Weight of the newest measurement in a correction factor"
    )
    state_file: Path | None = Field(
        None,
        description="Keeps correction factors and paths over a restart; where null, a file "
        "named after `listen` in $XDG_STATE_HOME/hybridflow, or beside an ipc:// socket",
    )
    openflow_host: str = Field("127.0.0.1", description="Address that the switches connect to")
    openflow_port: int = Field(
        6653, ge=1, le=65535, description="Their port. Unless it is set, the older 6633 is open too"
    )
    openflow_tls: Tls | None = Field(None, description="Accept only switches with a certificate")
    packet_in_per_s: int = Field(
        200, ge=10, le=100_000, description="Hosts' packets handled per second and port"
    )
    metrics_host: str = Field("127.0.0.1", description="Address of the Prometheus endpoint")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Its port; null serves no metrics"
    )

    @model_validator(mode="after")
    def _is_protected(self) -> Self:
        require_protection(self.listen, self.keys, self.insecure)
        if not (is_loopback(self.openflow_host) or self.openflow_tls or self.insecure):
            raise ValueError(
                f"openflow_host {self.openflow_host} is beyond loopback: set 'openflow_tls', "
                "or set 'insecure' to let anybody connect as a switch"
            )
        return self

    @model_validator(mode="after")
    def _lists_each_link_once(self) -> Self:
        for link in self.links:
            if self._listed[link.a, link.b] != link.capacity_mbps:
                raise ValueError(f"links: the link from {link.a} to {link.b} has two capacities")
        return self

    def capacity_of(self, src: int, dst: int) -> float:
        """The configured capacity, in Mbit/s, of the link from `src` to `dst`."""
        return self._listed.get((src, dst)) or self._listed.get((dst, src), self.capacity_mbps)

    def states(self, src: int, dst: int) -> bool:
        """Whether the config itself gives that link a capacity, as against the default."""
        is_listed = (src, dst) in self._listed or (dst, src) in self._listed
        return is_listed or "capacity_mbps" in self.model_fields_set

    @cached_property
    def _listed(self) -> dict[tuple[int, int], float]:
        return {(link.a, link.b): link.capacity_mbps for link in self.links}


def load(path: Path | None = None) -> ControllerConfig:
    """Read a YAML file that is the controller section, or has one.

    With no path it is the file that HYBRIDFLOW_CONFIG names, and without that the defaults.
    """
    named = path or os.environ.get("HYBRIDFLOW_CONFIG")
    if not named:
        return ControllerConfig()
    content = read_config(Path(named))
    if "controller" in content and (stray := [k for k in content if k not in EXPERIMENT_KEYS]):
        raise InputError(
            f"{named}: unknown beside the controller section: {', '.join(map(repr, stray))}; "
            "indent the controller's settings under it"
        )
    config = validate(ControllerConfig, content.get("controller", content) or {}, str(named))
    return _with_full_paths(config, [Path(named).parent, Path.cwd()])


def _with_full_paths(section: Section, folders: list[Path]) -> Section:
    """`section` with its relative paths found as an experiment's are."""
    files = {key: locate(value, folders) for key, value in section if isinstance(value, Path)}
    inner = {
        key: _with_full_paths(value, folders) for key, value in section if isinstance(value, Tls)
    }
    return section.model_copy(update=files | inner)
