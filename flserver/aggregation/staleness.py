"""Stage 2, the merging of late updates: Equations 16 to 19."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from flcommon.arrays import Arrays, average
from flserver.update import Update

Decay = Literal["polynomial", "exponential", "constant"]


def decay(kind: Decay, staleness: int, a: float) -> float:
    """The staleness function of Equation 16."""
    if kind == "polynomial":
        return math.pow(staleness + 1, -a)
    return math.exp(-a * staleness) if kind == "exponential" else 1.0


def effective_alpha(alpha_base: float, kind: Decay, staleness: int, a: float) -> float:
    """Equation 16."""
    return alpha_base * decay(kind, staleness, a)


def late_average(late: Sequence[Update], alphas: Sequence[float]) -> Arrays:
    """Equation 17."""
    return average([update.model() for update in late], alphas)


def collective_alpha(
    late_examples: float, sync_examples: float, alphas: Sequence[float], alpha_base: float
) -> float:
    """Equation 18."""
    return late_examples / (late_examples + sync_examples) * fmean(alphas) / alpha_base


def mix(model: Arrays, other: Arrays, alpha: float) -> Arrays:
    """Equation 19."""
    return average([model, other], [1 - alpha, alpha])
