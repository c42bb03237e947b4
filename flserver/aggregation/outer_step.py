"""The outer optimiser: Nesterov momentum on the sites' mean change."""

import math
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from flcommon import arrays
from flcommon.arrays import Arrays
from flserver.aggregation.whitening import whiten

#: Whitening raises directions less that are weaker than this share of the mean, in squared size.
DAMPING = 0.01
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
    """With `trust_region`, a step passes the mean only as far as one of two signs allows.

    Either the sites' changes cancel in their mean, as in FedExP (Jhunjhunwala et al., 2023), or
    that mean goes on along the velocity.
    """

    def __init__(
        self, rate: float, momentum: float, whitens: bool = False, trust_region: bool = False
    ) -> None:
        self.velocity = Directions()
        self._rate, self._momentum, self._whitens, self._trust_region = (
            rate,
            momentum,
            whitens,
            trust_region,
        )

    def propose(
        self, mean: np.ndarray, mean_square: float, velocity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step and the next velocity, given the mean of the sites' changes and of their
        squared norms.
        """
        carried = self._momentum * velocity.astype(mean.dtype)
        velocity = np.asarray(carried + mean)
        step = np.asarray(self._rate * (mean + self._momentum * velocity))
        if self._whitens:
            step = whiten(step, DAMPING)
        if self._trust_region:
            step -= mean
            length, own = math.sqrt(arrays.square(step)), math.sqrt(arrays.square(mean))
            allowed = max(mean_square, float(np.vdot(carried, mean))) / 2
            most = max(allowed / own - own, 0) if own else 0
            step *= most / length if length > most else 1
            step += mean
        return step, velocity

    def state(self) -> dict[str, Any]:
        return {"velocity": self.velocity.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.velocity.restore(state.get("velocity", {}))
