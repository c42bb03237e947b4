"""The outer optimiser: Nesterov momentum on the sites' mean change."""

import math
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from flcommon import arrays
from flcommon.arrays import Arrays
from flserver.aggregation.whitening import whiten

_LARGE = 2**16


class Directions(dict[str, np.ndarray]):
    """Arrays that start at zero. A large one is bfloat16, which is fine enough for a direction."""

    def like(self, name: str, weights: np.ndarray) -> np.ndarray:
        if name not in self:
            self[name] = np.zeros(weights.shape, bfloat16 if weights.size > _LARGE else np.float32)
        return self[name]

    def state(self) -> Arrays:
        return {
            n: a.view(np.uint16 if a.dtype == bfloat16 else a.dtype).copy() for n, a in self.items()
        }

    def restore(self, state: Arrays) -> None:
        self.update(
            {n: np.array(a.view(bfloat16) if a.dtype == np.uint16 else a) for n, a in state.items()}
        )


class OuterStep:
    """With `damping`, each step is whitened. With `trust_ratio`, it goes past the mean by at most
    that many times the spread of the sites' changes.
    """

    def __init__(
        self, rate: float, momentum: float, damping: float | None = None, trust_ratio: float = 0
    ) -> None:
        self.velocity = Directions()
        self._rate, self._momentum = rate, momentum
        self._damping, self._trust_ratio = damping, trust_ratio

    def propose(
        self, mean: np.ndarray, mean_square: float, velocity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step and the next velocity, given the mean of the sites' changes and of their
        squared norms.
        """
        velocity = np.asarray(self._momentum * velocity.astype(mean.dtype) + mean)
        step = np.asarray(self._rate * (mean + self._momentum * velocity))
        if self._damping is not None:
            step = whiten(step, self._damping)
        if self._trust_ratio:
            spread = math.sqrt(max(mean_square - arrays.square(mean), 0))
            if (length := math.sqrt(arrays.square(step - mean))) > self._trust_ratio * spread:
                step = mean + self._trust_ratio * spread / length * (step - mean)
        return step, velocity

    def state(self) -> dict[str, Any]:
        return {"velocity": self.velocity.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.velocity.restore(state.get("velocity", {}))
