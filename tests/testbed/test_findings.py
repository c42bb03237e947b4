"""What a report concludes from runs whose times and accuracies are known."""

from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from testbed.entry import Entry
from testbed.report import results_table, write_report
from testbed.report.cautions import cautions
from testbed.report.findings import findings
from testbed.report.headline import headline, verdict
from testbed.report.results import read_results
from testbed.report.table import table
from tests.support.run_folders import race, ranking, write_run

INTERVAL = "95% confidence interval"


@pytest.mark.parametrize(
    ("times_s", "winner", "answer"),
    [
        (
            {"a": [20, 42, 58], "b": [10, 20, 30]},
            "b",
            f"b reaches 80% accuracy in 20.0 s, 2.01 times sooner than a ({INTERVAL} 1.81 to 2.23, "
            "3 paired seeds).",
        ),
        (
            {"a": [90, 114, 132], "b": [141, 89, 115]},
            None,
            "No clear winner: a reaches 80% accuracy in 112 s and b in 115 s, a ratio of 1.02",
        ),
        # The runner-up is clearly behind, but the third is not.
        ({"a": [10, 10, 10], "b": [12, 12, 12], "c": [5, 40, 40]}, None, "and c in 28.3 s"),
        ({"a": [7], "b": [70]}, None, "in 7.00 s and b in 70.0 s. One seed cannot show a winner."),
        ({"a": [7, 8], "b": [7, 8]}, None, "No clear winner"),
        (
            {"a": [611, 611], "b": [-70, -70]},
            None,
            "No clear winner: a reaches 80% accuracy in 611 s; b stopped short of it on 2 of 2 "
            "seeds and needs more than 70.0 s.",
        ),
        ({"a": [10, 10], "b": [-70, -70]}, "a", "more than 70.0 s, over 7.00 times as long"),
        ({"a": [5, -9], "b": [-9, -9]}, None, "on only 1 of 2 seeds, there in 5.00 s"),
        ({"a": [-9], "b": [-9]}, None, "No method reached 80% accuracy. After 9.00 s, a has 70.0%"),
    ],
)
def test_the_headline_claims_no_more_than_the_runs_show(times_s, winner, answer):
    judged = verdict(race(**times_s))
    assert answer in judged.text and "never" not in judged.text
    assert judged.winner == winner


def test_methods_with_no_seed_in_common_have_no_winner():
    for method, seed, time_s in (("a", 1, 5), ("a", 2, 5), ("b", 3, 50), ("b", 4, 50)):
        write_run(f"c/{method}-{seed}", method, seed, time_s)
    assert headline(ranking()).endswith("in 5.00 s, but b ran on other seeds.")


def test_the_table_gives_mean_spread_interval_and_bounds():
    shown = table([race(a=[30, 50, -70], b=[10, 20, 30], c=[-70] * 3, d=[20, 42, 58])])
    assert shown.header[:4] == ["Method", "Time to target", "Reached", "Against best (95% CI)"]
    assert [row[:4] for row in shown.rows] == [
        ["b", "20.0 ± 10.0 s", "3 of 3", "1.00x"],
        ["d", "40.0 ± 19.1 s", "3 of 3", "2.01x (1.81 to 2.23)"],
        ["a", "> 50.0 s", "2 of 3", "> 2.60x"],
        ["c", "> 70.0 s", "0 of 3", "> 3.85x"],
    ]
    assert r"a & $>$ 50.0 s" in shown.latex() and r"20.0 $\pm$ 10.0 s" in shown.latex()


def test_with_no_target_accuracy_is_compared_at_equal_time():
    quick, slow = [0.70, 0.72, 0.75], [0.50, 0.53, 0.54]
    for seed, (ours, theirs) in enumerate(zip(quick, slow, strict=True)):
        for method, curve in (("quick", [(10, ours)]), ("slow", [(9, theirs), (90, 0.99)])):
            write_run(f"c/{method}-{seed}", method, seed, None, curve, target_accuracy=None)
    low, high = stats.ttest_rel(quick, slow).confidence_interval()
    assert headline(ranking()) == (
        "No target was set. After 10.0 s, quick has 72.3% and slow 52.3%: a lead of 20.0 points "
        f"({INTERVAL} {100 * low:.1f} to {100 * high:.1f}, 3 paired seeds)."
    )


def test_a_miss_is_explained_by_the_mean_that_the_target_goes_by():
    curve, window = [(1, 0.8931), (2, 0.9), (3, 0.906)], "training: {target_window: 3}"
    write_run("c/a", "a", 1, None, curve, window, target_accuracy=0.9)
    assert headline(ranking()) == (
        "a did not reach 90% accuracy (a 3-round mean) in 3.00 s; its best such mean is 89.9%."
    )


def test_an_unfinished_run_has_not_failed():
    out = write_run("c", config="method: drop\ntraining: {target_accuracy: 0.95}")
    (out / "summary.json").unlink()
    assert headline(ranking()) == (
        "drop has not finished: after 18.0 s it has 90.0%, on its way to 95% accuracy."
    )
    assert table([ranking()]).rows[0][:2] == ["drop", "not yet"]


def test_the_headline_gives_a_derived_target_and_an_unequal_codec():
    for seed, best in ((1, 0.8), (2, 0.9)):
        curve, config = [(10, 0.1), (20, 0.8), (30, best)], "target_from: {method: a}"
        out = write_run(
            f"c/a-{seed}", "a", seed, None, curve, config, target_accuracy=None, codec="none"
        )
        Entry(method="a", target_share=0.5).write(out)
        write_run(f"c/b-{seed}", "b", seed, 5, None, config, target_accuracy=best / 2, codec="int4")
    assert headline(ranking()) == (
        "b reaches 40 to 45% accuracy (50% of a's best) in 5.00 s, 4.00 times sooner than a "
        f"({INTERVAL} 4.00 to 4.00, 2 paired seeds). b had the int4 codec and a no codec."
    )


def test_a_format_1_comparison_keeps_the_targets_in_its_summaries():
    config = "target_from: {method: a}\ntraining: {target_accuracy: %s}"
    for seed, target in ((1, 0.5), (2, 0.6)):
        write_run(f"c/a-{seed}", "a", seed, 18, None, config % "null", target_accuracy=target)
        write_run(f"c/b-{seed}", "b", seed, 9, None, config % target, target_accuracy=target)
    assert headline(ranking()).startswith("b reaches 50 to 60% accuracy in 9.00 s, 2.00 times")
    assert cautions(read_results(Path("c"))) == []


@pytest.mark.parametrize(
    ("configs", "seeds", "rows"),
    [
        (
            ["training: {codec: none}", "training: {codec: int4}"],
            (1, 2),
            ["a (codec=none)", "a (codec=int4)"],
        ),
        (
            ["training: {options: {lam: 0.7}}", "seed: 1"],
            (1, 1),
            ["a (lam=0.7)", "a (lam=default)"],
        ),
        (["seed: 1", "seed: 1"], (1, 1), ["a (in 0)", "a (in 1)"]),
        # A key that an earlier release did not write, and keys that change no round.
        (["seed: 1", "client: {epochs: 1, workers: 2}\ntraining: {rounds: 9}"], (1, 2), ["a"]),
    ],
)
def test_only_runs_with_the_same_settings_are_seeds_of_one_row(configs, seeds, rows):
    for number, (config, seed) in enumerate(zip(configs, seeds, strict=True)):
        write_run(f"c/{number}", "a", seed, 10 + number, config=config)
    assert [row[0] for row in table([ranking()]).rows] == rows


def write_sweep(times_s, config=None):
    for (method, mbps), by_seed in times_s.items():
        for seed, time_s in enumerate(by_seed, 1):
            out = write_run(f"c/{method}-{mbps}-{seed}", method, seed, time_s, config=config)
            Entry(method=method, sweep={"network.capacity_mbps": mbps}).write(out)


def test_a_sweep_compares_methods_at_each_value_and_plots_them():
    write_sweep({("a", 5): [10, 20], ("b", 5): [40, 80], ("a", 100): [4, 8], ("b", 100): [4, 8]})
    found = findings(read_results(Path("c")).runs)
    assert found.headline == (
        "Of 2 settings of network.capacity_mbps, a is clearly first at 1 and there is no clear "
        "winner at 1."
    )
    assert found.details[0].startswith("network.capacity_mbps=5: a reaches 80% accuracy in 15.0 s")
    assert [row[:3] for row in found.tables[0].rows[1:3]] == [
        ["b", "5", "60.0 ± 28.3 s"],
        ["a", "100", "6.00 ± 2.83 s"],
    ]
    assert found.tables[1].rows[1] == ["b", "17.9 s", "4 of 4", "2.00x (2.00 to 2.00)"]

    page = write_report(Path("c")).read_text(encoding="utf-8")
    plot = page.partition('data-name="time-to-target-against network.capacity_mbps"')[2]
    assert ">network.capacity_mbps</text>" in plot.partition("</svg>")[0]
    written = pd.read_csv("c/results.csv")
    pd.testing.assert_frame_equal(written, results_table("c"))
    columns = ["method", "seed", "network.capacity_mbps", "time_to_target_s", "final_accuracy"]
    assert written[columns].to_numpy().tolist()[3] == ["b", 2, 5, 80, 0.9]


def test_a_sweep_of_one_method_compares_the_values_and_points_out_other_changes():
    write_sweep({("a", 5): [20, 40]})
    write_sweep({("a", 9): [10, 20]}, "network: {capacity_mbps: 9}\nclient: {epochs: 2}")
    results = read_results(Path("c"))
    assert "2.00 times sooner than a (network.capacity_mbps=5)" in findings(results.runs).headline
    assert cautions(results) == ["The runs of a also differ in: client.epochs."]


def test_results_csv_keeps_names_as_text_and_spares_a_users_own_file(monkeypatch):
    monkeypatch.setattr("testbed.report.write_page", lambda results: None)
    write_run("c/a", "=1+1")
    write_report(Path("c"))
    assert Path("c/results.csv").read_text().splitlines()[1].startswith("'=1+1,1,a,")
    Path("c/results.csv").write_text("mine")
    write_report(Path("c"))
    assert Path("c/results.csv").read_text() == "mine"


def test_trouble_with_the_controller_is_said():
    write_run("c/a", "a", controller_faults=2, rounds_unrouted=0)
    write_run("c/b", "b", controller_faults=0, rounds_unrouted=1)
    assert cautions(read_results(Path("c"))) == [
        "Requests to the controller failed in: a.",
        "Some rounds ran without the controller's routes in: b.",
    ]


def test_what_makes_a_comparison_doubtful_is_said():
    write_run("c/a-1", "a", cpu_bound=True)
    write_run("c/a-2", "a", 2)
    odd = write_run("c/b-1", "b", target_accuracy=0.5)
    (odd / "config.yaml").write_text("network: {capacity_mbps: 1}")
    (write_run("c/b-2", "b", 2) / "summary.json").unlink()
    said = "\n".join(cautions(read_results(Path("c"))))
    for words in ("finished: b-2", "times of: a-1", "network settings", "target differs", "seeds"):
        assert words in said


OWN_RATE = "per_method: {a: {client: {learning_rate: 2}}}\nclient: {learning_rate: %d}"


@pytest.mark.parametrize(
    ("configs", "said"),
    [
        (["client: {compute_s: 1}", "client: {compute_s: 9}"], "client settings differ from a-1's"),
        ([f"training: {{target_window: {n}}}" for n in (1, 3)], "training.target_window settings"),
        ([f"client: {{workers: {n}}}\ntraining: {{rounds: {n}}}" for n in (1, 3)], None),
        ([OWN_RATE % 2, OWN_RATE % 1], None),
        ([OWN_RATE % 2, OWN_RATE % 1, OWN_RATE % 3], "differ from b-1's in: c-1."),
    ],
)
def test_runs_whose_clients_or_windows_differ_are_pointed_out(configs, said):
    for method, config in zip("abc", configs, strict=False):
        (write_run(f"c/{method}-1", method) / "config.yaml").write_text(config)
    lines = cautions(read_results(Path("c")))
    assert [said in line for line in lines] == ([True] if said else [])


@pytest.mark.parametrize(("goal", "winner"), [(None, "low"), ("max", "high")])
def test_with_no_target_the_monitored_metric_names_the_winner(goal, winner):
    facts = {"target_accuracy": None, "monitor": "all/mse", "monitor_goal": goal}
    for method, accuracy, mse in (("low", 0.1, 2), ("high", 0.9, 7)):
        for seed in (1, 2, 3):
            out = write_run(f"c/{method}-{seed}", method, seed, None, [(5, accuracy)], **facts)
            lines = f"round,source,name,value\n1,a,mse,0\n1,all,mse,{mse + seed}\n"
            (out / "metrics.csv").write_text(lines)
    found = verdict(ranking())
    assert found.winner == winner
    assert "mse 4" in found.text and "mse 9" in found.text and "a lead of 5 (" in found.text
