"""Equations 10 to 19 against values worked out by hand, and by property."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flserver.aggregation import staleness
from flserver.aggregation.importance import Importance
from flserver.partition import async_penalties, partition
from flserver.update import Forecast
from hybridflow_utils.errors import InputError

TIMES = {"a": 10.0, "b": 12.0, "c": 20.0, "d": 50.0}
EQUAL = dict.fromkeys(TIMES, 1.0)


def test_completion_time_adds_the_phases_and_what_is_left():
    assert Forecast(1.5, 10.0, 2.5, wait_s=3.0).completion_s == 17.0


def test_penalties():
    assert async_penalties([10, 12, 20, 50], [1, 1, 1, 1]) == pytest.approx(
        [30.44, 2900 / 144, 6.25, 0]
    )


# J_sync is 0, .05, .25, 1 and J_async is 1, .6616, .2053, 0.
@pytest.mark.parametrize(("lam", "k"), [(0, 1), (0.1, 1), (0.2, 2), (0.35, 3), (0.8, 4), (1, 4)])
def test_the_split_follows_lambda(lam, k):
    split = partition(TIMES, EQUAL, lam=lam, k_min=1)
    assert (split.sync, split.asynchronous) == (list("abcd"[:k]), list("abcd"[k:]))


def test_an_important_client_stays_synchronous():
    assert partition(TIMES, EQUAL | {"b": 100}, lam=0.1).sync == ["a", "b"]


@pytest.mark.parametrize(
    ("times", "k_min"),
    [({}, 1), ({"a": 5, "b": 5}, 1), ({"a": 0, "b": 0}, 1), (TIMES, 4), (TIMES, 9)],
)
def test_degenerate_splits_wait_for_everyone(times, k_min):
    assert partition(times, {}, 0.35, k_min).sync == list(times)


@pytest.mark.parametrize(
    "bad",
    [{"lam": 1.5}, {"k_min": 0}, {"times": {"a": math.nan}}, {"importance": {"a": -1}}],
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(InputError):
        partition(**{"times": TIMES, "importance": EQUAL} | bad)


@given(
    st.lists(st.tuples(st.floats(0.1, 500), st.floats(0.1, 5)), min_size=2, max_size=12),
    st.floats(0, 1),
    st.integers(1, 11),
)
def test_the_sweep_finds_the_least_cost(clients, lam, k_min):
    clients.sort(key=lambda client: client[0])
    k_min = min(k_min, len(clients) - 1)
    t = [time for time, _ in clients]

    def penalty(k):
        return sum(weight * (time / t[k - 1]) ** 2 for time, weight in clients[k:])

    def cost(k):
        spread = (t[-1] - t[k_min - 1]) or 1
        return (1 - lam) * (t[k - 1] - t[k_min - 1]) / spread + lam * penalty(k) / penalty(k_min)

    named = {f"{index:02}": client for index, client in enumerate(clients)}
    times, weights = ({name: c[i] for name, c in named.items()} for i in (0, 1))
    split = partition(times, weights, lam, k_min)
    assert split.sync + split.asynchronous == list(named)
    assert len(split.sync) >= k_min
    assert cost(len(split.sync)) <= min(map(cost, range(k_min, len(t) + 1))) + 1e-9


def test_importance():
    assert Importance().weights("a") == {"a": 1.0}
    after = Importance().after({"a": 2.0, "b": 6.0}, delta=0.75)  # .75 * 1 + .25 * 4
    assert after.weights("abc") == pytest.approx({"a": 2 / 1.75, "b": 6 / 1.75, "c": 1.0})


@pytest.mark.parametrize(
    ("kind", "alpha"), [("polynomial", 0.4), ("exponential", 0.178504), ("constant", 0.8)]
)
def test_effective_alpha(kind, alpha):
    assert staleness.effective_alpha(0.8, kind, 3, 0.5) == pytest.approx(alpha, rel=1e-5)


def test_collective_alpha_and_mix():
    alpha = staleness.collective_alpha(100, 300, [0.8, 0.4], 0.8)
    assert alpha == pytest.approx(0.1875)
    assert staleness.mix({"w": np.array(2.0)}, {"w": np.array(10.0)}, alpha)["w"] == 3.5
