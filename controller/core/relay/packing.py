"""Packs spanning trees into the overlay so that the busiest link is done soonest.

Each tree carries an equal share and is grown by Prim's rule, at link costs that rise steeply with
what the other trees put there. Then each in turn is taken out and grown again.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from controller.core.relay.overlay import Hop

MAX_TREES = 8
PASSES = 3
# The power of a link's finishing time that is its cost.
STEEPNESS = 8
# What a second of delay from the server costs a client, against a second on the busiest link.
DEPTH_COST = 0.15

Branches = tuple[Hop, ...]  # a tree's hops, each after its parent's


def pack(
    hops: Sequence[Hop], mbps: Sequence[float], mbit: float, count: int
) -> dict[Branches, float]:
    """Up to `count` trees that carry `mbit` to every child in `hops`, with their shares."""
    packing = _Packing(hops, [mbit / count / rate for rate in mbps])
    trees: list[Branches] = [()] * count
    span_s = mbit / _inflow_mbps(hops, mbps)
    tried = []
    for _ in range(PASSES):
        packing.rescale(span_s)
        for index, old in enumerate(trees):
            packing.remove(old)
            trees[index] = packing.grow()
        span_s = packing.busiest_s() or span_s
        tried.append((span_s, trees.copy()))
    best = min(reversed(tried), key=lambda entry: entry[0])[1]
    same = {frozenset(tree): tree for tree in best}
    return {same[hops]: n / count for hops, n in Counter(map(frozenset, best)).items()}


def _inflow_mbps(hops: Sequence[Hop], mbps: Sequence[float]) -> float:
    """A bound on the rate: what the worst-connected client could get from all its parents."""
    inflow: dict[str, float] = defaultdict(float)
    for hop in hops:
        inflow[hop.child] += hop.mbps
    return min(inflow.values())


class _Packing:
    """The trees' load on each link. `unit_s` is the time that a link takes for one tree's share."""

    def __init__(self, hops: Sequence[Hop], unit_s: Sequence[float]) -> None:
        self._hops, self._unit_s = hops, unit_s
        self._clients = len({hop.child for hop in hops})
        self._below: dict[str | None, list[int]] = defaultdict(list)
        for index, hop in enumerate(hops):
            self._below[hop.parent].append(index)
        self._load = [0] * len(unit_s)
        self._price = [0.0] * len(unit_s)
        self._span_s = 1.0

    def busiest_s(self) -> float:
        return max((n * s for n, s in zip(self._load, self._unit_s, strict=True)), default=0.0)

    def rescale(self, span_s: float) -> None:
        """Price the links for trees that take about `span_s`."""
        self._span_s = span_s
        self._add(range(len(self._load)), 0)

    def remove(self, tree: Branches) -> None:
        self._add([link for hop in tree for link in hop.limits], -1)

    def grow(self) -> Branches:
        """Add a tree. Prices only rise meanwhile, so a hop is priced again when it comes up."""
        hops, price_of = self._hops, self._price.__getitem__
        depth_s: dict[str | None, float] = {None: 0.0}

        def cost(hop: Hop) -> float:
            return sum(map(price_of, hop.limits)) + DEPTH_COST * (depth_s[hop.parent] + hop.delay_s)

        tree: list[Hop] = []
        heap = sorted((cost(hops[index]), index) for index in self._below[None])
        while len(tree) < self._clients:
            known, index = heapq.heappop(heap)
            hop = hops[index]
            if hop.child in depth_s:
                continue
            if (present := cost(hop)) > known:
                heapq.heappush(heap, (present, index))
                continue
            tree.append(hop)
            depth_s[hop.child] = depth_s[hop.parent] + hop.delay_s
            self._add(hop.limits, 1)
            for index in self._below[hop.child]:
                if hops[index].child not in depth_s:
                    heapq.heappush(heap, (cost(hops[index]), index))
        return tuple(tree)

    def _add(self, links: Sequence[int], trees: int) -> None:
        """A link's price is about the time that one more tree on it adds to the whole."""
        span_s = self._span_s
        for link in links:
            load = self._load[link] = self._load[link] + trees
            unit = self._unit_s[link] / span_s
            rise = (load + 1) ** STEEPNESS - load**STEEPNESS
            self._price[link] = span_s / STEEPNESS * unit**STEEPNESS * rise
