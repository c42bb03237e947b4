"""The files of a run or a comparison, read and checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from flserver.results.rows import FORMAT, time_to_target
from hybridflow_utils.config_files import MAX_FILE_BYTES, read_config, read_json, validate
from hybridflow_utils.errors import InputError
from testbed import outline
from testbed.folder import is_finished
from testbed.keypaths import ABSENT, Key, get, leaves, split
from testbed.outline import Outline

MAX_TABLE_BYTES = 2**30
PHASES = ["s2c_s", "compute_s", "c2s_s"]
PREDICTED = [f"predicted_{phase}" for phase in PHASES]
ROUND_COUNTS = ["round", "end_s", "duration_s", "n_sync", "n_async", "n_merged_late"]


class Summary(BaseModel):
    """What a report uses of summary.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: int = FORMAT
    method: str
    backend: str | None = None
    seed: int = 0
    clients: int | None = None
    target_accuracy: float | None = None
    time_to_target_s: float | None = None
    final_accuracy: float | None = None
    mean_round_s: float | None = None
    comm_mae_s: float | None = None
    compute_mae_s: float | None = None
    bytes_sent: float | None = None
    cpu_bound: bool = False
    tasks_overran: int = 0
    updates_refused: int = 0
    tasks_failed: int = 0


@dataclass(frozen=True)
class Run:
    """One run's folder. `config` is empty for a run that the library wrote."""

    folder: Path
    config: dict[str, Any]
    summary: Summary
    rounds: pd.DataFrame
    tasks: pd.DataFrame
    outline: Outline | None

    @property
    def name(self) -> str:
        return f"{self.summary.method}-{self.summary.seed}"

    def setting(self, dotted: str) -> Any:
        """A value of the config, or None."""
        return _setting(self.config, dotted)

    @property
    def own_keys(self) -> list[Key]:
        """The settings that `per_method` gives this run's method alone."""
        own = get(self.config, ("per_method", self.summary.method))
        return [key for key, _ in leaves(own)] if isinstance(own, dict) else []

    @property
    def target(self) -> float | None:
        """The accuracy that the run is judged against."""
        return self.summary.target_accuracy or self.setting("training.target_accuracy")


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
        return Results(folder, [run], [] if is_finished(folder) else [run.name])
    places = sorted(path.parent for path in folder.glob("*/rounds.csv"))
    runs = [read_run(place) for place in places if is_finished(place)]
    if not runs:
        raise InputError(f"{folder}: holds no rounds.csv, and no folder of a finished run")
    return Results(folder, runs, [place.name for place in places if not is_finished(place)])


def read_run(folder: Path) -> Run:
    """Read one run's folder."""
    config = read_config(folder / "config.yaml") if (folder / "config.yaml").exists() else {}
    summary = _read_summary(folder / "summary.json") if is_finished(folder) else None
    rounds = _read_table(folder / "rounds.csv", ROUND_COUNTS, ["accuracy"], [])
    if rounds.empty:
        raise InputError(f"{folder / 'rounds.csv'}: holds no finished round")
    tasks = _read_table(folder / "tasks.csv", ["round"], PHASES + PREDICTED, ["client", "mode"])
    # The CSV guards a name that starts like a formula with an apostrophe.
    tasks["client"] = tasks["client"].str.replace(r"^'(?=[=+\-@\t\r])", "", regex=True)
    summary = summary or _summary_so_far(folder, config, rounds)
    return Run(folder, config, summary, rounds, tasks, outline.read(folder))


def _setting(config: dict[str, Any], dotted: str) -> Any:
    value = get(config, split(dotted))
    return None if value is ABSENT else value


def _read_summary(path: Path) -> Summary:
    content = read_json(path, MAX_FILE_BYTES)
    if isinstance(written := get(content, ("format",)), int) and written > FORMAT:
        raise InputError(f"{path}: has format {written}, and this release reads up to {FORMAT}")
    return validate(Summary, content, str(path))


def _summary_so_far(folder: Path, config: dict[str, Any], rounds: pd.DataFrame) -> Summary:
    scored = rounds.dropna(subset="accuracy")
    target = _setting(config, "training.target_accuracy")
    window = _setting(config, "training.target_window") or 1
    curve = zip(scored["end_s"], scored["accuracy"], strict=True)
    known = {
        "method": config.get("method", folder.resolve().name),
        "seed": config.get("seed", 0),
        "backend": _setting(config, "network.backend"),
        "time_to_target_s": time_to_target(curve, target, window),
        "final_accuracy": None if scored.empty else scored["accuracy"].iloc[-1],
        "mean_round_s": rounds["duration_s"].mean(),
    }
    return validate(Summary, known, str(folder / "config.yaml"))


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
