"""Runs grouped into seeds of one experiment, ranked, and compared seed by seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, stdev
from typing import Any, TypeVar

from scipy.special import stdtrit

from testbed.entry import describe, text
from testbed.report.monitored import Monitored
from testbed.report.results import PRECISION, Run, same_target

CONFIDENCE = 0.95

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Standing:
    """One method's runs with one set of settings, by seed; or, if `pooled`, over a whole sweep."""

    label: str
    runs: list[Run]
    pooled: bool = False

    def values(self, key: str) -> list[float]:
        """One figure of the summary, from each run that has it."""
        return [value for run in self.runs if (value := getattr(run.summary, key)) is not None]

    @property
    def metric(self) -> Monitored:
        return self.runs[0].metric

    def scores_at(self, time_s: float) -> list[float]:
        return [value for run in self.runs if (value := run.score_at(time_s)) is not None]

    @property
    def times_s(self) -> list[float]:
        """The times to target of the runs that reached it."""
        return [run.time_to_target_s for run in self.runs if run.time_to_target_s is not None]

    @property
    def misses(self) -> int:
        return len(self.runs) - len(self.times_s)

    @property
    def mean_time_s(self) -> float:
        """A lower bound if there are `misses`. Geometric over a sweep, whose scales differ."""
        times_s = [run.time_or_bound_s for run in self.runs]
        return _geometric_mean(times_s) if self.pooled else fmean(times_s)

    @property
    def codec(self) -> str | None:
        codecs = {text(run.summary.codec) for run in self.runs if run.summary.codec}
        return " or ".join(sorted(codecs)) or None


@dataclass(frozen=True)
class Estimate:
    """A mean over paired seeds, with Student's confidence interval. One seed bounds nothing."""

    mean: float
    low: float
    high: float
    seeds: int


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Items with equal keys, in the order of each key's first item."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def rank(runs: Iterable[Run]) -> list[Standing]:
    """Group runs that differ in nothing but their seed, and put the best group first."""
    by_method = grouped(sorted(runs, key=lambda run: run.seed), lambda run: run.method)
    return ordered([one for its_runs in by_method for one in _by_settings(its_runs)])


def ordered(standings: Sequence[Standing]) -> list[Standing]:
    """By how often they reached the target, how soon, and the score at equal time."""
    at_s = common_time_s([one for one in standings if not one.times_s] or standings)
    return sorted(
        standings,
        key=lambda one: (
            one.misses / len(one.runs),
            _geometric_mean(one.times_s or [math.inf]),
            -fmean([one.metric.sign * score for score in one.scores_at(at_s)] or [-math.inf]),
            one.label,
        ),
    )


def common_time_s(standings: Sequence[Standing]) -> float:
    """The latest time that every run lived to see."""
    return min(run.end_s for one in standings for run in one.runs)


def targets(standings: Sequence[Standing]) -> list[float]:
    """The distinct targets, lowest first."""
    return sorted({round(run.target, 5) for one in standings for run in one.runs if run.target})


def time_unit(standings: Sequence[Standing]) -> str:
    """Seconds, which are called simulated where they are."""
    backends = {run.summary.backend for one in standings for run in one.runs}
    return "simulated s" if backends == {"sim"} else "s"


def pairs(one: Standing, other: Standing) -> list[tuple[Run, Run]]:
    """The runs of the two that have the same seed and, over a sweep, the same swept values."""

    def key(run: Run) -> Hashable:
        return run.seed, one.pooled and run.point

    theirs = {key(run): run for run in other.runs}
    return [(run, theirs[key(run)]) for run in one.runs if key(run) in theirs]


def time_ratio(slower: Standing, faster: Standing) -> Estimate | None:
    """The geometric mean of `slower`'s time over `faster`'s. A lower bound if `slower` missed.

    None if they share no seed, if their targets differ, or if `faster`'s time is itself a bound.
    """
    both = pairs(slower, faster)
    if any(b.time_to_target_s is None or not same_target(a.target, b.target) for a, b in both):
        return None
    logs = _estimate([(a.seed, _log(a.time_or_bound_s) - _log(b.time_or_bound_s)) for a, b in both])
    if logs is None:
        return None
    mean, low, high = (math.exp(min(x, 700)) for x in (logs.mean, logs.low, logs.high))
    return Estimate(mean, low, high, logs.seeds)


def score_lead(one: Standing, other: Standing, time_s: float) -> Estimate | None:
    """By how much `one`'s score is better than `other`'s at that time."""
    scores = [(a.seed, a.score_at(time_s), b.score_at(time_s)) for a, b in pairs(one, other)]
    sign = one.metric.sign
    return _estimate(
        [(seed, sign * (a - b)) for seed, a, b in scores if a is not None and b is not None]
    )


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """The settings in which runs differ, without those that only followed from the others."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    first = runs[0].settings
    differ = [key for key in keys if any(run.settings.get(key) != first.get(key) for run in runs)]
    followed = set.intersection(*(set(run.setting("derived") or ()) for run in runs))
    return [key for key in differ if key not in followed] or differ


def _by_settings(runs: Sequence[Run]) -> list[Standing]:
    """One method's runs, labelled by the settings that differ. A repeated seed stands apart."""
    groups: list[list[Run]] = []
    for run in runs:
        fits = (
            group
            for group in groups
            if group[0].settings == run.settings and all(run.seed != r.seed for r in group)
        )
        if group := next(fits, None):
            group.append(run)
        else:
            groups.append([run])
    keys = differing_keys([group[0] for group in groups])
    notes = [describe(_short(group[0], keys)) for group in groups]
    counts = Counter(notes)
    notes = [
        f"{note}, in {group[0].name}".lstrip(", ") if counts[note] > 1 else note
        for note, group in zip(notes, groups, strict=True)
    ]
    return [
        Standing(runs[0].method + f" ({note})" * bool(note), group)
        for note, group in zip(notes, groups, strict=True)
    ]


def _short(run: Run, keys: Sequence[str]) -> dict[str, Any]:
    """Those settings, by the last part of their keys where that tells them apart."""
    names = [key.rpartition(".")[2] for key in keys]
    return {
        name if names.count(name) == 1 and name != "name" else key: (
            "default" if (value := run.settings.get(key)) is None else value
        )
        for name, key in zip(names, keys, strict=True)
    }


def _estimate(by_seed: Sequence[tuple[int, float]]) -> Estimate | None:
    """Values of one seed are not independent, so each seed counts once, with their mean."""
    values = [fmean(x for _, x in group) for group in grouped(by_seed, lambda pair: pair[0])]
    if not values:
        return None
    count, mean, margin = len(values), fmean(values), math.inf
    if count > 1:
        margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * stdev(values) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin, count)


def _log(time_s: float) -> float:
    return math.log(max(time_s, PRECISION))


def _geometric_mean(times_s: Sequence[float]) -> float:
    return geometric_mean(max(time_s, PRECISION) for time_s in times_s)
