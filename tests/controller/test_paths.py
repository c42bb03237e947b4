"""Estimates and reports, from the request's bytes to where packets come out."""

from concurrent.futures import Future
from functools import partial

import pytest

from controller import service
from controller.openflow.messages import PROTOCOL, parser
from sdn_protocol.messages import EstimateRequest
from tests.support.switch_model import SQUARE, Network, square


def load(net, src, dst, mbps, seconds=4, **kind):
    """Run a steady flow between two hosts."""
    data = net.hosts[src].data(net.hosts[dst], **kind)
    count = round(mbps * 1e6 / 8 / len(data) / 20)
    net.run(seconds, partial(net.inject, net.hosts[src].end, data, count))


def assert_installed(net, reply):
    for client, paths in reply["paths"].items():
        assert net.trace("server", client) == paths["s2c"]
        assert net.trace(client, "server") == paths["c2s"]


def test_an_estimate_finds_silent_hosts_and_installs_both_paths():
    net = Network(SQUARE, {"server": 1, "a": 3, "twin": 3, "near": 1}).start()
    reply = net.estimate()
    assert reply["unreachable"] == []
    assert reply["paths"]["near"] == {"s2c": [1], "c2s": [1]}
    assert reply["paths"]["a"] != reply["paths"]["twin"]
    assert_installed(net, reply)


def test_clients_that_share_an_address_share_their_paths():
    net = square()
    reply = net.estimate({"a": "10.0.0.2", "again": "10.0.0.2", "self": "10.0.0.1"})
    assert reply["unreachable"] == []
    assert reply["paths"]["a"] == reply["paths"]["again"]
    assert net.trace("server", "a") == reply["paths"]["a"]["s2c"]
    assert net.ask({"type": "report", "round": 1, "measurements": {"again": [1, 1]}})["ok"]


def test_an_absent_host_is_unreachable_and_is_waited_for_only_once():
    net = square()
    waits = []
    for _ in range(2):
        start = net.now
        assert net.estimate({"a": "10.0.0.2", "ghost": "10.0.0.99"})["unreachable"] == ["ghost"]
        waits.append(net.now - start)
    assert waits[1] < 0.2 < waits[0] < 2


def test_paths_avoid_load_in_each_direction_apart_and_change_without_losing_a_packet():
    net = square()
    traces = []
    for number, (via, other) in enumerate([("b", 4), ("c", 2), ("b", 4)]):
        load(net, via, "a", 90, protocol="udp")
        net.after_flow_mod = lambda: traces.append(net.trace("server", "a"))
        reply = net.estimate({"a": "10.0.0.2"}, round=number)
        net.after_flow_mod = lambda: None
        assert reply["paths"]["a"]["s2c"] == [1, other, 3]
        assert_installed(net, reply)
    assert {tuple(trace or ()) for trace in traces} == {(1, 2, 3), (1, 4, 3)}


def test_a_busy_client_keeps_its_path():
    net = square()
    first = net.estimate({"a": "10.0.0.2"})["paths"]
    load(net, {2: "b", 4: "c"}[first["a"]["s2c"][1]], "a", 90, protocol="udp")
    reply = net.estimate({"a": "10.0.0.2"}, round=2, busy=["a"])
    assert reply["paths"] == first
    assert_installed(net, reply)


def test_an_unchanged_plan_sends_no_rule():
    net = square()
    net.estimate()
    sent = net.flow_mods
    net.estimate(round=2)
    net.run(5)
    assert net.flow_mods == sent


def test_rules_and_clients_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(service, "CLIENT_LIFE_S", 10)
    net = square()
    bare = net.rules()
    for number in range(60):
        net.estimate({f"client{number}": f"10.0.0.{2 + number % 3}"}, round=number)
        net.run(0.5)
        assert len(net.rules()) <= len(bare) + 2 * (3 + 4 + 4)
        assert len(net.service.clients) <= 22
    net.run(11)
    assert net.rules() == bare
    assert "client" not in net.saved.replace('"clients"', "")


def test_the_switches_are_served_during_a_long_solve():
    net = Network(SQUARE, {"server": 1, "a": 3})
    held = []

    def offload(work):
        held.append((work, Future()))
        return held[-1][1]

    def release():
        while held:
            work, future = held.pop()
            future.set_result(work())
            net.pump()

    net.offload = offload
    net.start().greet().run(1, release)
    replies = []
    clients = {"a": "10.0.0.2"}
    request = EstimateRequest(round=1, model_bytes=9, server="10.0.0.1", clients=clients)
    net.service.submit(request.model_dump_json().encode(), replies.append)
    net.run(5)
    net.set_ports(net.ends(1, 2), up=False)
    net.run(0.1)
    assert (replies, len(net.links()), net.trace("server", "a")) == ([], 6, [1, 4, 3])
    net.run(1, release)
    assert all(2 not in paths.s2c for paths in replies[0].paths.values())


def test_load_is_split_into_training_tcp_and_the_rest_and_flows_are_counted():
    net = Network([(1, 2)], {"server": 1, "a": 2, "x": 1, "y": 2}).start().greet()
    net.estimate({"a": "10.0.0.2"})
    server, a, x, y = net.hosts.values()

    def send():
        net.inject(server.end, server.data(a), 50)  # 8 Mbit/s
        for port in range(3):
            net.inject(x.end, x.data(y, port=port), 25)
        net.inject(x.end, x.data(y, protocol="udp"), 125)
        net.inject(y.end, y.data(x, size=66), 40)

    net.run(8, send)
    there, back = net.links()[1, 2], net.links()[2, 1]
    assert (round(there["used_mbps"]), round(there["tcp_mbps"]), there["flows"]) == (32, 12, 4)
    assert back["flows"] == 0, "acknowledgements are no flow"

    before = net.packet_ins
    net.run(5, send)
    assert net.packet_ins - before == 2 * (5 + 1), "a steady network sends nothing but its probes"
    rules = len(net.rules())
    net.run(12)
    assert (net.links()[1, 2]["flows"], len(net.rules())) == (0, rules - 4)


def test_latency_leaves_out_the_control_channels_and_passing_queues():
    net = Network([(1, 2)], {})
    one_way_s, stall_s = {1: 0.010, 2: 0.030}, 0.0

    def delay_s(dpid, message):
        if isinstance(message, parser.OFPEchoReply):
            return 2 * one_way_s[dpid]
        if isinstance(message, parser.OFPPacketIn):
            return sum(one_way_s.values()) + {1: 0.007, 2: 0.005}[dpid] + stall_s
        return 0.0

    net.delay_s = delay_s
    net.start(settle_s=10)
    stall_s = 0.2
    net.run(5)
    assert [round(link["latency_ms"], 3) for link in net.links().values()] == [5, 7]
    net.run(6)
    assert [round(link["latency_ms"], 3) for link in net.links().values()] == [205, 207]


def test_a_change_in_the_network_leaves_the_steps_of_an_install_alone():
    net = square()
    fabric, pair = net.service.fabric, ("10.0.0.1", "10.0.0.2")
    via = net.estimate({"a": pair[1]})["paths"]["a"]["s2c"][1]
    for number, step in enumerate((fabric.prepare_paths, fabric.switch_paths)):
        step({pair: (1, 6 - via, 3)})
        net.pump()
        before = net.rules()
        fabric.hosts.hear(f"02:00:00:00:09:0{number}", None, net.hosts["b"].end, net.now)
        fabric.refresh(net.now)
        net.pump()
        assert net.rules() > before


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_notice_of_a_deleted_rule_during_an_install_costs_no_client(is_gone):
    net = square()
    told = set()

    def notify_once_of_each_path_rule():
        for dpid, switch in net.switches.items():
            for slot, entry in list(switch.entries.items()):
                if "ipv4_dst" in entry.mod.match and (dpid, slot) not in told:
                    told.add((dpid, slot))
                    net.tell(dpid, parser.OFPFlowRemoved(PROTOCOL, cookie=entry.mod.cookie))
                    if is_gone:
                        del switch.entries[slot]

    net.after_flow_mod = notify_once_of_each_path_rule
    reply = net.estimate()
    assert (reply["unreachable"], net.service.fabric.counts["paths_failed"]) == ([], 0)
    assert_installed(net, reply)


def test_a_round_of_many_hours_keeps_its_paths():
    net = square()
    net.estimate()
    before = net.rules()
    net.now += 20 * 3600
    net.run(3)
    assert net.rules() == before
    assert net.ask({"type": "report", "round": 1, "measurements": {"a": [1, 1]}})["ok"]
