"""`hybridflow run` and `doctor`."""

import os
import shlex
import subprocess
from pathlib import Path

import click

from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from testbed import doctor as machine
from testbed.commands.arguments import PATH, require


@click.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="The run's folder. Without it runs/NAME, whose earlier results move to runs/NAME.1.",
)
@click.option(
    "--resume",
    is_flag=True,
    help="Go on from the folder's last finished round. A run's own config.yaml needs no --out.",
)
@click.option("--quiet", is_flag=True, help="Print no line for each round.")
def run(
    config: str, overrides: tuple[str, ...], out: Path | None, resume: bool, quiet: bool
) -> None:
    """Run one experiment.

    CONFIG is a YAML file, or a bundled scenario such as demo, e1, e1-small or e1-medium. Each
    KEY=VALUE changes one setting, as in network.backend=sim.
    """
    from flserver.results.layout import NOTHING_TO_RESUME, has_results, is_finished
    from testbed import config as configs
    from testbed import folder

    require("train", *machine.TRAINING_MODULES)
    experiment = configs.load(config, overrides)
    backend_is_given = any(text.startswith("network.backend=") for text in overrides)
    is_demo = configs.find(config) == configs.SCENARIOS["demo"]
    if is_demo and not backend_is_given and (reason := _why_no_emulated_demo()):
        click.echo(f"This machine cannot emulate: {reason}.\nThe demo runs in the simulator.")
        experiment = configs.load(config, [*overrides, "network.backend=sim"])
    default = Path("runs", configs.find(config).stem)
    if out is None and resume and (out := folder.home_of(configs.find(config))):
        is_unfinished = has_results(default) and not is_finished(default)
        if is_unfinished and not default.samefile(out):
            raise InputError(
                f"--resume could mean the run in {out} or the unfinished one in {default}; "
                "name one with --out"
            )
    if out is None:
        out = default
        if not resume and (earlier := folder.move_aside(out)):
            click.echo(f"The results in {out} are now in {earlier}.")
    if resume and not has_results(out):
        click.echo(NOTHING_TO_RESUME % out)

    from testbed import terminal
    from testbed.run import run as run_experiment

    try:
        summary = run_experiment(experiment, out, resume, quiet)
    except KeyboardInterrupt:
        options = f"--resume --out {shlex.quote(str(out))}"
        raise RunError(f"interrupted; {options} goes on from the last finished round") from None
    click.echo(f"{terminal.outcome(experiment, summary)}\nReport: {out / 'report.html'}")


@click.command()
def doctor() -> None:
    """Say what this machine can run, and how to fix what is missing."""
    for check in machine.checks():
        mark = click.style("ok  ", fg="green") if check.ok else click.style("no  ", fg="yellow")
        click.echo(f"{mark}  {check.name:<16} {check.detail}")
        if check.fix:
            click.echo(f"{'':23}fix: {check.fix}")
    verdict = (
        "cannot emulate; use network.backend=sim" if machine.why_no_emulation() else "can emulate"
    )
    click.echo(f"\nThis machine {verdict}.")


def _why_no_emulated_demo() -> str | None:
    """What the doctor finds or, since it cannot ask for a password, that sudo refuses."""
    from mininet_topos.sandbox import SUDO, UNSHARE

    if (reason := machine.why_no_emulation()) or os.geteuid() == 0:
        return reason
    trial = [*SUDO, *UNSHARE, "true"]
    return "sudo gives no root that may make namespaces" if subprocess.call(trial) else None
