"""Comparisons and sweeps through the command and the Python call, in the simulator."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import pytest

from flserver.errors import RunError
from testbed import simulation
from testbed.compare import compare
from testbed.sweep import expand, parse_sweep
from tests.support.run_folders import contents, rows, saved, summary

SHORT = ("network.backend=sim", "training.rounds=2", "client.workers=1", "--quiet")
COMPARE = ("compare", "demo", *SHORT, "--out", "c", "--jobs", "1")
STUDY = """\
extends: demo
network: {backend: sim, topology: gabriel/5/0, clients: 3}
training: {rounds: 2, target_accuracy: null}
variants:
  int4: {method: tuned, training.codec: int4}
  float32: {method: tuned, training.codec: none}
"""


@pytest.fixture(autouse=True)
def study(own_folder):
    Path("study.yaml").write_text(STUDY)


def test_compare_sets_each_seeds_target_from_the_reference_method(hybridflow, plain_reports):
    reference = ["training.target_accuracy=null", "target_from={method: shortest, share: 0.9}"]
    lengths = ["training.rounds=4", "training.target_window=2"]
    ended = hybridflow(*COMPARE, *reference, *lengths, "--methods", "Tuned", "--seeds", "1,2")
    assert ended.status == 0 and "±" in ended.out
    for seed in (1, 2):
        table = rows(f"c/shortest-{seed}/rounds.csv")
        means = [fmean(float(row["accuracy"]) for row in table[n : n + 2]) for n in range(3)]
        target = 0.9 * max(means)
        reached = next(table[n + 1] for n, mean in enumerate(means) if mean >= target)
        assert len(table) == 4
        assert summary(f"c/shortest-{seed}")["target_accuracy"] is None  # as the run wrote it
        [row] = [row for row in rows("c/results.csv") if row["folder"] == f"shortest-{seed}"]
        assert float(row["time_to_target_s"]) == float(reached["end_s"])
        assert summary(f"c/tuned-{seed}")["target_accuracy"] == pytest.approx(target, abs=1e-5)
        for method in ("shortest", "tuned"):
            assert saved(f"c/{method}-{seed}")["controller"]["scheduler"] == method
    before = contents("c")
    again = hybridflow(*COMPARE, *reference, *lengths, "--methods", "Tuned", "--seeds", "1,2")
    assert (again.status, contents("c")) == (0, before)


@pytest.mark.parametrize(
    ("source", "overrides", "methods", "target"),
    [
        ("e1-small", [], ["smartflow", "tuned"], None),
        ("e1-small", ["training.target_accuracy=0.3"], ["tuned"], 0.3),
        ("e1-small", ["training.target_accuracy=null"], ["tuned"], None),
        ("own.yaml", [], ["tuned"], 0.4),
        ("child.yaml", [], ["smartflow", "tuned"], None),
    ],
)
def test_a_target_that_the_user_states_wins_over_target_from(source, overrides, methods, target):
    Path("own.yaml").write_text("target_from: {method: drop}\ntraining: {target_accuracy: 0.4}")
    Path("child.yaml").write_text("extends: e1-small")
    [group] = expand(source, overrides, ["tuned"])
    assert [run.config.method for run in group] == methods
    assert {run.config.training.target_accuracy for run in group} == {target}


def test_the_target_and_the_report_go_by_the_monitored_metric(hybridflow):
    settings = [
        "training.monitor=loss",
        "training.target_window=1",
        "training.target_accuracy=null",
    ]
    reference = "target_from={method: shortest, share: 0.9}"
    ended = hybridflow(*COMPARE, *settings, reference, "--methods", "freecap")
    table = rows("c/shortest-1/rounds.csv")
    target = 1.1 * min(float(row["loss"]) for row in table)
    assert summary("c/freecap-1")["target_accuracy"] == pytest.approx(target, abs=1e-5)
    [row] = [row for row in rows("c/results.csv") if row["method"] == "shortest"]
    assert float(row["time_to_target_s"]) == float(table[1]["end_s"])
    assert f"reaches loss {target:.4g} (within 10% of shortest's best)" in ended.out
    assert "loss against time" in Path("c/report.html").read_text(encoding="utf-8")
    assert "ccuracy" not in ended.out


def test_a_reference_run_shorter_than_the_window_sets_no_target(hybridflow, plain_reports):
    ended = hybridflow(*COMPARE, "target_from.method=shortest", "--methods", "tuned")
    assert ended.status == 0 and "No target was set" in ended.out


def test_compare_outlives_a_failed_run_and_later_goes_on(hybridflow, plain_reports, monkeypatch):
    real, started = simulation.run, []

    def failing_once(config, *more):
        started.append(config.method)
        if len(started) == 1:
            raise RunError("all clients are gone")
        return real(config, *more)

    monkeypatch.setattr(simulation, "run", failing_once)
    methods = ("training.target_accuracy=null", "--methods", "freecap,shortest")
    ended = hybridflow(*COMPARE, *methods)
    assert ended.status == 1 and "freecap-1 failed: all clients are gone" in ended.err
    assert hybridflow(*COMPARE, "network.capacity_mbps=5", *methods).status == 2
    assert hybridflow(*COMPARE, *methods).status == 0
    assert started == ["freecap", "shortest", "freecap"]
    assert Path("c/report.html").exists()


def test_a_method_that_the_round_cap_stops_gets_the_time_that_the_other_had(plain_reports):
    variants = {"slow": {"client.compute_s": 50}, "quick": {"client.learning_rate": 0.002}}
    variants["stuck"] = {"client.learning_rate": 1e-9, "client.compute_s": 20}
    settings = {"variants": variants, "training.target_accuracy": 0.7, "training.rounds": 3}
    settings |= {"client.slow_share": 0, "client.workers": 1, "training.target_window": 1}
    settings |= {f"variants.{name}.method": "shortest" for name in variants}
    table = compare("study.yaml", out="c", overrides=settings, jobs=1).set_index("method")
    allowed_s = max(float(rows(f"c/{name}-1/rounds.csv")[:3][-1]["end_s"]) for name in variants)
    assert table.rounds["quick"] > 3 and table.time_to_target_s["quick"] < allowed_s
    assert np.isnan(table.time_to_target_s["stuck"])
    ends_s = [float(row["end_s"]) for row in rows("c/stuck-1/rounds.csv")]
    assert ends_s[-2] < allowed_s <= ends_s[-1]
    before = contents("c")
    compare("study.yaml", out="c", overrides=settings, jobs=1)
    assert contents("c") == before


def test_a_sweep_runs_every_combination_and_names_each_folder_once():
    sweep = parse_sweep(
        ["network.capacity_mbps=5, 1e1,10", "data.partitioner={name: iid, args: {}}"]
    )
    groups = expand("study.yaml", seeds=[1, 2, 1], sweep=sweep)
    runs = [run for group in groups for run in group]
    assert len({run.name for run in runs}) == len(runs) == 8
    assert {
        (r.config.training.codec, r.config.network.capacity_mbps, r.config.seed) for r in runs
    } == {(codec, mbps, seed) for codec in ("int4", "none") for mbps in (5, 10) for seed in (1, 2)}
    assert {run.config.data.partitioner.name for run in runs} == {"iid"}


def test_a_files_sweep_gives_way_to_the_command_line():
    Path("a.yaml").write_text("sweep: {extends: [e1-small, e2-small], client: {epochs: [1, 2]}}")

    def swept(overrides, sweep=None):
        firsts = [group[0].config for group in expand("a.yaml", overrides, ["tuned"], None, sweep)]
        return [(config.network.clients, config.client.epochs) for config in firsts]

    assert swept([]) == [(15, 1), (25, 1), (15, 2), (25, 2)]
    assert swept(["extends=e3-small"], {"client.epochs": np.arange(3, 5)}) == [(35, 3), (35, 4)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("study.yaml --sweep network.capacity_mbps", "not of the form KEY=A,B"),
        ("study.yaml --sweep network.capacity=1,2", "did you mean 'capacity_mbps'?"),
        ("study.yaml --sweep network.capacity_mbps=5,-1", "network.capacity_mbps: should be"),
        ("study.yaml --sweep seed=1,2", "use --seeds"),
        ("study.yaml --sweep training.codec=none,int8", "variant 'int4' sets it"),
        ("study.yaml " + " ".join(f"--sweep {key}=1,2,3,4,5,6" for key in "abcde"), "the limit"),
        ("study.yaml --methods float23", "did you mean 'float32'?"),
        ("study.yaml target_from.method=float23", "target_from.method: unknown method"),
        ("study.yaml --jobs 0", "--jobs"),
        ("study.yaml --jobs 2 --ray 127.0.0.1:1", "--jobs does not go with --ray"),
        ("study.yaml network.backend=mininet --jobs 2", "one at a time"),
        ("demo", "--methods is needed"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(hybridflow, arguments, words):
    ended = hybridflow("compare", *arguments.split(), "--out", "c")
    assert ended.status == 2 and words in ended.err
    assert not Path("c").exists()


def assert_same_tables(one, other):
    tables = [path for path in contents(one) if path.suffix in (".csv", ".jsonl")]
    assert len(tables) > 3
    for path in tables:
        assert Path(one, path).read_bytes() == Path(other, path).read_bytes(), path


def test_runs_in_parallel_give_the_tables_of_runs_in_turn(hybridflow, plain_reports):
    table = compare("study.yaml", out="a", sweep={"network.capacity_mbps": [5.0]}, jobs=1)
    assert table[["method", "network.capacity_mbps", "codec"]].to_numpy().tolist() == [
        ["float32", 5, "none"],
        ["int4", 5, "int4"],
    ]
    pd.testing.assert_frame_equal(table.dropna(axis=1), pd.read_csv("a/results.csv").dropna(axis=1))
    command = ("compare", "study.yaml", "--sweep", "network.capacity_mbps=5", "--jobs", 2)
    assert hybridflow(*command, "--out", "b").status == 0
    assert_same_tables("a", "b")
    assert Path("b/int4-network.capacity_mbps=5-1/report.html").stat().st_size  # by another process


def test_a_ray_cluster_gives_the_same_tables_and_resumes_a_run(hybridflow, plain_reports, tmp_path):
    """The cluster has a network of its own, with nothing but loopback, and ends with the shell."""
    for out in "ab":
        compare("study.yaml", out=out, methods=["int4"], overrides=["training.rounds=1"])
    compare("study.yaml", out="a", jobs=1)
    # Without this file Ray asks the cloud providers' metadata services, even with usage stats off.
    Path("ray_bootstrap_config.yaml").write_text(json.dumps({"provider": {"type": "local"}}))
    script = """
        ip link set lo up && mount -t tmpfs none /mnt && ray get-auth-token --generate &&
        ray start --head --node-ip-address 127.0.0.1 --port 6379 --num-cpus 1 --temp-dir /mnt \\
            --include-dashboard false --disable-usage-stats --object-store-memory 100000000 &&
        python -m testbed compare study.yaml --ray 127.0.0.1:6379 --out b
    """
    environment = os.environ | {
        "HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes loopback for its address.
    }
    namespaces = ["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    ended = subprocess.run(
        ["unshare", *namespaces, "sh", "-c", script],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert summary("b/int4-1")["rounds"] == 2
    assert_same_tables("a", "b")
