"""Capacity, MTU and a switch's features, on the model of the flow tables."""

import random

import pytest

from controller.openflow import packets, rules
from controller.openflow.messages import ofp, parser
from tests.controller.test_paths import assert_installed, load
from tests.support.switch_model import SQUARE, Network, square

A = {"a": "10.0.0.2"}
TRIANGLE = [(1, 2), (1, 3), (3, 2)]


def triangle(**config):
    """A direct link from the server to `a`, and a way round."""
    return Network(TRIANGLE, {"server": 1, "a": 2}, **config)


def delay_probes(net, end, delay_s):
    """Hold up the probes that arrive at a port."""

    def delayed(dpid, message):
        is_probe = isinstance(message, parser.OFPPacketIn)
        return delay_s() if is_probe and (dpid, message.match["in_port"]) == end else 0.0

    net.delay_s = delayed


@pytest.mark.parametrize("scheduler", ["greedy", "tuned"])
def test_a_link_that_queues_below_its_capacity_is_left_and_its_time_is_not_learnt(scheduler):
    net = triangle(capacity_mbps=10, scheduler=scheduler).start().greet()
    net.run(2)
    first = net.estimate()
    assert first["paths"]["a"]["s2c"] == [1, 2]
    delay_probes(net, net.ends(1, 2)[1], lambda: 0.1)
    load(net, "server", "a", 2, seconds=4.2, size=1250)
    slow_s = 5 * first["estimates"]["a"][0]
    net.ask({"type": "report", "round": 1, "measurements": {"a": [slow_s, 0]}})
    second = net.estimate(round=2)
    assert second["paths"]["a"] == {"s2c": [1, 3, 2], "c2s": [2, 1]}
    assert second["estimates"]["a"][0] < slow_s / 2
    assert net.links()[1, 2]["capacity_mbps"] == pytest.approx(2, rel=0.06)


def test_short_transfers_that_each_poll_happens_to_meet_do_not_lower_the_capacity():
    for phase in range(0, 20, 4):
        net = triangle(capacity_mbps=10).start().greet()
        net.run(2 + phase / 20)
        net.estimate()
        for _ in range(6):
            delay_probes(net, net.ends(1, 2)[1], lambda: 0.1)
            load(net, "server", "a", 10, seconds=0.5)
            delay_probes(net, None, None)
            net.run(0.5)
        assert net.links()[1, 2]["capacity_mbps"] == 10


@pytest.mark.parametrize(("mbps", "delay_s"), [(5, 0.008), (0.5, 0.025)])
def test_jitter_and_the_wait_behind_a_packet_are_no_queue(mbps, delay_s):
    net = square(capacity_mbps=2 * mbps)
    net.run(2)
    net.estimate()
    delay_probes(net, net.ends(1, 2)[1], lambda: delay_s)
    load(net, "server", "b", mbps, seconds=8)
    assert net.links()[1, 2]["capacity_mbps"] == 2 * mbps


def test_a_link_that_carries_more_than_its_capacity_gets_more():
    net = square(capacity_mbps=1)
    load(net, "b", "a", 80, seconds=5)
    assert net.links()[2, 3]["capacity_mbps"] == pytest.approx(80, rel=0.06)


@pytest.mark.parametrize("since", ["start", "later"])
def test_a_link_with_a_smaller_mtu_is_named_and_routed_round_until_it_is_mended(since, caplog):
    net = triangle()
    if since == "later":
        net.start().estimate()
    net.mtus[net.ends(1, 2)[1]] = 1400
    if since == "start":
        net.start().estimate()
    net.run(10)
    server, a = net.hosts.values()
    assert net.inject(server.end, server.data(a, size=1480)) == [("a", (1, 3, 2))]
    warning = "from switch 1 to 2 carries packets of 1400 bytes but not of 1500: routing round it"
    assert caplog.text.count(warning) == 1
    assert_installed(net, net.estimate(round=2))
    net.mtus.clear()
    net.run(61)
    assert net.estimate(round=3)["paths"]["a"]["s2c"] == [1, 2]


@pytest.mark.parametrize("first", [0, 1])
def test_each_direction_of_a_small_link_is_named_though_the_other_was_found_first(first, caplog):
    net = triangle().start()
    for end in net.ends(1, 2)[first], net.ends(1, 2)[1 - first]:
        net.mtus[end] = 1400
        net.run(10)
        assert (1, 2) not in net.links()
    for way in ("1 to 2", "2 to 1"):
        assert caplog.text.count(f"{way} carries packets of 1400 bytes") == 1


def test_a_small_link_with_no_way_round_stays_in_use_and_the_remedy_is_named(caplog):
    net = Network([(1, 2)], {"server": 1, "a": 2})
    net.mtus = dict.fromkeys(net.cables, 1450)
    assert net.start(settle_s=6).estimate()["unreachable"] == []
    assert "the hosts need an MTU of 1450 or less" in caplog.text


@pytest.mark.parametrize(
    ("others", "direct", "config", "path"),
    [
        (9000, 1500, {}, [1, 3, 2]),
        (9000, 1500, {"mtu": 1500}, [1, 2]),
        (1500, 9000, {}, [1, 2]),
        (1500, 1420, {"mtu": 1420}, [1, 2]),
        (1450, 1450, {}, [1, 2]),
    ],
)
def test_the_hosts_mtu_is_that_of_most_links_unless_it_is_set(others, direct, config, path):
    net = triangle(**config)
    net.mtus = dict.fromkeys(net.cables, others) | dict.fromkeys(net.ends(1, 2), direct)
    assert net.start(settle_s=6).estimate()["paths"]["a"]["s2c"] == path


def test_random_loss_is_not_taken_for_a_smaller_mtu(caplog):
    net, rng = triangle(), random.Random(1)
    arrive = net._arrive
    net._arrive = lambda *args: iter(()) if rng.random() < 0.15 else arrive(*args)
    net.start(settle_s=200)
    assert "carries packets" not in caplog.text


def test_a_host_on_a_bridges_own_port_is_learnt():
    net = Network(SQUARE, {"server": 1, "a": 3})
    for host in net.hosts.values():
        dpid = host.end[0]
        net.switches[dpid].ports[ofp.OFPP_LOCAL] = True
        host.end, host.mac = (dpid, ofp.OFPP_LOCAL), net._port(dpid, ofp.OFPP_LOCAL).hw_addr
    reply = net.start().estimate()
    assert reply["unreachable"] == []
    assert_installed(net, reply)


def test_no_background_packet_reaches_the_controller_and_a_link_lists_few_flows():
    net = Network([(1, 2)], {"x": 1, "y": 2}).start().greet()
    x, y = net.hosts.values()
    bare, seen = len(net.rules()), []
    net.delay_s = lambda _, message: seen.append(getattr(message, "data", None)) or 0.0
    frames = [x.data(y, port=port) for port in range(1, 100)]
    for _ in range(6):
        net.run(0.5)
        for data in frames:
            net.inject(x.end, data, 60)
        assert len(net.rules()) - bare <= 2 * rules.MAX_FLOWS_PER_LINK + 2
    assert all(packets.probe_token(data) for data in seen if data)
    assert net.links()[1, 2]["flows"] == rules.MAX_FLOWS_PER_LINK + 1


@pytest.mark.parametrize(
    ("refuses", "named"),
    [
        (lambda mod: mod.table_id > 3, "five flow tables"),
        (lambda mod: "metadata" in mod.match, "matching on metadata"),
        (lambda mod: "NXActionUnknown" in str(mod), "Open vSwitch's learn action"),
    ],
)
def test_a_switch_is_named_with_what_it_lacks_when_it_connects(refuses, named, caplog):
    net = Network(SQUARE, {})
    net.switches[3].refuses = refuses
    net.start(settle_s=0)
    (lack,) = (line for line in caplog.messages if " lacks " in line)
    assert lack.startswith(f"switch 3 lacks {named}")
    assert not any(entry.mod.priority == 99 for entry in net.switches[1].entries.values())


def test_a_tunnel_that_works_one_way_is_named_and_no_host_is_learnt_through_it(caplog):
    net = Network([(2, 1), (1, 3), (3, 2)], {"server": 1, "a": 2})
    for end in net.cables:
        net.port_names[end] = b"hfvx"
    net.silent.add(net.ends(1, 2)[1])
    net.start(settle_s=2)
    net.inject(net.ends(2, 1)[1], net.hosts["a"].arp("10.9.9.9"))
    assert net.estimate()["paths"]["a"]["s2c"] == [1, 3, 2]
    net.run(10)
    assert caplog.text.count("does not work both ways") == 2
