"""topology.json: a run's network, as it can be drawn and recognised long after its file changed."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from hybridflow_utils.config_files import read_config, read_json, validate

if TYPE_CHECKING:
    from mininet_topos.topology import Layout
    from testbed.config import Experiment

NAME = "topology.json"
MARK = '{"switches": '
MAX_BYTES = 16 * 2**20


class Switch(BaseModel):
    id: int
    label: str
    pos: tuple[float, float]


class Outline(BaseModel):
    """`links` are directed, each with its mean background in Mbit/s.

    `shapes` have each one's capacity in Mbit/s and delay in ms, and `changes` is a digest of the
    links' events and traces. Older folders lack some of these.
    """

    switches: list[Switch]
    server: int | None
    links: list[tuple[int, int, float]] | None = None
    shapes: list[tuple[int, int, float, float]] | None = None
    changes: str | None = None

    def differs_from(self, other: "Outline") -> bool:
        """Whether the switches or the links differ, as far as both tell. Places do not count."""
        ours, theirs = ([switch.label for switch in one.switches] for one in (self, other))
        pairs = (
            (self.links, other.links),
            (self.shapes, other.shapes),
            (self.changes, other.changes),
        )
        return ours != theirs or any(None not in pair and pair[0] != pair[1] for pair in pairs)


def describe(layout: "Layout") -> dict[str, Any]:
    """The content of the file."""
    return {
        "switches": [
            {"id": switch, "label": str(about["label"]), "pos": [float(x) for x in about["pos"]]}
            for switch, about in layout.graph.nodes(data=True)
        ],
        "server": layout.server.switch,
        "links": [[*link, round(mbps, 6)] for link, mbps in sorted(layout.load.items())],
        "shapes": [
            [*ends, link.capacity_mbps, link.latency_ms]
            for ends, link in sorted(layout.links.items())
        ],
        "changes": hashlib.sha256(json.dumps(layout.changes).encode()).hexdigest(),
    }


def read(folder: Path) -> Outline | None:
    """The outline of the run in `folder`. A run on a real network has none."""
    path = folder / NAME
    return validate(Outline, read_json(path, MAX_BYTES), str(path)) if path.exists() else None


def as_begun(config: "Experiment", folder: Path) -> "Experiment":
    """`config` with the links that the run in `folder` began with, if it is from before `shapes`.

    Such a run took no figure from its topology, and an entry of `network.links` held both ways.
    """
    before, saved = read(folder), folder / "config.yaml"
    if before is None or before.shapes is not None or not saved.is_file():
        return config
    was, tree = validate(type(config), read_config(saved), str(saved)).tree(), config.tree()
    network = tree["network"]
    for key in "capacity_mbps", "latency_ms":
        if network[key] is None:
            network[key] = was["network"][key]
    for link in network["links"]:
        for other in config.network.links:
            if {link["a"], link["b"]} == {other.a, other.b}:
                link |= other.model_dump(mode="json", exclude={"a", "b"}, exclude_none=True)
    for key in "capacity_mbps", "links":
        if f"controller.{key}" in tree["derived"]:
            tree["controller"][key] = was["controller"][key]
            tree["derived"][f"controller.{key}"] = {"value": was["controller"][key]}
    return validate(type(config), tree, str(saved))
