"""The real round loop and real client processes on loopback, while things fail."""

import csv
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from flwr.app import MetricRecord
from safetensors.numpy import load_file

from flserver import deploy
from flserver.errors import RunError
from flserver.grids.stream import StreamGrid
from sdn_protocol.client import ZmqController
from tests.support import parties, streams
from tests.support.streams import PATIENCE_S, until

HOUR_S = 3600


class Scene:
    """The processes of one test, and the run's records as they grow."""

    def __init__(self, out):
        self.out, self.processes = out, []
        self.address = f"127.0.0.1:{streams.free_port()}"

    def start(self, *arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        self.processes.append(subprocess.Popen(command, cwd=Path(__file__).parents[2]))
        return self.processes[-1]

    def party(self, *arguments):
        return self.start("tests.support.parties", *arguments)

    def client(self, name, fault=None, spoiled=0, hog_s=0):
        settings = f"spoiled={spoiled} hog_s={hog_s}" + (f" signal={int(fault)}" if fault else "")
        return self.start(
            *("testbed", "client", "tests.support.parties:app", "--server", self.address),
            *("--name", name, "--node-config", settings),
        )

    @contextmanager
    def training(self, silence_s=HOUR_S, method="smartflow", **options):
        """Train in a thread until the block ends. No limit on time helps unless it is given."""
        enough = threading.Event()
        options = {"deadline_s": HOUR_S, "target_accuracy": 1, "out": self.out} | options
        options["evaluate_fn"] = lambda *_: MetricRecord({"accuracy": float(enough.is_set())})
        with ThreadPoolExecutor(1) as pool, StreamGrid(self.address, silence_s=silence_s) as grid:
            run = pool.submit(
                deploy.start, None, grid, parties.zeros(), 100_000, method=method, **options
            )
            try:
                yield run
            finally:
                enough.set()
                run.exception(PATIENCE_S)

    def rows(self, table="tasks", **wanted):
        path = self.out / f"{table}.csv"
        lines = path.read_text().splitlines() if path.exists() else []
        return [row for row in csv.DictReader(lines) if wanted.items() <= row.items()]

    def next_task(self, condition=lambda row: True, **wanted):
        """Wait for a task like this, of a round that has yet to start."""
        after = len(self.rows("rounds")) + 2
        return until(
            lambda: [r for r in self.rows(**wanted) if int(r["round"]) > after and condition(r)],
            f"a task with {wanted}",
        )[0]


def wait_until_stopped(process):
    """A SIGCONT that came before the process stops itself would be lost."""
    until(lambda: os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG), "its SIGSTOP")


@pytest.fixture
def scene(tmp_path):
    scene = Scene(tmp_path / "run")
    yield scene
    for process in scene.processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("method", ["smartflow", "tuned"])
def test_a_client_dies_and_rejoins_and_another_joins_late(scene, method):
    steady = scene.client("a")
    scene.client("b", signal.SIGKILL)
    with scene.training(3, method, min_clients=2) as run:
        until(lambda: scene.rows(client="b", outcome="failed"), "b's death")
        scene.next_task(client="a", outcome="merged")
        scene.client("b")
        scene.client("c")
        scene.next_task(client="b", outcome="merged")
        scene.next_task(client="c", outcome="merged")
    assert np.all(run.result().arrays["w"].numpy() > 1)
    summary = json.loads((scene.out / "summary.json").read_text())
    assert (summary["clients"], summary["tasks_failed"], summary["updates_refused"]) == (3, 1, 0)
    assert steady.wait(PATIENCE_S) == 0


def test_a_round_ends_at_its_deadline_and_takes_a_hung_client_back(scene, caplog):
    scene.client("a")
    hung = scene.client("b", signal.SIGSTOP)
    with scene.training(min_clients=2, deadline_s=2) as run:
        wait_until_stopped(hung)
        scene.next_task(client="a", outcome="merged")
        assert "ends at its deadline" in caplog.text
        assert len(scene.rows(client="b", outcome="merged")) <= 1
        hung.send_signal(signal.SIGCONT)
        scene.next_task(client="b", outcome="merged")
    run.result()


@pytest.mark.parametrize("method", ["hybridflow", "tuned"])
def test_nan_is_refused_logged_and_counted_on_time_and_late(scene, caplog, method):
    scene.client("a")
    spoiler = scene.client("b", signal.SIGSTOP, spoiled=2)
    with scene.training(method=method, min_clients=2, deadline_s=3) as run:
        wait_until_stopped(spoiler)
        scene.next_task(client="a", outcome="merged")
        spoiler.send_signal(signal.SIGCONT)
        until(lambda: scene.rows(client="b", outcome="merged"), "b's first sound update")
    on_time, late = scene.rows(client="b", outcome="refused")
    assert (on_time["mode"], on_time["staleness"]) == ("sync", "0") and int(late["staleness"]) > 0
    assert caplog.text.count("b's update is refused: array 'w' holds NaN") == 2
    summary = json.loads((scene.out / "summary.json").read_text())
    assert (summary["updates_refused"], summary["tasks_failed"]) == (2, 0)
    assert np.all(run.result().arrays["w"].numpy() > 1)


def test_a_hung_client_is_dropped_for_its_silence_and_reconnects(scene):
    scene.client("a")
    hung = scene.client("b", signal.SIGSTOP)
    with scene.training(silence_s=2, min_clients=2) as run:
        wait_until_stopped(hung)
        until(lambda: scene.rows(client="b", outcome="failed"), "b's silence")
        hung.send_signal(signal.SIGCONT)
        scene.next_task(client="b", outcome="merged")
    run.result()


def test_a_site_whose_app_holds_the_gil_keeps_its_task_and_one_that_is_stopped_says_so(scene):
    site = scene.client("a", hog_s=5)
    with StreamGrid(scene.address, silence_s=2) as grid:
        node = streams.node_of(grid, "a")
        for _ in range(2):
            assert streams.exchange(grid, streams.task(node, parties.zeros())).has_content()
    assert site.wait(PATIENCE_S) == 0
    site = scene.client("a", signal.SIGTERM)
    with StreamGrid(scene.address, silence_s=HOUR_S) as grid:
        node = streams.node_of(grid, "a")
        replies = [streams.exchange(grid, streams.task(node, parties.zeros())) for _ in range(2)]
    assert replies[1].error.reason == "it was stopped"
    assert site.wait(PATIENCE_S) > 0


def test_with_every_client_gone_the_run_fails_clearly_and_keeps_its_rounds(scene, monkeypatch):
    start = deploy.start

    def once_both_have_joined(strategy, grid, *arguments, **options):
        until(lambda: len(grid.sites()) == 2)
        return start(strategy, grid, *arguments, **options)

    monkeypatch.setattr(deploy, "start", once_both_have_joined)
    for name in "ab":
        scene.client(name, signal.SIGKILL)
    with (
        scene.training(2, client_wait_s=1) as run,
        pytest.raises(RunError, match="0 of the 1 client"),
    ):
        run.result(PATIENCE_S)
    assert len(scene.rows("rounds")) == 1
    assert not (scene.out / "summary.json").exists()


def test_training_outlasts_a_controller_that_hangs_and_dies_and_returns_to_it(scene, monkeypatch):
    def advised(row):
        return row["predicted_s2c_s"] == str(parties.ESTIMATE_S)

    def from_history(row):
        return row["predicted_s2c_s"] and not advised(row)

    monkeypatch.setattr("flserver.planning.controller_link.RETRY_S", 1)
    monkeypatch.setattr(deploy, "ZmqController", partial(ZmqController, timeout_s=1))
    endpoint = f"tcp://127.0.0.1:{streams.free_port()}"
    controller = scene.party("controller", endpoint)
    scene.client("a")
    with scene.training(
        method="hybridflow", controller=endpoint, server_address="127.0.0.1"
    ) as run:
        scene.next_task(advised)
        controller.send_signal(signal.SIGSTOP)
        scene.next_task(from_history, outcome="merged")
        controller.send_signal(signal.SIGCONT)
        scene.next_task(advised)
        controller.kill()
        scene.next_task(from_history, outcome="merged")
        scene.party("controller", endpoint)
        scene.next_task(advised)
    run.result()
    assert not scene.rows(outcome="failed")


@pytest.mark.parametrize("method", ["smartflow", "tuned"])
def test_a_killed_server_resumes_with_the_same_clients_to_the_same_model(scene, method):
    arguments = ("server", scene.address, scene.out, method)
    clients = [scene.client(name) for name in "ab"]
    for how, after in (("new", 3), ("resume", 9)):
        server = scene.party(*arguments, 100_000, how)
        until(lambda after=after: len(scene.rows("rounds")) >= after, "some rounds")
        server.kill()
        assert server.wait() == -signal.SIGKILL
    rounds = len(scene.rows("rounds")) + 3
    assert scene.party(*arguments, rounds, "resume").wait(PATIENCE_S) == 0
    assert [client.wait(PATIENCE_S) for client in clients] == [0, 0]

    assert [int(row["round"]) for row in scene.rows("rounds")] == list(range(1, rounds + 1))
    tasks = [(row["round"], row["client"]) for row in scene.rows(outcome="merged")]
    assert len(tasks) == len(set(tasks)) == 2 * rounds
    with StreamGrid("127.0.0.1:0") as grid:
        for name in "ab":
            streams.serve(grid.address, name, parties.app)
        unbroken = parties.train_in_step(grid, method, rounds)
    final = load_file(scene.out / "model.safetensors")["w"]
    np.testing.assert_allclose(final, unbroken.arrays["w"].numpy(), rtol=1e-5)
