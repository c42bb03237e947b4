"""What a round's updates show of the server's last step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays
from flserver.aggregation.momentum import ChangeSum
from flserver.update import Update

#: Steps are compared on arrays up to this size, and on a sample of larger ones.
SAMPLE, LEAST_STRIDE = 2**16, 31
#: From this cosine on, the step and not noise is taken to explain how the mean change has fallen.
EXPLAINED = 0.85


@dataclass(frozen=True)
class Signs:
    #: The norm of the mean change.
    mean: float
    #: The root mean square of the clients' changes, and of their distances from the mean change.
    size: float
    spread: float
    #: Between the last step and the mean change; and the share of that step which it takes back.
    cosine: float
    overshoot: float
    #: The share of the way to their goal that the clients go in a task. None if noise hides it.
    pull: float | None
    loss: float | None
    clients: list[str]


def sample(array: np.ndarray) -> np.ndarray:
    """Evenly spaced values, scaled to have about the array's norm."""
    stride = max(LEAST_STRIDE, array.size // SAMPLE | 1) if array.size > SAMPLE else 1
    return array.ravel()[::stride] * math.sqrt(stride)


def _dot(one: Arrays, other: Arrays) -> float:
    return sum(float(np.vdot(array, other[name])) for name, array in one.items())


def _cosine(one: Arrays, other: Arrays) -> float:
    norms = arrays.norm(one.values()) * arrays.norm(other.values())
    return _dot(one, other) / norms if norms else 0.0


def _plus(total: Arrays, more: Arrays) -> Arrays:
    return total | {name: total.get(name, 0) + array for name, array in more.items()}


@dataclass
class RoundSums:
    """The signs of a whole round, from the samples of its exchanges.

    Within a round the clients keep their momentum, so that a change follows the last step whether
    that step was good or not. From round to round it does not.
    """

    changes: Arrays = field(default_factory=dict)
    steps: Arrays = field(default_factory=dict)
    #: The largest `Signs.size`.
    size: float = 0.0

    def add_change(self, change: Arrays, size: float) -> None:
        self.changes, self.size = _plus(self.changes, change), max(self.size, size)

    def add_step(self, step: Arrays) -> None:
        self.steps = _plus(self.steps, step)

    def cosine(self, before: "RoundSums") -> float:
        """Between the steps of the round before and the changes of this one."""
        names = [name for name in before.steps if name in self.changes]
        return _cosine({n: before.steps[n] for n in names}, {n: self.changes[n] for n in names})


def _loss(updates: Sequence[Update]) -> float | None:
    """The clients' mean of the first metric that is named like a loss, if they all report it."""
    name = next((name for name in updates[0].metrics if "loss" in name.lower()), "")
    losses = [update.metrics.get(name) for update in updates]
    if not all(isinstance(loss, int | float) and loss >= 0 for loss in losses):
        return None
    return float(np.average(np.array(losses), weights=[update.examples for update in updates]))


def read_signs(
    changes: ChangeSum,
    squares: Mapping[str, float],
    updates: Sequence[Update],
    last_change: Arrays,
    last_step: Arrays,
) -> Signs:
    """`squares` has each weight's weighted sum of squared changes; the last two are samples.

    The signs are those of the arrays that the last step moved, or else of all finite weights.
    """
    total = changes.share
    names = [name for name in last_step or squares if math.isfinite(squares[name])]
    size = sum(squares[name] for name in names) / total
    mean = sum(arrays.square(changes[name] / total) for name in names)
    step = {name: last_step[name] for name in names if name in last_step}
    change = {name: sample(changes[name]) / total for name in step}
    fall = {name: last_change[name] - change[name] for name in step}
    length = _dot(step, step)
    return Signs(
        math.sqrt(mean),
        math.sqrt(size),
        math.sqrt(max(size - mean, 0)),
        _cosine(step, change),
        -_dot(step, change) / length if length else 0.0,
        _dot(step, fall) / length if _cosine(step, fall) > EXPLAINED else None,
        _loss(updates),
        [update.client for update in updates],
    )
