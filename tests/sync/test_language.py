"""The bundled language scenario."""

import csv
import math

from flclient.workloads import language
from testbed import simulation
from testbed.config import load


def test_sites_learn_the_text_and_exchange_several_models_worth_of_bits_while_they_train(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(language, "STEPS", 18)
    settings = ["network.clients=2", "training.rounds=3", "client.run_config.steps=54"]
    simulation.run(load("language", [*settings, "client.workers=1"]), tmp_path, quiet=True)
    rounds, tasks = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        for name in ("rounds.csv", "tasks.csv")
    )
    losses = [float(row["loss"]) for row in rounds]
    assert math.log(language.VOCABULARY) > losses[0] > losses[1] > losses[2]
    assert float(rounds[1]["duration_s"]) < 1.25 * 18
    bits = [8 * int(task["c2s_bytes"]) / 300e6 for task in tasks if task["round"] == "2"]
    assert len(bits) == 2 and all(4 < each < 32 for each in bits)
