"""A real controller process."""

import json
import os
import subprocess
import sys
from pathlib import Path

from mininet_topos.sandbox import wait_for
from sdn_protocol.client import ZmqController
from sdn_protocol.messages import EstimateRequest

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "ryu": [str(Path(sys.executable).with_name("ryu-manager")), "controller/hybridflow.py"],
    "os-ken": [sys.executable, "-m", "testbed", "controller"],
}


class LiveController:
    """Starts a controller whose state and log lie in `folder`. No config means no config file."""

    def __init__(self, folder, framework="ryu", **config):
        self.log = Path(folder, "controller.log")
        self._command = COMMANDS[framework]
        self._env = {**os.environ, "XDG_STATE_HOME": str(folder), "OMP_NUM_THREADS": "1"}
        self._env.pop("HYBRIDFLOW_CONFIG", None)
        if config:
            file = Path(folder, "controller.yaml")
            file.write_text(json.dumps(config))
            self._env["HYBRIDFLOW_CONFIG"] = str(file)
        self.endpoint = config.get("listen", "tcp://127.0.0.1:5555")
        self.client = ZmqController(self.endpoint, timeout_s=60)
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=ROOT, env=self._env, stdout=log, stderr=log
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def links(self):
        return {(link.src, link.dst): link for link in self.client.snapshot().links}

    def wait_for_links(self, count):
        wait_for(lambda: len(self.links()) == count, f"{count} directed links", 60)

    def estimate(self, clients, model_bytes=10**6, round=1, **options):
        return self.client.estimate(
            EstimateRequest(
                round=round, model_bytes=model_bytes, server="10.0.0.1", clients=clients, **options
            )
        )

    def route(self, clients, **options):
        """The first estimate that reaches every client. One gives hosts only 1.5 s to answer."""
        replies = []

        def reaches_all():
            replies.append(self.estimate(clients, **options))
            return not replies[-1].unreachable

        wait_for(reaches_all, "a path to every client")
        return replies[-1]

    def wait_for_log(self, words):
        wait_for(lambda: words in self.log.read_text(), f"the controller to say '{words}'")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        log = self.log.read_text()
        assert "Traceback" not in log, log
