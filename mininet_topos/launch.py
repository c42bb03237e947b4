"""`python -m mininet_topos.launch TOPOLOGY`: a network and Mininet's prompt, for a controller."""

import argparse
import signal
import socket
import sys
import threading
from contextlib import suppress

from hybridflow_utils.config_files import validate
from hybridflow_utils.errors import InputError
from mininet_topos import links, linux, sandbox, topology
from mininet_topos.config import LAWS, NetworkConfig


def main() -> int:
    """Run the launcher, and return its exit status."""
    args = _parser().parse_args()
    try:
        if args.seed < 0 or not 0 < args.port < 2**16:
            raise InputError("options: --seed must not be negative, and --port is 1 to 65535")
        config = validate(
            NetworkConfig,
            {
                "topology": args.topology,
                "capacity_mbps": args.capacity_mbps,
                "scale": args.scale,
                "clients": args.clients,
                "background": {"protocol": args.background, "law": args.law},
            },
            "options",
        )
        layout = topology.build(config, args.seed)
        topology.check_emulable(layout)
        config = config.model_copy(update=_frame_settings(layout))
        print(links.announcement(layout.links, config))
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C belongs to Mininet's prompt.
        sandbox.call(_session, config.model_dump_json(), args.seed, args.controller, args.port)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except (linux.EmulationError, OSError) as error:
        print(f"{error}; see `hybridflow doctor`", file=sys.stderr)
        return 1
    return 0


def _frame_settings(layout: topology.Layout) -> dict[str, int]:
    """Jumbo frames where full-sized background would take more than one core to forward."""
    fast = any(link.capacity_mbps > 20 for link in layout.links.values())
    return {"mtu": 9000 if fast else 1500, "queue_packets": 170 if fast else 100}


def _parser() -> argparse.ArgumentParser:
    usual = NetworkConfig()
    parser = argparse.ArgumentParser(
        prog="python -m mininet_topos.launch",
        description="Start a network with background traffic and Mininet's prompt.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("topology", help="a TopoHub name, or a GraphML, GML, CSV or node-link JSON file")
    add("--controller", default="127.0.0.1", help="address of the running controller")
    add("--port", type=int, default=6653, help="its OpenFlow port")
    add("--capacity-mbps", type=float, help="rate of each link, where not the file's or 100")
    add("--scale", type=float, default=usual.scale, help="factor on every rate")
    add("--clients", type=int, help="client hosts, where not one per switch")
    add("--background", default=usual.background.protocol, help="tcp, udp or none")
    add("--law", default=usual.background.law, help=", ".join(LAWS))
    add("--seed", type=int, default=1, help="of the background rates")
    return parser


def _session(config_json: str, seed: int, host: str, port: int) -> None:
    from mininet.cli import CLI
    from mininet.log import setLogLevel

    from mininet_topos.background import Background
    from mininet_topos.network import OPENFLOW_PORT, EmulatedNetwork

    config = NetworkConfig.model_validate_json(config_json)
    listener = socket.create_server(("127.0.0.1", OPENFLOW_PORT), backlog=1024)
    network = EmulatedNetwork(topology.build(config, seed), config)
    threading.Thread(target=_relay, args=(listener, (host, port)), daemon=True).start()
    Background(network, seed).begin()
    print(f"The switches call {host}:{port}. The server is {network.layout.server.ip}.", flush=True)
    setLogLevel("output")
    CLI.readlineInited = True  # Or root would write a history file into the user's home.
    CLI(network.mininet)


def _relay(listener: socket.socket, controller: tuple[str, int]) -> None:
    """Carry each switch's connection out of the sandbox to the controller."""
    linux.join(sandbox.OUTSIDE)
    while True:
        near = listener.accept()[0]
        try:
            far = socket.create_connection(controller)
        except OSError:
            near.close()
            continue
        for ends in (near, far), (far, near):
            threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(2**16):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    sys.exit(main())
