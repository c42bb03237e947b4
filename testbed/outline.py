"""topology.json: a run's network, as it can be drawn and recognised long after its file changed."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from hybridflow_utils.config_files import read_json, validate

if TYPE_CHECKING:
    from mininet_topos.topology import Layout

NAME = "topology.json"
MARK = '{"switches": '
MAX_BYTES = 16 * 2**20


class Switch(BaseModel):
    id: int
    label: str
    pos: tuple[float, float]


class Outline(BaseModel):
    """`links` are directed, each with its mean background in Mbit/s. Older folders have none."""

    switches: list[Switch]
    server: int | None
    links: list[tuple[int, int, float]] | None = None

    def differs_from(self, other: "Outline") -> bool:
        """Whether the switches or the links differ, as far as both tell. Places do not count."""
        ours, theirs = ([switch.label for switch in one.switches] for one in (self, other))
        both_tell = self.links is not None and other.links is not None
        return ours != theirs or (both_tell and self.links != other.links)


def describe(layout: "Layout") -> dict[str, Any]:
    """The content of the file."""
    return {
        "switches": [
            {"id": switch, "label": str(about["label"]), "pos": [float(x) for x in about["pos"]]}
            for switch, about in layout.graph.nodes(data=True)
        ],
        "server": layout.server.switch,
        "links": [[*link, round(mbps, 6)] for link, mbps in sorted(layout.load.items())],
    }


def read(folder: Path) -> Outline | None:
    """The outline of the run in `folder`. A run on a real network has none."""
    path = folder / NAME
    return validate(Outline, read_json(path, MAX_BYTES), str(path)) if path.exists() else None
