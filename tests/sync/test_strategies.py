"""A user's strategy, or a SuperLink, has one exchange a round, and rounds only declared arrays."""

import threading

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from flcommon.records import from_record, to_record
from flcommon.sync import SYNC
from flserver import deploy
from tests.sync import apps
from tests.sync.apps import STEPS, Grid, assert_close, climb, climbed, make_app, slope
from tests.transport.test_superlink import Node, flower  # noqa: F401

FIRST = apps.zeros() | {"table": np.zeros((64, 96), np.float32), "seen": np.array(0)}


def with_statistics(site, model, _):
    return climb(site, model) | {
        "table": model["table"] + slope(site)["w"],
        "seen": model["seen"] + 1,
    }


def test_a_users_strategy_gets_each_reply_with_only_declared_arrays_rounded():
    seen = []

    class Own(FedAvg):
        def aggregate_train(self, server_round, replies):
            seen.extend(from_record(reply.content["arrays"]) for reply in replies)
            return super().aggregate_train(server_round, replies)

    grid = Grid(make_app(with_statistics), bytes_per_s=1e4)
    model = from_record(deploy.start(Own(), grid, to_record(FIRST), 6, evaluate_every=0).arrays)
    assert len(grid.received) == len(seen) == 6 * 3
    assert all(each.keys() == FIRST.keys() for each in seen)
    assert not any(SYNC in content for _, content in grid.received)
    assert (model["seen"], model["seen"].dtype) == (6, np.float64)
    assert_close({"table": model["table"]}, {"table": climbed(6)["w"]}, 1e-6)
    assert_close({name: model[name] for name in apps.SHAPES}, climbed(6 * STEPS), 0.02)
    assert np.abs(model["w"] - climbed(6 * STEPS)["w"]).max() > 1e-4
    assert grid.sent[-1][2] < 0.75 * grid.sent[0][2]


def test_a_users_strategy_may_reshape_a_declared_array():
    class Growing(FedAvg):
        def aggregate_train(self, server_round, replies):
            record, metrics = super().aggregate_train(server_round, replies)
            model = from_record(record)
            return to_record(model | {"w": np.pad(model["w"], [(0, 8), (0, 0)])}), metrics

    def fit(_, model, __):
        return apps.ones(0, model, 0)

    grid = Grid(make_app(fit), bytes_per_s=1e4)
    model = from_record(deploy.start(Growing(), grid, apps.initial_arrays(), 4).arrays)
    assert model["w"][:, 0] == pytest.approx([4] * 64 + [3] * 8 + [2] * 8 + [1] * 8 + [0] * 8, 0.02)


def test_an_undeclared_count_becomes_a_float_as_under_flower():
    model = apps.trained(Grid(make_app(with_statistics)), model=FIRST, codec="")
    assert (model["seen"], model["seen"].dtype) == (3, np.float64)
    assert_close({name: model[name] for name in apps.SHAPES}, climbed(3 * STEPS))


def test_behind_a_superlink_a_round_has_one_exchange(flower):  # noqa: F811
    nodes = [Node(flower.state, f"site{n}", **{"partition-id": n}) for n in range(3)]
    done, kinds = threading.Event(), []

    def work():
        while not done.wait(0.01):
            for node in nodes:
                for message in node.state.get_message_ins(node.id, 1):
                    kinds.append(message.metadata.message_type)
                    node.send(apps.climbing(message, node.context))

    worker = threading.Thread(target=work)
    worker.start()
    try:
        model = apps.trained(flower, codec="auto", evaluate_every=0, min_clients=3)
    finally:
        done.set()
        worker.join()
    assert kinds.count("train") == 3 * (1 + 3)  # The first is a greeting.
    assert_close(model, climbed(3 * STEPS), 0.02)
