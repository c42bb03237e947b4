import math
from dataclasses import replace
from statistics import fmean

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from controller.config import ControllerConfig
from mininet_topos import traffic
from mininet_topos.config import NetworkConfig
from mininet_topos.events import LinkChange
from mininet_topos.links import Link
from mininet_topos.topology import Host, Layout, build
from netsim import network as netsim
from netsim.link import drop_share
from netsim.network import SimNetwork
from netsim.rounds import play_round, request_for
from sdn_protocol.client import ControllerError
from sdn_protocol.messages import ReportRequest

SIZE = 11_955_086  # 100 Mbit with its headers


@pytest.fixture
def triangle(monkeypatch):
    """Makes three linked switches, with the given steps of background from 1 to 2."""

    def make(
        protocol, *steps, start_s=0.0, scheduler="greedy", changes=(), catch_up=False, **settings
    ):
        graph = nx.complete_graph([1, 2, 3])
        links = list(graph.to_directed().edges)
        rates = {link: [*(steps if link == (1, 2) else [(0, 0)]), (math.inf, 0)] for link in links}
        monkeypatch.setattr(traffic, "schedule", lambda *_: {k: iter(v) for k, v in rates.items()})
        clients = Host("c1", "10.0.0.2", 2), Host("c2", "10.0.0.3", 1), Host("c3", "10.0.0.4", 2)
        layout = Layout(
            graph,
            dict.fromkeys(links, Link(100, 0)),
            dict.fromkeys(links, 0.0),
            Host("server", "10.0.0.1", 1),
            clients,
        )
        layout = replace(layout, changes=tuple(changes))
        config = NetworkConfig(
            background={"protocol": protocol, "catch_up": catch_up}, **{"unevenness": 0} | settings
        )
        return layout, SimNetwork(layout, config, ControllerConfig(scheduler=scheduler), 1, start_s)

    return make


def download_s(network, client="c1"):
    began = network.now
    network.send("key", client, "s2c", SIZE)
    assert network.advance(math.inf) == ["key"]
    return network.now - began


def seen(network):
    return next(link for link in network.snapshot().links if (link.src, link.dst) == (1, 2))


@pytest.mark.parametrize(("protocol", "seconds", "tcp_mbps"), [("tcp", 2, 80), ("udp", 5, 0)])
def test_background_slows_a_transfer_which_is_not_taken_for_background(
    triangle, protocol, seconds, tcp_mbps
):
    _, network = triangle(protocol, (0, 80))
    assert (network.now, seen(network).used_mbps) == (0, 80)
    assert download_s(network) == approx(seconds, abs=0.01)
    link = seen(network)
    assert (link.used_mbps, link.tcp_mbps, link.flows) == approx((80, tcp_mbps, 1), abs=0.01)


@pytest.mark.parametrize(("queues", "weight"), [(0.5, 0.5), (4.5, 0.75), (20, 1)])
def test_a_transfer_of_few_queues_wins_less_from_background_tcp(triangle, queues, weight):
    _, network = triangle("tcp", (0, 90), queue_packets=round(100 / queues / 0.012))
    assert download_s(network) == approx((1 + weight) / weight, abs=0.01)


def test_a_short_queue_drops_udp_only_while_transfers_fill_it(triangle):
    _, network = triangle("udp", (0, 90), queue_packets=10)
    assert download_s(network) == approx(100 / (10 + 7.2), abs=0.01)
    assert seen(network).used_mbps == approx(82.8, abs=0.1)
    network.advance(network.now + 5)
    assert seen(network).used_mbps == approx(90)


@given(st.floats(0, 98), st.integers(0, 500), st.integers(2, 10**6))
def test_udp_loses_what_tcp_windows_of_that_size_would_cause(udp_mbps, transfers, queue):
    drops = drop_share(100, udp_mbps, transfers, queue)
    tcp_packets = queue * (100 - udp_mbps * (1 - drops)) / 100
    assert drops == approx(min((1.6 * transfers / tcp_packets) ** 2, 0.08), rel=1e-6)


def test_chance_parts_transfers_on_one_link_but_not_the_end_of_the_last(triangle):
    layout, network = triangle("udp", (0, 0), scheduler="shortest", unevenness=0.3)
    firsts = []
    for number in range(200):
        network.estimate(request_for(layout, round=number))
        began = network.now
        for client in "c1", "c3":
            network.send(client, client, "s2c", SIZE)
        assert len(network.advance(math.inf)) == 1
        firsts.append(network.now - began)
        network.advance(math.inf)
        assert network.now - began == approx(2, abs=0.01)
    # The first ends at 1 + e ** -|x|, where x is normal with the deviation 0.3 * sqrt(2).
    assert fmean(firsts) == approx(1.735, abs=0.04)


def test_the_controller_learns_of_a_change_only_by_polling(triangle):
    _, network = triangle("udp", (0, 13), (50.5, 39))
    views = []
    for time_s in (50.9, 51, 52, 53, 54, 500):
        network.advance(time_s)
        views.append(seen(network).used_mbps)
    assert views == approx([13, 22, 34, 38, 39, 39])


def test_a_change_of_background_acts_on_a_transfer_under_way(triangle):
    _, network = triangle("udp", (0, 50), (1, 90))
    assert download_s(network) == approx(6, abs=0.02)


def test_new_transfers_take_the_installed_path_and_old_ones_keep_theirs(triangle):
    layout, network = triangle("udp", (0, 90))
    network.send("old", "c1", "s2c", SIZE)
    assert network.estimate(request_for(layout)).paths["c1"].s2c == (1, 3, 2)
    assert download_s(network) == approx(1, abs=0.01)
    assert (network.advance(math.inf), network.now) == (["old"], approx(10, abs=0.05))


def test_a_resumed_run_meets_the_background_of_its_time(triangle):
    _, network = triangle("udp", (0, 10), (30, 75), (2000, 10), start_s=1000.25)
    assert (network.now, seen(network).used_mbps) == (1000.25, 75)
    assert download_s(network) == approx(4, abs=0.01)


def test_local_empty_and_absent_transfers_all_end(triangle):
    _, network = triangle("udp", (0, 0))
    assert download_s(network, "c2") == approx(0.1, abs=0.01)
    network.send("empty", "c1", "c2s", 0)
    assert network.advance(math.inf) == ["empty"]
    assert network.advance(math.inf) == []


def test_a_refused_report_is_a_controller_error(triangle):
    _, network = triangle("udp", (0, 0))
    with pytest.raises(ControllerError, match="no path"):
        network.report(ReportRequest(round=1, measurements={"c1": (1, 1)}))


def history(seed, protocol):
    config = NetworkConfig(background={"protocol": protocol, "period_s": 20})
    layout = build(config, seed)
    network = SimNetwork(layout, config, ControllerConfig(), seed)
    compute_s = {host.name: 9.0 for host in layout.clients}
    numbers = []
    for number in range(4):
        play_round(network, request_for(layout, round=number, compute_s=compute_s, stagger=True))
        numbers += [network.now, *(link.used_mbps for link in network.snapshot().links)]
    return numbers


def test_the_same_seed_gives_the_same_run():
    assert history(1, "tcp") == history(1, "tcp") != history(2, "tcp")


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_skipping_quiet_links_changes_nothing(monkeypatch, protocol):
    skipping = history(1, protocol)
    monkeypatch.setattr(netsim, "SETTLING_POLLS", 500)
    assert history(1, protocol) == approx(skipping, abs=1e-4)


def both(at_s, a, b, mbps):
    return [LinkChange(at_s, (a, b), mbps), LinkChange(at_s, (b, a), mbps)]


def test_a_transfer_meets_a_new_capacity_at_once(triangle):
    _, network = triangle("none", (0, 0), changes=both(0.5, 1, 2, 10))
    network.advance(0.9)
    assert seen(network).capacity_mbps == 100  # Nothing has crossed it, and nobody has said.
    _, network = triangle("none", (0, 0), changes=both(0.5, 1, 2, 10))
    assert download_s(network) == approx(0.5 + 5, abs=0.05)


def test_a_transfer_on_a_failed_link_goes_on_by_the_mended_path(triangle):
    changes = [*both(0, 1, 3, 25), *both(0.5, 1, 2, 0), *both(9, 1, 2, 100)]
    layout, network = triangle("none", (0, 0), changes=changes)
    assert network.estimate(request_for(layout)).paths["c1"].s2c == (1, 2)
    assert download_s(network) == approx(0.5 + 2, abs=0.05)
    assert network.estimate(request_for(layout, round=2)).paths["c1"].s2c == (1, 3, 2)
    network.advance(9)
    assert len(network.snapshot().links) == 6


@pytest.mark.parametrize(("start_s", "end_s"), [(0, 20.5), (10, 21)])
def test_a_transfer_with_no_path_waits_for_one_also_after_a_resume(triangle, start_s, end_s):
    changes = [*both(0.5, 1, 2, 0), *both(0.5, 1, 3, 0), *both(20, 1, 3, 100)]
    _, network = triangle("none", (0, 0), start_s=start_s, changes=changes)
    assert start_s + download_s(network) == approx(end_s, abs=0.05)


def test_a_cancelled_transfer_leaves_the_link_to_the_others(triangle):
    _, network = triangle("none", (0, 0))
    for client in "c1", "c3":
        network.send(client, client, "s2c", SIZE)
    network.advance(1)
    network.cancel("c3")
    assert (network.advance(math.inf), network.now) == (["c1"], approx(1.5, abs=0.01))
    assert network.advance(math.inf) == []


@pytest.mark.parametrize(("catch_up", "mbps"), [(False, 80), (True, 100)])
def test_background_that_catches_up_fills_the_link_after_a_transfer(triangle, catch_up, mbps):
    _, network = triangle("tcp", (0, 80), catch_up=catch_up)
    for _ in range(3):  # It falls 180 Mbit behind, and makes that up at 20 Mbit/s.
        download_s(network)
    network.advance(network.now + 7)
    assert seen(network).used_mbps == approx(mbps, abs=1)
    network.advance(network.now + 20)
    assert seen(network).used_mbps == approx(80, abs=1)
