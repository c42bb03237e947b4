"""`hybridflow gateway`, on real Open vSwitch and VXLAN."""

import csv
import json
import re
from pathlib import Path
from tempfile import mkdtemp

import pytest

from hybridflow_utils.errors import InputError
from mininet_topos.linux import run, works
from mininet_topos.sandbox import wait_for
from testbed import gateway, keys
from testbed.cli import cli
from tests.gateway.sites import Sites, shell
from tests.support import emulation
from tests.support.live_controller import ROOT

NAMES = ["hub", "paris", "oslo", "perth"]
SLOW_MBPS, MODEL_MBIT = 2, 8


def train_round_a_slow_route(folder):
    sites = Sites(folder, NAMES, access_mbps=40)
    sites.slow_route("hub", "perth", SLOW_MBPS)
    return train(sites, "smartflow", 5)  # It waits for every site, so a round shows the slowest.


def train_with_relays(folder):
    """How many connections each client's machine has accepted."""
    sites = Sites(folder, NAMES, access_mbps=15)
    train(sites, "tuned", 3, relays=["paris", "oslo"])
    accepted = {}
    for name in NAMES[1:]:
        with sites.at(name):
            accepted[name] = json.loads(shell("nstat -asjz"))["kernel"]["TcpPassiveOpens"]
    return accepted


def train(sites, method, rounds, relays=()):
    folder = sites.folder
    keys.make(folder / "keys", ["10.77.0.1"], NAMES[1:])
    for name in NAMES:
        sites.gateway(name)
    with sites.controller() as controller:
        controller.wait_for_links(12)
        for name in NAMES[1:]:
            options = ["--server", "10.77.0.1:9092", "--name", name]
            options += ["--keys", folder / "keys" / "sites" / name]
            options += ["--relay", f"10.77.0.{sites.numbers[name]}:9093"] * (name in relays)
            sites.start(name, "client", "testbed", "client", "tests.gateway.training:app", *options)
        arguments = "10.77.0.1", folder / "keys" / "server", controller.endpoint, folder / "run"
        server = sites.start("hub", "server", "tests.gateway.training", *arguments, method, rounds)
        assert server.wait() == 0, sites.log("hub", "server")
        return {f"{a}-{b}": link.capacity_mbps for (a, b), link in controller.links().items()}


@pytest.mark.emulation
@emulation.measures_rates
def test_four_gateways_train_twice_as_fast_through_a_third_site(tmp_path):
    folder = mkdtemp(dir=tmp_path)
    capacities = emulation.isolated(train_round_a_slow_route, folder)
    run_folder = Path(folder, "run")
    rounds = list(csv.DictReader((run_folder / "rounds.csv").read_text().splitlines()))
    times_s = [float(row["duration_s"]) for row in rounds]
    views = (run_folder / "network.jsonl").read_text().splitlines()
    paths = [json.loads(view)["paths"]["perth"] for view in views]
    print("rounds:", times_s, "\nperth's paths:", paths, "\ncapacities:", capacities)

    # The limit on the direct route sets this time, whatever else the machine is doing.
    direct_s = 2 * MODEL_MBIT / SLOW_MBPS
    assert paths[0] == {"s2c": [1, 4], "c2s": [4, 1]} and times_s[0] > direct_s
    assert all(len(path) > 2 for both in paths[3:] for path in both.values())
    assert min(times_s[3:]) < direct_s / 2
    assert [capacities["1-4"], capacities["4-1"]] == pytest.approx([SLOW_MBPS] * 2, rel=0.5)


@pytest.mark.emulation
@emulation.measures_rates  # The controller plans trees only where its measurements promise a gain.
def test_sites_behind_gateways_forward_for_each_other(tmp_path):
    accepted = emulation.isolated(train_with_relays, mkdtemp(dir=tmp_path))
    assert accepted["paris"] + accepted["oslo"] > 0 == accepted["perth"]


def come_and_go(folder):
    sites = Sites(folder, NAMES[:2], access_mbps=40)

    def state():
        with sites.at("paris"):
            return shell("ip -4 address; ip -brief link; ip -4 route; ss -Hlnu")

    def reaches_hub():
        with sites.at("paris"):
            return works("ping", "-c1", "-W1", "-Mdo", "-s1422", "10.77.0.1")

    with sites.at("paris"):
        run("ip", "link", "add", "theirs", "type", "vxlan", "id", "1", "dstport", "4790")
    before = state()
    keys.make(Path(folder, "strangers"), ["198.18.1.2"], ["paris"])
    sites.gateway("hub")
    with sites.controller():
        paris = sites.gateway("paris", authority="strangers")
        sites.wait_for_log("paris", "gateway", "CERTIFICATE_VERIFY_FAILED")
        assert state() != before
        paris.kill()
        wait_for(lambda: state() == before, "the kernel to remove what a killed gateway made")

        paris = sites.gateway("paris")
        wait_for(reaches_hub, "a packet of the full size to cross the tunnel")
        assert sites.gateway("paris").wait() == 1
        assert "is a gateway running already?" in sites.log("paris", "gateway")
        assert reaches_hub()
        paris.terminate()
        assert (paris.wait(), state()) == (0, before)

    with sites.at("paris"):
        run("ip", "route", "add", "10.0.0.0/8", "via", "192.168.1.1")
    assert sites.gateway("paris").wait() == 2
    log = sites.log("paris", "gateway")
    assert "has a route to 10.0.0.0/8" in log and "Traceback" not in log, log


@pytest.mark.emulation
def test_a_gateway_trusts_only_its_controller_and_leaves_nothing_behind(tmp_path):
    emulation.isolated(come_and_go, str(tmp_path))


SITES = """
controller: 198.18.1.2
sites:
  hub: {endpoint: 198.18.1.2, address: 10.77.0.1}
  paris: {endpoint: 198.18.2.2, address: 10.77.0.2}
"""


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("10.77.0.2", "10.77.0.1", "sites.paris.address: hub has 10.77.0.1 too"),
        ("198.18.2.2", "198.18.1.2", "sites.paris.endpoint: hub has 198.18.1.2 too"),
        ("10.77.0.2", "10.78.0.2", "10.78.0.2 is no host of 10.77.0.0/24"),
        ("10.77.0.2", "10.77.0.255", "10.77.0.255 is no host of 10.77.0.0/24"),
        ("10.77.0.", "8.8.8.", "8.8.8.0/24 is not private"),
        ("controller: 198.18.1.2", "controller: 10.77.0.1", "controller: 10.77.0.1 lies inside"),
        ("controller: 198.18.1.2", "controller: hub:99999", "99999 is not a port"),
        ("198.18.2.2", "198.18.2.2 dev eth0", "sites.paris.endpoint"),
        ("paris", "pariss", "has no 'paris'; did you mean 'pariss'?"),
        ("", "", "must hold ca.crt"),
    ],
)
def test_bad_input_is_named_before_anything_is_made(tmp_path, right, wrong, message):
    (tmp_path / "sites.yaml").write_text(SITES.replace(right, wrong))
    with pytest.raises(InputError, match=re.escape(message)):
        gateway.main(tmp_path / "sites.yaml", "paris", tmp_path)


@pytest.mark.parametrize(
    "unit", sorted((ROOT / "packaging/systemd").iterdir()), ids=lambda p: p.name
)
def test_each_systemd_unit_gives_its_command_what_it_needs(unit):
    _, name, *arguments = re.search(r"^ExecStart=(.*)", unit.read_text(), re.M)[1].split()
    cli.commands[name].make_context(name, [word for word in arguments if word != "$OPTIONS"])
