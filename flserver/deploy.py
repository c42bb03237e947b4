"""What an operator's `ServerApp` calls in place of `strategy.start`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flserver.aggregation.strategy import Roster
from flserver.config import TrainingConfig
from flserver.grids.base import TimedGrid
from flserver.grids.superlink import SuperLinkGrid
from flserver.results.layout import has_results
from flserver.round_loop import DEADLINE_FACTOR, LEAST_DEADLINE_S
from flserver.training import TrainingResult, train
from hybridflow_utils.config_files import validate
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from sdn_protocol.client import ZmqController

log = logging.getLogger(__name__)

#: How long the last evaluation waits for as many clients as the strategy wants.
EVALUATORS_WAIT_S = 10.0


def start(
    strategy: Strategy | None,
    grid: Grid,
    initial_arrays: ArrayRecord,
    num_rounds: int = 3,
    *,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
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
    Flower's run config has no None. Clients evaluate the final model only.
    """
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

    with ExitStack() as stack:
        remote = None
        if controller:
            remote = ZmqController(controller, keys=_path(keys), insecure=insecure)
            stack.enter_context(closing(remote))
        backend = "stream" if isinstance(grid, TimedGrid) else "superlink"
        if not isinstance(grid, TimedGrid):
            grid = stack.enter_context(SuperLinkGrid(grid, server_address))
        if not (resume and folder and has_results(folder)):
            evaluate(0, initial_arrays)
        outcome = train(
            grid,
            initial_arrays,
            method=method,
            config=config,
            evaluate=evaluate if evaluate_fn else None,
            strategy=strategy,
            train_config=train_config,
            controller=remote,
            server_address=server_address,
            out=folder,
            resume=resume,
            facts=lambda: {"backend": backend},
        )
        result.arrays, result.train_metrics_clientapp = outcome.arrays, outcome.train_metrics
        if strategy:
            result.evaluate_metrics_clientapp = _evaluate_on_clients(
                strategy, grid, outcome, evaluate_config or ConfigRecord(), config
            )
    return result


def _evaluate_on_clients(
    strategy: Strategy,
    grid: Grid,
    outcome: TrainingResult,
    evaluate_config: ConfigRecord,
    config: TrainingConfig,
) -> dict[int, MetricRecord]:
    """The strategy's federated evaluation of the final model, from those who answer in time."""
    number = outcome.rounds[-1].round
    longest_s = max(row.duration_s for row in outcome.rounds)
    timeout_s = config.deadline_s or max(LEAST_DEADLINE_S, DEADLINE_FACTOR * longest_s)
    roster = cast(Grid, Roster(grid, min(config.client_wait_s, EVALUATORS_WAIT_S)))
    try:
        tasks = strategy.configure_evaluate(number, outcome.arrays, evaluate_config.copy(), roster)
        metrics = strategy.aggregate_evaluate(
            number, grid.send_and_receive(tasks, timeout=timeout_s)
        )
    except Exception as error:  # Nothing that goes wrong here is worth the trained model.
        log.warning("the clients did not evaluate the final model: %r", error)
        return {}
    return {} if metrics is None else {number: metrics}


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
