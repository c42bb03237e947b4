"""Several exchanges in a pass, for apps that take `local-steps` and report `steps`."""

from collections import defaultdict

import numpy as np
import pytest
from flwr.app import ConfigRecord

from flserver.planning.short_tasks import best_count, parts_that_arrive_together
from tests.support.numpy_apps import grid_of, start, trained

STEPS = 120
ZERO = {"votes": np.zeros(3)}


class Voting:
    """Each step of a site adds one to the site's own entry, and takes `step_s`."""

    def __init__(self, step_s=(0.1, 0.1, 0.1), obeys=True, bytes_per_s=1e12):
        self.steps, self.keeps, self._obeys = defaultdict(list), defaultdict(list), obeys
        seconds = [
            lambda task, s=s: s * self._steps(task.content.get("config", {})) for s in step_s
        ]
        self.grid = grid_of(self._fit, seconds, bytes_per_s)

    def _steps(self, config):
        return config.get("local-steps", STEPS) if self._obeys else STEPS

    def _fit(self, site, model, config):
        steps = self._steps(config)
        self.steps[site, config["server-round"]].append(steps)
        self.keeps[site, config["server-round"]].append(config.get("keep-momentum"))
        return {"votes": model["votes"] + steps * np.eye(3)[site]}, {"steps": steps}


def test_a_round_stays_one_pass():
    app, rounds = Voting(), []
    model = trained(
        "none", app.grid, ZERO, 4, evaluate_every=0, on_round=lambda n, *_: rounds.append(n)
    )
    assert (app.steps[0, 1], app.steps[0, 2], app.steps[2, 4]) == ([120], [12] * 10, [12] * 10)
    assert rounds == [1, 2, 3, 4]
    assert model["votes"] == pytest.approx([4 * STEPS / 3] * 3)


def test_momentum_starts_anew_in_each_pass():
    app = Voting()
    start("none", app.grid, ZERO, 3, evaluate_every=0)
    assert app.keeps[0, 2] == app.keeps[1, 3] == [False] + [True] * 9


def test_unequal_sites_arrive_together_and_keep_their_shares():
    app = Voting(step_s=(0.1, 0.1, 0.2))
    votes = trained("none", app.grid, ZERO, 10, evaluate_every=0)["votes"]
    assert (app.steps[0, 5][0], app.steps[2, 5][0]) == (14, 7)
    assert votes == pytest.approx([votes[0]] * 3)


@pytest.mark.parametrize(
    ("way", "settings", "options"),
    [
        ("own", {}, {}),
        ("none", {}, {"short_tasks": False}),
        ("none", {"obeys": False}, {}),
        ("none", {"bytes_per_s": 2}, {}),
    ],
    ids=["a user's strategy", "turned off", "an app that ignores local-steps", "a slow link"],
)
def test_otherwise_a_round_is_one_whole_task(way, settings, options):
    app = Voting(**settings)
    start(way, app.grid, ZERO, 5, evaluate_every=0, options=options)
    assert list(app.steps.values()) == [[STEPS]] * 15


def test_diloco_takes_its_stated_exchanges():
    app = Voting(step_s=(0.1, 0.1, 0.2))
    start("none", app.grid, ZERO, 3, method="diloco", evaluate_every=0, options={"exchanges": 4})
    assert app.steps[0, 2] == app.steps[2, 2] == [30] * 4
    assert app.keeps[0, 2] == [True] * 4


@pytest.mark.parametrize(("exchange_s", "count"), [(0.1, 10), (1, 7), (5, 3), (11, 1)])
def test_dearer_exchanges_are_fewer(exchange_s, count):
    assert best_count(20, exchange_s, most=10, present=0) == count


def test_a_far_site_computes_less():
    ones = {"near": 1, "far": 1}
    parts = parts_that_arrive_together({"near": 4, "far": 4}, {"near": 0, "far": 2}, ones)
    assert parts == pytest.approx({"near": 1.25, "far": 0.75})


def test_an_app_with_local_steps_of_its_own_keeps_them():
    app, config = Voting(), ConfigRecord({"local-steps": 80})
    start("none", app.grid, ZERO, 3, evaluate_every=0, train_config=config)
    assert list(app.steps.values()) == [[80]] * 9


class Noisy:
    """Two sites descend a bowl by heavy-ball steps, on gradients that are mostly noise."""

    def __init__(self, momentum, rate, always_keeps, seed):
        self._momentum, self._rate, self._always_keeps = momentum, rate, always_keeps
        self._rng, self._speeds = np.random.default_rng(seed), {}
        self.grid = grid_of(self._fit, [self._seconds] * 2)

    def _seconds(self, task):
        return 0.1 * task.content["config"].get("local-steps", 40)

    def _fit(self, site, model, config):
        steps, point = config.get("local-steps", 40), model["point"]
        keeps = self._always_keeps or config.get("keep-momentum")
        speed = self._speeds.get(site, 0) if keeps else 0
        for _ in range(steps):
            speed = self._momentum * speed + point + 30 * self._rng.normal(size=point.shape)
            point = point - self._rate * speed
        self._speeds[site] = speed
        return {"point": point}, {"steps": steps}


@pytest.mark.parametrize(
    ("momentum", "rate", "always_keeps"),
    [(0.9, 1e-3, False), (0.99, 3e-4, False), (0.9, 1e-3, True)],
)
def test_kept_momentum_is_not_taken_for_progress(momentum, rate, always_keeps):
    def distance(way):
        grid, first = Noisy(momentum, rate, always_keeps, seed=1).grid, {"point": np.ones(4000)}
        return np.mean(trained(way, grid, first, 20)["point"] ** 2)

    assert distance("none") < 1.1 * distance("stock")  # Chance moves their ratio by 3%.
