"""Time to target on Mininet: `tuned` against stock Flower and a ring all-reduce with DiLoCo's step.

Run with `python -m benchmarks.peers [KEY=VALUE ...]`, where the keys change scenario.yaml for all.
Finished parts in `--out` are reused: delete a part's folder to measure it again.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.peers import flower, ring
from benchmarks.peers.timing import Figures, cautions, timed
from benchmarks.peers.training import EXCHANGES, SCENARIO, SEARCHES, search, train
from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import write_atomic
from mininet_topos.linux import EmulationError
from testbed.config import load
from testbed.folder import CONFIG

#: At the clients' rates that tuning-medium.yaml found for several exchanges a pass, and for one.
TUNED = {"tuned": ["client.learning_rate=0.03"], "tuned-float32": ["training.codec=none"]}
PEERS = {"flower": flower.measure, "ring": ring.measure}
PARTS = [*TUNED, *PEERS, "passes"]
METHOD = """\
`tuned` trained on Mininet until the target. A peer's time is a product. Its pass was timed on
Mininet, with sites that sleep the stated compute time and exchange a model's bytes. Its count of
passes is that of the same synchronous arithmetic with real training, in the simulator, at the
best of the clients' rates."""


@dataclass(frozen=True)
class Row:
    """`time_s` is None for a run that missed the target."""

    name: str
    rate: float | None = None
    passes: int | None = None
    time_s: float | None = None


def peer_rows(out: Path, runs: dict[str, Figures], overrides: Sequence[str]) -> Iterator[Row]:
    """Each peer's passes times the seconds of a pass."""
    flower_s = min(fmean(form["rounds_s"]) for form in runs["flower"]["forms"].values())
    ring_s = {count: count * fmean(runs["ring"]["exchanges_s"][str(count)]) for count in EXCHANGES}
    # The first pass and a later one. `diloco` does not cut its first pass into tasks.
    peers = {
        "fedavg": ("Flower, FedAvg", flower_s, flower_s),
        "fedavgm": ("Flower, FedAvgM", flower_s, flower_s),
        **{f"diloco-{n}": (f"Gloo ring, {n} a pass", ring_s[1], ring_s[n]) for n in EXCHANGES},
    }
    for key, (name, first_s, later_s) in peers.items():
        if best := search(out / "passes", key, overrides):
            yield Row(name, best.rate, best.passes, first_s + (best.passes - 1) * later_s)
        else:
            yield Row(name)


def print_table(own: list[Row], peers: list[Row]) -> None:
    """Every time, and its ratio to each of `own`."""
    heads = ["", "Clients' rate", "Passes", "Seconds a pass", "Seconds to target"]
    lines = [heads + [f"Over {row.name}" for row in own], ["---"] * (len(heads) + len(own))]
    for row in own + peers:
        cells = ["", "", "", "not reached", *[""] * len(own)]
        if row.time_s and row.passes:
            cells = [f"{row.rate:g}", str(row.passes), f"{row.time_s / row.passes:.1f}"]
            cells.append(f"{row.time_s:,.0f}")
            cells += [f"{row.time_s / base.time_s:.2f}" if base.time_s else "" for base in own]
        lines.append([row.name, *cells])
    print(*("| " + " | ".join(line) + " |" for line in lines), sep="\n")


def benchmark(out: Path, overrides: list[str], tuned: list[str], parts: list[str]) -> None:
    """Measure the parts that `out` lacks. With all parts, print the table."""
    load(SCENARIO, overrides + tuned)  # Refuses a mistake before it is on record.
    out.mkdir(parents=True, exist_ok=True)
    record = out / "overrides.json"
    if record.exists() and (earlier := json.loads(record.read_bytes())) != overrides:
        raise InputError(f"{out} holds runs with the settings {earlier}; choose another --out")
    write_atomic(record, json.dumps(overrides))
    runs = {}
    for part in parts:
        if part in TUNED:
            runs[part] = train(out / part, overrides + TUNED[part] + tuned).model_dump()
        elif part in PEERS:
            runs[part] = timed(out / part, PEERS[part], load(SCENARIO, overrides))
        else:
            for name in SEARCHES:
                search(out / part, name, overrides)
    if set(parts) == set(PARTS):
        own = []
        for name in TUNED:
            rate = load(out / name / CONFIG).client.learning_rate
            own.append(Row(f"`{name}`", rate, runs[name]["rounds"], runs[name]["time_to_target_s"]))
        print_table(own, list(peer_rows(out, runs, overrides)))
        print("", METHOD, sep="\n")
    for caution in cautions(runs):
        print(f"Warning: {caution}")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/peers"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="run only these")
    parser.add_argument("--tuned", nargs="+", default=[], metavar="KEY=VALUE", help="for it alone")
    args = parser.parse_args()
    try:
        benchmark(args.out.absolute(), args.overrides, args.tuned, args.parts)
    except (InputError, RunError, EmulationError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{error}\n")


if __name__ == "__main__":
    main()
