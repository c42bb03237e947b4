"""`hybridflow gateway`."""

import sys
from pathlib import Path

import click

from flserver.errors import RunError
from testbed.commands.arguments import PATH


@click.command()
@click.argument("sites", type=PATH)
@click.option("--name", required=True, help="This site's name in SITES.")
@click.option(
    "--keys",
    type=PATH,
    required=True,
    metavar="DIR",
    help="This site's folder from the `keys` that were made for the switches.",
)
def gateway(sites: Path, name: str, keys: Path) -> None:
    """Give this machine a switch, with a tunnel to each other site.

    SITES is a YAML file that lists the controller and the sites. The command needs root, and runs
    until it is stopped. That removes all that it made.
    """
    if sys.platform != "linux":
        raise RunError("a gateway needs Linux")
    from testbed.gateway import main

    main(sites, name, keys)
