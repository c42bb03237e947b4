"""The capacities and delays that a topology's file and a config state."""

import json
import math
import statistics

import networkx as nx
import pytest

from controller.config import ControllerConfig
from hybridflow_utils.errors import InputError
from mininet_topos import links, topology
from mininet_topos.config import NetworkConfig

EDGES = (
    "source,target,capacity_mbps,latency_ms\nOslo,Paris,5,12.5\nParis,Oslo,50,\nParis,Rome,8,3\n"
)
FIGURES = {(1, 2): (5, 12.5), (2, 1): (50, 12.5), (2, 3): (8, 3), (3, 2): (8, 3)}


@pytest.fixture
def build(tmp_path):
    def build(text, name="net.csv", **keys):
        (tmp_path / name).write_text(text, newline="")
        build.config = NetworkConfig(topology=str(tmp_path / name), **keys)
        return topology.build(build.config, seed=1)

    return build


def figures(layout):
    return {ends: (link.capacity_mbps, link.latency_ms) for ends, link in layout.links.items()}


def pair(*edges, **top):
    listed = [{"source": "A", "target": "B"} | edge for edge in edges]
    return json.dumps({"nodes": [{"id": "A"}, {"id": "B"}], "edges": listed, **top})


@pytest.mark.parametrize(
    "text",
    [
        EDGES,
        "\ufeffMy links\r\n\r\n" + EDGES.replace("\n", "\r\n") + ",,,\r\n",
        EDGES.replace(",", ";").replace(".", ","),
        EDGES.replace(",", "\t").replace("source", "Source").replace("y_mbps", "y (Mbit/s)"),
        EDGES.replace(",", " , ").replace("8", "0.008 Gbps"),
    ],
)
def test_an_edge_list_gives_each_direction_its_figures(build, text):
    assert figures(build(text)) == FIGURES


def test_the_controller_is_told_each_direction(build):
    layout = build(EDGES, scale=0.1)
    told = ControllerConfig(**topology.controller_settings(layout, build.config))
    assert [told.capacity_of(*ends) for ends in FIGURES] == [0.5, 5, 0.8, 0.8]


@pytest.mark.parametrize("write", [nx.write_gml, nx.write_graphml])
def test_zoo_speeds_add_up_and_coordinates_give_delays(tmp_path, write):
    graph = nx.MultiGraph()
    graph.add_node(0, Longitude=0.0, Latitude=0.0)
    graph.add_node(1, Longitude=90.0, Latitude=0.0)
    graph.add_edge(0, 1, LinkSpeed="2.5", LinkSpeedUnits="G", LinkSpeedRaw=2.5e9)
    graph.add_edge(1, 0, LinkSpeed="155", LinkSpeedUnits="M")
    graph.add_edge(1, 2, LinkLabel="Dark fibre")
    path = tmp_path / f"zoo.{write.__name__.removeprefix('write_').removesuffix('_lxml')}"
    write(graph, path)
    config = NetworkConfig(topology=str(path))
    layout = topology.build(config, seed=1)
    assert figures(layout)[2, 1] == pytest.approx((2655, 50.04), abs=0.01)
    assert figures(layout)[2, 3] == (100, 2)
    assert links.provenance(layout.links, config)["link_capacities"] == (
        "100 to 2,655 Mbit/s, from the default of 100 (1 of 2 links) "
        "and the file's LinkSpeedRaw (1 of 2 links)"
    )


@pytest.mark.parametrize(
    ("top", "there", "back"),
    [({"directed": True}, 1, 20), ({}, 1, 20), ({"directed": False}, 21, 21)],
)
def test_a_link_listed_both_ways_in_json(build, top, there, back):
    text = pair({"capacity_mbps": 1}, {"source": "B", "target": "A", "capacity_mbps": 20}, **top)
    assert figures(build(text, "net.json")) == {(1, 2): (there, 2), (2, 1): (back, 2)}


def test_a_bare_number_needs_a_unit_unless_the_config_replaces_it(build):
    text = pair({"capacity": 2e7, "distance": 1000})
    with pytest.raises(InputError, match=r"net\.json: link A to B: .*network\.units\.capacity"):
        build(text, "net.json")
    with pytest.raises(InputError, match=r"network\.units\.distance"):
        build(text, "net.json", units={"capacity": "bit/s"})
    units = {"capacity": "bit/s", "distance": "km"}
    assert figures(build(text, "net.json", units=units))[1, 2] == (20, 5)
    assert figures(build(text, "net.json", capacity_mbps=7, latency_ms=0))[1, 2] == (7, 0)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("1,000", "ambiguous; write 1000 or 1.000"),
        ("fast", "should be a number"),
        ("10 MB/s", "'MB/s' is not a unit"),
        (-1, "not negative"),
        (0, "outside the limits"),
        (1e9, "outside the limits"),
    ],
)
def test_a_bad_capacity_is_named(build, value, cause):
    with pytest.raises(InputError, match=f"link A to B: .*{cause}"):
        build(pair({"capacity_mbps": value}), "net.json")


def test_the_config_names_links_by_label_and_by_direction(build):
    listed = [{"a": "rome", "b": "Paris", "capacity_mbps": 1}, {"a": 2, "b": 3, "latency_ms": 9}]
    layout = build(EDGES, links=listed, placement={"server": "Rome", "clients": ["Oslo", 2]})
    assert figures(layout) == FIGURES | {(3, 2): (1, 3), (2, 3): (8, 9)}
    assert [host.switch for host in (layout.server, *layout.clients)] == [3, 1, 2, 1]
    with pytest.raises(InputError, match="did you mean 'Paris'"):
        build(EDGES, links=[{"a": "Pariss", "b": "Oslo"}])
    with pytest.raises(InputError, match="has two capacity_mbps"):
        build(EDGES, links=[listed[0], {"a": 3, "b": 2, "capacity_mbps": 2}])


def test_numbers_in_an_edge_list_name_its_switches(build):
    layout = build("source,target\n2,1\n1,0\n", links=[{"a": 1, "b": 2, "capacity_mbps": 3}])
    slow = [ends for ends, link in layout.links.items() if link.capacity_mbps == 3]
    assert [layout.graph.nodes[node]["label"] for node in slow[0]] == ["1", "2"]


def test_topohubs_lengths_give_delays():
    layout = topology.build(NetworkConfig(topology="sndlib/polska"), seed=1)
    assert figures(layout)[1, 11] == (100, pytest.approx(273.93 / 200))


def test_a_spread_keeps_the_median_and_follows_the_seed():
    config = NetworkConfig(topology="gabriel/35/0", capacity_spread=1.5)
    one, again, other = (topology.build(config, seed).links for seed in (1, 1, 2))
    assert one == again != other
    logs = [math.log(link.capacity_mbps) for link in one.values()]
    assert statistics.median(logs) == pytest.approx(math.log(100))
    assert statistics.pstdev(logs) == pytest.approx(1.5, rel=0.03)


def test_a_files_speeds_past_one_machine_are_not_emulated(build):
    text = "source,target,capacity_gbps\na,b,10\n"
    with pytest.raises(InputError, match=r"multiply network\.scale by 0\.02"):
        topology.check_emulable(build(text))
    topology.check_emulable(build(text, scale=0.02))
