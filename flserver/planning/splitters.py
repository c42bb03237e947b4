"""Splitters: which clients a round waits for."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

from flcommon import arrays
from flcommon.arrays import Arrays
from flserver.aggregation.importance import Importance
from flserver.aggregation.late_updates import MOST_DATA_BEHIND
from flserver.methods.base import Round, completion_times
from flserver.partition import Split, fastest_first, partition
from flserver.update import Forecast, Update

#: What a late update is worth beside a fresh one, when a split is weighed.
LATE_WORTH = 0.5
#: A split must promise this much more progress a second, and a round this much shorter.
LEAST_GAIN, LEAST_SAVING_S = 1.15, 0.25
#: A task may span this many rounds; the last of them waits for it.
MOST_ROUNDS_BEHIND = 4


class WaitForAll:
    def split(self, forecasts: Mapping[str, Forecast], round_: Round) -> Split:
        return Split(fastest_first(completion_times(forecasts)), [])

    def finished(self, round_: Round) -> bool:
        return not round_.waiting

    def received(self, update: Update) -> None:
        pass

    def merged(self, model: Arrays) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class PaperSplit(WaitForAll):
    """Algorithm 1, with the importance of Equations 11 and 12."""

    def __init__(self, lam: float, k_min: int | None, delta: float) -> None:
        self._lam, self._k_min, self._delta = lam, k_min, delta
        self.importance = Importance()
        self._updates: list[Update] = []

    def split(self, forecasts: Mapping[str, Forecast], round_: Round) -> Split:
        k_min = self._k_min or math.ceil(len(forecasts) / 2)
        weights = self.importance.weights(forecasts)
        return partition(completion_times(forecasts), weights, self._lam, k_min)

    def received(self, update: Update) -> None:
        self._updates.append(update)

    def merged(self, model: Arrays) -> None:
        norms = {update.client: _distance(update, model) for update in self._updates}
        self.importance, self._updates = self.importance.after(norms, self._delta), []

    def state(self) -> dict[str, Any]:
        return asdict(self.importance)

    def restore(self, state: dict[str, Any]) -> None:
        self.importance = Importance(state["mean"], state["norms"])


def _distance(update: Update, model: Arrays) -> float:
    """The gradient norm of Equation 11: from a client's weights to the new global ones."""
    finite = arrays.finite_part
    return arrays.norm(
        finite(update.base[name]) + update.change[name] - finite(weight)
        for name, weight in arrays.weights(model).items()
    )


def split_where_it_pays(
    forecasts: Mapping[str, Forecast], examples: Mapping[str, float], may_leave: Collection[str]
) -> Split:
    """Leave behind the slowest clients, where that brings more data's worth of updates a second.

    A round of T seconds gets a fresh update of each client that it waits for, and T / t late ones
    of each other client that takes t. Times are those of the whole round.
    """
    times = {client: f.completion_s + f.overhead_s for client, f in forecasts.items()}
    order, total = fastest_first(times), sum(examples.get(client, 0) for client in times)
    whole_s = max(times[order[-1]], 1e-9)
    best, best_rate = len(order), LEAST_GAIN / whole_s
    behind = late_rate = longest_s = 0.0
    for count in range(len(order) - 1, 0, -1):
        client = order[count]
        if client not in may_leave:
            break
        task_s = max(forecasts[client].task_s + forecasts[client].overhead_s, 1e-9)
        behind += examples[client] / total
        if behind > MOST_DATA_BEHIND:
            break
        late_rate += examples[client] / total / task_s
        longest_s = max(longest_s, task_s)
        round_s = max(times[order[count - 1]], longest_s / MOST_ROUNDS_BEHIND)
        rate = (1 - behind) / round_s + LATE_WORTH * late_rate
        if rate > best_rate and whole_s - round_s >= LEAST_SAVING_S:
            best, best_rate = count, rate
    return Split(order[:best], order[best:])


class SplitWhereItPays(WaitForAll):
    """Leaves behind only clients that `may_leave` names, for a few rounds, and not at the end."""

    def __init__(self, may_leave: Callable[[], Collection[str]]) -> None:
        self._may_leave = may_leave
        self._examples: dict[str, float] = {}

    def split(self, forecasts: Mapping[str, Forecast], round_: Round) -> Split:
        may_leave = () if round_.is_closing else self._may_leave()
        return split_where_it_pays(forecasts, self._examples, may_leave)

    def finished(self, round_: Round) -> bool:
        ages = (round_.in_flight.get(client, 0) for client in round_.left_behind)
        return not round_.waiting and max(ages, default=0) < MOST_ROUNDS_BEHIND - 1

    def received(self, update: Update) -> None:
        self._examples[update.client] = update.examples
