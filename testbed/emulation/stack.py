"""The supervisor: as root in the sandbox, it starts each part of a run and watches over it."""

import json
import signal
import time

from hybridflow_utils.files import write_atomic
from mininet_topos import links
from mininet_topos.cpu import CpuVerdict, CpuWatch
from mininet_topos.events import Timeline
from testbed.doctor import ryu_manager
from testbed.emulation.controlled_network import ControlledNetwork
from testbed.emulation.fork_server import Child, ForkServer, failure
from testbed.emulation.job import (
    CONNECTED,
    DONE,
    FACTS,
    GO,
    EmulationJob,
)

WARM_UP_POLLS = 3.5
"""The link store averages three samples, and the first poll may come at any moment."""
FLOW_STATS_S = 0.5
"""Open vSwitch brings its flow counters up to date this often, however often it is polled."""
WATCH_EVERY_S = 0.1


class Stack(ControlledNetwork):
    """A run that is training by the time the constructor returns.

    The slow steps overlap: torch and the data load while the controller and the switches start,
    and the clients join while the controller samples the background.
    """

    def __init__(self, job: EmulationJob) -> None:
        super().__init__(job)
        self._provenance = links.provenance(self.layout.links, self.config.network)
        self.processes: dict[str, Child] = {}
        self._forks = ForkServer(job, self.config, self.layout)
        background = self.start_network()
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
