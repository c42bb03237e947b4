import json
import logging
import math
import subprocess
import sys

import pytest
from pytest import approx

from controller.core import planner as planner_module
from controller.core.schedulers.base import Assignment, Route
from hybridflow_utils.errors import InputError
from sdn_protocol.messages import Paths
from tests.support.planning import DIAMOND, address, plan, planner, report, request, snapshot

LINK = snapshot([(1, 2)])


def test_unknown_and_cut_off_hosts_are_unreachable():
    reply = plan(planner(), snapshot([(1, 2), (3, 4)]), {"a": 2, "island": 3, "unknown": 99})
    assert (list(reply.paths), reply.unreachable) == (["a"], ["island", "unknown"])
    assert plan(planner(), LINK, {"a": 2}, server="10.9.9.9").unreachable == ["a"]


def test_only_what_is_committed_counts():
    core = planner()
    before = core.state()
    reply = core.estimate(LINK, request({"a": 2, "b": 2}))
    assert core.state() == before
    core.commit(reply.model_copy(update={"paths": {"a": reply.paths["a"]}}))
    assert list(core.state()["plans"]) == ["a"]


@pytest.mark.parametrize(
    "bad",
    [
        {"round": 5, "a": (9, 9), "stranger": (1, 1)},
        {"round": 4, "a": (9, 9)},
        {"round": 5, "a": (9, 9), "sizes": {"b": (1, 1)}},
    ],
)
def test_a_bad_report_changes_nothing(bad):
    core = planner()
    plan(core, LINK, {"a": 2}, round=5)
    before = core.state()
    with pytest.raises(InputError):
        report(core, **bad)
    assert core.state() == before


def test_a_late_measurement_belongs_to_the_round_that_dispatched_it():
    core = planner()
    plan(core, LINK, {"a": 2})
    plan(core, snapshot([(1, 2)], used_mbps=90), {"a": 2}, round=2)
    report(core, 1, a=(0.8, 1.2))
    assert plan(core, LINK, {"a": 2}, round=3).estimates["a"] == approx((0.8, 1.2))


def test_a_measurement_older_than_the_kept_plans_is_passed_over():
    core = planner()
    for number in range(10):
        plan(core, LINK, {"a": 2}, round=number)
    report(core, 1, a=(9, 9))
    assert core.state()["factors"] == []


def taught(scheduler, slowdowns):
    """Each client's factor after a restart, when its times were these multiples of the raw ones."""
    star, switches = snapshot([(1, n) for n in range(2, 8)]), {str(n): n for n in range(2, 8)}
    core, restarted = planner(scheduler), planner(scheduler)
    raw_s = plan(planner(scheduler), star, switches).estimates["2"][0]
    for number, own in enumerate(slowdowns):
        plan(core, star, switches, round=number)
        report(core, number, **{c: (raw_s * x, 0) for c, x in zip(switches, own, strict=True)})
    restarted.restore(json.loads(json.dumps(core.state())))
    return [s2c_s / raw_s for s2c_s, _ in plan(restarted, star, switches).estimates.values()]


def test_tuned_follows_a_slow_client_and_not_chance_while_the_papers_factors_follow_both():
    slowdowns = [[1.1, 1.3, 1.1, 1.3, 1.2, 6], [1.3, 1.1, 1.3, 1.1, 1.2, 6]] * 3
    *usual, slow = taught("tuned", slowdowns)
    assert usual == approx([1.2] * 5, abs=0.02) and len(set(usual)) == 1
    assert slow == approx(6, rel=0.05)
    assert taught("greedy", slowdowns) == approx([1.23, 1.17, 1.23, 1.17, 1.2, 6], abs=0.01)


def test_tuned_follows_small_differences_that_repeat():
    steady = [1.0, 1.1, 1.2, 1.3, 1.4, 1.5]
    assert taught("tuned", [steady] * 3) == approx(steady)


def test_reported_sizes_scale_the_raw_time():
    core = planner()
    plan(core, LINK, {"a": 2})
    report(core, 1, a=(0.8, 0.1), sizes={"a": (25_000_000, 3_125_000)})
    assert plan(core, LINK, {"a": 2}, round=2).estimates["a"] == approx((0.4, 0.4))


@pytest.mark.parametrize("scheduler", ["greedy", "cpsat", "tuned"])
def test_a_busy_client_keeps_its_paths_and_others_go_round_it(scheduler):
    core = planner(scheduler)
    first = plan(core, snapshot(DIAMOND[:2]), {"a": 4})
    second = plan(core, snapshot(DIAMOND), {"a": 4, "b": 4}, round=2, busy=["a"])
    assert (second.paths["a"], second.estimates["a"]) == (first.paths["a"], first.estimates["a"])
    assert second.paths["b"] == Paths(s2c=(1, 3, 4), c2s=(4, 3, 1))


def test_a_busy_clients_estimate_is_for_the_sizes_asked_about():
    core, links = planner(), snapshot(DIAMOND)
    down_s, up_s = plan(core, links, {"a": 4}, model_bytes=8_000).estimates["a"]
    later = plan(core, links, {"a": 4}, round=2, busy=["a"], model_bytes=1_000, upload_bytes=2_000)
    assert later.estimates["a"] == pytest.approx((down_s / 8, up_s / 4))


def test_a_busy_client_with_no_sound_path_gets_one():
    core = planner()
    plan(core, snapshot(DIAMOND[:2]), {"a": 4})
    reply = plan(core, snapshot(DIAMOND[2:]), {"a": 4, "b": 4}, round=2, busy=["a", "b"])
    assert reply.paths["a"].s2c == reply.paths["b"].s2c == (1, 3, 4)


def test_repair_moves_only_broken_paths_and_learns_nothing_from_them():
    core = planner()
    states = {(1, 3): {"used_mbps": 50}, (2, 1): {"used_mbps": 90}}
    plan(core, snapshot([*DIAMOND, (1, 5)], states), {"a": 4, "b": 3, "leaf": 5})
    left = snapshot([(1, 2), (1, 3), (3, 4)])
    assert core.repair(left) == {"a": Paths(s2c=(1, 3, 4), c2s=(4, 3, 1)), "leaf": None}
    assert "a" not in core.repair(left)
    report(core, 1, a=(60, 60), leaf=(60, 60))
    assert core.state()["factors"] == []


@pytest.mark.parametrize("scheduler", ["greedy", "tuned"])
def test_clients_at_one_address_have_one_pair_of_paths(scheduler):
    core, twins = planner(scheduler), dict.fromkeys("ab", address(4))
    alone = plan(planner(scheduler), snapshot(DIAMOND), {"a": 4})
    first = plan(core, snapshot(DIAMOND), {}, clients=twins)
    assert first.paths["a"] == first.paths["b"] == alone.paths["a"]
    assert first.estimates["b"][0] == approx(2 * alone.estimates["a"][0])
    report(core, 1, a=(1, 1), b=(1, 1))
    second = plan(core, snapshot(DIAMOND), {}, clients=twins, round=2, busy=["b"])
    assert second.paths == first.paths
    detour = Paths(s2c=(1, 3, 4), c2s=(4, 3, 1))
    assert core.repair(snapshot([*DIAMOND[2:], (1, 5), (5, 4)])) == {"a": detour, "b": detour}


def test_state_survives_a_restart_but_factors_do_not_cross_schedulers():
    core = planner()
    plan(core, LINK, {"a": 2})
    report(core, 1, a=(2, 2))
    saved = json.loads(json.dumps(core.state()))
    same, other = planner(), planner("tuned")
    for restarted in (same, other):
        restarted.restore(saved)
        report(restarted, 1, a=(4, 4))
    assert plan(same, LINK, {"a": 2}, round=2).estimates["a"] == approx((3, 3))
    assert other.state()["factors"] == []


@pytest.mark.parametrize(
    "damage", [{"path": []}, {"raw_s": 0}, {"raw_s": math.nan}, {"raw_s": "x"}]
)
def test_a_damaged_state_is_refused(damage):
    core = planner()
    plan(core, LINK, {"a": 2})
    saved = core.state()
    saved["plans"]["a"][0]["assignment"]["s2c"] |= damage
    with pytest.raises(InputError, match="saved planner state"):
        planner().restore(saved)


def test_state_does_not_pile_up(monkeypatch):
    monkeypatch.setattr(planner_module, "MAX_CLIENTS", 3)
    core = planner()
    star = snapshot([(1, n) for n in range(10, 50)])
    sizes = []
    for n in range(10, 50):
        plan(core, star, {"roams": n, f"once{n}": 10}, round=n)
        report(core, n, roams=(0.4, 0.4), **{f"once{n}": (0.4, 0.4)})
        sizes.append(json.dumps(core.state()).count(","))
    assert sizes[-1] == sizes[20]


def test_the_log_says_why_a_path_was_chosen(caplog):
    with caplog.at_level(logging.INFO):
        plan(planner(), LINK, {"a": 2})
    assert "'a' s2c takes (1, 2): best AdjScore of 1 candidates, 250" in caplog.text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gredy", "did you mean 'greedy'"),
        ("no.where:X", "cannot import"),
        ("math:pi", "not a class"),
    ],
)
def test_a_wrong_scheduler_name_is_a_users_mistake(name, cause):
    with pytest.raises(InputError, match=cause):
        planner(name)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (None, "no Assignment"),
        (Assignment(Route((1, 3, 2), 1), Route((2, 1), 1)), "s2c path"),
        (Assignment(Route((1, 2), 1), Route((1, 2), 1)), "c2s path"),
        (Assignment(Route((1, 2), math.nan), Route((2, 1), 1)), "s2c time"),
        (Assignment(Route((1, 2), 1), Route((2, 1), 1), -1), "start time"),
    ],
)
def test_a_schedulers_bad_answer_is_named(monkeypatch, answer, cause):
    monkeypatch.setattr(
        "controller.core.schedulers.greedy.Greedy.schedule", lambda *_: {"a": answer}
    )
    with pytest.raises(InputError, match=cause):
        plan(planner(), LINK, {"a": 2})


def test_planning_imports_nothing_heavy():
    code = (
        "import sys, controller.core.planner, controller.core.schedulers.tuned;"
        "print(sorted({'networkx', 'numpy', 'scipy', 'ortools'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
