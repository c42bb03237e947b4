"""Frames and the server's parser, in process."""

import random
from collections import Counter

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from flcommon import flower_internals, frames
from flcommon.flower_internals import WireError
from flcommon.frames import IncomingMessage, Kind
from flserver.grids.base import Timing
from flserver.grids.session import Finished, Session
from tests.support import streams

TASK_ID = "0123456789abcdef" * 2
EDGES = [0, 1, 7, frames.CHUNK_BYTES - 1, frames.CHUNK_BYTES, 2 * frames.CHUNK_BYTES + 1]

flower_internals.claim_identity()


def holding_a_task():
    task, session = streams.task(2), Session()
    flower_internals.stamp(task, TASK_ID)
    session.begin(task, 10.0)
    return session


@given(st.lists(st.sampled_from(EDGES), max_size=4), st.sampled_from([1.0, 1.5, 4.0]))
def test_a_message_survives_its_frames(sizes, wire_scale):
    source = np.random.default_rng(0)
    arrays = {f"é{i}": Array("uint8", (n,), "raw", source.bytes(n)) for i, n in enumerate(sizes)}
    content = RecordDict(
        {
            "b": ArrayRecord(arrays),
            "config": ConfigRecord({"note": "x", "raw": b"\0"}),
            "a": streams.model(),
        }
    )
    start, *rest = frames.encode(TASK_ID, Message(content, 2, "train"), wire_scale)
    arrival = IncomingMessage.start(frames.parse(start)[1])
    whole = [arrival.add(frames.parse(data)[1]) for data in rest]
    assert whole == [False] * (len(rest) - 1) + [True]
    assert max(map(len, rest)) <= frames.CHUNK_BYTES + 1
    assert list(arrival.message().content.items()) == list(content.items())


def test_the_three_phases_are_the_gaps_between_the_notices():
    session = holding_a_task()
    sent = streams.answer_frames(TASK_ID, streams.task(2))
    events = [session.feed(data, now) for data, now in zip(sent, [11, 15, 16, 22], strict=True)]
    assert events[:3] == [None] * 3
    assert events[3].timing == Timing(s2c_s=1, compute_s=4, c2s_s=7)


@pytest.mark.parametrize("order", [[1], [0, 0], [0, 2], [0, 1, 3], [0, 1, 2, 2], [0, 1, 2, 0]])
def test_frames_out_of_order_break_the_protocol(order):
    session, sent = holding_a_task(), streams.answer_frames(TASK_ID, streams.task(2))
    for index in order[:-1]:
        session.feed(sent[index], 11)
    with pytest.raises(WireError):
        session.feed(sent[order[-1]], 11)


def test_an_announced_size_past_the_limit_is_refused_at_once():
    sizes = (1, frames.MAX_MESSAGE_BYTES + 1, 0)
    start = frames.frame(Kind.START, TASK_ID.encode() + b"".join(n.to_bytes(8) for n in sizes))
    with pytest.raises(WireError, match="limit"):
        Session().feed(start, 0)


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


def test_100_000_damaged_frames_give_a_sound_reply_or_a_protocol_error():
    chance, outcomes = random.Random(1), Counter()
    good = streams.task(2, name="x", rates=[0.5], on=True)
    good.content["metrics"] = MetricRecord({"num-examples": 3, "losses": [0.5]})
    failed = Message(Error(1, "no data"), reply_to=good)
    honest = [streams.answer_frames(TASK_ID, reply) for reply in (good, good, good, failed)]
    while outcomes["frames"] < 100_000:
        session, sent = holding_a_task(), chance.choice(honest)
        for _ in range(chance.randint(1, 3)):
            sent = damage(sent, chance)
        try:
            for data in sent:
                outcomes["frames"] += 1
                if isinstance(event := session.feed(data, 11), Finished):
                    about = event.reply.metadata
                    assert (about.reply_to_message_id, about.src_node_id) == (TASK_ID, 2)
                    assert session.task is None
                    outcomes["replies"] += 1
        except WireError:
            outcomes["errors"] += 1
    assert min(outcomes["replies"], outcomes["errors"]) > 1000
