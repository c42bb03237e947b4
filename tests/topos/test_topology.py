"""Shaping, placement and mean loads."""

import networkx as nx
import pytest
import topohub
from pydantic import ValidationError

from hybridflow_utils.errors import InputError
from mininet_topos import sources, topology
from mininet_topos.config import NetworkConfig


@pytest.fixture
def broom(tmp_path):
    """Builds on switches 1, 2 and 3 round the hub 4, with the handle 4-5-6-7-8-9."""
    graph = nx.empty_graph(range(1, 10))
    graph.add_edges_from([(1, 4), (2, 4), (3, 4), *nx.utils.pairwise(range(4, 10))])
    nx.write_gml(graph, tmp_path / "broom.gml")
    path = str(tmp_path / "broom.gml")
    return lambda seed=1, **keys: topology.build(NetworkConfig(topology=path, **keys), seed)


def sites(layout):
    return [client.switch for client in layout.clients]


def test_clients_go_round_the_other_switches_from_the_lowest_degree(broom):
    layout = broom()
    assert layout.server == topology.Host("server", "10.0.0.1", 4)
    assert sites(layout) == [1, 2, 3, 9, 5, 6, 7, 8, 1]
    assert layout.clients[8] == topology.Host("c9", "10.0.0.10", 1)


@pytest.mark.parametrize(
    ("rule", "switch"), [("lowest_degree", 1), ("Central", 5), ("remote", 9), (7, 7)]
)
def test_server_rules(broom, rule, switch):
    assert broom(placement={"server": rule}).server.switch == switch


@pytest.mark.parametrize(
    ("rule", "switches"),
    [
        ("highest_degree", [5, 6, 7]),
        ("central", [1, 2, 3]),
        ("remote", [9, 8, 7]),
        ([4, 9], [4, 9, 4]),
    ],
)
def test_client_rules(broom, rule, switches):
    assert sites(broom(clients=3, placement={"clients": rule})) == switches


def test_random_placement_follows_the_seed(broom):
    placed = [sites(broom(seed, clients=8, placement={"clients": "random"})) for seed in (1, 1, 2)]
    assert placed[0] == placed[1] != placed[2]
    assert sorted(placed[2]) == [1, 2, 3, 5, 6, 7, 8, 9]


def test_a_listed_link_differs_both_ways(broom):
    layout = broom(links=[{"a": 5, "b": 4, "capacity_mbps": 10, "load": 0.5}])
    assert [layout.links[ends].capacity_mbps for ends in [(4, 5), (5, 4), (5, 6)]] == [10, 10, 100]
    assert layout.load[4, 5] == layout.load[5, 4] == 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"links": [{"a": 1, "b": 2}]}, "network.links: .* no link 1-2"),
        ({"placement": {"server": "centre"}}, "did you mean 'central'"),
        ({"placement": {"server": 10}}, "placement.server: no switch 10"),
        ({"placement": {"clients": [1, 0]}}, "placement.clients: no switch 0"),
    ],
)
def test_what_is_not_in_the_topology_is_refused(broom, keys, message):
    with pytest.raises(InputError, match=message):
        broom(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"background": {"law": "poison"}}, "did you mean 'poisson'"),
        ({"background": {"min_share": 0.95}}, "above max_share"),
        ({"clients": 5001}, "5000"),
    ],
)
def test_config_mistakes(keys, message):
    with pytest.raises(ValidationError, match=message):
        NetworkConfig(**keys)


def test_loads_are_topohubs_figures_in_each_direction_and_scale_with_capacity():
    layout = topology.build(NetworkConfig(topology="gabriel/15/9", capacity_mbps=10), seed=1)
    for link in topohub.get("gabriel/15/9")["edges"]:
        a, b = link["source"] + 1, link["target"] + 1
        assert layout.load[a, b] == pytest.approx(0.09 * link["ecmp_fwd"]["deg"])
        assert layout.load[b, a] == pytest.approx(0.09 * link["ecmp_bwd"]["deg"])


@pytest.mark.parametrize("name", ["gabriel/35/0", "topozoo/Geant2012"])
def test_our_ecmp_loads_agree_with_topohubs(name):
    graph = sources.read(name)
    assert topology.ecmp_percent(graph) == pytest.approx(graph.graph["ecmp"], abs=0.01)


def test_500_switches_simulate_but_do_not_emulate():
    layout = topology.build(NetworkConfig(topology="gabriel/500/0"), seed=1)
    assert len({host.ip for host in (layout.server, *layout.clients)}) == 501
    with pytest.raises(InputError, match=r"network\.backend=sim"):
        topology.check_emulable(layout)
