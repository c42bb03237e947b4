"""The rows of a run's tables, and the figures drawn from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

FORMAT = 2
#: The sources in metrics.csv that are no site, and what marks a metric of training there.
SERVER, ALL_SITES, TRAINING = "server", "all", "train/"

TaskOutcome = Literal["merged", "dropped", "refused", "failed", "unfinished"]


@dataclass(frozen=True)
class RoundRow:
    """A line of rounds.csv."""

    round: int
    end_s: float
    duration_s: float
    accuracy: float | None
    loss: float | None
    n_sync: int
    n_async: int
    n_merged_late: int


@dataclass(frozen=True)
class TaskRow:
    """A line of tasks.csv. What was not predicted or measured is None."""

    round: int
    client: str
    mode: Literal["sync", "async"]
    predicted_s2c_s: float | None
    predicted_compute_s: float | None
    predicted_c2s_s: float | None
    s2c_s: float | None = None
    compute_s: float | None = None
    c2s_s: float | None = None
    staleness: int | None = None
    start_s: float = 0.0
    outcome: TaskOutcome = "unfinished"
    s2c_bytes: int = 0
    c2s_bytes: int = 0


@dataclass(frozen=True)
class MetricRow:
    """A line of metrics.csv."""

    round: int
    source: str
    name: str
    value: float


def metric_rows(
    number: int, source: str, metrics: Mapping[str, Any] | None, prefix: str = ""
) -> list[MetricRow]:
    """A row for each number. Those of a list are named `NAME[0]` and so on."""
    rows = []
    for name, value in (metrics or {}).items():
        parts = enumerate(value) if isinstance(value, list) else [(None, value)]
        for index, part in parts:
            suffix = "" if index is None else f"[{index}]"
            rows.append(MetricRow(number, source, f"{prefix}{name}{suffix}", float(part)))
    return rows


def site_source(site: str) -> str:
    """A site's name as a source, which a site called `server` or `all` would be mistaken for."""
    return f"site {site}" if site in (SERVER, ALL_SITES) else site


def add_to_totals(totals: defaultdict[str, float], row: TaskRow) -> None:
    """Add a task to the sums that the summary needs."""
    totals["bytes_sent"] += row.s2c_bytes + row.c2s_bytes
    totals[row.outcome] += 1
    for name, predicted, measured in (
        ("comm", (row.predicted_s2c_s, row.predicted_c2s_s), (row.s2c_s, row.c2s_s)),
        ("compute", (row.predicted_compute_s,), (row.compute_s,)),
    ):
        if None not in (*predicted, *measured):
            error_s = sum(filter(None, predicted)) - sum(filter(None, measured))
            totals[f"{name}_error_s"] += abs(error_s)
            totals[f"{name}_count"] += 1


def window_means(
    rows: Iterable[tuple[float, float | None]], window: int
) -> list[tuple[float, float]]:
    """For (end_s, accuracy) rows: the mean of each `window` accuracies, at the last one's time."""
    known = [(end_s, accuracy) for end_s, accuracy in rows if accuracy is not None]
    return [
        (known[last][0], fmean(accuracy for _, accuracy in known[last - window + 1 : last + 1]))
        for last in range(window - 1, len(known))
    ]


def time_to_target(
    rows: Iterable[tuple[float, float | None]], target: float | None, window: int
) -> float | None:
    """When the mean accuracy over `window` rounds first reached `target`; None if never."""
    if target is None:
        return None
    return next((end_s for end_s, mean in window_means(rows, window) if mean >= target), None)
