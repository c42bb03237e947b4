"""Trains the `language` scenario, and the same model in one room, and compares the two.

In one room, each step takes one batch of every site: data-parallel training on as many tokens.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import torch
from flwr.app import ArrayRecord

from flclient.workloads import language
from flclient.workloads.training import seeded
from testbed import simulation
from testbed.config import Experiment, load


def in_one_room(config: Experiment, sites: int) -> float:
    rate, total = (float(config.client.run_config[key]) for key in ("rate", "steps"))
    with seeded(config.seed):
        model = language.CausalModel()
        optimiser = language.optimiser_of(model)
        for step in range(1, config.training.rounds * language.STEPS + 1):
            windows = torch.cat([language.batch(site) for site in range(sites)])
            language.descend(model, optimiser, windows, rate, min(step / total, 1))
    return float(language.evaluate(0, ArrayRecord(model.state_dict()))["loss"])  # type: ignore[arg-type]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="KEY=VALUE, as for hybridflow run")
    config = load("language", parser.parse_args().settings)
    with tempfile.TemporaryDirectory() as folder:
        summary = simulation.run(config, Path(folder), quiet=True)
        last, tasks = _rows(Path(folder, "rounds.csv"))[-1], _rows(Path(folder, "tasks.csv"))
    first_s = max(float(t["start_s"]) + float(t["s2c_s"]) for t in tasks if t["round"] == "1")
    trained_s = config.training.rounds * language.STEPS * (config.client.step_s or 0)
    loss, best = float(last["loss"]), in_one_room(config, summary.clients or 0)
    print(f"Loss {loss:.3f} across sites and {best:.3f} in one room: {loss / best - 1:+.1%}")
    print(
        f"Sites train {trained_s / (float(last['end_s']) - first_s):.1%} of the simulated time "
        f"after a first download of {first_s:.0f} s"
    )


if __name__ == "__main__":
    main()
