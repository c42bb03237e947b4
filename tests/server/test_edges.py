"""Rounds that are tried again, and the gate on unusual but honest training."""

import numpy as np
import pytest

from flcommon.records import from_record
from tests.support.scripted import Client, ScriptedGrid, run, train_with


def die(*_):
    raise ConnectionError


@pytest.mark.parametrize("seconds", [10.5, 15])
def test_a_round_that_is_tried_again_takes_one_update_of_a_client(seconds):
    client = Client(seconds)
    outcome = run(ScriptedGrid(a=client), rounds=3, deadline_s=10, strategy={"name": "FedAvg"})
    assert len(client.seen) == 3
    assert from_record(outcome.arrays)["w"].mean() == pytest.approx(1 - 0.5**3)


def test_a_task_from_the_first_try_is_not_given_again():
    def fail_once(task, *_):
        if task == 1:
            die()

    slow = Client(12)
    grid = ScriptedGrid(a=Client(5, tamper=fail_once), slow=slow)
    run(grid, "smartflow", rounds=1, deadline_s=10)
    assert len(slow.seen) == 1


def test_a_round_that_is_tried_again_samples_anew():
    grid = ScriptedGrid(a=Client(), b=Client(), c=Client(), broken=Client(tamper=die))
    strategy = {"name": "FedAvg", "args": {"fraction_train": 0.25}}
    summary = run(grid, rounds=20, strategy=strategy).summary
    assert summary.rounds == 20
    assert summary.tasks_failed > 0


def test_the_gate_does_not_wait_for_an_overdue_client():
    grid = ScriptedGrid(a=Client(1), hangs=Client(1e9))
    assert [row.duration_s for row in run(grid, "fedasync", rounds=3).rounds] == [3600, 2, 2]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_gate_follows_a_warm_up_from_zero(count):
    def warm_up(task, model, _):
        model["w"] *= 1e-4 if task == 1 else 1

    grid = ScriptedGrid(**{f"c{n}": Client(tamper=warm_up) for n in range(count)})
    outcome = run(grid, rounds=10, strategy={"name": "FedAvg"})
    assert outcome.summary.final_accuracy > 0.98


@pytest.mark.parametrize(("good", "bad"), [("abc", "yz"), ("a", "z")])
def test_repeating_an_absurd_update_does_not_wear_the_gate_down(good, bad):
    clients = {name: Client() for name in good} | {name: Client(20, goal=1e4) for name in bad}
    summary = run(ScriptedGrid(**clients), "smartflow", rounds=10).summary
    assert summary.updates_refused == 10 * len(bad)


@pytest.mark.parametrize("codec", ["none", "int4"])
@pytest.mark.parametrize("count", [2**62, -(2**62), np.nan])
def test_an_absurd_count_is_refused(count, codec):
    def spoil(_, model, __):
        model["bn.num_batches_tracked"] = np.array(count)

    grid = ScriptedGrid(a=Client(), b=Client(), bad=Client(tamper=spoil))
    outcome = run(grid, rounds=2, codec=codec)
    # With a codec, the client's own mod is the first to meet a NaN.
    assert outcome.summary.updates_refused + outcome.summary.tasks_failed == 2
    assert from_record(outcome.arrays)["bn.num_batches_tracked"] == 2 * 2**40


@pytest.mark.parametrize("method", ["fedavg", "hybridflow", "fedbuff"])
@pytest.mark.parametrize("codec", ["none", "int4"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_model_keeps_its_types_and_names_across_a_resume(tmp_path, dtype, codec, method):
    model = {
        "w": np.zeros((20, 40), dtype),
        "échelle 重": np.array(0.5, dtype),
        "mask": np.array([True, False]),
        "unused": np.zeros((0, 3), dtype),
    }
    grid = ScriptedGrid(**{name: Client() for name in ("Zürich", "東京", "$array")})
    for rounds in (5, 10, 80):
        outcome = train_with(None, grid, model, method, tmp_path, True, rounds=rounds, codec=codec)
    final = from_record(outcome.arrays)
    assert [(n, a.dtype, a.shape) for n, a in final.items()] == [
        (n, a.dtype, a.shape) for n, a in model.items()
    ]
    assert final["w"].mean() == pytest.approx(1, abs=0.05)
    assert (final["échelle 重"], list(final["mask"])) == (pytest.approx(0.5, abs=0.01), [1, 0])
    assert outcome.summary.updates_refused == outcome.summary.tasks_failed == 0
