"""A round's schedule: whom it waits for, its fragments, their bits and how often they travel."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flcommon.arrays import Arrays
from flcommon.codecs import lowbit
from flcommon.sync import Fragment, Piece

#: The least steps between two exchanges of a weight, and the most fragments.
LEAST_STEPS, MOST_FRAGMENTS = 6, 16
#: Exchanges under way at once: one goes up, one comes down, and sites train for the third.
WINDOW = 3
#: The most of their time that sites spend coding, and waiting for finer bits.
MOST_CODING, MOST_WAITING = 0.08, 0.02
#: What counts as a time like another: this many times it, or this much longer.
ALIKE, NEGLIGIBLE_S = 1.25, 0.5
#: A round waits for the fastest sites that hold this share of the data.
LEAST_DATA = 0.6
#: Values that are coded at a time; and the rows or columns in which arrays are cut.
PIECE, GRAIN = 2**19, 16
BITS = (lowbit.EXACT_BITS, *lowbit.GAPS)


def cut(model: Arrays, count: int) -> list[tuple[Piece, ...]]:
    """At most `count` fragments of about one size."""
    total = sum(array.size for array in model.values())
    fragments, done = defaultdict[int, list[Piece]](list), 0
    for name, array in model.items():
        for piece in _pieces(name, array.shape, done, total / count):
            size = math.prod(piece.shape)
            fragments[int((done + size / 2) * count / total)].append(piece)
            done += size
    return [tuple(pieces) for pieces in fragments.values()]


def _pieces(name: str, shape: tuple[int, ...], first: int, fragment: float) -> Iterator[Piece]:
    """An array whose first value is the model's `first`, cut across its longer side."""
    size = math.prod(shape)
    axis = int(len(shape) > 1 and shape[0] < shape[1])
    if size < lowbit.LEAST_SIDE * lowbit.FOLD or shape[axis] < 2 * GRAIN:
        yield Piece(name, shape)
        return
    ends = [n * fragment - first for n in range(math.ceil(first / fragment), MOST_FRAGMENTS)]
    ends += [size * n / -(-size // PIECE) for n in range(-(-size // PIECE))]
    stops = {GRAIN * round(end * shape[axis] / size / GRAIN) for end in ends}
    start = 0
    for stop in [*sorted(s for s in stops if 0 < s <= shape[axis] - GRAIN), shape[axis]]:
        yield Piece(name, (*shape[:axis], stop - start, *shape[axis + 1 :]), axis, start, stop)
        start = stop


def slow_sites(call_s: Mapping[str, float], examples: Mapping[str, float]) -> set[str]:
    """The sites whose calls go on across rounds."""
    held = 0.0
    for site in sorted(call_s, key=call_s.__getitem__):
        held += examples[site]
        if held >= LEAST_DATA * sum(examples[each] for each in call_s):
            longest_s = max(ALIKE * call_s[site], call_s[site] + NEGLIGIBLE_S)
            return {each for each, seconds in call_s.items() if seconds > longest_s}
    return set()


@dataclass(frozen=True)
class Schedule:
    fragments: list[Fragment]
    #: The turns of a call, in each of which one fragment travels.
    turns: int

    @property
    def window(self) -> int:
        """With a single fragment, sites wait for each exchange."""
        return min(WINDOW, len(self.fragments))


@dataclass
class Link:
    """One direction of a site's path, as a round's messages have found it."""

    messages: int = 0
    size_bytes: int = 0
    seconds: float = 0.0
    least_s: float = math.inf
    #: Whether any message was empty.
    has_latency: bool = False

    def add(self, size_bytes: int, seconds: float) -> None:
        self.messages += 1
        self.size_bytes += size_bytes
        self.seconds += seconds
        self.least_s = min(self.least_s, seconds)
        self.has_latency |= not size_bytes

    @property
    def latency_s(self) -> float:
        return self.least_s if self.has_latency else 0.0

    def sending_s(self) -> float:
        """The time that its bytes took."""
        return max(self.seconds - self.messages * self.latency_s, 0)


@dataclass
class Costs:
    """The measured seconds of an exchange: for each message, each byte and each weight."""

    latency_s: float = 0.0
    up_s: float = 0.0
    down_s: float = 0.0
    server_s: float = 0.0
    site_s: float = 0.0

    def learn(self, links: Sequence[tuple[Link, Link]]) -> None:
        """Take the slowest of the sites' downloads and uploads."""
        down_s, up_s = (
            max((link.sending_s() / link.size_bytes for link in way if link.size_bytes), default=0)
            for way in ([down for down, _ in links], [up for _, up in links if up.messages > 1])
        )
        self.down_s = down_s or self.down_s
        self.up_s = up_s or self.up_s or self.down_s
        self.latency_s = (
            max((a.latency_s + b.latency_s for a, b in links), default=0) or self.latency_s
        )

    def add_coding(self, weights: int, seconds: float) -> None:
        self.site_s = _smoothed(self.site_s, seconds / weights)

    def add_step(self, weights: int, seconds: float) -> None:
        self.server_s = _smoothed(self.server_s, seconds / weights)

    def _stages_s(self, model: Arrays, bits: int) -> tuple[float, float, float]:
        """Of the whole model: its upload, the server's step and its download."""
        size = sum(lowbit.size(array.shape, bits) for array in model.values())
        return size * self.up_s, _count(model) * self.server_s, size * self.down_s

    def _period(self, model: Arrays, bits: int, step_s: float) -> int:
        """The least steps in which all fragments can travel while the sites train."""
        stages_s = self._stages_s(model, bits)
        busy_s = max(*stages_s, _count(model) * self.site_s / MOST_CODING)
        period = max(LEAST_STEPS, math.ceil(busy_s / step_s))
        while (WINDOW - 1) * period * step_s < sum(stages_s) + self.latency_s * _fragments(
            period, step_s
        ):
            period += 1 + period // MOST_FRAGMENTS
        return period

    def finest_bits(self, model: Arrays, trained_s: float, coarsest: int) -> int:
        """For an exchange that sites wait for, after `trained_s` of training."""
        most_s = max(MOST_WAITING * trained_s, NEGLIGIBLE_S)
        return next(
            b for b in BITS if b == coarsest or max(self._stages_s(model, b)[::2]) <= most_s
        )

    def at_once(self, model: Arrays, bits: int) -> Schedule:
        """Each fragment once, so that uploads and downloads overlap."""
        pays = sum(self._stages_s(model, bits)) > max(MOST_FRAGMENTS * self.latency_s, NEGLIGIBLE_S)
        fragments = coded(model, MOST_FRAGMENTS if pays else 1, bits)
        return Schedule(fragments, len(fragments))

    def overlapping(
        self, model: Arrays, steps: int, call_s: float, bits: int | None
    ) -> Schedule | None:
        """As often as the links allow, at the finest bits that cost little more time.

        None if a call is too short for that.
        """
        step_s = max(call_s, 1e-9) / max(steps, 1)
        periods = {each: self._period(model, each, step_s) for each in ([bits] if bits else BITS)}
        bits = next(b for b, period in periods.items() if period <= ALIKE * min(periods.values()))
        if steps < max(periods[bits], 2 * LEAST_STEPS):
            return None
        fragments = coded(model, _fragments(periods[bits], step_s), bits)
        if len(fragments) < WINDOW:
            return None
        return Schedule(fragments, round(steps * len(fragments) / periods[bits]))


def _smoothed(past: float, new: float) -> float:
    return past + (new - past) / MOST_FRAGMENTS if past else new


def _count(model: Arrays) -> int:
    return sum(array.size for array in model.values())


def _fragments(period: int, step_s: float) -> int:
    """More make each less late, but a turn that is very short is not worth its messages."""
    return min(period, MOST_FRAGMENTS, max(WINDOW + 1, int(period * step_s / NEGLIGIBLE_S)))


def coded(model: Arrays, count: int, bits: Any) -> list[Fragment]:
    return [Fragment(pieces, bits) for pieces in cut(model, count)]
