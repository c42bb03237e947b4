"""The overlay: the site-to-site hops that a tree may use, each with one path."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from controller.core.graph import Direction, Network, Path
from controller.core.schedulers.round_model import pipe_of
from controller.core.sharing import LOCAL_MBPS, Pipe, forwarding_s, long_path_weight, startup_s

# A site may be the child of this many of the nearest relays, and of as many others. Taking only
# the nearest would give all the sites around one hub the same few parents.
PARENTS = 5

Graph = dict[int, list[tuple[int, float]]]  # each switch's neighbours, with the links' costs
Offer = tuple[float, str, Path]  # a possible parent, with the cost of its path


@dataclass(frozen=True, slots=True, eq=False)
class Hop:
    """A connection between a client and its parent, which is None for the server.

    `path` is in the order that the data travels, and `links` are indices into `Overlay.pipes`.
    `limits` are indices into `Overlay.mbps`: its links, and its own rate if that is lower.
    """

    parent: str | None
    child: str
    path: Path
    links: tuple[int, ...]
    limits: tuple[int, ...]
    rtt_s: float
    mbps: float
    delay_s: float  # for one piece

    def startup_s(self, mbit: float) -> float:
        """What slow start adds to a transfer of `mbit`."""
        return startup_s(mbit, self.rtt_s, self.mbps)


class Overlay:
    """A network's links as a TCP connection that carries about `mbit` meets them.

    A gateway's tunnels also share its access link, which is taken to be as wide as the widest.
    """

    def __init__(self, network: Network, mbit: float) -> None:
        self._network = network
        self.pipes = [pipe_of(link, mbit) for link in network.links.values()]
        self._crossed = {ends: [index] for index, ends in enumerate(network.links)}
        tunnels = defaultdict(list)
        for ends, link in network.links.items():
            for side in enumerate(ends) if link.tunnel else ():
                tunnels[side].append(link)
        for links in tunnels.values():
            for link in links:
                self._crossed[link.src, link.dst].append(len(self.pipes))
            self.pipes.append(Pipe(max(link.capacity_mbps for link in links)))
        self.mbps = [pipe.share_mbps(1) for pipe in self.pipes]
        self._contention = [pipe.contention(pipe.share_mbps(1)) for pipe in self.pipes]

    def hop(self, parent: str | None, child: str, path: Path, piece_mbit: float = 0.0) -> Hop:
        """The hop along `path`."""
        network = self._network
        states = [network.links[ends] for ends in pairwise(path)]
        links = tuple(link for ends in pairwise(path) for link in self._crossed[ends])
        rtt_s = sum(x.latency_ms + network.reverse_of(x).latency_ms for x in states) / 1e3
        mbps = min((self.mbps[link] for link in links), default=LOCAL_MBPS)
        limits, contention = links, [self._contention[link] for link in links]
        if (weight := long_path_weight(sum(contention), max(contention, default=0))) < 1:
            mbps = weight * min(self.pipes[link].share_mbps(weight) for link in links)
            limits = (*links, len(self.mbps))
            self.mbps.append(mbps)
        return Hop(
            parent, child, path, links, limits, rtt_s, mbps, forwarding_s(piece_mbit, rtt_s, mbps)
        )

    def hops(
        self,
        direction: Direction,
        direct: Mapping[str, Path],
        relays: Collection[str],
        piece_mbit: float,
    ) -> list[Hop]:
        """The hops among the clients whose paths with the server are `direct`.

        A hop crosses no switch that has a relay, which could as well forward. Switches match on
        addresses, so a client has one path with the server: its direct one, unless it is on a
        relay's switch that the server reaches with no relay between.
        """
        step = 1 if direction is Direction.S2C else -1
        # An upload's hops are found from the parent's end too, over the links turned round.
        graph: Graph = defaultdict(list)
        for ends, links in self._crossed.items():
            tail, head = ends[::step]
            graph[tail].append((head, 1 / self.mbps[links[0]]))
        switches = {client: path[::step][-1] for client, path in direct.items()}
        senders = [client for client in direct if client in relays]
        stops = {self._network.server, *(switches[client] for client in senders)}
        near = {stop: _paths_from(graph, stop, stops) for stop in stops}
        offers = defaultdict(list)
        for sender in senders:
            for switch, (cost, path) in near[switches[sender]].items():
                offers[switch].append((cost, sender, path[::step]))
        for parents in offers.values():
            parents.sort()
        hops = []
        for turn, (client, switch) in enumerate(switches.items()):
            first = near[self._network.server].get(switch) if switch in stops else None
            hops.append(
                self.hop(None, client, first[1][::step] if first else direct[client], piece_mbit)
            )
            others = [offer for offer in offers[switch] if offer[1] != client]
            hops += [
                self.hop(sender, client, path, piece_mbit) for _, sender, path in _few(others, turn)
            ]
        return hops


def _few(offers: Sequence[Offer], turn: int) -> list[Offer]:
    """The first of `offers`, and some of the rest that differ from turn to turn."""
    rest = offers[PARENTS:]
    taken = range(turn, turn + min(PARENTS, len(rest)))
    return [*offers[:PARENTS], *(rest[index % len(rest)] for index in taken)]


def _paths_from(graph: Graph, source: int, stops: set[int]) -> dict[int, tuple[float, Path]]:
    """The cost and the cheapest path to each switch that is reached without passing a stop."""
    found: dict[int, tuple[float, Path]] = {}
    frontier: list[tuple[float, Path]] = [(0.0, (source,))]
    while frontier:
        cost, path = heapq.heappop(frontier)
        if (tail := path[-1]) in found:
            continue
        found[tail] = cost, path
        for head, more in graph[tail] if tail == source or tail not in stops else ():
            if head not in found:
                heapq.heappush(frontier, (cost + more, (*path, head)))
    return found
