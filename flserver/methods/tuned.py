"""Our method: staggered coded transfers, a split only where it pays, and late changes."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic import Field

from flcommon.arrays import Arrays, apply_change, norm, weights
from flserver.aggregation import momentum
from flserver.aggregation.staleness import mix
from flserver.aggregation.whitening import whiten
from flserver.methods.base import Method, Round, completion_times
from flserver.partition import Split, fastest_first
from flserver.update import Forecast, Update
from hybridflow_utils.settings import Settings

#: What a late update is worth beside a fresh one, when a split is weighed.
LATE_WORTH = 0.5
#: A change that took more rounds than this counts as if it took this many.
MOST_ROUNDS_COUNTED = 4
#: A split must promise this much more progress a second than waiting for everyone.
MIN_GAIN = 1.15
#: The delivered model averages about the last 1 / AVERAGE_PARTS of the rounds so far.
AVERAGE_PARTS = 20
#: If the clients take back more than this share of a step, the next is their plain mean.
MOST_OVERSHOOT = 0.35


class TunedOptions(Settings):
    rate: float = Field(1.25, gt=0, description="The server's learning rate.")
    momentum: float = Field(0.8, ge=0, lt=1, description="The server's Nesterov momentum.")
    late_power: float = Field(
        0.5, ge=-1, le=1, description="A change counts the rounds that it took to this power."
    )
    whiten: bool = Field(True, description="Even each step out over its directions.")
    average: bool = Field(True, description="Deliver a running average of the global models.")
    split: bool = Field(True, description="Leave a tail of slow clients behind.")
    stagger: bool = Field(True, description="Let the controller order the downloads.")


def split_where_it_pays(times: Mapping[str, float]) -> Split:
    """Wait for the fastest clients that bring most useful updates a second, and at least half.

    A round of T seconds that waits for k clients gets k fresh updates, and T / t late ones
    from each other client that takes t.
    """
    order = fastest_first(times)
    times_s = [max(times[client], 1e-9) for client in order]
    late_rates = list(accumulate((1 / t for t in reversed(times_s)), initial=0.0))[::-1]

    def progress(k: int) -> float:
        gain = 1.0 if k == len(order) else MIN_GAIN
        return (k / times_s[k - 1] + LATE_WORTH * late_rates[k]) / gain

    best = max(range(len(order), (len(order) - 1) // 2, -1), key=progress)
    return Split(order[:best], order[best:])


def repeated(moves: Arrays, change: Arrays) -> float:
    """The share of `moves` that `change` makes again; negative if it takes some back."""
    length = norm(moves.values())
    along = sum(float(np.vdot(change[name], move)) for name, move in moves.items())
    return along / length**2 if length else 0.0


def rebased(update: Update, model: Arrays) -> Update:
    """A late update as a change to `model`, less the part of it that `model` has made since."""
    moves = {
        name: np.subtract(array, update.base[name], dtype=np.result_type(array, np.float32))
        for name, array in weights(model).items()
    }
    done = min(max(repeated(moves, update.change), 0.0), 1.0)
    rest = {name: update.change[name] - done * move for name, move in moves.items()}
    return replace(update, base=model, change=update.change | rest)


class Tuned(Method):
    scheduler = "tuned"
    codec = "int4"
    Options = TunedOptions
    options: TunedOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.staggers = self.options.stagger
        self._velocity: Arrays = {}
        self._last_moves: Arrays = {}
        self._average: Arrays = {}
        self._changes = momentum.ChangeSum()
        self._for_strategy: list[Update] = []

    def split(self, forecasts: Mapping[str, Forecast]) -> Split:
        if self.options.split and all(f.compute_s is not None for f in forecasts.values()):
            return split_where_it_pays(completion_times(forecasts))
        return super().split(forecasts)

    def receive(self, update: Update, round_: Round) -> bool:
        if update.staleness:
            update = rebased(update, self.model)
        if self.stage1.chosen_by_user:
            self._for_strategy.append(update)
        else:
            # Slow clients are heard less often, so each of their changes counts more.
            rounds = min(1 + update.staleness, MOST_ROUNDS_COUNTED)
            self._changes.add(update.change, update.examples * rounds**self.options.late_power)
        return True

    def merge(self) -> None:
        if self.stage1.chosen_by_user:
            self.publish(self.stage1.aggregate(self.model, self._for_strategy))
            self._for_strategy = []
        else:
            self._step()

    def _moves(self, change: Arrays) -> Arrays:
        """The weights' step: long and whitened, unless the last one went too far."""
        options = self.options
        if -repeated(self._last_moves, change) > MOST_OVERSHOOT:
            self._velocity = {}
            return weights(change)
        self._velocity = momentum.accelerate(self._velocity, change, options.momentum)
        moves = (
            (name, options.rate * (change[name] + options.momentum * speed))
            for name, speed in self._velocity.items()
        )
        return {name: whiten(move) if options.whiten else move for name, move in moves}

    def _step(self) -> None:
        change = self._changes.over(self._changes.share, self.model)
        self._changes = momentum.ChangeSum()
        self._last_moves = self._moves(change)
        change |= self._last_moves
        self.publish(apply_change(self.model, change))
        if self.options.average:
            newest = AVERAGE_PARTS / (self.version + AVERAGE_PARTS - 1)
            counts = {name: a for name, a in self.model.items() if a.dtype.kind != "f"}
            self._average = mix(self._average or self.model, self.model, newest) | counts

    def result(self) -> Arrays:
        return self._average or self.model

    def state(self) -> dict[str, Any]:
        return {
            "velocity": self._velocity,
            "last_moves": self._last_moves,
            "average": self._average,
            "version": self.version,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._velocity, self._last_moves = state["velocity"], state["last_moves"]
        self._average, self.version = state["average"], state["version"]
