"""`hybridflow controller` and `plan`."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from testbed.commands.arguments import PATH

MAX_SNAPSHOT_BYTES = 64 * 2**20


@click.command()
@click.argument("config", type=PATH, required=False, envvar="HYBRIDFLOW_CONFIG")
def controller(config: Path | None) -> None:
    """Run the OpenFlow controller.

    CONFIG is a YAML file that is, or has, a controller section. Without it the controller reads
    the file that HYBRIDFLOW_CONFIG names, or runs on defaults.
    """
    from controller.main import main as run_controller

    sys.path += [str(Path.cwd())] + ([str(config.resolve().parent)] if config else [])
    with suppress(KeyboardInterrupt):  # Being stopped is how a controller ends.
        run_controller(config)


@click.command()
@click.argument("snapshot", type=PATH)
@click.option("--scheduler", metavar="NAME", help="A bundled scheduler or an import path.")
def plan(snapshot: Path, scheduler: str | None) -> None:
    """Print the estimate reply for a saved network state.

    SNAPSHOT is a JSON object with a snapshot's links and hosts, and an estimate request's
    model_bytes, server and clients.
    """
    from controller.config import ControllerConfig
    from hybridflow_utils.config_files import read_json, validate
    from sdn_protocol.messages import PlanInput

    content = read_json(snapshot, MAX_SNAPSHOT_BYTES)
    if isinstance(content, dict) and content.get("type") == "snapshot":
        del content["type"]
    state = validate(PlanInput, content, str(snapshot))
    settings = validate(ControllerConfig, {"scheduler": scheduler} if scheduler else {}, "plan")

    from controller.core.planner import Planner

    sys.path.append(str(Path.cwd()))
    click.echo(Planner(settings).estimate(state, state).model_dump_json())
