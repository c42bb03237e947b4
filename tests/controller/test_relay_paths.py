"""The hops of relay trees, from the request's bytes to where packets come out."""

from itertools import pairwise

from controller.openflow.rules import PATHS
from tests.support.switch_model import Network

# The server hangs on a square, whose corners 3 and 5 have no site.
LINKS = [(1, 2), (2, 3), (3, 4), (2, 5), (5, 4)]
HOSTS = {"server": 1, "a": 2, "b": 4, "c": 4, "d": 4}
SITES = ["a", "b", "c", "d"]
RELAY = {"members": SITES, "relays": SITES, "download_bytes": 10**7, "summand_bytes": 10**7}


def test_hops_are_installed_around_load_and_go_with_their_plan():
    net = Network(LINKS, HOSTS | {"noisy": 3}).start()
    clients = {name: net.hosts[name].ip for name in SITES}
    net.estimate(clients, model_bytes=10**7)
    net.greet()
    net.run(1)
    names = {host.ip: name for name, host in net.hosts.items()}
    assert net.trace("a", "b") == [2, 3, 4]
    data = net.hosts["noisy"].data(net.hosts["b"], protocol="udp")
    net.run(4, lambda: net.inject(net.hosts["noisy"].end, data, 550))

    reply = net.estimate(clients, round=2, model_bytes=10**7, relay=RELAY)
    hops = {(names[src], names[dst]): path for src, dst, path in reply["relay"]["paths"]}
    assert {pair: net.trace(*pair) for pair in hops} == hops
    fed = [dst for (src, dst), path in hops.items() if src == "a" and (5, 4) in pairwise(path)]
    assert fed

    assert net.estimate(clients, round=3)["relay"] is None
    assert net.trace("a", fed[0]) == [2, 3, 4]


def test_a_hop_that_a_switch_refuses_leaves_the_direct_plan():
    net = Network(LINKS, HOSTS).start()
    server = net.hosts["server"].ip
    net.switches[4].refuses = lambda mod: mod.table_id == PATHS and server not in str(mod.match)
    reply = net.estimate(model_bytes=10**7, relay=RELAY)
    assert (reply["relay"], reply["unreachable"]) == (None, [])
    assert net.trace("server", "b") == reply["paths"]["b"]["s2c"]
    net.switches[4].refuses = lambda mod: False
    assert net.estimate(round=2, model_bytes=10**7, relay=RELAY)["relay"]
