"""The supervisor: as root in the sandbox, it starts each part of a run and watches over it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from importlib.resources import files

from hybridflow_utils.files import write_atomic
from mininet_topos import links, topology
from mininet_topos.background import Background
from mininet_topos.cpu import CpuVerdict, CpuWatch
from mininet_topos.events import Timeline
from mininet_topos.linux import EmulationError, favour
from mininet_topos.network import OPENFLOW_PORT, EmulatedNetwork
from mininet_topos.sandbox import python_path, wait_for
from sdn_protocol.client import ControllerError, ZmqController
from testbed.config import load
from testbed.doctor import ryu_manager
from testbed.emulation.fork_server import Child, ForkServer, failure
from testbed.emulation.job import (
    CONNECTED,
    CONTROLLER_ENDPOINT,
    DONE,
    FACTS,
    GO,
    SHARED,
    EmulationJob,
)
from testbed.folder import CONFIG

WARM_UP_POLLS = 3.5
"""The link store averages three samples, and the first poll may come at any moment."""
FLOW_STATS_S = 0.5
"""Open vSwitch brings its flow counters up to date this often, however often it is polled."""
WATCH_EVERY_S = 0.1
DISCOVERY_S = 120.0


class Stack:
    """A run that is training by the time the constructor returns.

    The slow steps overlap: torch and the data load while the controller and the switches start,
    and the clients join while the controller samples the background.
    """

    def __init__(self, job: EmulationJob) -> None:
        self.job = job
        self.config = job.config or load(job.out / CONFIG)
        self.layout = topology.build(self.config.network, self.config.seed)
        self._provenance = links.provenance(self.layout.links, self.config.network)
        self.processes: dict[str, Child] = {}
        SHARED.mkdir(mode=0o700)
        os.chown(SHARED, job.user.uid, job.user.gid)
        self._forks = ForkServer(job, self.config, self.layout)
        self.controller = self.start_controller()
        self.network = EmulatedNetwork(self.layout, self.config.network)
        self._await_links()
        background = Background(self.network, self.config.seed)
        wait_for(background.flowing, "the background traffic to flow", DISCOVERY_S)
        sample_s = max(self.config.controller.poll_interval_s, FLOW_STATS_S)
        sampled = time.monotonic() + WARM_UP_POLLS * sample_s
        for host in self.layout.server, *self.layout.clients:
            self.start(host.name, job.resume)
        while not CONNECTED.exists():
            if not self._serving():
                raise failure("the server ended before training began")
            time.sleep(0.02)
        start_s = float(CONNECTED.read_text())
        self._capacities, self._churn = Timeline(self.layout.changes), Timeline(self.layout.churn)
        self._churn.due(start_s)  # A client that is offline by now has not joined.
        if earlier := self._capacities.due(start_s):
            self.network.set_capacities(earlier)
            sampled = time.monotonic() + WARM_UP_POLLS * sample_s
        time.sleep(max(0.0, sampled - time.monotonic()))
        self._cpu = CpuWatch(self.network, background)
        self._publish(self._cpu.sample())
        background.begin(start_s)
        self._origin_s = time.monotonic() - start_s
        GO.touch()

    def start(self, host: str, resume: bool = False) -> None:
        """Start the server or a client, at first or after its process has ended."""
        self.processes[host] = self._forks.spawn(host, self.network.namespace(host), resume)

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

    def watch(self) -> bool:
        """Let a moment pass, and return whether the server is still at work."""
        self._follow_events(self._now_s() + WATCH_EVERY_S)
        self.network.ovs.check()
        self._publish(self._cpu.sample())
        return self._serving()

    def conclude(self) -> None:
        """Raise what stopped a server that has not finished its run."""
        if not DONE.exists():
            raise failure(f"the server ended early; see {self.job.log('server')}")

    def _now_s(self) -> float:
        return time.monotonic() - self._origin_s

    def _follow_events(self, until_s: float) -> None:
        """Wait until a time of the run, and make each change that comes due on the way."""
        while self._now_s() < until_s:
            next_s = min(until_s, self._capacities.next_s, self._churn.next_s)
            time.sleep(max(0.0, next_s - self._now_s()))
            self.network.set_capacities(self._capacities.due(self._now_s()))
            for client, online in self._churn.due(self._now_s()).items():
                process = self.processes[client]
                if not online:
                    process.signal(signal.SIGTERM)
                elif process.signalled or not process.alive():
                    process.signal(signal.SIGKILL)
                    self.start(client)

    def _serving(self) -> bool:
        return self.processes[self.layout.server.name].alive()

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

    def _publish(self, cpu: CpuVerdict) -> None:
        facts = {
            "backend": "mininet",
            "controller": "ryu" if ryu_manager() else "os-ken",
            "datapath": self.network.ovs.datapath,
            "netem": self.network.netem,
            "cpu_bound": cpu.bound,
            "cpu_busy_share": round(cpu.busy_share, 3),
            "switch_behind_share": round(cpu.behind_share, 3),
            **self._provenance,
        }
        write_atomic(FACTS, json.dumps(facts))
