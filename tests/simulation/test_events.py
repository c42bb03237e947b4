"""Whole simulated runs in which clients and links come and go."""

import csv
import json

import pytest

from flcommon.frames import SILENCE_S
from testbed import simulation
from testbed.config import load


@pytest.fixture
def run(tmp_path):
    """Runs rounds of just over 10 s on a star, and returns each round's merged clients and end."""
    (tmp_path / "star.csv").write_text("source,target\nhub,a\nhub,b\nhub,c\n")

    def run(events, rounds, resume=False, method="smartflow"):
        overrides = [
            *(f"method={method}", f"training.rounds={rounds}", "training.target_accuracy=null"),
            *("network.backend=sim", f"network.topology={tmp_path}/star.csv", "network.clients=3"),
            *("client={compute_s: 10, workers: 1}", "model.wire_bytes=1000"),
            f"network.events={json.dumps(events)}",
        ]
        (tmp_path / "summary.json").unlink(missing_ok=True)
        simulation.run(load("demo", overrides), tmp_path, resume, quiet=True)
        tasks, ends = (
            list(csv.DictReader((tmp_path / name).read_text().splitlines()))
            for name in ("tasks.csv", "rounds.csv")
        )
        merged = [task for task in tasks if task["outcome"] == "merged"]
        counts = [sum(task["round"] == row["round"] for task in merged) for row in ends]
        return counts, [float(row["end_s"]) for row in ends]

    return run


def away(client, from_s, until_s):
    return [
        {"at_s": at_s, "client": client, "online": at_s == until_s} for at_s in (from_s, until_s)
    ]


@pytest.mark.parametrize("resumed", [False, True])
def test_a_client_loses_its_task_and_joins_the_first_round_after_it_is_back(run, resumed):
    events = away("c2", 15, 35)
    if resumed:
        run(events, 2)
    counts, ends_s = run(events, 5, resumed)
    assert counts == [3, 2, 2, 2, 3]
    assert ends_s == pytest.approx([10, 20, 30, 40, 50], abs=0.5)


def test_a_run_does_not_wait_for_a_client_that_joins_late(run):
    assert run(away("c1", 0, 15), 3)[0] == [2, 2, 3]


def test_a_client_with_a_codec_comes_back_without_its_state(run):
    assert run(away("c1", 12, 13), 6, method="tuned")[0][-2] == 3


@pytest.mark.parametrize(("down_s", "first"), [(20, 3), (SILENCE_S + 20, 2)])
def test_a_short_outage_delays_an_update_and_a_long_one_loses_it(run, down_s, first):
    events = [{"at_s": at_s, "link": ["hub", "a"], "online": at_s > 5} for at_s in (5, 5 + down_s)]
    counts, ends_s = run(events, 5)
    assert (counts[0], counts[-1]) == (first, 3)
    assert ends_s[0] == pytest.approx(5 + min(down_s, SILENCE_S), abs=0.5)
