"""Aggregators: what a round's updates make of the model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.npy import as_view
from flserver.aggregation import momentum
from flserver.aggregation.structure import keep_structure
from flserver.methods.base import Round
from flserver.update import Update, UpdateSum

if TYPE_CHECKING:
    from flserver.aggregation.stage1 import Stage1


class Aggregator:
    """Keeps the updates, and hands them to the Flower strategy."""

    def __init__(self, stage1: "Stage1") -> None:
        self._stage1 = stage1
        self._updates: list[Update] = []

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def step(self, model: Arrays, round_: Round) -> Arrays:
        """The next model, from the updates added since the last step."""
        updates, self._updates = self._updates, []
        return self._stage1.aggregate(model, updates)

    def result(self, model: Arrays) -> Arrays:
        return model

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class RunningMean(Aggregator):
    """FedAvg's weighted mean, summed as the updates come, so that no model of a client is kept."""

    def __init__(self, stage1: "Stage1") -> None:
        super().__init__(stage1)
        self._total: Arrays = {}
        #: Of FedAvg's mean of the replies that came as they were sent.
        self._types: dict[str, np.dtype] = {}

    def _accumulate(self, name: str, term: np.ndarray) -> None:
        self._total[name] = np.add(term, self._total.get(name, 0), out=np.asarray(term))

    def add(self, update: Update) -> None:
        if sent := self._stage1.as_sent(update):
            self._types = {
                n: np.result_type(self._types.get(n, a), a, 1.0) for n, a in sent.items()
            }
        for name, array in (sent or update.model()).items():
            self._accumulate(name, np.multiply(array, update.examples, dtype=np.float64))
        if update.reply:
            update.reply.content.pop(update.key, None)
        super().add(replace(update, base={}, change={}))

    def add_sum(self, summed: UpdateSum) -> None:
        for name, term in summed.total.items():
            self._accumulate(name, term)
        for update in summed.direct:
            self.add(update)

    def step(self, model: Arrays, round_: Round) -> Arrays:
        updates, self._updates = self._updates, []
        if not updates:
            return model
        self._stage1.aggregate_metrics(sorted(updates, key=lambda update: update.client))
        examples, stepped = sum(update.examples for update in updates), {}
        types = self._types or {
            name: np.result_type(old, 1.0) if self._stage1.as_flower else old.dtype
            for name, old in model.items()
        }
        for name, dtype in types.items():
            mean, old = self._total.pop(name) / examples, model.get(name)
            if old is not None and (old.dtype, old.shape) == (np.float64, mean.shape):
                # What no client changed must not drift by rounding.
                mean = np.where(np.isclose(mean, old, (len(updates) + 2) * 2.0**-53, 0), old, mean)
            stepped[name] = as_view(
                arrays.cast_like({name: mean}, {name: np.empty(0, dtype)})[name]
            )
        self._total, self._types = {}, {}
        return stepped


def by_strategy(stage1: "Stage1") -> Aggregator:
    """The aggregator that gives the strategy's own result with least memory."""
    return RunningMean(stage1) if stage1.is_plain_mean else Aggregator(stage1)


class Nesterov(RunningMean):
    """Nesterov momentum on the mean change."""

    def __init__(self, stage1: "Stage1", rate: float, momentum: float) -> None:
        super().__init__(stage1)
        self._rate, self._momentum = rate, momentum
        self._velocity: Arrays = {}

    def step(self, model: Arrays, round_: Round) -> Arrays:
        if (mean := super().step(model, round_)) is model:
            return model
        change = dict(arrays.Change(model, mean))
        self._velocity = momentum.accelerate(self._velocity, change, self._momentum)
        moves = {
            name: self._rate * (change[name] + self._momentum * speed)
            for name, speed in self._velocity.items()
        }
        return keep_structure(arrays.apply_change(model, change | moves), mean)

    def state(self) -> dict[str, Any]:
        return {"velocity": self._velocity}

    def restore(self, state: dict[str, Any]) -> None:
        self._velocity = state["velocity"]
