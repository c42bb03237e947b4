"""One experiment, from its config to its report."""

import importlib
import json
from pathlib import Path

from flserver.results.layout import REPORT, has_results, is_finished, locked
from flserver.results.summary import Summary, read_summary
from hybridflow_utils.files import write_atomic
from mininet_topos.topology import build
from testbed import folder, outline
from testbed.config import Experiment
from testbed.outline import describe

BACKENDS = {"mininet": "testbed.emulation", "sim": "testbed.simulation"}
STOPPING_RULES = {
    ("training", name)
    for name in ("rounds", "target_accuracy", "max_time_s", "monitor", "monitor_goal", "patience")
}


def run(config: Experiment, out: Path, resume: bool = False, quiet: bool = False) -> Summary:
    """Train into the folder `out`, write its report, and return its summary.

    With `resume`, an unfinished run goes on from its last round. A finished one is left as it is,
    unless `config` changes when it stops.
    """
    out = out.resolve()
    with locked(out):
        config = outline.as_begun(config, out) if resume else config
        changed = folder.admit(config, out, resume)
        trains = not is_finished(out) or STOPPING_RULES.intersection(changed)
        if trains:
            _train(config, out, has_results(out), quiet)
        if trains or not (out / REPORT).exists():
            from testbed.report import write_report

            write_report(out)
        return read_summary(out)


def _train(config: Experiment, out: Path, resume: bool, quiet: bool) -> None:
    """Earlier results and their config stay as they are, until the server can go on from them."""
    backend = importlib.import_module(BACKENDS[config.network.backend])
    if not resume:
        folder.save_config(config, out)
        write_atomic(out / outline.NAME, json.dumps(describe(build(config.network, config.seed))))
    (out / "logs").mkdir(exist_ok=True)
    backend.run(config, out, resume, quiet)
