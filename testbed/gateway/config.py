"""The file that lists the sites. Every gateway gets the same one."""

import socket
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from flcommon.credentials import check_name
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import Settings

INTERFACE = "hybridflow0"
OPENFLOW_PORT = 6653
PREFIX_BITS = 24

Host = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*$")]


class Site(Settings):
    """One gateway."""

    endpoint: Host = Field(description="The name or IPv4 address at which the others reach it")
    address: IPv4Address = Field(description="Its address inside the tunnels")

    @property
    def number(self) -> int:
        """The last byte of its address: its datapath id, and the port that leads to it."""
        return self.address.packed[-1]


class GatewayConfig(Settings):
    """The sites, their tunnels and their controller."""

    controller: str = Field(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*(:\d{1,5})?$",
        description="HOST or HOST:PORT of the controller's OpenFlow listener",
    )
    sites: dict[Annotated[str, AfterValidator(check_name)], Site] = Field(min_length=2)
    port: int = Field(4789, ge=1, le=65535, description="The UDP port of every site's tunnels")
    mtu: int = Field(1450, ge=576, le=8950, description="50 less than the routes between sites")

    @property
    def subnet(self) -> IPv4Network:
        """The addresses inside the tunnels."""
        return IPv4Network((next(iter(self.sites.values())).address, PREFIX_BITS), strict=False)

    @property
    def controller_address(self) -> tuple[str, int]:
        """The controller's host and port."""
        host, _, port = self.controller.partition(":")
        return host, int(port or OPENFLOW_PORT)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        subnet, owners = self.subnet, dict[object, str]()
        if not subnet.is_private or subnet.is_loopback or subnet.is_reserved:
            raise ValueError(f"sites: {subnet} is not private; take addresses such as 10.77.0.1")
        for name, site in self.sites.items():
            if site.address not in subnet.hosts():
                raise ValueError(f"sites.{name}.address: {site.address} is no host of {subnet}")
            for key, value in site:
                if owners.setdefault(value, name) != name:
                    raise ValueError(f"sites.{name}.{key}: {owners[value]} has {value} too")
        host, port = self.controller_address
        if not 0 < port < 2**16:
            raise ValueError(f"controller: {port} is not a port")
        outer = {f"sites.{name}.endpoint": site.endpoint for name, site in self.sites.items()}
        inner = set(map(str, subnet))
        for key, value in {"controller": host, **outer}.items():
            if value in inner:
                raise ValueError(f"{key}: {value} lies inside the tunnels, in {subnet}")
        return self

    def resolve_endpoints(self, own_name: str) -> dict[str, str]:
        """The IPv4 address of each other site's endpoint."""
        found = {}
        for name, site in self.sites.items():
            try:
                if name != own_name:
                    found[name] = socket.gethostbyname(site.endpoint)
            except (OSError, UnicodeError) as error:
                raise InputError(
                    f"sites.{name}.endpoint: cannot resolve {site.endpoint}: {error}"
                ) from error
        return found
