"""The commands, on the real controller, switches, server and clients."""

import csv
import json
import os
import signal
import subprocess
import sys
from statistics import median

import pytest

from flserver.results.summary import Summary
from mininet_topos.sandbox import wait_for
from testbed.emulation import caveats
from tests.support.emulation import descendants, isolated, running

pytestmark = pytest.mark.emulation

PATIENCE_S = 300
SQUARE = {
    "nodes": [{"id": name} for name in "abcd"],
    "edges": [{"source": a, "target": b} for a, b in ("ab", "bc", "cd", "da")],
}


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "mes expériences $HOME"
    folder.mkdir()
    (folder / "carré.json").write_text(json.dumps(SQUARE))
    return folder


def command(*overrides):
    short = [
        "method=hybridflow",
        "network.topology=carré.json",
        "network.clients=4",
        "controller.poll_interval_s=0.3",
        "model.wire_bytes=60000",
        "client.compute_s=0.3",
        "client.slow_factor=5",
        "training.rounds=12",
        "training.target_accuracy=null",
    ]
    return [sys.executable, "-m", "testbed", "run", "demo", *short, *overrides, "--out", "run é"]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def test_a_killed_run_leaves_nothing_and_resumes_to_merge_late_updates(home):
    out = home / "run é"
    with subprocess.Popen(command(), cwd=home) as run:
        try:
            wait_for(lambda: rows(out / "rounds.csv")[1:] or run.poll(), "two rounds", PATIENCE_S)
            started = descendants(run.pid)
        finally:
            run.send_signal(signal.SIGKILL)
    assert "ovs-vswitchd" in started.values()
    wait_for(lambda: not any(map(running, started)), "every process to end")
    first = rows(out / "rounds.csv")[0]

    subprocess.run([*command(), "--resume"], cwd=home, check=True, timeout=PATIENCE_S)
    summary, rounds = json.loads((out / "summary.json").read_bytes()), rows(out / "rounds.csv")
    assert (summary["backend"], summary["clients"], summary["rounds"]) == ("mininet", 4, 12)
    assert summary["datapath"] in ("kernel", "user")
    assert summary["final_accuracy"] > 0.7
    assert rounds[0] == first
    assert sum(int(row["n_merged_late"]) for row in rounds) > 0
    merged = [task for task in rows(out / "tasks.csv") if task["outcome"] == "merged"]
    assert median(float(task["compute_s"]) for task in merged) > 0.2
    # 60 kB cannot cross a 10 Mbit/s link much sooner than this.
    assert median(float(task["s2c_s"]) for task in merged) > 0.03
    pictures = [json.loads(line) for line in (out / "network.jsonl").read_text().splitlines()]
    assert len(pictures[0]["paths"]) == 4
    links = zip(*(picture["links"] for picture in pictures), strict=True)
    loads_mbps = [[state["used_mbps"] for state in link] for link in links]
    # Every link is measured before the first round. A stall can lower any single sample.
    assert [load[0] > 0 and median(load) > 1 for load in loads_mbps] == [True] * 8
    assert {path.stat().st_uid for path in out.rglob("*")} == {os.getuid()}


def test_events_hold_at_their_times_and_across_a_resume(home):
    events = [
        {"at_s": 0, "client": "c1", "online": False},
        {"at_s": 0.2, "link": ["a", "b"], "capacity_mbps": 0},
        {"at_s": 0.2, "link": ["a", "d"], "capacity_mbps": 1},
        {"at_s": 0.2, "client": "c2", "online": False},
        {"at_s": 5, "client": "c1", "online": True},
    ]
    run = command(
        "method=smartflow",
        "client.slow_share=0",
        "network.background.protocol=none",
        f"network.events={json.dumps(events)}",
    )

    def merged():
        return [task for task in rows(home / "run é" / "tasks.csv") if task["outcome"] == "merged"]

    def starts_s(client):
        return [float(task["start_s"]) for task in merged() if task["client"] == client]

    subprocess.run([*run, "training.rounds=2"], cwd=home, check=True, timeout=PATIENCE_S)
    with subprocess.Popen([*run, "--resume"], cwd=home) as resumed:
        try:
            wait_for(lambda: starts_s("c1") or resumed.poll() is not None, "c1", PATIENCE_S)
        finally:
            resumed.kill()
    assert min(starts_s("c1")) > 5
    later = [task for task in merged() if int(task["round"]) > 1]  # The first races the events.
    assert {task["client"] for task in later} == {"c1", "c3", "c4"}
    # All of them now share the one link of 1 Mbit/s, which 60 kB take half a second to cross.
    assert min(float(task["s2c_s"]) for task in later) > 0.4
    for line in (home / "run é" / "network.jsonl").read_text().splitlines()[1:]:
        assert len(json.loads(line)["links"]) == 6


def test_bad_data_ends_a_run_with_its_cause(home):
    (home / "empty").mkdir()
    done = subprocess.run(
        command("data.path=empty"), cwd=home, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 2
    assert "train.parquet" in done.stderr
    assert "Traceback" not in done.stderr


def test_times_that_the_machine_set_are_pointed_out():
    assert not list(caveats(Summary(method="tuned")))
    cpu, compute = caveats(Summary(method="tuned", cpu_bound=True, tasks_overran=3))
    assert "network.capacity_mbps" in cpu
    assert compute.startswith("3 tasks")
    (delay,) = caveats(Summary(method="tuned", netem=False), 150)
    assert "150 ms ran with no delay" in delay


def launch_beside_a_controller(topology, state):
    """The launcher's own sandbox lies inside this one, whose loopback the controller listens on."""
    env = {**os.environ, "XDG_STATE_HOME": state}
    subprocess.Popen([sys.executable, "-m", "testbed", "controller"], env=env)
    launcher = [sys.executable, "-m", "mininet_topos.launch", topology, "--capacity-mbps", "5"]
    typed = "c1 sh -c 'until ping -c 1 -W 1 10.0.0.1; do :; done'\nexit\n"
    return subprocess.check_output(launcher, input=typed, stderr=subprocess.STDOUT, text=True)


def test_the_launcher_gives_a_prompt_on_a_network_that_forwards(home):
    shown = isolated(launch_beside_a_controller, str(home / "carré.json"), str(home))
    assert "mininet>" in shown
    assert "bytes from 10.0.0.1" in shown


@pytest.mark.parametrize(
    ("option", "words"),
    [("--law=sin", "did you mean 'sine'"), ("--seed=-1", "--seed"), ("--port=66530", "--port")],
)
def test_the_launcher_names_a_mistake(option, words):
    launcher = [sys.executable, "-m", "mininet_topos.launch", "gabriel/15/9", option]
    done = subprocess.run(launcher, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 2
    assert words in done.stderr
