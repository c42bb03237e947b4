"""The real controller process against real Open vSwitch."""

import inspect
import logging
import os
import re
import signal
import socket
import ssl
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import pytest

from controller.core.schedulers.greedy import Greedy
from controller.openflow.rules import PUNT
from mininet_topos.background import Background
from mininet_topos.linux import run
from mininet_topos.sandbox import wait_for
from sdn_protocol.client import ControllerError, ZmqController
from sdn_protocol.messages import ReportRequest
from tests.support import emulation
from tests.support.live_controller import LiveController

pytestmark = pytest.mark.emulation

SQUARE = [(1, 2), (2, 3), (1, 4), (4, 3)]
A = {"a": "10.0.0.2"}


def ping(net, src, dst):
    command = ["ping", "-q", "-c", "1", "-w", "20", net.mininet[dst].IP()]
    return emulation.popen(net, src, command).wait() == 0


def metric(name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = opener.open("http://127.0.0.1:9100/metrics", timeout=30).read().decode().splitlines()
    return next(
        float(x.split()[1]) for x in lines if x.startswith(f"hybridflow_controller_{name} ")
    )


def carried(net, link, size):
    """The bytes that cross a link while the server sends `size` to `a`."""
    before = net.sent_bytes()[link]
    emulation.transfer(net, "server", "a", size)
    return net.sent_bytes()[link] - before


def death_and_restart(folder):
    net = emulation.network(SQUARE, {"server": 1, "a": 3, "x": 2, "y": 4})
    with LiveController(folder) as controller, ThreadPoolExecutor() as pool:
        controller.wait_for_links(8)
        listening = {line.split()[3] for line in run("ss", "-Hltn").splitlines()}
        assert listening == {"127.0.0.1:5555", "127.0.0.1:6653", "127.0.0.1:6633"}
        assert ping(net, "x", "server") and ping(net, "y", "server")
        controller.route(A)
        controller.client.report(ReportRequest(round=1, measurements={"a": (70, 90)}))
        paths = controller.estimate(A, round=2).paths
        link = paths["a"].s2c[:2]

        controller.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ControllerError):
            ZmqController(controller.endpoint, timeout_s=0.2).snapshot()
        controller.kill()
        assert ping(net, "x", "y"), "hosts that never spoke to each other need no controller"

        transfer = pool.submit(carried, net, link, 5 * 10**6)
        controller.start()
        reply = controller.estimate(A, round=3, busy=["a"])
        assert reply.paths == paths
        assert reply.estimates["a"] == pytest.approx((70, 90), rel=0.3)
        assert transfer.result() > 5 * 10**6
        assert "link down" not in controller.log.read_text()


def test_the_plain_command_survives_its_own_death(tmp_path):
    emulation.isolated(death_and_restart, str(tmp_path))


def congestion(folder, scheduler):
    steady = {"protocol": "udp", "law": "uniform", "spread": 0}
    load = dict.fromkeys([way for a, b in SQUARE for way in ((a, b), (b, a))], 0.1)
    net = emulation.network(SQUARE, {"server": 1, "a": 3}, load=load, background=steady)
    size = 10**6
    with LiveController(folder, scheduler=scheduler, capacity_mbps=10) as controller:
        controller.wait_for_links(8)
        via = controller.route(A, model_bytes=size, round=0).paths["a"].s2c[1]
        load[via, 3] = 8
        Background(net, seed=1)
        wait_for(lambda: 7 < controller.links()[via, 3].used_mbps < 9, "the load to show")
        times_s, shunned = [], []
        for number in range(1, 7):
            reply = controller.estimate(A, size, round=number)
            before = net.sent_bytes()
            took_s = emulation.transfer(net, "server", "a", size)
            times_s.append(took_s)
            grown = {link: sent - before[link] for link, sent in net.sent_bytes().items()}
            taken = reply.paths["a"].s2c[1]
            assert grown[1, taken] > size > 5 * grown[1, 6 - taken]
            shunned.append(reply.paths["a"].s2c == (1, 6 - via, 3))
            controller.client.report(ReportRequest(round=number, measurements={"a": (took_s, 0)}))
        return shunned, reply.estimates["a"][0], median(times_s[-3:])


@pytest.mark.parametrize("scheduler", ["greedy", "tuned"])
@emulation.measures_rates
def test_bytes_avoid_a_congested_path_and_five_reports_calibrate_the_estimate(tmp_path, scheduler):
    shunned, estimate_s, took_s = emulation.isolated(congestion, mkdtemp(dir=tmp_path), scheduler)
    assert shunned == [True] * 6
    assert estimate_s == pytest.approx(took_s, rel=0.25)


def dropped_of_a_flood(net):
    """Send 1,000 packets to nobody, and count all that switch 2's rule for a mute has dropped."""
    with emulation.host_socket(net, "loud", socket.SOCK_DGRAM) as sender:
        for _ in range(20):
            time.sleep(0.005)
            for _ in range(50):
                sender.sendto(b"x", ("10.9.9.9", 9))
    mute = rf"table={PUNT}, n_packets=(\d+),.*hard_timeout=.*in_port=.*actions=drop"
    return sum(map(int, re.findall(mute, "\n".join(net.rules(2)))))


def failures(folder):
    net = emulation.network(SQUARE, {"server": 1, "a": 3, "loud": 2})
    with LiveController(folder, "os-ken", metrics_port=9100) as controller:
        controller.wait_for_links(8)
        via = controller.route(A).paths["a"].s2c[1]
        other = 6 - via
        stop = emulation.start_stream(net, "server", "a")
        wait_for(lambda: net.sent_bytes()[via, 3] > 10**5, "the transfer to start")
        net.set_link(via, 3, up=False)
        wait_for(lambda: "nw_dst=10.0.0.2" in " ".join(net.rules(other)), "the repair")
        wait_for(lambda: net.sent_bytes()[other, 3] > 10**6, "the transfer to go on")
        stop()
        net.set_link(other, 3, up=False)
        controller.wait_for_links(4)
        assert controller.estimate(A, round=2).unreachable == ["a"]

        # The table fills first, or a repair might put the path back while there is room.
        full = ["flow_limit=1", "overflow_policy=refuse", "--", "set", "bridge", f"s{via}"]
        run("ovs-vsctl", "--", "--id=@t", "create", "Flow_Table", *full, "flow_tables:1=@t")
        net.set_link(via, 3, up=True)
        connections = metric("switch_connections_total")
        net.reconnect(1)
        wait_for(lambda: metric("switch_connections_total") > connections, "a new connection")
        controller.wait_for_links(6)
        assert controller.estimate(A, round=3).unreachable == ["a"]
        run("ovs-vsctl", "clear", "bridge", f"s{via}", "flow_tables")
        assert controller.estimate(A, round=4).paths["a"].s2c == (1, via, 3)

        neighbour = [
            "ip",
            "neigh",
            "add",
            "10.9.9.9",
            "lladdr",
            "02:00:00:00:09:09",
            "dev",
            "loud-eth0",
        ]
        emulation.popen(net, "loud", neighbour).wait()
        wait_for(lambda: dropped_of_a_flood(net) > 1000, "the switch to drop the flood", every_s=0)
        assert "muting switch 2" in controller.log.read_text()
        assert controller.estimate(A, round=5).unreachable == []


def test_os_ken_meets_failing_links_a_full_table_and_a_flood(tmp_path):
    emulation.isolated(failures, str(tmp_path))


class Spinning(Greedy):
    """Holds the interpreter, and logs all the while, until a file appears."""

    def schedule(self, problem):
        while not Path("/run/openvswitch/enough").exists():
            logging.getLogger(__name__).info("still solving")
            sum(n * n for n in range(20_000))
        return super().schedule(problem)


def long_solve(folder):
    net = emulation.network(SQUARE, {"server": 1, "a": 3})
    Path(folder, "spinning.py").write_text(
        "import logging\nfrom pathlib import Path\n"
        "from controller.core.schedulers.greedy import Greedy\n" + inspect.getsource(Spinning)
    )
    config = {"scheduler": "spinning:Spinning", "metrics_port": 9100}
    with LiveController(folder, **config) as controller, ThreadPoolExecutor() as pool:
        controller.wait_for_links(8)
        assert ping(net, "server", "a")
        reply = pool.submit(controller.estimate, A)
        controller.wait_for_log("still solving")
        for up, links in ((False, 6), (True, 8)):
            net.set_link(1, 2, up)
            wait_for(lambda links=links: metric("links") == links, "the change to be seen")
        assert not reply.done()
        Path("/run/openvswitch/enough").touch()
        assert reply.result().unreachable == []


def test_ryu_serves_its_switches_while_a_user_s_scheduler_spins(tmp_path):
    emulation.isolated(long_solve, str(tmp_path))


def over_tls(folder, framework):
    os.chdir(folder)
    pki = ["ovs-pki", f"--dir={folder}/pki", f"--log={folder}/pki.log", "--batch"]
    run(*pki, "init")
    authorities = {"controller": "controller", "switch": "switch", "stranger": "controller"}
    for name, authority in authorities.items():
        run(*pki, "req+sign", name, authority)
    tls = {
        "key": f"{folder}/controller-privkey.pem",
        "certificate": f"{folder}/controller-cert.pem",
        "ca": f"{folder}/pki/switchca/cacert.pem",
    }
    net = emulation.network(SQUARE, {"server": 1, "a": 3})
    with LiveController(folder, framework, openflow_tls=tls, metrics_port=9100) as controller:
        controller.wait_for_log("refused a switch")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        for name in (None, "stranger"):
            if name:
                context.load_cert_chain(f"{folder}/{name}-cert.pem", f"{folder}/{name}-privkey.pem")
            with pytest.raises(OSError), socket.create_connection(("127.0.0.1", 6653), 30) as plain:
                if not context.wrap_socket(plain).recv(8):
                    raise ConnectionResetError
        assert metric("switch_connections_total") == 0

        keys = [f"{folder}/switch-privkey.pem", f"{folder}/switch-cert.pem"]
        run("ovs-vsctl", "set-ssl", *keys, f"{folder}/pki/controllerca/cacert.pem")
        for dpid in net.layout.graph:
            run("ovs-vsctl", "set-controller", f"s{dpid}", "ssl:127.0.0.1:6653")
        controller.wait_for_links(8)
        link = controller.route(A).paths["a"].s2c[:2]
        assert carried(net, link, 10**5) > 10**5


@pytest.mark.parametrize("framework", ["ryu", "os-ken"])
def test_only_switches_with_a_certificate_connect_over_tls(tmp_path, framework):
    emulation.isolated(over_tls, str(tmp_path), framework)
