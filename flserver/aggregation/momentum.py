"""For the methods that merge changes: a running sum, and momentum."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays


class ChangeSum:
    """Adds changes up as they come, so that none has to be kept."""

    def __init__(self) -> None:
        self.count = 0
        self.share = 0.0
        self._sum: Arrays = {}

    def add(self, change: Arrays, share: float) -> None:
        self.add_weighted(
            (name, np.multiply(array, share, dtype=np.result_type(array, np.float32)))
            for name, array in change.items()
        )
        self.count += 1
        self.share += share

    def add_weighted(self, terms: Iterable[tuple[str, np.ndarray]]) -> None:
        """Take over arrays that are already multiplied by shares, which `add` counts."""
        for name, term in terms:
            if name in self._sum:
                self._sum[name] += term
            else:
                self._sum[name] = np.asarray(term)

    def absorb(self, other: "ChangeSum") -> None:
        self._sum |= {name: self._sum.get(name, 0.0) + term for name, term in other._sum.items()}
        self.count += other.count
        self.share += other.share

    def over(self, total: float, model: Arrays) -> Arrays:
        """The weights' sum divided by `total`, with the buffers' plain weighted mean."""
        buffers = arrays.buffers(model)
        means = arrays.cast_like({name: self._sum[name] / self.share for name in buffers}, buffers)
        return means | {name: self._sum[name] / total for name in arrays.weights(model)}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._sum[name]

    def take_mean(self, name: str) -> np.ndarray:
        """One array's weighted mean, which leaves the sum, so that its memory can be reused."""
        mean = self._sum.pop(name)
        mean /= self.share
        return mean

    def state(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def accelerate(velocity: Arrays, change: Arrays, momentum: float) -> Arrays:
    """The weights' new velocity; an empty one stands for rest."""
    moves = arrays.weights(change)
    return {
        name: momentum * velocity.get(name, 0.0) + arrays.finite_part(move)
        for name, move in moves.items()
    }
