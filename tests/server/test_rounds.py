"""The round loop and the methods, on clients with stated times."""

import csv
import math

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from flcommon.records import from_record
from flserver.errors import RunError
from flserver.methods import METHODS
from flserver.methods.hybridflow import HybridFlow
from hybridflow_utils.errors import InputError
from sdn_protocol.client import NoReplyError
from sdn_protocol.messages import EstimateReply, Snapshot
from tests.support.scripted import Client, ScriptedGrid, run, train_with

PLAIN = {"name": "FedAvg"}


def with_tail(**more):
    return ScriptedGrid(a=Client(10), b=Client(10), c=Client(10), slow=Client(25), **more)


def tasks(folder, client):
    with (folder / "tasks.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["client"] == client]


def mean_weight(outcome):
    return from_record(outcome.arrays)["w"].mean()


class Oracle:
    """A controller that knows each client's transfer times."""

    def __init__(self, down=(), start_s=(), **seconds):
        self.seconds, self.down, self.start_s = seconds, down, dict(start_s)
        self.requests, self.reports = [], []

    def estimate(self, request):
        self.requests.append(request)
        if request.round in self.down:
            raise NoReplyError("no answer")
        return EstimateReply(
            round=request.round,
            estimates={c: (s / 4, s / 4) for c, s in self.seconds.items()},
            paths={},
            unreachable=sorted(request.clients.keys() - self.seconds.keys()),
            start_s=self.start_s if request.stagger else {},
        )

    def report(self, request):
        self.reports.append(request)

    def snapshot(self):
        return Snapshot(links=[], hosts={})


def advised(oracle):
    return {"controller": oracle, "server_address": "10.0.0.1"}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("codec", ["none", "int8"])
def test_every_method_learns_and_keeps_buffers_sound(method, codec):
    outcome = run(with_tail(), method, codec=codec, rounds=80, target_accuracy=0.97)
    model = from_record(outcome.arrays)
    assert outcome.summary.time_to_target_s == outcome.rounds[-1].end_s
    assert mean_weight(outcome) == pytest.approx(1, abs=0.03)
    assert (model["bn.running_var"] >= 0).all()
    is_flowers = (method, codec) == ("tuned", "none")  # Its mean of integers is a float.
    assert model["bn.num_batches_tracked"].dtype == (np.float64 if is_flowers else np.int64)


def test_two_stage_aggregation_by_hand():
    """Round 1: w = .5. Round 2: w_sync = .75; the late model is 2, one round stale."""
    grid = ScriptedGrid(a=Client(10, examples=30), late=Client(15, goal=4.0, examples=10))
    oracle = Oracle(a=10, late=1000)
    outcome = run(grid, rounds=2, strategy=PLAIN, **advised(oracle))
    alpha = 10 / 40 * math.exp(-0.25)
    assert mean_weight(outcome) == pytest.approx((1 - alpha) * 0.75 + alpha * 2.0)
    assert [row.n_merged_late for row in outcome.rounds] == [0, 1]


def test_momentum_steps_from_the_model_of_stage_two():
    grid = ScriptedGrid(a=Client(10), late=Client(5, goal=5.0))
    outcome = run(grid, rounds=2, **advised(Oracle(a=10, late=1000)))
    first = (0.5 + 2.5) / 2
    sync = first + 0.9 * 0.5 + 0.5 * (1 - first)
    assert mean_weight(outcome) == pytest.approx((sync + (first + 5) / 2) / 2)


def test_redispatch_and_reports(tmp_path):
    oracle = Oracle(a=10, b=10, c=10, slow=25, quick=25)
    run(with_tail(quick=Client(4)), rounds=6, out=tmp_path, options={"k_min": 3}, **advised(oracle))
    # Its first task ends in round 3, so it starts again at once.
    first, second, *_ = tasks(tmp_path, "slow")
    assert (first["mode"], first["staleness"]) == ("async", "2")
    assert (second["round"], float(second["start_s"])) == ("3", 25.0)
    # This one ends within its own round, and waits for the next.
    assert [float(row["start_s"]) for row in tasks(tmp_path, "quick")[:2]] == [0, 10]
    assert oracle.requests[1].busy == ["slow"]
    late = next(report for report in oracle.reports if "slow" in report.measurements)
    assert (late.round, late.measurements) == (1, {"slow": (6.25, 6.25)})


@pytest.mark.parametrize(
    ("method", "seconds", "outcome"),
    [("smartflow", 25, "merged"), ("hybridflow", 10, "merged"), ("drop", 10, "dropped")],
)
def test_who_is_waited_for(tmp_path, method, seconds, outcome):
    oracle = Oracle(a=10, b=10, c=10, slow=25)
    result = run(with_tail(), method, rounds=4, out=tmp_path, **advised(oracle))
    assert result.summary.mean_round_s == seconds
    assert tasks(tmp_path, "slow")[0]["outcome"] == outcome


def test_a_first_task_in_flight_has_its_compute_time_left(monkeypatch):
    """Its transfers should take 8 s and the others computed for 5, so 3 s are left after 10."""
    seen, split = [], HybridFlow.split
    monkeypatch.setattr(HybridFlow, "split", lambda self, f: seen.append(f) or split(self, f))
    run(with_tail(), rounds=2, **advised(Oracle(a=10, b=10, c=10, slow=16)))
    assert (seen[1]["slow"].wait_s, seen[1]["slow"].completion_s) == pytest.approx((3, 16))


def test_history_ignores_the_estimates():
    misled = advised(Oracle(a=100, b=1, c=1, slow=1))
    assert [row.duration_s for row in run(with_tail(), "history", rounds=2, **misled).rounds] == [
        25,
        10,
    ]


def test_tuned_staggers_its_downloads(tmp_path):
    oracle = Oracle(start_s={"b": 1.5}, a=10, b=10)
    run(
        ScriptedGrid(a=Client(10), b=Client(10)), "tuned", rounds=2, out=tmp_path, **advised(oracle)
    )
    assert [float(row["start_s"]) for row in tasks(tmp_path, "b")] == [1.5, 13.0]


def test_fedasync_mixes_by_versions_missed():
    outcome = run(ScriptedGrid(a=Client(1), b=Client(1, goal=3.0)), "fedasync", rounds=1)
    alpha = 0.75 * math.exp(-0.25)
    assert mean_weight(outcome) == pytest.approx((1 - alpha) * 0.75 * 0.5 + alpha * 1.5)


def test_fedasync_asks_for_its_proximal_term(monkeypatch):
    client, asked = Client(), []

    def train(message, context):
        asked.append(message.content["config"]["proximal-mu"])
        return Client.train(client, message, context)

    monkeypatch.setattr(client, "train", train)
    run(ScriptedGrid(a=client), "fedasync", rounds=2, options={"rho": 0.1})
    assert asked == [0.1, 0.1]


def test_fedbuff_steps_when_its_buffer_is_full():
    grid = ScriptedGrid(a=Client(10), b=Client(11, goal=3.0), c=Client(12, goal=9.0))
    outcome = run(grid, "fedbuff", rounds=1, options={"buffer": 2})
    assert mean_weight(outcome) == pytest.approx((0.5 + 1.5) / 2)


def test_fedcompass_makes_unequal_clients_arrive_together(tmp_path):
    run(
        ScriptedGrid(a=Client(10), b=Client(20), c=Client(25)),
        "fedcompass",
        rounds=10,
        out=tmp_path,
    )
    assert len({tasks(tmp_path, client)[-2]["start_s"] for client in "ab"}) == 1
    assert float(tasks(tmp_path, "c")[-2]["compute_s"]) <= 5


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("FedAvg", ["hybridflow"]),
        ("FedProx", ["hybridflow"]),
        ("FedAdam", ["hybridflow"]),
        ("FedYogi", ["hybridflow"]),
        ("FedMedian", []),
        ("Krum", []),
    ],
)
@pytest.mark.parametrize("method", ["hybridflow", "tuned"])
def test_stock_strategies_are_stage_one(name, splits, method):
    grid = ScriptedGrid(a=Client(10, 0.95), b=Client(10), c=Client(10, 1.3), slow=Client(25))
    outcome = run(grid, method, rounds=100, strategy={"name": name})
    assert outcome.summary.best_accuracy > 0.9
    assert any(row.n_merged_late for row in outcome.rounds) == (method in splits)


def test_a_strategy_samples_the_clients():
    outcome = run(
        with_tail(),
        "smartflow",
        rounds=3,
        strategy={"name": "FedAvg", "args": {"fraction_train": 0.5}},
    )
    assert [row.n_sync for row in outcome.rounds] == [2, 2, 2]


@pytest.mark.parametrize(("method", "first_round_s"), [("tuned", 25), ("hybridflow", 10)])
def test_only_a_method_that_splits_goes_on_without_an_unreachable_client(method, first_round_s):
    grid = ScriptedGrid(a=Client(10), b=Client(10), c=Client(10), slow=Client(25))
    outcome = run(grid, method, rounds=3, **advised(Oracle(a=10, b=10, c=10)))
    assert outcome.rounds[0].duration_s == first_round_s


def test_the_server_leaves_a_dead_controller_and_returns(tmp_path):
    oracle = Oracle(down=[2], a=8, b=8, c=8, slow=25)
    run(with_tail(), rounds=3, out=tmp_path, **advised(oracle))
    assert [float(row["predicted_s2c_s"]) for row in tasks(tmp_path, "a")] == pytest.approx(
        [2, 2.5, 2], rel=0.15
    )
    assert float(tasks(tmp_path, "a")[1]["predicted_s2c_s"]) > 2.1


def test_a_round_ends_at_its_deadline_and_the_client_is_taken_back():
    hangs = Client(100)
    grid = ScriptedGrid(a=Client(10), b=Client(10), c=Client(10), hangs=hangs)

    def recover(row):
        hangs.seconds = 10

    outcome = run(grid, "smartflow", rounds=12, deadline_s=30, on_round=recover)
    assert [row.duration_s for row in outcome.rounds[:3]] == [30, 10, 10]
    assert [outcome.rounds[n].n_sync for n in (1, -1)] == [3, 4]


def test_a_task_that_never_ends_is_given_up(tmp_path):
    grid = ScriptedGrid(a=Client(10), b=Client(10), lost=Client(1e9))
    outcome = run(grid, rounds=40, deadline_s=30, out=tmp_path)
    assert [row.duration_s for row in outcome.rounds[:2]] == [30, 10]
    assert tasks(tmp_path, "lost")[0]["outcome"] == "failed"


def die(*_):
    raise ConnectionError


@pytest.mark.parametrize("method", ["hybridflow", "tuned", "fedasync", "fedcompass"])
def test_a_failing_client_does_not_stop_the_run(method):
    summary = run(with_tail(bad=Client(tamper=die)), method, rounds=4).summary
    assert (summary.rounds, summary.tasks_failed) == (4, 4)


def test_the_run_fails_with_the_cause_when_nobody_can_train():
    with pytest.raises(RunError, match="the client is gone"):
        run(ScriptedGrid(a=Client(tamper=die)))
    with pytest.raises(RunError, match="0 of the 1 clients"):
        run(ScriptedGrid(a=Client(present=False)))


def test_a_strategy_cannot_wait_for_ever():
    with pytest.raises(RunError, match="more than 1 clients"):
        strategy, grid = FedAvg(min_available_nodes=5), ScriptedGrid(a=Client())
        train_with(strategy, grid, {"w": np.ones(1)}, client_wait_s=0.5)


FAULTS = {
    "nan": lambda model, _: model["w"].fill(np.nan),
    "shape": lambda model, _: model.update(w=np.zeros(3, np.float32)),
    "missing array": lambda model, _: model.pop("w"),
    "text": lambda model, _: model.update(w=np.full((20, 40), "x")),
    "norm": lambda model, _: model["w"].fill(1e4),
    "variance": lambda model, _: model["bn.running_var"].fill(-1),
    "statistics": lambda model, _: model["bn.running_var"].fill(1e9),
    "many samples": lambda _, metrics: metrics.update({"num-examples": 10**9}),
    "no samples": lambda _, metrics: metrics.update({"num-examples": 0}),
    "no count": lambda _, metrics: metrics.pop("num-examples"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("method", ["hybridflow", "tuned", "fedasync"])
@pytest.mark.parametrize("seconds", [1, 35], ids=["first", "late"])
def test_an_unsound_update_is_refused(fault, method, seconds):
    """The model is the one that the sound clients alone would have made."""

    def train(tamper):
        grid = ScriptedGrid(
            a=Client(10), b=Client(10), c=Client(10), bad=Client(seconds, tamper=tamper)
        )
        return run(grid, method, rounds=5, **advised(Oracle(a=10, b=10, c=10)))

    spoiled, alone = train(lambda _, *parts: FAULTS[fault](*parts)), train(die)
    assert spoiled.summary.updates_refused == alone.summary.tasks_failed > 0
    for name, array in from_record(alone.arrays).items():
        np.testing.assert_allclose(from_record(spoiled.arrays)[name], array, rtol=1e-6)


@pytest.mark.parametrize("codec", ["none", "int4"])
@pytest.mark.parametrize(
    ("fault", "array"),
    [
        *((fault, "w") for fault in ("nan", "shape", "missing array", "text", "norm")),
        *((fault, "bn.running_var") for fault in ("variance", "statistics")),
    ],
)
def test_a_refusal_names_the_array(fault, array, codec, caplog):
    bad = Client(30, tamper=lambda _, *parts: FAULTS[fault](*parts))
    assert run(with_tail(bad=bad), "smartflow", rounds=1, codec=codec).summary.updates_refused == 1
    assert f"'{array}'" in caplog.text


@pytest.mark.parametrize("steps", [math.nan, math.inf, -3, [1, 2]])
def test_one_clients_impossible_steps_do_not_end_a_fedcompass_run(steps):
    odd = Client(1, tamper=lambda _, __, metrics: metrics.update(steps=steps))
    assert run(with_tail(odd=odd), "fedcompass", rounds=30).summary.rounds == 30


def test_diloco_takes_a_nesterov_step():
    """The changes are 0.5 and then 0.1675, and each step is 0.7 (change + 0.9 velocity)."""
    outcome = run(ScriptedGrid(a=Client()), "diloco", rounds=2)
    first = 0.7 * 1.9 * 0.5
    assert mean_weight(outcome) == pytest.approx(first + 0.7 * (0.1675 + 0.9 * (0.45 + 0.1675)))


@pytest.mark.parametrize(
    ("oracle", "marks"),
    [(Oracle(a=1), (0, 0)), (Oracle(), (0, 3)), (Oracle(down=[2, 3], a=1), (2, 2))],
    ids=["sound", "routes nobody", "dead"],
)
def test_a_useless_controller_leaves_its_mark(oracle, marks):
    summary = run(ScriptedGrid(a=Client(20)), rounds=3, **advised(oracle)).summary
    assert (summary.controller_faults, summary.rounds_unrouted) == marks


def test_odd_metrics_and_unequal_sites_are_no_fault():
    odd = Client(examples=5000, tamper=lambda _, __, metrics: metrics.update(extra=[1, 2]))
    assert run(with_tail(odd=odd), "smartflow", rounds=3).summary.updates_refused == 0


def test_a_reply_that_comes_twice_counts_once():
    once, twice = (run(with_tail(copies=copies), rounds=5) for copies in (1, 2))
    assert twice.rounds == once.rounds


def test_a_mistyped_option_is_named():
    with pytest.raises(InputError, match=r"training.options.* 'lamb'; did you mean 'lam'"):
        run(with_tail(), options={"lamb": 0.2})


def test_the_example_method_by_import_path():
    outcome = run(
        with_tail(), "examples.fastest_share:FastestShare", rounds=4, options={"share": 0.5}
    )
    assert [(row.n_sync, row.n_async) for row in outcome.rounds] == [(2, 2)] * 4
    assert sum(row.n_merged_late for row in outcome.rounds) > 0
