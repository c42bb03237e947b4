"""The files of a run's folder, and who may write there: one run, over nothing that is not its own.

This is the part of the store that commands need before they import NumPy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybridflow_utils.errors import InputError

ROUNDS, TASKS, METRICS, NETWORK = "rounds.csv", "tasks.csv", "metrics.csv", "network.jsonl"
TABLES = ROUNDS, TASKS, METRICS, NETWORK
CHECKPOINT, MODEL, BEST = "checkpoint.safetensors", "model.safetensors", "best.safetensors"
SUMMARY, REPORT = "summary.json", "report.html"
BUDGET = "privacy-budget.json"
NOTHING_TO_RESUME = "%s holds nothing to resume, so the run starts at round 1."


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Make the folder and keep other runs out of it, until the end or this process's death."""
    from filelock import FileLock, Timeout

    lock = FileLock(out / ".lock", blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"{out}: another run is writing to this folder") from error
    except OSError as error:
        raise InputError(f"{out}: cannot be a run's folder: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def has_results(out: Path) -> bool:
    """Whether a run or a comparison has left anything worth keeping in `out`.

    A first round that no checkpoint has followed is not finished.
    """
    if any((out / name).exists() for name in (CHECKPOINT, MODEL, SUMMARY, REPORT)):
        return True
    return (out / ROUNDS).is_file() and len((out / ROUNDS).read_bytes().splitlines()) > 2


def is_finished(out: Path) -> bool:
    """Whether the run in `out` came to its end."""
    return (out / SUMMARY).is_file()


def admit(out: Path, resume: bool, mark: str, first: str = ROUNDS, *others: str) -> bool:
    """Refuse a folder that a run may not write to. Return whether it has results to go on from.

    The run writes the file `first`, which opens with `mark`, before any other, such as `others`.
    """
    if not has_results(out):
        refuse_foreign(out / first, mark, *TABLES, BEST, BUDGET, *others)
        return False
    if not resume:
        raise InputError(
            f"{out} already holds results; go on from them (--resume, or resume=True), or choose "
            "another folder"
        )
    return True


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
