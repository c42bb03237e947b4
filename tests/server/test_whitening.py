import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flserver.aggregation.whitening import whiten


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
