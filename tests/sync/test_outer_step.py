"""The outer step's momentum, its trust region, and the average that is delivered."""

import numpy as np
import pytest

from flserver.aggregation.outer_step import OuterStep
from tests.sync import apps
from tests.sync.apps import Grid, make_app

MEAN = np.array([3.0, 4.0], np.float32)


def test_momentum_is_nesterovs():
    step, velocity = OuterStep(2, 0.5).propose(MEAN, 0, 2 * MEAN)
    assert (list(velocity), list(step)) == (list(2 * MEAN), list(4 * MEAN))


@pytest.mark.parametrize(("sites", "length"), [(1, 1), (2, 1), (3, 1.5), (8, 4), (100, 9)])
def test_a_step_passes_the_mean_only_as_far_as_the_sites_disagree(sites, length):
    """Unrelated changes of one size have a mean square that is `sites` times their mean's."""
    step, _ = OuterStep(9, 0, trust_region=True).propose(MEAN, sites * 25.0, 0 * MEAN)
    assert step == pytest.approx(length * MEAN)


@pytest.mark.parametrize(("velocity", "length"), [(12, 3), (4, 1), (-12, 1)])
def test_sites_that_agree_get_the_momentum_that_their_mean_confirms(velocity, length):
    step, _ = OuterStep(9, 0.5, trust_region=True).propose(MEAN, 25.0, velocity * MEAN)
    assert step == pytest.approx(length * MEAN)


@pytest.mark.parametrize(("evaluate_every", "lag"), [(0, 1 / 8), (1, 0)])
def test_the_result_is_averaged_unless_sites_evaluate_or_the_run_is_ending(evaluate_every, lag):
    """Each of 8 exchanges adds 1/8, and weighs 1/4 in the average, which ends 3/8 behind."""
    means = []
    apps.start(
        Grid(make_app(apps.ones)),
        6,
        options={"exchanges": 8, "average": True},
        evaluate_every=evaluate_every,
        on_round=lambda _, arrays, __: means.append(arrays["w"].numpy().mean()),
    )
    assert means[-2:] == pytest.approx([5 - 3 * lag, 6], abs=1e-3)
