"""Link failures, capacity changes and client churn, as plain data that both backends follow."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import networkx as nx

from hybridflow_utils.config_files import blame, read_bytes
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from mininet_topos import tables
from mininet_topos.config import EventConfig, LinkConfig, NetworkConfig
from mininet_topos.links import Ends, Link, both_ways, ends, scaled
from mininet_topos.quantities import number

MAX_TRACE_BYTES = 16 * 2**20

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
Trace = list[tuple[float, float]]


class LinkChange(NamedTuple):
    """A directed link's capacity from a time on. A link that is down has 0 both ways."""

    at_s: float
    link: Ends
    capacity_mbps: float


class ClientChange(NamedTuple):
    at_s: float
    client: str
    online: bool


class Timeline(Generic[Key, Value]):
    """Hands out changes, given in order of time, as they come due."""

    def __init__(self, changes: Sequence[tuple[float, Key, Value]]) -> None:
        self._changes, self._next = changes, 0

    @property
    def next_s(self) -> float:
        """When the next change is due."""
        return self._changes[self._next][0] if self._next < len(self._changes) else math.inf

    def due(self, now_s: float) -> dict[Key, Value]:
        """The latest value of each thing that has changed since the last call."""
        latest = {}
        while self._next < len(self._changes) and self.next_s <= now_s:
            _, key, value = self._changes[self._next]
            latest[key] = value
            self._next += 1
        return latest


def absent(changes: Sequence[ClientChange], at_s: float) -> set[str]:
    """The clients that these changes leave offline at a time."""
    return {client for client, online in Timeline(changes).due(at_s).items() if not online}


def read_traces(listed: dict[Ends, LinkConfig]) -> dict[Ends, Trace]:
    """The times and capacities of each direction that has a trace."""
    paths = {link: entry.trace for link, entry in listed.items() if entry.trace}
    with blame("network.links"):
        traces = {path: _read_trace(user_path(path)) for path in dict.fromkeys(paths.values())}
    return {link: traces[path] for link, path in paths.items()}


def _read_trace(path: Path) -> Trace:
    content = read_bytes(path, MAX_TRACE_BYTES)
    trace: Trace = []
    with blame(str(path)):
        for line, row in tables.rows(content, ("time_s", "capacity_mbps")):
            with blame(f"line {line}"):
                trace.append((number(row["time_s"]), number(row["capacity_mbps"])))
                if len(trace) > 1 and trace[-1][0] <= trace[-2][0]:
                    raise InputError("time_s must rise from row to row")
                if trace[0][0] != 0:
                    raise InputError("time_s counts from the first round, so it must begin at 0")
        if not any(mbps for _, mbps in trace):
            raise InputError("has no capacity above 0")
    return trace


def link_changes(
    graph: nx.Graph, links: dict[Ends, Link], traces: dict[Ends, Trace], config: NetworkConfig
) -> tuple[LinkChange, ...]:
    """What `network.events` and the traces do to the links, in order of time."""
    asked = list(_of_events(graph, links, traces, config))
    for link, trace in traces.items():
        with blame(f"network.links: the trace from {link[0]} to {link[1]}"):
            asked += [LinkChange(at_s, link, mbps and scaled(mbps, config)) for at_s, mbps in trace]
    wanted = {link: shape.capacity_mbps for link, shape in links.items()}
    actual, changes = wanted.copy(), []
    for at_s, together in itertools.groupby(sorted(asked), key=lambda change: change.at_s):
        touched = {link: mbps for _, link, mbps in together}
        wanted |= touched
        for a, b in both_ways(touched):
            # TCP needs both directions, and a pulled cable takes both.
            if (mbps := wanted[b, a] and wanted[a, b]) != actual[a, b]:
                actual[a, b] = mbps
                changes.append(LinkChange(at_s, (a, b), mbps))
    return tuple(changes)


def _of_events(
    graph: nx.Graph, links: dict[Ends, Link], traces: dict[Ends, Trace], config: NetworkConfig
) -> Iterator[LinkChange]:
    last_up = {link: shape.capacity_mbps for link, shape in links.items()}
    for at_s, together in _by_time(config.events):
        listed: dict[Ends, float | None] = {}  # None brings a link back as it was.
        for index, event in together:
            if event.link is None:
                continue
            with blame(f"network.events.{index}"):
                link = ends(graph, *event.link)
                if link in both_ways(traces):
                    raise InputError("that link follows a trace; put the change in the trace")
                mbps = 0.0 if event.online is False else event.capacity_mbps
                mbps = mbps and scaled(mbps, config)
                if listed.setdefault(link, mbps) != mbps:
                    raise InputError("another event changes that link at the same time")
        for link, mbps in both_ways(listed).items():
            last_up[link] = mbps or last_up[link]
            yield LinkChange(at_s, link, last_up[link] if mbps is None else mbps)


def client_changes(names: Sequence[str], config: NetworkConfig) -> tuple[ClientChange, ...]:
    """When `network.events` stop and start the clients, in order of time."""
    changes = []
    for at_s, together in _by_time(config.events):
        listed: dict[str, bool] = {}
        for index, event in together:
            if event.client is None:
                continue
            with blame(f"network.events.{index}"):
                name, online = event.client.strip().lower(), bool(event.online)
                if name not in names:
                    raise InputError(f"no client '{event.client}'; they are c1 to {names[-1]}")
                if listed.setdefault(name, online) != online:
                    raise InputError("another event changes that client at the same time")
        changes += [ClientChange(at_s, *change) for change in listed.items()]
    return tuple(changes)


def _by_time(
    events: Iterable[EventConfig],
) -> Iterator[tuple[float, Iterator[tuple[int, EventConfig]]]]:
    ordered = sorted(enumerate(events), key=lambda pair: pair[1].at_s)
    return itertools.groupby(ordered, key=lambda pair: pair[1].at_s)
