import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flcommon.records import from_record
from flserver.aggregation.whitening import whiten
from tests.support.scripted import Client, ScriptedGrid, run


@given(st.lists(st.integers(1, 90), min_size=1, max_size=3), st.integers(-25, 25))
def test_a_whitened_step_keeps_its_size_and_still_goes_downhill(shape, exponent):
    unit = np.random.default_rng(shape).normal(size=shape)
    even = whiten((unit * 10.0**exponent).astype(np.float32), 0.1).astype(float) / 10.0**exponent
    assert np.linalg.norm(even) == pytest.approx(np.linalg.norm(unit), rel=1e-3)
    assert np.vdot(even, unit) > 0


def test_weak_directions_gain_and_still_ones_stay_still():
    even = whiten(np.diag([10.0, 1.0, 0.0]), 0.1)
    assert even[1, 1] / even[0, 0] == pytest.approx(0.4865, abs=1e-3)  # .1 * sqrt(103.37 / 4.37)
    assert not even[2].any()
    assert not whiten(np.zeros((3, 4)), 0.1).any()


@pytest.mark.parametrize(
    ("slow", "seconds"), [(0, 0), (2, 19), (2, 30), (4, 30), (4, 40), (3, 55), (3, 100)]
)
def test_tuned_settles_where_each_client_solves_its_problem_outright(slow, seconds):
    """The hardest case for a server step that is longer than the clients' mean change."""
    rng = np.random.default_rng(0)
    goal = (rng.normal(size=(20, 40)) * np.logspace(-2, 0, 40)).astype(np.float32)

    def solve(_, model, __):
        model["w"] = goal

    times = [10] * 7 + [seconds] * slow
    grid = ScriptedGrid(**{f"c{n}": Client(time, tamper=solve) for n, time in enumerate(times)})
    outcome = run(grid, "tuned", rounds=120)
    assert sum(row.n_merged_late for row in outcome.rounds) >= 10 * slow
    np.testing.assert_allclose(from_record(outcome.arrays)["w"], goal, atol=0.001)
