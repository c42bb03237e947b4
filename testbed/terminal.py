"""What a run and a comparison show in the terminal."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from flserver.results.summary import Summary
from testbed.config import Experiment

if TYPE_CHECKING:
    from flserver.results.rows import RoundRow

Metrics = Mapping[str, Any]


def _console() -> Console:
    """A console that takes nothing in a user's names for markup."""
    return Console(markup=False, highlight=False, emoji=False)


def percent(share: float | None) -> str:
    """An accuracy, or a dash where there is none."""
    return "-" if share is None else f"{share:.1%}"


def _score(row: "RoundRow", metrics: Metrics, monitor: str | None) -> str:
    """A round's accuracy; or else the metric that the run goes by, or a loss."""
    if row.accuracy is None:
        for name in (monitor, "loss", *(name for name in metrics if "loss" in name.lower())):
            if name and name in metrics:
                return f"{name} {metrics[name]:#6.4g}"
    return f"accuracy {percent(row.accuracy):>6}"


@contextmanager
def round_progress(
    config: Experiment, quiet: bool
) -> Iterator[Callable[["RoundRow", Metrics], None]]:
    """Print a line for each round, above a progress bar where the output is a terminal."""
    console = _console()
    columns = ("Round", MofNCompleteColumn(), BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=config.training.rounds)

        def show(row: "RoundRow", metrics: Metrics) -> None:
            bar.update(task, completed=row.round)
            if not quiet:
                console.print(
                    f"round {row.round:>3}  at {row.end_s:7.1f} s  "
                    f"{_score(row, metrics, config.training.monitor)}  sync {row.n_sync:>2}  "
                    f"async {row.n_async:>2}  merged late {row.n_merged_late}",
                    soft_wrap=True,
                )

        yield show


def outcome(config: Experiment, summary: Summary) -> str:
    """How a run ended, in one sentence."""
    target, reached_s = config.training.target_accuracy, summary.time_to_target_s
    seconds = "simulated seconds" if summary.backend == "sim" else "s"
    ending = f"{summary.rounds} rounds, final accuracy {percent(summary.final_accuracy)}"
    if summary.final_accuracy is None and summary.best_value is not None:
        ending = f"{summary.rounds} rounds, best {summary.monitor} {summary.best_value:.4g}"
    if target is None:
        return f"Finished: {ending}."
    goal = f"{summary.monitor} {target:g}" if config.training.monitor else percent(target)
    if reached_s is None and (window := config.training.target_window) > 1:
        return f"The mean over {window} rounds did not reach {goal}: {ending}."
    if reached_s is None:
        return f"Did not reach {goal}: {ending}."
    return f"Reached {goal} after {reached_s:.1f} {seconds}: {ending}."


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print names and figures, without the last columns where a terminal is too narrow."""
    console = _console()
    widths = [2 + max(map(len, column)) for column in zip(header, *rows, strict=True)]
    if not console.is_terminal:
        console.width = sum(widths)
    count = max(2, sum(total <= console.width for total in itertools.accumulate(widths)))
    table = Table(
        Column(header[0], overflow="fold"),
        *(Column(title, justify="right") for title in header[1:count]),
        box=None,
    )
    for row in rows:
        table.add_row(*row[:count])
    console.print("", table, "")
