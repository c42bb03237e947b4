"""Several methods on the same network, traffic and data, for each of several seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from flserver.errors import RunError
from flserver.results.layout import REPORT, ROUNDS, SUMMARY, has_results, locked
from flserver.results.rows import time_to_target, window_means
from hybridflow_utils.config_files import blame
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import write_atomic
from testbed import folder
from testbed.config import SCENARIOS, Experiment, find, load, method_name


@dataclass(frozen=True)
class Heat:
    """The runs of one seed. If the first `sets_target`, the others stop at a share of its best."""

    configs: tuple[Experiment, ...]
    sets_target: bool


def prepare(
    source: str | Path,
    overrides: Sequence[str],
    methods: Sequence[str],
    seeds: Sequence[int | str] | None = None,
) -> list[Heat]:
    """Load every run's config, so that a mistake in any shows before the first starts."""
    with blame("--methods"):
        names = [method_name(name) for name in methods]
    first = load(source, [*overrides, f"method={names[0]}"])
    reference = first.target_from if _leaves_target_open(source, overrides, first) else None
    if reference:
        names.insert(0, reference.method)
        overrides = [*overrides, "training.target_accuracy=null"]
    heats = {}
    for seed in seeds or [first.seed]:
        configs = tuple(
            load(source, [*overrides, f"method={name}", f"seed={seed}"])
            for name in dict.fromkeys(names)
        )
        heats[configs[0].seed] = Heat(configs, sets_target=reference is not None)
    return list(heats.values())


def _leaves_target_open(source: str | Path, overrides: Sequence[str], config: Experiment) -> bool:
    """Whether the user states no target. A bundled scenario's own is there for single runs."""
    stated = {text.partition("=")[0].strip().removesuffix(".method") for text in overrides}
    if "training.target_accuracy" in stated:
        return "target_from" in stated and config.training.target_accuracy is None
    return find(source) in SCENARIOS.values() or config.training.target_accuracy is None


def compare(heats: Sequence[Heat], out: Path, quiet: bool = False) -> None:
    """Finish each run that `out` lacks, then write the report and print the table.

    A run that fails does not stop the others; RunError names it at the end.
    """
    if (out / ROUNDS).exists():
        raise InputError(f"{out} holds a single run's results; change --out")
    with locked(out):
        if (out / REPORT).exists() and not any(map(has_results, out.iterdir())):
            raise InputError(f"{out / REPORT} would be overwritten; change --out")
        for heat in heats:
            for config in heat.configs:
                folder.admit(config, _place(config, out), resume=True)
        failures = [failure for heat in heats for failure in _run_heat(heat, out, quiet)]
        if any(map(folder.is_finished, out.iterdir())):
            _conclude(out)
    if failures:
        raise RunError("; ".join(failures))


def _place(config: Experiment, out: Path) -> Path:
    return out / f"{config.method}-{config.seed}"


def _run_heat(heat: Heat, out: Path, quiet: bool) -> list[str]:
    from testbed.run import run
    from testbed.terminal import outcome

    failures = []
    target = None
    for config in heat.configs:
        place, is_reference = _place(config, out), heat.sets_target and config is heat.configs[0]
        if target is not None:
            training = config.training.model_copy(update={"target_accuracy": target})
            config = config.model_copy(update={"training": training})
        click.secho(place.name + " (found)" * has_results(place), bold=True)
        try:
            summary = run(config, place, resume=True, quiet=quiet)
        except RunError as error:
            click.echo(f"Failed: {error}")
            failures.append(f"{place.name} failed: {error}")
            if is_reference:
                break
            continue
        click.echo(outcome(config, summary))
        if is_reference:
            target = _set_target(config, place)
            verdict = f"{target:.1%}" if target else "none, for want of a window of accuracies"
            click.echo(f"The target of seed {config.seed} is {verdict}.")
    return failures


def _set_target(config: Experiment, place: Path) -> float | None:
    """Work out the target from a finished run, and add to its summary when it reached that."""
    from testbed.report import write_report
    from testbed.report.results import read_run

    assert config.target_from is not None
    summary, window = folder.read_summary(place), config.training.target_window
    if not summary["best_accuracy"]:
        return None
    target = config.target_from.share * summary["best_accuracy"]
    scored = read_run(place).rounds.dropna(subset="accuracy")
    curve = list(zip(scored["end_s"], scored["accuracy"], strict=True))
    # The table is rounded, so its best mean can fall a hair short of the summary's.
    target = min(target, max(mean for _, mean in window_means(curve, window)))
    reached = {"target_accuracy": target, "time_to_target_s": time_to_target(curve, target, window)}
    if summary | reached != summary:
        write_atomic(place / SUMMARY, json.dumps(summary | reached, indent=2) + "\n")
        write_report(place)
    return target


def _conclude(out: Path) -> None:
    from testbed.report import write_page
    from testbed.report.results import read_results
    from testbed.report.standings import cautions, headline, rank, table
    from testbed.terminal import print_table

    results = read_results(out)
    standings = rank(results.runs)
    print_table(*table(standings))
    for line in (headline(standings), *cautions(results), f"Report: {write_page(results)}"):
        click.echo(line)
