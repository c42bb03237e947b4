"""The controller's core on a simulated network whose capacities it is not told."""

import math

import networkx as nx
import pytest

from controller.config import ControllerConfig
from mininet_topos import topology
from mininet_topos.config import NetworkConfig
from mininet_topos.events import LinkChange
from mininet_topos.links import Link
from netsim.network import SimNetwork
from sdn_protocol.messages import EstimateRequest, ReportRequest

SIZE = 10**6


def play(net, layout, number, size=SIZE):
    """One round of downloads. Returns the estimate's reply and each client's time."""
    clients = {host.name: host.ip for host in layout.clients}
    request = EstimateRequest(
        round=number, model_bytes=size, server=layout.server.ip, clients=clients
    )
    reply, start_s, times_s = net.estimate(request), net.now, {}
    for client in clients:
        net.send(client, client, "s2c", size)
    while len(times_s) < len(clients):
        times_s |= dict.fromkeys(net.advance(math.inf), net.now - start_s)
    net.report(ReportRequest(round=number, measurements={c: (s, 0) for c, s in times_s.items()}))
    return reply, times_s


def triangle(changes=(), **controller):
    """Links of 10 Mbit/s, with the server on switch 1 and the client on switch 2."""
    graph = nx.complete_graph([1, 2, 3])
    links = dict.fromkeys(graph.to_directed().edges, Link(10, 2))
    server, client = topology.Host("server", "10.0.0.1", 1), topology.Host("a", "10.0.0.2", 2)
    layout = topology.Layout(
        graph, links, dict.fromkeys(links, 0.0), server, (client,), changes=changes
    )
    network = NetworkConfig(background={"protocol": "none"})
    return SimNetwork(layout, network, ControllerConfig(**controller), 1), layout


@pytest.mark.parametrize("scheduler", ["freecap", "greedy", "cpsat", "tuned"])
def test_a_link_that_slows_down_is_left_within_three_rounds(scheduler):
    net, layout = triangle((LinkChange(20, (1, 2), 2),), scheduler=scheduler, capacity_mbps=10)
    assert play(net, layout, 1)[0].paths["a"].s2c == (1, 2)
    net.advance(20.3)
    rounds = [play(net, layout, number) for number in range(2, 5)]
    assert rounds[0][1]["a"] > 4
    reply, times_s = rounds[-1]
    assert reply.paths["a"].s2c == (1, 3, 2)
    assert reply.estimates["a"][0] == pytest.approx(times_s["a"], rel=0.3)


def test_links_that_are_faster_than_configured_are_learnt():
    net, layout = triangle(capacity_mbps=1)
    play(net, layout, 1, 5 * SIZE)
    reply, times_s = play(net, layout, 2, 5 * SIZE)
    assert reply.estimates["a"][0] == pytest.approx(times_s["a"], rel=0.05)


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_right_capacities_stay_under_background_and_training(protocol):
    background = {"protocol": protocol}
    network = NetworkConfig(topology="gabriel/15/9", capacity_mbps=100, background=background)
    layout = topology.build(network, 1)
    net = SimNetwork(layout, network, ControllerConfig(capacity_mbps=100), 1)
    for number in range(5):
        play(net, layout, number, 17 * SIZE)
        assert {link.capacity_mbps for link in net.snapshot().links} == {100}
