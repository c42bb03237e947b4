"""Keeps unsound updates out of the model, whether they come on time or late."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from flcommon import arrays
from flserver.aggregation.stage1 import Stage1
from flserver.config import TrainingConfig
from flserver.dispatch.dispatcher import EndedTask, Held
from flserver.update import Update

#: Updates needed to tell what is usual. The first ones wait for each other.
QUORUM = 3
_RECENT = 64  # clients whose last update defines what is usual
_MOST_EXAMPLES = 1e12
#: The kinds of array, each with a standard of its own. Statistics are whole values, not changes.
_WEIGHTS, _STATISTICS, _COUNTS = "change", "statistics", "integer arrays' change"

_Shapes = frozenset[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class _Size:
    #: By kind, and by name.
    norms: dict[str, dict[str, float]]
    examples: float
    shapes: _Shapes

    def norm(self, kind: str) -> float:
        return math.hypot(*self.norms[kind].values())


def _shapes(model: arrays.Arrays) -> _Shapes:
    return frozenset((name, array.shape) for name, array in model.items())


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
        if name.endswith(arrays.VARIANCES) and (change < 0).any() > (update.base[name] < 0).any():
            return f"array {name!r} holds a negative variance"
    return None


class Gate:
    """With `alike`, an update must have the arrays that most others of its round have."""

    def __init__(self, config: TrainingConfig, alike: bool) -> None:
        self._config, self._alike = config, alike
        #: Of each client's last update, and of those in this round.
        self._usual: dict[str, _Size] = {}
        self._round: dict[str, _Size] = {}
        self._shapes: _Shapes = frozenset()
        self._counts: set[str] = set()  # Arrays of integers, which their mean may have made floats.
        self._sizes: dict[Update, _Size] = {}  # of the waiting updates
        self.waiting: list[EndedTask] = []

    def begin_round(self) -> None:
        self._round = {}

    def has_quorum(self) -> bool:
        """An unusual update waits for most clients, since all may have changed at once."""
        updates = [(ended.update, ended.held) for ended in self.waiting if ended.update]
        heard = self._round.keys() | {update.client for update, _ in updates}
        if len(self._usual) + len(updates) < QUORUM:
            return False
        return 2 * len(heard) > len(heard | self._usual.keys()) or not any(
            self._unusual(*each, self._usual.values()) for each in updates
        )

    def judge_waiting(self) -> list[tuple[EndedTask, str | None]]:
        """Each waiting update with the reason why it is refused, or None.

        One that is refused for its size still counts toward what is usual, once for its client.
        """
        waiting, self.waiting = self.waiting, []
        updates = [(ended.update, ended.held) for ended in waiting if ended.update]
        faults = [_malformed(*each) for each in updates]
        sound = dict(each for each, fault in zip(updates, faults, strict=True) if not fault)
        news = {update.client: self._size(update, held) for update, held in sound.items()}
        others = [(client, size) for client, size in self._usual.items() if client not in news]
        self._usual = dict([*others, *news.items()][-_RECENT:])
        if sound and not self._round:  # A round's first updates settle which arrays it has.
            voters = [news[u.client] for u in sound if not u.late] or self._usual.values()
            votes, model = Counter(size.shapes for size in voters), _shapes(next(iter(sound)).base)
            self._shapes = max(votes, key=lambda each: (votes[each], each <= model, len(each)))
        self._round |= news
        is_sample = QUORUM <= len(self._round) <= len(self._usual) / 2
        peers = (self._round if is_sample else self._usual).values()
        verdicts = [
            (ended, fault or self._unusual(*each, peers))
            for ended, each, fault in zip(waiting, updates, faults, strict=True)
        ]
        self._sizes = {}
        return verdicts

    def _size(self, update: Update, held: Held | None) -> _Size:
        """Of an array that its site holds back for a sum, the gate takes the site's word."""
        if update in self._sizes:
            return self._sizes[update]
        base = held.task.base if held else update.base
        norms: dict[str, dict[str, float]] = {_COUNTS: {}, _WEIGHTS: {}, _STATISTICS: {}}
        for name, old in ((n, a) for n, a in base.items() if n not in update.left_out):
            kind = _STATISTICS if arrays.is_buffer(name, old) else _WEIGHTS
            if held and name in held.parts:
                norm = math.sqrt(held.parts[name].square)
            elif old.dtype.kind == "f":
                norm = arrays.norm([update.change[name]])
            else:
                norm = arrays.norm([np.subtract(update.change[name], old, dtype=np.float64)])
                self._counts.add(name)
            norms[_COUNTS if name in self._counts else kind][name] = norm
        base = base | update.left_out
        sent = Stage1.as_sent(update) or {name: base[name] for name in update.sent}
        sent |= update.left_out
        return self._sizes.setdefault(update, _Size(norms, update.examples, _shapes(sent)))

    def _unusual(self, update: Update, held: Held | None, peers: Collection[_Size]) -> str | None:
        config, size = self._config, self._size(update, held)
        base = held.task.base if held else update.base
        if self._alike and (odd := size.shapes ^ self._shapes):
            return f"array {min(odd)[0][:80]!r} is missing, extra or unlike the others' in shape"
        usual = median_low(peer.examples for peer in peers)
        if size.examples > config.max_examples_ratio * usual:
            return f"its sample count is {size.examples:g}, and the usual one is {usual:g}"
        # A site with more data takes more steps, and so moves further.
        ratio = config.max_norm_ratio * max(1, size.examples / usual)
        for kind, norms in size.norms.items():
            norm, usual = size.norm(kind), median_low(peer.norm(kind) for peer in peers)
            limit = usual * (config.max_examples_ratio if kind == _COUNTS else ratio)
            if 0 < limit < norm:  # Clients that stand still set no standard.
                own = arrays.norm(base[name] for name in norms)
                if norm > own * (2 if kind == _STATISTICS else 1):
                    return (
                        f"the norm of its {kind} is {norm:.3g}, and the usual one is {usual:.3g}; "
                        f"the largest array is {max(norms, key=norms.__getitem__)!r}"
                    )
        return None
