"""Follows one metric: for the target, the early stop and the best model."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median_low
from typing import Literal

from flserver.config import TrainingConfig
from flserver.errors import RunError
from flserver.results.rows import ALL_SITES, SERVER, TRAINING, MetricRow

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(?<![a-z])(r?mse|mape|mae|err|nll|ppl|wer|cer)(?![a-z])", re.IGNORECASE
)
#: A run has diverged if its loss ends this many times over its first, and over this itself.
MOST_LOSS_GROWTH = 100.0


def goal_of(name: str, stated: str | None) -> Literal["max", "min"]:
    """Which way a metric gets better: as `training.monitor_goal` states, or else by its name."""
    return "min" if stated == "min" or (not stated and _LOWER_IS_BETTER.search(name)) else "max"


class Monitor:
    def __init__(self, config: TrainingConfig) -> None:
        self._config = config
        #: The source and name of the metric, once a round has shown it.
        self.metric: tuple[str, str] | None = None
        self.best_round: int | None = None
        self.best_value: float | None = None
        self.time_to_target_s: float | None = None
        self._values: list[float] = []
        self._since_best = 0
        self._losses: dict[tuple[str, str], tuple[float, float]] = {}  # the first and the last

    @property
    def stops(self) -> bool:
        out_of_patience = self._since_best >= (self._config.patience or math.inf)
        return out_of_patience or self.time_to_target_s is not None

    def watch_losses(self, rows: Sequence[MetricRow]) -> None:
        for row in rows:
            if row.source != ALL_SITES and _LOWER_IS_BETTER.search(row.name):
                first, _ = self._losses.get((row.source, row.name), (row.value, 0))
                if 0 < abs(first) < math.inf:  # An app may report 0 or NaN until it has a loss.
                    self._losses[row.source, row.name] = first, row.value

    def observe(self, number: int, end_s: float, rows: Sequence[MetricRow], full: bool) -> bool:
        """Take the rows that came with a round. Return whether its model is the best so far.

        `full` says that every source of metrics has had its turn.
        """
        self.watch_losses(rows)
        own = {(row.source, row.name): row.value for row in rows if row.round == number}
        self.metric = self.metric or self._choose(list(own), full)
        if self.metric is None or math.isnan(own.get(self.metric, math.nan)):
            return False
        value = own[self.metric]
        sign = -1 if goal_of(self.metric[1], self._config.monitor_goal) == "min" else 1
        self._since_best += 1
        if not math.isfinite(value):
            return False
        self._values = [*self._values, value][-self._config.target_window :]
        target, is_full = (
            self._config.target_accuracy,
            len(self._values) == self._config.target_window,
        )
        if target is not None and is_full and sign * (fmean(self._values) - target) >= 0:
            self.time_to_target_s = self.time_to_target_s or end_s
        if self.best_value is None or sign * (value - self.best_value) > 0:
            self.best_round, self.best_value, self._since_best = number, value, 0
        return self.best_round == number

    def _choose(self, present: Sequence[tuple[str, str]], full: bool) -> tuple[str, str] | None:
        """The server's metric goes before the sites', and an evaluation's before training's."""
        config = self._config
        overall = [
            (s, name) for source in (SERVER, ALL_SITES) for s, name in present if s == source
        ]
        evaluated = [(source, name) for source, name in overall if not name.startswith(TRAINING)]
        if wanted := config.monitor:
            found = [metric for metric in evaluated if metric[1] == wanted]
            found += [metric for metric in present if "/".join(metric) == wanted]
            found += [metric for metric in overall if metric[1] == wanted]
            found += [metric for metric in overall if full and metric[1] == TRAINING + wanted]
        else:
            words = ("acc",) if config.target_accuracy else ("acc", "loss")
            found = [metric for metric in evaluated if metric[1] == "accuracy"]
            found += [metric for word in words for metric in evaluated if word in metric[1].lower()]
        return next(iter(found), None)

    def require_metric(self, rows: Sequence[MetricRow]) -> None:
        """Raise RunError if a setting needs the metric, and a full evaluation has not shown it."""
        config = self._config
        name = (config.monitor or "").partition("/")[2]
        if any(row.name == name and row.round < config.rounds for row in rows):
            return  # The site that it names may not have been sampled yet.
        if self.metric is None and (config.monitor or config.target_accuracy or config.patience):
            names = sorted({row.name for row in rows if row.source in (SERVER, ALL_SITES)})
            raise RunError(
                f"evaluation gives no '{config.monitor or 'accuracy'}' to go by; set "
                f"training.monitor to one of its metrics: {', '.join(names) or 'it has none'}"
            )

    def divergence(self) -> str | None:
        """What shows that the run has diverged, if the server's main loss or most sites' does.

        The main one is the largest at first. A term that is phased in may grow by any factor.
        """
        main = {
            (source, name.startswith(TRAINING)): (name, first, last)
            for (source, name), (first, last) in sorted(self._losses.items(), key=lambda i: i[1][0])
        }
        signs = defaultdict(list)
        for (source, is_training), (name, first, last) in main.items():
            is_sound = last <= MOST_LOSS_GROWTH * max(abs(first), 1)
            sign = "" if is_sound else f"{source}/{name} went from {first:.3g} to {last:.3g}"
            signs[source == SERVER, is_training].append(sign)
        return max(map(median_low, signs.values()), default="") or None
