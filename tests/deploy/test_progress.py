"""What an operator sees of a run: the sites' evaluation, the monitored metric and `on_round`."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg

from flserver.aggregation import strategy as strategies
from flserver.errors import RunError
from flserver.results.site_evaluation import SAMPLE_WAIT_S
from tests.support.numpy_apps import WAYS, grid_of, start

ZERO = {"w": np.zeros(1)}


def add_one(site, model, _):
    return {"w": model["w"] + 1}, {"train_loss": 1 / (1 + float(model["w"][0]))}


def best_at_four(site, model, _):
    w = float(model["w"][0])
    return {
        "mse": (w - 4) ** 2 + site,
        "auc": 0.1 * w,
        "recalls": [w, -w],
        "num-examples": 1 + site,
    }


def grid(seconds=(1, 1)):
    return grid_of(add_one, seconds, evaluate=best_at_four)


def rows(out, **wanted):
    with (out / "metrics.csv").open(newline="") as file:
        found = [row for row in csv.DictReader(file) if wanted.items() <= row.items()]
    return {int(row["round"]): float(row["value"]) for row in found}


@pytest.mark.parametrize("way", WAYS)
def test_sites_evaluate_every_round_as_under_flower(way):
    ours, stock = (start(each, grid(), ZERO, 5) for each in (way, "stock"))
    assert list(ours.evaluate_metrics_clientapp) == [1, 2, 3, 4, 5]
    assert ours.evaluate_metrics_clientapp == stock.evaluate_metrics_clientapp
    assert ours.train_metrics_clientapp == stock.train_metrics_clientapp


@pytest.mark.parametrize(("every", "rounds"), [(3, [3, 6, 7]), (0, [])])
def test_evaluate_every(every, rounds):
    result = start("none", grid(), ZERO, 7, evaluate_every=every)
    assert list(result.evaluate_metrics_clientapp) == rounds


def test_each_metric_is_kept_for_each_site(tmp_path):
    start("own", grid(), ZERO, 2, out=tmp_path, evaluate_fn=lambda n, _: MetricRecord({"n": n}))
    assert rows(tmp_path, source="site1", name="mse") == {1: 10, 2: 5}
    assert rows(tmp_path, source="site0", name="recalls[1]") == {1: -1, 2: -2}
    assert rows(tmp_path, source="site0", name="train/train_loss") == {1: 1, 2: 0.5}
    assert rows(tmp_path, source="all", name="mse") == pytest.approx({1: 9 + 2 / 3, 2: 4 + 2 / 3})
    assert rows(tmp_path, source="server") == {1: 1, 2: 2}


def test_evaluation_does_not_bring_back_the_wait_for_a_straggler(tmp_path):
    sites = grid([1, 1, 1, 1, 1, 1, 1, 1, 8])
    result = start("own", sites, ZERO, 30, out=tmp_path, method="drop")
    assert list(result.evaluate_metrics_clientapp) == list(range(1, 31))
    assert sites.now() < 0.5 * 30 * 16
    own = rows(tmp_path, source="site8", name="auc")
    assert own == pytest.approx({number: 0.1 * number for number in own})
    assert 2 < len(own) < 30


def test_a_coded_evaluation_is_of_the_delivered_model_and_costs_little():
    goals = np.random.default_rng(0).standard_normal((3, 100, 100), np.float32)

    def fit(site, model, _):
        return {"w": model["w"] + (goals[site] - model["w"]) / 10}, {}

    def score(model):
        return {"loss": float(np.square(model["w"] - goals[:2].mean(0)).mean())}

    def at_server(_, arrays):
        return MetricRecord(score({"w": arrays["w"].numpy()}))

    sites = grid_of(fit, [1, 1], 1e4, evaluate=lambda site, model, _: score(model))
    result = start("none", sites, {"w": goals[2]}, 12, evaluate_fn=at_server, codec="int4")
    for number, metrics in result.evaluate_metrics_clientapp.items():
        assert metrics["loss"] == pytest.approx(
            result.evaluate_metrics_serverapp[number]["loss"], 0.02
        )
    assert sites.bytes_sent < 0.3 * 12 * 2 * 3 * goals[0].nbytes


@pytest.mark.parametrize(
    ("settings", "last", "best"),
    [
        ({"monitor": "mse", "patience": 2}, 6, 4),
        ({"monitor": "mse", "target_accuracy": 2.0}, 3, 3),
        ({"monitor": "site0/mse", "target_accuracy": 0.0}, 4, 4),
        ({"monitor": "auc", "target_accuracy": 0.45}, 5, 5),
        ({"monitor": "auc", "monitor_goal": "min", "patience": 1}, 2, 1),
        ({"monitor": "train_loss"}, 9, 9),
    ],
)
def test_any_metric_is_the_target_the_early_stop_and_the_best(settings, last, best, tmp_path):
    for resume in (False, True):
        result = start("own", grid(), ZERO, 9, out=tmp_path, resume=resume, **settings)
        summary = json.loads((tmp_path / "summary.json").read_text())
        assert (summary["rounds"], summary["best_round"]) == (last, best)
        assert result.arrays["w"].numpy() == last
        assert safetensors.numpy.load_file(tmp_path / "best.safetensors")["w"] == best


def test_an_absent_site_does_not_make_a_round_look_better(tmp_path):
    def hard_for_the_slow(site, model, _):
        return {"loss": 100 * (site == 3) + 1 / float(model["w"][0])}

    sites = grid_of(add_one, [1, 1, 1, 8], evaluate=hard_for_the_slow)
    start("own", sites, ZERO, 20, out=tmp_path, method="drop")
    losses = rows(tmp_path, source="all", name="loss")
    assert [losses[number] for number in range(10, 21)] == pytest.approx([25.1] * 11, abs=0.3)


def test_a_mistyped_monitor_is_named_after_the_first_round():
    sites = grid()
    with pytest.raises(RunError, match=r"no 'acu'.*auc, mse"):
        start("own", sites, ZERO, 50, monitor="acu")
    assert sites.now() < 5


def test_each_round_logs_a_line_and_calls_on_round(caplog):
    calls = []

    def on_round(number, arrays, metrics):
        calls.append((number, float(arrays["w"].numpy()[0]), metrics["auc"], metrics["site1/mse"]))

    with caplog.at_level("INFO", "flserver"):
        start("none", grid(), ZERO, 2, on_round=on_round)
    assert calls == [(1, 1, pytest.approx(0.1), 10), (2, 2, pytest.approx(0.2), 5)]
    assert sum("all/auc" in line for line in caplog.messages) == 2


def test_a_strategy_that_steers_by_the_evaluation_gets_it_in_time():
    class Steering(FedAvg):
        rate = 1.0

        def aggregate_evaluate(self, server_round, replies):
            metrics = super().aggregate_evaluate(server_round, replies)
            self.rate = 1 / metrics["mse"]
            return metrics

        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(
                server_round, arrays, ConfigRecord({"rate": self.rate}), grid
            )

    def fit(site, model, config):
        return {"w": model["w"] + config["rate"]}, {}

    ours, stock = (
        start(way, grid_of(fit, [1, 2], evaluate=best_at_four), ZERO, 6, Steering)
        .arrays["w"]
        .numpy()
        for way in ("own", "stock")
    )
    assert ours == pytest.approx(stock)


def test_a_strategy_that_keeps_its_evaluations_finds_the_last_one():
    class Keeping(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            kept[server_round] = super().aggregate_evaluate(server_round, replies)

        def configure_train(self, server_round, arrays, config, grid):
            assert server_round - 1 in kept
            return super().configure_train(server_round, arrays, config, grid)

    kept = {0: None}
    start("own", grid(), ZERO, 4, Keeping)
    assert list(kept) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("spoiled", [1, 2])
def test_a_run_has_diverged_only_if_the_loss_of_most_sites_has(odd, spoiled):
    def loss(site, model, _):
        return {"loss": odd if site < spoiled and model["w"] >= 2 else 1.0}

    def fit(site, model, config):
        return {"w": model["w"] + 1}, loss(site, model, config)

    sites = grid_of(fit, [1, 1, 1], evaluate=loss)
    if spoiled == 1:
        assert start("own", sites, ZERO, 3).arrays["w"].numpy() == 3
    else:
        with pytest.raises(RunError, match=r"diverged: site./.*loss went from 1 to"):
            start("own", sites, ZERO, 3)


def test_a_loss_that_is_not_yet_known_or_not_a_number_ends_no_run():
    def evaluate(number, _):
        return MetricRecord({"loss": {0: 0, 2: np.nan, 3: np.nan}.get(number, 5000 - number)})

    result = start("own", grid(), ZERO, 6, evaluate_fn=evaluate, monitor="loss", patience=2)
    assert result.arrays["w"].numpy() == 6


@pytest.fixture
def clock(monkeypatch):
    """The seconds that strategies have slept, which take no real time."""
    slept = []
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", slept.append)
    monkeypatch.setattr(strategies, "time", SimpleNamespace(monotonic=lambda: sum(slept)))
    return slept


def test_a_strategy_may_take_its_time_to_configure_the_evaluation(clock):
    class Slow(FedAvg):
        def configure_evaluate(self, server_round, arrays, config, grid):
            for _ in range(2):
                clock.append(600)
                grid.get_node_ids()
            return super().configure_evaluate(server_round, arrays, config, grid)

    assert list(start("own", grid(), ZERO, 3, Slow).evaluate_metrics_clientapp) == [1, 2, 3]


def test_sites_that_are_too_few_to_evaluate_are_waited_for_once(clock):
    result = start("own", grid(), ZERO, 5, lambda: FedAvg(min_evaluate_nodes=3))
    assert (result.arrays["w"].numpy(), result.evaluate_metrics_clientapp) == (5, {})
    assert sum(clock) == SAMPLE_WAIT_S + 1


def test_an_evaluations_metric_goes_before_trainings_of_that_name(tmp_path):
    def fit(site, model, _):
        return {"w": model["w"] + 1}, {"mse": -float(model["w"][0])}

    sites = grid_of(fit, [1, 1], evaluate=best_at_four)
    start("own", sites, ZERO, 12, out=tmp_path, monitor="mse", evaluate_every=2)
    assert json.loads((tmp_path / "summary.json").read_text())["best_round"] == 4


def test_a_round_that_the_sites_still_evaluate_is_kept_when_the_run_fails(tmp_path):
    class OutOfBudget(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            if server_round == 4:
                raise LookupError
            return super().configure_train(server_round, arrays, config, grid)

    with pytest.raises(LookupError):
        start("own", grid(), ZERO, 9, OutOfBudget, out=tmp_path)
    assert len((tmp_path / "rounds.csv").read_text().splitlines()) == 1 + 3
