"""The SuperLink grid and the mod on Flower's own in-memory link state, with nodes run by hand."""

import threading

import numpy as np
import pytest
from flwr.app import Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

from flclient import mod
from flcommon import flower_internals
from flserver.errors import RunError
from flserver.grids import superlink
from flserver.grids.base import Site
from tests.support import streams
from tests.support.streams import model, node_of, reply_to, task, until

app = ClientApp(mods=[mod.hybridflow_mod])
app.train()(streams.add_one)


class Node:
    """Does a SuperNode's part, one message at a time."""

    def __init__(self, state, name, **node_config):
        self.state = state
        self.id = state.create_node(
            "owner", "owner", name.encode() + bytes(len(state.nodes)), 600, name=name
        )
        self.context = Context(0, self.id, node_config, RecordDict(), {})
        state.activate_node(self.id, 600)

    def take(self):
        return until(lambda: self.state.get_message_ins(self.id, 1), "a message")[0]

    def send(self, reply):
        flower_internals.stamp(reply)
        assert self.state.store_message_res(reply)

    def work(self):
        message = self.take()
        self.send(app(message, self.context))
        return message


@pytest.fixture
def flower(monkeypatch):
    factory = LinkStateFactory(
        FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory()
    )
    grid = InMemoryGrid(factory)
    run_id = grid.state.create_run(
        "", "", "", {}, NOOP_FEDERATION_ID, None, "", TaskType.SERVER_APP
    )
    grid.set_run(grid.state.get_run_info(run_ids=[run_id])[0])
    flower_internals.claim_identity()
    monkeypatch.setattr(TaskIdentity, "_run_id", run_id)
    monkeypatch.setattr(superlink, "NODE_POLL_S", 0.1)
    return grid


@pytest.fixture
def grid(flower):
    with superlink.SuperLinkGrid(flower, "127.0.0.1") as grid:
        yield grid


def joined(flower, grid, name, **node_config):
    node = Node(flower.state, name, **node_config)
    node.work()
    until(lambda: node.id in grid.sites())
    return node


def test_sites_have_their_registered_names_and_their_addresses(flower, grid):
    a = joined(flower, grid, "a")
    b = joined(flower, grid, "b", **{mod.ADDRESS_KEY: "10.1.2.3"})
    namesake = joined(flower, grid, "a")
    assert grid.sites() == {
        a.id: Site("a", "127.0.0.1"),
        b.id: Site("b", "10.1.2.3"),
        namesake.id: Site(str(namesake.id), "127.0.0.1"),
    }


def test_long_names_that_start_alike_stay_apart(flower, grid):
    for end in "ab":
        joined(flower, grid, "x" * 64 + end)
    assert len({site.name for site in grid.sites().values()}) == 2


def test_an_evaluation_task_travels_as_a_training_task_does(flower, grid):
    evaluating = ClientApp(mods=[mod.hybridflow_mod])

    @evaluating.evaluate()
    def count(message, _):
        metrics = MetricRecord({"arrays": len(message.content["arrays"])})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    node = joined(flower, grid, "a")
    content = RecordDict({"arrays": model(6, 3)})
    (task_id,) = grid.push_messages([Message(content, node.id, "evaluate")])
    node.send(evaluating(node.take(), node.context))
    assert reply_to(grid, task_id).content["metrics"]["arrays"] == 3


def test_an_app_with_only_a_named_train_function_is_greeted_by_that_name(flower, grid):
    named = ClientApp(mods=[mod.hybridflow_mod])
    named.train("finetune")(streams.add_one)
    node = Node(flower.state, "a")
    greeting = node.take()
    with pytest.raises(ValueError) as refusal:
        named(greeting, node.context)
    node.send(Message(Error(2, f"{refusal.type}:<'{refusal.value}'>"), reply_to=greeting))
    message = Message(task(2).content, node_of(grid, "a"), "train.finetune", ttl=86_400)
    (task_id,) = grid.push_messages([message])
    for _ in range(2):
        taken = node.take()
        node.send(named(taken, node.context))
    assert (taken.metadata.message_type, taken.metadata.ttl) == ("train.finetune", 86_400)
    assert reply_to(grid, task_id).content["arrays"]["w0"].numpy().tolist() == [1] * 4
    until(lambda: grid.sites() == {node.id: Site("a", "127.0.0.1")})


def test_300_tensors_travel_as_one_array_which_the_tasks_share(flower, grid):
    nodes, arrays = [joined(flower, grid, name) for name in "ab"], model(3000, 300)
    task_ids = grid.push_messages([task(node.id, arrays, sleep=0.1) for node in nodes])
    (first,), (second,) = (node.work().content["arrays"].values() for node in nodes)
    assert first is second
    for task_id in task_ids:
        content = reply_to(grid, task_id).content
        assert list(content) == ["arrays", "metrics"] and list(content["arrays"]) == list(arrays)
        assert np.all(content["arrays"]["w299"].numpy() == 300)
        timing = grid.timing(task_id)
        assert timing.compute_s >= 0.1 and (timing.s2c_s, timing.c2s_s) == (None, None)


def test_the_mod_leaves_a_stock_servers_messages_alone(flower):
    reply = app(task(2), Context(0, 2, {}, RecordDict(), {}))
    assert list(reply.content) == ["arrays", "metrics"] and list(reply.content["arrays"]) == ["w0"]


def test_a_node_without_the_mod_is_named_and_left_out(flower, grid, caplog):
    node = Node(flower.state, "bare")
    node.send(Message(Error(2, "KeyError: 'arrays'"), reply_to=node.take()))
    until(lambda: "bare did not answer its greeting; is hybridflow_mod" in caplog.text)
    assert not grid.sites()


def test_a_node_with_an_impossible_address_is_left_out(flower, grid, caplog):
    Node(flower.state, "a", **{mod.ADDRESS_KEY: "224.0.0.1"}).work()
    until(lambda: "224.0.0.1" in caplog.text)
    assert not grid.sites()


@pytest.mark.parametrize("fault", ["no envelope", "nan", "damaged"])
def test_a_bad_reply_costs_only_its_task(flower, grid, fault):
    node = joined(flower, grid, "a")
    bad, good = grid.push_messages([task(node.id), task(node.id)])
    reply = app(node.take(), node.context)
    if fault == "no envelope":
        del reply.content[mod.ENVELOPE]
    elif fault == "nan":
        reply.content[mod.ENVELOPE]["compute-s"] = float("nan")
    else:
        reply.content["arrays"][mod.ENVELOPE].data = b"\xff"
    node.send(reply)
    node.work()
    assert reply_to(grid, bad).has_error() and reply_to(grid, good).has_content()


def test_a_node_that_leaves_fails_its_task_and_comes_back_under_its_name(flower, grid):
    node = joined(flower, grid, "a")
    (task_id,) = grid.push_messages([task(node.id)])
    node.take()
    flower.state.deactivate_node(node.id)
    assert reply_to(grid, task_id).has_error()
    until(lambda: not grid.sites())
    flower.state.activate_node(node.id, 600)
    node.work()
    assert node_of(grid, "a") == node.id


def test_a_node_that_dies_during_its_upload_fails_its_task(flower, grid, monkeypatch):
    node, begun, over = joined(flower, grid, "a"), threading.Event(), threading.Event()

    def stalled():
        begun.set()
        over.wait()

    monkeypatch.setattr(grid, "_uploads", lambda flower_ids: dict.fromkeys(flower_ids, stalled))
    (task_id,) = grid.push_messages([task(node.id)])
    try:
        until(begun.is_set)
        flower.state.deactivate_node(node.id)
        assert "its SuperNode left" in reply_to(grid, task_id).error.reason
    finally:
        over.set()


def test_an_expired_task_does_not_hold_up_the_others(flower, grid):
    a, b = (joined(flower, grid, name) for name in "ab")
    expiring = task(a.id)
    expiring.metadata.ttl = 0.5
    lost, good = grid.push_messages([expiring, task(b.id)])
    assert reply_to(grid, lost).has_error()
    b.work()
    assert reply_to(grid, good).has_content()


def test_an_abandoned_task_hides_its_node_until_that_answers_again(flower, grid):
    node = joined(flower, grid, "a")
    (task_id,) = grid.push_messages([task(node.id)])
    node.take()
    grid.abandon(task_id)
    assert not grid.sites()
    node.work()
    assert node_of(grid, "a") == node.id and not grid.pull_messages([task_id])


def test_a_superlink_that_keeps_failing_ends_the_run(flower, grid, monkeypatch):
    monkeypatch.setattr(superlink, "OUTAGE_S", 0.3)
    monkeypatch.setattr(flower, "get_nodes", lambda: 1 / 0)
    with pytest.raises(RunError, match="lost the SuperLink"):
        until(lambda: grid.wait(1))


@pytest.mark.parametrize(("pushed_s", "expected_s"), [(100.2, 17), (102.9, 17), (107, 11)])
def test_a_download_is_timed_from_the_poll_after_the_push(pushed_s, expected_s):
    """The node polls at 100, 103, 106, 109 s."""
    assert flower_internals.download_s(100, pushed_s, 120) == expected_s
