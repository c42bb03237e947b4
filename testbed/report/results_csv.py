"""results.csv: a row for each finished run of a comparison."""

from pathlib import Path
from typing import Any

import pandas as pd

from flserver.results.layout import starts_with
from hybridflow_utils.files import write_atomic
from testbed.entry import text
from testbed.report.findings import by_point, swept_keys
from testbed.report.results import Results, Run
from testbed.report.standings import common_time_s, rank

NAME = "results.csv"
_FIRST_COLUMNS = "method,seed,folder,"


def is_foreign(folder: Path) -> bool:
    """Whether the folder has a file of that name that is somebody else's."""
    return (folder / NAME).exists() and not starts_with(folder / NAME, _FIRST_COLUMNS)


def frame(results: Results) -> pd.DataFrame:
    """The rows, by swept values, method and seed."""
    keys, rows = swept_keys(results.runs), []
    for runs in by_point(results.runs):
        ranking = rank(runs)
        for one in sorted(ranking, key=lambda one: one.label):
            rows += [_row(run, one.label, keys, common_time_s(ranking)) for run in one.runs]
    return pd.DataFrame(rows)


def write(results: Results) -> pd.DataFrame:
    """Write the file, and return its rows."""
    table = frame(results)
    # A spreadsheet would run a name that starts like a formula.
    guarded = table.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    write_atomic(results.folder / NAME, guarded.to_csv(index=False))
    return table


def _row(run: Run, label: str, keys: list[str], common_s: float) -> dict[str, Any]:
    summary = run.summary.model_dump(exclude_unset=True, exclude={"format", "method", "seed"})
    judged = {
        "target_accuracy": run.target,
        "time_to_target_s": run.time_to_target_s,
        "end_s": run.end_s,
        "equal_time_s": common_s,
        "accuracy_at_equal_time": run.score_at(common_s),
    }
    row = {"method": label, "seed": run.seed, "folder": run.folder.name}
    row |= {key: run.entry.sweep.get(key) for key in keys}
    row |= judged | {"base_method": run.summary.method} | summary | judged
    row |= {key: float("nan") for key, value in judged.items() if value is None}
    return {k: text(v) if isinstance(v, list | dict) else v for k, v in row.items()}
