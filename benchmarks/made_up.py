"""Inputs of any size for timing the commands: snapshots, run folders, networks and images."""

import json
import shutil
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from PIL import Image

from mininet_topos.config import NetworkConfig
from mininet_topos.topology import Layout, build
from testbed.folder import save_config
from testbed.outline import describe
from testbed.sweep import expand


def layout_of(switches: int) -> Layout:
    """A TopoHub graph with a client for each switch."""
    return build(NetworkConfig(topology=f"gabriel/{switches}/0"), seed=1)


def snapshot(layout: Layout, relay: bool = False) -> dict[str, Any]:
    """What `hybridflow plan` reads."""
    names = [host.name for host in layout.clients]
    sizes = {"download_bytes": 14_200_000, "summand_bytes": 14_200_000}
    return {
        "relay": {"members": names, "relays": names, **sizes} if relay else None,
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


def sweep_of(values: int) -> dict[str, Any]:
    """The arguments of a simulated comparison on the demo, with ten runs for each value."""
    return {
        "overrides": ["network.backend=sim", "training.target_accuracy=0.7"],
        "methods": ["tuned", "smartflow"],
        "seeds": range(5),
        "sweep": {"network.capacity_mbps": list(range(1, values + 1))},
    }


def write_sweep(out: Path, values: int) -> None:
    """That comparison's folder. Its runs are finished, and have the same tables."""
    runs = [run for group in expand("demo", **sweep_of(values)) for run in group]
    first = out / runs[0].name
    write_run(first, build(runs[0].config.network, 0), 40)
    summary = json.loads((first / "summary.json").read_text()) | {"target_accuracy": 0.7}
    for run in runs:
        place, config = out / run.name, run.config
        if place != first:
            shutil.copytree(first, place)
        save_config(config, place)
        run.entry.write(place)
        own = {"method": config.method, "seed": config.seed}
        (place / "summary.json").write_text(json.dumps(summary | own))
        outline = describe(build(config.network, config.seed))
        (place / "topology.json").write_text(json.dumps(outline))


def write_edge_list(out: Path, switches: int) -> None:
    graph = nx.connected_watts_strogatz_graph(switches, 4, 0.2, seed=1)
    edges = nx.to_pandas_edgelist(graph).assign(capacity_mbps=100, latency_ms=2)
    edges.to_csv(out / "edges.csv", index=False)
    _write_config(out, topology="edges.csv")


def write_trace(out: Path, rows: int) -> None:
    rates = np.random.default_rng(0).integers(1, 100, rows)
    pd.Series(rates, name="capacity_mbps").to_csv(out / "trace.csv", index_label="time_s")
    a, b = next(iter(layout_of(35).graph.edges))
    _write_config(out, topology="gabriel/35/0", links=[{"a": a, "b": b, "trace": "trace.csv"}])


def write_events(out: Path, count: int) -> None:
    events = [{"at_s": at_s, "client": "c1", "online": at_s % 2 == 1} for at_s in range(count)]
    _write_config(out, events=events)


def write_images(out: Path, count: int) -> None:
    """An image folder of ten classes, a fifth of it for testing."""
    rng = np.random.default_rng(0)
    for number in range(count):
        folder = out / ("train" if number % 50 >= 10 else "test") / str(number % 10)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )


def _write_config(out: Path, **network: Any) -> None:
    (out / "config.yaml").write_text(json.dumps({"network": {"backend": "sim", **network}}))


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
