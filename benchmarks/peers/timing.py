"""Timing a peer on Mininet."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hybridflow_utils.files import write_atomic
from mininet_topos import sandbox
from testbed.config import Experiment
from testbed.emulation.job import EmulationJob, User

Figures = dict[str, Any]


def timed(out: Path, measure: Callable[[str], Figures], config: Experiment) -> Figures:
    """Time a peer on Mininet, unless `out` has its figures."""
    result = out / "times.json"
    if not result.exists():
        print(f"running {out}", file=sys.stderr)
        shutil.rmtree(out, ignore_errors=True)
        (out / "logs").mkdir(parents=True)
        job = EmulationJob(out=out, resume=False, quiet=True, user=User.current(), config=config)
        write_atomic(result, json.dumps(sandbox.call(measure, job.model_dump_json()), indent=2))
    return json.loads(result.read_bytes())


def cautions(runs: dict[str, Figures]) -> Iterator[str]:
    """Where this machine may have set a time."""
    for name, run in runs.items():
        if run["cpu_bound"]:
            busy, behind = run["cpu_busy_share"], run["switch_behind_share"]
            yield f"{name} was CPU-bound: cores busy {busy:.0%}, switches behind {behind:.0%}"
        if run.get("tasks_overran") or any(f["overran"] for f in run.get("forms", {}).values()):
            yield f"{name} had tasks that took longer than their stated compute time"
