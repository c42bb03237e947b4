"""summary.json: a finished run's figures."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from flserver.results.layout import SUMMARY
from flserver.results.rows import FORMAT
from hybridflow_utils.config_files import read_json, validate
from hybridflow_utils.errors import InputError

_MOST_BYTES = 2**24


class Summary(BaseModel):
    """The run folder's page says what each figure means. A backend may add its own."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="allow", defer_build=True)

    format: int = FORMAT
    method: str
    backend: str | None = None
    seed: int = 0
    codec: str | None = None
    clients: int | None = None
    rounds: int = 0
    final_accuracy: float | None = None
    best_accuracy: float | None = None
    monitor: str | None = None
    monitor_goal: str | None = None
    best_round: int | None = None
    best_value: float | None = None
    target_accuracy: float | None = None
    time_to_target_s: float | None = None
    mean_round_s: float | None = None
    comm_mae_s: float | None = None
    compute_mae_s: float | None = None
    bytes_sent: int | None = None
    updates_refused: int = 0
    tasks_failed: int = 0
    stray_replies: int = 0
    steps_undone: int = 0
    controller_faults: int = 0
    rounds_unrouted: int = 0
    # Of an experiment.
    link_capacities: str | None = None
    netem: bool | None = None
    cpu_bound: bool = False
    tasks_overran: int = 0


def read_summary(out: Path) -> Summary:
    """The summary of the finished run in `out`."""
    path = out / SUMMARY
    content = read_json(path, _MOST_BYTES)
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} was written by a later release (format {version})")
    return validate(Summary, content, str(path))
