"""Keeps unsound updates out of the model, whether they come on time or late."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from flcommon import arrays
from flserver.config import TrainingConfig
from flserver.dispatch.dispatcher import EndedTask, Held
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
    #: How far the integer arrays changed, such as BatchNorm's count of batches.
    counts: float
    names: frozenset[str]


def _statistics(model: arrays.Arrays) -> arrays.Arrays:
    return {name: a for name, a in arrays.buffers(model).items() if a.dtype.kind == "f"}


def _count_changes(update: Update) -> arrays.Arrays:
    return {
        name: np.subtract(update.change[name], array, dtype=np.float64)
        for name, array in update.base.items()
        if array.dtype.kind in "iu"
    }


def _norms(update: Update, held: Held | None, names: Iterable[str]) -> dict[str, float]:
    """Of an array that its site holds back for a sum, the gate takes the site's word."""
    parts = held.parts if held else {}
    return {
        n: math.sqrt(parts[n].square) if n in parts else arrays.norm([update.change[n]])
        for n in names
    }


def _size(update: Update, held: Held | None) -> _Size:
    weights, statistics = (
        math.hypot(*_norms(update, held, part(held.task.base if held else update.base)).values())
        for part in (arrays.weights, _statistics)
    )
    counts = arrays.norm(_count_changes(update).values())
    return _Size(weights, statistics, update.examples, counts, frozenset(update.sent))


def _largest(norms: dict[str, float]) -> str:
    return repr(max(norms, key=norms.__getitem__))


def _malformed(update: Update, held: Held | None) -> str | None:
    """What is wrong with an update whatever the others are like."""
    if not 0 < update.examples <= _MOST_EXAMPLES:
        return f"its sample count is {update.examples:g}"
    if held and (name := held.too_wide()):
        return f"array {name!r} has scales that are larger than its norm"
    for name, change in update.change.items():
        if not math.isfinite(arrays.square(change)):
            # What the model has there already, such as the -inf of a mask, is no fault.
            odd = ~np.isfinite(change)
            if not np.array_equal(change[odd], update.base[name][odd], equal_nan=True):
                return f"array {name!r} holds NaN or infinite values"
        if name.endswith(arrays.VARIANCES) and (change < 0).any():
            return f"array {name!r} holds a negative variance"
    return None


class Gate:
    """With `alike`, an update must have the arrays that most others of its round have."""

    def __init__(self, config: TrainingConfig, alike: bool) -> None:
        self._config, self._alike = config, alike
        self._usual: dict[str, _Size] = {}
        self._names: dict[str, frozenset[str]] = {}  # of this round's updates
        self.waiting: list[EndedTask] = []

    def begin_round(self) -> None:
        self._names = {}

    def has_quorum(self) -> bool:
        """An update with fewer arrays than before also waits, to see whether all have fewer."""
        sent = [set(ended.update.sent) for ended in self.waiting if ended.update]
        has_fewer = any(names < peer.names for names in sent for peer in self._usual.values())
        return len(self._names if has_fewer else self._usual) + len(self.waiting) >= QUORUM

    def judge_waiting(self) -> list[tuple[EndedTask, str | None]]:
        """Each waiting update with the reason why it is refused, or None.

        One that is refused for its size still counts toward what is usual, once for its client.
        So the standard follows a majority whose steps grow at once, as after a warm-up.
        """
        waiting, self.waiting = self.waiting, []
        updates = [(ended.update, ended.held) for ended in waiting if ended.update]
        faults = [_malformed(*each) for each in updates]
        sound = (each for each, fault in zip(updates, faults, strict=True) if not fault)
        news = {update.client: _size(update, held) for update, held in sound}
        peers = list((self._usual if len(self._usual) >= QUORUM else news | self._usual).values())
        self._names |= {client: size.names for client, size in news.items()}
        others = [(client, size) for client, size in self._usual.items() if client not in news]
        self._usual = dict([*others, *news.items()][-_RECENT:])
        return [
            (ended, fault or self._unusual(update, held, news[update.client], peers))
            for ended, (update, held), fault in zip(waiting, updates, faults, strict=True)
        ]

    def _unusual(
        self, update: Update, held: Held | None, size: _Size, peers: Sequence[_Size]
    ) -> str | None:
        base = held.task.base if held else update.base
        votes = Counter(self._names.values())
        missing = max(votes, key=lambda names: (votes[names], len(names))) - size.names
        if missing and self._alike:
            return f"array {min(missing)!r} is missing, which the other clients send"
        usual = median_low(peer.examples for peer in peers)
        if size.examples > self._config.max_examples_ratio * usual:
            return f"its sample count is {size.examples:g}, and the usual one is {usual:g}"
        # A site with more data takes more steps, and so moves further.
        ratio = self._config.max_norm_ratio * max(1, size.examples / usual)
        usual = median_low(peer.counts for peer in peers)
        if size.counts > self._config.max_examples_ratio * max(usual, 1):
            norms = {name: arrays.norm([each]) for name, each in _count_changes(update).items()}
            return (
                f"its integer arrays changed by {size.counts:.3g}, and usually do by {usual:.3g}; "
                f"most of all {_largest(norms)}"
            )
        for what, part, norm, usual in (
            ("change", arrays.weights, size.weights, median_low(p.weights for p in peers)),
            ("statistics", _statistics, size.statistics, median_low(p.statistics for p in peers)),
        ):
            limit = ratio * usual or math.inf  # Clients that stand still set no standard.
            if norm > min(limit, _MOST_GROWTH * 1e3):
                # A change within the model's own norm always passes. Statistics are whole values.
                own = arrays.norm(part(base).values()) * (2 if part is _statistics else 1)
                if norm > min(max(limit, own), _MOST_GROWTH * max(own, 1e3)):
                    return (
                        f"the norm of its {what} is {norm:.3g}, and the usual one is {usual:.3g}; "
                        f"the largest array is {_largest(_norms(update, held, part(base)))}"
                    )
        return None
