"""What a folder's runs show, with or without a sweep: the rankings, the headline and the tables."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from testbed.entry import text
from testbed.report.headline import headline, unequal_codecs, verdict
from testbed.report.results import Run
from testbed.report.standings import Standing, grouped, ordered, rank
from testbed.report.table import Table, table


@dataclass(frozen=True)
class Findings:
    #: One for each combination of swept values.
    rankings: list[list[Standing]]
    headline: str
    #: In a sweep, the headline of each combination.
    details: list[str]
    tables: list[Table]


def findings(runs: Sequence[Run]) -> Findings:
    """Methods are compared only at the same swept values."""
    rankings = [rank(at_point) for at_point in by_point(runs)]
    if len(rankings) == 1:
        return Findings(rankings, headline(rankings[0]), [], [table(rankings)])
    standings = [one for ranking in rankings for one in ranking]
    if len({one.label for one in standings}) == 1:  # The swept values are what is compared.
        points = [Standing(f"{one.label} ({_point(one)})", one.runs) for one in standings]
        return Findings(rankings, headline(ordered(points)), [], [table(rankings)])

    verdicts = [verdict(ranking) for ranking in rankings]
    details = [f"{_point(r[0])}: {v.text}" for r, v in zip(rankings, verdicts, strict=True)]
    wins = Counter(one.winner for one in verdicts)
    undecided, total = wins.pop(None, 0), len(rankings)
    parts = [
        f"{label} is clearly first at {'each' if count == total else count}"
        for label, count in wins.most_common()
    ]
    parts += [f"there is no clear winner at {undecided if wins else 'any'}"] * bool(undecided)
    answer = f"Of {total} settings of {' and '.join(swept_keys(runs))}, "
    answer += f"{' and '.join(parts)}."
    if len(first := rankings[0]) > 1:
        answer += unequal_codecs(*first[:2])
    tables = [table(rankings)]
    if any(one.times_s for one in standings):
        pooled = [
            Standing(group[0].label, [run for one in group for run in one.runs], pooled=True)
            for group in grouped(standings, lambda one: one.label)
        ]
        # A method that skipped some settings would have a mean over other ground.
        whole = [one for one in pooled if len({run.point for run in one.runs}) == len(rankings)]
        if len(whole) > 1:
            tables.append(table([ordered(whole)], "results-over-all-settings"))
    return Findings(rankings, answer, details, tables)


def by_point(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs at each combination of swept values, with numbers rising."""
    return grouped(sorted(runs, key=sweep_order), lambda run: run.point)


def swept_keys(runs: Sequence[Run]) -> list[str]:
    return sorted({key for run in runs for key in run.entry.sweep})


def sweep_order(run: Run) -> list[Any]:
    return [(key, *value_order(value)) for key, value in run.entry.sweep.items()]


def value_order(value: Any) -> tuple[bool, Any]:
    """A sort key that puts numbers, by size, before other values."""
    return (False, value) if type(value) in (int, float) else (True, text(value))


def _point(standing: Standing) -> str:
    return standing.runs[0].point or "Outside the sweep"
