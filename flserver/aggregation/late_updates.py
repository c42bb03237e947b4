"""Policies for late updates: what becomes of a client that a round does not wait for."""

from collections.abc import Callable
from dataclasses import replace

from flcommon.arrays import Arrays
from flserver.aggregation import staleness
from flserver.aggregation.aggregators import Aggregator
from flserver.methods.base import Round
from flserver.update import Update


class DropLate:
    """Throws late updates away."""

    def receive(self, update: Update, aggregator: Aggregator) -> bool:
        if not update.late:
            aggregator.add(update)
        return not update.late

    def merge(self, model: Arrays, aggregator: Aggregator, round_: Round) -> Arrays:
        return aggregator.step(model, round_)


class DropStale(DropLate):
    """Throws away only what missed its own round."""

    def receive(self, update: Update, aggregator: Aggregator) -> bool:
        return super().receive(replace(update, awaited=True), aggregator)


class MixInLate(DropLate):
    """The paper's stage 2."""

    def __init__(self, alpha_base: float, effective_alpha: Callable[[int], float]) -> None:
        self._alpha_base, self._effective_alpha = alpha_base, effective_alpha
        self._late: list[Update] = []
        self._sync_examples = 0.0

    def receive(self, update: Update, aggregator: Aggregator) -> bool:
        if super().receive(update, aggregator):
            self._sync_examples += update.examples
        else:
            self._late.append(update)
        return True

    def merge(self, model: Arrays, aggregator: Aggregator, round_: Round) -> Arrays:
        model = super().merge(model, aggregator, round_)
        late, sync_examples = self._late, self._sync_examples
        self._late, self._sync_examples = [], 0.0
        alphas = [self._effective_alpha(update.staleness) for update in late]
        if not sum(alphas):
            return model
        late_examples = sum(update.examples for update in late)
        share = staleness.collective_alpha(late_examples, sync_examples, alphas, self._alpha_base)
        return staleness.mix(model, staleness.late_average(late, alphas), share)
