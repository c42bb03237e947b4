"""The figures that cover whole runs: time to target, and the paper's Figures 5 to 8."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from testbed.report.drawing import COMPUTE, FAINT, INK, TRANSFER, Looks, add_key, canvas, sample
from testbed.report.headline import spread
from testbed.report.results import Run
from testbed.report.standings import Standing, targets, time_unit
from testbed.report.table import time_cell

MAX_DOTS, MAX_STEPS = 300, 1000
LABEL_CHARACTERS = 18
SEED: dict[str, Any] = {"ls": "", "marker": "o", "ms": 3, "mfc": "white", "mec": INK, "mew": 0.7}
MISS = SEED | {"marker": ">"}
KINDS = [("Communication", ["s2c_s", "c2s_s"], TRANSFER), ("Compute", ["compute_s"], COMPUTE)]


def time_to_target(ranking: Sequence[Standing], looks: Looks) -> Figure:
    """A bar at each method's mean, hatched where that is a lower bound, and a dot for each seed."""
    figure, axes = _row_for_each(ranking, f"Time to target ({time_unit(ranking)})")
    longest_s = max(run.time_or_bound_s for one in ranking for run in one.runs) or 1.0
    key: dict[str, Artist] = {"mean": Patch(color=FAINT)}
    for row, one in enumerate(ranking):
        colour = looks[one.label]["color"]
        paint: dict[str, Any] = {"color": colour}
        if one.misses:
            paint = {"facecolor": "white", "edgecolor": colour, "hatch": "////"}
            key["lower bound"] = Patch(facecolor="white", edgecolor=FAINT, hatch="////")
        axes.barh(row, one.mean_time_s, height=0.62, **paint)
        for run in one.runs if len(one.runs) > 1 else ():
            is_miss = run.time_to_target_s is None
            [dot] = axes.plot(run.time_or_bound_s, row, **(MISS if is_miss else SEED))
            key["a seed stopped short" if is_miss else "a seed"] = dot
        right_s = max(run.time_or_bound_s for run in one.runs) + 0.05 * longest_s
        axes.text(right_s, row, time_cell(one), va="center", size=7)
    axes.set_xlim(0, 1.6 * longest_s)
    add_key(figure, key)
    return figure


def accuracy(ranking: Sequence[Standing], looks: Looks) -> Figure:
    """Figure 8: a line for each run, with a marker where it reached its target."""
    figure = canvas(2.1)
    axes = figure.subplots()
    key: dict[str, Artist] = {}
    for place, one in enumerate(ranking):
        look = looks[one.label]
        key[one.label] = sample(**look, linewidth=1.4)
        for number, run in enumerate(one.runs):
            curve = _thinned(pd.DataFrame(run.curve, columns=["end_s", "score"]), MAX_STEPS)
            weight: dict[str, Any] = {"lw": 0.6, "alpha": 0.4, "ms": 3 * (len(curve) == 1)}
            axes.plot(
                curve["end_s"],
                curve["score"],
                **look | (weight if number else {"lw": 1.4, "ms": 3}),
                markevery=max(1, len(curve) // 6),
                zorder=3 - place / len(ranking),
            )
            if run.target and (reached_s := run.time_to_target_s) is not None:
                ring: dict[str, Any] = {"mec": look["color"], "ms": 5, "zorder": 4}
                axes.plot(reached_s, run.target, **SEED | ring)
    if any(len(one.runs) > 1 for one in ranking):
        key["further seeds"] = sample(linewidth=0.6, alpha=0.5)
    for aim in targets(ranking):
        key["target"] = axes.axhline(aim, color=FAINT, ls="--", lw=0.7)
    if targets(ranking) and ranking[0].times_s:
        key["target reached"] = sample(**SEED | {"ms": 5})
    if (metric := ranking[0].metric).is_accuracy:
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    # A run that went on long after its target, to set the others', must not squeeze them.
    shown_s = max(min(run.end_s, 1.25 * run.time_or_bound_s) for s in ranking for run in s.runs)
    axes.set(xlabel=f"Time ({time_unit(ranking)})", ylabel=metric.title)
    axes.set_xlim(0, 1.03 * shown_s or 1)
    add_key(figure, key)
    return figure


def round_times(ranking: Sequence[Standing], looks: Looks) -> Figure:
    """Figure 5: quartiles, range and mean of the rounds of all seeds."""
    figure, axes = _row_for_each(ranking, f"Round time ({time_unit(ranking)})")
    mean = SEED | {"marker": "D"}
    for row, one in enumerate(ranking):
        colour = looks[one.label]["color"]
        axes.boxplot(
            pd.concat([run.rounds["duration_s"] for run in one.runs]),
            positions=[row],
            orientation="horizontal",
            widths=0.5,
            whis=(0, 100),
            manage_ticks=False,
            patch_artist=True,
            showmeans=True,
            boxprops={"facecolor": f"{colour}55", "edgecolor": colour},
            medianprops={"color": colour, "linewidth": 2},
            whiskerprops={"color": colour},
            capprops={"color": colour},
            meanprops=mean,
        )
    axes.set_xlim(left=0)
    box = Patch(facecolor=f"{FAINT}55", edgecolor=FAINT)
    add_key(
        figure, {"quartiles": box, "range": sample(), "median": _median(), "mean": sample(**mean)}
    )
    return figure


def asynchronous_share(ranking: Sequence[Standing], looks: Looks) -> Figure:
    """Figure 6: a violin of the rounds of all seeds, with a bar at the median."""
    figure, axes = _row_for_each(ranking, "Asynchronous clients in a round")
    for row, one in enumerate(ranking):
        rounds = pd.concat([run.rounds for run in one.runs])
        shares = (rounds["n_async"] / (rounds["n_sync"] + rounds["n_async"])).fillna(0)
        colour = looks[one.label]["color"]
        if shares.nunique() > 1:
            parts: Any = axes.violinplot(
                shares, [row], orientation="horizontal", widths=0.8, showextrema=False
            )
            parts["bodies"][0].set(facecolor=f"{colour}55", edgecolor=colour, alpha=None)
        axes.vlines(shares.median(), row - 0.3, row + 0.3, color=colour, linewidth=2)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(-0.02, 1.02)
    violin = Patch(facecolor=f"{FAINT}55", edgecolor=FAINT)
    add_key(figure, {"density of rounds": violin, "median": _median()})
    return figure


def estimates_by_round(run: Run, seconds: str) -> Figure:
    """Figure 7: each round's mean of the predicted and the actual times."""
    figure = canvas(2.6)
    panels = figure.subplots(2, sharex=True)
    errors_s = run.summary.comm_mae_s, run.summary.compute_mae_s
    for axes, (title, phases, colour), error_s in zip(panels, KINDS, errors_s, strict=True):
        tasks = _estimates(run, phases).dropna(subset="actual")
        means = _thinned(tasks.groupby("round").mean(), MAX_STEPS)
        dot = "." if len(means) < 4 else ""
        axes.plot(means["actual"], color=colour, linewidth=1.6, marker=dot)
        axes.plot(means["predicted"], "--", color=INK, linewidth=0.8, marker=dot)
        error = "" if error_s is None else f": mean absolute error {spread([error_s], ' s')}"
        axes.set(title=title + error, ylim=(0, 1.1 * axes.get_ylim()[1]))
    panels[1].xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    panels[1].set_xlabel(textwrap.fill(f"Round of {run.name}", 50))
    figure.supylabel(f"Mean time ({seconds})", size=8)
    actual = {f"actual {title.lower()}": sample(color=c, linewidth=1.6) for title, _, c in KINDS}
    add_key(figure, actual | {"predicted": sample(ls="--")})
    return figure


def estimates_by_task(run: Run, seconds: str) -> Figure:
    """Single tasks' predicted times against their actual ones."""
    figure = canvas(2.6)
    axes = figure.subplots()
    key: dict[str, Artist] = {}
    for (title, phases, colour), marker in zip(KINDS, "o^", strict=True):
        dots = _thinned(_estimates(run, phases).dropna(), MAX_DOTS)
        [key[title.lower()]] = axes.plot(
            dots["actual"], dots["predicted"], marker, ms=3, mew=0, alpha=0.6, color=colour
        )
    top_s = max(axes.get_xlim()[1], axes.get_ylim()[1])
    key["exact"] = axes.axline((0, 0), slope=1, color=FAINT, linewidth=0.8)
    axes.set(xlim=(0, top_s), ylim=(0, top_s), title=textwrap.fill(f"Tasks of {run.name}", 48))
    axes.set(xlabel=f"Actual ({seconds})", ylabel=f"Predicted ({seconds})")
    add_key(figure, key)
    return figure


def _estimates(run: Run, phases: list[str]) -> pd.DataFrame:
    return run.tasks[["round"]].assign(
        actual=run.tasks[phases].sum(axis=1, skipna=False),
        predicted=run.tasks[[f"predicted_{p}" for p in phases]].sum(axis=1, skipna=False),
    )


def _median() -> Artist:
    return sample(ls="", marker="|", markersize=7, markeredgewidth=2)


def _row_for_each(ranking: Sequence[Standing], label: str) -> tuple[Figure, Axes]:
    names = [textwrap.fill(one.label, LABEL_CHARACTERS) for one in ranking]
    row_in = 0.12 + 0.12 * max(name.count("\n") + 1 for name in names)
    figure = canvas(0.6 + row_in * len(ranking))
    axes = figure.subplots()
    axes.set_yticks(range(len(ranking)), names, color=INK)
    axes.set(xlabel=label, ylim=(len(ranking) - 0.4, -0.6))
    axes.grid(axis="y", visible=False)
    return figure, axes


def _thinned(table: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most `most` evenly spaced rows, the first and the last among them."""
    return table.iloc[np.linspace(0, len(table) - 1, min(len(table), most)).round().astype(int)]
