"""A network as plain data: one description for emulation, simulation and plots."""

import itertools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Any

import networkx as nx
import numpy as np

from hybridflow_utils.errors import InputError
from mininet_topos import sources
from mininet_topos.config import MAX_EMULATED_CLIENTS, MAX_EMULATED_SWITCHES, NetworkConfig

FIRST_ADDRESS = IPv4Address("10.0.0.1")
MAX_ECMP_TARGETS = 500


@dataclass(frozen=True)
class Host:
    """A machine on an unshaped link to the switch with datapath id `switch`."""

    name: str
    ip: str
    switch: int


@dataclass(frozen=True)
class Layout:
    """Switches, links and hosts.

    Nodes of `graph` are the datapath ids 1..n, with `label` and `pos`; its edges have
    `capacity_mbps` and `latency_ms`. `load` is each directed link's mean background in Mbit/s.
    """

    graph: nx.Graph
    load: dict[tuple[int, int], float]
    server: Host
    clients: tuple[Host, ...]


def build(config: NetworkConfig, seed: int) -> Layout:
    """Read the topology, shape its links and place the hosts."""
    graph = sources.read(config.topology)
    _fill_positions(graph)
    percents = graph.graph.pop("ecmp", None) or ecmp_percent(graph)
    shares = {link: config.background.load * percent / 100 for link, percent in percents.items()}
    nx.set_edge_attributes(graph, config.capacity_mbps, "capacity_mbps")
    nx.set_edge_attributes(graph, config.latency_ms, "latency_ms")
    for link in config.links:
        if not graph.has_edge(link.a, link.b):
            raise InputError(f"network.links: {config.topology} has no link {link.a}-{link.b}")
        stated = link.model_dump(include={"capacity_mbps", "latency_ms"}, exclude_none=True)
        graph.edges[link.a, link.b].update(stated)
        if link.load is not None:
            shares[link.a, link.b] = shares[link.b, link.a] = link.load
    silent = config.background.protocol == "none"
    load = {
        (a, b): 0.0 if silent else shares[a, b] * attrs["capacity_mbps"]
        for a, neighbours in graph.adjacency()
        for b, attrs in neighbours.items()
    }
    return Layout(graph, load, *_place(graph, config, seed))


def controller_settings(layout: Layout, config: NetworkConfig) -> dict[str, Any]:
    """The controller's `capacity_mbps` and `links` for this network."""
    return {
        "capacity_mbps": config.capacity_mbps,
        "links": [
            {"a": a, "b": b, "capacity_mbps": float(capacity_mbps)}
            for a, b, capacity_mbps in layout.graph.edges(data="capacity_mbps")
            if capacity_mbps != config.capacity_mbps
        ],
    }


def check_emulable(layout: Layout) -> None:
    """Refuse a network that one machine cannot emulate faithfully."""
    if len(layout.graph) > MAX_EMULATED_SWITCHES or len(layout.clients) > MAX_EMULATED_CLIENTS:
        raise InputError(
            f"network: {len(layout.graph)} switches and {len(layout.clients)} clients are past "
            f"Mininet's limits here, {MAX_EMULATED_SWITCHES} and {MAX_EMULATED_CLIENTS}; "
            "network.backend=sim takes more"
        )


def ecmp_percent(graph: nx.Graph) -> dict[tuple[int, int], float]:
    """Each directed link's use, in percent of the busiest, as TopoHub's `deg` figures define it.

    Every pair of switches exchanges the product of their degrees, split evenly at each hop over
    the shortest paths. A large graph is judged by an even sample of destinations.
    """
    neighbours = {node: list(graph[node]) for node in graph}
    use = {(a, b): 0.0 for a in graph for b in neighbours[a]}
    for target in list(graph)[:: math.ceil(len(graph) / MAX_ECMP_TARGETS)]:
        hops = nx.single_source_shortest_path_length(graph, target)
        passing = dict.fromkeys(graph, 0.0)
        for node in reversed(hops):
            nearer = [other for other in neighbours[node] if hops[other] < hops[node]]
            sent = passing[node] + len(neighbours[node]) * len(neighbours[target])
            for other in nearer:
                use[node, other] += sent / len(nearer)
                passing[other] += sent / len(nearer)
    busiest = max(use.values(), default=0.0)
    return {link: 100 * value / busiest for link, value in use.items()}


def _place(graph: nx.Graph, config: NetworkConfig, seed: int) -> tuple[Host, tuple[Host, ...]]:
    rng = random.Random(seed)
    home, sites = config.placement.server, config.placement.clients
    if isinstance(home, str):
        centre = _centre(graph) if home in ("central", "remote") else 1
        home = _ranked(graph, home, centre, rng)[0]
    _require_switches(graph, [home], "server")
    if isinstance(sites, str):
        sites = [node for node in _ranked(graph, sites, home, rng) if node != home] or [home]
    _require_switches(graph, sites, "clients")
    numbers = range(1, (config.clients or len(graph)) + 1)
    clients = tuple(
        Host(f"c{number}", str(FIRST_ADDRESS + number), switch)
        for number, switch in zip(numbers, itertools.cycle(sites))
    )
    return Host("server", str(FIRST_ADDRESS), home), clients


def _ranked(graph: nx.Graph, rule: str, centre: int, rng: random.Random) -> list[int]:
    """The switches, best first; `central` and `remote` go by hops from `centre`."""
    if rule == "random":
        return rng.sample(list(graph), len(graph))
    by_hops = rule in ("central", "remote")
    score = nx.single_source_shortest_path_length(graph, centre) if by_hops else graph.degree
    return sorted(graph, key=lambda node: score[node], reverse=rule in ("highest_degree", "remote"))


def _centre(graph: nx.Graph) -> int:
    """The switch with the fewest hops to all the others."""
    return min(nx.barycenter(graph))


def _require_switches(graph: nx.Graph, switches: Iterable[int], key: str) -> None:
    for switch in switches:
        if switch not in graph:
            raise InputError(
                f"network.placement.{key}: no switch {switch}; the ids are 1 to {len(graph)}"
            )


def _fill_positions(graph: nx.Graph) -> None:
    """Put a switch with no stated place beside its neighbours, or lay out a graph with none."""
    placed = {node: pos for node, pos in graph.nodes(data="pos") if pos is not None}
    if not placed:
        placed = (nx.kamada_kawai_layout if len(graph) <= 100 else nx.spectral_layout)(graph)
    nudge = 0.03 * np.ptp(list(placed.values()), axis=0).max() or 1.0
    for node in itertools.chain.from_iterable(nx.bfs_layers(graph, list(placed))):
        if node not in placed:
            near = np.mean([placed[other] for other in graph[node] if other in placed], axis=0)
            placed[node] = near + nudge * np.array([math.cos(node), math.sin(node)])
    nx.set_node_attributes(graph, {n: (float(x), float(y)) for n, (x, y) in placed.items()}, "pos")
