import contextlib
import gc
import sys
import weakref

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from hypothesis import given
from hypothesis import strategies as st

from flclient.codec_mod import codec_mod
from flclient.held_update import RESIDUAL
from flclient.mod import hybridflow_mod
from flcommon import arrays
from flcommon.codecs import ALLOWED_KEY, CODECS, Compression, changes, find_codec
from flcommon.codecs.header import CHANGE, HEADER
from flcommon.records import from_record, to_record
from flserver.dispatch.channel import Channel
from flserver.errors import RunError
from flserver.methods.composed import Composed
from flserver.planning.compression import CodecChoice
from netsim.fixed_grid import FixedGrid, FixedSite
from tests.support.scripted import Client, ScriptedGrid, fresh_context, run, train_with

INT4, CAREFUL = Compression("int4"), Compression("int4", careful=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def round_trip(compression, base, model):
    data = changes.pack(compression, base, model)
    return changes.unpack(compression, data, base), data.nbytes / arrays.size_bytes(base)


@given(st.sampled_from([("int8", 127), ("int4", 7)]), st.integers(0, 200_000), st.integers(-20, 20))
def test_error_is_at_most_half_a_step(named, count, exponent):
    codec, levels = find_codec(named[0]), named[1]
    values = (np.random.default_rng(count).normal(size=count) * 10.0**exponent).astype(np.float32)
    data = codec.encode(values)
    assert len(data) == codec.size(count)
    error = np.abs(codec.decode(data, count) - values)
    assert (error <= np.abs(values).max(initial=0) / levels * 0.5001).all()


@pytest.mark.parametrize("piece", [changes.PIECE, 1000])
@pytest.mark.parametrize("name", CODECS)
def test_structure_arrives_exactly(name, piece, monkeypatch):
    monkeypatch.setattr(changes, "PIECE", piece)
    w, trained = normal(70, 90), normal(70, 90) + normal(70, 90, seed=1) / 10
    half = np.arange(70)[:, None] < 35
    pairs = {
        "w": (w, trained),
        "tied": (w, trained),
        "transposed": (w.T, trained.T),
        "pruned": (w, trained * (w > 0.3)),
        "half frozen": (w, np.where(half, w, 2 * trained)),
        "frozen": (w.astype(np.float16),) * 2,
        "mask": (np.triu(np.full((30, 30), -np.inf, np.float32), 1),) * 2,
        "observer": (np.full(300, np.inf, np.float32), normal(300)),
        "spread": (np.ones(300, np.float32), np.logspace(-9, 1, 300, dtype=np.float32)),
        "covariance": (np.eye(70, dtype=np.float32), (c := w @ w.T) + c.T),
        "bn.running_mean": (normal(300, seed=2), normal(300, seed=3)),
        "count": (np.array(0), np.array(2**60 + 1)),
        "flags": (np.array([True, True]), np.array([True, False])),
    }
    base, model = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
    back, _ = round_trip(Compression(name), base | {"kept by the site": w}, model)
    assert list(back) == list(model)
    for key in pairs.keys() - {"w", "tied", "transposed", "pruned", "half frozen"}:
        assert np.array_equal(back[key], model[key]), key
    assert np.array_equal(back["tied"], back["w"]) and np.array_equal(
        back["transposed"].T, back["w"]
    )
    assert np.array_equal(back["pruned"] == 0, model["pruned"] == 0)
    assert np.array_equal(back["half frozen"][:35], w[:35])
    assert 0 < np.abs(back["w"] - trained).max() < 0.04


@pytest.mark.parametrize(
    ("scales", "most_share"),
    [(1, 0.14), (np.logspace(-1, 0, 200), 0.27), (np.logspace(-5, 0, 200), 1.01)],
    ids=["alike", "tenfold", "unscaled"],
)
def test_a_careful_codec_is_as_coarse_as_every_column_bears(scales, most_share):
    base = {"w": np.float32(normal(100, 200) * scales)}
    model = {"w": np.float32(base["w"] + normal(100, 200, seed=1) * scales / 2)}
    back, share = round_trip(CAREFUL, base, model)
    errors = np.linalg.norm(back["w"] - model["w"], axis=0) / np.linalg.norm(model["w"], axis=0)
    assert errors.max() <= 0.15
    assert most_share / 2 < share < most_share


@given(st.integers(0, 10**6), st.integers(0, 255), st.integers(0, 50))
def test_damaged_bytes_give_a_model_that_fits_or_a_value_error(place, value, cut):
    base = {"a": normal(20, 20), "b": normal(20, 20), "n": np.array(3)}
    pruned = normal(20, 20, seed=1) * (base["a"] > 0)
    data = changes.pack(INT4, base, {"a": pruned, "b": pruned, "n": np.array(4)}).copy()
    data[place % len(data)] = value
    with contextlib.suppress(ValueError):
        back = changes.unpack(INT4, data[: len(data) - cut * (place % 2)], base)
        assert all((a.shape, a.dtype) == (base[n].shape, base[n].dtype) for n, a in back.items())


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
        return run(grid, method, codec=codec, rounds=12, strategy=strategy)

    plain, coded = train("none"), train("int4")
    exact, close = from_record(plain.arrays), from_record(coded.arrays)
    np.testing.assert_allclose(close["w"], exact["w"], atol=0.08)  # 1.5 steps of the codec
    assert close["bn.num_batches_tracked"] == exact["bn.num_batches_tracked"] == 12 * 2**40
    assert coded.summary.bytes_sent < plain.summary.bytes_sent / 3


@pytest.mark.parametrize("mishap", ["restarts", "holds another model", "misses versions"])
def test_a_client_never_trains_on_a_wrong_model(mishap):
    steady, unlucky = Client(), Client()

    def interfere(row):
        unlucky.present = mishap != "misses versions" or row.round not in (2, 3)
        if row.round == 2 and mishap == "restarts":
            unlucky.context = fresh_context()
        if row.round == 2 and mishap == "holds another model":
            unlucky.context.state["hybridflow.model"] = to_record(unlucky.seen[0])

    outcome = run(
        ScriptedGrid(a=steady, b=unlucky), "tuned", rounds=6, codec="int4", on_round=interfere
    )
    versions = [changes.checksum(model) for model in steady.seen]
    expected = versions[:2] + versions[4:] if mishap == "misses versions" else versions
    assert [changes.checksum(model) for model in unlucky.seen] == expected
    assert len(set(versions)) == 6
    assert outcome.summary.tasks_failed == 0


def test_an_app_with_the_mod_is_coded_once_in_a_host_of_ours():
    def train(mods):
        app = ClientApp(mods=mods)
        app.train()(Client().train)
        grid = FixedGrid([FixedSite(app)])
        return from_record(run(grid, "fedavg", codec="int4", rounds=6).arrays), grid.bytes_sent

    (bare, bare_bytes), (modded, modded_bytes) = train([]), train([hybridflow_mod])
    assert np.array_equal(modded["w"], bare["w"])
    assert modded_bytes == bare_bytes


def test_a_coded_reply_to_a_task_that_was_not_coded_is_refused():
    model = {"w": np.zeros(4, np.float32)}
    change = to_record({CHANGE: changes.pack(INT4, model, model)})
    content = RecordDict({"arrays": change, HEADER: ConfigRecord({"key": "arrays"})})
    with pytest.raises(ValueError, match="not coded"):
        Channel(lambda _: None).read("a", content, "arrays", model, ["w"])


def test_a_busy_clients_next_download_is_what_it_has_missed_since_its_task():
    channel = Channel(lambda _: None)
    channel.use(INT4, INT4)
    for seed, client in enumerate(["busy", "other", "other"]):
        channel.publish({"w": normal(64, 64, seed=seed)})
        channel.load(client, RecordDict(), "arrays")
    assert channel.download_bytes("busy") == pytest.approx(2 * 64 * 64 * 4.125 / 8, abs=100)
    assert channel.download_bytes("new") == 64 * 64 * 4


@pytest.mark.parametrize("count", [np.array(2.5), np.array([1, 2])], ids=["type", "shape"])
def test_a_model_of_another_form_is_sent_whole(count):
    channel, contents = Channel(lambda _: None), [RecordDict(), RecordDict()]
    channel.use(INT4, INT4)
    for content, each in zip(contents, [np.array(0), count], strict=True):
        channel.publish({"w": normal(64, 64), "count": each})
        channel.load("a", content, "arrays")
    assert np.array_equal(from_record(contents[1]["arrays"])["count"], count)


class Largest:
    """A user's codec whose size varies: the values over half of the largest, with their places."""

    def encode(self, values):
        (places,) = np.nonzero(np.abs(values) > np.abs(values).max() / 2)
        return np.concatenate([places.astype("i4").view("u1"), values[places].view("u1")])

    def decode(self, data, count):
        values, (places, found) = np.zeros(count, np.float32), np.split(data, 2)
        values[places.view("i4")] = found.view("f4")
        return values


def test_a_users_codec_serves_one_direction_at_the_sites_that_list_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_codec", sys.modules[__name__])
    goal = normal(20, 40)
    client = Client(tamper=lambda _, model, __: model.update(w=(client.seen[-1]["w"] + goal) / 2))
    settings = {"rounds": 40, "codec": "none", "upload_codec": "own_codec:Largest"}
    with pytest.raises(RunError, match=ALLOWED_KEY):
        train_with(None, ScriptedGrid(a=client), {"w": 0 * goal}, "fedavg", **settings)
    client.context.node_config[ALLOWED_KEY] = "other:Codec, own_codec:Largest"
    outcome = train_with(None, ScriptedGrid(a=client), {"w": 0 * goal}, "fedavg", **settings)
    assert (np.abs(client.seen[1]["w"]) > 1e-9).sum() == (
        np.abs(goal) > np.abs(goal).max() / 2
    ).sum()
    assert np.abs(from_record(outcome.arrays)["w"] - goal).mean() < 0.1


def test_only_the_listed_arrays_are_rounded_and_the_estimate_knows_it():
    base = {name: normal(4096, seed=seed) for seed, name in enumerate(["0", "w", "control"])}
    model = {name: array + normal(4096, seed=9) / 10 for name, array in base.items()}
    compression = Compression("int8", only=frozenset({"0", "w"}))
    back, share = round_trip(compression, base, model)
    assert [name for name in model if np.array_equal(back[name], model[name])] == ["control"]
    expected = changes.expected_size(compression, base) / arrays.size_bytes(base)
    assert share == pytest.approx(expected, rel=0.01) and expected == pytest.approx(0.5, rel=0.01)


def test_auto_rounds_nothing_until_the_sites_declare_arrays_and_then_only_those():
    grid, channel, slow_link = ScriptedGrid(), Channel(lambda _: None), [(1.0, 1e-3)]
    choice, context = CodecChoice(grid, channel, "auto", "auto"), fresh_context()
    base = {"w": normal(64, 64), "control": normal(64, 64, seed=1)}
    trained = {name: array + normal(64, 64, seed=2) / 10 for name, array in base.items()}
    channel.publish(base)

    def app(task, _):
        return Message(RecordDict({"arrays": to_record(trained)}), reply_to=task)

    def exact_arrays():
        choice.revise(slow_link)
        choice.apply(last_round=False)
        channel.load("a", content := RecordDict(), "arrays")
        reply = codec_mod(Message(content, 2, "train"), context, app)
        back, _ = channel.read("a", reply.content, "arrays", base, list(base))
        return [name for name in base if np.array_equal(back[name], trained[name])]

    assert (exact_arrays(), choice.used) == (["w", "control"], "none")
    choice.declared = frozenset({"w"})
    assert (exact_arrays(), choice.used) == (["control"], "int4")
    resumed = CodecChoice(grid, channel, "auto", "auto")
    resumed.restore(choice.state())
    assert resumed.declared == {"w"}


def test_auto_declines_where_coding_takes_longer_than_it_saves():
    def chosen(coding_bytes_per_s):
        grid, channel = ScriptedGrid(), Channel(lambda _: None)
        grid.charge_codec = lambda size: grid.wait(size / coding_bytes_per_s)
        channel.publish({"w": normal(1000, 1000)})
        choice = CodecChoice(grid, channel, "auto", "auto")
        choice.declared = frozenset({"w"})
        return choice.revise([(1.0, 1e-7)])

    assert chosen(1e9) and not chosen(2e7)


class DropsOddRounds(Composed):
    def receive(self, update, round_):
        return round_.number % 2 == 0 and super().receive(update, round_)


def test_a_site_keeps_its_residual_only_if_its_upload_was_merged():
    client, kept = Client(), []
    client.tamper = lambda *_: kept.append(RESIDUAL in client.context.state)
    run(ScriptedGrid(a=client), f"{__name__}:DropsOddRounds", codec="int4", rounds=5)
    assert kept == [False, False, True, False, True]


def test_unnamed_vectors_are_taken_for_buffers():
    assert list(arrays.weights({"0": np.ones((2, 2)), "1": np.ones(2)})) == ["0"]


def creeping(seconds=1, creep=0.01):
    """A client that adds less than the codec's step to most weights."""

    def tamper(_, model, __):
        model["w"] = client.seen[-1]["w"] + np.float32(creep)
        model["w"][:, 0] -= 1 + creep  # so that a step is 1/7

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


def test_an_upload_is_freed_once_it_is_decoded():
    """Without the garbage collector's own runs, which a few large arrays do not set off."""
    grid, uploads, alive = ScriptedGrid(a=Client()), [], []
    pull = grid.pull_messages

    def watched(message_ids):
        replies = pull(message_ids)
        uploads.extend(weakref.ref(a) for r in replies for a in r.content["arrays"].values())
        return replies

    grid.pull_messages = watched
    gc.disable()
    try:
        run(grid, codec="int4", rounds=2, on_round=lambda _: alive.append(uploads[-1]()))
    finally:
        gc.enable()
    assert alive == [None, None]
