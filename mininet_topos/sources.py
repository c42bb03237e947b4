"""Reading a topology, from TopoHub or a user's file, as one clean graph."""

import difflib
import io
import json
import logging
import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError, fromstring

import networkx as nx
import topohub

from hybridflow_utils.config_files import blame, read_bytes
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from mininet_topos import tables
from mininet_topos.config import MAX_SWITCHES

MAX_LINKS = 20_000
MAX_FILE_BYTES = 16 * 2**20

_SUPPORTED = "give GraphML (.graphml), GML (.gml), node-link JSON (.json) or an edge list (.csv)"

log = logging.getLogger(__name__)


@cache
def topohub_names() -> list[str]:
    """Every topology that TopoHub ships."""
    root = Path(topohub.__file__).with_name("data")
    return sorted(
        path.relative_to(root).as_posix().removesuffix(".json") for path in root.rglob("*.json")
    )


def read(topology: str) -> nx.Graph:
    """Return a connected simple graph whose nodes are 1..n in the source's order.

    Nodes have a `label`, and a `pos` that is None where the source gives none. Those with a
    longitude and a latitude have them as `place`. An edge's `attributes` map each direction that
    the source lists to the attributes of its parallel links. Where the source states every link's
    use under ECMP, `graph["ecmp"]` maps each directed link to that percentage.
    """
    try:
        return _clean(_parse(topology), topology)
    except InputError as error:
        raise InputError(f"network.topology: {error}") from error
    except (ValueError, nx.NetworkXError, ParseError) as error:
        raise InputError(f"network.topology: {topology}: {error}") from error
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"network.topology: {topology}: not a graph ({error!r})") from error


def _parse(topology: str) -> nx.Graph:
    path = user_path(topology)
    if path.suffix.lower() in _READERS:
        content = read_bytes(path, MAX_FILE_BYTES)
        with blame(topology):
            return _READERS[path.suffix.lower()](content)
    names = {name.lower(): name for name in topohub_names()}
    if topology.lower() not in names:
        if path.is_file():
            raise ValueError(f"its format is not supported; {_SUPPORTED}")
        nearest = difflib.get_close_matches(topology.lower(), names, n=1) or ["gabriel/15/9"]
        raise ValueError(
            f"give a TopoHub name such as '{names[nearest[0]]}', "
            f"or a file that ends in {', '.join(_READERS)}"
        )
    return _node_link(topohub.get(names[topology.lower()]))


def _graphml(content: bytes) -> nx.Graph:
    root = fromstring(content)
    if "sndlib" in root.tag:
        raise ValueError(
            f"SNDlib's XML is not supported; {_SUPPORTED}, or a TopoHub name such as sndlib/polska"
        )
    if (tag := root.tag.rpartition("}")[2]) != "graphml":
        raise ValueError(f"XML that begins with <{tag}> is not supported; {_SUPPORTED}")
    graph = nx.read_graphml(io.BytesIO(content), force_multigraph=True)
    for *_, attributes in graph.edges(data=True):
        attributes |= graph.graph.get("edge_default", {}) | attributes
    nodes = next(root.iterfind("{*}graph")).iterfind(".//{*}node")
    _require_declared(graph, [node.get("id") for node in nodes])
    return graph


def _gml(content: bytes) -> nx.Graph:
    # Topology Zoo repeats labels, and lists parallel links without declaring a multigraph.
    text = content.decode("utf-8-sig")
    text = re.sub(r"(?m)^[^#\n]*?\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    # networkx takes an exponent only after a decimal point.
    text = re.sub(r'("[^"]*")|(\s[-+]?\d+)(?=[eE][-+]?\d)', lambda m: m[1] or f"{m[2]}.", text)
    return nx.parse_gml(text, label=None)


def _node_link(data: dict[str, Any]) -> nx.Graph:
    key = "links" if "links" in data else "edges"
    # A file that does not say, as D3's do not, means two directions by a link listed both ways.
    whole = {"directed": True, **data, "graph": {}, "multigraph": True}
    graph = nx.node_link_graph(whole, edges=key)
    _require_declared(graph, [node.get("id") for node in data["nodes"]])
    if all("ecmp_fwd" in link for link in data[key]):
        for *_, attributes in graph.edges(data=True):  # The file is TopoHub's, so `dist` is in km.
            if isinstance(attributes.get("dist"), int | float):
                attributes["dist"] = f"{attributes['dist']} km"
        ecmp = graph.graph["ecmp"] = {}
        for link in data[key]:
            ecmp[link["source"], link["target"]] = float(link["ecmp_fwd"]["deg"])
            ecmp[link["target"], link["source"]] = float(link["ecmp_bwd"]["deg"])
        if not all(0 <= percent <= 100 for percent in ecmp.values()):
            raise ValueError("ecmp_fwd and ecmp_bwd must be percentages")
    return graph


def _edge_list(content: bytes) -> nx.Graph:
    links = [row for _, row in tables.rows(content, ("source", "target"))]
    names = list(dict.fromkeys(row[end] for row in links for end in ("source", "target")))
    # The names are all that such a file has, so a number in a config means the switch so named.
    graph = nx.MultiDiGraph(numbered=all(name.isdecimal() for name in names))
    graph.add_nodes_from(sorted(names, key=int) if graph.graph["numbered"] else names)
    graph.add_edges_from((row["source"], row["target"], row) for row in links)
    return graph


def _require_declared(graph: nx.Graph, ids: list[Any]) -> None:
    """networkx merges the nodes that share an id, and adds one for a link's unknown end."""
    if None in ids or len(set(map(str, ids))) < len(ids):
        raise ValueError("each node needs an id of its own")
    if strangers := list(graph)[len(ids) :]:
        raise ValueError(f"each link must join two nodes, and none has the id {strangers[0]!r}")


_READERS: dict[str, Callable[[bytes], nx.Graph]] = {
    ".graphml": _graphml,
    ".xml": _graphml,
    ".gml": _gml,
    ".csv": _edge_list,
    ".json": lambda content: _node_link(json.loads(content)),
}


def _clean(source: nx.Graph, name: str) -> nx.Graph:
    """Merge parallel links, drop self-loops and keep the largest connected part."""
    if not 0 < len(source) <= MAX_SWITCHES:
        raise ValueError(f"it has {len(source)} switches; the limits are 1 and {MAX_SWITCHES}")
    simple = nx.Graph()
    simple.add_nodes_from(source)
    simple.add_edges_from((a, b) for a, b in source.edges() if a != b)
    if simple.size() > MAX_LINKS:
        raise ValueError(f"it has {simple.size()} links; the limit is {MAX_LINKS}")
    kept, *rest = sorted(nx.connected_components(simple), key=len, reverse=True)
    if rest and len(rest[0]) == len(kept):
        raise ValueError("its two largest parts are the same size and unconnected; remove one")
    if rest:
        log.warning("%s: left out %d unconnected switches", name, len(source) - len(kept))

    dpids = {node: dpid for dpid, node in enumerate((n for n in source if n in kept), start=1)}
    graph = nx.Graph(numbered=source.graph.get("numbered") is True)
    for node, dpid in dpids.items():
        attrs = source.nodes[node]
        graph.add_node(
            dpid, label=str(attrs.get("label", attrs.get("name", node))), pos=_pos(attrs)
        )
        if place := _place(attrs):
            graph.nodes[dpid]["place"] = place
    graph.add_edges_from(sorted(sorted((dpids[a], dpids[b])) for a, b in simple.edges(kept)))
    for a, b, attrs in source.edges(data=True):
        if a != b and a in kept:
            link = (
                (dpids[a], dpids[b])
                if source.is_directed()
                else tuple(sorted((dpids[a], dpids[b])))
            )
            graph.edges[link].setdefault("attributes", {}).setdefault(link, []).append(attrs)
    if isinstance(ecmp := source.graph.get("ecmp"), dict):
        graph.graph["ecmp"] = {
            (dpids[a], dpids[b]): percent for (a, b), percent in ecmp.items() if a in kept
        }
    return graph


def _place(attrs: dict[str, Any]) -> tuple[float, float] | None:
    """A switch's longitude and latitude. `pos`, `x` and `y` may be a drawing's, so do not count."""
    lower = {str(key).lower(): value for key, value in attrs.items()}
    longitude = lower.get("longitude", lower.get("lon"))
    place = _pos({"x": longitude, "y": lower.get("latitude", lower.get("lat"))})
    return place if place and abs(place[0]) <= 360 and abs(place[1]) <= 90 else None


def _pos(attrs: dict[str, Any]) -> tuple[float, float] | None:
    """A position for the drawing. One that is unreadable counts as absent."""
    lower = {str(key).lower(): value for key, value in attrs.items()}
    pair = lower.get("longitude", lower.get("x")), lower.get("latitude", lower.get("y"))
    try:
        x, y = map(float, lower.get("pos", pair))
    except (TypeError, ValueError):
        return None
    return (x, y) if math.isfinite(x + y) else None
