"""Runs the `ServerApp` on HybridFLow's stream, with the run config in pyproject.toml."""

import argparse
import tomllib
from pathlib import Path

from flwr.app import Context, RecordDict
from language_app.server_app import app

from flserver.grids.stream import StreamGrid

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listen", default="127.0.0.1:9092", metavar="HOST:PORT")
    parser.add_argument("--keys", type=Path, help="the server's folder from `hybridflow keys`")
    args = parser.parse_args()
    project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text(encoding="utf-8"))
    with StreamGrid(args.listen, args.keys) as grid:
        app(grid, Context(0, 0, {}, RecordDict(), project["tool"]["flwr"]["app"]["config"]))
