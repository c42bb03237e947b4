"""The controller, the switches and the background traffic of an emulated run."""

import json
import os
import subprocess
import sys
from contextlib import closing
from importlib.resources import files

from hybridflow_utils.files import write_atomic
from mininet_topos import topology
from mininet_topos.background import Background
from mininet_topos.linux import EmulationError, favour
from mininet_topos.network import OPENFLOW_PORT, EmulatedNetwork
from mininet_topos.sandbox import python_path, wait_for
from sdn_protocol.client import ControllerError, ZmqController
from testbed.config import load
from testbed.doctor import ryu_manager
from testbed.emulation.job import (
    CONTROLLER_ENDPOINT,
    SHARED,
    EmulationJob,
)
from testbed.folder import CONFIG

DISCOVERY_S = 120.0


class ControlledNetwork:
    """Made as root in the sandbox. It starts no thread or process before `start_network`."""

    def __init__(self, job: EmulationJob) -> None:
        self.job = job
        self.config = job.config or load(job.out / CONFIG)
        self.layout = topology.build(self.config.network, self.config.seed)
        SHARED.mkdir(mode=0o700)
        os.chown(SHARED, job.user.uid, job.user.gid)

    def start_network(self) -> Background:
        """Return once the controller knows every link and the background traffic flows."""
        self.controller = self.start_controller()
        self.network = EmulatedNetwork(self.layout, self.config.network)
        self._await_links()
        background = Background(self.network, self.config.seed)
        wait_for(background.flowing, "the background traffic to flow", DISCOVERY_S)
        return background

    def start_controller(self) -> subprocess.Popen[bytes]:
        """Start the controller: under the real `ryu-manager` where that is installed."""
        settings = self.config.controller.model_dump(mode="json") | {
            "listen": CONTROLLER_ENDPOINT,
            "keys": None,
            "openflow_host": "127.0.0.1",
            "openflow_port": OPENFLOW_PORT,
            "openflow_tls": None,
            "state_file": str(self.job.out / "logs" / "controller-state.json"),
        }
        path = SHARED / "controller.yaml"
        write_atomic(path, json.dumps(settings))
        command = [sys.executable, "-m", "testbed", "controller", str(path)]
        if manager := ryu_manager():
            command = [str(manager), str(files("controller") / "hybridflow.py")]
        user = self.job.user
        with user.acting():
            log = self.job.log("controller").open("ab")
        with log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "HYBRIDFLOW_CONFIG": str(path), "PYTHONPATH": python_path()},
                user=user.uid,
                group=user.gid,
                extra_groups=user.groups,
                start_new_session=True,
            )
        favour(process.pid)
        return process

    def _await_links(self) -> None:
        def all_known() -> bool:
            if self.controller.poll() is not None:
                lines = self.job.log("controller").read_text(errors="replace").strip().split("\n")
                raise EmulationError(f"the controller ended: {lines[-1]}")
            try:
                return len(controller.snapshot().links) == 2 * self.layout.graph.size()
            except ControllerError:
                return False

        with closing(ZmqController(CONTROLLER_ENDPOINT, timeout_s=1.0)) as controller:
            wait_for(all_known, "the controller to find every link", DISCOVERY_S, every_s=0.1)
