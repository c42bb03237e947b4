"""What all figures share: a paper's column width, each method's look, a key, and SVG and PDF."""

import base64
import io
import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

INK, FAINT, TRANSFER, COMPUTE = "#1f2933", "#7b8794", "#2f6fd0", "#e0912b"
#: A bundled method has the same colour in every report.
COLOURS = {
    "tuned": "#0b7a6b",
    "hybridflow": "#2f6fd0",
    "smartflow": "#e07b1a",
    "smartflow-cpsat": "#9c5a1c",
    "shortest": "#6b7280",
    "freecap": "#b59b00",
    "history": "#4fb0e0",
    "drop": "#7a52c7",
    "fedasync": "#d1384b",
    "fedbuff": "#dd6fb0",
    "fedcompass": "#72ab2e",
    "fedavg": "#374151",
    "diloco": "#a21caf",
}
OTHER_COLOURS = ("#111827", "#c026d3", "#1e3a8a", "#7f1d1d", "#0891b2", "#4d7c0f", "#f43f5e")
#: Methods differ by their markers too, for a print in grey.
MARKERS = "os^DvP<X>*"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hybridflow",
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "font.size": 8,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#b8c2cc",
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#eaedf0",
    "xtick.color": "#52606d",
    "ytick.color": "#52606d",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
    "legend.borderaxespad": 0.1,
}
#: One column of a two-column paper. Figures are drawn at the size at which they are printed.
COLUMN_IN = 3.4
#: Characters that fit a line of the key, and the height of that line.
KEY_CHARACTERS, KEY_LINE_IN = 58, 0.15

#: For each method's label, its `color` and `marker`.
Looks = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Drawing:
    """A figure as SVG, and as base64 of PDF. `name` is the file's, and `choice` a picker's."""

    name: str
    choice: str
    svg: Markup
    pdf: str


def looks(labels: Iterable[str]) -> Looks:
    others, markers = itertools.cycle(OTHER_COLOURS), itertools.cycle(MARKERS)
    return {
        label: {"color": COLOURS.get(label) or next(others), "marker": next(markers)}
        for label in dict.fromkeys(labels)
    }


def canvas(height_in: float) -> Figure:
    return Figure((COLUMN_IN, height_in), layout="constrained")


def sample(**style: Any) -> Line2D:
    """A line or a marker for the key."""
    defaults: dict[str, Any] = {"color": INK, "linewidth": 1, "markersize": 4}
    return Line2D([], [], **defaults | style)


def add_key(figure: Figure, entries: Mapping[str, Artist]) -> None:
    """Put the key below the axes, and make the figure taller by it."""
    labels = [textwrap.fill(label, KEY_CHARACTERS - 6) for label in entries]
    columns = max(1, min(3, KEY_CHARACTERS // (max(map(len, labels), default=0) + 6)))
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure.set_figheight(figure.get_figheight() + KEY_LINE_IN * lines)
    figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns)


def export(figure: Figure, name: str, choice: str = "") -> Drawing:
    svg, pdf = io.StringIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    figure.set_layout_engine("none")  # The layout is the larger part of the work, and is done.
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    inline = Markup(svg.getvalue()[svg.getvalue().index("<svg") :])
    return Drawing(
        f"{name} {choice}".strip(), choice, inline, base64.b64encode(pdf.getvalue()).decode()
    )
