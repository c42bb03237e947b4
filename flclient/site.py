"""`hybridflow client`: join a server's stream with a Flower app."""

import sys
from pathlib import Path

from flwr.clientapp import ClientApp

from flclient import stream
from flcommon import flower_internals
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve


def main(
    app: str,
    server: str,
    name: str,
    keys: Path | None = None,
    insecure: bool = False,
    node_config: str = "",
) -> None:
    """Host `app`, a Flower app's folder or the import path of a `ClientApp`, until goodbye.

    `node_config` is spelled as for `flower-supernode`: `partition-id=0 path="/data"`.
    """
    folder = Path(app)
    try:
        node_settings = flower_internals.parse_config(node_config)
    except ValueError as error:
        raise InputError(f"node config '{node_config}': {error}") from error
    if folder.is_dir():
        try:
            app, run_config = flower_internals.read_app(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} is not a Flower app: {error}") from error
    elif ":" in app:
        folder, run_config = Path(), {}
    else:
        raise InputError(f"'{app}' is neither a Flower app's folder nor package.module:name")
    sys.path.insert(0, str(folder.resolve()))
    client_app = resolve(app, {}, "client app")
    if not isinstance(client_app, ClientApp):
        raise InputError(f"'{app}' is not a Flower ClientApp")
    stream.serve(client_app, server, name, node_settings, keys, insecure, run_config)
