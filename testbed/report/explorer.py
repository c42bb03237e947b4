"""Every round's tasks, link loads and paths, packed for the page's script to draw any of them."""

import base64
import gzip
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from pydantic_core import from_json, to_json

from hybridflow_utils.errors import InputError
from testbed import outline
from testbed.outline import Outline, Switch
from testbed.report.results import PHASES, PREDICTED, Run
from testbed.report.round_ends import round_ends
from testbed.report.standings import Standing

#: Runs after the first two are left out once the page's data has passed this size.
BUDGET_BYTES = 4 * 2**20


def pack(ranking: Sequence[Standing]) -> list[dict[str, str]]:
    """For each run that fits, its name, and its data as base64 of gzipped JSON."""
    packed: list[dict[str, str]] = []
    by_seed = itertools.zip_longest(*(standing.runs for standing in ranking))
    for run in filter(None, itertools.chain.from_iterable(by_seed)):
        if len(packed) >= 2 and sum(len(one["data"]) for one in packed) > BUDGET_BYTES:
            break
        packed.append({"name": run.name, "data": _encode(_data(run))})
    return packed


def _encode(data: dict[str, Any]) -> str:
    return base64.b64encode(gzip.compress(to_json(data), compresslevel=4, mtime=0)).decode()


def _data(run: Run) -> dict[str, Any]:
    """Tasks are columns, with times in whole ticks. An unmeasured task has its predicted times."""
    rounds, tasks = run.rounds.drop_duplicates("round"), run.tasks
    began_s = (rounds["end_s"] - rounds["duration_s"]).set_axis(rounds["round"])
    tasks = tasks[tasks["round"].isin(began_s.index)].reset_index(drop=True)
    tasks["start_s"] = tasks.get("start_s", np.nan)
    tasks["start_s"] = tasks["start_s"].fillna(tasks["round"].map(began_s))
    tasks["outcome"] = tasks.get("outcome", "")
    outcomes = tasks["outcome"].fillna("").astype(str).astype("category").cat
    tick_s = 10.0 ** (math.floor(math.log10(max(rounds["duration_s"].median(), 1e-3))) - 2)
    clients = sorted(tasks["client"].unique(), key=_natural)
    unmeasured = tasks[PHASES].isna().all(axis=1)
    times_s = tasks[PHASES].mask(unmeasured, tasks[PREDICTED].set_axis(PHASES, axis=1), axis=0)
    times_s["delay_s"] = tasks["start_s"] - tasks["round"].map(began_s)
    times_s["predicted_s"] = tasks[PREDICTED].sum(axis=1, skipna=False)
    columns = (
        (times_s.clip(lower=0) / tick_s)
        .round()
        .fillna(0)
        .astype(int)
        .assign(
            round=began_s.index.get_indexer(tasks["round"]),
            client=pd.Index(clients).get_indexer(tasks["client"]),
            asynchronous=(tasks["mode"] == "async").astype(int),
            unmeasured=unmeasured.astype(int),
            outcome=outcomes.codes,
        )
    )
    return {
        "simulated": run.summary.backend == "sim",
        "tick_s": tick_s,
        "clients": clients,
        "outcomes": outcomes.categories.tolist(),
        "deadline_s": run.setting("training.deadline_s"),
        "rounds": {
            "number": rounds["round"].tolist(),
            "began_s": began_s.tolist(),
            "duration_s": rounds["duration_s"].tolist(),
            **round_ends(rounds, tasks, run.setting("training.deadline_s")),
        },
        "tasks": {name: column.tolist() for name, column in columns.items()},
        "network": _network(run.folder, clients),
    }


def _natural(name: str) -> list[str]:
    """A sort key that puts c2 before c10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _network(folder: Path, clients: Sequence[str]) -> dict[str, Any] | None:
    """By round: each link's load in percent, and each client's paths as indices into one list."""
    path = folder / "network.jsonl"
    if not path.exists():
        return None
    links: dict[tuple[int, int], int] = {}
    paths: dict[tuple[int, ...], int] = {(): 0}
    rounds = {}
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                picture = from_json(line)
                rounds[picture["round"]] = _round(picture, clients, links, paths)
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
                raise InputError(f"{path}, line {number}: is damaged: {error!r}") from error
    if not rounds:
        return None
    topology = _topology(folder, list(links), list(paths)[1:])
    return topology.model_dump() | {"links": list(links), "paths": list(paths), "rounds": rounds}


def _round(
    picture: dict[str, Any],
    clients: Sequence[str],
    links: dict[tuple[int, int], int],
    paths: dict[tuple[int, ...], int],
) -> dict[str, Any]:
    """One line of network.jsonl, adding to `links` and `paths`. A link that is down has -1."""
    percents = {
        links.setdefault((link["src"], link["dst"]), len(links)): round(
            100 * link["used_mbps"] / link["capacity_mbps"]
        )
        for link in picture["links"]
    }
    chosen = [picture["paths"].get(client, {}) for client in clients]
    direct = {
        way: [paths.setdefault(tuple(both.get(way, ())), len(paths)) for both in chosen]
        for way in ("s2c", "c2s")
    }
    load = [percents.get(index, -1) for index in range(len(links))]
    trees = {"trees": _trees(picture, paths)} if picture.get("relay") else {}
    return {"load": load} | direct | trees


def _trees(picture: dict[str, Any], paths: dict[tuple[int, ...], int]) -> dict[str, Any]:
    """Each direction's trees. A hop is a client, its parent and an index into `paths`."""
    relay, direct = picture["relay"], picture["paths"]
    between = {(path[0], path[-1]): path for _, _, path in relay["paths"]}

    def hop(client: str, parent: str | None, way: str) -> tuple[str, str | None, int]:
        path = direct[client][way]
        if parent is not None:
            upper, lower = (direct[name]["c2s"][0] for name in (parent, client))
            ends = (upper, lower) if way == "s2c" else (lower, upper)
            path = [upper] if upper == lower else between[ends]
        return client, parent, paths.setdefault(tuple(path), len(paths))

    return {
        way: [
            {"share": tree["share"], "hops": [hop(c, p, way) for c, p in tree["parents"].items()]}
            for tree in relay[key]
        ]
        for way, key in (("s2c", "download"), ("c2s", "upload"))
    }


def _topology(
    folder: Path, links: Sequence[tuple[int, int]], paths: Sequence[tuple[int, ...]]
) -> Outline:
    """The switches' places. A run on a real network has none on file, so they are laid out."""
    graph = nx.Graph(links)
    graph.add_nodes_from(itertools.chain.from_iterable(paths))
    if (saved := outline.read(folder)) and {one.id for one in saved.switches}.issuperset(graph):
        return saved
    places = nx.spring_layout(graph, seed=0)
    switches = [Switch(id=node, label=str(node), pos=tuple(pos)) for node, pos in places.items()]
    return Outline(switches=switches, server=paths[0][0] if paths else None)
