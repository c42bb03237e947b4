"""A declared loop over plain arrays trains the model that its steps add up to."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from flclient.sync import synchronize
from flcommon.records import from_record, to_record
from flserver.methods.tuned import Tuned
from tests.sync import apps
from tests.sync.apps import STEPS, Grid, assert_close, climb, climbed, make_app, slope, trained

EXCHANGES = pytest.mark.parametrize("exchanges", [None, 1, 3])


class Renamed(Tuned):
    pass


def local_sgd(periods, rate=1, momentum=0):
    """Of `descend`, with an outer step after each of these counts of steps."""
    model, velocity = apps.zeros(float), apps.zeros(float)
    for steps in periods:
        locals_ = [model] * 3
        for _ in range(steps):
            locals_ = [apps.descent_step(site, each) for site, each in enumerate(locals_)]
        mean = {n: np.average([m[n] for m in locals_], 0, [1, 2, 3]) - model[n] for n in model}
        velocity = {n: momentum * velocity[n] + mean[n] for n in model}
        model = {n: model[n] + rate * (mean[n] + momentum * velocity[n]) for n in model}
    return model


@EXCHANGES
def test_a_round_is_one_call_with_its_exchanges_inside(exchanges):
    calls = []

    def fit(site, model, number):
        calls.append((number, site))
        return climb(site, model)

    grid = Grid(make_app(fit))
    assert_close(trained(grid, 4, options={"exchanges": exchanges}), climbed(4 * STEPS))
    assert sorted(calls) == [(number, site) for number in (1, 2, 3, 4) for site in range(3)]
    assert grid.paused == (set() if exchanges == 1 else {0, 1, 2})


@pytest.mark.parametrize("exchanges", [1, 2, 4, STEPS])
def test_it_is_local_sgd_from_the_second_round_on(exchanges):
    model = trained(Grid(apps.descending), options={"exchanges": exchanges})
    assert_close(model, local_sgd([STEPS] + 2 * exchanges * [STEPS // exchanges]), 1e-5)


@pytest.mark.parametrize("exchanges", [1, 3])
def test_diloco_takes_an_outer_step_in_each_exchange(exchanges):
    model = trained(Grid(apps.descending), method="diloco", options={"exchanges": exchanges})
    periods = [STEPS] + 2 * exchanges * [STEPS // exchanges]
    assert_close(model, local_sgd(periods, 0.7, 0.9), 1e-5)


def test_a_subclass_trains_as_tuned_does():
    own, tuned = (
        trained(Grid(apps.descending), method=method, options={"momentum": 0.5, "whiten": True})
        for method in (f"{__name__}:Renamed", "tuned")
    )
    assert_close(own, tuned, 0)


def test_under_a_stock_server_the_line_does_nothing():
    result = FedAvg().start(grid := Grid(apps.descending), apps.initial_arrays(), 2)
    assert_close(from_record(result.arrays), local_sgd([STEPS] * 2), 1e-5)
    assert all(content.keys() <= {"arrays", "metrics"} for _, content in grid.received)


def test_it_needs_no_pytorch():
    script = (
        "import sys; from tests.sync.apps import *; trained(grid := Grid(climbing));"
        "assert grid.paused and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_model_without_its_optimiser_is_an_error():
    with pytest.raises(TypeError, match="a model and its optimizer"), synchronize(object()):
        pass


def test_the_arrays_of_the_loop_are_never_written_to():
    def fit(site, model, _):
        with synchronize(model) as sync:
            for _ in range(STEPS):
                model = {name: array + slope(site)[name] for name, array in model.items()}
                for array in model.values():
                    array.flags.writeable = False
                model = sync.step(model)
        return model

    assert_close(trained(grid := Grid(make_app(fit))), climbed(3 * STEPS))
    assert grid.paused == {0, 1, 2}


@EXCHANGES
@pytest.mark.parametrize("seed", range(2))
def test_a_call_may_take_any_number_of_steps_or_declare_none(exchanges, seed):
    rng = np.random.default_rng(seed)
    steps = rng.choice([0, 1, 5, STEPS, STEPS + 1, 60], (6, 3), p=[0.1, 0.1, 0.1, 0.5, 0.1, 0.1])
    declares = rng.random((6, 3)) > 0.15

    def fit(site, model, number):
        count = int(steps[number - 1, site])
        if declares[number - 1, site]:
            return climb(site, model, steps=count)
        return {name: array + count * slope(site)[name] for name, array in model.items()}

    model = trained(Grid(make_app(fit)), 6, options={"exchanges": exchanges, "split": False})
    assert_close(model, climbed(steps.sum(0)))


def one_after_the_other(site, model, _):
    return climb(site, climb(site, model, names=["w"]), names=["b"])


def twice(site, model, _):
    return climb(site, climb(site, model, steps=STEPS // 2), steps=STEPS // 2)


def nested(site, model, _):
    w, b = {"w": model["w"]}, {"b": model["b"]}
    with synchronize(w) as outer, synchronize(b) as inner:
        for _ in range(STEPS):
            w = outer.step({"w": w["w"] + slope(site)["w"]})
            b = inner.step({"b": b["b"] + slope(site)["b"]})
    return w | b


@EXCHANGES
@pytest.mark.parametrize("fit", [one_after_the_other, twice, nested])
def test_a_call_may_have_two_loops(fit, exchanges):
    grid = Grid(make_app(fit))
    assert_close(trained(grid, options={"exchanges": exchanges}), climbed(3 * STEPS))
    assert bool(grid.paused) == (exchanges != 1)


@EXCHANGES
def test_some_sites_may_declare_nothing_or_less(exchanges):
    def undeclared(site, model, _):
        return {name: array + STEPS * slope(site)[name] for name, array in model.items()}

    def partly(site, model, _):
        return undeclared(site, model, _) | {"w": climb(site, model, names=["w"])["w"]}

    grid = Grid([make_app(fit) for fit in (undeclared, partly, climb)])
    assert_close(trained(grid, 4, options={"exchanges": exchanges}), climbed(4 * STEPS))


def test_a_site_that_cannot_pause_keeps_its_share_in_long_rounds():
    app = lambda *mods: make_app(lambda site, model, _: climb(site, model, steps=40), mods)  # noqa: E731
    grid = Grid([app(), app(), app(lambda message, context, run: run(message, context))])
    result = apps.start(grid, options={"exchanges": 20})
    assert_close(from_record(result.arrays), climbed(3 * 40))
    assert grid.paused == {0, 1}
    total = sum(array.sum() for array in climbed(3 * 40).values())
    assert result.evaluate_metrics_clientapp[3]["total"] == pytest.approx(total, 1e-4)


def test_frozen_arrays_travel_once_and_buffers_get_the_plain_mean():
    frozen = np.random.default_rng(0).normal(size=(500, 500)).astype(np.float32)
    others = {"frozen": frozen, "bn.running_mean": np.zeros(4, np.float32), "seen": np.array(0)}

    def fit(site, model, _):
        buffers = {"bn.running_mean": np.full(4, site, np.float32), "seen": model["seen"] + 5}
        return climb(site, model) | buffers

    grid = Grid(make_app(fit))
    model = trained(grid, model=apps.zeros() | others, codec="int8", options={"momentum": 0.5})
    assert np.array_equal(model["frozen"], frozen)
    assert model["seen"] == 15
    assert model["bn.running_mean"] == pytest.approx(np.full(4, 8 / 6), 0.02)
    assert sum(size >= frozen.nbytes for *_, size in grid.sent) == 3
    assert grid.bytes_sent < 5 * frozen.nbytes


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-6), (np.float16, 1e-2), (ml_dtypes.bfloat16, 5e-2)]
)
def test_weights_keep_their_type(dtype, tolerance):
    def fit(site, model, _):
        model = {name: array.astype(dtype) for name, array in model.items()}
        with synchronize(model) as sync:
            for _ in range(8):
                model = sync.step({n: (a + slope(site)[n]).astype(dtype) for n, a in model.items()})
                assert {array.dtype for array in model.values()} == {np.dtype(dtype)}
        return model

    grid = Grid(make_app(fit))
    record = apps.start(grid, model=apps.zeros(dtype), options={"exchanges": 2}).arrays
    assert_close(from_record(record), climbed(3 * 8), tolerance)
    assert {array.dtype for array in record.values()} == {np.dtype(dtype).name}
    assert grid.paused == {0, 1, 2}


@pytest.mark.parametrize("codec", ["none", "int4"])
def test_a_weight_may_be_a_scalar_or_empty(codec):
    """Site 0 changes nothing, and so has nothing to exchange."""

    def fit(site, model, _):
        with synchronize(model) as sync:
            for _ in range(STEPS):
                model = sync.step({name: array + site for name, array in model.items()})
        return model

    first = {"scale": np.zeros((), np.float32), "none": np.zeros((0, 3), np.float32)}
    model = trained(Grid(make_app(fit)), model=first, codec=codec, options={"exchanges": 2})
    assert model["scale"] == pytest.approx(3 * STEPS * 8 / 6)
    assert (model["scale"].shape, model["none"].shape) == ((), (0, 3))


def test_weights_that_all_sites_prune_are_zero_in_the_final_model():
    kept = np.random.default_rng(0).random(apps.SHAPES["w"]) < 0.5

    def fit(site, model, _):
        with synchronize(model) as sync:
            for _ in range(STEPS):
                model = apps.descent_step(site, model)
                model = sync.step(model | {"w": model["w"] * kept})
        return model | {"w": model["w"] * kept}

    first = {name: array + 0.3 for name, array in apps.zeros().items()}
    options = {"momentum": 0.5, "whiten": True}
    model = trained(Grid(make_app(fit)), 4, first, codec="auto", options=options)
    assert np.array_equal(model["w"] != 0, kept)


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_array_may_change_its_shape(when):
    def grown(model, number):
        return model | {"b": np.ones(70, np.float32)} if number == 3 else model

    def fit(site, model, number):
        model = grown(model, number) if when == "before" else model
        with synchronize(model) as sync:
            for _ in range(STEPS):
                model = sync.step({"w": model["w"] + slope(site)["w"], "b": model["b"] + 1})
        return grown(model, number) if when == "after" else model

    b = np.full(70, 1 + (2 + (when == "before")) * STEPS)
    assert_close(trained(Grid(make_app(fit)), 5), climbed(5 * STEPS) | {"b": b})


@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_what_an_upload_rounds_away_is_sent_later(codec):
    exact, coded, options = Grid(apps.climbing), Grid(apps.climbing), {"exchanges": 4}
    model = trained(coded, 6, codec=codec, options=options)
    assert_close(model, trained(exact, 6, options=options), 0.02)
    assert coded.bytes_sent < 0.4 * exact.bytes_sent


def test_sites_evaluate_the_model_that_they_hold():
    totals, grid = {}, Grid(apps.descending)

    def add_up(number, arrays, _):
        totals[number] = sum(array.sum(dtype=float) for array in from_record(arrays).values())

    result = apps.start(grid, 4, codec="int4", options={"momentum": 0.5}, on_round=add_up)
    theirs = {number: each["total"] for number, each in result.evaluate_metrics_clientapp.items()}
    assert theirs == pytest.approx(totals, 1e-9)
    sizes = [size for _, kind, size in grid.sent if kind == "evaluate"]
    assert len(sizes) == 12
    assert max(sizes) < len(to_record(apps.zeros())["w"].data) / 4
