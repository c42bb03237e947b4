"""When the server loses the clients that link failures cut off from it."""

import itertools
import math

import networkx as nx

from flcommon.frames import SILENCE_S
from mininet_topos.events import ClientChange
from mininet_topos.topology import Layout


def outages(layout: Layout) -> list[ClientChange]:
    """A client is lost once it has had no path for `SILENCE_S`, and is back when it has one."""
    down: set[tuple[int, int]] = set()
    cut_off: dict[str, float] = {}
    spells = []
    for at_s, together in itertools.groupby(layout.changes, key=lambda change: change.at_s):
        before = down.copy()
        for _, link, mbps in together:
            (down.discard if mbps else down.add)(link)
        if down == before:
            continue
        graph = nx.restricted_view(layout.graph, [], down)
        reached = nx.node_connected_component(graph, layout.server.switch)
        for host in layout.clients:
            if host.switch not in reached:
                cut_off.setdefault(host.name, at_s)
            elif host.name in cut_off:
                spells.append((host.name, cut_off.pop(host.name), at_s))
    spells += [(client, since_s, math.inf) for client, since_s in cut_off.items()]
    return sorted(
        ClientChange(at_s, client, online)
        for client, since_s, until_s in spells
        if since_s + SILENCE_S < until_s
        for at_s, online in ((since_s + SILENCE_S, False), (until_s, True))
        if at_s < math.inf
    )
