"""On its defaults, `deploy.start` gives a model no worse than stock Flower does."""

import itertools
import json
import warnings

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Message, MetricRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

from flcommon.records import to_record
from flserver import deploy
from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from netsim.fixed_grid import FixedGrid, FixedSite
from tests.support.numpy_apps import WAYS, grid_of, site_app, start, trained

SLOW_LINK = 2e4  # bytes a second
each_way = pytest.mark.parametrize("way", WAYS)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def toward(goals, rate=0.3):
    def fit(site, model, _):
        return {"w": model["w"] + np.float32(rate) * (goals[site] - model["w"])}, {}

    return fit


def summary(out):
    return json.loads((out / "summary.json").read_text())


# Slow sites


@each_way
@pytest.mark.parametrize("slow_examples", [10, 200])
def test_each_site_weighs_its_share_of_the_data(way, slow_examples):
    examples = np.array([30, 20, 20, slow_examples])

    def fit(site, model, _):
        return {"votes": model["votes"] + np.eye(4)[site]}, {"num-examples": int(examples[site])}

    grid = grid_of(fit, [1, 1, 1, 7])
    votes = trained(way, grid, {"votes": np.zeros(4)}, 30)["votes"]
    assert votes == pytest.approx(30 * examples / examples.sum())


@each_way
def test_the_delivered_model_holds_every_sites_last_update(way):
    def fit(site, model, config):
        return {"rounds": np.eye(4)[site] * 4 * config["server-round"]}, {}

    model = trained(way, grid_of(fit, [1, 1, 1, 9]), {"rounds": np.zeros(4)}, 13)
    assert model["rounds"] == pytest.approx([13] * 4)


@each_way
@pytest.mark.parametrize("more_data", [0, 700], ids=["small", "big"])
def test_the_classes_of_a_slow_site_are_learnt(way, more_data):
    inputs, labels = datasets.load_digits(return_X_y=True)
    inputs, rare = inputs / 16, labels >= 8
    common = np.flatnonzero(~rare[:1400])
    own = np.concatenate([np.flatnonzero(rare[:1400]), common[:more_data]])
    shares = [*np.array_split(common[more_data:], 3), np.random.default_rng(0).permutation(own)]

    def fit(site, model, _):
        w = model["w"]
        for rows in np.array_split(shares[site], 10):
            odds = np.exp(inputs[rows] @ w)
            error = odds / odds.sum(1, keepdims=True) - np.eye(10)[labels[rows]]
            w = w - 0.5 * inputs[rows].T @ error / len(rows)
        return {"w": w}, {"num-examples": len(shares[site])}

    def recall(way):
        w = trained(way, grid_of(fit, [1, 1, 1, 6]), {"w": np.zeros((64, 10))}, 25)["w"]
        return ((inputs @ w).argmax(1) == labels)[1400:][rare[1400:]].mean()

    assert recall(way) >= recall("stock") - 0.02 > 0.3


def test_no_reply_with_further_arrays_is_shown_to_a_strategy_twice():
    class Summing(FedAvg):
        def aggregate_train(self, server_round, replies):
            seen.extend(int(reply.content.pop("control")["n"].numpy()) for reply in replies)
            return super().aggregate_train(server_round, replies)

    def with_control(app):
        def call(task, context):
            reply = app(task, context)
            reply.content["control"] = to_record({"n": np.array(next(numbers))})
            return reply

        return call

    seen, numbers, fit = [], itertools.count(), toward([normal(4, 4)] * 4)
    grid = FixedGrid(
        [FixedSite(with_control(site_app(n, fit)), 1 + 4 * (n == 3)) for n in range(4)]
    )
    start("own", grid, {"w": np.zeros((4, 4))}, 12, Summing, evaluate_every=0)
    assert sorted(seen) == list(range(48))


def test_a_diverged_run_is_no_success(tmp_path):
    def fit(site, model, _):
        size = float(np.square(model["w"]).mean())
        return {"w": -3 * model["w"]}, {"loss": size}

    with pytest.raises(RunError, match=r"diverged.*loss"):
        start("own", grid_of(fit, [1, 1]), {"w": normal(4, 4)}, 16, out=tmp_path)
    assert not (tmp_path / "summary.json").exists()


def test_divergence_goes_by_the_main_loss_from_the_initial_model_on():
    def run(first, later):
        def evaluate(number, _):
            return MetricRecord(later if number else first)

        start("own", grid_of(toward([1, 1]), [1, 1]), {"w": np.zeros(1)}, 3, evaluate_fn=evaluate)

    run({"loss": 2, "kl_loss": 0}, {"loss": 1, "kl_loss": 500})
    with pytest.raises(RunError, match="diverged: server/mse went from 2 "):
        run({"mse": 2}, {"mse": 1e9})


@each_way
def test_a_regression_on_unscaled_features_bears_a_slow_link(way):
    inputs, labels = datasets.load_breast_cancer(return_X_y=True)

    def fit(site, model, _):
        learner = LogisticRegression(warm_start=True, max_iter=20)
        learner.coef_, learner.intercept_ = model["coef"], model["intercept"]
        with warnings.catch_warnings(action="ignore"):
            learner.fit(inputs[site::3], labels[site::3])
        return {"coef": learner.coef_, "intercept": learner.intercept_}, {}

    first = {"coef": np.zeros((1, 30)), "intercept": np.zeros(1)}
    model = trained(way, grid_of(fit, [1] * 3, bytes_per_s=100), first, 12)
    assert ((inputs @ model["coef"][0] + model["intercept"] > 0) == labels).mean() > 0.91


# Structure


@pytest.mark.parametrize("bytes_per_s", [1e12, SLOW_LINK], ids=["whole", "coded"])
@pytest.mark.parametrize(
    ("way", "strategy"),
    [
        ("none", FedAvg),
        ("own", FedAvg),
        ("own", lambda: FedAvgM(server_momentum=0.9)),
        ("own", FedAdam),
    ],
)
def test_what_all_sites_keep_the_global_model_keeps(way, strategy, bytes_per_s, tmp_path):
    rank, mask = np.random.default_rng(9).random((64, 64)), np.triu(np.full((20, 20), -np.inf), 1)

    def fit(site, model, config):
        assert model["spread"].min() > 0
        step = {n: 0.9 * model[n] + 0.1 * normal(64, 64, seed=site + 1) for n in ("a", "pruned")}
        return model | {
            "a": step["a"],
            "same": step["a"],
            "flipped": step["a"].T,
            "pruned": step["pruned"] * (rank > 0.05 * config["server-round"]),
            "spread": model["spread"] * np.float32(0.1) + np.float32(1e-7),
            "lowest seen": np.minimum(model["lowest seen"], np.float32(site)),
        }, {}

    first = {name: normal(64, 64) for name in ("a", "same", "pruned", "frozen")}
    first |= {"flipped": first["a"].T, "spread": np.ones((20, 20), np.float32) + np.eye(20, k=1)}
    first |= {"mask": mask, "lowest seen": np.array(np.inf, np.float32)}
    grid = grid_of(fit, [1, 1, 1, 5], bytes_per_s)
    with np.errstate(invalid="ignore"):  # Flower's optimisers subtract infinities.
        model = trained(way, grid, first, 12, strategy, out=tmp_path, method="fedavg")
    assert np.array_equal(model["pruned"] != 0, rank > 0.6)
    assert np.array_equal(model["same"], model["a"]) and np.array_equal(
        model["flipped"].T, model["a"]
    )
    assert np.array_equal(model["mask"], mask) and np.array_equal(model["frozen"], first["frozen"])
    assert model["spread"].min() > 0 and np.isfinite(model["lowest seen"])
    assert summary(tmp_path)["updates_refused"] == summary(tmp_path)["tasks_failed"] == 0


@pytest.mark.parametrize("codec", ["", "int4"])
@pytest.mark.parametrize("way", WAYS)
def test_arrays_that_no_site_returns_become_the_sites_own(way, codec):
    def fit(site, model, config):
        assert ("head" in model) == (config["server-round"] == 1)
        return {"body": model["body"] + 1}, {}

    first = {"head": normal(20, 20), "body": np.zeros((20, 20), np.float32)}
    model = trained(way, grid_of(fit, [1, 1]), first, 4, codec=codec)
    assert list(model) == list(trained("stock", grid_of(fit, [1, 1]), first, 4)) == ["body"]
    assert model["body"] == pytest.approx(4)


@each_way
@pytest.mark.parametrize(("early", "late"), [("a", "ab"), ("ab", "a")], ids=["thaws", "freezes"])
def test_the_arrays_that_sites_return_may_change(way, early, late):
    def fit(site, model, config):
        names = early if config["server-round"] < 3 else late
        return {name: model.get(name, np.zeros(2)) + 1 + site for name in names}, {}

    first = {"a": np.zeros(2), "b": np.zeros(2)}
    ours, stock = (trained(w, grid_of(fit, [1, 1.1, 1.2, 1.3]), first, 5) for w in (way, "stock"))
    assert {n: list(a) for n, a in ours.items()} == {n: list(a) for n, a in stock.items()}


def test_an_array_that_the_model_lacks_is_refused_at_once_by_name():
    grid = grid_of(lambda site, model, _: (model | {"extra": np.ones(2)}, {}), [1, 1])
    with pytest.raises(RunError, match="'extra' is not in the model"):
        start("own", grid, {"w": np.ones(2)}, 3, method="hybridflow")
    assert grid.now() < 2


def test_weights_that_began_as_integers_are_not_rounded_in_silence():
    grid = grid_of(lambda site, model, _: ({"w": model["w"] + 0.3}, {}), [1, 1])
    with pytest.raises(RunError, match="'w' holds fractions, but began as int64"):
        start("own", grid, {"w": np.array([0, 0])}, 3, method="hybridflow")


def test_one_site_may_move_where_the_others_stand_still():
    grid = grid_of(lambda site, model, _: ({"w": model["w"] + 4 * (site == 3)}, {}), [1] * 4)
    assert trained("own", grid, {"w": np.zeros(1)}, 3)["w"] == 3


# The strategy


class Decaying(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["rate"] /= 2
        tasks = super().configure_train(server_round, arrays, config, grid)
        return [Message(t.content, t.metadata.dst_node_id, "train.adapt", ttl=77) for t in tasks]


def add_rate(site, model, config):
    assert config.keys() == {"rate", "server-round"}
    return {"w": model["w"] + config["rate"]}, {}


def test_a_strategys_config_and_message_type_and_ttl_are_kept_also_across_a_resume(tmp_path):
    class Watched(FixedGrid):
        def push_messages(self, messages):
            lives.update(message.metadata.ttl for message in messages)
            return super().push_messages(messages)

    lives, options = set(), {"out": tmp_path, "resume": True, "evaluate_every": 0}
    for rounds in (2, 4):
        grid = Watched([FixedSite(site_app(n, add_rate, action="adapt")) for n in range(2)])
        config = ConfigRecord({"rate": 16.0})
        model = trained(
            "own", grid, {"w": np.zeros(1)}, rounds, Decaying, train_config=config, **options
        )
    assert (model["w"], lives) == (8 + 4 + 2 + 1, {77})


def test_no_site_is_left_behind_while_the_strategy_changes_its_config():
    grid, config = grid_of(add_rate, [1, 1, 1, 9], action="adapt"), ConfigRecord({"rate": 1.0})
    model = trained("own", grid, {"w": np.zeros(1)}, 12, Decaying, train_config=config)
    assert model["w"] == pytest.approx(1 - 0.5**12)


@pytest.mark.parametrize("name", ["0", "w"])
def test_a_server_optimiser_steps_as_under_flower_and_keeps_its_odd_attributes(name, tmp_path):
    def strategy():
        made = FedAdam()
        made.classes, made.by_pair = np.array(["cat", "dog"]), {(1, 2): np.ones(1)}
        return made

    def fit(site, model, _):
        return {name: model[name] + (normal(9, seed=site) - model[name]) / 50}, {}

    first = {name: normal(9, seed=7)}
    ours = trained("own", grid_of(fit, [1, 1]), first, 10, strategy, out=tmp_path)
    stock = trained("stock", grid_of(fit, [1, 1]), first, 10, strategy)
    np.testing.assert_allclose(ours[name], stock[name], atol=1e-4)


def test_a_strategy_may_change_the_model_that_it_sends():
    class Halving(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            arrays["w"] = Array(arrays["w"].numpy() / 2)
            return super().configure_train(server_round, arrays, config, grid)

    grid = grid_of(lambda site, model, _: ({"w": model["w"] + 1}, {}), [1, 1, 1, 9], SLOW_LINK)
    model = trained("own", grid, {"w": np.zeros((70, 70), np.float32)}, 8, Halving)
    assert model["w"] == pytest.approx(2 - 0.5**7)


def test_a_methods_local_steps_win_over_the_train_config():
    asked = []

    def fit(site, model, config):
        asked.append(config["local-steps"])
        return {"w": model["w"] + 1}, {"steps": config["local-steps"]}

    seconds = [lambda task, s=s: s * task.content["config"].get("local-steps", 0) for s in (1, 3)]
    config = ConfigRecord({"local-steps": 20})
    start(
        "none",
        grid_of(fit, seconds),
        {"w": np.zeros(1)},
        8,
        method="fedcompass",
        train_config=config,
    )
    assert asked[:2] == [20, 20] and min(asked) < 10


class OwnLoop(FedAvg):
    def start(self, *arguments, **options):
        return super().start(*arguments, **options)


@pytest.mark.parametrize(
    ("strategy", "way_out"), [(OwnLoop, "on_round"), (legacy.FedAvg, "flwr.serverapp.strategy")]
)
def test_a_strategy_that_cannot_be_honoured_is_refused_before_the_grid_is_touched(
    strategy, way_out
):
    with pytest.raises(InputError, match=way_out):
        deploy.start(strategy(), None, to_record({"w": np.zeros(1)}))


def test_a_legacy_client_is_refused_at_its_first_task():
    app = ClientApp(client_fn=lambda context: NumPyClient().to_client())
    grid = FixedGrid([FixedSite(app), FixedSite(app)])
    with pytest.raises(InputError, match=r"NumPyClient.*@app.train"):
        start("own", grid, {"w": np.zeros(1)}, 3)
