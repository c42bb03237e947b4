"""A metric against a swept key: a line for each method, with the other swept keys held fixed."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from testbed.entry import describe, text
from testbed.report.drawing import INK, Drawing, Looks, add_key, canvas, export, sample
from testbed.report.findings import swept_keys, value_order
from testbed.report.standings import Standing, common_time_s, grouped, targets, time_unit

#: Values that span this factor get a logarithmic axis.
LOG_SPAN = 8
#: Figures of one metric. results.csv has every run.
MAX_FIGURES = 24


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    #: One value for each seed.
    values: Callable[[Standing], list[float]]
    #: Whether a run that stopped short of its target makes the value a lower bound.
    bounded: bool = False


def metrics(standings: Sequence[Standing]) -> list[Metric]:
    """The time to target or, with no target, the score at equal time; and the round time."""
    seconds, at_s = time_unit(standings), common_time_s(standings)
    score = standings[0].metric
    main = Metric(
        "accuracy",
        f"{score.title}{' (%)' * score.is_accuracy} after {at_s:,.1f} {seconds}",
        lambda one: [score.scale * value for value in one.scores_at(at_s)],
    )
    if targets(standings):
        main = Metric(
            "time-to-target",
            f"Time to target ({seconds})",
            lambda one: [run.time_or_bound_s for run in one.runs],
            bounded=True,
        )
    rounds = Metric("round-time", f"Mean round ({seconds})", lambda one: one.values("mean_round_s"))
    return [main, rounds]


def draw(standings: Sequence[Standing], metric: Metric, looks: Looks) -> list[Drawing]:
    """A figure for each swept key and each combination of the others' values."""
    slices = list(_slices(standings))
    return [
        export(_figure(members, key, metric, looks), f"{metric.name}-against", choice)
        for key, choice, members in slices[:MAX_FIGURES]
    ]


def _sweep(standing: Standing) -> dict[str, Any]:
    return standing.runs[0].entry.sweep


def _fixed(standing: Standing, key: str) -> str:
    return describe({other: value for other, value in _sweep(standing).items() if other != key})


def _slices(standings: Sequence[Standing]) -> Iterator[tuple[str, str, list[Standing]]]:
    """The key with most values comes first."""

    def count(key: str) -> int:
        return len({text(_sweep(one)[key]) for one in standings if key in _sweep(one)})

    for key in sorted(swept_keys([one.runs[0] for one in standings]), key=count, reverse=True):
        having = [(one, _fixed(one, key)) for one in standings if key in _sweep(one)]
        for group in grouped(having, lambda pair: pair[1]) if count(key) > 1 else ():
            fixed = group[0][1]
            yield key, key + f" at {fixed}" * bool(fixed), [one for one, _ in group]


def _figure(standings: Sequence[Standing], key: str, metric: Metric, looks: Looks) -> Figure:
    figure = canvas(2.3)
    axes = figure.subplots()
    values = sorted({value_order(_sweep(one)[key]) for one in standings})
    is_numeric = not any(is_text for is_text, _ in values)
    places = {value: value[1] if is_numeric else index for index, value in enumerate(values)}
    legend: dict[str, Artist] = {}
    notes: dict[str, Artist] = {}
    for line in grouped(standings, lambda one: one.label):
        look, points = looks[line[0].label], []
        for one in line:
            if not (seeds := metric.values(one)):
                continue
            x, y = places[value_order(_sweep(one)[key])], fmean(seeds)
            points.append((x, y))
            is_bound = metric.bounded and one.misses > 0
            deviation = stdev(seeds) if len(seeds) > 1 and not is_bound else None
            face = "white" if is_bound else look["color"]
            axes.errorbar(x, y, deviation, **look, ms=4, mfc=face, lw=0.8, capsize=2, zorder=3)
            if is_bound:
                notes["hollow: lower bound"] = sample(ls="", marker="o", mfc="white", mec=INK)
            if deviation is not None:
                notes["± standard deviation"] = sample(ls="", marker="|", markersize=8)
        style = {"color": look["color"], "ls": "-" if is_numeric else ":"}
        axes.plot([x for x, _ in sorted(points)], [y for _, y in sorted(points)], lw=1.2, **style)
        legend[line[0].label] = sample(**look | style)
    if is_numeric and 0 < LOG_SPAN * values[0][1] <= values[-1][1]:
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(values) <= 6 or not is_numeric:
        names = [f"{value:g}" if is_numeric else value for _, value in values]
        width = max(8, 44 // len(values))
        axes.set_xticks(list(places.values()), [textwrap.fill(name, width) for name in names])
    axes.set(xlabel=key, ylabel=metric.label, title=textwrap.fill(_fixed(standings[0], key), 48))
    axes.margins(x=0.08)
    if metric.name != "accuracy":
        axes.set_ylim(bottom=0)
    add_key(figure, legend | notes)
    return figure
