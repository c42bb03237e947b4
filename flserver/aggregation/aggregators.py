"""Aggregators: what a round's updates make of the model."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.npy import as_view
from flserver.aggregation.outer_step import OuterStep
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
        #: For each array, the examples of the clients that left it out of their replies.
        self._left_out = Counter[str]()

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
        self._left_out.update(dict.fromkeys(update.left_out, update.examples))
        super().add(replace(update, base={}, change={}))

    def add_sum(self, summed: UpdateSum) -> None:
        for name, term in summed.total.items():
            self._accumulate(name, term)
        for update in summed.direct:
            self.add(update)

    def step(self, model: Arrays, round_: Round) -> Arrays:
        updates, self._updates, left_out, self._left_out = (
            self._updates,
            [],
            self._left_out,
            Counter(),
        )
        if not updates:
            return model
        self._stage1.aggregate_metrics(sorted(updates, key=lambda update: update.client))
        examples, stepped = sum(update.examples for update in updates), {}
        types = self._types or {
            name: np.result_type(old, 1.0) if self._stage1.as_flower else old.dtype
            for name, old in model.items()
        }
        types |= {name: model[name].dtype for name in left_out}
        for name in [n for n in model if n in types] if left_out else types:
            dtype, old = types[name], model.get(name)
            if name not in self._total:
                stepped[name] = model[name]
                continue
            if name in left_out:
                self._accumulate(name, np.multiply(model[name], left_out[name], dtype=np.float64))
            mean = self._total.pop(name) / examples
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
    """The mean, and then the outer step, for the arrays that came in the replies.

    With `declared`, only those that every client's declared loop trains take the step, within a
    trust region. The last tenth of the rounds then takes plain means, so that the model settles.
    """

    def __init__(
        self,
        stage1: "Stage1",
        rate: float,
        momentum: float,
        whitens: bool = False,
        declared: bool = False,
    ) -> None:
        super().__init__(stage1)
        self.outer, self.declared = OuterStep(rate, momentum, whitens, declared), declared
        self._squares = Counter[str]()  # of the clients' changes, times their examples

    def add(self, update: Update) -> None:
        for name in update.change.keys() & (
            update.declaration.trained if update.declaration else ()
        ):
            self._squares.update({name: update.examples * arrays.square(update.change[name])})
        super().add(update)

    def step(self, model: Arrays, round_: Round) -> Arrays:
        names = arrays.weights(model).keys() & self._total.keys() - self._left_out.keys()
        for update in self._updates if self.declared else ():
            names &= update.declaration.trained if update.declaration else set()
        examples, squares = sum(update.examples for update in self._updates), self._squares
        mean, self._squares = super().step(model, round_), Counter()
        if not names or (self.declared and round_.is_closing):
            return mean
        stepped = dict(mean)
        for name in (n for n in names if n in mean and mean[n].shape == model[n].shape):
            change = arrays.finite_part(arrays.difference(name, model[name], mean[name]))
            velocity = self.outer.velocity.like(name, change)
            step, velocity[...] = self.outer.propose(change, squares[name] / examples, velocity)
            stepped[name] = np.asarray(arrays.finite_part(model[name]) + step, model[name].dtype)
        return keep_structure(stepped, mean)

    def state(self) -> dict[str, Any]:
        return self.outer.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.outer.restore(state)
