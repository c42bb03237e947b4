"""The order in which a site gets its tasks: one at a time, or pipelined."""

import math
from contextlib import closing

import pytest
from flwr.app import ConfigRecord, MetricRecord

from flcommon import flower_internals
from flcommon.flower_internals import WireError
from flcommon.relay import Order
from flcommon.sync import SYNC
from flserver.grids.base import Timing
from flserver.grids.stream import StreamGrid
from flserver.grids.task_tracker import Task, TaskTracker
from tests.support import streams
from tests.support.streams import node_of, reply_to, task, until

flower_internals.claim_identity()


def pipelined(node_id, **entries):
    message = task(node_id)
    message.content[SYNC] = ConfigRecord(entries)
    return message


def relayed(node_id):
    message = pipelined(node_id)
    message.content["arrays"] = Order(transfer="t", size_bytes=8, piece_bytes=8).record()
    return message


def pushed(kinds):
    """A tracker with tasks that are pipelined (p), relayed (r) or neither (-), pushed at 10 s."""
    tracker = TaskTracker(lambda _: None)
    tasks = [Task({"p": pipelined, "r": relayed, "-": task}[kind](2)) for kind in kinds]
    for each in tasks:
        tracker.push(each, 10)
    return tracker, [each.id for each in tasks]


def feed(tracker, data, now_s=11):
    return list(tracker.feed(memoryview(data), now_s))


@pytest.fixture
def grid():
    with StreamGrid("127.0.0.1:0") as grid:
        yield grid


def test_a_task_pushed_while_a_reply_is_being_read_costs_neither_reply(grid, monkeypatch):
    streams.serve(grid.address, "a")
    node, later, read = node_of(grid, "a"), [], flower_internals.reply_to

    def push_meanwhile(*arguments):
        if not later:
            later.extend(grid.push_messages([task(node)]))
        return read(*arguments)

    monkeypatch.setattr(flower_internals, "reply_to", push_meanwhile)
    assert streams.exchange(grid, task(node)).content["metrics"]["tasks"] == 1
    assert reply_to(grid, later[0]).content["metrics"]["tasks"] == 2


@pytest.mark.parametrize(
    ("kinds", "in_flight"),
    [
        ("ppp", ["012", "12", "2"]),
        ("--", ["0", "1"]),
        ("-pp", ["0", "12", "2"]),
        ("pp-pp", ["01", "1", "2", "34", "4"]),
        ("prp", ["0", "1", "2"]),
    ],
)
def test_only_pipelined_tasks_are_in_flight_together(kinds, in_flight):
    tracker, ids = pushed(kinds)
    for task_id, expected in zip(ids, in_flight, strict=True):
        assert list(tracker.sent) == [ids[int(index)] for index in expected]
        feed(tracker, b"".join(streams.answer_bytes(task_id, task(2))))
    assert not tracker.sent


def test_cancelling_a_queued_task_frees_the_pipelined_ones_behind_it():
    tracker, (first, plain, last) = pushed("p-p")
    tracker.cancel(plain, 11)
    assert list(tracker.sent) == [first, last]


def test_a_download_is_timed_from_the_end_of_the_one_before():
    tracker, ids = pushed("pp")
    first, second = (streams.answer_bytes(task_id, task(2)) for task_id in ids)
    sent = [first[0], second[0], *first[1:], *second[1:]]
    times_s = [12, 15, 16, 20, 25, 26, 32, 39]
    replies = [r for data, s in zip(sent, times_s, strict=True) for r in feed(tracker, data, s)]
    assert [timing for _, timing in replies] == [Timing(2, 4, 5), Timing(3, 6, 7)]


def test_a_reply_that_overtakes_another_breaks_the_protocol():
    tracker, (_, second) = pushed("pp")
    with pytest.raises(WireError, match="out of order"):
        feed(tracker, b"".join(streams.answer_bytes(second, task(2))))


@pytest.mark.parametrize(
    ("record", "compute_s"),
    [
        *[(ConfigRecord({"seconds": s}), s) for s in (0, 2, 0.25)],
        *[(ConfigRecord({"seconds": s}), 4) for s in (-1.0, math.nan, math.inf, "2", [2.0])],
        (ConfigRecord(), 4),
        (MetricRecord({"seconds": 2}), 4),
    ],
)
def test_a_reply_may_state_its_compute_time(record, compute_s):
    (tracker, (task_id,)), reply = pushed("p"), task(2)
    reply.content[SYNC] = record
    for data, now_s in zip(streams.answer_bytes(task_id, reply), [11, 13, 17, 24], strict=True):
        replies = feed(tracker, data, now_s)
    assert replies[0][1] == Timing(1, compute_s, 7)


def test_a_lost_site_fails_all_its_tasks_in_order(grid):
    with closing(streams.RawClient(grid.address, "a")):
        node = node_of(grid, "a")
        ids = grid.push_messages([pipelined(node), pipelined(node), task(node), pipelined(node)])
    replies = until(lambda: grid.pull_messages(ids))
    assert [reply.metadata.reply_to_message_id for reply in replies] == ids
    assert all(reply.error.reason == "it was stopped" for reply in replies)


def test_a_site_with_an_abandoned_pipelined_task_stays_listed_and_gets_the_next_at_once(grid):
    with closing(streams.RawClient(grid.address, "a")) as client:
        node = node_of(grid, "a")
        (old,) = grid.push_messages([pipelined(node)])
        grid.abandon(old)
        assert grid.pipelines and node in grid.sites()
        (new,) = grid.push_messages([pipelined(node)])
        until(lambda: new.encode() in next(client.call))
        for task_id in old, new:
            client.send(*streams.answer_frames(task_id, task(node)))
        assert reply_to(grid, new).has_content()
        assert (grid.pull_messages([old]), grid.refused) == ([], 0)
