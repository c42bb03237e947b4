import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks import made_up
from hybridflow_utils.errors import InputError
from testbed.report import explorer, standings, write_report
from testbed.report.results import read_results

HOSTILE = "</script><img src=x onerror=alert(1)>$^$ é&amp;"
FORMULA = "=1+1"
ROUNDS = """\
round,end_s,duration_s,accuracy,loss,n_sync,n_async,n_merged_late
1,10,10,0.4,1,2,0,0
2,14,4,,,1,1,0
3,18,4,0.9,0.2,1,1,1
"""
TASKS = f"""\
round,client,mode,predicted_s2c_s,predicted_compute_s,predicted_c2s_s,s2c_s,compute_s,c2s_s,staleness
1,{HOSTILE},sync,1,,1,2,5,3,0
1,'{FORMULA},sync,1,,1,1,2,1,0
2,{HOSTILE},async,2,5,3,1,4,2,1
2,'{FORMULA},sync,1,2,1,1,2,1,0
3,'{FORMULA},sync,1,2,1,,,,
"""


def picture(number, path, used_mbps):
    links = [(1, 2), (2, 1), (2, 3), (3, 2), (1, 3), (3, 1)]
    return {
        "round": number,
        "links": [
            {"src": a, "dst": b, "capacity_mbps": 50, "used_mbps": used_mbps * ((a, b) == (1, 3))}
            for a, b in links
        ],
        "paths": {
            HOSTILE: {"s2c": path, "c2s": [3, 1]},
            FORMULA: {"s2c": [1, 2], "c2s": [2, 1]},
        },
    }


def write_run(out, method="tuned", seed=1, time_s=18.0, **more):
    """A folder with the fewest files and columns that a report takes."""
    out = Path(out)
    out.mkdir(parents=True)
    (out / "rounds.csv").write_text(ROUNDS)
    (out / "tasks.csv").write_text(TASKS, encoding="utf-8")
    summary = {"format": 1, "method": method, "seed": seed, "backend": "mininet"}
    summary |= {"target_accuracy": 0.8, "time_to_target_s": time_s, "final_accuracy": 0.9}
    (out / "summary.json").write_text(json.dumps(summary | more))
    return out


def race(**times_s):
    for method, by_seed in times_s.items():
        for seed, time_s in enumerate(by_seed, 1):
            write_run(f"c/{method}-{seed}", method, seed, time_s)
    return standings.rank(read_results(Path("c")).runs)


@pytest.mark.parametrize(
    ("times_s", "answer"),
    [
        (
            {"a": [30, 50], "b": [10, 22]},
            "b reaches 80% accuracy in 16.0 s, 2.50 times sooner than a.",
        ),
        ({"a": [5, None], "b": [9, 9]}, "b reaches 80% accuracy in 9.00 s; no other method always"),
        ({"a": [5, None], "b": [None, None]}, "in 5.00 s, but on only 1 of 2 seeds."),
        ({"a": [None], "b": [None]}, "No method reached 80% accuracy; a ends at 90.0%."),
        ({"a": [7], "b": [7]}, "level with b."),
    ],
)
def test_the_headline_claims_no_more_than_the_runs_show(times_s, answer):
    assert answer in standings.headline(race(**times_s))


def test_the_table_gives_mean_and_spread_and_counts_the_misses():
    header, rows = standings.table(race(a=[30, 50, None], b=[10, 20, 30], c=[None] * 3))
    assert header[:4] == ["Method", "Time to target", "Reached", "Against best"]
    assert [row[:4] for row in rows] == [
        ["b", "20.0 ± 10.0 s", "3 of 3", "1.00x"],
        ["a", "40.0 ± 14.1 s", "2 of 3", "2.00x"],
        ["c", "never", "0 of 3", "-"],
    ]


def test_what_makes_a_comparison_doubtful_is_said():
    write_run("c/a-1", "a", cpu_bound=True)
    write_run("c/a-2", "a", 2)
    odd = write_run("c/b-1", "b", target_accuracy=0.5)
    (odd / "config.yaml").write_text("network: {capacity_mbps: 1}")
    (write_run("c/b-2", "b", 2) / "summary.json").unlink()
    said = "\n".join(standings.cautions(read_results(Path("c"))))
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
    cautions = standings.cautions(read_results(Path("c")))
    assert [said in line for line in cautions] == ([True] if said else [])


def test_the_header_names_a_users_own_data_by_its_folder():
    (write_run("a") / "config.yaml").write_text("data: {name: digits, path: /sets/leaves}")
    assert standings.setting(read_results(Path("a"))) == ["leaves", "seed 1"]


def test_an_unfinished_run_has_a_report_of_its_rounds_so_far():
    out = write_run("a")
    (out / "summary.json").unlink()
    (out / "config.yaml").write_text("method: drop\ntraining: {target_accuracy: 0.5}")
    page = write_report(out).read_text(encoding="utf-8")
    assert "drop reaches 50% accuracy in 18.0 s" in page and "Not finished" in page


def test_a_run_with_one_round_no_evaluation_and_no_tasks_has_a_report():
    out = write_run("a", time_s=None, target_accuracy=None, final_accuracy=None)
    (out / "rounds.csv").write_text(ROUNDS.splitlines()[0] + "\n1,0,0,,,0,0,0\n")
    (out / "tasks.csv").write_text(TASKS.splitlines()[0])
    assert "No target was set" in write_report(out).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("summary.json", "{", "summary.json: is not JSON"),
        ("summary.json", '{"format": 2}', "has format 2"),
        ("summary.json", '{"method": "a", "time_to_target_s": "soon"}', "time_to_target_s"),
        ("rounds.csv", "", "rounds.csv"),
        ("rounds.csv", ROUNDS.splitlines()[0], "no finished round"),
        ("rounds.csv", ROUNDS.replace("end_s", "end"), "no column 'end_s'"),
        ("rounds.csv", ROUNDS.replace("2,14", "2,"), "row 3: end_s"),
        ("tasks.csv", TASKS.replace(",5,", ",five,"), "five"),
        ("network.jsonl", '{"round": 1}', "network.jsonl, line 1"),
    ],
    ids=lambda value: value[:14],
)
def test_a_damaged_file_is_named(name, content, words):
    out = write_run("a")
    (out / name).write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=words):
        write_report(out)


def test_a_long_runs_page_is_a_small_part_of_its_files():
    made_up.write_run(Path("a"), made_up.layout_of(35), rounds=300)
    files_bytes = sum(path.stat().st_size for path in Path("a").iterdir())
    assert write_report(Path("a")).stat().st_size < files_bytes / 8


def test_past_the_budget_only_the_first_seed_keeps_its_rounds(monkeypatch):
    ranking = race(a=[1, 2], b=[3, 4])
    assert [run["name"] for run in explorer.pack(ranking)] == ["a-1", "b-1", "a-2", "b-2"]
    monkeypatch.setattr(explorer, "BUDGET_BYTES", 10)
    assert [run["name"] for run in explorer.pack(ranking)] == ["a-1", "b-1"]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """A browser, and the report of a comparison whose every name is markup."""
    folder = tmp_path_factory.mktemp("reports") / "<b>été"
    first = write_run(folder / "first", HOSTILE, backend="sim")
    write_run(folder / "second", "slow", time_s=36.0, backend="sim")
    pictures = [picture(1, [1, 3], 0), picture(2, [1, 2, 3], 45), picture(3, [1, 3], 10)]
    (first / "network.jsonl").write_text("".join(json.dumps(one) + "\n" for one in pictures))
    switches = [{"id": n, "label": f"{HOSTILE}{n}", "pos": [n, n * n]} for n in (1, 2, 3)]
    (first / "topology.json").write_text(json.dumps({"switches": switches, "server": 1}))
    (first / "config.yaml").write_text(json.dumps({"data": {"name": HOSTILE}}))
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium", path=os.defpath)  # never Ubuntu's snap
        browser = playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=60_000)
        yield browser, write_report(folder)
        browser.close()


@pytest.fixture
def page(opened):
    """The page, offline. It must raise no error and ask for no other file."""
    browser, path = opened
    page, trouble = browser.new_page(offline=True), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda asked: asked.is_navigation_request() or trouble.append(asked.url))
    page.goto(path.as_uri())
    page.wait_for_selector("#topology-1 svg")
    yield page
    page.close()
    assert trouble == []


def test_the_page_leads_with_the_answer_and_keeps_names_as_text(page):
    answer = f"{HOSTILE} reaches 80% accuracy in 18.0 simulated s, 2.00 times sooner than slow."
    expect(page.locator("h1")).to_have_text(answer)
    expect(page.locator(".facts")).to_contain_text("Simulated")
    assert page.locator("figure").first.get_attribute("id") == "time-to-target"
    for where in (".facts", "#standings", "#time-to-target svg", "#accuracy", "#client", ".map"):
        expect(page.locator(where).first).to_contain_text(HOSTILE)
    for number in range(4, 9):
        expect(page.locator("main")).to_contain_text(f"Figure {number}")
    assert page.locator("img, b").count() == 0


def hops(page):
    return {hop.get_attribute("data-hop") for hop in page.locator("#topology-0 .hop").all()}


def test_any_round_shows_its_tasks_loads_and_paths(page):
    bars, network = page.locator("#clients-0 svg"), page.locator("#topology-0 svg")
    page.fill("#round-number", "1")
    expect(bars).to_contain_text("round 1: 10 s")
    assert hops(page) == {"1-2", "1-3"}
    task = bars.locator(".task", has_text=HOSTILE)
    widths = [float(rect.get_attribute("width")) for rect in task.locator("rect").all()]
    assert [width / sum(widths) for width in widths] == pytest.approx([0.2, 0.5, 0.3], abs=0.01)
    assert "★" not in task.text_content()

    page.fill("#round", "2")
    expect(network).to_contain_text(f"{HOSTILE}1 → {HOSTILE}3: 90% background")
    assert hops(page) == {"1-2", "2-3"}
    expect(bars.locator(".task", has_text="★")).to_contain_text("download 1 s, compute 4 s")
    page.select_option("#way", "c2s")
    bars.locator(".task", has_text=FORMULA).click()
    expect(network).to_contain_text(f"upload path of {FORMULA}")
    assert hops(page) == {"2-1"}

    page.fill("#round", "3")
    expect(bars.locator(".task", has_text=HOSTILE)).to_contain_text("given in round 2")
    expect(bars.locator(".task", has_text=FORMULA)).to_contain_text("never finished")
    expect(page.locator("#topology-1 svg")).to_contain_text("no view of the network")


def test_every_figure_saves_as_svg(page):
    page.select_option("#estimates-method", "slow")
    texts = {}
    for button in page.locator("[data-save]").all():
        with page.expect_download() as download:
            button.click()
        drawing = ElementTree.parse(download.value.path()).getroot()
        assert drawing.tag == "{http://www.w3.org/2000/svg}svg"
        texts[download.value.suggested_filename] = "".join(drawing.itertext())
    assert len(texts) == 9
    assert "slow-1" in texts["estimates.svg"] and HOSTILE in texts["accuracy.svg"]
    assert "simulated" in texts["time-to-target.svg"]
