import csv

import pytest

from flclient.workloads.workload import Workload
from testbed import simulation
from testbed.config import load
from tests.support import own_app

SMALL = [
    "data={name: digits, train_samples: null, test_samples: null}",
    "model.name=mlp",
    "network.clients=5",
    "client.crop_padding=0",
    "client.batch_size=32",
    "client.workers=1",
    "training.rounds=4",
    "training.target_accuracy=null",
]


def rows(out, name):
    with (out / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run(out, *overrides, **options):
    out.mkdir(exist_ok=True)
    return simulation.run(load("e1-small", [*SMALL, *overrides]), out, quiet=True, **options)


@pytest.mark.parametrize("method", ["hybridflow", "tuned"])
def test_a_seed_gives_the_same_files_on_any_number_of_workers(tmp_path, method):
    def files(name, *overrides):
        run(tmp_path / name, f"method={method}", "client.slow_share=0.2", *overrides)
        kept = "rounds.csv", "tasks.csv", "model.safetensors"
        return [(tmp_path / name / file).read_bytes() for file in kept]

    assert files("one") == files("three", "client.workers=3") != files("other", "seed=2")


def test_a_run_learns_and_its_times_follow_the_stated_costs(tmp_path):
    summary = run(tmp_path, "method=smartflow", "client.slow_share=0.2", "training.rounds=8")
    assert summary.backend == "sim" and summary.final_accuracy > 0.7
    assert summary.bytes_sent == 8 * 5 * 2 * 14_200_000
    (slow,) = summary.slow_clients
    tasks = rows(tmp_path, "tasks.csv")
    assert len(tasks) == 8 * 5
    for task in tasks:
        assert float(task["compute_s"]) == pytest.approx(50.1 if task["client"] == slow else 16.7)
        assert min(float(task["s2c_s"]), float(task["c2s_s"])) >= 14.2 * 8 / 100


def test_with_a_tiny_payload_a_round_takes_its_compute_time(tmp_path):
    summary = run(tmp_path, "method=smartflow", "model.wire_bytes=1")
    assert summary.mean_round_s == pytest.approx(16.7, abs=0.2)


def test_a_resumed_run_goes_on_with_its_clock_and_its_model(tmp_path):
    run(tmp_path / "whole", "method=smartflow")
    run(tmp_path / "cut", "method=smartflow", "training.rounds=2")
    (tmp_path / "cut" / "summary.json").unlink()
    run(tmp_path / "cut", "method=smartflow", resume=True)
    whole, cut = (rows(tmp_path / name, "rounds.csv") for name in ("whole", "cut"))
    for column, tolerance in ("loss", 1e-4), ("end_s", 0.1):
        expected = [float(row[column]) for row in whole]
        assert [float(row[column]) for row in cut] == pytest.approx(expected, rel=tolerance)


def test_an_own_app_runs_from_the_config(tmp_path):
    own = [f"client.{key}={path}" for key, path in own_app.SETTINGS.items()]
    summary = run(tmp_path, *own, "method=smartflow", "training.strategy={name: FedAvg}")
    assert summary.final_accuracy == pytest.approx(0.04)


def test_a_ready_made_workload_replaces_the_configs(tmp_path):
    class Staircase(Workload):
        def compute_s(self, partition_id, config, reply=None):
            return 1.0 + partition_id

    config = load("e1-small", SMALL)
    workload = Staircase(config.data, config.model, config.client, 5, config.seed)
    run(tmp_path, "method=shortest", workload=workload)
    times = {row["client"]: float(row["compute_s"]) for row in rows(tmp_path, "tasks.csv")}
    assert times == pytest.approx({"c1": 1, "c2": 2, "c3": 3, "c4": 4, "c5": 5})


@pytest.mark.parametrize(("name", "clients"), [("e1", 15), ("e2", 25), ("e3", 35)])
def test_a_small_scenario_keeps_the_network_and_compute_time_of_the_papers(name, clients):
    full, small = load(name), load(f"{name}-small")
    # The full scenario has jumbo frames, so that Mininet keeps up, in a queue of as many bytes.
    frames = {"backend": "sim", "mtu": 1500, "queue_packets": 1000}
    assert small.network == full.network.model_copy(update=frames)
    assert full.network.mtu * full.network.queue_packets == pytest.approx(1500 * 1000, rel=0.03)
    assert full.network.clients == clients
    assert small.client.compute_s == full.client.compute_s == round(0.005 * 50_000 / clients, 1)
