"""report.html: one page, with nothing outside it, from a run's or a comparison's files."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd

from hybridflow_utils.files import user_path, write_atomic
from testbed.report import drawing, explorer, figures, results_csv, sweep_figures
from testbed.report.cautions import cautions, setting
from testbed.report.drawing import Drawing, Looks, export
from testbed.report.findings import findings
from testbed.report.results import Results, read_results
from testbed.report.standings import Standing, time_unit

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()


def results_table(folder: str | Path) -> pd.DataFrame:
    """The rows of results.csv, worked out from a folder's runs. Nothing is written."""
    return results_csv.frame(read_results(user_path(folder)))


def write_report(folder: Path) -> Path:
    """Write report.html into a run's or a comparison's folder, and return its path."""
    results = read_results(folder)
    if results.runs[0].folder != folder and not results_csv.is_foreign(folder):
        results_csv.write(results)
    return write_page(results)


def write_page(results: Results) -> Path:
    """Write the report of results that are already read, and return its path."""
    found = findings(results.runs)
    standings = [one for ranking in found.rankings for one in ranking]
    looks = drawing.looks(one.label for one in standings)
    with matplotlib.rc_context(drawing.STYLE):
        swept = len(found.rankings) > 1
        drawings = _of_sweep(found.rankings, looks) if swept else _of_ranking(standings, looks)
    page = _PAGES.get_template("report.html").render(
        results=results,
        found=found,
        cautions=cautions(results),
        setting=setting(results),
        several_seeds=len(results.runs) > len(standings),
        metric=standings[0].metric.title,
        looks=looks,
        drawings=drawings,
        explorer=explorer.pack(standings),
        sides=range(min(2, len(standings))),
    )
    path = results.folder / "report.html"
    write_atomic(path, page)
    return path


def _of_ranking(ranking: Sequence[Standing], looks: Looks) -> dict[str, list[Drawing]]:
    """By the id of the page's card, the figures that it can show."""
    whole = {
        "time-to-target": figures.time_to_target,
        "accuracy": figures.accuracy,
        "round-times": figures.round_times,
        "asynchronous-share": figures.asynchronous_share,
    }
    if sum(len(one.runs) for one in ranking) == 1 or not ranking[0].times_s:
        del whole["time-to-target"]
    names = {"accuracy": "accuracy-against-time"}
    drawings = {
        card: [export(draw(ranking, looks), names.get(card, card))] for card, draw in whole.items()
    }
    for card, name, draw_run in (
        ("estimates", "predicted-and-actual-by-round", figures.estimates_by_round),
        ("task-estimates", "predicted-against-actual-tasks", figures.estimates_by_task),
    ):
        drawings[card] = [
            export(draw_run(one.runs[0], time_unit(ranking)), name, one.label) for one in ranking
        ]
    return drawings


def _of_sweep(rankings: Sequence[Sequence[Standing]], looks: Looks) -> dict[str, list[Drawing]]:
    standings = [one for ranking in rankings for one in ranking]
    drawings = {
        f"sweep-{metric.name}": sweep_figures.draw(standings, metric, looks)
        for metric in sweep_figures.metrics(standings)
    }
    drawings["accuracy"] = [
        export(figures.accuracy(ranking, looks), "accuracy-against-time", ranking[0].runs[0].point)
        for ranking in rankings[: sweep_figures.MAX_FIGURES]
    ]
    return drawings
