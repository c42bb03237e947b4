"""Runs on Mininet. `python -m benchmarks.emulation NAME` prints a Markdown table.

scale     HybridFLow and SmartFLow on E1 and E3, with rates and payload at a tenth.
validate  The simulator's mean round time against Mininet's. Finished runs are kept and reused.
holdout   The same on three networks that the simulator was not fitted on, in about six minutes.
estimates The error of `tuned`'s transfer estimates against the paper's, in three minutes a graph.
"""

import argparse
import csv
import itertools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

Summary = dict[str, Any]

TOPOLOGIES = ("topozoo/Abilene", "sndlib/polska", "gabriel/15/9")
PROTOCOLS = ("tcp", "udp")
METHODS = ("shortest", "smartflow", "hybridflow")
TIE = 0.05
"""Round times closer than this on Mininet have no order for the simulator to match."""

#: The digits model, padded on the wire, keeps real training from taking the network's CPU.
COMMON = {
    "network.capacity_mbps": 10,
    "network.queue_packets": 100,
    "network.clients": "null",
    "network.background.load": 0.9,
    "training.target_accuracy": "null",
    "client.slow_share": 0,
}
SCALE = {
    "E1": {"network.topology": "gabriel/15/9", "client.compute_s": 16.7, "training.rounds": 10},
    "E3": {"network.topology": "gabriel/35/0", "client.compute_s": 7.1, "training.rounds": 3},
}
#: A transfer must be many queues long, as the paper's are, or TCP's start and end set its time.
VALIDATION = {"model.wire_bytes": 1_420_000, "client.compute_s": 1, "seed": 2}
#: Real TCP shares by chance, and under TCP background the methods are close.
ROUNDS = {"tcp": 10, "udp": 5}
#: The validation's rates, queues and payload at half, to spare the CPU.
HALVED = {
    "method": "smartflow",
    "network.capacity_mbps": 5,
    "network.queue_packets": 50,
    "network.clients": 9,
    "model.wire_bytes": 710_000,
    "training.rounds": 5,
}
HOLDOUT: dict[str, dict[str, Any]] = {
    "mixed-speeds": {"network.topology": "sndlib/nobel-us", "network.capacity_spread": 0.75},
    "link-failure": {
        "network.topology": "topozoo/Nsfnet",
        # One of the links of the server's switch.
        "network.events": "[{at_s: 15, link: [12, 1], capacity_mbps: 0}]",
    },
    "fleet-background": {
        "network.topology": "gabriel/10/3",
        "network.background.recipe": "fleet",
        "network.background.load": 1,
    },
}
#: Whole models on direct paths, so that both estimators predict transfers of one size.
ESTIMATES = {
    "seed": 23,
    "network.clients": 9,
    "model.wire_bytes": 568_000,
    "client.compute_s": 2,
    "training.rounds": 12,
    "training.codec": "none",
}
ESTIMATORS: dict[str, dict[str, Any]] = {
    "paper": {"method": "hybridflow"},
    "tuned": {"method": "tuned", "training.options.relay": "false"},
}


def experiment(out: Path, settings: dict[str, Any]) -> Summary:
    """Run the command unless `out` has its result; add its start-up time and peak memory."""
    result = out / "benchmark.json"
    if not result.exists():
        shutil.rmtree(out, ignore_errors=True)
        overrides = [f"{key}={value}" for key, value in (COMMON | settings).items()]
        command = [sys.executable, "-m", "testbed", "run", "demo", *overrides, "--out", str(out)]
        print(f"running {out}", file=sys.stderr)
        free_gb = least_gb = _available_gb()
        began, start_up_s = time.monotonic(), 0.0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                least_gb = min(least_gb, _available_gb())
                if not (out / "rounds.csv").exists():  # Its header is written as training begins.
                    start_up_s = time.monotonic() - began
                time.sleep(0.2)
        if process.returncode:
            raise SystemExit(process.returncode)
        summary = json.loads((out / "summary.json").read_bytes())
        measured = {"start_up_s": start_up_s, "peak_gb": free_gb - least_gb}
        result.write_text(json.dumps(summary | measured))
    return json.loads(result.read_bytes())


def _available_gb() -> float:
    """By the machine's count, which takes in the kernel's share and counts shared pages once."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable:"]) * 1024 / 1e9


def scale(out: Path, networks: Sequence[str]) -> None:
    """Round times, estimate errors and memory on the paper's smallest and largest networks."""
    _header(
        *("Network", "Method", "Clients", "Rounds", "Mean round (s)", "Transfer error (s)"),
        *("Compute error (s)", "Start-up (s)", "Peak memory (GB)", "CPU-bound"),
    )
    for name, method in itertools.product(networks, ("hybridflow", "smartflow")):
        settings = SCALE[name] | {"method": method, "model.wire_bytes": 1_420_000}
        run = experiment(out / f"{name}-{method}", settings)
        figures = ("mean_round_s", "comm_mae_s", "compute_mae_s", "start_up_s", "peak_gb")
        cells = [f"{run[key]:.1f}" for key in figures]
        _row(name, method, run["clients"], run["rounds"], *cells, _yes(run["cpu_bound"]))


def validate(
    out: Path, topologies: Sequence[str], protocols: Sequence[str], methods: Sequence[str]
) -> None:
    """Each cell on both backends, with the same seed, traffic and data."""
    _header(
        *("Topology", "Background", "Method", "Mininet (s)", "Simulator (s)", "Error"),
        *("Same rank", "CPU-bound"),
    )
    errors = []
    for topology, protocol in itertools.product(topologies, protocols):
        pairs = {method: _on_both(out, topology, protocol, method) for method in methods}
        times = {m: (real["mean_round_s"], sim["mean_round_s"]) for m, (real, sim) in pairs.items()}
        for method, (real_s, sim_s) in times.items():
            errors.append(sim_s / real_s - 1)
            alike = ranks_alike(times[method], times.values())
            figures = f"{real_s:.2f}", f"{sim_s:.2f}", f"{errors[-1]:+.0%}"
            _row(
                topology,
                protocol,
                method,
                *figures,
                _yes(alike),
                _yes(pairs[method][0]["cpu_bound"]),
            )
    within = sum(abs(error) <= 0.15 for error in errors)
    print(f"\n{within} of {len(errors)} within 15%; the worst is {max(errors, key=abs):+.0%}.")


def holdout(out: Path, cases: Sequence[str]) -> None:
    """Mean round times on both backends, on networks and events that no figure was fitted to."""
    _header("Case", "Topology", "Mininet (s)", "Simulator (s)", "Error", "CPU-bound")
    for case in cases:
        real, sim = _pair(out / case, VALIDATION | HALVED | HOLDOUT[case])
        real_s, sim_s = real["mean_round_s"], sim["mean_round_s"]
        figures = f"{real_s:.2f}", f"{sim_s:.2f}", f"{sim_s / real_s - 1:+.0%}"
        _row(case, HOLDOUT[case]["network.topology"], *figures, _yes(real["cpu_bound"]))


def estimates(out: Path, topologies: Sequence[str], protocols: Sequence[str]) -> None:
    """The mean absolute error of the predicted transfer times: in all rounds, and after the first.

    The paper's estimator has no correction factors in its first round.
    """
    _header("Topology", "Background", "Rounds", "Paper's (s)", "Tuned (s)", "Ratio", "CPU-bound")
    for topology, protocol in itertools.product(topologies, protocols):
        network = {"network.topology": topology, "network.background.protocol": protocol}
        folders = {n: out / f"{topology.replace('/', '-')}-{protocol}-{n}" for n in ESTIMATORS}
        runs = [experiment(folders[n], ESTIMATES | network | own) for n, own in ESTIMATORS.items()]
        bound = _yes(any(run["cpu_bound"] for run in runs))
        for first in (1, 2):
            paper_s, tuned_s = (_estimate_error_s(folder, first) for folder in folders.values())
            figures = (f"{figure:.2f}" for figure in (paper_s, tuned_s, tuned_s / paper_s))
            _row(topology, protocol, f"{first} to {runs[0]['rounds']}", *figures, bound)


def _estimate_error_s(out: Path, first_round: int) -> float:
    """As the summary's `comm_mae_s`: of a task's download and upload together."""
    tasks = csv.DictReader((out / "tasks.csv").read_text().splitlines())
    return fmean(
        abs(sum(float(task[f"predicted_{way}"]) - float(task[way]) for way in ("s2c_s", "c2s_s")))
        for task in tasks
        if int(task["round"]) >= first_round and task["c2s_s"]
    )


def ranks_alike(one: tuple[float, float], others: Iterable[tuple[float, float]]) -> bool:
    """Whether a (Mininet, simulator) pair is on the same side of each other pair in both."""
    return all(
        abs(real_s / one[0] - 1) < TIE or (real_s > one[0]) == (sim_s > one[1])
        for real_s, sim_s in others
    )


def _on_both(out: Path, topology: str, protocol: str, method: str) -> tuple[Summary, Summary]:
    cell = out / f"{topology.replace('/', '-')}-{protocol}-{method}"
    settings = VALIDATION | {
        "method": method,
        "network.topology": topology,
        "network.background.protocol": protocol,
        "training.rounds": ROUNDS[protocol],
    }
    return _pair(cell, settings)


def _pair(cell: Path, settings: dict[str, Any]) -> tuple[Summary, Summary]:
    real = experiment(cell / "mininet", settings)
    delay = {} if real["netem"] else {"network.latency_ms": 0}
    return real, experiment(cell / "sim", settings | delay | {"network.backend": "sim"})


def _header(*titles: str) -> None:
    _row(*titles)
    _row(*["---"] * len(titles))


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _yes(truth: bool) -> str:
    return "yes" if truth else "no"


def main() -> None:
    """Run one of the benchmarks."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    benchmarks: dict[Callable[..., None], dict[str, Sequence[str]]] = {
        scale: {"networks": list(SCALE)},
        validate: {"topologies": TOPOLOGIES, "protocols": PROTOCOLS, "methods": METHODS},
        holdout: {"cases": list(HOLDOUT)},
        estimates: {"topologies": ["gabriel/10/1", "gabriel/10/7"], "protocols": ["tcp"]},
    }
    for function, options in benchmarks.items():
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        command.add_argument("--out", type=Path, default=Path("runs", function.__name__))
        for name, default in options.items():
            command.add_argument(f"--{name}", nargs="+", default=default)
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
