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
#: Flower's strategies sleep this long between their looks at the clients.
_POLL_S = 1.0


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
    return layers


def is_inherited(strategy: stock.Strategy, method: str, *kinds: type) -> bool:
    """Whether the strategy's `method` is that of one of `kinds`, with no code of the user's."""
    function = getattr(getattr(strategy, method), "__func__", None)
    return any(function is getattr(kind, method) for kind in kinds)


def is_flowers(code: object) -> bool:
    """Whether a class or function is one of those that come with Flower's strategies."""
    return getattr(code, "__module__", "").startswith(stock.__name__)


class BoundedGrid:
    """The grid as a strategy sees it while sampling, which would otherwise wait for ever."""

    def __init__(self, grid: Grid, wait_s: float) -> None:
        self._grid, self._wait_s = grid, wait_s
        self._waited_s, self._asked_s = 0.0, time.monotonic()
        self._nodes: list[int] = []

    def get_node_ids(self) -> list[int]:
        # A longer pause is the strategy's own work.
        self._waited_s += min(time.monotonic() - self._asked_s, _POLL_S)
        self._asked_s = time.monotonic()
        # Never fewer than before: a strategy waits for the count that it saw first.
        nodes = self._nodes = max(sorted(self._grid.get_node_ids()), self._nodes, key=len)
        if self._waited_s > self._wait_s:
            raise RunError(
                f"the strategy still wants more than {len(nodes)} clients after {self._wait_s:g} s"
            )
        return nodes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)
