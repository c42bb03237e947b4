"""Topology files as users bring them."""

import json

import networkx as nx
import pytest

from hybridflow_utils.errors import InputError
from mininet_topos import sources, topology
from mininet_topos.config import MAX_SWITCHES, NetworkConfig

# An island first, a repeated label, a parallel link each way round, and a self-loop.
NODES = [(9, "Island"), (0, "Zürich"), (1, "None"), (2, "None"), (3, "<b>$(x)")]
LINKS = [(0, 1), (0, 1), (1, 0), (1, 2), (2, 2), (2, 0), (3, 2)]


def gml(header=""):
    nodes = "".join(f'  node [\n    id {i}\n    label "{label}"\n  ]\n' for i, label in NODES)
    links = "".join(
        f'  edge [\n    source {a}\n    target {b}\n    id "e"\n  ]\n' for a, b in LINKS
    )
    return f'# graph [ in a comment\nCreator "x"\ngraph\n[\n{header}\n{nodes}{links}]\n'


def graphml(edges="undirected"):
    nodes = "".join(
        f'<node id="{i}"><data key="d">{label.replace("<", "&lt;")}</data></node>\n'
        for i, label in NODES
    )
    links = "".join(f'<edge source="{a}" target="{b}"/>\n' for a, b in LINKS)
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n'
        '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n'
        '<key attr.name="label" attr.type="string" for="node" id="d"/>\n'
        f'<graph edgedefault="{edges}">\n{nodes}{links}</graph></graphml>\n'
    )


def node_link(key="links", **flags):
    nodes = [{"id": i, "name": label} for i, label in NODES]
    links = [{"source": a, "target": b} for a, b in LINKS]
    return json.dumps({"nodes": nodes, key: links, **flags}, indent=1, ensure_ascii=False)


FILES = {
    "zoo.gml": gml(),
    "flagged.gml": gml("multigraph 1"),
    "directed.GML": gml("directed 1 multigraph 0"),
    "zoo.graphml": graphml(),
    "directed.xml": graphml("directed"),
    "d3.json": node_link(),
    "networkx.json": node_link("edges", multigraph=False, directed=True),
}


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_untidy_files_give_the_clean_graph(tmp_path, name, windows, caplog):
    path = tmp_path / f"mon réseau {name}"
    style = {"encoding": "utf-8-sig", "newline": "\r\n"} if windows else {"encoding": "utf-8"}
    path.write_text(FILES[name], **style)
    layout = topology.build(NetworkConfig(topology=str(path)), seed=1)
    assert sorted(layout.graph.edges) == [(1, 2), (1, 3), (2, 3), (3, 4)]
    assert dict(layout.graph.nodes(data="label")) == {
        1: "Zürich",
        2: "None",
        3: "None",
        4: "<b>$(x)",
    }
    assert layout.server.switch == 3
    assert "left out 1 unconnected" in caplog.text


def nodes_and(links, ids=(1, 2, 3, 4)):
    edges = [{"source": a, "target": b} for a, b in links]
    return json.dumps({"nodes": [{"id": i} for i in ids], "edges": edges})


BAD = {
    "halves.json": (nodes_and([(1, 2), (3, 4)]), "same size and unconnected"),
    "stranger.json": (nodes_and([(1, 2), (2, "3")]), "each link must join two"),
    "twice.json": (nodes_and([(1, 2)], ids=(1, 2, 2)), "an id of its own"),
    "both.json": (nodes_and([(1, 2), (2, 7)], ids=(1, 2, 2)), "an id of its own"),
    "nameless.json": ('{"nodes": [{"name": "a"}], "links": []}', "an id of its own"),
    "stranger.graphml": (graphml().replace('source="3"', 'source="é"'), "none has the id 'é'"),
    "twice.graphml": (graphml().replace('id="9"', 'id="3"'), "an id of its own"),
    "none.json": (nodes_and([], ids=()), "0 switches"),
    "many.json": (nodes_and([], ids=range(MAX_SWITCHES + 1)), "limits are 1 and 5000"),
    "list.json": ("[1, 2]", "not a graph"),
    "cut.json": ('{"nodes": [', "line 1"),
    "cut.gml": ("graph [ node [ id 1", "expected"),
    "cut.graphml": (graphml()[:200], "line"),
    "empty.gml": ("", "no graph"),
    "huge.gml": (" " * (sources.MAX_FILE_BYTES + 1), "larger than the limit"),
    "net.csv": ("1,2", "the columns source and target"),
    "gap.csv": ("source,target\na,b\nc,", "line 3: has no target"),
    "comma.csv": ("source,target,latency_ms\na,b,1,5", "line 2: has more cells"),
    "points.csv": ("source;target;capacity_mbps\na;b;4.112", "line 2: .*ambiguous"),
    "net.dot": ("graph { a -- b }", "format is not supported"),
    "snd.xml": ('<network xmlns="http://sndlib.zib.de/network"/>', "SNDlib's XML is not supported"),
    "gephi.xml": ("<gexf/>", "<gexf> is not supported"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name):
    text, cause = BAD[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"network.topology: .*{name}.*{cause}"):
        sources.read(str(tmp_path / name))


@pytest.mark.parametrize("number", ["1e2", "1E+02", "1.0e2", "1000e-1"])
def test_a_gml_number_may_have_an_exponent(tmp_path, number):
    (tmp_path / "a.gml").write_text(f'graph [ node [ id 0 label "at 1e9" x {number} y -1e0 ] ]')
    assert sources.read(str(tmp_path / "a.gml")).nodes[1] == {"label": "at 1e9", "pos": (100, -1)}


def test_a_missing_file_and_a_mistyped_name(tmp_path):
    with pytest.raises(InputError, match=r"gone\.gml: No such file"):
        sources.read(str(tmp_path / "gone.gml"))
    with pytest.raises(InputError, match="such as 'topozoo/Abilene'"):
        sources.read("topozoo/Abilen")


def test_switches_with_no_coordinates_sit_by_their_neighbours(tmp_path):
    graph = nx.path_graph(4)
    for node, longitude in {0: 0.0, 1: 100.0, 2: 200.0}.items():
        graph.nodes[node].update(Longitude=longitude, Latitude=50.0)
    nx.write_graphml(graph, tmp_path / "net.graphml")
    layout = topology.build(NetworkConfig(topology=str(tmp_path / "net.graphml")), seed=1)
    assert layout.graph.nodes[2]["pos"] == (100, 50)
    assert layout.graph.nodes[4]["pos"] == pytest.approx((200, 50), abs=10)
    assert layout.graph.nodes[4]["pos"] != (200, 50)


@pytest.mark.parametrize("size", [1, 2, 3, 500])
def test_a_bare_graph_of_any_size_builds(tmp_path, size):
    nx.write_gml(nx.random_labeled_tree(size, seed=1), tmp_path / "tree.gml")
    layout = topology.build(NetworkConfig(topology=str(tmp_path / "tree.gml")), seed=1)
    assert len(layout.clients) == size
    assert len(layout.load) == 2 * (size - 1)


def test_every_topohub_topology_loads():
    names = sources.topohub_names()
    assert len(names) > 700
    for name in names:
        layout = topology.build(NetworkConfig(topology=name, clients=2), seed=1)
        assert list(layout.graph) == list(range(1, len(layout.graph) + 1)), name
        assert max(layout.load.values()) == pytest.approx(90), name
