"""`fraction_train`: the method's own strategy samples a share of the sites."""

import itertools

import numpy as np
import pytest

from flclient.sync import synchronize
from hybridflow_utils.errors import InputError
from tests.support.numpy_apps import grid_of, trained

FIRST = {"w": np.zeros((4, 4), np.float32)}


def calls_and_model(rounds, **options):
    """Eight sites whose declared loops add 1 to each weight."""
    calls = [[] for _ in range(rounds)]

    def fit(site, model, config):
        calls[config["server-round"] - 1].append(site)
        with synchronize(model) as sync:
            model = sync.step({"w": model["w"] + 1})
        return model, {}

    return calls, trained("none", grid_of(fit, [1] * 8), FIRST, rounds, **options)["w"]


def test_a_share_of_the_sites_trains_with_the_outer_step():
    step = {"options": {"rate": 1, "momentum": 0.9, "whiten": False}}
    calls, sampled = calls_and_model(12, fraction_train=0.25, **step)
    assert {len(sites) for sites in calls} == {2} and len({*itertools.chain(*calls)}) > 2
    everyone = calls_and_model(12, **step)[1]
    assert sampled == pytest.approx(everyone, rel=0.01) and sampled.min() > 13


@pytest.mark.parametrize(("way", "share"), [("own", 0.5), ("none", 0), ("none", 1.5)])
def test_a_share_that_cannot_apply_is_refused(way, share):
    with pytest.raises(InputError, match="fraction_train"):
        trained(way, grid_of(None, [1]), FIRST, 1, fraction_train=share)
