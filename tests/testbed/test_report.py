import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from hybridflow_utils.errors import InputError
from testbed.report import explorer, write_report
from testbed.report.cautions import setting
from testbed.report.results import read_results
from testbed.report.round_ends import round_ends
from tests.support.run_folders import FORMULA, HOSTILE, ROUNDS, TASKS, race, write_run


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


def test_the_header_names_a_users_own_data_by_its_folder():
    (write_run("a") / "config.yaml").write_text("data: {name: digits, path: /sets/leaves}")
    assert setting(read_results(Path("a"))) == ["leaves", "seed 1"]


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
        ("summary.json", '{"format": 99}', "a later release"),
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
    out, rng, numbers = write_run("a"), np.random.default_rng(0), np.arange(1, 501)
    rounds = pd.DataFrame({"round": numbers, "end_s": 30 * numbers, "duration_s": 30})
    counts = dict.fromkeys(["n_sync", "n_async", "n_merged_late"], 1)
    rounds.assign(accuracy=numbers / 500, **counts).to_csv(out / "rounds.csv", index=False)
    tasks = pd.DataFrame({"round": numbers.repeat(100), "client": [*range(100)] * 500})
    times_s = {name: rng.uniform(3, 9, len(tasks)) for name in TASKS.split()[0].split(",")[3:9]}
    tasks.assign(mode="sync", **times_s).round(6).to_csv(out / "tasks.csv", index=False)
    files_bytes = sum(path.stat().st_size for path in Path("a").iterdir())
    assert write_report(Path("a")).stat().st_size < files_bytes / 4


def test_past_the_budget_only_two_runs_keep_their_rounds(monkeypatch):
    ranking = race(a=[1, 2], b=[3, 4])
    assert [run["name"] for run in explorer.pack(ranking)] == ["a-1", "b-1", "a-2", "b-2"]
    monkeypatch.setattr(explorer, "BUDGET_BYTES", 10)
    assert [run["name"] for run in explorer.pack(ranking)] == ["a-1", "b-1"]


@pytest.mark.parametrize(
    ("modes", "took_s", "deadline_s", "ending"),
    [
        ("sync sync async", [4, 10, 9], None, (1, [], False)),
        ("sync sync async", [9, 4, 9.5], None, (0, [], False)),
        ("async async async", [4, 10, 12], None, (1, [], False)),
        ("sync sync sync", [4, 12, np.nan], 10, (0, [1, 2], True)),
        ("sync sync sync", [4, 10, 12], None, (1, [2], False)),
        ("async async async", [4, 12, 12], 10, (0, [], True)),
        ("sync sync sync", [4, 10, 3], 10, (1, [], False)),
    ],
)
def test_what_ended_a_round_follows_from_its_tasks(modes, took_s, deadline_s, ending):
    rounds = pd.DataFrame({"round": [1], "end_s": 10.0, "duration_s": 10.0})
    phases = dict.fromkeys(["s2c_s", "compute_s", "c2s_s"], np.divide(took_s, 3))
    tasks = pd.DataFrame({"round": 1, "mode": modes.split(), "start_s": 0, "outcome": ""} | phases)
    assert list(zip(*round_ends(rounds, tasks, deadline_s).values(), strict=True)) == [ending]


LATE_TASKS = """\
round,client,mode,predicted_s2c_s,predicted_compute_s,predicted_c2s_s,s2c_s,compute_s,c2s_s,start_s,outcome
1,a,sync,1,1,1,1,2,1,0,merged
1,b,sync,1,1,1,2,8,2,1,dropped
"""


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """A browser, and the report of a comparison whose every name is markup."""
    folder = tmp_path_factory.mktemp("reports") / "<b>été"
    first = write_run(folder / "first", HOSTILE, backend="sim")
    second = write_run(folder / "second", "slow", time_s=36.0, backend="sim")
    (second / "tasks.csv").write_text(LATE_TASKS)
    (second / "config.yaml").write_text("training: {deadline_s: 10}")
    pictures = [picture(1, [1, 3], 0), picture(2, [1, 2, 3], 45), picture(3, [1, 3], 10)]
    pictures[2]["relay"] = {
        "download": [
            {"share": 0.75, "parents": {FORMULA: None, HOSTILE: FORMULA}},
            {"share": 0.25, "parents": {HOSTILE: None, FORMULA: HOSTILE}},
        ],
        "upload": [],
        "paths": [["10.0.0.2", "10.0.0.3", [2, 3]], ["10.0.0.3", "10.0.0.2", [3, 2]]],
    }
    (first / "network.jsonl").write_text("".join(json.dumps(one) + "\n" for one in pictures))
    switches = [{"id": n, "label": f"{HOSTILE}{n}", "pos": [n, n * n]} for n in (1, 2, 3)]
    switches[1]["label"] = "R1"
    (first / "topology.json").write_text(json.dumps({"switches": switches, "server": 1}))
    (first / "config.yaml").write_text(json.dumps({"data": {"name": HOSTILE}}))
    with (second / "config.yaml").open("a") as config:
        config.write(f"\ndata: {json.dumps({'name': HOSTILE})}")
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
    page.fill("#round", "1")
    yield page
    page.close()
    assert trouble == []


def test_the_page_leads_with_the_answer_and_keeps_names_as_text(page):
    answer = f"{HOSTILE} reaches 80% accuracy in 18.0 simulated s and slow in 36.0 s."
    expect(page.locator("h1")).to_contain_text(answer)
    expect(page.locator(".facts")).to_contain_text("Simulated")
    assert page.locator("figure").first.get_attribute("id") == "time-to-target"
    for where in (".facts", "#standings", "#accuracy", "#client", ".map", ".ending"):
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
    expect(network).to_contain_text(f"1 ({HOSTILE}1) → 3 ({HOSTILE}3): 90% background")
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


def test_the_map_draws_a_rounds_trees(page):
    network = page.locator("#topology-0 svg")
    page.fill("#round", "3")
    expect(network).to_contain_text("2 download trees")
    expect(network).to_contain_text(f"{FORMULA} to {HOSTILE}; 75% of one copy")
    assert hops(page) == {"1-2", "2-3", "1-3", "3-2"}
    page.select_option("#tree", "tree 2")
    expect(network).to_contain_text("download tree 2 of 2, with 25%")
    assert hops(page) == {"1-3", "3-2"}
    page.select_option("#client", HOSTILE)
    expect(network).to_contain_text("as far as")
    assert hops(page) == {"1-3"}
    page.select_option("#way", "c2s")
    expect(network).to_contain_text("upload path of")
    assert hops(page) == {"3-1"}


def test_each_round_is_explained_in_text_that_the_keyboard_reaches(page):
    page.locator(".run").first.focus()
    page.keyboard.press("Tab")
    ending = page.locator(":focus")
    expect(ending).to_contain_text(
        f"Round 1 of first was ended by {HOSTILE} after 10 s: wait 0 s, download 2 s, compute 5 s, "
        f"upload 3 s. Background load on its download path: 1 ({HOSTILE}1) → 3 ({HOSTILE}3) at 0%."
    )
    expect(page.locator(".ending").last).to_have_text(
        "Round 1 of second ended at its deadline, after 10 s, still waiting for b. b: wait 1 s, "
        "download 2 s, compute 8 s, upload 2 s (predicted: 3 s in all). Update dropped: b."
    )
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".tasks li", has_text=FORMULA)).to_be_visible()


def test_deadlines_losses_and_predictions_are_marked_and_in_the_key(page):
    bars = page.locator("#clients-1 svg")
    expect(bars.locator(".task", has_text="✕")).to_have_attribute("data-client", "b")
    assert (bars.locator(".deadline").count(), bars.locator(".prediction").count()) == (1, 2)
    expect(bars.locator(".key")).to_contain_text(["deadline", "predicted end", "dropped"])
    assert page.locator("#clients-0 .deadline").count() == 0
    page.fill("#round", "3")
    expect(page.locator("#clients-0 .key")).to_contain_text(["predicted, never finished"])


def test_tooltips_number_the_switches_as_the_map_does(page):
    switch = page.locator("#topology-0 .switch").nth(1)
    expect(switch.locator("text")).to_have_text("2")
    expect(switch.locator("title")).to_have_text(f"Switch 2: {FORMULA}")
    assert "R1" not in page.locator("#topology-0").text_content()


def test_after_back_a_picker_and_its_figure_agree(page):
    page.select_option("#estimates-method", "slow")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("#topology-1 svg")
    shown = page.locator("#estimates .drawing:visible").get_attribute("data-name")
    assert shown.endswith(page.input_value("#estimates-method"))


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def width_in(pdf):
    [box] = re.findall(rb"/MediaBox \[ ?0 0 ([\d.]+)", pdf)
    return float(box) / 72


def test_every_figure_saves_as_svg_at_a_columns_width(page):
    page.select_option("#estimates-method", "slow")
    texts = {}
    for button in page.locator("[data-save=svg]").all():
        name, content = saved(page, button)
        drawing = ElementTree.fromstring(content)
        assert (drawing.tag, drawing.get("width")) == ("{http://www.w3.org/2000/svg}svg", "3.4in")
        texts[name.removeprefix("b-été-")] = "".join(drawing.itertext())
    assert len(texts) == 10
    assert "second" in texts["predicted-and-actual-by-round-slow.svg"]
    assert HOSTILE in texts["accuracy-against-time.svg"]
    assert "simulated" in texts["time-to-target.svg"]
    assert "deadline" in texts["client-times-second-round-1.svg"]


def test_figures_save_as_pdf_at_a_columns_width(page):
    name, content = saved(page, page.locator("#accuracy [data-save=pdf]"))
    assert name == "b-été-accuracy-against-time.pdf" and b"/Type3" not in content
    assert width_in(content) == pytest.approx(3.4)
    page.evaluate("void (window.print = () => { window.askedToPrint = true; })")
    page.click("#clients-0 [data-save=pdf]")
    assert page.evaluate("window.askedToPrint")
    assert width_in(page.pdf(prefer_css_page_size=True)) == pytest.approx(3.4, abs=0.02)


def test_the_table_saves_as_latex(page):
    name, content = saved(page, page.locator("[data-latex]"))
    assert name == "b-été-results.tex"
    assert "\nslow & 36.0 s & 1 of 1 & 2.00x & " in content.decode()
    assert r"alert(1)$>$\$\textasciicircum \$ é\&amp; & 18.0 s" in content.decode()
