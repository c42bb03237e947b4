"""What an operator's `ServerApp` calls in place of `strategy.start`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flserver.aggregation.strategy import layers_of
from flserver.config import TrainingConfig
from flserver.grids.base import TimedGrid
from flserver.grids.superlink import SuperLinkGrid
from flserver.planning.controller_link import ControllerLink
from flserver.results.layout import locked
from flserver.results.store import RunStore
from flserver.training import App, Training
from hybridflow_utils.config_files import validate
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from sdn_protocol.client import ZmqController

log = logging.getLogger(__name__)

#: How long the first round waits for nodes that are online and have not answered.
GREETING_WAIT_S = 60.0


def start(
    strategy: Strategy | None,
    grid: Grid,
    initial_arrays: ArrayRecord,
    num_rounds: int = 3,
    *,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    evaluate_every: int = 1,
    on_round: Callable[[int, ArrayRecord, MetricRecord], None] | None = None,
    method: str = "tuned",
    controller: str | None = None,
    server_address: str = "",
    keys: str | Path | None = None,
    insecure: bool = False,
    out: str | Path | None = None,
    resume: bool = False,
    **training: Any,
) -> Result:
    """Train with `method`, aggregating by `strategy`, and return what `strategy.start` would.

    `grid` is the one that Flower hands the `ServerApp`, or a `StreamGrid`. `controller` is the
    controller's ZeroMQ endpoint; without one the clients are split on their measured times. With
    one, `server_address` is the IPv4 address at which the clients reach this server, and beyond
    loopback it takes `keys` or `insecure`. `out` is the run's folder, from which `resume` goes
    on. Other keywords are those of `TrainingConfig`. An empty string stands for None, since
    Flower's run config has no None.

    Sites evaluate every `evaluate_every` rounds and in the last; 0 is never. `on_round` is called
    with each round's number, model and metrics.
    """
    if strategy is not None:
        layers_of(strategy)
    if not (isinstance(evaluate_every, int) and evaluate_every >= 0):
        raise InputError(f"evaluate_every must be 0 or a count of rounds, not {evaluate_every!r}")
    config = _training_config(strategy, num_rounds, training)
    if controller:
        _check_address(server_address)
    folder = _path(out)
    if resume and not folder:
        raise InputError("resume needs the run's folder: set out")
    _show_logs()
    result = Result()

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        metrics = evaluate_fn(server_round, arrays) if evaluate_fn else None
        if metrics is not None:
            result.evaluate_metrics_serverapp[server_round] = metrics
        return metrics

    within_reach = strategy, train_config, evaluate_config
    app = App(
        initial_arrays,
        strategy,
        train_config,
        ConfigRecord() if evaluate_config is None else evaluate_config,
        evaluate if evaluate_fn else None,
        evaluate_every,
        on_round and (lambda row, arrays, metrics: on_round(row.round, arrays, metrics)),
        steers=bool(evaluate_fn) and any(each is not None for each in within_reach),
    )
    with ExitStack() as stack:
        remote = store = None
        if controller:
            remote = ZmqController(controller, keys=_path(keys), insecure=insecure)
            stack.enter_context(closing(remote))
        if folder:
            stack.enter_context(locked(folder))
            store = RunStore(folder, resume)
        is_new = not (store and store.saved)
        backend = "stream" if isinstance(grid, TimedGrid) else "superlink"
        if not isinstance(grid, TimedGrid):
            grid = _greeted(stack.enter_context(SuperLinkGrid(grid, server_address)), grid, config)
        link = ControllerLink(remote, server_address, grid.now)
        run = Training(grid, app, method, config, link, store)
        first_scores = evaluate(0, initial_arrays) if is_new else None
        trained = run.run(lambda: {"backend": backend}, first_scores)
    if link.rounds_unrouted:
        log.warning("the controller routed nobody in %d of the rounds", link.rounds_unrouted)
    result.arrays, result.train_metrics_clientapp = trained.arrays, trained.train_metrics
    result.evaluate_metrics_clientapp = trained.evaluate_metrics
    return result


def _greeted(grid: SuperLinkGrid, flowers: Grid, config: TrainingConfig) -> TimedGrid:
    """Wait for the nodes that are online to answer their greeting: Flower would start with all."""
    until_s = grid.now() + min(config.client_wait_s, GREETING_WAIT_S)
    while grid.now() < until_s and set(flowers.get_node_ids()) - grid.sites().keys():
        grid.wait(1.0)
    return grid


def _training_config(
    strategy: Strategy | None, rounds: int, training: dict[str, Any]
) -> TrainingConfig:
    min_clients = max(1, getattr(strategy, "min_available_nodes", 1))
    given = {key: value for key, value in training.items() if value != ""}
    settings = {"rounds": rounds, "min_clients": min_clients, **given}
    return validate(TrainingConfig, settings, "deploy.start")


def _check_address(server_address: str) -> None:
    try:
        IPv4Address(server_address)
    except ValueError:
        raise InputError(
            "with a controller, server_address must be the IPv4 address at which the clients "
            f"reach this server, not '{server_address}'"
        ) from None


def _path(text: str | Path | None) -> Path | None:
    return user_path(text) if text else None


def _show_logs() -> None:
    """Flower sets up only its own logger, and streams whatever reaches stderr."""
    logger = logging.getLogger("flserver")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
