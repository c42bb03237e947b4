"""Aggregators: what a round's updates make of the model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flcommon import arrays
from flcommon.arrays import Arrays
from flserver.aggregation import momentum
from flserver.aggregation.structure import keep_structure, moved
from flserver.methods.base import Round
from flserver.update import Update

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
        self._sum = momentum.ChangeSum()

    def add(self, update: Update) -> None:
        self._sum.add(update.change, update.examples)
        self._sum.add_weighted(update.total.items())
        super().add(replace(update, base={}, change={}, held={}, total={}))

    def _take(self) -> momentum.ChangeSum:
        """The sum so far. The strategy is shown the metrics that came with it."""
        if self._updates:
            self._stage1.aggregate_metrics(sorted(self._updates, key=lambda u: u.client))
        changes, self._sum, self._updates = self._sum, momentum.ChangeSum(), []
        return changes

    def step(self, model: Arrays, round_: Round) -> Arrays:
        changes = self._take()
        if not changes.count:
            return model
        return {name: moved(name, old, changes.take_mean(name)) for name, old in model.items()}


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
        changes = self._take()
        if not changes.count:
            return model
        change = changes.over(changes.share, model)
        self._velocity = momentum.accelerate(self._velocity, change, self._momentum)
        moves = {
            name: self._rate * (change[name] + self._momentum * speed)
            for name, speed in self._velocity.items()
        }
        stepped, mean = (arrays.apply_change(model, each) for each in (change | moves, change))
        return keep_structure(stepped, mean)

    def state(self) -> dict[str, Any]:
        return {"velocity": self._velocity}

    def restore(self, state: dict[str, Any]) -> None:
        self._velocity = state["velocity"]
