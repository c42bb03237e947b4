"""Several methods on the same network, traffic and data, for each seed and each swept value."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import pandas as pd

from flserver.errors import RunError
from flserver.results.layout import REPORT, ROUNDS, has_results, is_finished, locked
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from testbed import entry, executors, folder, outline, report, terminal
from testbed.report import results_csv
from testbed.report.cautions import cautions
from testbed.report.findings import findings
from testbed.report.headline import headline
from testbed.report.results import Run, read_results, read_run, same_target
from testbed.report.standings import rank
from testbed.sweep import Group, PlannedRun, expand, override

#: The most that `training.rounds` takes.
MAX_ROUNDS = 100_000


def compare(
    config: str | Path,
    *,
    out: str | Path,
    methods: Sequence[str] | None = None,
    seeds: Iterable[int | str] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    jobs: int | None = None,
    ray: str | None = None,
    quiet: bool = True,
) -> pd.DataFrame:
    """Do what `hybridflow compare` does, and return results.csv: a row for each finished run.

    Raises InputError for a mistake. A run that fails does not stop the others, and RunError
    names it at the end.
    """
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    if isinstance(overrides, Mapping):
        overrides = [override(key, value) for key, value in overrides.items()]
    groups = expand(config, overrides, methods, list(seeds or ()), sweep)
    runs, out = [run for group in groups for run in group], user_path(out)
    if any(run.config.network.backend != "sim" for run in runs):
        if ray or (jobs or 1) > 1:
            raise InputError(
                f"{'--ray' if ray else '--jobs'}: emulated runs would change each other's times, "
                "so they run one at a time on this machine; set network.backend=sim"
            )
        jobs = 1
    if ray and jobs:
        raise InputError("--jobs does not go with --ray, which gives each CPU of the cluster a run")
    count = min(jobs or executors.default_jobs(), len(runs))
    if (out / ROUNDS).exists():
        raise InputError(f"{out} holds a single run's results; change --out")
    with locked(out):
        _admit(runs, out)
        with executors.on_ray(ray) if ray else executors.on_this_machine(count, quiet) as execute:
            comparison = _Comparison(out.resolve(), execute)
            comparison.run(groups)
        table = _conclude(out) if any(map(is_finished, out.iterdir())) else None
    if comparison.failures or table is None:
        raise RunError("; ".join(comparison.failures.values()))
    return table


def _admit(runs: Sequence[PlannedRun], out: Path) -> None:
    if (out / REPORT).exists() and not any(map(has_results, out.iterdir())):
        raise InputError(f"{out / REPORT} would be overwritten; change --out")
    if results_csv.is_foreign(out):
        raise InputError(f"{out / results_csv.NAME} would be overwritten; change --out")
    for run in runs:
        place = out / run.name
        folder.admit(outline.as_begun(run.config, place), place, resume=True)
        entry.read(place)  # Refuses a damaged one.


@dataclass
class _Comparison:
    out: Path
    execute: executors.Executor
    #: By the run's name.
    failures: dict[str, str] = field(default_factory=dict)

    def run(self, groups: Sequence[Group]) -> None:
        """First the runs that set targets, then the others, then those that need more time."""
        self._finish([group[0] for group in groups if group[0].entry.target_share])
        groups = [self._with_target(group) for group in groups]
        self._finish([run for group in groups for run in group])
        short = [run for group in groups for run in self._short_of_time(group)]
        self._finish(short, "Giving {} that missed the target the time that others had.")

    def _finished(self, run: PlannedRun) -> Run | None:
        place = self.out / run.name
        return read_run(place) if is_finished(place) else None

    def _with_target(self, group: Group) -> Group:
        if not group[0].entry.target_share:
            return group
        if group[0].name in self.failures or not (reference := self._finished(group[0])):
            return []
        target = reference.metric.show(reference.target) if reference.target else "not set"
        click.echo(f"The target from {group[0].name} is {target}.")
        return [group[0], *(run.stopping_at(target_accuracy=reference.target) for run in group[1:])]

    def _short_of_time(self, group: Group) -> list[PlannedRun]:
        """The runs that missed their target in less time than another had, with that time.

        Only rounds within `training.rounds` count, so the time is the same when asked again.
        """
        ended = [(run, result) for run in group if (result := self._finished(run))]
        allowed_s = max(
            (result.end_of_round_s(run.config.training.rounds) for run, result in ended), default=0
        )
        return [
            run.stopping_at(
                rounds=MAX_ROUNDS,
                max_time_s=min(allowed_s, run.config.training.max_time_s or math.inf),
            )
            for run, result in ended
            if result.target and result.time_to_target_s is None and result.end_s < allowed_s
        ]

    def _finish(self, runs: Sequence[PlannedRun], announcement: str = "") -> None:
        jobs = []
        for run in runs:
            place = self.out / run.name
            if entry.read(place) != run.entry:
                place.mkdir(exist_ok=True)
                run.entry.write(place)
            if run.name not in self.failures and not _is_done(run, self._finished(run)):
                jobs.append(executors.Job(run.config, place))
        if jobs and announcement:
            click.echo(announcement.format("1 run" if len(jobs) == 1 else f"{len(jobs)} runs"))
        for number, (job, error) in enumerate(self.execute(jobs), 1):
            if isinstance(error, InputError):
                raise error
            if error:
                outcome = self.failures[job.folder.name] = f"{job.folder.name} failed: {error}"
            else:
                outcome = f"{job.folder.name}: {_outcome(read_run(job.folder))}"
            click.echo(f"[{number}/{len(jobs)}] {outcome}")


def _is_done(run: PlannedRun, result: Run | None) -> bool:
    """Whether a finished run has met a stopping rule of `run`, towards the same target."""
    rules = run.config.training
    if not result or not same_target(
        result.setting("training.target_accuracy"), rules.target_accuracy
    ):
        return False
    return (
        (rules.target_accuracy is not None and result.time_to_target_s is not None)
        or len(result.rounds) >= rules.rounds
        or result.end_s >= (rules.max_time_s or math.inf)
    )


def _outcome(run: Run) -> str:
    return headline(rank([run])).removeprefix(f"{run.method} ")


def _conclude(out: Path) -> pd.DataFrame:
    results = read_results(out)
    found = findings(results.runs)
    for table in found.tables:
        terminal.print_table(table.header, table.rows)
    for line in (*found.details, found.headline, *cautions(results)):
        click.echo(line)
    table = results_csv.write(results)
    click.echo(f"Report: {report.write_page(results)}")
    return table
