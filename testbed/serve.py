"""The training server of an experiment: the round loop, with a log file and live progress."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flclient.workloads.workload import Workload
from flserver.grids.base import TimedGrid
from flserver.planning.controller_link import ControllerLink
from flserver.results.store import RunStore
from flserver.results.summary import Summary
from flserver.training import App, Training
from sdn_protocol.client import Controller
from testbed import folder
from testbed.config import Experiment
from testbed.terminal import round_progress

LOGGERS = ("flserver", "flclient", "controller", "netsim", "mininet_topos", "testbed", "flwr")


def serve(
    config: Experiment,
    workload: Workload,
    grid: TimedGrid,
    controller: Controller | None,
    server_address: str,
    out: Path,
    resume: bool,
    facts: Callable[[], dict[str, Any]],
    quiet: bool,
) -> Summary:
    """Run the rounds on `grid` and return the summary, which `facts` adds to.

    `testbed.run` holds the lock on `out`, from another process on Mininet.
    """
    with _logging_to(out / folder.SERVER_LOG), round_progress(config, quiet) as show:
        app = App(
            workload.initial_arrays(),
            evaluate_fn=workload.evaluate,
            on_round=lambda row, _, metrics: show(row, metrics),
            data_digest=workload.data_digest,
        )
        link, store = ControllerLink(controller, server_address, grid.now), RunStore(out, resume)
        training = Training(grid, app, config.method, config.training, link, store, config.seed)
        if resume:  # Only now can nothing be refused any more.
            folder.save_config(config, out)
        return training.run(facts).summary


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Send our log and Flower's to a file instead of the terminal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in LOGGERS]
    before = [(logger.handlers, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers = [file]
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, (handlers, level) in zip(loggers, before, strict=True):
            logger.handlers = handlers
            logger.setLevel(level)
        file.close()
