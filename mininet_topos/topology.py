"""A network as plain data: one description for emulation, simulation and plots."""

import itertools
import math
import random
import statistics
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Any

import networkx as nx
import numpy as np

from hybridflow_utils.config_files import blame
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import suggest
from mininet_topos import events, sources
from mininet_topos.config import (
    DEFAULT_CAPACITY_MBPS,
    MAX_EMULATED_CLIENTS,
    MAX_EMULATED_SWITCHES,
    RULES,
    NetworkConfig,
)
from mininet_topos.links import Ends, Link, overrides, shape, switch

FIRST_ADDRESS = IPv4Address("10.0.0.1")
MAX_ECMP_TARGETS = 500
EASY_BACKGROUND_MBPS, MAX_EMULATED_BACKGROUND_MBPS = 300, 5_000


@dataclass(frozen=True)
class Host:
    """A machine on an unshaped link to the switch with datapath id `switch`."""

    name: str
    ip: str
    switch: int


@dataclass(frozen=True)
class Layout:
    """Switches, links and hosts.

    Nodes of the undirected `graph` are the datapath ids 1..n, with `label` and `pos`. `links` has
    each direction's capacity and delay, and `load` its mean background in Mbit/s.
    `changes` and `churn` are what happens to the links and the clients, in order of time.
    """

    graph: nx.Graph
    links: dict[Ends, Link]
    load: dict[Ends, float]
    server: Host
    clients: tuple[Host, ...]
    changes: tuple[events.LinkChange, ...] = ()
    churn: tuple[events.ClientChange, ...] = ()


def build(config: NetworkConfig, seed: int) -> Layout:
    """Read the topology, shape its links and place the hosts."""
    graph = sources.read(config.topology)
    _fill_positions(graph)
    percents = graph.graph.pop("ecmp", None) or ecmp_percent(graph)
    shares = {link: config.background.load * percent / 100 for link, percent in percents.items()}
    listed = overrides(graph, config)
    shares |= {link: entry.load for link, entry in listed.items() if entry.load is not None}
    traces = events.read_traces(listed)
    for ends, trace in traces.items():
        if listed[ends].capacity_mbps is None:
            first_mbps = next(mbps for _, mbps in trace if mbps)
            listed[ends] = listed[ends].model_copy(update={"capacity_mbps": first_mbps})
    links = shape(graph, config, listed, seed)
    silent = config.background.protocol == "none"
    load = {ends: 0.0 if silent else shares[ends] * links[ends].capacity_mbps for ends in links}
    server, clients = _place(graph, config, seed)
    changes = events.link_changes(graph, links, traces, config)
    churn = events.client_changes([host.name for host in clients], config)
    return Layout(graph, links, load, server, clients, changes, churn)


def controller_settings(layout: Layout, config: NetworkConfig) -> dict[str, Any]:
    """The controller's `capacity_mbps` and `links`: the network as it is before any event."""
    capacities = {ends: link.capacity_mbps for ends, link in layout.links.items()}
    usual = statistics.mode(capacities.values()) if capacities else DEFAULT_CAPACITY_MBPS
    if config.capacity_mbps is not None and config.scale == 1:
        usual = config.capacity_mbps
    return {
        "capacity_mbps": usual,
        "links": [
            {"a": a, "b": b, "capacity_mbps": mbps}
            for (a, b), mbps in capacities.items()
            if mbps != capacities[b, a] or (a < b and mbps != usual)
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
    total_mbps = sum(layout.load.values())
    from_file = any(link.capacity_from.startswith("the file") for link in layout.links.values())
    if from_file and total_mbps > MAX_EMULATED_BACKGROUND_MBPS:
        raise InputError(
            f"network: at the file's speeds the background adds up to {total_mbps:,.0f} Mbit/s, "
            f"and one machine forwards about {EASY_BACKGROUND_MBPS}; multiply network.scale by "
            f"{EASY_BACKGROUND_MBPS / total_mbps:.1g}, or set network.backend=sim"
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
    server, others = config.placement.server, config.placement.clients
    if isinstance(server, str) and server in RULES:
        centre = _centre(graph) if server in ("central", "remote") else 1
        home = _ranked(graph, server, centre, rng)[0]
    else:
        home = _named(graph, server, "server")
    if isinstance(others, str) and others in RULES:
        sites = [node for node in _ranked(graph, others, home, rng) if node != home] or [home]
    else:
        names = [others] if isinstance(others, str) else others
        sites = [_named(graph, name, "clients") for name in names]
    numbers = range(1, (config.clients or len(graph)) + 1)
    clients = tuple(
        Host(f"c{number}", str(FIRST_ADDRESS + number), site)
        for number, site in zip(numbers, itertools.cycle(sites))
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


def _named(graph: nx.Graph, name: int | str, key: str) -> int:
    with blame(f"network.placement.{key}"):
        try:
            return switch(graph, name)
        except InputError as error:
            if isinstance(name, int):
                raise
            raise InputError(f"{error}\n  or, for a rule, {suggest(name, RULES)}") from error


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
