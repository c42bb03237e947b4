"""`hybridflow compare` and `report`."""

from pathlib import Path

import click

from flserver.errors import RunError
from testbed import doctor as machine
from testbed.commands.arguments import PATH, listed, require


@click.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--methods",
    metavar="A,B",
    help="Bundled names, variants or import paths. Without it, the config's variants.",
)
@click.option("--seeds", metavar="1,2", help="Without it, the config's seed.")
@click.option(
    "--sweep", multiple=True, metavar="KEY=A,B", help="Run each value of a key. Repeatable."
)
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    metavar="N",
    help="Simulated runs at a time. Without it, one for each core.",
)
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster.")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="The comparison's folder.")
@click.option("--quiet", is_flag=True, help="Print no line for each round.")
def compare(
    config: str,
    overrides: tuple[str, ...],
    methods: str | None,
    seeds: str | None,
    sweep: tuple[str, ...],
    jobs: int | None,
    ray: str | None,
    out: Path,
    quiet: bool,
) -> None:
    """Run several methods on the same network, traffic and data.

    CONFIG and KEY=VALUE are those of `run`. Given again, the command goes on from the runs that
    DIR already holds.
    """
    require("train", *machine.TRAINING_MODULES)
    if ray:
        require("ray", "ray")
    from testbed import compare as comparison
    from testbed.sweep import parse_sweep

    try:
        comparison.compare(
            config,
            out=out,
            methods=None if methods is None else listed(methods, "--methods"),
            seeds=None if seeds is None else listed(seeds, "--seeds"),
            sweep=parse_sweep(sweep),
            overrides=overrides,
            jobs=jobs,
            ray=ray,
            quiet=quiet,
        )
    except KeyboardInterrupt:
        raise RunError("interrupted; the same command goes on from the finished rounds") from None


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
def report(folder: Path) -> None:
    """Write report.html from a run's files, and also results.csv from a comparison's."""
    require("report", "matplotlib", "pandas", "jinja2")
    from testbed.report import write_report

    click.echo(write_report(folder))
