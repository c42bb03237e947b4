"""A run's folder outlasts whatever stops the server."""

import csv
import errno
import itertools
import os
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from ml_dtypes import bfloat16

from flcommon.records import from_record, to_record
from flserver.config import TrainingConfig
from flserver.errors import RunError
from flserver.results import checkpoint, store
from flserver.training import App
from hybridflow_utils.errors import InputError
from tests.support import numpy_apps
from tests.support.scripted import Client, ScriptedGrid, first_model, run, train


def grid():
    return ScriptedGrid(a=Client(goal=0.2), b=Client(goal=1.1), c=Client(goal=1.7))


class Killed(Exception):
    pass


def kill_after(number):
    def on_round(row):
        if row.round == number:
            raise Killed

    return on_round


def checkpoint_bytes(out):
    return (out / "checkpoint.safetensors").stat().st_size


def assert_same(one, other):
    assert one.rounds == other.rounds
    for name, array in from_record(one.arrays).items():
        assert np.array_equal(from_record(other.arrays)[name], array)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("tuned", {}),
        ("diloco", {}),
        ("hybridflow", {}),
        ("hybridflow", {"codec": "int8"}),
        ("smartflow", {"strategy": {"name": "FedAdam"}}),
        ("fedbuff", {"options": {"buffer": 2, "momentum": 0.5, "a": 0}}),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, method, settings):
    whole = run(grid(), method, rounds=7, out=tmp_path / "whole", **settings)
    clients = grid()
    with pytest.raises(Killed):
        run(clients, method, rounds=7, out=tmp_path / "parts", on_round=kill_after(3), **settings)
    parts = run(clients, method, rounds=7, out=tmp_path / "parts", resume=True, **settings)
    assert_same(parts, whole)
    assert parts.summary == whole.summary
    for name in ("rounds.csv", "tasks.csv", "metrics.csv", "best.safetensors"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_task_in_flight_at_a_kill_is_on_record_once_and_given_again(tmp_path):
    def with_slow():
        return ScriptedGrid(a=Client(10), b=Client(10), c=Client(10), slow=Client(45))

    with pytest.raises(Killed):
        run(with_slow(), rounds=9, out=tmp_path, on_round=kill_after(3))
    run(with_slow(), rounds=9, out=tmp_path, resume=True)
    with (tmp_path / "tasks.csv").open(newline="") as file:
        slow = [(r["round"], r["outcome"]) for r in csv.DictReader(file) if r["client"] == "slow"]
    assert slow == [("1", "merged"), ("2", "unfinished"), ("4", "merged"), ("8", "unfinished")]


def test_a_full_disk_at_any_write_loses_no_finished_round(tmp_path, monkeypatch):
    """Each write fails in turn, until a run has fewer writes than that."""
    whole = run(grid(), rounds=3)

    def fsync(_):
        if next(writes_left) == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    for failing in itertools.count():
        writes_left, out, recorded = itertools.count(failing, -1), tmp_path / str(failing), []
        try:
            run(grid(), rounds=3, out=out, on_round=recorded.append)
            break
        except RunError as error:
            assert "No space left" in str(error)
        assert not list(out.glob("*.draft"))
        clients = grid()
        assert_same(run(clients, rounds=3, out=out, resume=True), whole)
        assert len(clients.clients[2][1].seen) == 3 - len(recorded)
        assert len((out / "tasks.csv").read_text().splitlines()) == 1 + 9
    assert failing > 3, "no round's write was made to fail"


def test_a_checkpoint_does_not_grow_with_the_run(tmp_path):
    sizes = []
    run(
        grid(),
        rounds=200,
        out=tmp_path,
        on_round=lambda _: sizes.append(checkpoint_bytes(tmp_path)),
    )
    assert sizes[-1] < sizes[9] + 200


def test_slow_checkpoints_are_spaced_out_and_the_last_is_written(tmp_path, monkeypatch):
    """A round takes 100 s and a checkpoint 12, so the next is due 240 s after one begins."""
    clock, saved_after, save = SimpleNamespace(s=0), [], checkpoint.save

    def slow_save(folder, tree):
        saved_after.append(len((folder / "rounds.csv").read_text().splitlines()) - 1)
        clock.s += 12
        save(folder, tree)

    def next_round(_):
        clock.s += 100

    monkeypatch.setattr(checkpoint, "save", slow_save)
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: clock.s))
    run(grid(), rounds=8, out=tmp_path, on_round=next_round)
    assert saved_after == [1, 4, 7, 8]


def test_a_bfloat16_model_is_saved_as_bfloat16(tmp_path):
    def fit(site, model, _):
        return {"w": np.full(4, 1.5, bfloat16), "b": np.ones(2, np.float32)}, {}

    first = {"w": np.zeros(4, bfloat16), "b": np.zeros(2, np.float32)}
    numpy_apps.start("none", numpy_apps.grid_of(fit, [1, 1]), first, 2, out=tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert (saved["w"].dtype, saved["b"].dtype) == (torch.bfloat16, torch.float32)
    assert saved["w"].tolist() == [1.5] * 4


def test_a_resume_refuses_other_data(tmp_path):
    def train_on(digest, rounds):
        app = App(to_record(first_model()), data_digest=digest)
        return train(grid(), app, "tuned", TrainingConfig(rounds=rounds), tmp_path, resume=True)

    train_on("before", 1)
    with pytest.raises(InputError, match="the data has changed"):
        train_on("after", 2)
    assert train_on("before", 2).summary.rounds == 2


def test_a_checkpoint_that_the_disk_refuses_halfway_leaves_the_last_one(tmp_path):
    run(grid(), rounds=2, out=tmp_path)
    path, limits = tmp_path / "checkpoint.safetensors", resource.getrlimit(resource.RLIMIT_FSIZE)
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(RunError, match=r"checkpoint\.safetensors.*File too large"):
            run(grid(), rounds=3, out=tmp_path, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert not list(tmp_path.glob("*.draft"))
    assert path.stat().st_mode == (tmp_path / "rounds.csv").stat().st_mode


def test_results_are_never_overwritten(tmp_path):
    run(grid(), rounds=2, out=tmp_path)
    before = (tmp_path / "rounds.csv").read_bytes()
    with pytest.raises(InputError, match="already holds results"):
        run(grid(), out=tmp_path)
    with pytest.raises(InputError, match="another method"):
        run(grid(), "tuned", out=tmp_path, resume=True)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match="not a whole checkpoint"):
        run(grid(), out=tmp_path, resume=True)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(InputError, match="no checkpoint"):
        run(grid(), out=tmp_path, resume=True)
    assert (tmp_path / "rounds.csv").read_bytes() == before


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "rounds.csv", "tasks.csv", "network.jsonl"])
def test_a_users_own_file_is_never_overwritten(tmp_path, name, resume):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=r"holds results|would be overwritten"):
        run(grid(), out=tmp_path, resume=resume)
    assert (tmp_path / name).read_text() == "mine"


def test_a_second_server_is_kept_out_of_a_live_run(tmp_path):
    def intrude(_):
        with pytest.raises(InputError, match="another run is writing"):
            run(grid(), rounds=3, out=tmp_path, resume=True)

    run(grid(), rounds=3, out=tmp_path, on_round=intrude)
    assert len((tmp_path / "rounds.csv").read_text().splitlines()) == 1 + 3


def test_a_run_that_reached_its_target_trains_no_more(tmp_path):
    first = run(grid(), target_accuracy=0.4, out=tmp_path)
    again = run(ScriptedGrid(), target_accuracy=0.4, out=tmp_path, resume=True)
    assert_same(again, first)


def test_names_stay_text_in_csv(tmp_path):
    run(ScriptedGrid(**{'=1+1,"é"': Client()}), rounds=1, out=tmp_path)
    with (tmp_path / "tasks.csv").open(newline="", encoding="utf-8") as file:
        assert [row["client"] for row in csv.DictReader(file)] == ['\'=1+1,"é"']


@pytest.mark.parametrize("method", ["tuned", "diloco", "hybridflow"])
def test_a_format_2_folder_resumes(tmp_path, method):
    """Each stored folder is three rounds of `grid()`. Never write them again."""
    folder = shutil.copytree(Path(__file__).with_name("format-2") / method, tmp_path / "run")
    stored = (folder / "rounds.csv").read_bytes()
    clients, saved = grid(), checkpoint.load(folder)
    resumed = run(clients, method, rounds=6, out=folder, resume=True)
    assert (folder / "rounds.csv").read_bytes().startswith(stored)
    assert np.array_equal(clients.clients[2][1].seen[0]["w"], saved["model"]["w"])
    if method == "tuned":  # Each plain step halves the distance to the goal.
        start = abs(1 - saved["model"]["w"].mean())
        assert resumed.rounds[-1].loss == pytest.approx(start / 8, abs=1e-4)
    else:  # with its momentum
        losses = [row.loss for row in run(grid(), method, rounds=6).rounds]
        assert [row.loss for row in resumed.rounds] == pytest.approx(losses, abs=2e-6)


@pytest.mark.parametrize("method", ["tuned", "hybridflow"])
def test_a_format_1_folder_resumes(tmp_path, method):
    """Each stored folder is three rounds of `grid()`. Never write them again."""
    folder = shutil.copytree(Path(__file__).with_name("format-1") / method, tmp_path / "run")
    stored = (folder / "rounds.csv").read_bytes()
    clients, saved = grid(), checkpoint.load(folder)
    resumed = run(clients, method, rounds=6, codec="none", out=folder, resume=True)
    assert (folder / "rounds.csv").read_bytes().startswith(stored)
    assert np.array_equal(clients.clients[2][1].seen[0]["w"], saved["model"]["w"])
    with (folder / "metrics.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == "accuracy"]
    assert [round(float(row["value"]), 6) for row in rows] == [r.accuracy for r in resumed.rounds]
    accuracies = [row.accuracy for row in resumed.rounds[3:]]
    if method == "hybridflow":  # with its momentum
        assert accuracies == pytest.approx([0.158, 0.4782, 0.97272], abs=1e-4)
    else:  # Each plain step halves the distance to the goal.
        start = abs(1 - saved["model"]["w"].mean())
        assert accuracies == pytest.approx([1 - start / 2**n for n in (1, 2, 3)], abs=0.01)
