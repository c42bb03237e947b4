"""Sums without a codec, against Flower's own FedAvg."""

import csv

import numpy as np
import pytest
from flwr.app import MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from flcommon.arrays import size_bytes
from flcommon.codecs import outline
from flcommon.records import from_record, to_record
from tests.simulation import test_relay


def trained_models(random, sites):
    """A model, and what each site makes of it: arrays of every kind below, in each float type."""
    base, trained = {}, [{} for _ in range(sites)]

    def normal(shape):
        return random.standard_normal(shape)

    def sometimes(shape, chance):
        return random.random(shape) < chance

    for dtype in (np.float16, np.float32, np.float64):
        shape, orders = tuple(random.integers(20, 120, 2)), 2 if dtype == np.float16 else 12
        old, rare = normal(shape), sometimes(shape, 0.03)
        features, tiny = np.logspace(-orders, orders / 2, shape[1]), 10.0**-orders
        rarely_tiny = np.where(rare, tiny, 1)
        steps = normal((sites, *shape))
        kinds = {
            "trained": (old, old + steps * 10 ** random.uniform(-3, 0)),
            "from zero": (0 * old, steps),
            "unlike features": (old * features, (old + steps / 10) * features),
            "tiny beside huge": (old * rarely_tiny, (old + steps) * rarely_tiny),
            "some collapse": (old, (old - steps) * rarely_tiny),
            "all collapse": (old, steps * tiny),
            "grows": (old * tiny, steps),
            "newly pruned": (old, (old + steps / 10) * ~rare),
            "sparse": (old * rare, (old + steps) * rare),
            "pruned at some sites": (old, (old + steps / 10) * ~sometimes(steps.shape, 0.05)),
            "partly frozen": (old, old + steps * sometimes(shape, 0.5)),
            "frozen at some sites": (old, old + steps * sometimes((sites, 1, 1), 0.5)),
            "cancels": (old, steps - steps.mean(axis=0)),
            "scalar": (old[0, 0], steps[:, 0, 0]),
            "bn.running_var": (old[0] ** 2, steps[:, 0] ** 2 * ~rare[0]),
        }
        for kind, (first, news) in kinds.items():
            name = f"{dtype.__name__} {kind}"
            base[name] = np.asarray(first, dtype)
            for model, new in zip(trained, news, strict=True):
                model[name] = np.asarray(new, dtype)
    return base, trained


def fedavg(trained, examples):
    replies = [
        RecordDict({"arrays": to_record(each), "metrics": MetricRecord({"n": int(count)})})
        for each, count in zip(trained, examples, strict=True)
    ]
    return from_record(aggregate_arrayrecords(replies, "n"))


def run(monkeypatch, base, trained, examples, **settings):
    monkeypatch.setattr(test_relay, "SITES", len(trained))
    monkeypatch.setattr(test_relay, "EXAMPLES", examples)
    monkeypatch.setattr(test_relay, "initial_arrays", lambda: to_record(base))
    monkeypatch.setattr(test_relay, "fit", lambda site, _: trained[site])
    return test_relay.run(1, strategy=None, max_norm_ratio=1e9, **settings)


@pytest.mark.parametrize("seed", range(8))
def test_every_entry_is_as_exact_as_flowers_fedavg(seed, monkeypatch):
    random = np.random.default_rng(seed)
    sites = int(random.integers(6, 15))
    examples = random.integers(10, 200, sites)
    base, trained = trained_models(random, sites)
    summed = set()

    def outlined(*args, make=outline.outline):
        summed.update(part.name for part in make(*args))
        return make(*args)

    monkeypatch.setattr(outline, "outline", outlined)
    model, grid = run(monkeypatch, base, trained, examples)
    assert [len(each.message_ids) for _, each in grid.sums] == [sites]
    assert {"float32 tiny beside huge", "float64 newly pruned", "float16 sparse"} <= summed
    assert "float32 all collapse" not in summed

    flowers = fedavg(trained, examples)
    for name, old in base.items():
        values = np.array([each[name] for each in trained], np.longdouble)
        true, size = (np.average(each, 0, examples) for each in (values, np.abs(values)))
        info = np.finfo(old.dtype)
        # The textbook bound on a weighted sum in floating point.
        bound = (sites + 2) * (size * info.eps / 2 + info.smallest_subnormal * (size > 0))
        assert (np.abs(flowers[name] - true) <= bound).all(), name
        assert (np.abs(model[name] - true) <= bound).all(), name
        assert model[name].dtype == old.dtype
        unchanged = (values == old).all(axis=0)
        assert np.array_equal(model[name][unchanged], old[unchanged]), name
        if old.dtype == np.float32 and old.ndim == 2:
            ours, theirs = (np.linalg.norm(np.float64(m[name] - true)) for m in (model, flowers))
            assert ours <= theirs, name


@pytest.mark.parametrize(
    ("reply", "is_summed"),
    [
        (lambda w, n: {"w": w, "n": n}, True),
        (lambda w, n: {"w": w.astype(np.float64) / 3, "n": n}, False),
        (lambda w, n: {"n": n, "w": w}, False),
        (lambda w, n: {"w": w}, False),
        (lambda w, n: {"w": w[1:], "n": n}, False),
    ],
    ids=["counts", "wider", "reordered", "fewer", "reshaped"],
)
def test_a_reply_of_another_form_is_not_summed_and_gives_flowers_mean(
    reply, is_summed, monkeypatch
):
    weights = np.random.default_rng(0).standard_normal((9, 100, 100), np.float32)
    base, examples = {"w": weights[8], "n": np.array(0.5)}, np.arange(10, 18)
    trained = [reply(weights[site], np.array(site)) for site in range(8)]
    (model, grid), flowers = run(monkeypatch, base, trained, examples), fedavg(trained, examples)
    assert len(grid.sums) == is_summed
    assert [(n, a.dtype) for n, a in model.items()] == [(n, a.dtype) for n, a in flowers.items()]
    for name, mean in flowers.items():
        np.testing.assert_allclose(model[name], mean, atol=8 * np.finfo(mean.dtype).eps)


def test_a_site_sends_little_more_than_its_float32_model(monkeypatch, tmp_path):
    random = np.random.default_rng(0)
    base = {"w": random.standard_normal((400, 256), np.float32)}
    trained = [{"w": base["w"] + step / 3} for step in random.standard_normal((10, 400, 256), "f")]
    _, grid = run(monkeypatch, base, trained, np.full(10, 50), out=tmp_path)
    tasks = list(csv.DictReader((tmp_path / "tasks.csv").read_text().splitlines()))
    assert len(grid.sums) == 1 and len(tasks) == 10
    assert max(int(task["c2s_bytes"]) for task in tasks) < 1.01 * grid.wire_bytes(size_bytes(base))


def test_arrays_that_a_codec_rounds_only_on_the_way_down_come_back_as_the_sites_have_them(
    monkeypatch,
):
    random = np.random.default_rng(0)
    base = {"w": random.standard_normal((100, 256), np.float32)}
    goal = random.standard_normal((100, 256), np.float32)
    monkeypatch.setattr(test_relay, "initial_arrays", lambda: to_record(base))
    monkeypatch.setattr(test_relay, "fit", lambda site, _: {"w": goal + np.float32(site)})
    model, grid = test_relay.run(2, download_codec="int4")
    assert len(grid.sums) == 2
    mean = goal + np.average(range(test_relay.SITES), weights=test_relay.EXAMPLES)
    np.testing.assert_allclose(model["w"], mean, rtol=1e-6)
