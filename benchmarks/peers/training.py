"""Runs with real training: `tuned`'s on Mininet, and those that count a peer's passes."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flserver.results.layout import is_finished
from flserver.results.summary import Summary, read_summary
from testbed.config import load
from testbed.run import run

SCENARIO = Path(__file__).with_name("scenario.yaml")
#: The clients' rates of tuning-medium.yaml.
RATES = (0.03, 0.01)
EXCHANGES = (1, 2, 6)
#: The best FedAvgM of headline.yaml.
FEDAVGM = "{name: FedAvgM, args: {server_momentum: 0.85, server_learning_rate: 1.2}}"
#: The settings that do each peer's arithmetic in the simulator, and the clients' rates to try.
SEARCHES = {
    "fedavgm": (["method=fedavg", f"training.strategy={FEDAVGM}"], RATES),
    **{
        f"diloco-{count}": (["method=diloco", f"training.options.exchanges={count}"], RATES)
        for count in EXCHANGES
    },
    "fedavg": (["method=fedavg"], (0.1, *RATES)),  # With no server momentum it needs a higher rate.
}


@dataclass(frozen=True)
class Best:
    """The fewest passes over the data that reached the target, and the clients' rate in them."""

    passes: int
    rate: float


def train(out: Path, overrides: Sequence[str], scenario: Path = SCENARIO) -> Summary:
    """Run the scenario, unless `out` holds a finished run."""
    if is_finished(out):
        return read_summary(out)
    print(f"running {out}", file=sys.stderr)
    shutil.rmtree(out, ignore_errors=True)
    return run(load(scenario, overrides), out, quiet=True)


def search(out: Path, name: str, overrides: Sequence[str]) -> Best | None:
    """Try one of `SEARCHES` at each rate. A run stops once it cannot beat the best so far."""
    settings, rates = SEARCHES[name]
    best = None
    for rate in rates:
        own = ["network.backend=sim", "training.codec=none", f"client.learning_rate={rate}"]
        if best:
            own.append(f"training.rounds={max(1, best.passes - 1)}")
        summary = train(out / f"{name}-{rate}", [*overrides, *settings, *own])
        if summary.time_to_target_s is not None:
            best = Best(summary.rounds, rate)
    return best
