"""Stage 1: a Flower strategy chooses a round's clients and aggregates their updates."""

import copy
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import mode
from typing import Any, cast

import flwr.serverapp.strategy as stock
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flcommon import arrays, flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import NONE
from flcommon.records import from_record, to_record
from flserver.aggregation.strategy import is_flowers, is_inherited, layers_of
from flserver.aggregation.structure import keep_structure
from flserver.errors import RunError
from flserver.update import Update

log = logging.getLogger(__name__)

_ADAPTIVE = (stock.FedAdam, stock.FedAdagrad, stock.FedYogi)
#: These step past the clients' mean, which would drive a variance below zero.
_OPTIMISERS = (stock.FedAvgM, stock.QFedAvg, *_ADAPTIVE)

Number = bool | int | float


class Stage1:
    """A Flower strategy and its config, kept in step with a model that others change too."""

    #: Whether the strategy's result may rest only on one update of each sampled client.
    is_private = False
    #: Whether the strategy gets the replies as they were sent, and its aggregate is the next model
    #: whatever its names, shapes and types. Otherwise the model keeps those that it began with.
    as_flower = False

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
        #: What the strategy made of the clients' training metrics, by round.
        self.metrics: dict[int, MetricRecord] = {}
        #: The arrays that tasks carry, where that has become only some of the model's.
        self.names: list[str] | None = None
        self._round = 0
        self._config_before: dict[str, Any] = {}
        self._first_settings = self._settings()

    def is_stock(self) -> bool:
        """Whether all of the aggregation is Flower's own code, for arrays that are alike."""
        grows = isinstance(self._layers[-1], stock.FedXgbBagging | stock.FedXgbCyclic)
        return not grows and all(is_flowers(layer.aggregate_train) for layer in self._layers)

    def _is_optimiser(self) -> bool:
        return is_inherited(self.strategy, "aggregate_train", *_OPTIMISERS)

    @property
    def coarsest_codec(self) -> str:
        """The most that `auto` may take. An adaptive step magnifies the error of small changes."""
        if any(isinstance(layer, _ADAPTIVE) for layer in self._layers):
            return NONE
        is_linear = self.is_plain_mean or isinstance(self.strategy, stock.FedAvgM)
        return "int4" if is_linear else "int8"

    def is_spent(self) -> bool:
        """Whether a privacy budget allows no further round."""
        return False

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
            if isinstance(layer, stock.FedAvgM) and not self.as_flower:
                layer.current_arrays = model  # It would step from its own copy and lose stage 2.
        with _seeded(seed):
            return list(self.strategy.configure_train(number, model, self.config, grid))

    def admit(self, update: Update) -> Update:
        """An update as the gate and the method are to see it."""
        return update

    def aggregate(self, model: Arrays, updates: Sequence[Update]) -> Arrays:
        """The strategy's aggregate; `model` itself if it gives none."""
        if not (updates or self.as_flower):
            return model
        updates = sorted(updates, key=lambda update: update.client)
        trained = [self._shown(update) for update in updates]
        record = self._ask(updates, [to_record(each) for each in trained])
        if record is None:
            return model
        try:
            result = from_record(record)
            if not self.as_flower:
                result = arrays.conform(result, model, is_mean=True)
        except ValueError as error:
            raise RunError(f"the strategy's aggregate does not fit the model: {error}") from error
        if self.as_flower:
            self.names = None
            return result
        if self._is_optimiser():
            result = keep_structure(result, arrays.average(trained, [u.examples for u in updates]))
        for name, array in result.items():
            if (~np.isfinite(array) & np.isfinite(model[name])).any():
                log.warning("round %d: the aggregate's array %r is not finite", self._round, name)
                return model
        if not self.is_stock():
            self.names = list(result)
        return model | result

    @staticmethod
    def as_sent(update: Update) -> Arrays | None:
        """The model in a client's reply, if the reply still holds it."""
        record = update.reply.content.get(update.key) if update.reply else None
        return from_record(record) if isinstance(record, ArrayRecord) else None

    def _shown(self, update: Update) -> Arrays:
        """A client's model as the strategy gets it. Flower's own want all that they sent."""
        if (sent := self.as_sent(update)) is not None:
            return sent
        model = update.model()
        return self.shared_part(model) if self.is_stock() else {n: model[n] for n in update.sent}

    def aggregate_metrics(self, updates: Sequence[Update]) -> None:
        """For a plain mean that is summed elsewhere: let the strategy see the metrics alone."""
        self._ask(updates, [ArrayRecord() for _ in updates])

    def _ask(self, updates: Sequence[Update], models: list[ArrayRecord]) -> ArrayRecord | None:
        replies = self._alike if self.is_stock() and updates else _restored
        return self._aggregate_by(self.strategy, replies(updates, models))

    def _aggregate_by(self, strategy: stock.Strategy, replies: list[Message]) -> ArrayRecord | None:
        record, metrics = strategy.aggregate_train(self._round, replies)
        if metrics is not None:
            self.metrics[self._round] = metrics
        return record

    def _alike(self, updates: Sequence[Update], models: Sequence[ArrayRecord]) -> list[Message]:
        """The replies for Flower's own aggregation, some of which goes by the arrays' order."""
        order = mode(tuple(model) for model in models)
        replies = alike_replies(
            [cast(Message, update.reply) for update in updates],
            [update.metrics for update in updates],
            getattr(self._layers[-1], "train_metrics_aggr_fn", None),
        )
        for reply, model in zip(replies, models, strict=True):
            reply.content[updates[0].key] = ArrayRecord({name: model[name] for name in order})
        return replies

    def _settings(self) -> list[dict[str, Number]]:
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
                for first, now in zip(self._first_settings, self._settings(), strict=True)
            ],
            "names": self.names,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """A number that the user has set anew for this resume stays as they set it."""
        for layer, saved in zip(self._layers, state["arrays"], strict=False):
            vars(layer).update({name: saved[name] for name in saved.keys() & vars(layer).keys()})
        for holder, changed in zip(self._holders(), state.get("changed", ()), strict=False):
            holder.update({n: now for n, (first, now) in changed.items() if holder.get(n) == first})
        self.names = state.get("names")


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


def _is_state(name: str, value: Any) -> bool:
    if name == "current_arrays":
        return False
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and _is_state(name, list(value.values()))
    items = value if isinstance(value, list) else [value] * isinstance(value, np.ndarray)
    is_array = [isinstance(item, np.ndarray | np.generic) for item in items]
    return bool(items) and all(is_array) and all(item.dtype.kind in "fiub" for item in items)


def alike_replies(
    replies: Sequence[Message], all_metrics: Sequence[Mapping[str, Any]], aggregate: object
) -> list[Message]:
    """Replies with no arrays, and only the metrics that all have, as Flower's strategies demand.

    If the function that is to `aggregate` them is Flower's, lists must also be of one length.
    """
    by_shape = is_flowers(aggregate)
    kinds = [{(key, by_shape and np.shape(m[key])) for key in m} for m in all_metrics]
    common = {key for key, _ in set.intersection(*kinds)}
    name = next(iter(replies[0].content.metric_records), "metrics")
    alike = []
    for reply, metrics in zip(replies, all_metrics, strict=True):
        kept = MetricRecord({key: value for key, value in metrics.items() if key in common})
        content = RecordDict({**reply.content.config_records, name: kept})
        alike.append(flower_internals.with_content(reply, content))
    return alike


def _restored(updates: Sequence[Update], models: Sequence[ArrayRecord]) -> list[Message]:
    """The replies as the clients' apps made them."""
    replies = []
    for update, model in zip(updates, models, strict=True):
        reply = cast(Message, update.reply)
        content = {name: record.copy() for name, record in reply.content.items()}
        if update.key and update.key not in content:
            content = {update.key: model, **content}
        replies.append(flower_internals.with_content(reply, RecordDict(content)))
    return replies
