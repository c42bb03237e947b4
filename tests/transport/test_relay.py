"""Relayed downloads and sums between real gRPC sites on loopback."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from flclient import stream
from flclient.relay import Relay
from flcommon import connections, frames, pieces, relay, trees
from flcommon.credentials import RELAY_NAME, read_identity
from flcommon.summand import SUMMAND
from flserver.grids import relay as root
from flserver.grids.base import Route
from flserver.grids.stream import StreamGrid
from hybridflow_utils.errors import InputError
from sdn_protocol.messages import Tree
from testbed import keys
from tests.support import streams
from tests.support.streams import PATIENCE_S, node_of, reply_to, task, until

ANY_PORT = "127.0.0.1:0"
CHAIN = [Tree(share=1, parents={"a": None, "b": "a", "c": "b", "d": "c"})]
TWO_TREES = [
    Tree(share=0.7, parents={"a": None, "b": "a", "c": "a", "d": "c"}),
    Tree(share=0.3, parents={"b": None, "c": "b", "a": "c", "d": "b"}),
]
#: A forecast with which nothing is overdue on a busy machine, and one with which a hang soon is.
AMPLE_S, SHORT_S = PATIENCE_S, 0.1
LIKE = np.empty(100_001, np.uint16)
RNG = np.random.default_rng(0)
MODEL = ArrayRecord(
    {f"w{i}": Array(RNG.random(shape, np.float32)) for i, shape in enumerate([(3, 5), 0, 150_001])}
)


def summand(node_id):
    return np.random.default_rng(node_id).integers(0, 2**16, LIKE.size, LIKE.dtype)


def echo(message, context):
    """Return the arrays as they came, with a summand."""
    time.sleep(message.content["config"].get("sleep", 0))
    content = {
        "arrays": message.content["arrays"],
        "metrics": MetricRecord({"records": len(message.content)}),
        SUMMAND: ArrayRecord({SUMMAND: Array(summand(context.node_id))}),
    }
    return Message(RecordDict(content), reply_to=message)


def join(grid, names="abcd", folder=None):
    """Start sites, of which d is a leaf. Returns the node ids by name."""
    for name in names:
        own = folder and folder / "sites" / name
        streams.serve(grid.address, name, echo, keys=own, relay=None if name == "d" else ANY_PORT)
    until(lambda: sum(m.connected() for m in grid._members() if m.name in names) == len(names))
    return {site.name: node for node, site in grid.sites().items()}


def push(grid, nodes, forest, expected_s=AMPLE_S):
    tasks = [task(node, MODEL) for node in nodes.values()]
    return dict(zip(nodes, grid.push_relayed(tasks, MODEL, Route(forest, expected_s)), strict=True))


def assert_delivered(grid, task_ids, names):
    for name in names:
        content = reply_to(grid, task_ids[name]).content
        assert list(content) == ["arrays", "metrics"] and content["metrics"]["records"] == 2
        assert list(content["arrays"]) == list(MODEL)
        for got, sent in zip(content["arrays"].values(), MODEL.values(), strict=True):
            assert (got.data, tuple(got.shape)) == (sent.data, tuple(sent.shape))


def train(grid, nodes, forest=CHAIN):
    task_ids = push(grid, nodes, forest)
    assert_delivered(grid, task_ids, nodes)
    return task_ids


def assert_sum(result, nodes, task_ids, names):
    assert result.message_ids == {task_ids[name] for name in names}
    assert np.array_equal(result.total, sum(summand(nodes[name]) for name in names))


def relays(grid):
    return "".join(sorted(site.name for site in grid.sites().values() if site.relays))


@pytest.fixture
def grid():
    with StreamGrid(ANY_PORT) as grid:
        yield grid


@pytest.fixture
def served(monkeypatch):
    """The sites that fetch from the server, with the trees."""
    calls, serve = [], root._Source.serve

    def record(self, child, tree, *rest):
        calls.append((child, tree))
        return serve(self, child, tree, *rest)

    monkeypatch.setattr(root._Source, "serve", record)
    return calls


@pytest.fixture
def folder(tmp_path):
    keys.make(tmp_path, ["127.0.0.1"], list("abcd"))
    return tmp_path


def spoil(monkeypatch, kind, parent_of, change):
    """Pass what one site sends, known by its child in the chain, through `change`."""
    read = pieces.Transfer.read

    def spoilt(self, *args):
        outgoing = read(self, *args)
        return change(outgoing) if self.order.branches[0].children == [parent_of] else outgoing

    monkeypatch.setattr(kind, "read", spoilt)


def alter(outgoing):
    for number, data in enumerate(outgoing):
        yield bytes([data[0] ^ (number == 3)]) + data[1:]


def crawl(outgoing):
    for data in outgoing:
        yield data
        time.sleep(1.5)


def stop_short(outgoing):
    yield next(outgoing)


def serve_and_halt(address, kind, number):
    """Be site b, which signals itself in the middle of a transfer."""

    def halt(outgoing):
        yield next(outgoing)
        os.kill(os.getpid(), number)
        yield from outgoing

    spoil(pytest.MonkeyPatch(), kind, "c", halt)
    stream.serve(echo, address, "b", {}, relay=ANY_PORT)


@contextmanager
def halting_relay(grid, kind, number):
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=serve_and_halt, args=(grid.address, kind, number))
    process.start()
    try:
        until(lambda: relays(grid) == "b")
        yield process
    finally:
        process.kill()
        process.join()
        streams.serve(grid.address, "b")  # Or the grid's goodbye would wait for it.
        until(lambda: all(member.connected() for member in grid._members()))


@pytest.mark.parametrize("ratio", [1, 7.3])
def test_the_server_sends_each_piece_once_and_gets_one_sum_under_tls(folder, served, ratio):
    with streams.padded(ratio), StreamGrid(ANY_PORT, folder / "server") as grid:
        nodes = join(grid, folder=folder)
        assert relays(grid) == "abc"
        for _ in range(2):
            served.clear()
            task_ids = train(grid, nodes, TWO_TREES)
            assert sorted(served) == [("a", 0), ("b", 1)]
            result = grid.add_up(list(task_ids.values()), LIKE, Route(TWO_TREES, AMPLE_S), AMPLE_S)
            assert_sum(result, nodes, task_ids, "abcd")
            assert result.relayed and not grid.fallbacks and len(grid.sites()) == 4


def test_a_site_that_takes_no_part_is_cut_out_of_the_trees(grid, served):
    nodes = join(grid)
    tasks = [task(node, streams.model() if n == "b" else MODEL) for n, node in nodes.items()]
    task_ids = dict(zip(nodes, grid.push_relayed(tasks, MODEL, Route(CHAIN, AMPLE_S)), strict=True))
    assert_delivered(grid, task_ids, "acd")
    assert list(reply_to(grid, task_ids["b"]).content["arrays"]) == ["w0"]
    assert served == [("a", 0)]
    result = grid.add_up([task_ids[n] for n in "bcd"], LIKE, Route(CHAIN, AMPLE_S), AMPLE_S)
    assert_sum(result, nodes, task_ids, "bcd")
    assert result.relayed


def test_an_earlier_task_is_waited_for_but_not_for_long(grid, served, monkeypatch):
    nodes = join(grid)
    grid.push_messages([task(node, sleep=0.3) for node in nodes.values()])
    train(grid, nodes)
    assert served == [("a", 0)]

    monkeypatch.setattr(relay, "patience_s", lambda expected_s: 3 * expected_s)
    grid.push_messages([task(nodes["a"], sleep=1.5)])
    assert_delivered(grid, push(grid, nodes, CHAIN, SHORT_S), nodes)
    assert served[1:] == [("b", 0)] and not grid.fallbacks


def test_pruning_gives_each_member_its_nearest_relay():
    parents = CHAIN[0].parents
    assert trees.prune(parents, "acde", "abc") == {"a": None, "c": "a", "d": "c", "e": None}
    assert trees.prune(parents, "abcd", "b") == {"a": None, "b": None, "c": "b", "d": "b"}


@pytest.mark.parametrize("fault", [alter, crawl, stop_short])
def test_the_child_of_a_faulty_relay_fetches_the_rest_direct(grid, served, monkeypatch, fault):
    nodes = join(grid)
    spoil(monkeypatch, pieces.Download, "c", fault)
    monkeypatch.setattr(relay, "HOP_GRACE_S", 0 if fault is crawl else AMPLE_S)
    assert_delivered(grid, push(grid, nodes, CHAIN, SHORT_S), nodes)
    assert ("c", 0) in served and grid.fallbacks and "b" not in relays(grid)
    if fault is not crawl:
        assert served == [("a", 0), ("c", 0)] and relays(grid) == "ac"
    before = grid.fallbacks
    train(grid, nodes)
    assert grid.fallbacks == before


def test_a_suspended_relay_gets_another_try(grid, monkeypatch):
    monkeypatch.setattr(root, "SUSPENSION_S", 0.2)
    monkeypatch.setattr(root, "SUSPENSION_TRANSFERS", 0)
    spoil(monkeypatch, pieces.Download, "c", alter)
    nodes = join(grid)
    for failures in (1, 2):
        train(grid, nodes)
        assert grid.fallbacks == failures
        until(lambda: relays(grid) == "abc")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_download_goes_round_a_relay_that_is_killed_or_frozen(grid, number):
    with halting_relay(grid, pieces.Download, number):
        assert_delivered(grid, push(grid, join(grid, "acd"), CHAIN, SHORT_S), "acd")
        assert grid.fallbacks


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_sum_lacks_only_the_relay_that_is_killed_or_frozen(grid, number):
    with halting_relay(grid, pieces.Upload, number):
        nodes = join(grid, "acd")
        task_ids = train(grid, nodes)
        result = grid.add_up(list(task_ids.values()), LIKE, Route(CHAIN, SHORT_S), 2)
        assert_sum(result, nodes, task_ids, "acd")
        assert not result.relayed and relays(grid) == "ac"


def test_summands_come_direct_past_a_crawling_relay(grid, monkeypatch):
    nodes = join(grid)
    task_ids = train(grid, nodes)
    spoil(monkeypatch, pieces.Upload, "c", crawl)
    result = grid.add_up(list(task_ids.values()), LIKE, Route(CHAIN, SHORT_S), AMPLE_S)
    assert_sum(result, nodes, task_ids, "abcd")
    assert not result.relayed and grid.fallbacks == 1 and not relays(grid)


def test_only_the_silent_relay_is_blamed_for_a_failed_sum(grid, monkeypatch):
    nodes = join(grid)
    task_ids, send, thawed = train(grid, nodes), Relay.send_summand, threading.Event()

    def freeze(self, order):
        if self.name == "b" and not thawed.is_set():
            until(lambda: grid.fallbacks)
            thawed.set()
        return send(self, order)

    monkeypatch.setattr(Relay, "send_summand", freeze)
    result = grid.add_up(list(task_ids.values()), LIKE, Route(CHAIN, SHORT_S), AMPLE_S)
    assert_sum(result, nodes, task_ids, "abcd")
    assert relays(grid) == "ac"


def test_a_wrong_sum_can_be_asked_for_again_and_suspends_its_relays(grid, monkeypatch):
    nodes = join(grid)
    task_ids = train(grid, nodes)
    spoil(monkeypatch, pieces.Upload, "c", alter)
    wrong = grid.add_up(list(task_ids.values()), LIKE, Route(CHAIN, AMPLE_S), AMPLE_S)
    right = grid.add_up(list(task_ids.values()), LIKE, None, AMPLE_S)
    assert_sum(right, nodes, task_ids, "abcd")
    assert np.count_nonzero(wrong.total != right.total) == 1 and not relays(grid)


def test_a_summand_of_another_size_or_task_is_left_out(grid):
    nodes = join(grid)
    old, new = train(grid, nodes), train(grid, nodes)
    route = Route(CHAIN, AMPLE_S)
    assert not grid.add_up(list(old.values()), LIKE, route, AMPLE_S).message_ids
    assert not grid.add_up(list(new.values()), LIKE[1:], route, AMPLE_S).message_ids


@pytest.mark.parametrize(
    ("size", "piece"), [(10**4, 4096), (2**19, 8192), (10**7, 2**15), (10**10, frames.CHUNK_BYTES)]
)
def test_pieces_grow_with_the_transfer_up_to_the_largest_message(size, piece):
    forest = [Tree(share=1, parents={"a": None, "b": "a"})]
    relays = {"a": relay.Peer(name="a", address="127.0.0.1:1", certificate="")}
    assert trees.orders(forest, 1, "ab", relays, size)["b"].piece_bytes == piece


def test_a_piece_that_comes_twice_is_added_once():
    branch = relay.Branch(start=0, stop=2, children=["a"])
    order = relay.Order(transfer="t", size_bytes=16, piece_bytes=8, branches=[branch])
    upload = pieces.Upload(order, np.zeros(16, np.uint8))
    upload.add("a", 0, iter([b"\1" * 8]))
    with pytest.raises(ValueError, match="has this piece already"):
        upload.add("a", 0, iter([b"\1" * 8] * 2))
    assert upload.total.tolist() == [1] * 8 + [0] * 8 and upload.unfinished() == [0]


def test_a_download_goes_on_through_resets_of_the_servers_link(grid):
    link = streams.Link(grid.address, down_bytes_per_s=1e6)
    streams.serve(link.address, "a", echo, relay=ANY_PORT)
    until(lambda: relays(grid) == "a")
    nodes = join(grid, "bcd")
    task_ids = push(grid, nodes, CHAIN)
    for passed in (100_000, 300_000):
        until(lambda passed=passed: link.bytes["down"] > passed)
        link.reset()
    assert_delivered(grid, task_ids, nodes)
    assert not grid.fallbacks
    grid.close()
    link.close()


def test_a_relay_serves_only_the_children_that_the_server_names(folder, tmp_path_factory):
    with StreamGrid(ANY_PORT, folder / "server") as grid:
        nodes = join(grid, folder=folder)
        (b,) = (member for member in grid._members() if member.name == "b")
        tasks = grid._root.share(
            [task(node, MODEL) for node in nodes.values()],
            MODEL,
            Route(CHAIN, AMPLE_S),
            grid._members(),
        )
        assert_delivered(grid, dict(zip(nodes, grid.push_messages(tasks), strict=True)), nodes)
        _, order = relay.Order.find(tasks[0].content)

        def fetch(holder, name, trusted=b.peer.certificate):
            identity = holder and read_identity(ANY_PORT, holder, False).trusting(trusted.encode())
            with connections.dial(b.peer.address, identity, RELAY_NAME) as channel:
                method = channel.unary_stream(f"/{pieces.SERVICE}/{pieces.FETCH}")
                call = method(b"", metadata=pieces.headers(name, order, 0, 0))
                try:
                    return sum(map(len, call))
                except grpc.RpcError:
                    return call.code()

        other = tmp_path_factory.mktemp("other")
        keys.make(other, [], ["c"])
        (a,) = (member for member in grid._members() if member.name == "a")
        assert fetch(folder / "sites/c", "c") == order.size_bytes
        assert fetch(folder / "sites/d", "d") is grpc.StatusCode.PERMISSION_DENIED
        assert fetch(folder / "sites/d", "c") is grpc.StatusCode.PERMISSION_DENIED
        assert fetch(other / "sites/c", "c") is grpc.StatusCode.UNAVAILABLE
        assert fetch(None, "c") is grpc.StatusCode.UNAVAILABLE
        assert fetch(folder / "sites/c", "c", a.peer.certificate) is grpc.StatusCode.UNAVAILABLE


def test_a_revoked_relay_is_in_no_later_tree(folder, served):
    with StreamGrid(ANY_PORT, folder / "server") as grid:
        nodes = join(grid, folder=folder)
        keys.revoke(folder, ["a"])
        until(lambda: relays(grid) == "bc")
        task_ids = push(grid, nodes, CHAIN)
        assert_delivered(grid, task_ids, "bcd")
        assert reply_to(grid, task_ids["a"]).has_error() and served == [("b", 0)]


def test_a_site_listens_only_where_it_safely_can(grid):
    for listen, cause in [
        ("9093", "not HOST:PORT"),
        ("0.0.0.0:0", "keys"),
        (grid.address, "in use"),
    ]:
        with pytest.raises(InputError, match=cause):
            stream.serve(echo, grid.address, "a", {}, relay=listen)
    streams.serve(grid.address, "a")
    assert node_of(grid, "a") and not relays(grid)
