"""Each directed link's capacity and delay, from the config, the topology's file or a default."""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import exp
from statistics import NormalDist
from typing import TypeVar

import networkx as nx

from hybridflow_utils.config_files import blame
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import suggest
from mininet_topos import quantities
from mininet_topos.config import (
    DEFAULT_CAPACITY_MBPS,
    DEFAULT_LATENCY_MS,
    MAX_CAPACITY_MBPS,
    MAX_LATENCY_MS,
    MIN_CAPACITY_MBPS,
    LinkConfig,
    NetworkConfig,
)
from mininet_topos.quantities import Stated

Ends = tuple[int, int]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Link:
    """One direction of a link between switches, and what each figure was taken from."""

    capacity_mbps: float
    latency_ms: float
    capacity_from: str = "the default"
    latency_from: str = "the default"


def switch(graph: nx.Graph, name: int | str) -> int:
    """The datapath id that a number is, or that a label stands for."""
    if isinstance(name, int) and not graph.graph.get("numbered"):
        if name not in graph:
            raise InputError(f"no switch {name}; the ids are 1 to {len(graph)}")
        return name
    labels, text = dict(graph.nodes(data="label")), str(name).strip()
    found = [node for node, label in labels.items() if label == text]
    found = found or [node for node in labels if labels[node].casefold() == text.casefold()]
    if len(found) > 1:
        raise InputError(f"the switches {found} are all labelled '{name}'; give one's id")
    if found:
        return found[0]
    if isinstance(name, str) and text.isdecimal():
        return switch(graph, int(text))
    raise InputError(f"no switch is labelled '{name}'; {suggest(text, set(labels.values())):.200}")


def ends(graph: nx.Graph, a: int | str, b: int | str) -> Ends:
    """The datapath ids of the link from `a` to `b`."""
    src, dst = switch(graph, a), switch(graph, b)
    if not graph.has_edge(src, dst):
        others = ", ".join(f"{node} ({graph.nodes[node]['label']})" for node in graph[src])
        raise InputError(f"the topology has no link {a}-{b}; {a} is linked to {others:.200}")
    return src, dst


def both_ways(listed: dict[Ends, Item]) -> dict[Ends, Item]:
    """What is listed for one direction holds for the other too, unless that is listed as well."""
    return {(b, a): item for (a, b), item in listed.items()} | listed


def overrides(graph: nx.Graph, config: NetworkConfig) -> dict[Ends, LinkConfig]:
    """The entry of `network.links` that holds for each direction."""
    listed: dict[Ends, LinkConfig] = {}
    with blame("network.links"):
        for entry in config.links:
            link = ends(graph, entry.a, entry.b)
            values = entry.model_dump(exclude_none=True, exclude={"a", "b"})
            for key, old in listed.get(link, entry):
                if old is not None and values.setdefault(key, old) != old:
                    raise InputError(f"the link from {entry.a} to {entry.b} has two {key}")
            listed[link] = entry.model_copy(update=values)
    return both_ways(listed)


def shape(
    graph: nx.Graph, config: NetworkConfig, listed: dict[Ends, LinkConfig], seed: int
) -> dict[Ends, Link]:
    """Give every direction its figures. The file is consulted only where the config is silent."""
    factors = both_ways(_spread(list(graph.edges), config.capacity_spread, seed))
    links = {}
    for a, neighbours in graph.adjacency():
        for b in neighbours:
            entry = listed.get((a, b)) or LinkConfig(a=a, b=b)
            names = (graph.nodes[node]["label"] for node in (a, b))
            with blame(f"network.topology: {config.topology}: link {' to '.join(names)}"):
                capacity = _set(entry, config, "capacity_mbps") or _capacity(graph, a, b, config)
                latency = _set(entry, config, "latency_ms") or _latency(graph, a, b, config)
                mbps = scaled(capacity.value, config)
                if latency.value > MAX_LATENCY_MS:
                    raise InputError(f"{latency.value:g} ms is past the limit of {MAX_LATENCY_MS}")
            if entry.capacity_mbps is None:
                mbps = min(max(mbps * factors[a, b], MIN_CAPACITY_MBPS), MAX_CAPACITY_MBPS)
            links[a, b] = Link(
                float(f"{mbps:.9g}"), round(latency.value, 6), capacity.source, latency.source
            )
    return links


def scaled(capacity_mbps: float, config: NetworkConfig) -> float:
    """A capacity times `network.scale`, unless that leaves the range that links can have."""
    mbps = float(f"{capacity_mbps * config.scale:.9g}")
    if not MIN_CAPACITY_MBPS <= mbps <= MAX_CAPACITY_MBPS:
        raise InputError(
            f"{mbps:g} Mbit/s, at network.scale={config.scale:g}, is outside the limits of "
            f"{MIN_CAPACITY_MBPS} and {MAX_CAPACITY_MBPS:,}"
        )
    return mbps


def provenance(links: dict[Ends, Link], config: NetworkConfig) -> dict[str, str]:
    """The range of the capacities and of the delays, each with where they come from."""
    every = links.values()
    factors = f", times {config.scale:g}" * (config.scale != 1)
    factors += f", with a spread of {config.capacity_spread:g}" * (config.capacity_spread != 0)
    capacities = _range((link.capacity_mbps, link.capacity_from) for link in every)
    delays = _range((link.latency_ms, link.latency_from) for link in every)
    return {
        "link_capacities": "{} Mbit/s, from {}".format(*capacities) + factors if links else "none",
        "link_delays": "{} ms, from {}".format(*delays) if links else "none",
    }


def announcement(links: dict[Ends, Link], config: NetworkConfig) -> str:
    """What a run says of its links as it starts."""
    return "Capacities: {link_capacities}\nDelays: {link_delays}".format(
        **provenance(links, config)
    )


def _range(figures: Iterable[tuple[float, str]]) -> tuple[str, str]:
    ordered = sorted(figures)
    extremes = (f"{float(f'{value:.4g}'):,.9g}" for value, _ in ordered[:1] + ordered[-1:])
    counts = Counter(source for _, source in ordered)
    sources = (
        source + f" ({count / 2:g} of {len(ordered) // 2} links)" * (len(counts) > 1)
        for source, count in counts.most_common()
    )
    return " to ".join(dict.fromkeys(extremes)), " and ".join(sources)


def _set(entry: LinkConfig, config: NetworkConfig, key: str) -> Stated | None:
    for section, source in (entry, "network.links"), (config, f"network.{key}"):
        if (value := getattr(section, key)) is not None:
            return Stated(value, source)
    return None


def _in_file(
    graph: nx.Graph, a: int, b: int, kind: quantities.Kind, config: NetworkConfig
) -> list[Stated]:
    """What the parallel links from `a` to `b` state, or else those of the way back."""
    for link in (a, b), (b, a):
        parallel = graph.edges[link]["attributes"].get(link, [])
        if found := [
            one for each in parallel if (one := quantities.stated(kind, each, config.units))
        ]:
            return [Stated(value, f"the file's {name}") for value, name in found]
    return []


def _capacity(graph: nx.Graph, a: int, b: int, config: NetworkConfig) -> Stated:
    if parallel := _in_file(graph, a, b, "capacity", config):
        return Stated(sum(one.value for one in parallel), parallel[0].source)
    return Stated(DEFAULT_CAPACITY_MBPS, f"the default of {DEFAULT_CAPACITY_MBPS:g}")


def _latency(graph: nx.Graph, a: int, b: int, config: NetworkConfig) -> Stated:
    if parallel := _in_file(graph, a, b, "latency", config):
        return min(parallel)
    places = graph.nodes[a].get("place"), graph.nodes[b].get("place")
    if parallel := _in_file(graph, a, b, "length", config):
        km, source = min(parallel)
    elif all(places):
        km, source = quantities.great_circle_km(*places), "the file's coordinates"
    else:
        return Stated(DEFAULT_LATENCY_MS, f"the default of {DEFAULT_LATENCY_MS:g}")
    return Stated(km / quantities.FIBRE_KM_PER_MS, source)


def _spread(links: list[Ends], spread: float, seed: int) -> dict[Ends, float]:
    """Even quantiles of a log-normal law of median 1. The seed says which link gets which."""
    order = random.Random(f"capacities/{seed}").sample(links, len(links))
    return {
        link: exp(spread * NormalDist().inv_cdf((rank + 0.5) / len(links)))
        for rank, link in enumerate(order)
    }
