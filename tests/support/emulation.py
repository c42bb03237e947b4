"""Real switches and hosts for tests. Everything ends with the sandbox: no test cleans up.

def scenario(size):                       # top level of a test module; JSON in and out
    net = network([(1, 2), (2, 3)], {"server": 1, "a": 3})    # 10.0.0.1, 10.0.0.2, ...
    return transfer(net, "server", "a", size)

@pytest.mark.emulation
def test_it():
    assert isolated(scenario, 10**6) < 5
"""

import functools
import socket
import subprocess
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import networkx as nx

from mininet_topos import sandbox
from mininet_topos.config import NetworkConfig
from mininet_topos.links import Link, both_ways
from mininet_topos.linux import inside, run
from mininet_topos.network import EmulatedNetwork
from mininet_topos.topology import FIRST_ADDRESS, Host, Layout


def isolated(function, *args, timeout_s=300):
    """Return `function(*args)`, run as root in namespaces of its own."""
    return sandbox.call(function, *args, timeout_s=timeout_s)


def measures_rates(test):
    """Measure anew, twice at most, if a rate or a time that a scenario returned is out of bounds.

    A stall of the machine spoils one measurement, and a fault spoils them all. What a scenario
    asserts itself is an `EmulationError` here, and fails the test at once.
    """

    @functools.wraps(test)
    def measure(*args, **fixtures):
        for _ in range(2):
            try:
                return test(*args, **fixtures)
            except AssertionError as error:
                warnings.warn(f"measuring again: {error}", stacklevel=1)
        return test(*args, **fixtures)

    return measure


def network(links, hosts, capacity_mbps=10, load=None, **config):
    """Start switches that call 127.0.0.1:6653.

    `links` are `(a, b)` or `(a, b, mbps)`; `hosts` maps names to switches; `load` maps directed
    links to the mean Mbit/s that a `Background` sends, given a `background` section in `config`.
    """
    graph, shapes = nx.Graph(), {}
    graph.add_nodes_from(hosts.values())
    for a, b, *rate in links:
        graph.add_edge(a, b)
        shapes[a, b] = Link(rate[0] if rate else capacity_mbps, 0)
    first, *rest = (
        Host(name, str(FIRST_ADDRESS + index), switch)
        for index, (name, switch) in enumerate(hosts.items())
    )
    config = {"background": {"protocol": "none"}, "queue_packets": 100, **config}
    layout = Layout(graph, both_ways(shapes), load or {}, first, tuple(rest))
    return EmulatedNetwork(layout, NetworkConfig(**config))


def bridge(net):
    """Make the switches of a loop-free network forward with no controller."""
    for switch in net.layout.graph:
        run("ovs-ofctl", "-O", "OpenFlow13", "add-flow", f"s{switch}", "actions=normal")


def popen(net, host, command, **options):
    """Start a process on a host."""
    with inside(net.namespace(host)):
        return subprocess.Popen(command, **options)


def host_socket(net, host, kind=socket.SOCK_STREAM):
    """A socket that lives on a host."""
    with inside(net.namespace(host)):
        return socket.socket(type=kind)


def transfer(net, src, dst, size, timeout_s=60):
    """Send `size` bytes over TCP from one host to another, and return the seconds taken."""
    with host_socket(net, dst) as listener, host_socket(net, src) as sender:
        listener.bind((net.mininet[dst].IP(), 0))
        listener.listen()
        sender.settimeout(timeout_s)
        sender.connect(listener.getsockname())
        with listener.accept()[0] as receiver:
            receiver.settimeout(timeout_s)
            start = time.monotonic()
            threading.Thread(target=sender.sendall, args=(bytes(size),), daemon=True).start()
            while size:
                chunk = receiver.recv(2**20)
                assert chunk, "the connection closed early"
                size -= len(chunk)
            return time.monotonic() - start


def start_stream(net, src, dst):
    """Send over TCP as fast as the path allows. The function returned ends that."""
    with host_socket(net, dst) as listener:
        listener.bind((net.mininet[dst].IP(), 0))
        listener.listen()
        sender = host_socket(net, src)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        sender.connect(listener.getsockname())
        receiver = listener.accept()[0]

    def repeat(step):
        with suppress(OSError):
            while step():
                pass

    for step in (lambda: sender.send(bytes(2**14)), lambda: receiver.recv(2**16)):
        threading.Thread(target=repeat, args=(step,), daemon=True).start()
    return lambda: sender.shutdown(socket.SHUT_WR)


def descendants(pid):
    """The names of the live processes below `pid`, by process id."""
    found = {}
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                found |= {child: Path(f"/proc/{child}/comm").read_text().strip()}
                found |= descendants(child)
    return found


def running(pid):
    """Whether a process exists and is no zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
