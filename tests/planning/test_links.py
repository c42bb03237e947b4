import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.config import ControllerConfig
from controller.core.links import LinkStore, Load

LISTED = {"links": [{"a": 2, "b": 1, "capacity_mbps": 200}]}


class Polled:
    """A link store with the links that leave switch 1, polled once a second."""

    def __init__(self, far_ends=(2,), is_tunnel=False, config=LISTED):
        self.store, self.now = LinkStore(ControllerConfig(**config)), 0
        for far in far_ends:
            self.store.add(1, far, is_tunnel)

    def poll(self, *rates, times=1, probe_s=0.002, **fields):
        """Poll the link to switch 2. `rates` are all, the training's and background TCP's."""
        for _ in range(times):
            self.now += 1
            self.store.record_probe(1, 2, probe_s)
            self.store.record_load(1, 2, Load(self.now, 1, *rates, **fields))
        return self.store.links()[0]


def test_the_last_three_rates_weigh_1_3_9():
    polled = Polled()
    link = [polled.poll(rate, flows=1) for rate in (99, 13, 26, 52)][-1]
    assert link.used_mbps == pytest.approx((13 + 3 * 26 + 9 * 52) / 13)
    assert (link.capacity_mbps, link.flows) == (200, 1)


def test_the_trainings_bytes_are_not_background_and_tcp_is_told_apart():
    link = Polled().poll(80, 50, 20)
    assert (link.used_mbps, link.tcp_mbps) == (30, 20)


@pytest.mark.parametrize("rate", [-500, 5000, 1e12, math.nan, math.inf])
def test_one_bad_rate_leaves_the_link_alone(rate):
    polled = Polled()
    before = polled.poll(10)
    assert polled.poll(rate) == polled.poll(10) == before


def test_tcp_that_gave_way_to_the_training_counts_in_full_for_two_minutes():
    polled = Polled()
    polled.poll(160, 0, 160)
    assert polled.poll(200, 160, 40, transfers=4, times=110).tcp_mbps == 160
    assert polled.poll(200, 160, 40, transfers=4, times=15).tcp_mbps == 40


@pytest.mark.parametrize(
    ("total", "tcp"),
    [(200, 0), (200, 5), (100, 40)],
    ids=["ended", "far below a fair share", "with room to spare"],
)
def test_tcp_that_stops_or_slows_is_seen_within_10_s_under_unbroken_training(total, tcp):
    polled = Polled()
    polled.poll(160, 0, 160)
    polled.poll(200, 160, 40, transfers=4, times=30)
    assert polled.poll(total, total - tcp, tcp, transfers=4, times=7).used_mbps == tcp


def test_the_queue_and_loss_of_ended_background_go_under_unbroken_training():
    polled = Polled()
    polled.poll(0)
    polled.poll(200, 0, 200, probe_s=0.3, times=3)
    polled.poll(200, 0, 200, probe_s=None)
    link = polled.poll(200, 100, 100, probe_s=0.5, times=30)
    assert (link.latency_ms, link.loss) == (300, pytest.approx(9 / 13))
    link = polled.poll(200, 200, 0, probe_s=0.5, times=7)
    assert (link.latency_ms, link.loss) == (2, 0)


def test_probes_give_latency_and_loss():
    store = Polled().store
    for latency_s in (0.002, None, 0.006, math.nan, 1e9):
        store.record_probe(1, 2, latency_s)
        if latency_s == 0.006:
            assert store.links()[0].loss == pytest.approx(3 / 13)
    assert store.links()[0].latency_ms == pytest.approx((3 * 2 + 9 * 6) / 12)


def test_probes_behind_the_trainings_own_queue_are_dropped_until_it_has_drained():
    polled = Polled()
    polls = [(0.002, 0), (0.002, 0), (0.5, 200), (None, 200), (None, 0), (0.5, 0), (0.015, 0)]
    links = [polled.poll(rate, rate, probe_s=probe_s) for probe_s, rate in polls]
    assert [(link.latency_ms, link.loss) for link in links] == [(2, 0)] * 6 + [(11, 0)]


def test_probes_count_again_once_the_training_has_not_paused_for_two_minutes():
    polled = Polled()
    polled.poll(0)
    assert polled.poll(200, 200, probe_s=0.05, times=125).latency_ms == 50


def test_a_removed_link_stays_gone():
    store = Polled().store
    store.remove(1, 2)
    store.record_probe(1, 2, 0.1)
    store.record_load(1, 2, Load(1, 1, 0))
    assert store.links() == []


@pytest.mark.parametrize("real", [0.5, 40, 500, 10_000])
def test_three_full_polls_give_the_capacity_whichever_way_the_config_errs(real):
    assert Polled().poll(real, real, is_queued=True, times=3).capacity_mbps == real


@pytest.mark.parametrize(
    "polls",
    [
        pytest.param([{"total": 40}] * 9, id="limited elsewhere"),
        pytest.param([{"total": 1, "is_queued": True, "is_bulk": False}] * 9, id="only ACKs"),
        pytest.param([{"total": 185, "is_queued": True}] * 9, id="nearly right"),
        pytest.param([{"total": 40, "is_queued": True}, {"total": 90}] * 5, id="contradicted"),
        pytest.param([{"total": 40, "is_queued": True}, {"total": 40}] * 5, id="jitter"),
        pytest.param([{"total": 40, "is_queued": True, "training_mbps": 0}] * 9, id="no training"),
        pytest.param([{"total": 150, "is_queued": True}] * 6, id="a queue by chance"),
        pytest.param([{"total": 400}, {"total": 200, "is_queued": True}] * 5, id="bursts"),
    ],
)
def test_a_right_capacity_stays(polls):
    polled = Polled()
    for poll in map(dict, polls):
        assert polled.poll(poll.pop("total"), **{"training_mbps": 30} | poll).capacity_mbps == 200


def test_a_small_error_takes_more_polls():
    assert Polled().poll(150, 150, is_queued=True, times=7).capacity_mbps == 150


def test_a_slow_link_that_recovers_in_use_is_followed():
    polled = Polled()
    polled.poll(40, 40, is_queued=True, times=2)
    assert polled.poll(190, times=2).capacity_mbps == 200


def test_a_lowered_capacity_goes_once_the_link_carries_it_with_no_queue():
    polled = Polled()
    assert polled.poll(40, 40, is_queued=True, times=2).capacity_mbps == 40
    assert polled.poll(40, times=4).capacity_mbps == 200


def test_an_abandoned_link_is_tried_again_and_later_the_longer_it_was_slow():
    polled = Polled()
    for slow_s, kept_s in ((4, 290), (60, 1200)):
        polled.poll(40, 40, is_queued=True, times=slow_s)
        assert polled.poll(0, times=kept_s).capacity_mbps == 40
        assert polled.poll(0, times=100).capacity_mbps == 200


@pytest.mark.parametrize(("config", "untried"), [({}, 1000), ({"capacity_mbps": 100}, 100)])
def test_with_no_capacity_stated_untried_links_are_guessed_above_the_best(config, untried):
    polled = Polled((2, 3), config=config)
    polled.poll(500, 500, is_queued=True, times=5)
    assert [link.capacity_mbps for link in polled.store.links()] == [500, untried]


@pytest.mark.parametrize(("other_is_queued", "capacity"), [(True, 40), (False, 10)])
def test_tunnels_that_queue_together_share_their_uplink(other_is_queued, capacity):
    polled = Polled((2, 3), is_tunnel=True)
    for far in (2, 3):
        polled.store.add(far, 1, is_tunnel=True)
    polled.store.record_load(1, 3, Load(0, 1, 30, is_queued=other_is_queued))
    assert polled.poll(10, 10, is_queued=True, times=2).capacity_mbps == capacity


def test_a_tunnel_whose_two_directions_take_turns_to_queue_carries_their_sum():
    polled = Polled(is_tunnel=True)
    polled.store.add(2, 1, is_tunnel=True)
    polled.store.record_load(2, 1, Load(0, 1, 20, is_queued=True))
    assert polled.poll(20, 20, is_queued=True, times=2).capacity_mbps == 40


@pytest.mark.parametrize("download_mbps", [0.6, 1.2, 2])
def test_the_end_of_a_download_does_not_stay_in_the_capacity_of_the_upload(download_mbps):
    """The two ends are polled at different times, so their latest samples can add up to more."""
    polled = Polled(is_tunnel=True)
    polled.store.add(2, 1, is_tunnel=True)
    for back_mbps in (download_mbps, 0, 0):
        polled.store.record_load(2, 1, Load(polled.now + 0.5, 1, back_mbps, is_queued=True))
        link = polled.poll(2, 2, is_queued=True)
    assert link.capacity_mbps == 2


@pytest.mark.parametrize("rates", [(25, 40, 25), (25, 10), (40, 25, 25)])
def test_a_lowered_capacity_does_not_follow_passing_dips(rates):
    polled = Polled()
    polled.poll(40, 40, is_queued=True, times=2)
    assert {polled.poll(rate, rate, is_queued=True).capacity_mbps for rate in rates} == {40}


@given(st.lists(st.tuples(*[st.floats() | st.floats(0, 500)] * 3, st.booleans())))
def test_any_rates_give_a_load_within_the_capacity(polls):
    polled = Polled()
    for *rates, is_queued in polls:
        link = polled.poll(*rates, is_queued=is_queued)
        assert 0 <= link.tcp_mbps <= link.used_mbps <= link.capacity_mbps + 1e-6
