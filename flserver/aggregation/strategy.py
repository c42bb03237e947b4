"""Stage 1: a stock Flower strategy chooses a round's clients and aggregates their updates."""

import copy
import logging
import random
import time
from collections.abc import Sequence
from typing import Any, cast

import flwr.serverapp.strategy as stock
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs.header import HEADER
from flcommon.records import from_record, to_record
from flserver.aggregation.privacy import Privacy
from flserver.config import StrategyConfig
from flserver.errors import RunError
from flserver.update import Update
from hybridflow_utils.config_files import blame
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve

log = logging.getLogger(__name__)

_STRATEGIES = {name: f"{stock.__name__}:{name}" for name in stock.__all__}
# These step past the clients' mean, which would drive a running variance below zero.
_OPTIMISERS = (stock.FedAvgM, stock.FedAdam, stock.FedAdagrad, stock.FedYogi, stock.QFedAvg)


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
    for floor in ("min_train_nodes", "min_available_nodes"):
        if floor not in config.args and getattr(strategy, floor, None) == 2:
            setattr(strategy, floor, 1)
    return strategy


class Roster:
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


class Stage1:
    """A Flower strategy, kept in step with a global model that others change too."""

    def __init__(self, strategy: stock.Strategy, chosen_by_user: bool = False) -> None:
        self.chosen_by_user = chosen_by_user
        self._layers = [strategy]  # outermost first; privacy wrappers hold another
        while isinstance(inner := getattr(self._layers[-1], "strategy", None), stock.Strategy):
            self._layers.append(inner)
        if isinstance(self._layers[-1], stock.FedXgbBagging | stock.FedXgbCyclic):
            raise InputError("boosted trees change their size, which no method here allows")
        self.privacy = Privacy.among(self._layers)
        #: What the strategy made of the clients' training metrics, by round.
        self.metrics: dict[int, MetricRecord] = {}
        self.examples_key: str = getattr(self._layers[-1], "weighted_by_key", "num-examples")
        self._round = 0

    def configure(
        self, number: int, model: ArrayRecord, config: ConfigRecord, roster: Roster, seed: str
    ) -> dict[int, RecordDict]:
        """The content of this round's task for each node that the strategy picks."""
        self._round = number
        for layer in self._layers:
            if isinstance(layer, stock.FedAvgM):
                layer.current_arrays = model  # It would step from its own copy and lose stage 2.
        if self.privacy:  # A private sample must not be one that anybody can work out.
            self.privacy.void()
        else:
            random.seed(seed)  # Flower's strategies sample from the global generator.
        grid = cast(Grid, roster)
        messages = list(self._layers[0].configure_train(number, model, config.copy(), grid))
        if self.privacy:
            self.privacy.open(number, messages)
        return {message.metadata.dst_node_id: message.content for message in messages}

    def aggregate(self, model: Arrays, updates: Sequence[Update]) -> Arrays:
        """The strategy's aggregate; `model` itself if it gives none that is sound."""
        if not updates or (self.privacy and not self.privacy.releases(len(updates))):
            return model
        updates = sorted(updates, key=lambda update: update.client)
        record, metrics = self._layers[0].aggregate_train(self._round, _as_stock_replies(updates))
        if metrics is not None:
            self.metrics[self._round] = metrics
        if record is None:
            return model
        result = from_record(record)
        if isinstance(self._layers[0], _OPTIMISERS):
            own = [arrays.buffers(update.change) for update in updates]
            result |= arrays.average(own, [update.examples for update in updates])
        if not all(np.isfinite(array).all() for array in result.values()):
            log.warning("round %d: the strategy's aggregate is not finite; left out", self._round)
            return model
        return arrays.cast_like(result, model)

    def state(self) -> list[dict[str, Any]]:
        """A copy of each layer's arrays, such as its moments, and its clipping norm."""
        return [
            {
                name: copy.deepcopy(value)
                for name, value in vars(layer).items()
                if name != "current_arrays" and _is_state(name, value)
            }
            for layer in self._layers
        ]

    def restore(self, state: list[dict[str, Any]]) -> None:
        for layer, saved in zip(self._layers, state, strict=False):
            vars(layer).update({name: saved[name] for name in saved.keys() & vars(layer).keys()})


def _is_state(name: str, value: Any) -> bool:
    if isinstance(value, dict | list):
        items = list(value.values()) if isinstance(value, dict) else value
        return bool(items) and all(isinstance(item, np.ndarray | np.generic) for item in items)
    return isinstance(value, np.ndarray) or name == "clipping_norm"


def _as_stock_replies(updates: Sequence[Update]) -> list[Message]:
    """The replies as a strategy expects them: whole models, and the same metrics in each.

    A strategy raises an error if one client's records differ from the others'.
    """
    replies = [cast(Message, update.reply) for update in updates]
    (arrays_key,), (metrics_key,) = (
        replies[0].content.array_records,
        replies[0].content.metric_records,
    )
    shapes = [{(key, np.shape(value)) for key, value in u.metrics.items()} for u in updates]
    common = sorted(key for key, _ in set.intersection(*shapes))
    for update, reply in zip(updates, replies, strict=True):
        (sent,) = reply.content.array_records.values()
        as_sent = HEADER not in reply.content and not update.staleness
        as_sent &= list(sent) == list(update.base)
        reply.content = RecordDict(
            {
                **{key: r for key, r in reply.content.config_records.items() if key != HEADER},
                arrays_key: sent if as_sent else to_record(update.model()),
                metrics_key: MetricRecord({key: update.metrics[key] for key in common}),
            }
        )
    return replies
