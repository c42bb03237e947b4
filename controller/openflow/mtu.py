"""Finds each link's MTU with padded probes, and the links that are too small to be used."""

import statistics
from collections.abc import Mapping

import networkx as nx

from controller.core.links import Link

ETHERNET_MTU = 1500
SIZES = (9000, 1500, 1450, 1400, 1350, 1300, 1250, 1200, 576)
CHECK_EVERY_POLLS = 5
LARGER_EVERY_POLLS = 60
MAX_MISSES = 3  # polls in a row in which a smaller probe arrives and one of the full size does not
RETRY_COPIES = 3  # so that random loss is not taken for a smaller MTU


class MtuSearch:
    """One direction of one link. `mtu` is the largest of `SIZES` that crosses it, once known."""

    def __init__(self, hosts_mtu: int | None) -> None:
        self.mtu: int | None = None
        self._sizes = (hosts_mtu, *(n for n in SIZES if n < hosts_mtu)) if hosts_mtu else SIZES
        self._expected = hosts_mtu or ETHERNET_MTU
        self._polls = self._misses = self._largest_smaller = 0

    def next_sizes(self) -> list[int]:
        """The probes to send in this poll."""
        if self._misses >= MAX_MISSES and self._largest_smaller:
            self._settle(self._largest_smaller)
        poll, self._polls = self._polls, self._polls + 1
        if self._misses:
            sizes = [self._expected] * RETRY_COPIES + [n for n in self._sizes if n < self._expected]
        elif poll % LARGER_EVERY_POLLS == 0:
            sizes = [n for n in self._sizes if n >= self._expected]
        elif poll % CHECK_EVERY_POLLS == 0:
            sizes = [self._expected]
        else:
            return []
        self._misses += 1
        return sizes

    def arrived(self, size: int) -> None:
        """Note that a probe of this size has crossed the link."""
        if size >= self._expected:
            self._settle(size)
        elif self._misses:
            self._largest_smaller = max(self._largest_smaller, size)

    def _settle(self, size: int) -> None:
        self.mtu = self._expected = size
        self._misses = self._largest_smaller = 0


def needed_mtu(mtus: Mapping[Link, int | None]) -> int:
    """The hosts' likely MTU: that of most links, and at least Ethernet's if any link has that."""
    known = [mtu for mtu in mtus.values() if mtu] or [0]
    return max(statistics.median_low(known), min(max(known), ETHERNET_MTU))


def avoidable(mtus: Mapping[Link, int | None], needed: int) -> set[Link]:
    """Both directions of the links below `needed`, except the largest that a switch depends on."""
    small = {link: mtu for link, mtu in mtus.items() if mtu and mtu < needed}
    if not small:
        return set()
    graph = nx.Graph()
    for a, b in sorted(mtus):
        graph.add_edge(a, b, weight=min(small.get((a, b), needed), small.get((b, a), needed)))
    tree = nx.maximum_spanning_tree(graph)
    return {way for link in small if not tree.has_edge(*link) for way in (link, link[::-1])}
