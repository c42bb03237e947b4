"""Inputs of any size for timing and testing the commands: snapshots and run folders."""

import json
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from mininet_topos.config import NetworkConfig
from mininet_topos.topology import Layout, build
from testbed.outline import describe


def layout_of(switches: int) -> Layout:
    """A TopoHub graph with a client for each switch."""
    return build(NetworkConfig(topology=f"gabriel/{switches}/0"), seed=1)


def snapshot(layout: Layout) -> dict[str, Any]:
    """What `hybridflow plan` reads."""
    return {
        "links": [
            {"src": src, "dst": dst, "capacity_mbps": 100, "used_mbps": used, "latency_ms": 2}
            for (src, dst), used in layout.load.items()
        ],
        "hosts": {host.ip: host.switch for host in (layout.server, *layout.clients)},
        "model_bytes": 14_200_000,
        "server": layout.server.ip,
        "clients": {host.name: host.ip for host in layout.clients},
    }


def write_run(out: Path, layout: Layout, rounds: int) -> None:
    """A run folder of random times and loads, whose paths change from round to round."""
    rng = np.random.default_rng(0)
    out.mkdir(parents=True)
    names = [host.name for host in layout.clients]
    numbers, durations_s = np.arange(1, rounds + 1), rng.uniform(25, 35, rounds)
    late = rng.random((rounds, len(names))) < 0.2
    pd.DataFrame(
        {
            "round": numbers,
            "end_s": durations_s.cumsum(),
            "duration_s": durations_s,
            "accuracy": 0.8 * numbers / rounds,
            "loss": 1 / numbers,
            "n_sync": (~late).sum(axis=1),
            "n_async": late.sum(axis=1),
            "n_merged_late": late.sum(axis=1),
        }
    ).to_csv(out / "rounds.csv", index=False)
    tasks = pd.DataFrame({"round": numbers.repeat(len(names)), "client": names * rounds})
    tasks["mode"] = np.where(late.ravel(), "async", "sync")
    for phase in ("s2c_s", "compute_s", "c2s_s"):
        tasks[phase] = rng.uniform(3, 8, len(tasks)) * (1 + late.ravel())
        tasks[f"predicted_{phase}"] = tasks[phase] * rng.uniform(0.8, 1.2, len(tasks))
    tasks.assign(staleness=late.ravel().astype(int)).round(6).to_csv(out / "tasks.csv", index=False)
    _write_network(out / "network.jsonl", layout, rounds, rng)
    (out / "topology.json").write_text(json.dumps(describe(layout)))
    summary = {"format": 1, "method": "tuned", "seed": 1, "clients": len(names), "rounds": rounds}
    reached = {"target_accuracy": 0.8, "time_to_target_s": durations_s.sum(), "final_accuracy": 0.8}
    (out / "summary.json").write_text(json.dumps(summary | reached))


def _write_network(path: Path, layout: Layout, rounds: int, rng: np.random.Generator) -> None:
    state, trees = snapshot(layout), []
    for _ in range(10):
        graph = nx.Graph()
        graph.add_weighted_edges_from((a, b, rng.uniform(1, 2)) for a, b in layout.graph.edges)
        trees.append(nx.single_source_dijkstra_path(graph, layout.server.switch))
    with path.open("w") as file:
        for number in range(1, rounds + 1):
            for link, mean_mbps in zip(state["links"], layout.load.values(), strict=True):
                link["used_mbps"] = mean_mbps * rng.uniform(0.8, 1.1)
            picks = rng.integers(len(trees), size=(len(layout.clients), 2))
            paths = {
                host.name: {"s2c": trees[down][host.switch], "c2s": trees[up][host.switch][::-1]}
                for host, (down, up) in zip(layout.clients, picks, strict=True)
            }
            line = {"round": number, "paths": paths} | {k: state[k] for k in ("links", "hosts")}
            print(json.dumps(line), file=file)
