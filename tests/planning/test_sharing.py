import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from controller.core.sharing import HOST_DELAY_S, Fluid, Pipe, startup_s, wire_mbit


def finish(pipes, *transfers):
    fluid = Fluid(pipes)
    for key, transfer in enumerate(transfers):
        fluid.start(key, *transfer)
    ends = {}
    while ended := fluid.advance():
        ends |= dict.fromkeys(ended, fluid.now)
    return [ends[key] for key in range(len(transfers))]


def test_a_flow_held_up_elsewhere_leaves_its_share_to_the_others():
    ends = finish([Pipe(100), Pipe(10)], ([0, 1], 100, 0), ([0], 90, 0), ([0], 180, 0))
    assert ends == approx([10, 2, 3])


def test_a_late_flow_halves_the_rate_from_its_start():
    assert finish([Pipe(10)], ([0], 30, 0), ([0], 30, 1)) == approx([5, 6])


@pytest.mark.parametrize(
    ("udp", "tcp", "transfers", "each"),
    [
        (80, 0, 2, 10),
        (0, 80, 1, 50),
        (0, 80, 3, 25),
        (0, 10, 3, 30),
        (40, 50, 1, 30),
        (500, 0, 1, 1),
    ],
)
def test_tcp_background_gives_way_and_udp_does_not(udp, tcp, transfers, each):
    ends = finish([Pipe.loaded(100, udp, tcp, 1)], *[([0], 60, 0)] * transfers)
    assert ends == approx([60 / each] * transfers)


@pytest.mark.parametrize(("first_tcp", "each"), [(0, 25), (20, 25), (80, 18.593)])
def test_a_second_link_shared_with_background_tcp_costs_share(first_tcp, each):
    # Three flows of weight 2 ** -1.25 = 0.42045 against one of weight 1 get 100 * 0.42045 / 2.2613.
    ends = finish([Pipe(100, first_tcp), Pipe(100, 80)], *[([0, 1], 60, 0)] * 3)
    assert ends == approx([60 / each] * 3, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_ends_close_to_when_it_would_with_no_delay_in_sharing(seed, monkeypatch):
    rng = random.Random(seed)
    pipes = [Pipe(100, rng.uniform(0, 60)) for _ in range(8)]
    crowd = [
        ([rng.randrange(2), rng.randrange(2, 8)], rng.uniform(50, 150), rng.uniform(0, 30))
        for _ in range(200)
    ]
    ends = finish(pipes, *crowd)
    monkeypatch.setattr("controller.core.sharing.MAX_EXACT_TRANSFERS", len(crowd))
    exact = finish(pipes, *crowd)
    assert ends != exact
    assert ends == approx(exact, rel=0.05)
    assert max(ends) == approx(max(exact), rel=0.01)


def test_new_background_applies_from_that_instant():
    fluid = Fluid([Pipe(10)])
    fluid.start("a", [0], 30, 0)
    assert fluid.advance(1) == []
    fluid.reshape(0, Pipe(5))
    assert (fluid.advance(), fluid.now) == (["a"], approx(5))


def test_a_connection_keeps_its_window_until_it_has_been_idle_for_a_timeout():
    def beyond_s(unused_s):
        return startup_s(1000, 0.1, 100, unused_s) - HOST_DELAY_S

    assert [beyond_s(s) for s in (0, 0.29, 0.31)] == approx([0, 0.05, 0.05 + 0.05])
    assert beyond_s(1e4) == beyond_s(math.inf) > 0.5


def test_slow_start_costs_whole_round_trips_on_a_fat_path():
    # 50 KB is 35 segments: windows of 10 and 20 are waited for, and the third is not.
    assert startup_s(wire_mbit(50_000), 0.1, math.inf) == approx(HOST_DELAY_S + 0.25)
    assert startup_s(wire_mbit(50_000), 0.001, 10) == approx(HOST_DELAY_S + 0.0005)


@given(
    st.lists(st.tuples(st.floats(1, 100), st.floats(0, 100)), min_size=5, max_size=5),
    st.lists(st.lists(st.integers(0, 4), min_size=1, unique=True), min_size=1, max_size=9),
    st.lists(st.just(1.0) | st.floats(0.2, 5), min_size=9, max_size=9),
)
def test_rates_are_max_min_fair_with_one_link_of_tcp_background(links, paths, weights):
    links = [links[0], *((capacity, 0) for capacity, _ in links[1:])]
    fluid = Fluid(Pipe(*link) for link in links)
    for key, path in enumerate(paths):
        fluid.start(key, path, 1000, 0, weights[key])
    fluid.advance(1)
    rates = [1000 - fluid.left_mbit()[key] for key in range(len(paths))]
    bottlenecked = set()
    for link, (capacity, background) in enumerate(links):
        here = {key: rates[key] / weights[key] for key, path in enumerate(paths) if link in path}
        top = max(here.values(), default=0)
        carried = sum(rates[key] for key in here) + min(background, top)
        assert carried <= capacity + 1e-6
        if carried > capacity - 1e-6:
            bottlenecked |= {key for key, rate in here.items() if rate > top - 1e-6}
    assert bottlenecked == set(range(len(paths)))
