"""Whole runs through the command, in the simulator."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from flwr.app import MetricRecord

from flclient.workloads import data
from testbed import doctor, simulation
from tests.support import image_sets, own_app
from tests.support.run_folders import contents, rows, saved, summary

SHORT = ("network.backend=sim", "training.rounds=2", "client.workers=1", "--quiet")
COMPARE = ("compare", "demo", *SHORT, "--out", "c", "--jobs", "1")
FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_2 = Path(__file__).with_name("format-2")


def ring(name, order=(0, 1, 2, 3)):
    links = [{"source": a, "target": b} for a, b in itertools.pairwise([*order, order[0]])]
    nodes = [{"id": n, "pos": [n, n * n]} for n in sorted(order)]
    Path(name).write_text(json.dumps({"nodes": nodes, "links": links}))


def test_the_demo_says_why_it_simulates_and_merges_late_updates(hybridflow, monkeypatch):
    monkeypatch.setattr(doctor, "why_no_emulation", lambda: "no mnexec")
    out = Path("mes essais/été")
    ended = hybridflow("run", "demo", "--out", out)
    assert ended.status == 0
    assert "no mnexec" in ended.out and "round   2" in ended.out and "Reached" in ended.out
    result = summary(out)
    assert (result["method"], result["backend"], result["clients"]) == ("tuned", "sim", 8)
    assert result["final_accuracy"] >= 0.8 and result["time_to_target_s"] < 120
    assert sum(int(row["n_merged_late"]) for row in rows(out / "rounds.csv")) > 0
    assert saved(out)["network"]["backend"] == "sim"
    assert "Simulated" in (out / "report.html").read_text(encoding="utf-8")
    assert (out / "logs/server.log").stat().st_size > 0

    page = (Path(__file__).parents[2] / "docs/reference/run-folder.md").read_text(encoding="utf-8")
    names = [*result, *rows(out / "rounds.csv")[0], *rows(out / "tasks.csv")[0]]
    names += [path.name for path in out.glob("*.*")]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_demo_does_not_simulate_when_mininet_is_asked_for(hybridflow, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    ended = hybridflow("run", "demo", "network.backend=mininet", "--out", "a")
    assert ended.status == 2 and "cannot emulate" in ended.err


def test_results_are_never_overwritten(hybridflow, plain_reports):
    hybridflow("run", "demo", *SHORT, "--out", "a")
    before = contents("a")
    assert hybridflow("run", "demo", *SHORT, "--out", "a").status == 2
    refused = hybridflow("run", "demo", *SHORT, "seed=2", "--out", "a", "--resume")
    assert refused.status == 2 and "seed was 1 and is now 2" in refused.err
    assert hybridflow("compare", "demo", *SHORT, "--methods", "tuned", "--out", "a").status == 2
    assert hybridflow("run", "demo", *SHORT, "--out", "a", "--resume").status == 0
    assert contents("a") == before


@pytest.mark.parametrize(
    "name", ["config.yaml", "topology.json", "tasks.csv", "network.jsonl", "logs/server.log"]
)
def test_a_users_own_file_is_not_overwritten(hybridflow, name):
    Path("logs").mkdir()
    Path(name).write_text("mine")
    refused = hybridflow("run", "demo", *SHORT, "--out", ".")
    assert refused.status == 2 and f"{name} would be overwritten" in refused.err
    assert contents(".") == {Path(name): b"mine", Path(".lock"): b""}


def test_a_copy_of_a_runs_config_does_not_make_its_folder_a_runs(hybridflow):
    shutil.copy(FORMAT_1 / "config.yaml", ".")
    ring("topology.json")
    refused = hybridflow("run", "config.yaml", "network.topology=topology.json", "--out", ".")
    assert refused.status == 2 and "topology.json would be overwritten" in refused.err


@pytest.mark.parametrize("name", ["report.html", "results.csv"])
def test_a_comparison_leaves_a_users_own_file_alone(hybridflow, name):
    Path(name).write_text("mine")
    refused = hybridflow("compare", "demo", *SHORT, "--methods", "tuned", "--out", ".")
    assert refused.status == 2 and f"{name} would be overwritten" in refused.err


def test_out_may_start_at_the_home_folder(hybridflow, plain_reports, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert hybridflow("run", "demo", *SHORT, "--out=~/r").status == 0
    assert summary("home/r")["rounds"] == 2


def test_with_no_out_earlier_results_move_aside(hybridflow, plain_reports):
    for seed in (1, 2, 3):
        assert hybridflow("run", "demo", *SHORT, f"seed={seed}").status == 0
    assert [summary(f"runs/demo{end}")["seed"] for end in (".1", ".2", "")] == [1, 2, 3]


def test_resume_goes_on_with_more_rounds_and_from_the_saved_config(hybridflow, plain_reports):
    hybridflow("run", "demo", *SHORT, "--out", "a")
    first = rows("a/rounds.csv")
    ended = hybridflow("run", "a/config.yaml", "training.rounds=3", "--resume")
    assert ended.status == 0 and "nothing to resume" not in ended.out
    assert rows("a/rounds.csv")[:2] == first
    assert summary("a")["rounds"] == saved("a")["training"]["rounds"] == 3


def test_a_finished_run_takes_up_a_changed_monitor_goal(hybridflow, plain_reports):
    mistaken = ("training.monitor_goal=min", "training.target_window=1")
    hybridflow("run", "demo", *SHORT, *mistaken, "--out", "a")
    assert summary("a")["rounds"] == 1
    hybridflow("run", "a/config.yaml", "training.monitor_goal=max", "--resume")
    assert summary("a")["rounds"] == 2


def test_an_interrupted_rerun_of_a_runs_config_is_not_taken_for_that_run(hybridflow, monkeypatch):
    started = []

    def interrupted(config, out, *_):
        started.append(out.name)
        (out / "checkpoint.safetensors").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(simulation, "run", interrupted)
    shutil.copytree(FORMAT_1, "runs/paper")
    command = ("run", "runs/paper/config.yaml")
    assert "--resume --out runs/config goes on" in hybridflow(*command).err
    refused = hybridflow(*command, "--resume")
    assert refused.status == 2 and "name one with --out" in refused.err
    hybridflow(*command, "--resume", "--out", "runs/config")
    hybridflow("run", "runs/config/config.yaml", "--resume")
    assert started == ["config"] * 3


def test_a_report_made_during_a_run_is_replaced(hybridflow, plain_reports, monkeypatch):
    def reported_midway(config, out, *_):
        shutil.copytree(FORMAT_1, out, dirs_exist_ok=True)
        (out / "report.html").write_text("partial")

    monkeypatch.setattr(simulation, "run", reported_midway)
    assert hybridflow("run", FORMAT_1 / "config.yaml", "--out", "a").status == 0
    assert Path("a/report.html").read_text() == ""


def test_with_nothing_to_resume_a_run_says_so(hybridflow, plain_reports):
    ended = hybridflow("run", "demo", *SHORT, "--resume")
    assert ended.out.startswith("runs/demo holds nothing to resume, so the run starts at round 1")
    assert summary("runs/demo")["rounds"] == 2


@pytest.mark.parametrize(
    ("damaged", "words"),
    [("a/checkpoint.safetensors", "not a whole checkpoint"), ("set/test.parquet", "cannot read")],
)
def test_a_refused_resume_loses_nothing(hybridflow, plain_reports, damaged, words):
    own = [f"data.path={image_sets.write(Path('set'))}", "data.partitioner.name=iid"]
    assert hybridflow("run", "demo", *SHORT, *own, "--out", "a").status == 0
    os.truncate(damaged, 100)
    data._load.cache_clear()
    before = contents("a")
    refused = hybridflow("run", "a/config.yaml", "training.rounds=3", "--resume")
    assert refused.status == 2 and words in refused.err
    assert contents("a") == before


def test_an_edited_topology_file_is_noticed(hybridflow, plain_reports):
    ring("net.json")
    command = (*COMPARE, "network.topology=net.json", "--methods")
    assert hybridflow(*command, "shortest").status == 0
    ring("net.json", (0, 2, 1, 3))
    refused = hybridflow(*command, "shortest,freecap")
    assert refused.status == 2 and "net.json is no longer the network" in refused.err
    assert "The topology differs from freecap-1's in: shortest-1" in (
        hybridflow(*command, "freecap").out
    )

    stored = Path("c/shortest-1/topology.json")
    stored.write_text(json.dumps({**json.loads(stored.read_text()), "links": None}))
    ring("net.json", range(5))
    refused = hybridflow("run", "c/shortest-1/config.yaml", "--resume")
    assert refused.status == 2 and "net.json is no longer the network" in refused.err


def test_a_start_that_failed_leaves_its_folder_free(hybridflow, plain_reports):
    assert hybridflow("run", "demo", *SHORT, "data.partitioner.name=x", "--out", "a").status == 2
    assert hybridflow("run", "demo", *SHORT, "--out", "a").status == 0


def test_two_runs_cannot_share_a_folder_until_one_is_killed(hybridflow, plain_reports):
    hold = (
        "import os; from pathlib import Path; from flserver.results.layout import locked\n"
        "with locked(Path('a')): os.fork() or print(flush=True); os.read(0, 1)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as other:
        other.stdout.readline()
        refused = hybridflow("run", "demo", *SHORT, "--out", "a", "--resume")
        other.kill()
        other.wait()
        assert refused.status == 2 and "another run" in refused.err
        assert hybridflow("run", "demo", *SHORT, "--out", "a").status == 0  # Its fork still lives.


def test_a_format_1_folder_keeps_opening(hybridflow):
    shutil.copytree(FORMAT_1, "old")
    assert hybridflow("report", "old").status == 0
    assert "hybridflow reaches 50% accuracy" in Path("old/report.html").read_text(encoding="utf-8")
    assert hybridflow("run", "old/config.yaml", "--out", "old", "--resume").status == 0
    assert contents("old").items() >= contents(FORMAT_1).items()


@pytest.mark.parametrize("options", ["{}", "{short_tasks: false, average: false}"])
def test_a_format_2_folder_reports_and_resumes(hybridflow, options):
    old = shutil.copytree(FORMAT_2, Path("old"))
    config = old / "config.yaml"
    config.write_text(config.read_text().replace("options: {}", f"options: {options}"))
    (old / "summary.json").write_text(json.dumps(summary(old) | {"steps_undone": 1}))
    assert hybridflow("report", old).status == 0
    assert "The server undid a step" in (old / "report.html").read_text(encoding="utf-8")
    before = rows(old / "rounds.csv")
    assert hybridflow("run", config, "training.rounds=9", "--resume").status == 0
    after = rows(old / "rounds.csv")
    assert (after[: len(before)], len(after)) == (before, 9)
    assert float(after[-1]["loss"]) < float(before[-1]["loss"])


def loss_alone(server_round, arrays):
    return MetricRecord({"eval-loss": 1 / server_round})


def test_a_run_that_goes_by_a_loss_prints_it(hybridflow, plain_reports):
    client = own_app.SETTINGS | {"evaluate": f"{__name__}:loss_alone"}
    network = {"backend": "sim", "topology": "gabriel/10/0", "clients": 2}
    config = {"network": network, "training": {"rounds": 2}, "client": client | {"workers": 1}}
    Path("own.yaml").write_text(json.dumps(config))
    ended = hybridflow("run", "own.yaml")
    assert "eval-loss 0.5000  sync" in ended.out and "accuracy" not in ended.out
    assert "2 rounds, best server/eval-loss 0.5." in ended.out
