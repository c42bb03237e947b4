"""Keeps unsound updates out of the model, whether they come on time or late."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from flcommon import arrays
from flserver.config import TrainingConfig
from flserver.update import Update

#: Updates needed to tell what is usual. The first ones wait for each other.
QUORUM = 3
_RECENT = 64  # clients whose last update defines what is usual
_MOST_EXAMPLES = 1e12
#: Whatever the others do, no update may be this many times the size of the model.
_MOST_GROWTH = 1e4


@dataclass(frozen=True)
class _Size:
    weights: float
    statistics: float
    examples: float
    #: How far the whole numbers moved, such as BatchNorm's count of batches.
    counts: float


def _statistics(model: arrays.Arrays) -> float:
    return arrays.norm(array for array in arrays.buffers(model).values() if array.dtype.kind == "f")


def _size(update: Update) -> _Size:
    change = update.change
    counts = arrays.norm(
        np.subtract(change[name], array, dtype=np.float64)
        for name, array in update.base.items()
        if array.dtype.kind in "iu"
    )
    weights = arrays.norm(arrays.weights(change).values())
    return _Size(weights, _statistics(change), update.examples, counts)


def _malformed(update: Update, size: _Size) -> str | None:
    """What is wrong with an update whatever the others are like."""
    if not math.isfinite(size.weights + size.statistics):
        return "it holds NaN, infinite or enormous values"
    if not 0 < size.examples <= _MOST_EXAMPLES:
        return f"its sample count is {size.examples:g}"
    if any((a < 0).any() for n, a in update.change.items() if n.endswith(arrays.VARIANCES)):
        return "it holds a negative variance"
    return None


class Gate:
    def __init__(self, config: TrainingConfig) -> None:
        self._config = config
        self._usual: dict[str, _Size] = {}

    def can_judge(self, pending: int) -> bool:
        return len(self._usual) + pending >= QUORUM

    def judge(self, updates: Sequence[Update]) -> list[str | None]:
        """For each update, why it is refused, or None.

        One that is refused for its size still counts toward what is usual, once for its client.
        So the standard follows a majority whose steps grow at once, as after a warm-up.
        """
        sized = [(update, _size(update)) for update in updates]
        faults = [_malformed(update, size) for update, size in sized]
        news = {u.client: size for (u, size), fault in zip(sized, faults, strict=True) if not fault}
        peers = list((self._usual if len(self._usual) >= QUORUM else news | self._usual).values())
        others = [(client, size) for client, size in self._usual.items() if client not in news]
        self._usual = dict([*others, *news.items()][-_RECENT:])
        return [
            fault or self._unusual(update, size, peers)
            for (update, size), fault in zip(sized, faults, strict=True)
        ]

    def _unusual(self, update: Update, size: _Size, peers: list[_Size]) -> str | None:
        usual = median_low(peer.examples for peer in peers)
        if size.examples > self._config.max_examples_ratio * usual:
            return f"its sample count is {size.examples:g}, and the usual one is {usual:g}"
        usual = median_low(peer.counts for peer in peers)
        if size.counts > self._config.max_examples_ratio * max(usual, 1):
            return f"its whole numbers moved by {size.counts:.3g}, and usually do by {usual:.3g}"
        own = arrays.norm(arrays.weights(update.base).values())
        return self._too_large(
            "change", size.weights, median_low(peer.weights for peer in peers), own
        ) or self._too_large(
            "statistics",
            size.statistics,
            median_low(peer.statistics for peer in peers),
            2 * _statistics(update.base),
        )

    def _too_large(self, what: str, norm: float, usual: float, own: float) -> str | None:
        """A site with much data moves far, so a norm within the model's `own` always passes."""
        limit = min(max(self._config.max_norm_ratio * usual, own), _MOST_GROWTH * max(own, 1e3))
        if norm > limit:
            return f"the norm of its {what} is {norm:.3g}, and the usual one is {usual:.3g}"
        return None
