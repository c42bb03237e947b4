"""Downloads and sums on trees, in the simulated network."""

import math
from dataclasses import replace
from itertools import pairwise

import networkx as nx
import pytest
from pytest import approx

from controller.config import ControllerConfig
from mininet_topos.config import NetworkConfig
from mininet_topos.events import LinkChange
from mininet_topos.links import Link
from mininet_topos.topology import Host, Layout
from netsim.network import SimNetwork
from sdn_protocol.messages import Tree

SIZE = 11_955_086  # 100 Mbit with its headers: one second on a link
NAMES = ["a", "b", "c", "d"]
KEYS = {name: name for name in NAMES}


def chain(names, share=1.0):
    return Tree(share=share, parents={c: p for p, c in pairwise([None, *names])})


def ring(latency_ms=0, slow=(), changes=()):
    """The server and four clients in a ring. `slow` links have a quarter of the capacity."""
    graph = nx.cycle_graph(range(1, 6))
    ends = list(graph.to_directed().edges)
    layout = Layout(
        graph,
        {link: Link(25 if link in slow else 100, latency_ms) for link in ends},
        dict.fromkeys(ends, 0.0),
        Host("server", "10.0.0.1", 1),
        tuple(Host(name, f"10.0.0.{n}", n) for n, name in enumerate(NAMES, 2)),
    )
    config = NetworkConfig(background={"protocol": "none"}, unevenness=0)
    return SimNetwork(replace(layout, changes=tuple(changes)), config, ControllerConfig(), 1)


def ends_s(network):
    times_s = {}
    while ended := network.advance(math.inf):
        assert times_s.keys().isdisjoint(ended)
        times_s |= dict.fromkeys(ended, network.now)
    return times_s


def test_a_chain_takes_one_copys_time_and_a_delay_for_each_hop():
    network = ring(latency_ms=5)
    network.send_down(KEYS, [chain(NAMES)], SIZE)
    times_s = ends_s(network)
    piece_s = 0.005 + 0.002 + 0.00274
    assert [b - a for a, b in pairwise(times_s.values())] == approx([piece_s] * 3, rel=0.01)
    assert times_s["a"] == approx(1.05, abs=0.02)
    assert network.fallbacks == 0


@pytest.mark.parametrize(("size", "piece"), [(10**5, 4096), (10**6, 15_625), (10**8, 97_656)])
def test_a_hop_adds_the_time_of_a_piece_that_fits_the_transfer(size, piece):
    network = ring()
    network.send_down(KEYS, [chain(NAMES)], size)
    times_s = ends_s(network)
    assert times_s["d"] - times_s["c"] == approx(0.002 + piece / SIZE, rel=0.01)


def test_a_sum_starts_when_its_order_has_reached_the_farthest_site():
    network = ring(latency_ms=100)
    network.send_up("sum", [Tree(share=1, parents={"b": None})], 1)
    assert ends_s(network) == approx({"sum": 0.2 + 0.2}, abs=0.01)


def test_nobody_below_a_slow_hop_is_done_before_it():
    network = ring(slow=[(2, 3)])
    network.send_down(KEYS, [chain(NAMES)], SIZE)
    assert ends_s(network) == approx({"a": 1, "b": 4, "c": 4, "d": 4}, abs=0.03)


def test_two_trees_halve_the_time_and_a_sum_runs_beside_a_download():
    network, trees = ring(), [chain(NAMES, 0.5), chain(NAMES[::-1], 0.5)]
    network.send_down(KEYS, trees, SIZE)
    assert ends_s(network) == approx(dict.fromkeys(NAMES, 0.5), abs=0.03)
    network = ring()
    network.send_down(KEYS, [chain(NAMES)], SIZE)
    network.send_up("sum", [chain(NAMES)], SIZE)
    assert ends_s(network) == approx(dict.fromkeys([*NAMES, "sum"], 1), abs=0.03)


def test_a_sum_waits_for_its_slowest_hop_and_can_be_given_up():
    network = ring(slow=[(5, 4)])
    network.send_up("sum", [chain(NAMES)], SIZE)
    assert ends_s(network) == approx({"sum": 4}, abs=0.03)
    network.send_up("again", [chain(NAMES)], SIZE)
    network.cancel("again")
    network.send("alone", "a", "c2s", SIZE)
    assert ends_s(network) == approx({"alone": 5}, abs=0.04)


@pytest.mark.parametrize(
    ("lost", "expected_s", "fallbacks"),
    [("d", {"a": 1, "b": 1, "c": 1}, 0), ("a", {"b": 1, "c": 1.5, "d": 1.5}, 1)],
)
def test_the_rest_goes_direct_if_a_lost_client_fed_others(lost, expected_s, fallbacks):
    network = ring()
    network.send_down(KEYS, [chain(NAMES)], SIZE)
    assert network.advance(0.5) == []
    network.cancel(lost)
    assert ends_s(network) == approx(expected_s, abs=0.03)
    assert network.fallbacks == fallbacks


def test_the_rest_goes_direct_when_patience_ends():
    cut = [LinkChange(0.5, link, 0) for link in ((1, 2), (2, 1), (2, 3), (3, 2))]
    network = ring(changes=cut)
    network.send_down(KEYS, [chain(NAMES)], SIZE, patience_s=3)
    assert ends_s(network) == approx(dict.fromkeys("bcd", 4.5), abs=0.03)
