"""examples/flower-app: by `flwr run` across real switches, and from a config."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from mininet_topos import sandbox
from tests.support import emulation, flower, streams

SERVER_IP, ENDPOINT = "10.0.0.1", "tcp://10.0.0.4:5555"
ROUNDS, SLOW_MBPS, FAST_MBPS = 2, 5, 6


def deploy_on_four_hosts(folder):
    """The SuperLink, two SuperNodes and the controller, each on a host of its own."""
    folder = Path(folder)
    links = [(1, 2, FAST_MBPS), (1, 3, SLOW_MBPS)]
    net = emulation.network(links, {"server": 1, "paris": 2, "oslo": 3, "control": 1})
    federation = flower.Federation(
        folder, lambda *args, **options: emulation.popen(net, *args, **options), SERVER_IP, 8000
    )
    config = {
        "listen": ENDPOINT,
        "keys": str(folder / "keys" / "controller"),
        "state_file": str(folder / "state.json"),
        "links": [{"a": a, "b": b, "capacity_mbps": mbps} for a, b, mbps in links],
    }
    (folder / "controller.yaml").write_text(json.dumps(config))
    federation.start(
        "control", "controller", sys.executable, "-m", "testbed", "controller",
        folder / "controller.yaml",
    )  # fmt: skip
    relay_openflow(net, "control")
    federation.start_superlink()
    sandbox.wait_for(lambda: listens(net, "paris", SERVER_IP, 8000), "the SuperLink", 120, 0.5)
    for part, name in enumerate(["paris", "oslo"]):
        federation.start_supernode(name, part, 2, 9094)
    federation.run(
        {
            "num-server-rounds": ROUNDS,
            "hidden-units": 4096,
            "method": "smartflow",
            "controller": ENDPOINT,
            "server-address": SERVER_IP,
            "keys": str(federation.keys),
            "out": str(folder / "run"),
        }
    )
    assert (folder / "run" / "summary.json").exists(), federation.log("flwr")
    return {
        "summary": json.loads((folder / "run" / "summary.json").read_text()),
        "tasks": list(csv.DictReader((folder / "run" / "tasks.csv").read_text().splitlines())),
        "network": json.loads((folder / "run" / "network.jsonl").read_text().splitlines()[-1]),
    }


def relay_openflow(net, host):
    """Stand in for a management network: carry the switches' calls to a host's loopback."""
    streams.Link("127.0.0.1:6653", port=6653, far_socket=lambda: emulation.host_socket(net, host))


def listens(net, host, address, port):
    with emulation.host_socket(net, host) as probe:
        probe.settimeout(1)
        return probe.connect_ex((address, port)) == 0


@pytest.mark.emulation
def test_flwr_run_trains_it_with_tls_node_authentication_and_a_controller(tmp_path):
    result = emulation.isolated(deploy_on_four_hosts, str(tmp_path), timeout_s=600)
    assert (result["summary"]["rounds"], result["summary"]["backend"]) == (ROUNDS, "superlink")
    assert result["summary"]["final_accuracy"] > 0.7
    assert result["network"]["paths"] == {
        "paris": {"s2c": [1, 2], "c2s": [2, 1]},
        "oslo": {"s2c": [1, 3], "c2s": [3, 1]},
    }
    merged = [task for task in result["tasks"] if task["outcome"] == "merged"]
    assert {task["client"] for task in merged} == {"paris", "oslo"}
    assert all(float(task["predicted_c2s_s"]) > 0 for task in merged)
    # A poll that notices an upload late shortens its time, so take each site's slowest.
    for site, mbps in ("paris", FAST_MBPS), ("oslo", SLOW_MBPS):
        own = [task for task in merged if task["client"] == site]
        assert max(float(t["c2s_s"]) / int(t["c2s_bytes"]) for t in own) > 8e-6 / mbps / 2


@pytest.mark.parametrize("backend", ["sim", pytest.param("mininet", marks=pytest.mark.emulation)])
def test_it_runs_from_its_config(tmp_path, backend):
    command = [sys.executable, "-m", "testbed", "run", "experiment.yaml", "--out", tmp_path / "run"]
    command.append(f"network.backend={backend}")
    subprocess.run(command, cwd=flower.EXAMPLE, check=True, timeout=flower.PATIENCE_S)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["backend"], summary["clients"]) == (backend, 4)
    assert summary["final_accuracy"] > 0.85
