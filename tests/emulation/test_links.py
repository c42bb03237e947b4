"""Rates on real links: shaping, isolation, background traffic and the CPU's limit."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mininet_topos.background import Background
from mininet_topos.cpu import RATE_WINDOW_S, CpuWatch
from mininet_topos.linux import run
from mininet_topos.sandbox import wait_for
from tests.support.emulation import bridge, host_socket, isolated, measures_rates, network, transfer

pytestmark = pytest.mark.emulation

STEADY = {"law": "uniform", "spread": 0, "min_share": 0}


def rates_mbps(net, during):
    before, start = net.sent_bytes(), time.monotonic()
    during()
    after, seconds = net.sent_bytes(), time.monotonic() - start
    return {f"{a}{b}": (after[a, b] - before[a, b]) * 8e-6 / seconds for a, b in after}


def side_by_side(function, cases):
    """Each case's result, from networks of their own that run at the same time."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda case: isolated(function, *case), cases))


def beside_a_flood():
    hosts = {"a": 1, "b": 2, "flood": 3, "sink": 4}
    net = network([(1, 2), (2, 3), (3, 4, 0.5)], hosts, queue_packets=1000)
    bridge(net)
    transfer(net, "flood", "sink", 1)
    transfer(net, "a", "b", 1)

    def flood():
        sender = host_socket(net, "flood", socket.SOCK_DGRAM)
        while True:
            for _ in range(20):
                sender.sendto(bytes(1400), (net.mininet["sink"].IP(), 9))
            time.sleep(0.01)

    threading.Thread(target=flood, daemon=True).start()
    time.sleep(0.5)
    return rates_mbps(net, lambda: transfer(net, "a", "b", 2_000_000))


@measures_rates
def test_a_flooded_link_slows_no_other_even_with_two_networks_starting_at_once():
    for rates in side_by_side(beside_a_flood, [(), ()]):
        assert 6 < rates["12"] < 10.3
        assert rates["34"] == pytest.approx(0.5, rel=0.2)


def steps_up(mean, config, rng):
    yield from [(0, mean), (100, 2 * mean), (1e9, 0)]


def scheduled(protocol):
    background = {"protocol": protocol, "law": f"{__name__}:steps_up", "min_share": 0}
    net = network([(1, 2)], {"a": 1}, load={(1, 2): 3, (2, 1): 1}, background=background)
    flows = Background(net, seed=1)
    time.sleep(0.3)
    assert not flows.flowing()
    bridge(net)
    wait_for(flows.flowing, "the flows")
    time.sleep(0.7)
    first = rates_mbps(net, lambda: time.sleep(1.5))
    flows.begin(at_s=99.8)
    time.sleep(0.6)
    return first, rates_mbps(net, lambda: time.sleep(1.5))


@measures_rates
def test_tcp_and_udp_background_follow_their_schedule_in_each_direction():
    first, second = ({"12": 3 * n, "21": n} for n in (1, 2))
    expected = [pytest.approx(rates, rel=0.25) for rates in (first, second)]
    assert side_by_side(scheduled, [("tcp",), ("udp",)]) == [expected] * 2


def held_back(catch_up):
    background = {"protocol": "tcp", "catch_up": catch_up, **STEADY}
    net = network([(1, 2)], {"a": 1}, load={(1, 2): 4, (2, 1): 0}, background=background)
    bridge(net)
    wait_for(Background(net, seed=1).flowing, "the flows")
    time.sleep(0.5)
    net.set_capacities({(1, 2): 1})
    held = rates_mbps(net, lambda: time.sleep(3))
    net.set_capacities({(1, 2): 100})
    time.sleep(0.1)  # The link's queue empties.
    return held["12"], rates_mbps(net, lambda: time.sleep(2))["12"]


@measures_rates
def test_tcp_background_catches_up_only_if_asked_to():
    held, (plain, catching_up) = zip(*side_by_side(held_back, [(False,), (True,)]), strict=True)
    assert max(held) < 1.2
    assert 2 < plain < 4.5
    assert 5.5 < catching_up < 9  # Making up for all of it takes 8.


def queue_lengths():
    net = network(
        [(1, 2, 1)], {"a": 1}, load={(1, 2): 0.6}, background={"protocol": "tcp", **STEADY}
    )
    bridge(net)
    wait_for(Background(net, seed=1).flowing, "the flows")
    time.sleep(1.5)
    lengths = []
    for _ in range(40):
        shaper = json.loads(run("tc", "-s", "-j", "qdisc", "show", "dev", net.interface(1, 2)))[0]
        lengths.append(shaper["qlen"])
        time.sleep(0.03)
    return lengths


@measures_rates
def test_tcp_background_builds_no_queue_on_a_link_that_it_does_not_fill():
    assert sum(length > 1 for length in isolated(queue_lengths)) <= 4


def short_of_its_rate():
    net = network([(1, 2)], {"a": 1}, load={(1, 2): 4}, background={"protocol": "udp", **STEADY})
    bridge(net)
    flows = Background(net, seed=1)
    wait_for(flows.flowing, "the flows")

    def verdict():
        watch = CpuWatch(net, flows)
        time.sleep(RATE_WINDOW_S)
        return watch.falls_short()

    net.set_capacities({(1, 2): 2})
    held_by_the_link = verdict()
    net.capacities[1, 2] = 10  # The link now seems to have room that the switch does not fill.
    return held_by_the_link, verdict()


@measures_rates
def test_background_is_short_only_where_its_link_has_room():
    assert isolated(short_of_its_rate) == [False, True]


def algorithms():
    net = network([(1, 2)], {"a": 1, "b": 2})
    bridge(net)
    listener, caller = host_socket(net, "a"), host_socket(net, "b")
    listener.bind(("10.0.0.1", 0))
    listener.listen()
    caller.connect(listener.getsockname())
    ends = caller, listener.accept()[0]
    return [end.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 5).decode() for end in ends]


def test_both_ends_of_a_connection_use_cubic():
    assert isolated(algorithms) == ["cubic", "cubic"]


def watched(capacity_mbps, size):
    net = network([(1, 2), (2, 3)], {"a": 1, "b": 3}, capacity_mbps)
    bridge(net)
    transfer(net, "a", "b", 1)
    watch = CpuWatch(net, Background(net, seed=1))
    with ThreadPoolExecutor() as pool:
        sending = [pool.submit(transfer, net, "a", "b", size) for _ in range(4)]
        while not all(one.done() for one in sending):
            verdict = watch.sample()
            time.sleep(0.02)
    return net.ovs.datapath, verdict.behind_share, verdict.bound


@measures_rates
def test_a_run_can_tell_when_the_switch_and_not_the_link_is_the_limit():
    assert isolated(watched, 10, 400_000)[1] < 0.2
    datapath, _, bound = isolated(watched, 100_000, 20_000_000)
    assert bound or datapath == "kernel"  # The kernel's is judged by its background.
