"""The rules that a given network needs: for ordinary traffic, and for a training path."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import networkx as nx

from controller.openflow import rules
from controller.openflow.hosts import Hosts
from controller.openflow.messages import Rule
from controller.openflow.topology import Topology

Pair = tuple[str, str]  # source and destination IP address
Path = tuple[int, ...]


def ordinary_rules(
    switches: Iterable[int], topology: Topology, hosts: Hosts
) -> dict[int, list[Rule]]:
    """Unicast by the fewest hops and broadcast along a spanning tree, with no controller needed."""
    graph = topology.graph()
    graph.add_nodes_from(switches)
    tree = nx.minimum_spanning_tree(graph)
    wanted: dict[int, list[Rule]] = {}
    for dpid in graph:
        branches = {topology.links[dpid, neighbour] for neighbour in tree[dpid]}
        wanted[dpid] = [rules.flood(tuple(sorted(branches.union(topology.edges(dpid)))))]
        for port in topology.trunks(dpid):
            wanted[dpid] += rules.trunk(port, port in branches)

    addressed = set(hosts.macs.values())
    attached = defaultdict(list)
    for mac, (dpid, port) in hosts.places.items():
        if topology.is_up((dpid, port)):
            attached[dpid].append(mac)
            wanted[dpid] += [*rules.admit(port, mac, mac in addressed), rules.unicast(mac, port)]
    for home, macs in attached.items():
        for nearer, dpid in nx.bfs_edges(graph, home):
            port = topology.links[dpid, nearer]
            wanted[dpid] += [rules.unicast(mac, port) for mac in macs]
    return wanted


def path_rules(
    pair: Pair, path: Path, topology: Topology, hosts: Hosts
) -> list[tuple[int, Rule]] | None:
    """The switch and rule of each hop, first to last; None if the network has no such path."""
    first, last = hosts.place_of(pair[0]), hosts.place_of(pair[1])
    if not (first and last and topology.is_up(first) and topology.is_up(last)):
        return None
    if path[:1] + path[-1:] != (first[0], last[0]) or len(set(path)) < len(path):
        return None
    if any(link not in topology.links for link in pairwise(path)):
        return None
    if first == last:  # the two reach each other without a switch
        return []
    ins = [first[1], *(topology.links[dst, src] for src, dst in pairwise(path))]
    outs = [*(topology.links[link] for link in pairwise(path)), last[1]]
    return [(dpid, rules.hop(*pair, i, o)) for dpid, i, o in zip(path, ins, outs, strict=True)]
