"""What follows a round and need not hold up the next: evaluation, records and the checkpoint."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ArrayRecord, MetricRecord

from flcommon.arrays import Arrays
from flcommon.records import to_record
from flserver.config import TrainingConfig
from flserver.errors import RunError
from flserver.results import prometheus
from flserver.results.rows import FORMAT, RoundRow, TaskRow, Totals, time_to_target, window_means
from flserver.results.store import RunFolder

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


@dataclass(frozen=True)
class Entry:
    """A finished round, before its model is evaluated."""

    row: RoundRow
    model: Arrays
    ended: list[TaskRow]
    in_flight: list[TaskRow]
    network: dict[str, Any] | None
    state: dict[str, Any]


class Recorder:
    """Takes the rounds in order, one at a time, on a thread of its own if time is real."""

    def __init__(
        self,
        model: Arrays,
        config: TrainingConfig,
        evaluate: Evaluate | None,
        folder: RunFolder | None,
        on_round: Callable[[RoundRow], None] | None,
        inline: bool,
    ) -> None:
        self.model = model
        self.rounds: list[RoundRow] = []
        self._config, self._evaluate, self._folder = config, evaluate, folder
        self._on_round, self._inline = on_round, inline
        self._totals = Totals()
        self._in_flight: list[TaskRow] = []
        self._worker = ThreadPoolExecutor(1, "recorder")
        self._pending: Future[None] | None = None
        self._reached = False
        if folder and (saved := folder.saved):
            self.model = saved["result"]
            self.rounds = [RoundRow(**row) for row in saved["rounds"]]
            self._totals = Totals(**saved["totals"])
            self._in_flight = [TaskRow(**row) for row in saved["in_flight"]]
            self._reached = self._time_to_target() is not None

    def begin(self) -> None:
        if self._folder:
            self._folder.begin()
        self._close_tasks()

    def reached_target(self) -> bool:
        """Whether an evaluated round has reached the target. Raises what its writing raised."""
        if self._pending and self._pending.done():
            self.settle()
        return self._reached

    def settle(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def add(self, entry: Entry) -> None:
        self.settle()
        if self._reached:
            return
        if self._inline:
            self._write(entry)
        else:
            self._pending = self._worker.submit(self._write, entry)

    def close(self) -> None:
        self._worker.shutdown()

    def _write(self, entry: Entry) -> None:
        scores = self._evaluate and self._evaluate(entry.row.round, to_record(entry.model))
        row = replace(entry.row, accuracy=_score(scores, "accuracy"), loss=_score(scores, "loss"))
        if self._config.target_accuracy and scores and "accuracy" not in scores:
            raise RunError(f"a target is set, but evaluation gives no 'accuracy': {list(scores)}")
        self.rounds.append(row)
        self.model, self._in_flight = entry.model, entry.in_flight
        self._totals = self._totals.plus(entry.ended)
        if self._folder:
            state = entry.state | {
                "result": entry.model,
                "rounds": [vars(past) for past in self.rounds],
                "totals": vars(self._totals),
                "in_flight": [vars(task) for task in entry.in_flight],
            }
            self._folder.add_round(row, entry.ended, entry.network, state)
        self._reached = self._time_to_target() is not None
        prometheus.observe_round(row, entry.ended)
        if self._on_round:
            self._on_round(row)

    def _close_tasks(self) -> None:
        """Record the tasks that were in flight at the last round's end, and never will finish."""
        self._totals = self._totals.plus(self._in_flight)
        if self._folder:
            self._folder.add_tasks(self._in_flight)
        self._in_flight = []

    def _curve(self) -> list[tuple[float, float | None]]:
        return [(row.end_s, row.accuracy) for row in self.rounds]

    def _time_to_target(self) -> float | None:
        config = self._config
        return time_to_target(self._curve(), config.target_accuracy, config.target_window)

    def finish(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Write the final model and the summary, and return the summary."""
        self._close_tasks()
        totals, last = self._totals, self.rounds[-1]
        means = window_means(self._curve(), self._config.target_window)
        summary = {"format": FORMAT, **facts} | {
            "rounds": last.round,
            "final_accuracy": last.accuracy,
            "best_accuracy": max((mean for _, mean in means), default=None),
            "target_accuracy": self._config.target_accuracy,
            "time_to_target_s": self._time_to_target(),
            "mean_round_s": last.end_s / last.round,
            "comm_mae_s": _mean(totals.comm_error_s, totals.comm_count),
            "compute_mae_s": _mean(totals.compute_error_s, totals.compute_count),
            "bytes_sent": totals.bytes_sent,
            "updates_refused": totals.refused,
            "tasks_failed": totals.failed,
        }
        if self._folder:
            self._folder.finish(self.model, summary)
        return summary


def _score(scores: MetricRecord | None, key: str) -> float | None:
    value = scores.get(key) if scores else None
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _mean(total: float, count: int) -> float | None:
    return total / count if count else None
