"""A network-bound round on Mininet: `tuned` with an undeclared app, against the Gloo ring.

Run with `python -m benchmarks.peers.rounds [KEY=VALUE ...]`, where the keys change
network-bound.yaml for both. Each graph takes about five minutes. Finished runs in `--out` are
reused: delete a run's folder to measure it again.
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.peers import ring
from benchmarks.peers.timing import cautions, timed
from benchmarks.peers.training import train
from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from mininet_topos.linux import EmulationError
from testbed.config import load

SCENARIO = Path(__file__).with_name("network-bound.yaml")
#: Nothing was tuned on these graphs, or on the scenario's seed.
TOPOLOGIES = ["gabriel/15/5", "gabriel/15/6", "gabriel/15/7", "sndlib/atlanta"]
HEADS = ["Topology", "`tuned` (s)", "Gloo ring (s)", "Ratio", "Warnings"]


def compare(out: Path, overrides: Sequence[str]) -> tuple[float, float, list[str]]:
    """The mean round of `tuned` and of the ring, and where this machine may have set them.

    Each leaves out its first exchange, which opens the connections.
    """
    summary = train(out / "tuned", overrides, SCENARIO)
    rows = list(csv.DictReader((out / "tuned" / "rounds.csv").read_text().splitlines()))
    peer = timed(out / "ring", ring.measure_rounds, load(SCENARIO, overrides))
    warnings = list(cautions({"tuned": summary.model_dump(), "ring": peer}))
    own_s = fmean(float(row["duration_s"]) for row in rows[1:])
    return own_s, fmean(peer["exchanges_s"]["1"]), warnings


def _row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    """Print a row for each graph."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/peer-rounds"))
    parser.add_argument("--topologies", nargs="+", default=TOPOLOGIES)
    args, ratios = parser.parse_args(), []
    _row(*HEADS)
    _row(*["---"] * len(HEADS))
    for topology in args.topologies:
        out = args.out.absolute() / ",".join([topology, *args.overrides]).replace("/", "-")
        try:
            own_s, ring_s, warnings = compare(
                out, [*args.overrides, f"network.topology={topology}"]
            )
        except (InputError, RunError, EmulationError) as error:
            parser.exit(2 if isinstance(error, InputError) else 1, f"{error}\n")
        ratios.append(ring_s / own_s)
        _row(topology, f"{own_s:.1f}", f"{ring_s:.1f}", f"{ratios[-1]:.2f}", "; ".join(warnings))
    _row("Geometric mean", "", "", f"{geometric_mean(ratios):.2f}", "")


if __name__ == "__main__":
    main()
