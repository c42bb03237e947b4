"""Several exchanges in a pass, for apps that take `local-steps` and report `steps`."""

from collections import defaultdict

import numpy as np
import pytest
from flwr.app import ConfigRecord

from flserver.planning.short_tasks import best_count, parts_that_arrive_together
from tests.support.numpy_apps import grid_of, start, trained

STEPS = 120
ON = {"short_tasks": True}
ZERO = {"votes": np.zeros(3)}


class Voting:
    """Each step of a site adds one to the site's own entry, and takes `step_s`."""

    def __init__(self, step_s=(0.1, 0.1, 0.1), obeys=True, bytes_per_s=1e12):
        self.steps, self._obeys = defaultdict(list), obeys
        seconds = [
            lambda task, s=s: s * self._steps(task.content.get("config", {})) for s in step_s
        ]
        self.grid = grid_of(self._fit, seconds, bytes_per_s)

    def _steps(self, config):
        return config.get("local-steps", STEPS) if self._obeys else STEPS

    def _fit(self, site, model, config):
        steps = self._steps(config)
        self.steps[site, config["server-round"]].append(steps)
        return {"votes": model["votes"] + steps * np.eye(3)[site]}, {"steps": steps}


def test_a_round_stays_one_pass():
    app, rounds = Voting(), []
    model = trained(
        "none",
        app.grid,
        ZERO,
        4,
        options=ON,
        evaluate_every=0,
        on_round=lambda n, *_: rounds.append(n),
    )
    assert (app.steps[0, 1], app.steps[0, 2], app.steps[2, 4]) == ([120], [12] * 10, [12] * 10)
    assert rounds == [1, 2, 3, 4]
    assert model["votes"] == pytest.approx([4 * STEPS / 3] * 3)


def test_unequal_sites_arrive_together_and_keep_their_shares():
    app = Voting(step_s=(0.1, 0.1, 0.2))
    votes = trained("none", app.grid, ZERO, 10, options=ON, evaluate_every=0)["votes"]
    assert (app.steps[0, 5][0], app.steps[2, 5][0]) == (14, 7)
    assert votes == pytest.approx([votes[0]] * 3)


@pytest.mark.parametrize(
    ("way", "settings", "options"),
    [
        ("own", {}, ON),
        ("none", {}, {}),
        ("none", {"obeys": False}, ON),
        ("none", {"bytes_per_s": 2}, ON),
    ],
    ids=["a user's strategy", "by default", "an app that ignores local-steps", "a slow link"],
)
def test_otherwise_a_round_is_one_whole_task(way, settings, options):
    app = Voting(**settings)
    start(way, app.grid, ZERO, 5, evaluate_every=0, options=options)
    assert list(app.steps.values()) == [[STEPS]] * 15


def test_diloco_takes_its_stated_exchanges():
    app = Voting(step_s=(0.1, 0.1, 0.2))
    start("none", app.grid, ZERO, 3, method="diloco", evaluate_every=0, options={"exchanges": 4})
    assert app.steps[0, 2] == app.steps[2, 2] == [30] * 4


@pytest.mark.parametrize(("exchange_s", "count"), [(0.1, 10), (1, 7), (5, 3), (11, 1)])
def test_dearer_exchanges_are_fewer(exchange_s, count):
    assert best_count(20, exchange_s, most=10, present=0) == count


def test_a_far_site_computes_less():
    ones = {"near": 1, "far": 1}
    parts = parts_that_arrive_together({"near": 4, "far": 4}, {"near": 0, "far": 2}, ones)
    assert parts == pytest.approx({"near": 1.25, "far": 0.75})


def test_an_app_with_local_steps_of_its_own_keeps_them():
    app, config = Voting(), ConfigRecord({"local-steps": 80})
    start("none", app.grid, ZERO, 3, evaluate_every=0, train_config=config, options=ON)
    assert list(app.steps.values()) == [[80]] * 9
