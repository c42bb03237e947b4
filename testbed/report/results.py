"""The files of a run or a comparison, read and checked."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flserver.results.layout import METRICS, is_finished
from flserver.results.monitor import goal_of
from flserver.results.rows import ALL_SITES, SERVER, TRAINING, time_to_target, window_means
from flserver.results.summary import Summary, read_summary
from hybridflow_utils.config_files import read_config, validate
from hybridflow_utils.errors import InputError
from testbed import entry, outline
from testbed.config import SECTIONS, Experiment
from testbed.entry import Entry
from testbed.keypaths import ABSENT, Key, get, leaves, split
from testbed.outline import Outline
from testbed.report.monitored import Monitored

MAX_TABLE_BYTES = 2**30
PHASES = ["s2c_s", "compute_s", "c2s_s"]
PREDICTED = [f"predicted_{phase}" for phase in PHASES]
ROUND_COUNTS = ["round", "end_s", "duration_s", "n_sync", "n_async", "n_merged_late"]
#: The tables round to this.
PRECISION = 1e-6
#: Settings that say how to use the machine or when to stop, and change no round of a run.
NEUTRAL_KEYS = {
    *("client.workers", "training.rounds", "training.max_time_s", "training.target_accuracy"),
    *(
        "training.client_wait_s",
        "training.metrics_port",
        "training.max_norm_ratio",
        "training.max_examples_ratio",
    ),
    *("controller.listen", "controller.metrics_host", "controller.metrics_port"),
}


@dataclass(frozen=True, eq=False)
class Run:
    """One run's folder. `config` is empty for a run that the library wrote."""

    name: str
    folder: Path
    config: dict[str, Any]
    summary: Summary
    entry: Entry
    rounds: pd.DataFrame
    tasks: pd.DataFrame
    outline: Outline | None
    finished: bool

    @property
    def method(self) -> str:
        """The variant's name, or else the method's."""
        return self.entry.method

    @property
    def seed(self) -> int:
        return self.summary.seed

    @property
    def point(self) -> str:
        """The swept keys with this run's values. Empty without a sweep."""
        return entry.describe(self.entry.sweep)

    def setting(self, dotted: str) -> Any:
        """A value of the config, or None."""
        return _setting(self.config, dotted)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By dotted key, what two runs must share to be seeds of one experiment.

        A key that an earlier release did not write has its default.
        """
        settings = _defaults() | _flat(self.config) | {"method": self.summary.method}
        if "controller.links" in (self.setting("derived") or ()):
            del settings["controller.links"]  # A seed may draw the capacities.
        if self.summary.codec and not settings.get("training.codec"):
            settings["training.codec"] = self.summary.codec
        if not self.setting("target_from"):  # Otherwise each seed has a target of its own.
            settings["training.target_accuracy"] = self.target
        return settings

    @property
    def own_keys(self) -> list[Key]:
        """The settings that `per_method` gives this run's method alone."""
        own = get(self.config, ("per_method", self.summary.method))
        return [key for key, _ in leaves(own)] if isinstance(own, dict) else []

    @property
    def window(self) -> int:
        """How many evaluations' mean is set against the target."""
        return self.setting("training.target_window") or 1

    @cached_property
    def metric(self) -> Monitored:
        name = self.summary.monitor or self.setting("training.monitor") or "accuracy"
        name = name.removeprefix(f"{SERVER}/").removeprefix(f"{ALL_SITES}/")
        stated = self.summary.monitor_goal or self.setting("training.monitor_goal")
        return Monitored(name, -1 if goal_of(name.rpartition("/")[2], stated) == "min" else 1)

    @cached_property
    def curve(self) -> list[tuple[float, float]]:
        """The time and the monitored metric of each evaluation."""
        scores = self.rounds["accuracy"]
        if not self.metric.is_accuracy:
            wanted = self.summary.monitor or self.setting("training.monitor")
            scores = self.rounds["round"].map(_read_metric(self.folder / METRICS, wanted))
        scored = np.isfinite(scores)
        return list(zip(self.rounds["end_s"][scored], scores[scored], strict=True))

    @property
    def _rising(self) -> list[tuple[float, float]]:
        """The curve, turned so that higher is better."""
        return [(at_s, self.metric.sign * score) for at_s, score in self.curve]

    @cached_property
    def best_score(self) -> float | None:
        """The best mean over the window."""
        best = max((mean for _, mean in window_means(self._rising, self.window)), default=None)
        return best and self.metric.sign * best

    @property
    def target(self) -> float | None:
        """The score that the run is judged against."""
        if share := self.entry.target_share:
            sign = self.metric.sign
            best = sign * (self.best_score or 0) if self.finished else 0
            # As far short of the best, whichever way is better.
            short = best * (share if best > 0 else 2 - share)
            return sign * math.floor(short * 10**6) / 10**6 or None
        return self.summary.target_accuracy or self.setting("training.target_accuracy")

    @cached_property
    def time_to_target_s(self) -> float | None:
        """None short of the target. A run that stopped at a target of its own says when."""
        if self.finished and not self.entry.target_share:
            return self.summary.time_to_target_s
        least = self.target and self.metric.sign * self.target - 1e-12
        return time_to_target(self._rising, least, self.window)

    @property
    def end_s(self) -> float:
        return float(self.rounds["end_s"].max())

    @property
    def time_or_bound_s(self) -> float:
        """The time to the target or, for a run that stopped short of it, a lower bound on that."""
        return self.end_s if self.time_to_target_s is None else self.time_to_target_s

    def end_of_round_s(self, number: int) -> float:
        """When that round ended, or the last one if there were fewer."""
        return float(self.rounds["end_s"].iloc[:number].max())

    def score_at(self, time_s: float) -> float | None:
        """The last evaluation up to that time."""
        return next((value for at_s, value in reversed(self.curve) if at_s <= time_s), None)


@dataclass(frozen=True)
class Results:
    """The runs of a folder. `unfinished` names those that have not come to their end."""

    folder: Path
    runs: list[Run]
    unfinished: list[str]


def read_results(folder: Path) -> Results:
    """Read a run, even an unfinished one, or the finished runs of a comparison."""
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder")
    if (folder / "rounds.csv").exists() or is_finished(folder):
        run = read_run(folder)
        return Results(folder, [run], [] if run.finished else [run.name])
    places = sorted(path.parent for path in folder.glob("*/rounds.csv"))
    runs = [read_run(place, place.name) for place in places if is_finished(place)]
    if not runs:
        raise InputError(f"{folder}: holds no rounds.csv, and no folder of a finished run")
    return Results(folder, runs, [place.name for place in places if not is_finished(place)])


def same_target(one: float | None, other: float | None) -> bool:
    """Whether two targets are equal, but for the tables' rounding."""
    return abs((one or 0) - (other or 0)) <= 2 * PRECISION


def read_run(folder: Path, name: str | None = None) -> Run:
    """Read one run's folder. Without `name`, the run is called by its method and seed."""
    config = read_config(folder / "config.yaml") if (folder / "config.yaml").exists() else {}
    summary = read_summary(folder) if is_finished(folder) else None
    rounds = _read_table(folder / "rounds.csv", ROUND_COUNTS, ["accuracy"], [])
    if rounds.empty:
        raise InputError(f"{folder / 'rounds.csv'}: holds no finished round")
    tasks = _read_table(folder / "tasks.csv", ["round"], PHASES + PREDICTED, ["client", "mode"])
    # The CSV guards a name that starts like a formula with an apostrophe.
    tasks["client"] = tasks["client"].str.replace(r"^'(?=[=+\-@\t\r])", "", regex=True)
    finished, summary = summary is not None, summary or _summary_so_far(folder, config, rounds)
    role = entry.read(folder) or Entry(method=summary.method)
    name = name or f"{role.method}-{summary.seed}"
    return Run(name, folder, config, summary, role, rounds, tasks, outline.read(folder), finished)


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    values = {".".join(key): value for key, value in leaves(config) if key[0] in SECTIONS}
    return {k: v for k, v in values.items() if k not in NEUTRAL_KEYS and v != {}}


@cache
def _defaults() -> dict[str, Any]:
    return _flat(Experiment().tree())


def _setting(config: dict[str, Any], dotted: str) -> Any:
    value = get(config, split(dotted))
    return None if value is ABSENT else value


def _summary_so_far(folder: Path, config: dict[str, Any], rounds: pd.DataFrame) -> Summary:
    known = {
        "method": config.get("method", folder.resolve().name),
        "seed": config.get("seed", 0),
        "backend": _setting(config, "network.backend"),
        "mean_round_s": rounds["duration_s"].mean(),
    }
    return validate(Summary, known, str(folder / "config.yaml"))


def _read_metric(path: Path, wanted: str) -> dict[int, float]:
    """By round, the metric that `training.monitor` would name."""
    table = _read_table(path, ["round"], [], ["source", "name", "value"])
    names = table["source"] + "/" + table["name"]
    for source in ("", f"{SERVER}/", f"{ALL_SITES}/", f"{ALL_SITES}/{TRAINING}"):
        if not (own := table[names == source + wanted]).empty:
            break
    return dict(zip(own["round"], pd.to_numeric(own["value"], errors="coerce"), strict=True))


def _read_table(path: Path, filled: list[str], gappy: list[str], texts: list[str]) -> pd.DataFrame:
    """Read a CSV file whose `filled` and `gappy` columns hold numbers, the latter with gaps."""
    numbers = [*filled, *gappy, "start_s"]
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_TABLE_BYTES // 2**20} MiB")
        table = pd.read_csv(
            path,
            encoding="utf-8-sig",
            dtype=dict.fromkeys(texts, str) | dict.fromkeys(numbers, float),
            keep_default_na=False,
            na_values={column: ["", "nan", "NaN"] for column in numbers},
            index_col=False,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if missing := [column for column in filled + gappy + texts if column not in table]:
        raise InputError(f"{path}: has no column '{missing[0]}'")
    for column in filled + gappy:
        bad = ~np.isfinite(table[column]) if column in filled else np.isinf(table[column])
        if bad.any():
            raise InputError(f"{path}, row {bad.argmax() + 2}: {column} should be a number")
    return table.astype({"round": int})
