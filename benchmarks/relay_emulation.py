"""Network-bound rounds of `tuned` with and without relay, on Mininet and in the simulator.

Run with `python -m benchmarks.relay_emulation`. It takes about four minutes for each topology, and
reuses the finished runs in `--out`. The planner was not tuned on these graphs or this seed.
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.emulation import experiment

TOPOLOGIES = ["sndlib/nobel-germany", "gabriel/20/5"]
ROUNDS = 5
#: One exchange a round, of 4-bit changes of a 4 MB model, with all 15 sites.
SETTINGS = {
    "seed": 23,
    "network.clients": 15,
    "network.capacity_mbps": 5,  # Two cores switch no faster.
    "network.queue_packets": 50,
    "model.width": 1024,
    "model.wire_bytes": 4_000_000,
    "client.compute_s": 0.5,
    "training.rounds": ROUNDS,
    "training.codec": "int4",
    "training.strategy.name": "FedAvg",  # One exchange a round.
    "training.options.split": "false",
}
HEADS = ["Topology", "Backend", "Rounds", "Direct (s)", "Relayed (s)", "Ratio"]


def durations_s(out: Path) -> dict[str, float]:
    """The first round sends the whole model. Of the later ones, the mean."""
    rows = csv.DictReader((out / "rounds.csv").read_text().splitlines())
    first_s, *later_s = (float(row["duration_s"]) for row in rows)
    return {"first": first_s, f"2 to {ROUNDS}": fmean(later_s)}


def compare(out: Path, settings: dict[str, Any]) -> None:
    """Print one topology's rows, and then how far the simulator is off."""
    relayed_s, notes = {}, []
    for backend in ("mininet", "sim"):
        times_s = []
        for relay in ("true", "false"):
            folder = out / f"{backend}-relay-{relay}"
            own = {"network.backend": backend, "training.options.relay": relay}
            run = experiment(folder, settings | own)
            times_s.append(durations_s(folder))
            bound = ", CPU-bound" if run.get("cpu_bound") else ""
            notes.append(f"{folder.name}: accuracy {run['final_accuracy']:.1%}{bound}")
        if not run.get("netem"):  # Mininet had no delays, so the simulator gets none.
            settings = settings | {"network.latency_ms": 0}
        relayed_s[backend], direct_s = times_s
        for rounds, seconds in relayed_s[backend].items():
            figures = direct_s[rounds], seconds, direct_s[rounds] / seconds
            _row(settings["network.topology"], backend, rounds, *(f"{x:.2f}" for x in figures))
    for rounds, real_s in relayed_s["mininet"].items():
        notes.append(
            f"simulator's error, relayed {rounds}: {relayed_s['sim'][rounds] / real_s - 1:+.0%}"
        )
    print("", *notes, "", sep="\n")


def _row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    """Print a table for each topology."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/relay"))
    parser.add_argument("--topologies", nargs="+", default=TOPOLOGIES)
    parser.add_argument("--protocol", choices=["tcp", "udp"], default="tcp", help="of background")
    args = parser.parse_args()
    for topology in args.topologies:
        _row(*HEADS)
        _row(*["---"] * len(HEADS))
        network = {"network.topology": topology, "network.background.protocol": args.protocol}
        compare(args.out / f"{topology.replace('/', '-')}-{args.protocol}", SETTINGS | network)


if __name__ == "__main__":
    main()
