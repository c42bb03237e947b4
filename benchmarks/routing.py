"""Routing against the linear-programming bound, and whole rounds in the simulator.

Run with `python -m benchmarks.routing`. No scheduler was tuned on the graphs that are held against
the bound. `tuned` was tuned on the three scenarios' graphs, with other seeds.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from controller.config import ControllerConfig
from controller.core.planner import Planner
from netsim.rounds import mean_round_s, quality, request_for, simulate

UNSEEN = [f"gabriel/{size}/{index}" for size in (20, 30, 40, 50) for index in (1, 2, 3)] + [
    "sndlib/geant",
    "sndlib/janos-us",
    "sndlib/cost266",
    "sndlib/germany50",
]
SIZES = ["gabriel/35/1", "gabriel/350/1", "gabriel/500/1"]
SCENARIOS = {"gabriel/15/9": 16.7, "gabriel/25/7": 10.0, "gabriel/35/0": 7.1}


def plan_ms(topology: str, scheduler: str) -> tuple[float, float]:
    """CPU time of the first plan on a topology, and of the next."""
    layout, network = simulate(topology, "udp", "shortest")
    planner = Planner(ControllerConfig(scheduler=scheduler))
    snapshot, request = network.snapshot(), request_for(layout, stagger=True)
    marks = [time.process_time()]
    for _ in range(2):
        planner.estimate(snapshot, request)
        marks.append(time.process_time())
    return 1e3 * (marks[1] - marks[0]), 1e3 * (marks[2] - marks[1])


def table(title: str, heads: Sequence[str], rows: Iterable[tuple[str, Sequence[float]]]) -> None:
    """Print one Markdown table."""
    print(f"\n{title}\n\n| | {' | '.join(heads)} |\n|---|{'---:|' * len(heads)}")
    for name, values in rows:
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in values)} |", flush=True)


def with_mean(rows: dict[str, list[float]]) -> list[tuple[str, Sequence[float]]]:
    """The rows, and each column's geometric mean."""
    means = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    return [*rows.items(), ("geometric mean", means)]


def rounds(topology: str, protocol: str) -> list[float]:
    """One row of the comparison of whole rounds."""
    plans = [("shortest", False), ("greedy", False), ("tuned", False), ("tuned", True)]
    times_s = [mean_round_s(topology, protocol, *plan, 20, SCENARIOS[topology]) for plan in plans]
    return [*times_s, times_s[1] / times_s[3]]


def simulation_s(topology: str, scheduler: str, rounds: int) -> float:
    """CPU time to build a network and simulate some rounds on it."""
    began = time.process_time()
    mean_round_s(topology, "tcp", scheduler, True, rounds)
    return time.process_time() - began


def main() -> None:
    """Print the tables."""
    table(
        "CPU time to plan a staggered round, ms",
        ["greedy, first", "greedy, next", "tuned, first", "tuned, next"],
        ((name, plan_ms(name, "greedy") + plan_ms(name, "tuned")) for name in SIZES),
    )
    heads = ["UDP bound, s", "greedy / bound", "tuned / bound"]
    heads += ["TCP greedy, s", "TCP tuned, s", "greedy / tuned"]
    title = "Transfers of 14.2 MB that start together"
    table(title, heads, with_mean({name: quality(name) for name in UNSEEN}))
    table(f"{title}, 500 switches", heads, [(SIZES[-1], quality(SIZES[-1]))])
    cases = itertools.product(SCENARIOS, ("tcp", "udp"))
    table(
        "Mean synchronous round, s",
        ["shortest", "greedy", "tuned", "tuned, staggered", "greedy / staggered"],
        with_mean({" ".join(case): rounds(*case) for case in cases}),
    )
    table(
        "CPU time to simulate, s",
        ["greedy", "tuned"],
        (
            (f"{count} x {name}", [simulation_s(name, kind, count) for kind in ("greedy", "tuned")])
            for name, count in (("gabriel/35/0", 100), ("gabriel/500/2", 1))
        ),
    )


if __name__ == "__main__":
    main()
