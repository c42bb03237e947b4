"""Simulated runs of the benchmark scenarios, on all cores, kept so that none is run twice."""

import argparse
import csv
import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp

from flclient.workloads.app import task_config
from flclient.workloads.workload import Workload
from flcommon import flower_internals
from flcommon.codecs.changes import checksum
from flcommon.records import from_record
from flserver import methods
from flserver.methods.synchronous import SmartFlow
from flserver.results.rows import time_to_target
from testbed import simulation
from testbed.config import Experiment, load

SIZES = ("e1-small", "e2-small", "e3-small")
PROTOCOLS = ("tcp", "udp")


@dataclass(frozen=True)
class Trial:
    scenario: str
    protocol: str
    seed: int
    overrides: tuple[str, ...]

    @property
    def method(self) -> str:
        return self.overrides[0].removeprefix("method=")

    def plus(self, *overrides: str) -> "Trial":
        return replace(self, overrides=(*self.overrides, *overrides))


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    curve: list[tuple[float, float]]

    def time_to(self, target: float) -> float | None:
        return time_to_target(self.curve, target, window=3)


class _Remembering(Workload):
    """Synchronous runs of one seed train the same models whatever the network does.

    So a task or an evaluation that this process has met before is answered from memory.
    """

    def __init__(self, config: Experiment, memory: dict[Any, Any]) -> None:
        assert config.network.clients
        super().__init__(
            config.data, config.model, config.client, config.network.clients, config.seed
        )
        self._memory = memory

    def _recall(self, key: Any, arrays: ArrayRecord, work: Callable[[], Any]) -> Any:
        key = key, checksum(from_record(arrays))
        if key not in self._memory:
            self._memory[key] = work()
        return self._memory[key]

    def evaluate(self, server_round: int, arrays: ArrayRecord) -> Any:
        return self._recall(server_round, arrays, partial(super().evaluate, server_round, arrays))

    def client_app(self, paced: bool) -> ClientApp:
        real, app = super().client_app(paced), ClientApp()

        @app.train()
        def train(message: Message, context: Context) -> Message:
            key = context.node_id, task_config(message)["task"]
            model = message.content.array_records["arrays"]
            content = self._recall(key, model, lambda: real(message, context).content)
            return flower_internals.reply_to(message, content.copy())

        return app


@dataclass(frozen=True)
class Store:
    """A folder of finished trials."""

    out: Path
    data: str | None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
        parser.add_argument("--data", help="a folder with CIFAR-10's parquet files")

    def _place(self, trial: Trial) -> Path:
        tag = hashlib.sha256(" ".join(trial.overrides).encode()).hexdigest()[:10]
        return self.out / f"{trial.method}-{trial.scenario}-{trial.protocol}-{trial.seed}-{tag}"

    def read(self, trial: Trial) -> Result | None:
        place = self._place(trial)
        if not (place / "summary.json").exists():
            return None
        with (place / "rounds.csv").open(newline="") as file:
            curve = [(float(row["end_s"]), float(row["accuracy"])) for row in csv.DictReader(file)]
        return Result(json.loads((place / "summary.json").read_text()), curve)

    def run(self, batches: Sequence[Sequence[Trial]]) -> None:
        """Run what is missing. A batch stays in one process, and must share scenario and seed."""
        missing = [[trial for trial in batch if not self.read(trial)] for batch in batches]
        with ProcessPoolExecutor() as pool:
            list(pool.map(self.run_here, filter(None, missing)))

    def run_here(self, batch: Sequence[Trial]) -> None:
        memory: dict[Any, Any] = {}
        for trial in batch:
            if self.read(trial):
                continue
            fixed = [f"seed={trial.seed}", f"network.background.protocol={trial.protocol}"]
            fixed += ["client.workers=1", *([f"data.path={self.data}"] if self.data else [])]
            config, place = load(trial.scenario, [*fixed, *trial.overrides]), self._place(trial)
            shutil.rmtree(place, ignore_errors=True)
            place.mkdir(parents=True)
            (place / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
            synchronous = issubclass(methods.spec(config.method), SmartFlow)
            workload = _Remembering(config, memory) if synchronous else None
            simulation.run(config, place, quiet=True, workload=workload)
