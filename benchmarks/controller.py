"""The controller's speed on Mininet with background traffic, beside Ryu's stock discovery.

`python -m benchmarks.controller` prints a Markdown table. It needs root.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from mininet_topos import sandbox, topology
from mininet_topos.background import Background
from mininet_topos.config import NetworkConfig
from mininet_topos.linux import run
from mininet_topos.network import EmulatedNetwork
from sdn_protocol.client import ZmqController
from sdn_protocol.messages import EstimateRequest

RYU_MANAGER = str(Path(sys.executable).with_name("ryu-manager"))
COMMANDS = {
    "ryu": [RYU_MANAGER, str(Path(__file__).parents[1] / "controller/hybridflow.py")],
    "os-ken": [sys.executable, "-m", "testbed", "controller"],
}
LIVE = ("gabriel/15/9", "gabriel/35/0")
MODEL_BYTES = 1_420_000
IDLE_S = 10


def _seconds_until(condition: Callable[[], object]) -> float:
    start = time.monotonic()
    sandbox.wait_for(condition, "the controller", timeout_s=120, every_s=0.02)
    return time.monotonic() - start


def _core_share(pid: int) -> float:
    def used_s() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = used_s()
    time.sleep(IDLE_S)
    return (used_s() - before) / IDLE_S


def _network(name: str, mbps: float) -> EmulatedNetwork:
    """A network whose switches call nobody yet."""
    config = NetworkConfig(topology=name, capacity_mbps=mbps, queue_packets=100)
    net = EmulatedNetwork(topology.build(config, 1), config)
    run("ovs-vsctl", *(w for n in net.layout.graph for w in ("--", "del-controller", f"s{n}")))
    return net


def _connect(net: EmulatedNetwork) -> None:
    commands = (("--", "set-controller", f"s{n}", "tcp:127.0.0.1:6653") for n in net.layout.graph)
    run("ovs-vsctl", "--no-wait", *(word for command in commands for word in command))


def ours(name: str, framework: str, mbps: float) -> list[str]:
    """Time discovery, estimates, idling, a repair and a restart."""
    net = _network(name, mbps)
    layout, links = net.layout, 2 * net.layout.graph.number_of_edges()
    clients = {host.name: host.ip for host in layout.clients}
    config, log = sandbox.PRIVATE / "controller.yaml", sandbox.PRIVATE / "controller.log"
    endpoint = f"ipc://{sandbox.PRIVATE}/controller"
    config.write_text(json.dumps({"listen": endpoint, "capacity_mbps": mbps}))
    with closing(ZmqController(endpoint, timeout_s=60)) as client, log.open("a") as output:

        def start() -> subprocess.Popen[bytes]:
            env = {**os.environ, "HYBRIDFLOW_CONFIG": str(config), "OMP_NUM_THREADS": "1"}
            return subprocess.Popen(COMMANDS[framework], env=env, stdout=output, stderr=output)

        def estimate(round: int) -> Any:
            # Leaving a client out of every other round makes paths change.
            asked = dict(list(clients.items())[round % 2 :])
            reply = client.estimate(
                EstimateRequest(
                    round=round, model_bytes=MODEL_BYTES, server=layout.server.ip, clients=asked
                )
            )
            assert not reply.unreachable, reply.unreachable
            return reply

        process = start()
        client.snapshot()
        _connect(net)
        discovery_s = _seconds_until(lambda: len(client.snapshot().links) == links)
        Background(net, seed=1)
        time.sleep(10)
        first_s = _seconds_until(lambda: estimate(0))
        later_s = []
        for round in range(1, 11):
            time.sleep(0.5)
            later_s.append(_seconds_until(lambda: estimate(round)))  # noqa: B023
        share = _core_share(process.pid)

        a, b = next(p.s2c for p in estimate(12).paths.values() if len(p.s2c) > 2)[:2]
        net.set_link(a, b, up=False)
        repair_s = _seconds_until(lambda: "a link failed" in log.read_text())
        process.kill()
        process.wait()
        start()
        restart_s = _seconds_until(lambda: estimate(14))
    return [
        f"{discovery_s:.2f} s",
        f"{share:.1%}",
        f"{first_s * 1e3:.0f} ms",
        f"{statistics.median(later_s) * 1e3:.0f} ms ({max(later_s) * 1e3:.0f})",
        f"{repair_s:.2f} s",
        f"{restart_s:.1f} s",
    ]


def stock(name: str, mbps: float) -> list[str]:
    """Time Ryu's own LLDP discovery, which measures and forwards nothing."""
    net = _network(name, mbps)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def known() -> int | None:
        with suppress(OSError):
            return len(json.load(opener.open("http://127.0.0.1:8080/v1.0/topology/links")))
        return None

    command = [RYU_MANAGER, "--observe-links", "ryu.app.rest_topology"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _seconds_until(lambda: known() == 0)
    _connect(net)
    discovery_s = _seconds_until(lambda: known() == 2 * net.layout.graph.number_of_edges())
    return [f"{discovery_s:.2f} s", f"{_core_share(process.pid):.1%}", "", "", "", ""]


def _row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbps", type=float, default=10, help="each link's capacity")
    args = parser.parse_args()
    steps = ("All links known", "Idle core", "First estimate", "Later: median (max)", "Repair")
    _row("Topology", "Controller", *steps, "Restart")
    _row(*["---"] * 8)
    for name in LIVE:
        for framework in ("ryu", "os-ken"):
            _row(name, f"ours on {framework}", *sandbox.call(ours, name, framework, args.mbps))
        _row(name, "Ryu's stock discovery", *sandbox.call(stock, name, args.mbps))


if __name__ == "__main__":
    main()
