"""The schedule of background rates."""

from itertools import islice

import numpy as np
import pytest

from mininet_topos import topology, traffic
from mininet_topos.config import LAWS, NetworkConfig

LINK = (1, 3)


def schedule(seed=1, **background):
    """The schedule of a network whose `LINK` has 10 Mbit/s and a mean load of 4."""
    links = [{"a": 1, "b": 3, "capacity_mbps": 10, "load": 0.4}]
    config = NetworkConfig(links=links, background=background)
    return traffic.schedule(config, topology.build(config, seed), seed)


def steps(count=4000, **background):
    return np.array(list(islice(schedule(**background)[LINK], count))).T


@pytest.mark.parametrize(
    ("law", "deviation", "hold_s"),
    [
        ("poisson", 40**0.5 / 10, 100),
        ("uniform", 1 / 3**0.5, 100),
        ("normal", 1, 100),
        ("sine", 1 / 2**0.5, 5),
        ("step", 1, 50),
    ],
)
def test_each_law_has_its_mean_deviation_and_pace(law, deviation, hold_s):
    starts, rates = steps(law=law, spread=0.25)
    assert rates.mean() == pytest.approx(4, rel=0.02)
    assert rates.std() == pytest.approx(deviation, rel=0.04)
    assert np.diff(starts).mean() == pytest.approx(hold_s, rel=0.01)


def test_exponential_rates_are_clipped_to_the_shares():
    _, rates = steps(law="exponential")
    assert np.median(rates) == pytest.approx(4 * np.log(2), rel=0.06)
    assert (rates.min(), rates.max()) == pytest.approx((0.1, 9))


@pytest.mark.parametrize("law", LAWS)
def test_times_rise_from_zero(law):
    starts, _ = steps(200, law=law, period_s=1)
    assert starts[0] == 0
    assert (np.diff(starts) > 0).all()


@pytest.mark.parametrize("law", LAWS)
def test_a_link_follows_the_seed_alone(law):
    plain, busy = schedule(law=law), schedule(law=law, protocol="udp")
    list(islice(busy[3, 1], 50))
    expected = list(islice(plain[LINK], 20))
    assert list(islice(busy[LINK], 20)) == expected
    assert list(islice(plain[3, 1], 20)) != expected
    assert list(islice(schedule(seed=2, law=law)[LINK], 20)) != expected


def test_none_sends_nothing():
    assert not steps(3, protocol="none")[1].any()


def ramp(mean, config, rng):
    return ((10.0 * index, mean + index) for index in range(10**9))


def test_a_law_of_ones_own():
    assert steps(3, law=f"{__name__}:ramp") == pytest.approx(np.array([[0, 10, 20], [4, 4.1, 4.2]]))


def test_fleets_recipe_is_unclipped_and_redrawn_every_5_to_10_s():
    config = NetworkConfig(background={"recipe": "FLEET"})
    layout = topology.build(config, seed=1)
    busiest = max(layout.load, key=layout.load.get)
    starts, rates = np.array(list(islice(traffic.schedule(config, layout, 1)[busiest], 4000))).T
    assert (rates.mean(), rates.std()) == pytest.approx((100, 10), rel=0.03)
    assert (np.diff(starts).min(), np.diff(starts).max()) == pytest.approx((5, 10), abs=0.02)
    assert config.background.catch_up


def test_a_stated_key_wins_over_the_recipe_and_a_recipe_with_no_effect_is_refused():
    saved = NetworkConfig(background={"recipe": "fleet", "load": 0.5}).model_dump()["background"]
    assert (saved["load"], saved["law"]) == (0.5, "fleet")
    assert NetworkConfig(background=saved).background.period_s == 7.5
    with pytest.raises(ValueError, match="recipe has no effect"):
        NetworkConfig(background=saved | {"recipe": "smartflow"})
