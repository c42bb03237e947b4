"""What follows a round and need not hold up the next: evaluation, records and the checkpoint."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import MetricRecord

from flcommon.arrays import Arrays
from flserver.config import TrainingConfig
from flserver.errors import RunError
from flserver.results import prometheus
from flserver.results.monitor import Monitor, goal_of
from flserver.results.rows import (
    ALL_SITES,
    FORMAT,
    SERVER,
    MetricRow,
    RoundRow,
    TaskRow,
    add_to_totals,
    metric_rows,
    window_means,
)
from flserver.results.store import RunStore
from flserver.results.summary import Summary

log = logging.getLogger(__name__)

Evaluate = Callable[[int, Arrays], MetricRecord | None]
OnRound = Callable[[RoundRow, Arrays, MetricRecord], None]


@dataclass(frozen=True)
class FinishedRound:
    """A round before the server has evaluated its model."""

    row: RoundRow
    model: Arrays
    ended: list[TaskRow]
    in_flight: list[TaskRow]
    metrics: list[MetricRow]
    network: dict[str, Any] | None
    #: What the checkpoint holds of the round loop.
    state: dict[str, Any]
    #: Whether every source of metrics has had its turn.
    fully_evaluated: bool
    #: Whether the run ends with it, whatever its metrics.
    is_last: bool


class Recorder:
    """Takes the rounds in order, one at a time, on a thread of its own if time is real."""

    def __init__(
        self,
        config: TrainingConfig,
        evaluate: Evaluate | None,
        on_round: OnRound | None,
        store: RunStore | None,
        inline: bool,
    ) -> None:
        self.model: Arrays = {}
        self.rounds: list[RoundRow] = []
        self._config, self._evaluate, self._store = config, evaluate, store
        self._on_round, self._inline = on_round, inline
        self._monitor = Monitor(config)
        self._totals = defaultdict[str, float](int)
        self._in_flight: list[TaskRow] = []
        self._worker = ThreadPoolExecutor(1, "recorder")
        self._pending: Future[None] | None = None

    def restore(self, state: dict[str, Any]) -> None:
        """The monitor goes over the past rounds again, since its settings may have changed."""
        assert self._store
        self.model, self._totals = state["result"], defaultdict(int, state["totals"])
        self._in_flight = [TaskRow(**row) for row in state["in_flight"]]
        self.rounds = self._store.past_rounds()
        written_in, latest = defaultdict(list), 0
        for metric in self._store.past_metrics():
            latest = max(latest, metric.round)  # A late site's row came with a later round.
            written_in[latest].append(metric)
        wanted, chosen = state.get("monitor", (None, None))
        if chosen and wanted == self._config.monitor:
            self._monitor.metric = tuple(chosen)
        for row in self.rounds:
            self._monitor.observe(row.round, row.end_s, written_in[row.round], full=False)

    def begin(self, first_scores: MetricRecord | None) -> None:
        """`first_scores` are those of the initial model."""
        self._monitor.watch_losses(metric_rows(0, SERVER, first_scores))
        if self._store:
            self._store.begin()
        self._add_tasks(self._in_flight)  # They were lost with the server.
        self._in_flight = []

    def stops(self) -> bool:
        """Whether a recorded round has ended the run. Raises what its writing raised."""
        if self._pending and self._pending.done():
            self.settle()
        return self._monitor.stops

    def settle(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def add(self, finished: FinishedRound) -> None:
        self.settle()
        if self._monitor.stops:
            return
        if self._inline:
            self._write(finished)
        else:
            self._pending = self._worker.submit(self._write, finished)

    def close(self) -> None:
        self._worker.shutdown()

    def _write(self, finished: FinishedRound) -> None:
        number, model = finished.row.round, finished.model
        scores = self._evaluate(number, model) if self._evaluate else None
        rows = [*metric_rows(number, SERVER, scores), *finished.metrics]
        metrics = _by_name([metric for metric in rows if metric.round == number])
        row = replace(
            finished.row, accuracy=_score(metrics, "accuracy"), loss=_score(metrics, "loss")
        )
        has_scores = bool(scores) or not self._evaluate or number == self._config.rounds
        full = finished.fully_evaluated and has_scores
        is_best = self._monitor.observe(number, row.end_s, rows, full)
        self.rounds.append(row)
        self.model, self._in_flight = model, finished.in_flight
        self._add_tasks(finished.ended)
        if self._store:
            if is_best:
                self._store.keep_best(model)
            self._store.add_metrics(rows)
            state, is_last = finished.state | {"recorder": self._state()}, finished.is_last
            self._store.add_round(row, finished.network, state, is_last or self._monitor.stops)
        prometheus.observe_round(row, finished.ended)
        _log_round(row, rows)
        if self._on_round:
            self._on_round(row, model, metrics)
        if full:
            self._monitor.require_metric(rows)
        if not (finished.is_last or self._monitor.stops):
            self.model = {}  # A later round gives the result, and needs the memory.

    def _state(self) -> dict[str, Any]:
        return {
            "result": self.model,
            "totals": dict(self._totals),
            "in_flight": [vars(task) for task in self._in_flight],
            "monitor": [self._config.monitor, self._monitor.metric],
        }

    def _add_tasks(self, tasks: Sequence[TaskRow]) -> None:
        for task in tasks:
            add_to_totals(self._totals, task)
        if self._store:
            self._store.add_tasks(tasks)

    def finish(self, evaluation_bytes: int, **facts: Any) -> Summary:
        """Write the final model and the summary. Raises RunError if the run has diverged."""
        self._add_tasks(self._in_flight)
        monitor, totals, last = self._monitor, self._totals, self.rounds[-1]
        if sign := monitor.divergence():
            best = f"; best.safetensors is round {monitor.best_round}'s model"
            raise RunError(
                f"training diverged: {sign}. Lower the clients' learning rate"
                + (best if self._store and monitor.best_round else "")
            )
        curve = [(row.end_s, row.accuracy) for row in self.rounds]
        means = window_means(curve, self._config.target_window)
        summary = Summary(
            format=FORMAT,
            rounds=last.round,
            final_accuracy=last.accuracy,
            best_accuracy=max((mean for _, mean in means), default=None),
            monitor=monitor.metric and "/".join(monitor.metric),
            monitor_goal=monitor.metric and goal_of(monitor.metric[1], self._config.monitor_goal),
            best_round=monitor.best_round,
            best_value=monitor.best_value,
            target_accuracy=self._config.target_accuracy,
            time_to_target_s=monitor.time_to_target_s,
            mean_round_s=last.end_s / last.round,
            comm_mae_s=_mean(totals["comm_error_s"], totals["comm_count"]),
            compute_mae_s=_mean(totals["compute_error_s"], totals["compute_count"]),
            bytes_sent=round(totals["bytes_sent"]) + evaluation_bytes,
            updates_refused=round(totals["refused"]),
            tasks_failed=round(totals["failed"]),
            **facts,
        )
        if self._store:
            self._store.finish(self.model, summary)
        return summary


def _by_name(rows: Sequence[MetricRow]) -> MetricRecord:
    """Each metric as `SOURCE/NAME`. The server's, or else that of all sites, is also `NAME`."""
    overall = {
        r.name: r.value for source in (ALL_SITES, SERVER) for r in rows if r.source == source
    }
    return MetricRecord({**overall, **{f"{row.source}/{row.name}": row.value for row in rows}})


def _log_round(row: RoundRow, rows: Sequence[MetricRow]) -> None:
    overall = [m for m in rows if m.source in (SERVER, ALL_SITES) and "[" not in m.name][:8]
    log.info(
        "round %d took %.1f s and waited for %d of %d clients%s",
        row.round,
        row.duration_s,
        row.n_sync,
        row.n_sync + row.n_async,
        "".join(f", {metric.source}/{metric.name} {metric.value:.4g}" for metric in overall),
    )


def _score(metrics: MetricRecord, key: str) -> float | None:
    value = metrics.get(key)
    return round(value, 6) if isinstance(value, float) and math.isfinite(value) else None


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None
