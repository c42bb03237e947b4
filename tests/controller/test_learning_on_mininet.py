"""What the controller learns of real links: Open vSwitch, shaped queues and TCP."""

import subprocess
import time
from tempfile import mkdtemp

import pytest

from mininet_topos.linux import run
from mininet_topos.sandbox import wait_for
from sdn_protocol.messages import ReportRequest
from tests.support import emulation
from tests.support.live_controller import LiveController

pytestmark = pytest.mark.emulation

A = {"a": "10.0.0.2"}


def slow_link_then_ended_background(folder, scheduler):
    """The direct link is configured at 10 Mbit/s like the others, and carries 2."""
    hosts = {"server": 1, "a": 2, "x": 1, "y": 3}
    net = emulation.network([(1, 2, 2), (1, 3), (3, 2)], hosts)
    with LiveController(folder, scheduler=scheduler, capacity_mbps=10) as controller:
        controller.wait_for_links(6)
        rounds = []
        for number in range(1, 5):
            path = controller.route(A, round=number).paths["a"].s2c
            took_s = emulation.transfer(net, "server", "a", 10**6)
            controller.client.report(ReportRequest(round=number, measurements={"a": (took_s, 0)}))
            rounds.append((path, took_s))
        result = {"rounds": rounds, "capacity_mbps": controller.links()[1, 2].capacity_mbps}

        stop = emulation.start_stream(net, "x", "y")
        wait_for(lambda: controller.links()[1, 3].tcp_mbps > 8, "the background to show")
        wait_for(lambda: "tp_src" in " ".join(net.rules(3)), "the flow to be sampled")
        emulation.start_stream(net, "server", "a")
        time.sleep(3)
        result["held_mbps"] = controller.links()[1, 3].tcp_mbps
        stop()
        stopped_s = time.monotonic()
        wait_for(lambda: controller.links()[1, 3].used_mbps < 0.5, "the background to end", 30)
        return result | {"ended_after_s": time.monotonic() - stopped_s}


@emulation.measures_rates
def test_a_slow_link_is_left_and_ended_background_is_seen_under_unbroken_training(tmp_path):
    result = emulation.isolated(slow_link_then_ended_background, mkdtemp(dir=tmp_path), "tuned")
    print(result)
    paths = [path for path, _ in result["rounds"]]
    assert (paths[0], paths[3]) == ([1, 2], [1, 3, 2])
    assert result["capacity_mbps"] == pytest.approx(2, rel=0.2)
    assert result["held_mbps"] > 7
    assert result["ended_after_s"] < 10


def small_mtu_and_local_port(folder):
    net = emulation.network([(1, 2), (1, 3), (3, 2)], {"server": 1, "a": 2})
    for ends in ((1, 2), (2, 1)):
        run("ip", "link", "set", net.interface(*ends), "mtu", "1400")
    run("ip", "address", "add", "10.0.0.77/24", "dev", "s3")
    run("ip", "link", "set", "s3", "up")
    with LiveController(folder, "os-ken", poll_interval_s=0.5) as controller:
        wait_for(lambda: {(1, 3), (3, 2)} <= controller.links().keys(), "the way round")
        controller.route(A)
        emulation.transfer(net, "server", "a", 10**5)
        # Each direction is found at its own switch's polls, and the first moves the traffic.
        for way in ("1 to 2", "2 to 1"):
            controller.wait_for_log(f"{way} carries packets of 1400 bytes")
        reply = controller.route({"local": "10.0.0.77"}, round=2)
        assert reply.paths["local"].s2c == (1, 3)
        ping = ["ping", "-q", "-c", "1", "-w", "20", "10.0.0.77"]
        assert emulation.popen(net, "server", ping, stdout=subprocess.DEVNULL).wait() == 0
        assert " lacks " not in controller.log.read_text()


def test_a_transfer_gets_round_a_small_mtu_and_a_bridges_own_port_is_a_host(tmp_path):
    emulation.isolated(small_mtu_and_local_port, str(tmp_path))
