"""Flower's SuperExec for a site, which forks each task's process in place of starting Python anew.

Importing Flower costs over a CPU-second. A real site spends that on its own machine, but here all
sites would queue for the same cores in every round.
"""

import multiprocessing
import sys

from flwr.supercore.cli import flower_superexec
from flwr.supercore.superexec.executor.subprocess_executor import SubprocessExecutor
from flwr.supercore.superexec.executor.types import ExecutionSpec, LaunchResult
from flwr.supernode.cli import flwr_clientapp


def _run_task(spec: ExecutionSpec) -> None:
    address = spec.runtime_api_address
    sys.argv[1:] = ["--insecure", "--runtime-api-address", address, f"--token={spec.token}"]
    flwr_clientapp()


def _launch(self: SubprocessExecutor, spec: ExecutionSpec) -> LaunchResult:
    multiprocessing.get_context("fork").Process(target=_run_task, args=(spec,)).start()
    return LaunchResult.accepted()


if __name__ == "__main__":
    SubprocessExecutor.launch = _launch  # type: ignore[method-assign]
    flower_superexec()
