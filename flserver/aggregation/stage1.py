"""Stage 1: a Flower strategy chooses a round's clients and aggregates their updates."""

import copy
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import flwr.serverapp.strategy as stock
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flcommon import arrays, flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import NONE
from flcommon.records import from_record, to_record
from flserver.aggregation.strategy import is_inherited, layers_of
from flserver.aggregation.structure import keep_structure
from flserver.errors import RunError
from flserver.update import Update

log = logging.getLogger(__name__)

_ADAPTIVE = (stock.FedAdam, stock.FedAdagrad, stock.FedYogi)
#: These step past the clients' mean, which would drive a variance below zero.
_OPTIMISERS = (stock.FedAvgM, stock.QFedAvg, *_ADAPTIVE)
#: An aggregate this near to the clients' mean, as a share of its change, is that mean.
_NEAR = 1e-2

Number = bool | int | float


class Stage1:
    """A Flower strategy and its config, kept in step with a model that others change too."""

    #: Whether the strategy's result may rest only on one update of each sampled client.
    is_private = False

    def __init__(
        self,
        strategy: stock.Strategy,
        chosen_by_user: bool = False,
        config: ConfigRecord | None = None,
    ) -> None:
        self.strategy, self.chosen_by_user = strategy, chosen_by_user
        self._layers = layers_of(strategy)
        self.config = ConfigRecord() if config is None else config
        self.examples_key: str = getattr(self._layers[-1], "weighted_by_key", "num-examples")
        #: Whether it aggregates by Flower's own weighted mean, which can be summed as updates come.
        self.is_plain_mean = is_inherited(strategy, "aggregate_train", stock.FedAvg)
        #: Whether it is known to filter no update, so that one may be merged beside it.
        self.takes_any_update = self.is_plain_mean or self._is_optimiser()
        #: Whether every aggregate so far has been the clients' weighted mean.
        self.acts_as_mean = True
        #: What the strategy made of the clients' training metrics, by round.
        self.metrics: dict[int, MetricRecord] = {}
        #: The arrays that tasks carry, where that has become only some of the model's.
        self.names: list[str] | None = None
        #: Whether this round's tasks ask for what the last one's did, but for the round's number.
        self.repeats_tasks = True
        self._kinds: set[str] = set()
        self._round = 0
        self._config_before: dict[str, Any] = {}
        self._first_settings = self.settings()

    def is_stock(self) -> bool:
        """Whether all of the aggregation is Flower's own code."""
        modules = (layer.aggregate_train.__module__ for layer in self._layers)
        return all(module.startswith(stock.__name__) for module in modules)

    def _is_optimiser(self) -> bool:
        return is_inherited(self.strategy, "aggregate_train", *_OPTIMISERS)

    @property
    def coarsest_codec(self) -> str:
        """The most that `auto` may take. An adaptive step magnifies the error of small changes."""
        if any(isinstance(layer, _ADAPTIVE) for layer in self._layers):
            return NONE
        is_linear = self.acts_as_mean or isinstance(self.strategy, stock.FedAvgM)
        return "int4" if is_linear else "int8"

    def codec(self, asked: str | None, default: str) -> str:
        """The codec of uploads."""
        return asked or default

    def shared_part(self, model: Arrays) -> Arrays:
        """As under Flower, arrays that an aggregate lacks are the sites' own from then on."""
        return model if self.names is None else {name: model[name] for name in self.names}

    def configure(
        self, number: int, model: ArrayRecord, grid: Grid, seed: str | None
    ) -> list[Message]:
        """This round's tasks. A round that asks again starts from the config that it found."""
        if number == self._round:
            self.config.clear()
            self.config.update(self._config_before)
        self._round, self._config_before = number, copy.deepcopy(dict(self.config))
        for layer in self._layers:
            if isinstance(layer, stock.FedAvgM):
                layer.current_arrays = model  # It would step from its own copy and lose stage 2.
        with _seeded(seed):
            tasks = list(self.strategy.configure_train(number, model, self.config, grid))
        before, self._kinds = self._kinds, set(map(_kind, tasks))
        self.repeats_tasks = self._kinds <= before
        return tasks

    def aggregate(self, model: Arrays, updates: Sequence[Update]) -> Arrays:
        """The strategy's aggregate; `model` itself if it gives none that is sound."""
        if not updates:
            return model
        updates = sorted(updates, key=lambda update: update.client)
        trained = [self._shown(update) for update in updates]
        mean = None
        if self._is_optimiser() or (self.acts_as_mean and not self.is_plain_mean):
            mean = _mean(trained, updates)
        record = self._ask(updates, [to_record(each) for each in trained])
        if record is None:
            return model
        try:
            result = arrays.conform(from_record(record), model, is_mean=True)
        except ValueError as error:
            raise RunError(f"the strategy's aggregate does not fit the model: {error}") from error
        self.acts_as_mean &= self.is_plain_mean or _is_near(result, mean, model)
        # Further arrays, such as SCAFFOLD's controls, go into state that the mean does not show.
        self.acts_as_mean &= not any(u.reply and u.reply.content.array_records for u in updates)
        if mean and self._is_optimiser():
            result = keep_structure(result, mean)
        for name, array in result.items():
            if (~np.isfinite(array) & np.isfinite(model[name])).any():
                log.warning(
                    "round %d: the strategy's aggregate is left out: array %r is not finite",
                    self._round,
                    name,
                )
                return model
        if not self.is_stock():
            self.names = list(result)
        return model | result

    def _shown(self, update: Update) -> Arrays:
        """A client's model as the strategy gets it. Flower's own want the same arrays of all."""
        model = update.model()
        if self.is_stock() or not update.sent:
            return self.shared_part(model)
        return {name: model[name] for name in update.sent}

    def aggregate_metrics(self, updates: Sequence[Update]) -> None:
        """For a plain mean that is summed elsewhere: let the strategy see the metrics alone."""
        self._ask(updates, [ArrayRecord() for _ in updates])

    def _ask(self, updates: Sequence[Update], models: list[ArrayRecord]) -> ArrayRecord | None:
        replies = as_stock_replies(updates, models, strict=self.is_stock())
        record, metrics = self.strategy.aggregate_train(self._round, replies)
        if metrics is not None:
            self.metrics[self._round] = metrics
        return record

    def settings(self) -> list[dict[str, Number]]:
        """The numbers in the config, and among each layer's attributes."""
        return [
            {name: value for name, value in holder.items() if isinstance(value, Number)}
            for holder in self._holders()
        ]

    def _holders(self) -> list[Any]:
        return [self.config, *map(vars, self._layers)]

    def state(self) -> dict[str, Any]:
        """Each layer's arrays, such as its moments, and the numbers that the run has changed."""
        return {
            "arrays": [
                {name: copy.deepcopy(v) for name, v in vars(layer).items() if _is_state(name, v)}
                for layer in self._layers
            ],
            "changed": [
                {name: [first.get(name), now[name]] for name in now if first.get(name) != now[name]}
                for first, now in zip(self._first_settings, self.settings(), strict=True)
            ],
            "names": self.names,
            "acts_as_mean": self.acts_as_mean,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """A number that the user has set anew for this resume stays as they set it."""
        for layer, saved in zip(self._layers, state["arrays"], strict=False):
            vars(layer).update({name: saved[name] for name in saved.keys() & vars(layer).keys()})
        for holder, changed in zip(self._holders(), state.get("changed", ()), strict=False):
            holder.update({n: now for n, (first, now) in changed.items() if holder.get(n) == first})
        self.names, self.acts_as_mean = state.get("names"), state.get("acts_as_mean", True)


def _kind(task: Message) -> str:
    configs = task.content.config_records.values()
    settings = [item for config in configs for item in config.items() if item[0] != "server-round"]
    return repr((task.metadata.message_type, settings))


@contextmanager
def _seeded(seed: str | None) -> Iterator[None]:
    """Flower's strategies sample from the global generator. It is left as it was found."""
    if seed is None:
        yield
        return
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


def _mean(models: Sequence[Arrays], updates: Sequence[Update]) -> Arrays | None:
    if any(model.keys() != models[0].keys() for model in models):
        return None
    return arrays.average(models, [update.examples for update in updates])


def _is_near(result: Arrays, mean: Arrays | None, base: Arrays) -> bool:
    if mean is None or mean.keys() != result.keys():
        return False
    names = [name for name, array in mean.items() if not arrays.is_statistic(name, array)]
    finite = arrays.finite_part
    gap, change = (
        arrays.norm(finite(other[name]) - finite(mean[name]) for name in names)
        for other in (result, base)
    )
    return gap <= _NEAR * change


def _is_state(name: str, value: Any) -> bool:
    if name == "current_arrays":
        return False
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and _is_state(name, list(value.values()))
    items = value if isinstance(value, list) else [value] * isinstance(value, np.ndarray)
    is_array = [isinstance(item, np.ndarray | np.generic) for item in items]
    return bool(items) and all(is_array) and all(item.dtype.kind in "fiub" for item in items)


def common_metrics(all_metrics: Sequence[Mapping[str, Any]]) -> list[MetricRecord]:
    """The metrics that all clients report. Flower raises an error if one client's differ."""
    shapes = [{(key, np.shape(value)) for key, value in m.items()} for m in all_metrics]
    common = {key for key, _ in set.intersection(*shapes)}
    return [MetricRecord({k: v for k, v in m.items() if k in common}) for m in all_metrics]


def as_stock_replies(
    updates: Sequence[Update], models: Sequence[ArrayRecord], strict: bool
) -> list[Message]:
    """The replies as the clients' apps made them. If `strict`, cut to what all have alike."""
    replies = []
    alike = common_metrics([update.metrics for update in updates])
    for update, model, metrics in zip(updates, models, alike, strict=True):
        reply = cast(Message, update.reply)
        content: dict[str, Any]
        if strict:
            name = next(iter(cast(Message, updates[0].reply).content.metric_records), "metrics")
            content = {updates[0].key: model, name: metrics, **reply.content.config_records}
        else:
            content = {update.key: model, **{k: r.copy() for k, r in reply.content.items()}}
        replies.append(flower_internals.with_content(reply, RecordDict(content)))
    return replies
