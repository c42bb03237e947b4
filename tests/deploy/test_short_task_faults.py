"""Short tasks with apps and sites that are not as they should be."""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest

from flserver.methods.tuned import Tuned
from tests.support.numpy_apps import grid_of, start, trained

ZERO = {"votes": np.zeros(4)}
WHOLE_TASKS = {"short_tasks": False}


class Sites:
    """Each step of a site adds one to the site's own entry. Subclasses have the faults."""

    whole, step_s, start_up_s = (120,) * 4, (0.1,) * 4, 0

    def __init__(self):
        self.tasks, self.done = defaultdict(list), Counter()
        seconds = [lambda task, site=site: self._seconds(site, task) for site in range(4)]
        self.grid = grid_of(self.fit, seconds)

    def _seconds(self, site, task):
        return self.start_up_s + self.step_s[site] * self.steps(site, task.content["config"])

    def steps(self, site, config):
        return config.get("local-steps", self.whole[site])

    def metrics(self, site, steps, config):
        return {"steps": steps}

    def fit(self, site, model, config):
        steps = self.steps(site, config)
        self.tasks[site, config["server-round"]].append(steps)
        self.done[site] += steps
        return {"votes": model["votes"] + steps * np.eye(4)[site]}, self.metrics(
            site, steps, config
        )

    def votes(self, rounds, **options):
        return trained("none", self.grid, ZERO, rounds, evaluate_every=0, **options)["votes"]


class Cumulative(Sites):
    def metrics(self, site, steps, config):
        return {"steps": self.done[site]}


class OneIgnores(Sites):
    def steps(self, site, config):
        return super().steps(site, config if site else {})


class AllIgnore(Sites):
    def steps(self, site, config):
        return self.whole[site]


@pytest.mark.parametrize("app", [Cumulative, OneIgnores, AllIgnore])
@pytest.mark.parametrize("rounds", [2, 4])
def test_other_steps_than_were_asked_for_give_the_model_of_whole_tasks(app, rounds, tmp_path):
    assert app().votes(rounds, out=tmp_path) == pytest.approx([rounds * 30] * 4)
    assert json.loads((tmp_path / "summary.json").read_text())["steps_undone"] == 0


class Loading(Sites):
    """It loads its data in every task."""

    start_up_s = 30


def test_an_app_with_a_long_start_up_goes_back_to_whole_tasks():
    app = Loading()
    app.votes(6)
    assert [app.tasks[0, number] for number in range(2, 7)] == [[12, 12, 120]] + [[120]] * 4


def test_a_short_start_up_makes_the_exchanges_fewer():
    app = Loading()
    app.start_up_s = 3
    app.votes(4)
    assert app.tasks[0, 3] == app.tasks[0, 4] == [40] * 3


class FewSlowSteps(Sites):
    whole, step_s = (120, 120, 120, 2), (0.1, 0.1, 0.1, 60)


def test_a_site_with_few_slow_steps_does_not_take_one_in_every_exchange():
    short, whole = FewSlowSteps(), FewSlowSteps()
    short.votes(10), whole.votes(10, options=WHOLE_TASKS)
    assert short.grid.now() == whole.grid.now()


class Joining(Sites):
    """The last site connects in the third exchange of round 2."""

    def __init__(self):
        super().__init__()
        everyone = self.grid.sites()
        self.grid.sites = lambda: dict(list(everyone.items())[: 4 if self.done[0] > 150 else 3])


def test_a_site_that_joins_in_mid_round_starts_with_the_next():
    app = Joining()
    app.votes(4)
    assert app.tasks[0, 2] == [12] * 10
    assert [app.tasks[3, number] for number in (2, 3, 4)] == [[], [120], [12] * 10]


class Failing(Sites):
    def __init__(self, fails):
        super().__init__()
        self._fails = fails

    def fit(self, site, model, config):
        if self._fails(site, config):
            raise KeyError("momentum")
        return super().fit(site, model, config)


@pytest.mark.parametrize("sites", [[0], [0, 1, 2, 3]])
def test_sites_that_fail_only_in_short_tasks_get_whole_ones(sites):
    app = Failing(lambda site, config: site in sites and "local-steps" in config)
    app.votes(4)
    assert [app.tasks[0, number] for number in (2, 3, 4)] == [[120]] * 3


def test_a_site_that_fails_in_any_task_leaves_the_others_their_short_ones():
    app = Failing(lambda site, config: site == 0 and config["server-round"] > 1)
    app.votes(4)
    assert app.tasks[1, 3] == app.tasks[1, 4] == [12] * 10


class Diverging(Sites):
    """Every site's momentum becomes NaN in one task."""

    def __init__(self):
        super().__init__()
        self._speeds = {}

    def fit(self, site, model, config):
        model, metrics = super().fit(site, model, config)
        speed = self._speeds[site] if config.get("keep-momentum") else 0
        self._speeds[site] = np.nan if self.done[site] == 120 + 36 else speed
        return {"votes": model["votes"] + self._speeds[site]}, metrics


def test_the_momentum_of_a_failed_task_is_not_kept():
    app = Diverging()
    assert app.votes(3) == pytest.approx([90] * 4)
    assert app.tasks[0, 3] == [12] * 10


class Fragile(Sites):
    """It cannot train from beyond the mean of its first models."""

    def fit(self, site, model, config):
        if config["server-round"] == 1:
            return {"votes": np.array([4.0, -4, 4, -4]) + site}, {"steps": 120}
        if not np.allclose(model["votes"], [5.5, -2.5, 5.5, -2.5]):
            raise FloatingPointError
        return model, {"steps": self.steps(site, config)}


def test_the_step_before_the_first_short_tasks_can_be_undone():
    assert Fragile().votes(2) == pytest.approx([5.5, -2.5, 5.5, -2.5])


class Counting(Sites):
    """Site 0 has twice the data, and all report the examples that they saw in the task."""

    whole = (240, 120, 120, 120)

    def metrics(self, site, steps, config):
        return {"steps": float(steps), "num-examples": 32 * steps}


class Growing(Sites):
    def metrics(self, site, steps, config):
        grown = site == 0 and config["server-round"] > 1
        return {"steps": steps, "num-examples": 300 if grown else 100}


@pytest.mark.parametrize("app", [Counting, Growing])
def test_each_site_weighs_as_under_stock_flower(app):
    assert app().votes(2) == pytest.approx(trained("stock", app().grid, ZERO, 2)["votes"])


class OwnConfig(Tuned):
    def assign(self, idle, round_):
        return {client: {"mine": 1} for client in idle if client not in round_.served}


def test_a_subclass_keeps_one_task_a_round():
    app = Sites()
    app.votes(3, method=f"{__name__}:OwnConfig")
    assert list(app.tasks.values()) == [[120]] * 12


class Unequal(Sites):
    step_s, start_up_s = (0.1, 0.1, 0.15, 0.3), 1

    def fit(self, site, model, config):
        steps = self.steps(site, config)
        pull = (
            np.eye(4)[site] + [1, -1, 1, -1] + np.sin(50 * model["votes"] + site) - model["votes"]
        )
        return {"votes": model["votes"] + steps / 1000 * pull}, {"steps": steps}


@pytest.mark.parametrize("last", [1, 3])
def test_a_resumed_run_gives_the_model_of_an_undisturbed_one(last, tmp_path):
    def kill(number, *_):
        if number == last:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start("none", Unequal().grid, ZERO, 6, evaluate_every=0, out=tmp_path, on_round=kill)
    assert np.array_equal(Unequal().votes(6, out=tmp_path, resume=True), Unequal().votes(6))


class Startled(Sites):
    """Its changes are 200 times as large in the fourth task of round 2."""

    def __init__(self):
        super().__init__()
        self.keeps = []

    def fit(self, site, model, config):
        trained, metrics = super().fit(site, model, config)
        number = config["server-round"]
        if (site, number) == (0, 2):
            self.keeps.append(config["keep-momentum"])
        factor = 200 if number == 2 and len(self.tasks[site, 2]) == 4 else 1
        change = factor * (trained["votes"] - model["votes"]) * [1, -1, 1, -1]
        return {"votes": model["votes"] + change}, metrics


def test_momentum_starts_anew_after_a_step_is_undone():
    app = Startled()
    app.votes(20)
    assert app.keeps == [False, True, True, True, False] + [True] * 6


def test_an_app_without_evaluation_is_no_failure(caplog):
    start("none", Sites().grid, ZERO, 2)
    assert "the client app failed" not in caplog.text
