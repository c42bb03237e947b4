"""Finds, builds and checks a Flower strategy."""

import time
from typing import Any

import flwr.serverapp.strategy as stock
from flwr.serverapp import Grid

from flserver.config import StrategyConfig
from flserver.errors import RunError
from hybridflow_utils.config_files import blame
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve

_STRATEGIES = {name: f"{stock.__name__}:{name}" for name in stock.__all__}


def find_strategy(config: StrategyConfig) -> Any:
    """The class, or the function, that makes the strategy of a config."""
    with blame("training.strategy.name"):
        return resolve(config.name, _STRATEGIES, "strategy")


def build_strategy(config: StrategyConfig) -> stock.Strategy:
    """Make the strategy of a config. Unless told otherwise, it goes on with a single client."""
    kind = find_strategy(config)
    try:
        strategy = kind(**config.args)
    except (TypeError, ValueError) as error:
        raise InputError(f"training.strategy.args: {error}") from error
    if not isinstance(strategy, stock.Strategy):
        raise InputError(f"training.strategy.name: '{config.name}' is not a Flower strategy")
    for floor in ("min_train_nodes", "min_evaluate_nodes", "min_available_nodes"):
        if floor not in config.args and getattr(strategy, floor, None) == 2:
            setattr(strategy, floor, 1)
    return strategy


def layers_of(strategy: stock.Strategy) -> list[stock.Strategy]:
    """A strategy and those it wraps, outermost first. Raises InputError if it cannot be run."""
    if not isinstance(strategy, stock.Strategy):
        raise InputError(
            f"{type(strategy).__name__} is not a strategy of Flower's Message API. In place of a "
            "legacy one from flwr.server.strategy, use its namesake in flwr.serverapp.strategy"
        )
    if not is_inherited(strategy, "start", stock.Strategy):
        raise InputError(
            f"{type(strategy).__name__} overrides start, which HybridFLow's own round loop "
            "replaces. Move that code into configure_train, aggregate_train or on_round"
        )
    layers = [strategy]
    while isinstance(inner := getattr(layers[-1], "strategy", None), stock.Strategy):
        layers.append(inner)
    if isinstance(layers[-1], stock.FedXgbBagging | stock.FedXgbCyclic):
        raise InputError(
            "boosted trees change their size, which no method here allows; use strategy.start"
        )
    return layers


def is_inherited(strategy: stock.Strategy, method: str, *kinds: type) -> bool:
    """Whether the strategy's `method` is that of one of `kinds`, with no code of the user's."""
    function = getattr(getattr(strategy, method), "__func__", None)
    return any(function is getattr(kind, method) for kind in kinds)


class BoundedGrid:
    """The grid as a strategy sees it while sampling, which would otherwise wait for ever."""

    def __init__(self, grid: Grid, wait_s: float) -> None:
        self._grid, self._wait_s, self._since = grid, wait_s, time.monotonic()
        self._nodes: list[int] = []

    def get_node_ids(self) -> list[int]:
        # Never fewer than before: a strategy waits for the count that it saw first.
        nodes = self._nodes = max(sorted(self._grid.get_node_ids()), self._nodes, key=len)
        if time.monotonic() - self._since > self._wait_s:
            raise RunError(
                f"the strategy still wants more than {len(nodes)} clients after {self._wait_s:g} s"
            )
        return nodes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)
