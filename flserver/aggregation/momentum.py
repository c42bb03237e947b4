"""For the methods that merge changes: a running sum, and momentum."""

import copy
from collections.abc import Mapping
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

    def add(self, change: Mapping[str, np.ndarray], share: float) -> None:
        for name, array in change.items():
            term = np.multiply(array, share, dtype=np.result_type(array, np.float32))
            self._sum[name] = np.asarray(self._sum.get(name, 0.0) + term)
        self.count += 1
        self.share += share

    def absorb(self, other: "ChangeSum") -> None:
        self._sum |= {name: self._sum.get(name, 0.0) + term for name, term in other._sum.items()}
        self.count += other.count
        self.share += other.share

    def over(self, total: float, model: Arrays) -> Arrays:
        """The weights' sum divided by `total`, with the buffers' plain weighted mean."""
        buffers = arrays.buffers(model)
        means = arrays.cast_like({name: self._sum[name] / self.share for name in buffers}, buffers)
        return means | {name: self._sum[name] / total for name in arrays.weights(model)}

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
