"""Stock Flower's rounds on Mininet, on its own SuperLink and SuperNodes."""

import json
import math
import socket
import sys
from pathlib import Path
from typing import Any

from mininet_topos import linux
from testbed.emulation.job import DONE, GO, SHARED

APP = Path(__file__).with_name("flower_app")
PORT = 9093
#: A SuperNode's default address on its own host.
SUPERNODE = "127.0.0.1:9094"
#: Rounds that are timed for each form of the model.
ROUNDS = 3
#: The model is sent as this many arrays. Flower moves two at a time.
FORMS = (1, 4)


def measure(job_json: str) -> dict[str, Any]:
    """In a sandbox: the seconds of each round, with the model as one array and as several.

    One array costs the fewest requests, and several get more of a link that TCP shares.
    """
    from benchmarks.peers.hosts import Hosts  # Imports Mininet, which a machine may lack.

    hosts = Hosts(job_json)
    config, server, sites = hosts.config, hosts.layout.server, hosts.layout.clients
    assert config.model.wire_bytes is not None
    weights, address = config.model.wire_bytes // 4, f"{server.ip}:{PORT}"
    plan_file, result = SHARED / "plan.json", SHARED / "result.json"
    plan = {
        "sites": len(sites),
        "rounds": ROUNDS,
        "compute_s": config.client.compute_s,
        "forms": {n: [math.ceil(weights / n)] * n for n in FORMS},
        **{"began": str(GO), "ended": str(DONE), "result": str(result)},
    }
    with hosts.job.user.acting():
        plan_file.write_text(json.dumps(plan))
        (SHARED / server.name).mkdir()
        (SHARED / server.name / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\nown = {{address = "{address}", insecure = true}}\n'
        )

    def start(host: str, label: str, *command: object) -> None:
        offline = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "no_proxy": "*"}
        hosts.start(host, f"{host}-{label}", *command, FLWR_HOME=str(SHARED / host), **offline)

    def listens() -> bool:
        with linux.inside(hosts.network.namespace(server.name)), socket.socket() as probe:
            return probe.connect_ex((server.ip, PORT)) == 0

    superlink = ["flower-superlink", "--insecure", "--disable-runtime-dependency-installation"]
    start(server.name, "superlink", *superlink, "--host", server.ip, "--port", PORT)
    hosts.wait(listens)
    for number, site in enumerate(sites, 1):
        supernode = ["flower-supernode", "--insecure", "--isolation", "process"]
        supernode += ["--superlink", address, "--node-config", f"number={number}"]
        start(site.name, "supernode", *supernode)
        superexec = [sys.executable, "-m", "benchmarks.peers.superexec", "--insecure"]
        start(site.name, "superexec", *superexec, "--runtime-api-address", SUPERNODE)
    start(server.name, "run", "flwr", "run", APP, "--stream", "--run-config", f"plan='{plan_file}'")
    return hosts.measure(GO, DONE) | {"forms": json.loads(result.read_bytes())}
