"""Records a real Open vSwitch's stats replies as wire bytes, into `stats.json.gz` beside this file.

    python -m tests.controller.recordings.record

Flows of known rates cross one link under the real controller. Once a second, the switch at its far
end is sent the controller's own two requests, over its management socket.
"""

import gzip
import json
import socket
import struct
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from controller.openflow import messages, rules
from mininet_topos.linux import run
from mininet_topos.sandbox import PRIVATE
from tests.support import emulation
from tests.support.live_controller import LiveController

FILE = Path(__file__).with_name("stats.json.gz")
MBPS = {"training": 1.0, "tcp": 3.0, "udp": 2.0}
PHASES = {"background": 6, "with training": 5, "multipart": 4, "reset": 7}
PAYLOAD_BYTES = 1400


def start_flow(net, src, dst, kind, mbps):
    """Send whole frames at a steady rate."""
    listener, sender = (emulation.host_socket(net, host, kind) for host in (dst, src))
    listener.bind((net.mininet[dst].IP(), 0))
    is_tcp = kind == socket.SOCK_STREAM
    if is_tcp:
        listener.listen()
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sender.connect(listener.getsockname())
    receiver = listener.accept()[0] if is_tcp else listener
    gap_s = (PAYLOAD_BYTES + (66 if is_tcp else 42)) * 8 / 1e6 / mbps

    def send():
        due = time.monotonic()
        while True:
            due = max(due + gap_s, time.monotonic() - 0.1)
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):
                sender.send(bytes(PAYLOAD_BYTES), socket.MSG_DONTWAIT)

    def drain():
        while receiver.recv(2**16):
            pass

    for target in (send, drain):
        threading.Thread(target=target, daemon=True).start()


def ask(channel, request):
    """Return the parts of the reply to a multipart request."""
    channel.sendall(request)
    parts = []
    while True:
        head = channel.recv(8, socket.MSG_WAITALL)
        message = head + channel.recv(int.from_bytes(head[2:4]) - 8, socket.MSG_WAITALL)
        if message[1] == messages.ofp.OFPT_MULTIPART_REPLY:
            parts.append(message.hex())
            if not message[11] & messages.ofp.OFPMPF_REPLY_MORE:
                return parts


def crowd_table():
    """Add so many idle entries that the reply passes the 64 KiB that one message holds."""
    lines = (
        f"table={rules.COUNT},priority={rules.ONE_FLOW},cookie={n},in_port=1,udp,udp_dst={n},"
        f"nw_src=10.9.9.9,hard_timeout=4,actions=goto_table:{rules.FORWARD}\n"
        for n in range(1, 900)
    )
    run("ovs-ofctl", "-O", "OpenFlow13", "add-flows", "s2", "-", script="".join(lines))


def replace_cable():
    """A new veth pair starts its counters from zero."""
    run("ovs-vsctl", "del-port", "s1-s2", "--", "del-port", "s2-s1")
    run("ip", "link", "del", "s1-s2")
    run("ip", "link", "add", "s1-s2", "type", "veth", "peer", "name", "s2-s1")
    for switch, port in (("s1", "s1-s2"), ("s2", "s2-s1")):
        run("ip", "link", "set", port, "up")
        run(
            "ovs-vsctl",
            "add-port",
            switch,
            port,
            "--",
            "set",
            "interface",
            port,
            "ofport_request=1",
        )


def record():
    net = emulation.network([(1, 2)], {"server": 1, "a": 2, "x": 1, "y": 2})
    with LiveController(tempfile.mkdtemp()) as controller, socket.socket(socket.AF_UNIX) as channel:
        controller.wait_for_links(2)
        controller.estimate({"a": "10.0.0.2"})
        start_flow(net, "x", "y", socket.SOCK_STREAM, MBPS["tcp"])
        start_flow(net, "x", "y", socket.SOCK_DGRAM, MBPS["udp"])
        changes = {
            "background": lambda: None,
            "with training": lambda: start_flow(
                net, "server", "a", socket.SOCK_STREAM, MBPS["training"]
            ),
            "multipart": crowd_table,
            "reset": replace_cable,
        }
        channel.connect(str(PRIVATE / "s2.mgmt"))
        channel.sendall(
            struct.pack("!BBHI", messages.ofp.OFP_VERSION, messages.ofp.OFPT_HELLO, 8, 0)
        )
        polls, start = [], time.monotonic()
        for phase, count in PHASES.items():
            changes[phase]()
            for _ in range(count):
                time.sleep(max(0, start + len(polls) + 1 - time.monotonic()))
                ports, flows = (
                    ask(channel, messages.PORT_STATS),
                    ask(channel, messages.flow_stats(rules.COUNT)),
                )
                polls.append({"phase": phase, "ports": ports, "flows": flows})
    return {
        "switch": run("ovs-vswitchd", "--version").splitlines()[0],
        "mbps": MBPS,
        "polls": polls,
    }


if __name__ == "__main__":
    FILE.write_bytes(gzip.compress(json.dumps(emulation.isolated(record)).encode(), mtime=0))
