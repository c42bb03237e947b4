"""The stream grid against real gRPC clients on loopback."""

import logging
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.serverapp.strategy import FedAvg

from flclient import stream
from flcommon import frames, memory, wire
from flserver.grids.base import Site
from flserver.grids.stream import StreamGrid
from hybridflow_utils.errors import InputError
from tests.support import streams
from tests.support.streams import PATIENCE_S, exchange, model, node_of, reply_to, task, until

ANY_PORT = "127.0.0.1:0"


@pytest.fixture
def grid():
    with StreamGrid(ANY_PORT) as grid:
        yield grid


@pytest.fixture
def node(grid):
    streams.serve(grid.address, "a")
    return node_of(grid, "a")


def test_a_stock_strategy_trains_stock_clients_which_leave_on_goodbye():
    with StreamGrid(ANY_PORT) as grid:
        clients = [streams.serve(grid.address, name) for name in "ab"]
        until(lambda: len(grid.sites()) == 2)
        assert set(grid.sites().values()) == {Site("a", "127.0.0.1"), Site("b", "127.0.0.1")}
        result = FedAvg(fraction_evaluate=0).start(grid, model(), num_rounds=3)
    assert result.arrays["w0"].numpy().tolist() == [3] * 4
    assert [client.result(PATIENCE_S) for client in clients] == [None, None]


def test_a_model_of_150_mb_in_300_tensors_crosses_whole(grid, node):
    arrays = exchange(grid, task(node, model(37_500_000, 300))).content["arrays"]
    assert list(arrays) == [f"w{i}" for i in range(300)]
    assert all(np.all(arrays[f"w{i}"].numpy() == i + 1) for i in range(300))


@pytest.mark.parametrize(
    ("free", "reason"),
    [([10**6], "it refused the task"), ([10**9, 10**6], "the server refused its reply")],
)
def test_what_does_not_fit_in_memory_fails_its_task(grid, node, monkeypatch, free, reason):
    monkeypatch.setattr(memory, "available_bytes", iter(free).__next__)
    reply = exchange(grid, task(node, model(5_000_000)))
    assert reply.error.reason == f"{reason}: the message needs 20 MB of memory, and 1 MB is free"
    assert exchange(grid, task(node_of(grid, "a"))).has_content()


def test_tasks_share_one_copy_of_the_model(grid):
    clients = [streams.RawClient(grid.address, f"c{i}") for i in range(10)]
    until(lambda: len(grid.sites()) == 10)
    arrays = model(10_000_000)
    tracemalloc.start()
    grid.push_messages([task(node, arrays) for node in grid.sites()])
    for client in clients:
        until(lambda call=client.call: next(call)[0] == frames.Kind.DATA)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for client in clients:
        client.close()
    assert peak < arrays.count_bytes()


def test_each_phase_is_timed_and_slow_transfers_outlast_the_limit_on_silence():
    """Each transfer takes at least 4 s, against a limit of 3 s, and compute takes 3.5 s."""
    with StreamGrid(ANY_PORT, silence_s=3) as grid:
        link = streams.Link(grid.address, 1e6, 1e6)
        streams.serve(link.address, "a")
        node, started_s = node_of(grid, "a"), grid.now()
        reply = exchange(grid, task(node, model(1_000_000), sleep=3.5))
        total_s = grid.now() - started_s
        timing = grid.timing(reply.metadata.reply_to_message_id)
    assert timing.s2c_s >= 4 and timing.compute_s >= 3 and timing.c2s_s >= 3.5
    assert timing.s2c_s + timing.compute_s + timing.c2s_s <= total_s


def test_padding_scales_the_bytes_both_ways_and_leaves_the_arrays():
    with streams.padded(50), StreamGrid(ANY_PORT) as grid:
        link = streams.Link(grid.address)
        streams.serve(link.address, "a")
        reply = exchange(grid, task(node_of(grid, "a"), model(10_000)))
        assert grid.wire_bytes(40_000) == 2e6
    assert reply.content["arrays"]["w0"].numpy().tolist() == [1] * 10_000
    assert link.bytes == pytest.approx({"up": 2e6, "down": 2e6}, rel=0.01)


def test_a_client_may_start_first_and_outlives_a_server_that_fails():
    address = f"127.0.0.1:{streams.free_port()}"
    client = streams.serve(address, "a")
    with pytest.raises(KeyboardInterrupt), StreamGrid(address) as grid:
        exchange(grid, task(node_of(grid, "a")))
        raise KeyboardInterrupt
    with StreamGrid(address) as grid:
        assert exchange(grid, task(node_of(grid, "a"))).content["metrics"]["tasks"] == 2
    client.result(PATIENCE_S)


def test_the_newer_of_two_clients_with_one_name_stays(grid):
    older = streams.serve(grid.address, "a")
    old_node = node_of(grid, "a")
    streams.serve(grid.address, "a")
    assert "another client joined as a" in str(older.exception(PATIENCE_S))
    assert len(grid.sites()) == 1 and old_node not in grid.sites()


def test_a_failing_app_costs_one_task(grid, node):
    assert exchange(grid, task(node, fail="no data")).error.reason == "RuntimeError: no data"
    assert exchange(grid, task(node)).has_content()


def test_a_reply_past_the_limit_becomes_an_error(grid, monkeypatch):
    monkeypatch.setattr(wire, "MAX_HEAD_BYTES", 10_000)

    def chatty(message, _):
        message.content["config"]["log"] = bytes(wire.MAX_HEAD_BYTES)
        return Message(message.content, reply_to=message)

    streams.serve(grid.address, "a", chatty)
    assert "cannot be sent" in exchange(grid, task(node_of(grid, "a"))).error.reason


def test_an_abandoned_task_hides_its_client_until_it_is_free(grid):
    with closing(streams.RawClient(grid.address, "a")) as client:
        node = node_of(grid, "a")
        (task_id,) = grid.push_messages([task(node)])
        assert node in grid.sites()
        grid.abandon(task_id)
        assert not grid.sites()
        client.send(*streams.answer_frames(task_id, task(node)))
        assert node_of(grid, "a") == node
        assert (grid.pull_messages([task_id]), grid.refused) == ([], 0)


def test_a_second_reply_and_one_for_anothers_task_are_refused(grid, caplog):
    with (
        closing(streams.RawClient(grid.address, "a")) as a,
        closing(streams.RawClient(grid.address, "b")) as b,
        caplog.at_level(logging.WARNING),
    ):
        node = node_of(grid, "a")
        (task_id,) = grid.push_messages([task(node)])
        b.send(*streams.answer_frames(task_id, task(node, sender="b")))
        until(lambda: grid.refused == 1)
        for sender in ("a", "a again"):
            a.send(*streams.answer_frames(task_id, task(99, sender=sender)))
        until(lambda: caplog.text.count("refused a reply") == 2)
        (reply,) = grid.pull_messages([task_id])
        assert (reply.content["config"]["sender"], reply.metadata.src_node_id) == ("a", node)
        assert (grid.pull_messages([task_id]), grid.refused) == ([], 2)


@pytest.mark.parametrize("data", [b"", b"\xff", b"\3", b"\3" + bytes(99)], ids=range(4))
def test_a_client_that_breaks_the_protocol_harms_no_other(grid, node, data):
    with closing(streams.RawClient(grid.address, "b")) as client:
        (task_id,) = grid.push_messages([task(node_of(grid, "b"))])
        client.send(data)
        assert reply_to(grid, task_id).has_error()
    assert exchange(grid, task(node)).has_content()


def test_a_task_is_sent_as_it_was_when_pushed(grid):
    def echo(message, _):
        return Message(RecordDict({"config": message.content["config"]}), reply_to=message)

    streams.serve(grid.address, "a", echo)
    message = task(node_of(grid, "a"))
    task_ids = []
    for number in range(3):
        message.content["config"]["number"] = number
        task_ids += grid.push_messages([message])
    assert [reply_to(grid, i).content["config"]["number"] for i in task_ids] == [0, 1, 2]


def test_a_port_in_use_is_an_input_error(grid):
    with pytest.raises(InputError, match="cannot listen"):
        StreamGrid(grid.address)


@pytest.mark.parametrize("address", ["9092", "localhost", "localhost:http", "tcp://localhost:1"])
def test_an_address_needs_a_host_and_a_port(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        StreamGrid(address)


def test_neither_end_opens_beyond_loopback_unless_told(monkeypatch):
    monkeypatch.setattr("flserver.grids.stream.grpc", None)
    monkeypatch.setattr("flclient.stream.grpc", None)
    with pytest.raises(InputError, match="beyond loopback"):
        StreamGrid("0.0.0.0:0")
    with pytest.raises(InputError, match="beyond loopback"):
        stream.serve(streams.app, "server.invalid:9092", "a", {})
