"""`hybridflow client`: join a server's stream with a Flower app."""

import sys
from pathlib import Path

from flwr.app import UserConfig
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
    run_config: str = "",
    relay: str | None = None,
) -> None:
    """Host `app`, a Flower app's folder or the import path of a `ClientApp`, until goodbye.

    `node_config` is spelled as for `flower-supernode`: `partition-id=0 path="/data"`.
    `run_config` is spelled as for `flwr run`, and overrides the folder's. `relay` is the HOST:PORT
    at which this site accepts other sites.
    """
    folder, defaults = Path(app), UserConfig()
    node_settings, overrides = _parse("node", node_config), _parse("run", run_config)
    if folder.is_dir():
        try:
            app, defaults = flower_internals.read_app(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} is not a Flower app: {error}") from error
        if unknown := overrides.keys() - defaults.keys():
            raise InputError(
                f"run config: {folder / 'pyproject.toml'} has no '{min(unknown)}' "
                "in [tool.flwr.app.config]"
            )
    elif ":" in app:
        folder = Path()
    else:
        raise InputError(f"'{app}' is neither a Flower app's folder nor package.module:name")
    sys.path.insert(0, str(folder.resolve()))
    settings = defaults | overrides
    stream.serve(_load(app), server, name, node_settings, keys, insecure, settings, relay=relay)


def _parse(kind: str, text: str) -> UserConfig:
    try:
        settings = flower_internals.parse_config(text)
    except ValueError as error:
        raise InputError(f"{kind} config '{text}': {error}") from error
    if text.strip() and not settings and not text.endswith(".toml"):
        raise InputError(f"{kind} config '{text}' holds no key=value pair")
    return settings


def _load(path: str) -> ClientApp:
    app = resolve(path, {}, "client app")
    if isinstance(app, ClientApp) and not flower_internals.is_legacy(app):
        return app
    what = "is made from a client_fn" if isinstance(app, ClientApp) else "is not a Flower ClientApp"
    raise InputError(
        f"'{path}' {what}. HybridFLow needs Flower's Message API: write `app = ClientApp()`, and "
        "move a NumPyClient's fit and evaluate into functions under `@app.train()` and "
        "`@app.evaluate()` that take and return a Message"
    )
