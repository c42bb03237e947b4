import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from flcommon import arrays
from flcommon.codecs import CODECS, changes, codec_named
from flcommon.codecs.header import CHANGE, HEADER
from flcommon.records import from_record, to_record
from flserver.dispatch.channel import CodedChannel
from tests.support.scripted import Client, ScriptedGrid, fresh_context, run


@given(st.sampled_from([("int8", 127), ("int4", 7)]), st.integers(0, 200_000), st.integers(-20, 20))
def test_error_is_at_most_half_a_step(named, count, exponent):
    codec, levels = codec_named(named[0]), named[1]
    values = (np.random.default_rng(count).normal(size=count) * 10.0**exponent).astype(np.float32)
    data = codec.encode(values)
    assert len(data) == codec.size(count)
    error = np.abs(codec.decode(data, count) - values)
    assert (error <= np.abs(values).max(initial=0) / levels * 0.5001).all()


@pytest.mark.parametrize("name", CODECS)
def test_buffers_and_frozen_weights_stay_exact(name):
    change = {
        "frozen": np.zeros((3, 3), np.float16),
        "w": np.arange(6.0).reshape(2, 3).T,
        "bn.running_var": np.array([1e-9, 7.1], np.float32),
        "count": np.array(2**60 + 1),
        "mask": np.array([True, False]),
    }
    codec = codec_named(name)
    back = changes.unpack(codec, changes.pack(codec, change), change)
    assert all(np.array_equal(back[key], change[key]) for key in change.keys() - {"w"})
    np.testing.assert_allclose(back["w"], change["w"], atol=0.36)


def test_records_keep_order_in_memory_and_refuse_objects():
    transposed = np.arange(6.0).reshape(2, 3).T
    assert np.array_equal(from_record(to_record({"t": transposed}))["t"], transposed)
    good = Array(np.zeros(2, np.int64))
    for data in (good.data.replace(b"<i8", b"|O8"), good.data[:-1], b"", b"\x93NUMPY" * 9):
        with pytest.raises(ValueError):
            from_record(ArrayRecord({"x": Array(good.dtype, good.shape, good.stype, data)}))


@pytest.mark.parametrize("method", ["smartflow", "tuned"])
def test_error_feedback_ends_where_float32_does_on_fewer_bytes(method):
    def train(codec):
        grid = ScriptedGrid(a=Client(goal=0.5), b=Client(goal=1.5), c=Client())
        strategy = {"name": "FedAvg"} if method == "smartflow" else None
        return run(grid, method, codec=codec, rounds=40, strategy=strategy)

    plain, coded = train("none"), train("int4")
    exact, close = from_record(plain.arrays), from_record(coded.arrays)
    np.testing.assert_allclose(close["w"], exact["w"], atol=0.08)  # 1.5 steps of the codec
    assert close["bn.num_batches_tracked"] == exact["bn.num_batches_tracked"] == 40 * 2**40
    assert coded.summary["bytes_sent"] < plain.summary["bytes_sent"] / 4


@pytest.mark.parametrize("mishap", ["restarts", "holds another model", "misses versions"])
def test_a_client_never_trains_on_a_wrong_model(mishap):
    steady, unlucky = Client(), Client()

    def interfere(row):
        unlucky.present = mishap != "misses versions" or row.round not in (2, 3)
        if row.round == 2 and mishap == "restarts":
            unlucky.context = fresh_context()
        if row.round == 2 and mishap == "holds another model":
            unlucky.context.state["hybridflow.model"] = to_record(unlucky.seen[0])

    outcome = run(ScriptedGrid(a=steady, b=unlucky), "tuned", rounds=6, on_round=interfere)
    versions = [changes.checksum(model) for model in steady.seen]
    expected = versions[:2] + versions[4:] if mishap == "misses versions" else versions
    assert [changes.checksum(model) for model in unlucky.seen] == expected
    assert len(set(versions)) == 6
    assert outcome.summary["tasks_failed"] == 0


def test_a_coded_reply_to_a_task_that_was_not_coded_is_refused():
    model = {"w": np.zeros(4, np.float32)}
    change = to_record({CHANGE: changes.pack(codec_named("int8"), model)})
    content = RecordDict({"arrays": change, HEADER: ConfigRecord()})
    with pytest.raises(ValueError, match="not coded"):
        CodedChannel("int8", lambda _: None).read("a", content, model)


def test_a_busy_clients_next_download_is_what_it_has_missed_since_its_task():
    channel = CodedChannel("int4", lambda _: None)
    channel.publish({"w": np.zeros((20, 40), np.float32)})
    channel.load("busy", RecordDict(), "arrays")
    for step in (1, 2):
        channel.publish({"w": np.full((20, 40), step, np.float32)})
    assert channel.download_bytes("busy") == 2 * channel.upload_bytes()
    assert channel.download_bytes("new") == 20 * 40 * 4


def test_unnamed_vectors_are_taken_for_buffers():
    assert list(arrays.weights({"0": np.ones((2, 2)), "1": np.ones(2)})) == ["0"]


def creeping(seconds=1, creep=0.01):
    """A client that adds less than the codec's step to most weights."""

    def tamper(_, model, __):
        model["w"] = client.seen[-1]["w"] + np.float32(creep)
        model["w"][:, 0] += 1 - creep  # so that a step is 1/7

    client = Client(seconds, tamper=tamper)
    return client


def test_a_client_that_is_sent_whole_models_for_being_far_behind_loses_nothing_to_rounding():
    slow = creeping(10)
    grid = ScriptedGrid(quick=creeping(creep=0), slow=slow)
    run(grid, "fedbuff", codec="int4", rounds=200, options={"buffer": 1, "a": 0})
    crept = 0.01 * (len(slow.seen) - 1)
    assert crept > 0.3
    np.testing.assert_allclose(slow.seen[-1]["w"][:, 1:], crept, atol=0.15)


def test_changes_below_a_step_add_up_in_both_directions():
    client = creeping()
    run(ScriptedGrid(a=client), "smartflow", codec="int4", rounds=101, strategy={"name": "FedAvg"})
    np.testing.assert_allclose(client.seen[-1]["w"][:, 1:], 1.0, atol=0.15)
