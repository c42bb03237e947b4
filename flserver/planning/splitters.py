"""Splitters: which clients a round waits for."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from flcommon import arrays
from flcommon.arrays import Arrays
from flserver.aggregation.importance import Importance
from flserver.methods.base import Round, completion_times
from flserver.partition import Split, fastest_first, partition
from flserver.update import Forecast, Update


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
