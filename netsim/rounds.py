"""Rounds with no training in them, and the bound that they are held against, to judge routing."""

import heapq
import math
from collections import Counter
from statistics import fmean
from typing import cast

import networkx as nx
import numpy as np
from scipy import optimize, sparse

from controller.config import ControllerConfig
from controller.core.graph import Direction
from controller.core.sharing import wire_mbit
from mininet_topos.config import NetworkConfig
from mininet_topos.topology import Layout, build, controller_settings
from netsim.network import SimNetwork, planning_s
from sdn_protocol.messages import EstimateRequest, RelayPlan, ReportRequest, Snapshot

MODEL_BYTES = 14_200_000
SEED = 11


def simulate(
    topology: str, protocol: str, scheduler: str, seed: int = SEED, **settings: object
) -> tuple[Layout, SimNetwork]:
    """A fresh simulated network, warmed up."""
    config = NetworkConfig.model_validate(
        {"topology": topology, "latency_ms": 2, "background": {"protocol": protocol}, **settings}
    )
    layout = build(config, seed)
    controller = ControllerConfig(scheduler=scheduler, **controller_settings(layout, config))
    return layout, SimNetwork(layout, config, controller, seed)


def request_for(layout: Layout, **fields: object) -> EstimateRequest:
    """An estimate request for all of a layout's clients."""
    clients = {host.name: host.ip for host in layout.clients}
    plain = {"round": 1, "model_bytes": MODEL_BYTES, "server": layout.server.ip, "clients": clients}
    return EstimateRequest.model_validate(plain | fields)


def lp_bound_s(snapshot: Snapshot, layout: Layout, direction: Direction) -> float:
    """When transfers in the free capacity would end if each could be split over any paths."""
    graph = nx.DiGraph((link.src, link.dst) for link in snapshot.links)
    edges = [(link.src, link.dst) for link in snapshot.links]
    inflow = nx.incidence_matrix(graph, edgelist=edges, oriented=True)
    demand = Counter(host.switch for host in layout.clients)
    demand[layout.server.switch] -= len(layout.clients)
    sign = 1 if direction is Direction.S2C else -1
    # The unknowns are each link's rate, then the rate that every client gets.
    result = optimize.linprog(
        c=[0] * len(edges) + [-1],
        A_eq=sparse.hstack([inflow, np.array([[-sign * demand[node]] for node in graph])]),
        b_eq=np.zeros(len(graph)),
        bounds=[(0, link.capacity_mbps - link.used_mbps) for link in snapshot.links] + [(0, None)],
    )
    return wire_mbit(MODEL_BYTES) / -result.fun


def together_s(topology: str, protocol: str, scheduler: str) -> float:
    """When transfers that start together end: the mean of the two directions."""
    ends_s = []
    for direction in Direction:
        # As the bound assumes: no chance, and no queue that drops UDP in the transfers' favour.
        queue = {"queue_packets": 10**6} if protocol == "udp" else {}
        layout, network = simulate(topology, protocol, scheduler, unevenness=0, **queue)
        network.estimate(request_for(layout))
        for host in layout.clients:
            network.send(host.name, host.name, direction, MODEL_BYTES)
        while network.advance(math.inf):
            pass
        ends_s.append(network.now)
    return fmean(ends_s)


def bound_s(topology: str) -> float:
    """The bound under UDP background: the mean of the two directions."""
    layout, network = simulate(topology, "udp", "shortest")
    return fmean(lp_bound_s(network.snapshot(), layout, direction) for direction in Direction)


def play_round(network: SimNetwork, request: EstimateRequest) -> RelayPlan | None:
    """Run one synchronous round with no training in it, on the trees offered, and report it."""
    reply = network.estimate(request)
    network.advance(start_s := network.now + planning_s(reply))
    plan, asked = reply.relay, request.relay
    down, up = (plan.download, plan.upload) if plan else ([], [])
    sizes = {"s2c": request.model_bytes, "c2s": request.upload_bytes or request.model_bytes}
    delays_s = {} if plan else reply.start_s
    due = sorted((start_s + delays_s.get(c, 0.0), c, "s2c") for c in request.clients if not down)
    if down and asked and asked.download_bytes:
        network.send_down({c: (c, "s2c") for c in request.clients}, down, asked.download_bytes)
    began_s = {(client, "s2c"): start_s for client in request.clients}
    took_s: dict[tuple[str, str], float] = {}
    while len(took_s) < 2 * len(request.clients):
        ended = network.advance(due[0][0] if due else math.inf)
        for client, direction in cast(list[tuple[str, str]], ended):
            took_s[client, direction] = network.now - began_s[client, direction]
            if direction == "s2c":
                heapq.heappush(due, (network.now + request.compute_s[client], client, "c2s"))
        while due and due[0][0] <= network.now:
            _, client, direction = heapq.heappop(due)
            began_s[client, direction] = network.now
            # Before a sum, a site only says that it is ready.
            nbytes = 1 if up and direction == "c2s" else sizes[direction]
            network.send((client, direction), client, direction, nbytes)
    if up and asked and asked.summand_bytes:
        for direction in Direction:  # the scales, and their receipt
            for client in request.clients:
                network.send(client, client, direction, 1)
            while network.advance(math.inf):
                pass
        network.send_up("sum", up, asked.summand_bytes)
        network.advance(math.inf)
    times = {
        c: (0.0 if down else took_s[c, "s2c"], 0.0 if up else took_s[c, "c2s"])
        for c in request.clients
    }
    relayed_s = (
        max(took_s[c, "s2c"] for c in request.clients) if down else 0.0,
        network.now - max(began_s[c, "c2s"] for c in request.clients) if up else 0.0,
    )
    network.report(ReportRequest(round=request.round, measurements=times, relayed_s=relayed_s))
    return plan


def mean_round_s(
    topology: str, protocol: str, scheduler: str, stagger: bool, rounds: int, compute_s: float = 7.1
) -> float:
    """The mean simulated time of a synchronous round."""
    layout, network = simulate(topology, protocol, scheduler)
    times_s = dict.fromkeys((host.name for host in layout.clients), compute_s)
    for number in range(rounds):
        play_round(network, request_for(layout, round=number, compute_s=times_s, stagger=stagger))
    return network.now / rounds


def quality(topology: str) -> list[float]:
    """The UDP bound, greedy's and tuned's times over it, their times under TCP, and that ratio."""
    bound = bound_s(topology)
    udp = [together_s(topology, "udp", name) / bound for name in ("greedy", "tuned")]
    greedy_s, tuned_s = (together_s(topology, "tcp", name) for name in ("greedy", "tuned"))
    return [bound, *udp, greedy_s, tuned_s, greedy_s / tuned_s]
