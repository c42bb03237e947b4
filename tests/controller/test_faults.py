"""Failing links, switches and controllers, on the model."""

from functools import partial

import pytest

from controller import saved_state
from controller.config import ControllerConfig
from controller.openflow.messages import PROTOCOL, parser
from tests.controller.test_paths import assert_installed, load
from tests.support.switch_model import SQUARE, Network, square

A = {"a": "10.0.0.2"}


def is_path_rule(mod):
    return mod.match.get("ipv4_dst") == "10.0.0.2"


def test_a_path_is_repaired_at_the_switch_s_word_and_a_cut_off_client_is_named():
    net = square()
    via = net.estimate(A)["paths"]["a"]["s2c"][1]
    other = 6 - via
    net.set_ports(net.ends(via, 3), up=False)
    net.run(0.5)
    assert net.trace("server", "a") == [1, other, 3]
    assert any(is_path_rule(entry.mod) for entry in net.switches[other].entries.values())

    net.set_ports(net.ends(other, 3), up=False)
    assert net.estimate(round=2)["unreachable"] == ["a"]
    net.set_ports(net.ends(via, 3), up=True)
    reply = net.estimate(round=3)
    assert reply["unreachable"] == []
    assert_installed(net, reply)


def test_a_link_that_fails_one_way_in_silence_goes_after_a_few_probes_and_returns():
    net = square()
    via = net.estimate(A)["paths"]["a"]["s2c"][1]
    net.silent.add(net.ends(1, via)[1])
    net.run(2)
    assert len(net.links()) == 8
    net.run(2.5)
    assert net.trace("server", "a") == [1, 6 - via, 3]
    net.silent.clear()
    net.greet().run(1.5)
    assert len(net.links()) == 8


def test_a_full_link_that_loses_every_probe_is_lossy_and_not_dead():
    net = Network([(1, 2)], {"a": 1, "b": 2}).start().greet()
    a, b = net.hosts.values()
    net.drops_probes = True
    net.run(10, lambda: (net.trace("a", "b"), net.inject(b.end, b.data(a, size=66))))
    assert [link["loss"] for link in net.links().values()] == [1, 1]


def test_flapping_leaves_the_same_number_of_rules():
    net = square()
    net.estimate()
    count = len(net.rules())
    for pause_s in (0.05, 0.3, 1, 0, 0.1):
        for up in (False, True):
            net.set_ports(net.ends(1, 2), up)
            net.run(pause_s)
            net.greet()
    net.run(2)
    assert_installed(net, net.estimate(round=2))
    assert len(net.rules()) == count


@pytest.mark.parametrize("wiped", [False, True])
def test_a_switch_goes_and_comes_back(wiped):
    net = square()
    net.estimate()
    net.disconnect(2)
    reply = net.estimate(round=2)
    assert reply["unreachable"] == ["b"]
    assert_installed(net, reply)
    if wiped:
        net.switches[2].entries.clear()
    net.connect(2)
    reply = net.estimate(round=3)
    assert reply["unreachable"] == []
    assert_installed(net, reply)


def test_a_refused_rule_is_never_claimed():
    net = square()
    net.switches[3].refuses = is_path_rule
    reply = net.estimate()
    assert reply["unreachable"] == ["a"]
    assert reply["paths"].keys() == reply["estimates"].keys() == {"b", "c"}
    assert not any(is_path_rule(e.mod) for s in net.switches.values() for e in s.entries.values())
    assert net.trace("server", "a"), "ordinary forwarding still carries it"
    net.switches[3].refuses = lambda mod: False
    assert net.estimate(round=2)["unreachable"] == []


@pytest.mark.parametrize("fault", ["refuses", "is_hung"])
@pytest.mark.parametrize("faulty", [2, 4])
def test_a_path_goes_around_a_switch_that_does_not_take_its_rule(fault, faulty):
    net = square()
    setattr(net.switches[faulty], fault, is_path_rule)
    reply = net.estimate(A)
    assert reply["paths"]["a"]["s2c"] == [1, 6 - faulty, 3]
    assert_installed(net, reply)
    assert net.ask({"type": "report", "round": 1, "measurements": {"a": [1, 1]}})["ok"]


def test_a_hung_switch_delays_a_reply_by_a_bounded_time_and_is_never_claimed():
    net = square()
    net.switches[3].is_hung = True
    start = net.now
    reply = net.estimate()
    assert (reply["unreachable"], net.now - start < 2) == (["a"], True)
    assert_installed(net, reply)


def test_refused_ordinary_rules_are_named_and_tried_again(caplog):
    net = Network(SQUARE, {"server": 1, "a": 3}).start()
    net.switches[3].refuses = lambda mod: True
    net.greet()
    net.switches[3].refuses = lambda mod: False
    assert net.trace("server", "a") is None
    assert "switch 3 refused a rule: OFPFMFC_TABLE_FULL" in caplog.text
    net.run(6)
    assert net.trace("server", "a")


def test_rules_deleted_by_somebody_else_are_put_back():
    net = square()
    net.estimate()
    before = net.rules()
    net.delete(1, lambda entry: True)
    net.run(0.2)
    assert net.rules() == before


@pytest.mark.parametrize("count", [0, 2**63, 2**64 - 1])
def test_reset_or_absurd_counters_do_not_move_the_load(count):
    net = square()
    load(net, "b", "a", 40, protocol="udp")
    net.switches[3].received[net.ends(2, 3)[1][1]] = count
    for _ in range(4):
        load(net, "b", "a", 40, seconds=1, protocol="udp")
        assert net.links()[2, 3]["used_mbps"] == pytest.approx(40, rel=0.1)


def corrected(net):
    net.estimate(A)
    assert net.ask({"type": "report", "round": 1, "measurements": {"a": [7, 9]}}) == {"ok": True}
    return net.estimate(A, round=2)


def test_a_restart_touches_no_rule_and_keeps_the_factors():
    net = square()
    before = corrected(net)
    assert before["estimates"]["a"] == pytest.approx([7, 9], rel=0.05)
    net.run(1)
    net.kill()
    sent = net.flow_mods
    net.start(connect=[])
    for dpid in (3, 1, 4, 2):
        net.connect(dpid)
        net.run(1.5, lambda: assert_installed(net, before))
    assert net.flow_mods == sent
    assert net.ask({"type": "report", "round": 2, "measurements": {"a": [7, 9]}}) == {"ok": True}
    after = net.estimate(A, round=3, busy=["a"])
    assert after["paths"] == before["paths"]
    assert after["estimates"]["a"] == pytest.approx([7, 9], rel=0.05)


def test_a_restart_answers_within_ten_seconds_though_a_switch_stays_away():
    net = square()
    via = corrected(net)["paths"]["a"]["s2c"][1]
    net.kill()
    start = net.now
    net.start(connect=[1, 3, 6 - via], settle_s=0)
    reply = net.estimate(A, round=3, busy=["a"])
    assert net.now - start < 10
    assert reply["paths"]["a"]["s2c"] == [1, 6 - via, 3]
    assert_installed(net, reply)


def test_a_restart_does_not_wait_long_for_a_link_that_failed_meanwhile():
    net = square()
    via = corrected(net)["paths"]["a"]["s2c"][1]
    net.kill()
    net.set_ports(net.ends(1, via), up=False)
    start = net.now
    reply = net.start(settle_s=0).estimate(A, round=3, busy=["a"])
    assert net.now - start < 4
    assert reply["paths"]["a"]["s2c"] == [1, 6 - via, 3]
    assert_installed(net, reply)


def test_the_state_of_another_network_is_not_believed():
    old, new = square(), Network(SQUARE, {"server": 3, "a": 1})
    corrected(old)
    new.saved = old.saved
    start = new.now
    reply = new.start().estimate()
    assert new.now - start < 2
    assert reply["paths"]["a"]["s2c"][0] == 3
    assert max(reply["estimates"]["a"]) < 1


def test_a_restart_with_no_state_clears_old_rules():
    net = square()
    bare = net.rules()
    net.estimate()
    net.kill()
    net.saved = None
    assert net.start().greet().rules() == bare


def test_a_damaged_or_unwritable_state_file_stops_nothing(tmp_path, caplog):
    state = saved_state.SavedState.model_validate_json(square().saved)
    path = tmp_path / "new folder" / "state.json"
    saved_state.write(path, state)
    assert saved_state.read(path) == state
    path.write_text(path.read_text()[:-9])
    assert saved_state.read(path) is None
    saved_state.write(path / "below a file", state)
    assert "cannot save" in caplog.text


def test_each_endpoint_has_its_own_state_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    endpoints = ["tcp://127.0.0.1:5555", "tcp://127.0.0.1:5556", f"ipc://{tmp_path}/socket"]
    paths = {saved_state.location(ControllerConfig(listen=listen)) for listen in endpoints}
    assert len(paths) == 3
    assert all(path.is_relative_to(tmp_path) for path in paths)


def test_a_controller_that_outlives_its_network_believes_nothing_of_it_in_the_next():
    old = Network([], {"server": 1, "a": 2, "b": 3}).start().greet()
    for dpid in old.switches:
        old.disconnect(dpid)
    new = Network([(1, 2)], {"server": 2, "a": 1, "b": 1})  # its link has the old hosts' ports
    new.service, new.now = old.service, old.now
    for dpid in new.switches:
        new.connect(dpid)
    reply = new.estimate()
    assert {client: both["s2c"] for client, both in reply["paths"].items()} == {
        "a": [2, 1],
        "b": [2, 1],
    }
    assert_installed(new, reply)


@pytest.mark.parametrize("away_s", [2, 130])
@pytest.mark.parametrize("noticed", [True, False])
def test_switches_that_return_from_an_outage_one_by_one_keep_carrying_traffic(noticed, away_s):
    net = square()
    reply = net.estimate()
    for dpid, switch in net.switches.items():
        switch.is_hung = True
        if noticed:
            net.disconnect(dpid)
    net.run(away_s)

    def all_flows():
        assert all(net.trace("server", name) and net.trace(name, "server") for name in "abc")

    sent = net.flow_mods
    for dpid in (1, 2, 4, 3):
        net.switches[dpid].is_hung = False
        net.connect(dpid)
        net.run(2, all_flows)
    assert not net.service.fabric.frozen
    if noticed:
        assert net.flow_mods == sent
        assert_installed(net, reply)
    assert_installed(net, net.estimate(round=2, busy=["a", "b", "c"]))


def test_a_long_hang_of_the_controller_is_one_outage_and_an_estimate_waits_for_its_end():
    net = square()
    before = net.estimate()
    net.now += 200
    net.tell(1, parser.OFPEchoReply(PROTOCOL))  # it lay unread in the old connection
    net.pump()
    for dpid in net.switches:
        net.disconnect(dpid)
    start, away = net.now, [2, 4, 3]
    net.connect(1)

    def one_returns_each_second():
        assert_installed(net, before)
        if away and net.now - start > 4 - len(away):
            net.connect(away.pop())

    net.run = partial(net.run, each_step=one_returns_each_second)
    assert net.estimate(round=2, busy=["a", "b", "c"])["paths"] == before["paths"]
    assert net.now - start < 5


def test_an_outage_ends_within_ten_seconds_though_a_switch_stays_away():
    net = square()
    via = net.estimate(A)["paths"]["a"]["s2c"][1]
    for dpid in net.switches:
        net.disconnect(dpid)
    net.run(1)
    start = net.now
    for dpid in (1, 3, 6 - via):
        net.connect(dpid)
    reply = net.estimate(A, round=2, busy=["a"])
    assert (reply["paths"]["a"]["s2c"], net.now - start < 10) == ([1, 6 - via, 3], True)
    assert_installed(net, reply)


@pytest.mark.parametrize("away_s", [0, 10])
def test_switches_that_fail_apart_are_no_outage(away_s):
    net = square()
    via = net.estimate(A)["paths"]["a"]["s2c"][1]
    net.disconnect(via)
    net.run(0.5)
    assert net.trace("server", "a") == [1, 6 - via, 3]
    net.run(6)
    net.disconnect(6 - via)
    net.run(away_s)
    net.connect(6 - via)
    net.run(1.5)
    assert not net.service.fabric.frozen
    assert net.trace("server", "a") == [1, 6 - via, 3]
