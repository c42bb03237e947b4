"""The resumable stream, the messages on it and the server's parser, in process."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st

from flcommon import flower_internals, frames, memory, wire
from flcommon.flower_internals import WireError
from flcommon.resumable import ResumableStream
from flserver.grids.base import Timing
from flserver.grids.task_tracker import Task, TaskTracker
from tests.support import streams

TASK_ID = "0123456789abcdef" * 2
EDGES = [0, 1, 7, frames.CHUNK_BYTES - 1, frames.CHUNK_BYTES, 2 * frames.CHUNK_BYTES + 1]

flower_internals.claim_identity()


def holding_a_task():
    task, tracker = Task(streams.task(2)), TaskTracker(lambda _: None)
    task.id = flower_internals.stamp(task.message, TASK_ID)
    tracker.push(task, 10.0)
    return tracker


def feed(tracker, data, now_s=11):
    return list(tracker.feed(memoryview(data), now_s))


def carry(parts, chance=None):
    """What comes out of a stream whose connections break by `chance`, with frames under way."""
    sender, receiver, decoder = ResumableStream(), ResumableStream(), wire.Decoder()
    sender.send(parts)
    outgoing, items = sender.connect(0, 0), []
    while receiver.received < sum(map(len, parts)):
        frame = next(outgoing)
        assert len(frame) <= frames.CHUNK_BYTES + 9
        if chance and chance.random() < 0.2:
            next(outgoing)
            outgoing = sender.connect(receiver.received, 0)
            continue
        items += decoder.feed(receiver.receive(frames.parse(frame)[1]))
        if not chance or chance.random() < 0.5:
            sender.receive(frames.parse(next(receiver.connect(0, 0)))[1])
    return items


@settings(deadline=None)
@given(st.lists(st.sampled_from(EDGES), max_size=4), st.sampled_from([1, 1.5, 4]), st.integers())
def test_messages_arrive_once_and_whole_however_the_connections_break(sizes, ratio, seed):
    source = np.random.default_rng(0)
    arrays = {f"é{i}": Array("uint8", (n,), "raw", source.bytes(n)) for i, n in enumerate(sizes)}
    content = RecordDict(
        {
            "b": ArrayRecord(arrays),
            "config": ConfigRecord({"note": "x", "raw": b"\0"}),
            "a": streams.model(),
            "long": ArrayRecord({"x": Array("uint8", (2**33, 0), "raw", b"")}),
        }
    )
    with streams.padded(ratio):
        parts = wire.encode(TASK_ID, Message(content, 2, "train"))
    _, first, _, second = carry(parts * 2, random.Random(seed))
    for arrival in first, second:
        assert list(arrival.message.content.items()) == list(content.items())


@pytest.mark.parametrize("tensors", [1, 20])
def test_a_transfer_allocates_the_message_once(tensors):
    message = streams.task(2, streams.model(10_000_000, tensors))
    tracemalloc.start()
    _, arrival = carry(wire.encode(TASK_ID, message))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert arrival.message.content["arrays"] == message.content["arrays"] and peak < 1.2 * 40e6


def test_a_peer_cannot_acknowledge_what_was_not_sent_or_take_it_back():
    stream = ResumableStream()
    stream.send([memoryview(b"abcd")])
    next(stream.connect(0, 0))
    stream.receive(memoryview(frames.POSITION.pack(3)))
    with pytest.raises(WireError, match="has acknowledged"):
        stream.connect(2, 0)
    with pytest.raises(WireError, match="not sent"):
        stream.receive(memoryview(frames.POSITION.pack(5)))


def test_the_three_phases_leave_out_the_wait_for_a_busy_app():
    tracker, sent = holding_a_task(), streams.answer_bytes(TASK_ID, streams.task(2))
    events = [feed(tracker, data, now) for data, now in zip(sent, [11, 13, 17, 24], strict=True)]
    assert events[:3] == [[]] * 3
    assert events[3][0][1] == Timing(s2c_s=1, compute_s=4, c2s_s=7)


@pytest.mark.parametrize("order", [[1], [0, 0], [0, 2], [0, 1, 3], [0, 1, 2, 2], [0, 1, 2, 0]])
def test_notices_out_of_order_break_the_protocol(order):
    tracker, sent = holding_a_task(), streams.answer_bytes(TASK_ID, streams.task(2))
    for index in order[:-1]:
        feed(tracker, sent[index])
    with pytest.raises(WireError):
        feed(tracker, sent[order[-1]])


def announce(head_bytes, array_bytes):
    sizes = b"".join(n.to_bytes(8) for n in (head_bytes, array_bytes, 0))
    return memoryview(b"".join([*wire.notice(wire.Step.MESSAGE, TASK_ID), sizes, b"x"]))


def test_an_announced_size_allocates_nothing_and_past_the_memory_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**10)
    tracemalloc.start()
    list(wire.Decoder().feed(announce(10**9, 10**9)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    with pytest.raises(WireError, match="needs 20,000 MB of memory, and 10,000 MB is free"):
        list(wire.Decoder().feed(announce(2, 2 * 10**10)))


def test_a_message_is_refused_when_others_take_the_memory_meanwhile(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", iter([10**9, 10**6]).__next__)
    with pytest.raises(wire.TooLargeError):
        carry(wire.encode(TASK_ID, streams.task(2, streams.model(10_000_000))))


def damage(sent, chance):
    """One fault in a client's frames, most often in the message itself."""
    index = chance.choice([*range(len(sent)), -1, -1, -1])
    data = bytearray(sent[index])
    place = chance.randrange(len(data) + 1)
    match chance.randrange(8):
        case 0:
            return sent[:index] + sent[index:][1:] or sent
        case 1:
            return [*sent[:index], chance.choice(sent), *sent[index:]]
        case 2:
            del data[place:]
        case 3:
            data[place:place] = chance.randbytes(chance.randrange(1, 9))
        case _:
            data[place : place + 1] = chance.randbytes(1)
    return [*sent[:index], bytes(data), *sent[index:][1:]]


def test_50_000_damaged_frames_give_a_sound_reply_or_a_protocol_error():
    chance, outcomes = random.Random(1), Counter()
    good = streams.task(2, name="x", rates=[0.5], on=True)
    good.content["metrics"] = MetricRecord({"num-examples": 3, "losses": [0.5]})
    failed = Message(Error(1, "no data"), reply_to=good)
    honest = [streams.answer_bytes(TASK_ID, reply) for reply in (good, good, good, failed)]
    while outcomes["frames"] < 50_000:
        tracker, sent = holding_a_task(), chance.choice(honest)
        for _ in range(chance.randint(1, 3)):
            sent = damage(sent, chance)
        try:
            for data in sent:
                outcomes["frames"] += 1
                for event in feed(tracker, data):
                    if isinstance(event, wire.Notice):
                        continue
                    about = event[0].metadata
                    assert (about.reply_to_message_id, about.src_node_id) == (TASK_ID, 2)
                    assert not tracker.sent
                    outcomes["replies"] += 1
        except WireError:
            outcomes["errors"] += 1
    assert min(outcomes["replies"], outcomes["errors"]) > 1000


def test_a_notice_does_not_wait_for_the_upload_behind_it():
    sender = ResumableStream()
    outgoing = sender.connect(0, 1)
    (notice,) = wire.notice(wire.Step.COMPUTED, "task")
    sender.send([notice, memoryview(bytes(10**6))])
    assert next(outgoing)[1 + frames.POSITION.size :] == notice
    assert len(next(outgoing)) > 1000
