"""A ring all-reduce on Gloo: the order of its sites, and its exchanges on Mininet."""

import json
import random
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Any

import networkx as nx

from benchmarks.peers.training import EXCHANGES
from mininet_topos.topology import Host, Layout
from testbed.emulation.job import GO, SHARED, EmulationJob

#: Exchanges that are timed for each length of task.
REPEATS = 4
RESTARTS = 50


def best_order(layout: Layout, yields: bool) -> list[Host]:
    """The sites in an order whose slowest hop is fast, where each sends to the next.

    A hop has the controller's ordinary path. It shares what the mean background leaves of each
    link, or the whole link with that background too if it `yields`, as TCP does.
    """
    graph = nx.Graph(sorted(layout.links))
    paths = {end: {end: [end]} for end in graph}
    for end, to_end in paths.items():
        for nearer, switch in nx.bfs_edges(graph, end):
            to_end[switch] = [switch, *to_end[nearer]]

    def cost(order: Sequence[Host]) -> list[float]:
        """Each used link's seconds for a megabit of each flow on it, the slowest first."""
        hops = pairwise([*order, order[0]])
        flows = Counter(link for a, b in hops for link in pairwise(paths[b.switch][a.switch]))
        rates_mbps = []
        for link, count in flows.items():
            mbps = layout.links[link].capacity_mbps
            free_mbps = max(mbps - layout.load[link], mbps / 100)
            rates_mbps.append(max(free_mbps / count, yields * mbps / (count + 1)))
        return sorted((1 / mbps for mbps in rates_mbps), reverse=True)

    def improved(order: list[Host]) -> list[Host]:
        """Reverse a stretch of the ring, or move a site, for as long as that helps."""
        while True:
            others = [order]
            for i, j in combinations(range(len(order) + 1), 2):
                before, stretch, after = order[:i], order[i:j], order[j:]
                for changed in stretch[::-1], stretch[1:] + stretch[:1]:
                    others.append(before + changed + after)
            if (best := min(others, key=cost)) is order:
                return order
            order = best

    rng, sites = random.Random(0), layout.clients
    return min((improved(rng.sample(sites, len(sites))) for _ in range(RESTARTS)), key=cost)


def measure(
    job_json: str, counts: Sequence[int] = EXCHANGES, repeats: int = REPEATS
) -> dict[str, Any]:
    """In a sandbox: the seconds of a task and its exchange, for each count of them in a pass."""
    from benchmarks.peers.hosts import Hosts  # Imports Mininet, which a machine may lack.

    hosts = Hosts(job_json)
    config, result = hosts.config, SHARED / "result.json"
    assert isinstance(config.client.compute_s, float)
    order = best_order(hosts.layout, config.network.background.protocol == "tcp")
    tasks_s = [config.client.compute_s / count for count in counts for _ in range(repeats)]
    for rank, host in enumerate(reversed(order)):  # Gloo's ring sends to the rank below.
        hosts.start(
            *(host.name, host.name, sys.executable, "-m", "benchmarks.peers.ring_site"),
            *(rank, len(order), config.model.wire_bytes, GO, result, *tasks_s),
            GLOO_SOCKET_IFNAME=f"{host.name}-eth0",
        )
    facts = hosts.measure(GO, result)
    times_s = json.loads(result.read_bytes())
    by_count = {str(n): times_s[i * repeats :][:repeats] for i, n in enumerate(counts)}
    return facts | {"order": [host.name for host in order], "exchanges_s": by_count}


def measure_rounds(job_json: str) -> dict[str, Any]:
    """`measure` with one exchange a pass, for the config's rounds after the first."""
    config = EmulationJob.model_validate_json(job_json).config
    assert config
    return measure(job_json, [1], config.training.rounds - 1)
