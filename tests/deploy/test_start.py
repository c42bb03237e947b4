"""`deploy.start` and `hybridflow client` as an operator calls them."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedAvgM

from flclient import site
from flserver import deploy
from flserver.grids.stream import StreamGrid
from hybridflow_utils.errors import InputError
from testbed import keys
from tests.support import flower, streams


def first_weight(_, arrays):
    return MetricRecord({"first": float(arrays["w0"].numpy()[0])})


def test_a_synchronous_run_gives_what_the_stock_strategy_gives():
    common = {"train_config": ConfigRecord({"sleep": 0}), "evaluate_fn": first_weight}
    with StreamGrid("127.0.0.1:0") as grid:
        for name in "ab":
            streams.serve(grid.address, name)
        ours, stock = (FedAvgM(fraction_evaluate=0, server_momentum=0.5) for _ in range(2))
        result = deploy.start(ours, grid, streams.model(), 3, method="smartflow", **common)
        expected = stock.start(grid, streams.model(), 3, **common)
    assert result.arrays["w0"].numpy() == pytest.approx(expected.arrays["w0"].numpy())
    assert result.evaluate_metrics_serverapp == expected.evaluate_metrics_serverapp
    assert result.train_metrics_clientapp == {n: MetricRecord({"tasks": n}) for n in (1, 2, 3)}
    assert result.evaluate_metrics_clientapp == {}


def test_an_empty_string_from_a_run_config_leaves_a_setting_unset():
    with StreamGrid("127.0.0.1:0") as grid:
        streams.serve(grid.address, "a")
        empty = dict.fromkeys(["codec", "deadline_s", "controller", "out"], "")
        result = deploy.start(None, grid, streams.model(), 1, method="smartflow", **empty)
    assert first_weight(1, result.arrays)["first"] == 1


def test_with_nothing_to_resume_a_run_says_so_and_starts_at_the_beginning(tmp_path, caplog):
    options = {"evaluate_fn": first_weight, "out": tmp_path, "resume": True}
    with StreamGrid("127.0.0.1:0") as grid:
        streams.serve(grid.address, "a")
        result = deploy.start(None, grid, streams.model(), 1, method="smartflow", **options)
    assert f"{tmp_path} holds nothing to resume" in caplog.text
    assert list(result.evaluate_metrics_serverapp) == [0, 1]


def evaluating_app(key="first", gate=None):
    app = ClientApp()
    app.train()(streams.add_one)

    @app.evaluate()
    def evaluate(message, _):
        if gate:
            gate.wait(streams.PATIENCE_S)
        first = first_weight(0, message.content["arrays"])["first"]
        metrics = {key: first * message.content["config"]["times"], "num-examples": 1}
        return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

    return app


@pytest.mark.parametrize("other", ["evaluates", "cannot", "hangs", "reports other metrics"])
def test_clients_evaluate_each_round_and_none_can_lose_the_model(other):
    gate = threading.Event()
    apps = {
        "evaluates": evaluating_app(),
        "cannot": streams.app,
        "hangs": evaluating_app("unheard", gate),
        "reports other metrics": evaluating_app("odd"),
    }
    with StreamGrid("127.0.0.1:0") as grid:
        streams.serve(grid.address, "a", evaluating_app())
        streams.serve(grid.address, "b", apps[other])
        deadline_s = 4 if other == "hangs" else streams.PATIENCE_S
        options = {"evaluate_config": ConfigRecord({"times": 10}), "deadline_s": deadline_s}
        result = deploy.start(FedAvg(), grid, streams.model(), 2, method="smartflow", **options)
        gate.set()
    assert first_weight(2, result.arrays)["first"] == 2
    odd = other == "reports other metrics"
    expected = {n: MetricRecord({} if odd else {"first": 10.0 * n}) for n in (1, 2)}
    assert result.evaluate_metrics_clientapp == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"deadline": 3}, "did you mean 'deadline_s'"),
        ({"resume": True}, "set out"),
        ({"controller": "tcp://127.0.0.1:1"}, "server_address"),
        ({"controller": "localhost:1", "server_address": "127.0.0.1"}, "tcp://"),
    ],
)
def test_a_mistake_is_named_before_the_grid_is_touched(options, cause):
    with pytest.raises(InputError, match=cause):
        deploy.start(FedAvg(), None, streams.model(), **options)


def test_the_example_folder_trains_on_the_stream_under_mutual_tls(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(flower.EXAMPLE), *sys.path])
    from digits_app import task

    keys.make(tmp_path, [], ["s0", "s1"])
    with ThreadPoolExecutor() as pool, StreamGrid("127.0.0.1:0", tmp_path / "server") as grid:
        for part in range(2):
            who = (f"s{part}", tmp_path / "sites" / f"s{part}")
            config = f"partition-id={part} num-partitions=2"
            pool.submit(site.main, str(flower.EXAMPLE), grid.address, *who, node_config=config)
        result = deploy.start(FedAvg(), grid, task.initial_arrays(), 5)
    assert task.evaluate(5, result.arrays)["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("app", "node_config", "cause"),
    [
        ("nowhere", "", "neither a Flower app's folder"),
        (str(flower.EXAMPLE / "digits_app"), "", "not a Flower app"),
        ("json:loads", "", "not a Flower ClientApp"),
        ("no_such_module:app", "", "cannot import"),
        ("tests.support.streams:app", "path=/data", "node config"),
    ],
)
def test_a_client_names_a_mistake(app, node_config, cause, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match=cause):
        site.main(app, "127.0.0.1:1", "a", node_config=node_config)
