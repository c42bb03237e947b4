"""`hybridflow keys` and `client`."""

import logging
from pathlib import Path

import click

from testbed.commands.arguments import PATH, require


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--server",
    "server_names",
    multiple=True,
    metavar="HOST",
    help="A name or address by which sites reach the server. Repeatable.",
)
@click.option("--site", "sites", multiple=True, metavar="NAME", help="A site. Repeatable.")
@click.option(
    "--revoke", "revoked", multiple=True, metavar="NAME", help="A site to shut out. Repeatable."
)
def keys(
    folder: Path, server_names: tuple[str, ...], sites: tuple[str, ...], revoked: tuple[str, ...]
) -> None:
    """Make keys for the controller, the server and the sites.

    Given only --site and a DIR that has keys, it adds those sites. --revoke lists a site in
    DIR/server/revoked.txt, which a running server heeds once it lies in its folder of keys.
    """
    from testbed.keys import make, revoke

    if revoked and (server_names or sites):
        raise click.UsageError("--revoke cannot be combined with --server or --site")
    for made in [revoke(folder, revoked)] if revoked else make(folder, server_names, sites):
        click.echo(made)


@click.command()
@click.argument("app")
@click.option("--server", required=True, metavar="HOST:PORT", help="The server's stream.")
@click.option("--name", required=True, help="This site's name.")
@click.option("--keys", type=PATH, metavar="DIR", help="This site's folder from `keys`.")
@click.option("--insecure", is_flag=True, help="Go beyond loopback without keys.")
@click.option("--node-config", default="", help="As for flower-supernode: 'partition-id=0'.")
@click.option("--run-config", default="", help="As for `flwr run`: 'lr=0.1', or a TOML file.")
@click.option("--relay", metavar="HOST:PORT", help="Listen here, and forward for other sites.")
def client(
    app: str,
    server: str,
    name: str,
    keys: Path | None,
    insecure: bool,
    node_config: str,
    run_config: str,
    relay: str | None,
) -> None:
    """Join a server's stream with a Flower app.

    APP is the app's folder, or the import path of a ClientApp.
    """
    require("flower", "flwr")
    from flclient.site import main as join

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("flwr").propagate = False
    join(app, server, name, keys, insecure, node_config, run_config, relay)
