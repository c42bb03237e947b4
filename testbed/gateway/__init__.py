"""`hybridflow gateway`: a site's Open vSwitch, with a VXLAN tunnel to each other site.

The switch and the tunnels live in namespaces of their own, so a system Open vSwitch is left alone,
and the kernel removes them all when the command ends, however it ends.
"""

import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from flcommon.credentials import read_identity
from flserver.errors import RunError
from hybridflow_utils.config_files import blame, read_config, validate
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import suggest
from mininet_topos import sandbox
from mininet_topos.linux import SYSTEM_PATH, EmulationError
from testbed.gateway import proxy, switch
from testbed.gateway.config import INTERFACE, GatewayConfig

PROGRAMS = ("ovs-vswitchd", "ip", "ethtool", "unshare")


def main(path: Path, name: str, keys: Path) -> None:
    """Be the gateway of the site `name` until interrupted."""
    config = validate(GatewayConfig, read_config(path), str(path))
    if name not in config.sites:
        raise InputError(f"{path}: sites has no '{name}'; {suggest(name, config.sites)}")
    read_identity("{}:{}".format(*config.controller_address), keys, insecure=False)
    with blame(str(path)):
        endpoints = config.resolve_endpoints(name)
    search = os.pathsep.join([os.environ.get("PATH", ""), SYSTEM_PATH])
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=search)]:
        raise RunError(
            f"a gateway needs Linux with {', '.join(missing)}: "
            "apt-get install openvswitch-switch iproute2 ethtool"
        )
    if os.geteuid():
        raise RunError("a gateway makes network interfaces: run it as root")
    if _has_interface():
        raise RunError(f"the interface {INTERFACE} exists: is a gateway running already?")
    try:
        sandbox.call(_serve, config.model_dump(mode="json"), name, endpoints, str(keys.absolute()))
    except KeyboardInterrupt:  # Being stopped is how a gateway ends.
        with suppress(EmulationError):
            sandbox.wait_for(lambda: not _has_interface(), "the interface to go", timeout_s=10)
    except EmulationError as error:
        raise RunError(f"the gateway failed: {error}") from error


def _has_interface() -> bool:
    return INTERFACE in dict(socket.if_nameindex()).values()


def _serve(content: dict[str, object], name: str, endpoints: dict[str, str], keys: str) -> None:
    config = GatewayConfig.model_validate(content)
    ovs = switch.build(config, name, endpoints)
    site = config.sites[name]
    print(
        f"{name} is switch {site.number} and has the address {site.address} on {INTERFACE}, with "
        f"tunnels to {', '.join(endpoints)} ({ovs.datapath} datapath)",
        flush=True,
    )
    proxy.serve(switch.CONTROLLER_SOCKET, config.controller_address, Path(keys), ovs.check)
