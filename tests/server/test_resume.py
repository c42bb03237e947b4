"""A run's folder outlasts whatever stops the server."""

import csv
import errno
import itertools
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

from flcommon.records import from_record
from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from tests.support.scripted import Client, ScriptedGrid, run


def grid():
    return ScriptedGrid(a=Client(goal=0.2), b=Client(goal=1.1), c=Client(goal=1.7))


def assert_same(one, other):
    assert one.rounds == other.rounds
    for name, array in from_record(one.arrays).items():
        assert np.array_equal(from_record(other.arrays)[name], array)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("tuned", {}),
        ("hybridflow", {}),
        ("hybridflow", {"codec": "int8"}),
        ("smartflow", {"strategy": {"name": "FedAdam"}}),
        ("fedbuff", {"options": {"buffer": 2, "momentum": 0.5, "a": 0}}),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, method, settings):
    whole = run(grid(), method, rounds=7, out=tmp_path / "whole", **settings)
    clients = grid()
    run(clients, method, rounds=3, out=tmp_path / "parts", **settings)
    parts = run(clients, method, rounds=7, out=tmp_path / "parts", resume=True, **settings)
    assert_same(parts, whole)
    assert parts.summary == whole.summary
    for name in ("rounds.csv", "tasks.csv"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize("failing_write", range(14))
def test_a_full_disk_at_any_write_loses_no_finished_round(tmp_path, monkeypatch, failing_write):
    writes = itertools.count()

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(RunError, match="No space left"):
        run(grid(), rounds=3, out=tmp_path)
    assert not list(tmp_path.glob("*.draft"))
    assert_same(run(grid(), rounds=3, out=tmp_path, resume=True), run(grid(), rounds=3))
    assert len((tmp_path / "tasks.csv").read_text().splitlines()) == 1 + 9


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


@pytest.mark.parametrize("method", ["tuned", "hybridflow"])
def test_a_format_1_folder_resumes(tmp_path, method):
    """Each stored folder is three rounds of `grid()`. Never write them again."""
    folder = shutil.copytree(Path(__file__).with_name("format-1") / method, tmp_path / "run")
    stored = (folder / "rounds.csv").read_bytes()
    resumed, whole = (
        run(grid(), method, rounds=6, out=folder, resume=True),
        run(grid(), method, rounds=6),
    )
    assert (folder / "rounds.csv").read_bytes().startswith(stored)
    accuracies = [[row.accuracy for row in outcome.rounds[3:]] for outcome in (resumed, whole)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.01)
