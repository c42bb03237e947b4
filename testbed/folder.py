"""An experiment's config in its run's folder, and which configs may go on from it."""

import itertools
from pathlib import Path

from flserver.results import layout
from flserver.results.layout import (
    has_results,
    locked,
    refuse_foreign,
    starts_with,
)
from hybridflow_utils.config_files import read_config, validate
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import write_atomic
from testbed import outline
from testbed.config import HEADER, Experiment
from testbed.keypaths import ABSENT, Key, differences

CONFIG, SERVER_LOG = "config.yaml", "logs/server.log"
#: Keys that say when to stop or how to use this machine. A run may go on with other values.
FREE_ON_RESUME = (
    "training.rounds",
    "training.target_accuracy",
    "training.monitor",
    "training.monitor_goal",
    "training.patience",
    "training.max_time_s",
    "training.max_norm_ratio",
    "training.max_examples_ratio",
    "training.deadline_s",
    "training.min_clients",
    "training.client_wait_s",
    "training.metrics_port",
    "controller.listen",
    "controller.metrics_host",
    "controller.metrics_port",
    "client.workers",
    "per_method",
    "target_from",
    "import_from",
    "derived",
)


def save_config(config: Experiment, out: Path) -> None:
    """Write the config that the run in `out` follows from now on."""
    write_atomic(out / CONFIG, config.to_yaml())


def home_of(config_file: Path) -> Path | None:
    """The folder of the run whose own config this is, if it is one's."""
    out = config_file.parent
    is_own = config_file.name == CONFIG and starts_with(out / outline.NAME, outline.MARK)
    return out if is_own else None


def admit(config: Experiment, out: Path, resume: bool) -> list[Key]:
    """Refuse a folder that `config` may not write to. Return the keys that a resume changes."""
    saved = out / CONFIG
    if not layout.admit(out, resume, HEADER, CONFIG, outline.NAME, SERVER_LOG):
        refuse_foreign(out / outline.NAME, outline.MARK)
        return []
    if not saved.is_file():
        raise InputError(f"{out} holds results but no config.yaml, so it cannot be resumed")
    before = outline.as_begun(validate(Experiment, read_config(saved), str(saved)), out)
    changes = list(differences(before.tree(), config.tree()))
    for key, old, new in changes:
        if not {key[0], ".".join(key[:2])}.intersection(FREE_ON_RESUME):
            was, now = ("unset" if value is ABSENT else f"{value!r:.80}" for value in (old, new))
            raise InputError(
                f"{saved}: {'.'.join(key)} was {was} and is now {now}, so that run cannot go on; "
                "restore the value, or change --out"
            )
    _require_same_topology(config, out)
    return [key for key, _, _ in changes]


def _require_same_topology(config: Experiment, out: Path) -> None:
    from mininet_topos.topology import build  # Imports TopoHub, which a report does without.

    now = outline.Outline(**outline.describe(build(config.network, config.seed)))
    if (before := outline.read(out)) and before.differs_from(now):
        raise InputError(
            f"network.topology: {config.network.topology} is no longer the network in "
            f"{out / outline.NAME}, so that run cannot go on; restore the file, or change --out"
        )


def move_aside(out: Path) -> Path | None:
    """Rename a folder with results to the first free one of NAME.1, NAME.2, ... and return that."""
    if not has_results(out):
        return None
    with locked(out):
        names = (out.with_name(f"{out.name}.{number}") for number in itertools.count(1))
        return out.rename(next(name for name in names if not name.exists()))
