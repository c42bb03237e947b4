import itertools
import random
from collections import Counter

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from controller.core.schedulers.balance import cheapest_paths
from netsim import rounds
from tests.support.planning import DIAMOND, plan, planner, report, snapshot, snapshots

LINK = snapshot([(1, 2)], latency_ms=0)
ALONE_S = 1514 / 1448  # 100 Mbit and its headers at 100 Mbit/s
FOUR = dict.fromkeys("abcd", 2)


def round_s(reply, compute_s, clients=None):
    return max(
        reply.start_s.get(client, 0) + sum(reply.estimates[client]) + compute_s[client]
        for client in clients or reply.estimates
    )


@pytest.mark.parametrize("seed", range(15))
def test_the_flow_is_as_cheap_as_trying_every_choice_of_paths(seed):
    rng = random.Random(seed)
    graph = nx.connected_watts_strogatz_graph(6, 2, 0.3, seed=seed)
    graph.add_edges_from([(0, 3), (1, 4)])
    links = list(graph.to_directed().edges)
    weights = [rng.randint(1, 9) for _ in links]
    sinks = rng.choices(range(1, 6), k=4)

    def price(link, count):
        return (weights[link] * count) ** 3

    def total(paths):
        loads = Counter(links.index(link) for path in paths for link in itertools.pairwise(path))
        return sum(price(link, k + 1) for link, count in loads.items() for k in range(count))

    paths = cheapest_paths(links, 0, sinks, price, weights)
    assert [path[-1] for path in paths] == sinks
    choices = [list(nx.all_simple_paths(graph, 0, sink)) for sink in sinks]
    assert total(paths) == min(map(total, itertools.product(*choices)))


def test_heavy_tcp_background_is_preferred_to_lighter_udp():
    states = {(1, 2): {"used_mbps": 70}, (1, 3): {"used_mbps": 90, "tcp_mbps": 90, "flows": 1}}
    reply = plan(planner("tuned"), snapshot(DIAMOND, states), {"a": 4})
    assert reply.paths["a"].s2c == (1, 3, 4)
    assert reply.estimates["a"] == approx((2 * ALONE_S, ALONE_S), rel=0.03)


def test_one_link_shared_with_background_tcp_is_preferred_to_two():
    def tcp(mbps):
        return {"used_mbps": mbps, "tcp_mbps": mbps, "flows": 1}

    states = {(1, 2): tcp(70), (2, 4): tcp(70), (1, 3): tcp(90)}
    assert plan(planner("tuned"), snapshot(DIAMOND, states), {"a": 4}).paths["a"].s2c == (1, 3, 4)


def test_a_lossy_link_is_avoided():
    reply = plan(planner("tuned"), snapshot(DIAMOND, {(1, 2): {"loss": 0.1}}), {"a": 4})
    assert reply.paths["a"].s2c == (1, 3, 4)


@pytest.mark.parametrize(("size", "path"), [(50_000, (1, 2, 4)), (140_000_000, (1, 3, 4))])
def test_a_small_model_takes_the_near_path_and_a_large_one_the_wide(size, path):
    states = {(1, 2): {"used_mbps": 60}, (1, 3): {"latency_ms": 80}}
    reply = plan(planner("tuned"), snapshot(DIAMOND, states), {"a": 4}, model_bytes=size)
    assert reply.paths["a"].s2c == path


def test_first_estimates_count_every_sharer_and_the_upload_size():
    reply = plan(planner("tuned"), LINK, FOUR, upload_bytes=1_250_000)
    assert list(reply.estimates.values()) == [approx((4 * ALONE_S, 0.4 * ALONE_S), rel=0.01)] * 4
    assert reply.start_s == {}


def test_staggering_nears_the_pipelines_limit_on_one_link():
    compute_s = dict.fromkeys(FOUR, 10)
    reply = plan(planner("tuned"), LINK, FOUR, stagger=True, compute_s=compute_s)
    assert round_s(reply, compute_s) == approx(10 + 5 * ALONE_S, rel=0.02)


def test_slow_computers_download_first_and_relaxed_clients_last():
    compute_s = {"a": 50, "b": 5, "c": 20, "d": 10}
    reply = plan(planner("tuned"), LINK, FOUR, stagger=True, compute_s=compute_s, relaxed=["a"])
    assert sorted(FOUR, key=reply.start_s.get) == ["c", "d", "b", "a"]
    assert round_s(reply, compute_s, "bcd") == approx(20 + 2 * ALONE_S, rel=0.01)


@pytest.mark.parametrize(("factor", "scale"), [(0.5, 0.5), (2, 1)])
def test_feedback_corrects_estimates_and_only_ever_shortens_delays(factor, scale):
    core = planner("tuned")
    first = plan(core, LINK, FOUR, stagger=True)
    report(core, 1, **{c: (factor * down, up) for c, (down, up) in first.estimates.items()})
    second = plan(core, LINK, FOUR, stagger=True, round=2)
    assert max(first.start_s.values()) > 2
    assert second.estimates["a"][0] == approx(factor * first.estimates["a"][0])
    assert max(second.start_s.values()) == approx(scale * max(first.start_s.values()))


@settings(max_examples=30)
@given(snapshots(), st.lists(st.tuples(st.integers(1, 7), st.floats(0, 60)), max_size=8))
def test_staggering_is_never_worse_in_the_model(network, clients):
    switches = {"home": 1} | {f"c{i}": switch for i, (switch, _) in enumerate(clients)}
    compute_s = {"home": 0} | {f"c{i}": seconds for i, (_, seconds) in enumerate(clients)}
    fields = {"compute_s": compute_s, "model_bytes": 500_000}
    together, staggered = (
        round_s(plan(planner("tuned"), network, switches, stagger=flag, **fields), compute_s)
        for flag in (False, True)
    )
    assert staggered <= together * 1.01  # The model merges events that nearly coincide.


def test_routes_come_near_the_bound_and_beat_greedy():
    _, greedy_udp, tuned_udp, _, _, tcp_gain = rounds.quality("gabriel/40/2")
    assert 1 <= tuned_udp <= 1.1 < greedy_udp
    assert tcp_gain > 1.3


@pytest.mark.parametrize(("protocol", "gain"), [("tcp", 1.02), ("udp", 1.15)])
def test_staggering_shortens_simulated_rounds(protocol, gain):
    greedy, together, staggered = (
        rounds.mean_round_s("gabriel/35/0", protocol, *plan, rounds=3)
        for plan in (("greedy", False), ("tuned", False), ("tuned", True))
    )
    assert gain * staggered < together < greedy / 1.05


def test_a_round_too_large_to_search_is_still_staggered():
    many = {f"c{i}": 4 for i in range(120)}
    reply = plan(planner("tuned"), snapshot(DIAMOND, latency_ms=0), many, stagger=True)
    assert round_s(reply, dict.fromkeys(many, 0)) == approx(61 * ALONE_S, rel=0.1)
