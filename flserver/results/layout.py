"""Who may write to a run's folder: one run at a time, and never over what is not its own."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybridflow_utils.errors import InputError

TABLES = ROUNDS, TASKS, NETWORK = "rounds.csv", "tasks.csv", "network.jsonl"
CHECKPOINT, MODEL = "checkpoint.safetensors", "model.safetensors"
SUMMARY, REPORT = "summary.json", "report.html"
NOTHING_TO_RESUME = "%s holds nothing to resume, so the run starts at round 1."


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Make the folder and keep other runs out of it, until the end or this process's death."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / ".lock").open("ab", buffering=0)
    except OSError as error:
        raise InputError(f"{out}: cannot be a run's folder: {error.strerror}") from error
    os.register_at_fork(after_in_child=lock.close)  # A forked worker might outlive a kill.
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"{out}: another run is writing to this folder") from error
        yield


def has_results(out: Path) -> bool:
    """Whether a run or a comparison has left anything worth keeping in `out`.

    A first round that no checkpoint has followed is not finished.
    """
    if any((out / name).exists() for name in (CHECKPOINT, MODEL, SUMMARY, REPORT)):
        return True
    return (out / ROUNDS).is_file() and len((out / ROUNDS).read_bytes().splitlines()) > 2


def starts_with(path: Path, mark: str) -> bool:
    """Whether `path` is a file that opens with `mark`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(mark.encode())) == mark.encode()


def refuse_foreign(first: Path, mark: str, *later: str) -> None:
    """A run writes `first`, which opens with `mark`, before the files `later` beside it.

    Without that mark, any of them is somebody else's.
    """
    if starts_with(first, mark):
        return
    for path in (first, *(first.parent / name for name in later)):
        if path.exists():
            raise InputError(f"{path} would be overwritten; choose another folder")
