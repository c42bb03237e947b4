"""HybridFLow as its paper gives it: the decisions of Algorithm 2."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pydantic import Field

from flcommon import arrays
from flserver.aggregation import staleness
from flserver.aggregation.importance import Importance
from flserver.aggregation.staleness import Decay
from flserver.methods.base import Method, Round, completion_times
from flserver.methods.synchronous import SmartFlow
from flserver.partition import Split, partition
from flserver.update import Forecast, Update
from hybridflow_utils.settings import Settings


class MixingOptions(Settings):
    """Equation 16, with the values of the paper's experiments."""

    alpha: float = Field(0.75, gt=0, le=1, description="The base mixing rate.")
    staleness: Decay = Field("exponential", description="The staleness function.")
    a: float = Field(0.25, ge=0, description="How fast that function falls.")

    def effective_alpha(self, age: int) -> float:
        return staleness.effective_alpha(self.alpha, self.staleness, age, self.a)


class HybridOptions(MixingOptions):
    lam: float = Field(0.35, ge=0, le=1, description="The weight of staleness in Equation 15.")
    k_min: int | None = Field(None, ge=1, description="Fewest synchronous clients; null is half.")
    delta: float = Field(0.5, ge=0, le=1, description="The smoothing of Equation 11.")


class HybridFlow(Method):
    strategy = SmartFlow.strategy
    Options = HybridOptions
    options: HybridOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.importance = Importance()
        self._updates: list[Update] = []

    def split(self, forecasts: Mapping[str, Forecast]) -> Split:
        k_min = self.options.k_min or math.ceil(len(forecasts) / 2)
        weights = self.importance.weights(forecasts)
        return partition(completion_times(forecasts), weights, self.options.lam, k_min)

    def receive(self, update: Update, round_: Round) -> bool:
        self._updates.append(update)
        return True

    def merge(self) -> None:
        updates, self._updates = self._updates, []
        sync = [update for update in updates if not update.late]
        late = [update for update in updates if update.late]
        model = self.stage1.aggregate(self.model, sync)
        alphas = [self.options.effective_alpha(update.staleness) for update in late]
        if sum(alphas):
            share = staleness.collective_alpha(
                _examples(late), _examples(sync), alphas, self.options.alpha
            )
            model = staleness.mix(model, staleness.late_average(late, alphas), share)
        self.publish(model)
        norms = {update.client: _distance(update, model) for update in updates}
        self.importance = self.importance.after(norms, self.options.delta)

    def state(self) -> dict[str, Any]:
        return asdict(self.importance)

    def restore(self, state: dict[str, Any]) -> None:
        self.importance = Importance(**state)


def _examples(updates: list[Update]) -> float:
    return sum(update.examples for update in updates)


def _distance(update: Update, model: arrays.Arrays) -> float:
    """The gradient norm of Equation 11: from a client's weights to the new global ones."""
    return arrays.norm(
        update.base[name] + update.change[name] - weight
        for name, weight in arrays.weights(model).items()
    )
