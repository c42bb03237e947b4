"""The table of methods, for the page, the terminal and LaTeX alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import pandas as pd

from testbed.entry import text
from testbed.report.headline import spread
from testbed.report.standings import Standing, common_time_s, targets, time_ratio

Ranking = Sequence[Standing]
TIME, REACHED, RATIO = "Time to target", "Reached", "Against best (95% CI)"
#: Signs that LaTeX prints wrongly, or not at all, outside math mode.
_MATH = str.maketrans({">": "$>$", "<": "$<$", "|": "$|$", "±": r"$\pm$"})


@dataclass(frozen=True)
class Table:
    """Text cells. The first column is the method."""

    name: str
    header: list[str]
    rows: list[list[str]]

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        frame = pd.DataFrame(self.rows, columns=self.header)
        columns = "l" + "r" * (len(self.header) - 1)
        return frame.to_latex(index=False, escape=True, column_format=columns).translate(_MATH)


def time_cell(one: Standing) -> str:
    """The mean time to target, or a lower bound on it if some run stopped short."""
    if not one.runs[0].finished and one.misses:
        return "not yet"
    if not targets([one]) and not one.times_s:
        return "-"
    if one.misses or one.pooled:
        return "> " * bool(one.misses) + spread([one.mean_time_s], " s")
    return spread(one.times_s, " s")


def table(rankings: Sequence[Ranking], name: str = "results") -> Table:
    """A row for each method of each ranking, with means over the seeds and standard deviations."""
    rows = [_row(one, ranking, len(rankings) > 1) for ranking in rankings for one in ranking]
    standings = [one for ranking in rankings for one in ranking]
    dropped = set()
    if all(len(ranking) == 1 for ranking in rankings):
        dropped.add(RATIO)
    if len(standings) == len(standings[0].runs) == 1 or not targets(standings):
        dropped.add(REACHED)
    if len({one.codec for one in standings}) == 1:
        dropped.add("Codec")
    titles = dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row)
    header = [t for t in titles if t not in dropped and {row.get(t, "-") for row in rows} != {"-"}]
    return Table(name, header, [[row.get(title, "-") for title in header] for row in rows])


def _row(one: Standing, ranking: Ranking, swept: bool) -> dict[str, str]:
    sweep = one.runs[0].entry.sweep if swept else {}
    row = {"Method": one.label} | {key: text(value) for key, value in sweep.items()}
    row |= {
        TIME: time_cell(one),
        REACHED: f"{len(one.times_s)} of {len(one.runs)}",
        RATIO: _ratio(one, ranking[0]),
    }
    if one.pooled:
        return row | {"Codec": one.codec or "-"}
    at_s = common_time_s(ranking)
    metric, scores, when = one.metric, one.scores_at(at_s), spread([at_s], " s")
    score = spread([100 * each for each in scores], "%")
    if scores and not metric.is_accuracy:
        score = f"{fmean(scores):.4g}" + (f" ± {stdev(scores):.2g}" if len(scores) > 1 else "")
    if swept:
        row[f"{metric.title} at equal time"] = score if score == "-" else f"{score} at {when}"
    else:
        row[f"{metric.title} at {when}"] = score
    return row | {title: cell(one) for title, cell in _FIGURES.items()}


def _ratio(one: Standing, best: Standing) -> str:
    if not (ratio := time_ratio(one, best)):
        return "-"
    if one.misses:
        return f"> {ratio.mean:.2f}x"
    interval = f" ({ratio.low:.2f} to {ratio.high:.2f})"
    return f"{ratio.mean:.2f}x" + interval * (ratio.seeds > 1 and one is not best)


def _megabytes_a_round(standing: Standing) -> list[float]:
    sent = [(run.summary.bytes_sent, len(run.rounds)) for run in standing.runs]
    return [total / rounds / 1e6 for total, rounds in sent if total is not None]


_FIGURES: dict[str, Callable[[Standing], str]] = {
    "Codec": lambda one: one.codec or "-",
    "Mean round": lambda one: spread(one.values("mean_round_s"), " s"),
    "Estimate error": lambda one: spread(one.values("comm_mae_s"), " s"),
    "MB a round": lambda one: spread(_megabytes_a_round(one)),
    "Rounds run": lambda one: f"{fmean(len(run.rounds) for run in one.runs):,.0f}",
    "Merged late": lambda one: f"{fmean(r.rounds['n_merged_late'].sum() for r in one.runs):,.0f}",
}
