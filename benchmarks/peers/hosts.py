"""The emulated network that a peer runs on: that of `tuned`, with no paths asked for."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mininet_topos import linux
from mininet_topos.cpu import CpuWatch
from mininet_topos.linux import EmulationError
from testbed.emulation.controlled_network import ControlledNetwork
from testbed.emulation.job import EmulationJob

PATIENCE_S = 1800


class Hosts(ControlledNetwork):
    """Starts programs on the hosts. The controller forwards their traffic by the fewest hops."""

    def __init__(self, job_json: str) -> None:
        super().__init__(EmulationJob.model_validate_json(job_json))
        self._background = self.start_network()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, host: str, label: str, *command: object, **env: str) -> None:
        """Start a program as the user, with a log named `label`.

        All stay in one session. The kernel may share the CPU out by session, and many of them
        would starve the switches.
        """
        user, path = self.job.user, f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with user.acting():
            log = self.job.log(label).open("wb")
        with log, linux.inside(self.network.namespace(host)):
            self._processes[label] = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | env,
                user=user.uid,
                group=user.gid,
                extra_groups=user.groups,
            )

    def wait(self, done: Callable[[], object], each_look: Callable[[], object] = tuple) -> None:
        """Wait for `done`, unless a program ends first."""
        deadline = time.monotonic() + PATIENCE_S
        while not done():
            for label, process in self._processes.items():
                if process.poll() is not None and not done():
                    raise EmulationError(f"{label} ended early; see {self.job.log(label)}")
            if time.monotonic() > deadline:
                raise EmulationError(f"no result after {PATIENCE_S} s; see {self.job.out / 'logs'}")
            each_look()
            time.sleep(0.1)

    def measure(self, began: Path, ended: Path) -> dict[str, Any]:
        """Run the traffic's schedule from when one file appears until the other does.

        Return the figures on the CPU, by their names in a run's summary.
        """
        self.wait(began.exists)
        self._background.begin()
        watch = CpuWatch(self.network, self._background)
        self.wait(ended.exists, watch.sample)
        cpu = watch.sample()
        return {
            "cpu_bound": cpu.bound,
            "cpu_busy_share": cpu.busy_share,
            "switch_behind_share": cpu.behind_share,
        }
