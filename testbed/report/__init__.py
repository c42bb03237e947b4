"""report.html: one page, with nothing outside it, from a run's or a comparison's files."""

from pathlib import Path

import jinja2

from hybridflow_utils.files import write_atomic
from testbed.report import explorer, figures, standings
from testbed.report.results import Results, read_results

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(folder: Path) -> Path:
    """Write report.html into a run's or a comparison's folder, and return its path."""
    return write_page(read_results(folder))


def write_page(results: Results) -> Path:
    """Write the report of results that are already read, and return its path."""
    ranking = standings.rank(results.runs)
    page = _PAGES.get_template("report.html").render(
        results=results,
        headline=standings.headline(ranking),
        cautions=standings.cautions(results),
        setting=standings.setting(results),
        table=standings.table(ranking),
        methods=[standing.method for standing in ranking],
        figures=figures.draw(ranking),
        explorer=explorer.pack(ranking),
    )
    path = results.folder / "report.html"
    write_atomic(path, page)
    return path
