"""The `mininet` backend: the real controller, server and clients on an emulated network."""

import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from flserver.errors import RunError
from flserver.results.summary import Summary, read_summary
from hybridflow_utils.errors import InputError
from mininet_topos import links, sandbox, topology
from mininet_topos.linux import EmulationError
from testbed.config import Experiment
from testbed.doctor import why_no_emulation
from testbed.emulation.job import EmulationJob, User

LONG_DELAY_MS = 10


def run(config: Experiment, out: Path, resume: bool, quiet: bool) -> None:
    """Train in a sandbox. The folder `out` gets the results."""
    layout = topology.build(config.network, config.seed)
    topology.check_emulable(layout)
    if reason := why_no_emulation():
        raise InputError(
            f"network.backend: this machine cannot emulate: {reason}. "
            "See `hybridflow doctor`, or set network.backend=sim"
        )
    job = EmulationJob(
        out=out.absolute(), resume=resume, quiet=quiet, user=User.current(), config=config
    )
    if not quiet:
        print(links.announcement(layout.links, config.network))
        print(
            f"Starting {len(layout.graph)} switches and {len(layout.clients)} clients", flush=True
        )
    try:
        sandbox.call(_supervise, job.model_dump_json())
    except EmulationError as error:
        raise RunError(str(error)) from error
    finally:
        Console().show_cursor()  # A server that is killed leaves its progress bar's cursor hidden.
    longest_ms = max((link.latency_ms for link in layout.links.values()), default=0.0)
    for caveat in caveats(read_summary(out), longest_ms):
        print(f"Warning: {caveat}", file=sys.stderr)


def caveats(summary: Summary, longest_delay_ms: float = 0.0) -> Iterator[str]:
    """Each way in which this machine, and not the config, set a run's times."""
    if summary.cpu_bound:
        yield (
            "the CPU, not the links, set this run's times. Leave the machine idle, scale "
            "network.capacity_mbps (or network.scale) and model.wire_bytes down together, or set "
            "network.mtu=9000"
        )
    if longest_delay_ms >= LONG_DELAY_MS and not summary.netem:
        yield (
            f"this kernel has no netem, so links of up to {longest_delay_ms:.0f} ms ran with no "
            "delay; network.backend=sim keeps it"
        )
    if summary.tasks_overran:
        yield f"{summary.tasks_overran} tasks trained for longer than client.compute_s states"


def _supervise(job_json: str) -> None:
    from testbed.emulation.stack import Stack  # Imports Mininet, which a machine may lack.

    stack = Stack(EmulationJob.model_validate_json(job_json))
    while stack.watch():
        pass
    stack.conclude()
