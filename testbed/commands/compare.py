"""`hybridflow compare` and `report`."""

from pathlib import Path

import click

from testbed import doctor as machine
from testbed.commands.arguments import PATH, listed, require


@click.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--methods", required=True, metavar="A,B", help="Bundled names or import paths.")
@click.option("--seeds", metavar="1,2", help="Without it, the config's seed.")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="The comparison's folder.")
@click.option("--quiet", is_flag=True, help="Print no line for each round.")
def compare(
    config: str, overrides: tuple[str, ...], methods: str, seeds: str | None, out: Path, quiet: bool
) -> None:
    """Run several methods on the same network, traffic and data.

    CONFIG and KEY=VALUE are those of `run`. Given again, the command goes on from the runs that
    DIR already holds.
    """
    from testbed import compare as comparison

    require("train", *machine.TRAINING_MODULES)
    chosen_seeds = None if seeds is None else listed(seeds, "--seeds")
    plan = comparison.prepare(config, overrides, listed(methods, "--methods"), chosen_seeds)
    comparison.compare(plan, out, quiet)


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
def report(folder: Path) -> None:
    """Write report.html from a run's or a comparison's files."""
    require("report", "matplotlib", "pandas", "jinja2")
    from testbed.report import write_report

    click.echo(write_report(folder))
