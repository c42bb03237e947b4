"""The `hybridflow` command."""

import os
import signal
import sys
from typing import NoReturn

import click

from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from hybridflow_utils.signals import on_sigterm
from testbed.commands import compare, controller, gateway, run, site

COMMANDS = [
    run.run,
    run.doctor,
    compare.compare,
    compare.report,
    controller.controller,
    controller.plan,
    gateway.gateway,
    site.keys,
    site.client,
]


@click.group(
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="hybridflow")
def cli() -> None:
    """Federated learning that plans its rounds with an OpenFlow controller.

    Start with `hybridflow run demo`. The exit status is 0 when done, 2 for bad input and 1 for
    anything else.
    """


def _fail(message: object, status: int) -> NoReturn:
    click.echo(f"hybridflow: {message}", err=True)
    sys.exit(status)


def main() -> None:
    """Run the command line, and turn each foreseen failure into a message and an exit status."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
    try:
        with on_sigterm(signal.default_int_handler):
            cli(prog_name="hybridflow")
    except InputError as error:
        _fail(error, 2)
    except (RunError, OSError) as error:
        _fail(error, 1)
