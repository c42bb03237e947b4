"""An app that declares nothing gets the model that `strategy.start` gives, on every grid."""

import contextlib
import functools
import json
import threading

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, FedXgbBagging

from flclient import stream
from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.workload import Workload
from flcommon.records import from_record, to_record
from flserver import deploy
from flserver.grids.base import Site
from flserver.grids.stream import StreamGrid
from netsim.fixed_grid import FixedGrid, FixedSite
from netsim.grid import VirtualGrid
from tests.deploy import random_apps
from tests.deploy.random_apps import SITES, app
from tests.simulation.test_virtual_grid import PrivateLines
from tests.support import streams
from tests.support.numpy_apps import WAYS, grid_of, start, trained
from tests.transport.test_superlink import Node, flower  # noqa: F401


def fixed_grid():
    """One site is slow, and so are all links."""
    contexts = [Context(0, 0, {"partition-id": n}, RecordDict(), {}) for n in range(SITES)]
    return FixedGrid([FixedSite(app, 9 if n == 1 else 1, 1e4, c) for n, c in enumerate(contexts)])


@functools.cache
def under_flower(seed, sampled):
    return random_apps.run(seed, fixed_grid(), sampled=sampled)


def assert_as_under_flower(seed, grid, sampled=True):
    ours, stock = random_apps.run(seed, grid, deploy.start, sampled), under_flower(seed, sampled)
    model, expected = from_record(ours.arrays), from_record(stock.arrays)
    assert [(n, a.dtype, a.shape) for n, a in model.items()] == [
        (n, a.dtype, a.shape) for n, a in expected.items()
    ]
    for name, array in expected.items():
        rounding = 1e-4 * np.abs(array[np.isfinite(array)]).max()
        np.testing.assert_allclose(model[name], array, 0, rounding, err_msg=f"{name}, seed {seed}")
    for metrics in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert {n: dict(m) for n, m in getattr(ours, metrics).items()} == {
            n: pytest.approx(dict(m)) for n, m in getattr(stock, metrics).items()
        }


@pytest.mark.parametrize("seed", range(45))
def test_on_the_fixed_grid(seed):
    assert_as_under_flower(seed, fixed_grid())


@pytest.mark.parametrize("seed", range(9))
def test_in_the_simulator(seed):
    paths = {name: f"{random_apps.__name__}:{name}" for name in ("app", "initial_arrays")}
    config = ClientConfig(**paths, workers=1, compute_s=[1, 9, 1, 2])
    workload = Workload(DataConfig(), ModelConfig(), config, SITES, seed=1)
    sites = [Site(f"site{n}", f"10.0.0.{n + 2}") for n in range(SITES)]
    with contextlib.closing(VirtualGrid(PrivateLines(), sites, workload)) as grid:
        assert_as_under_flower(seed, grid)


def test_on_the_stream():
    with StreamGrid("127.0.0.1:0") as grid:
        for n in range(SITES):
            arguments = app, grid.address, f"site{n}", {"partition-id": n}
            threading.Thread(target=stream.serve, args=arguments, daemon=True).start()
            streams.node_of(grid, f"site{n}")
        for seed in range(18):
            assert_as_under_flower(seed, grid)


def test_behind_a_superlink(flower):  # noqa: F811
    nodes = [Node(flower.state, f"site{n}", **{"partition-id": n}) for n in range(SITES)]
    done = threading.Event()

    def work():
        while not done.wait(0.01):
            for node in nodes:
                for message in node.state.get_message_ins(node.id, 1):
                    node.send(app(message, node.context))

    worker = threading.Thread(target=work)
    worker.start()
    try:
        assert_as_under_flower(1, flower, sampled=False)
    finally:
        done.set()
        worker.join()


def test_a_strategy_may_build_its_model_from_metrics_alone():
    class Histogram(FedAvg):
        def aggregate_train(self, server_round, replies):
            counts = np.sum([reply.content["found"]["counts"] for reply in replies], axis=0)
            return ArrayRecord([server_round * counts]), None

    def count(task, _):
        return Message(RecordDict({"found": MetricRecord({"counts": [1, 2]})}), reply_to=task)

    grid = FixedGrid([FixedSite(count) for _ in range(3)])
    result = deploy.start(Histogram(), grid, to_record({"w": np.zeros(1)}), 2, evaluate_every=0)
    assert list(result.arrays["0"].numpy()) == [6, 12]


def test_boosted_trees_grow_from_an_empty_model():
    def fit(site, _, config):
        counts = {"num_trees": "1", "num_parallel_tree": "1"}
        trees = [{"id": 0, "leaves": [config["server-round"]] * (1 + site)}]
        forest = {"gbtree_model_param": counts, "trees": trees, "tree_info": [0]}
        booster = {"gradient_booster": {"model": forest | {"iteration_indptr": [0, 1]}}}
        return {"0": np.frombuffer(json.dumps({"learner": booster}).encode(), np.uint8)}, {}

    ours, stock = (
        trained(way, grid_of(fit, [1, 2, 3]), {"0": np.zeros(0, np.uint8)}, 3, FedXgbBagging)["0"]
        for way in ("own", "stock")
    )
    assert ours.tobytes() == stock.tobytes() and ours.tobytes().count(b"leaves") == 9


@pytest.mark.parametrize("way", WAYS)
def test_a_model_that_has_changed_its_arrays_resumes(way, tmp_path):
    def fit(site, model, _):
        return {"0": np.append(next(iter(model.values())), site)}, {}

    for rounds in (2, 4):
        grid, first = grid_of(fit, [1, 1]), {"w": np.zeros(1, int)}
        model = trained(way, grid, first, rounds, out=tmp_path, resume=True)
    assert {name: list(array) for name, array in model.items()} == {"0": [0, 0.5, 0.5, 0.5, 0.5]}


@pytest.mark.parametrize(("sites", "share"), [(1, 1), (2, 1), (7, 1), (12, 0.25)])
def test_the_gate_lets_all_sites_leap_at_once(sites, share):
    def fit(site, model, config):
        return {"w": model["w"] + (1e9 if config["server-round"] == 9 else 1)}, {}

    def strategy():
        return FedAvg(share, 0, 1, 1, 1)

    grid = grid_of(fit, [1 + n / 10 for n in range(sites)])
    assert trained("own", grid, {"w": np.zeros(1)}, 10, strategy)["w"] == 1e9 + 9
    assert grid.now() < 10 * (1 + sites / 10)  # No round was trained twice.


def test_a_function_of_the_users_gets_lists_of_any_length():
    def pooled(contents, _):
        return MetricRecord({"all": sorted(x for c in contents for x in c["metrics"]["own"])})

    def own(site, *_):
        return {"own": [site] * (1 + site)}

    def strategy():
        return FedAvg(train_metrics_aggr_fn=pooled, evaluate_metrics_aggr_fn=pooled)

    grid = grid_of(lambda site, model, _: (model, own(site)), [1, 1], evaluate=own)
    result = start("own", grid, {"w": np.zeros(1)}, 1, strategy)
    assert result.train_metrics_clientapp[1]["all"] == [0, 1, 1]
    assert result.evaluate_metrics_clientapp[1]["all"] == [0, 1, 1]
