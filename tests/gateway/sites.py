"""Sites in namespaces, each behind a NAT router of its own, around one core router."""

import json
import subprocess
import sys
from pathlib import Path

from mininet_topos.linux import inside, run
from mininet_topos.sandbox import PRIVATE, wait_for
from testbed import keys
from tests.support.live_controller import ROOT, LiveController

NAT = """
table ip nat {
  chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }
  chain in {
    type nat hook prerouting priority -100;
    iifname "wan" udp dport 4789 dnat to 192.168.1.2;
    iifname "wan" tcp dport 6653 dnat to 192.168.1.2;
    iifname "lan" ip daddr 198.18.%d.2 tcp dport 6653 dnat to 192.168.1.2;
  }
  chain hairpin {
    type nat hook postrouting priority 101; oifname "lan" ip saddr 192.168.1.2 masquerade;
  }
}
"""


def shell(script):
    return run("sh", "-ec", script)


class Sites:
    """Site n has the endpoint 198.18.n.2 and the address 10.77.0.n. Site 1 has the controller."""

    def __init__(self, folder, names, access_mbps):
        self.folder, self.names = Path(folder), names
        self.numbers = {name: number for number, name in enumerate(names, 1)}
        shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
        for name, number in self.numbers.items():
            self._cable(name, number, access_mbps)
        sites = {
            name: {"endpoint": f"198.18.{n}.2", "address": f"10.77.0.{n}"}
            for name, n in self.numbers.items()
        }
        content = {"controller": "198.18.1.2", "sites": sites}
        (self.folder / "sites.yaml").write_text(json.dumps(content))
        keys.make(self.folder / "switches", ["198.18.1.2"], names)

    def _cable(self, name, number, mbps):
        site, router = PRIVATE / name, PRIVATE / f"{name}-router"
        shape = f"root tbf rate {mbps}mbit burst 30k latency 50ms"
        shell(f"""
            touch {site} {router}; unshare --net={site} true; unshare --net={router} true
            ip link add to{number} type veth peer name wan netns {router}
            ip address add 198.18.{number}.1/24 dev to{number}; ip link set to{number} up
        """)
        with inside(router):
            shell(f"""
                echo 1 > /proc/sys/net/ipv4/ip_forward
                ip link add lan type veth peer name eth0 netns {site}
                ip address add 198.18.{number}.2/24 dev wan; ip link set wan up
                ip address add 192.168.1.1/24 dev lan; ip link set lan up
                ip route add default via 198.18.{number}.1
                tc qdisc add dev wan {shape}; tc qdisc add dev lan {shape}
            """)
            run("nft", "-f", "-", script=NAT % number)
        with inside(site):
            shell("""
                ip link set lo up; ip address add 192.168.1.2/24 dev eth0; ip link set eth0 up
                ip route add default via 192.168.1.1
            """)

    def slow_route(self, a, b, mbps):
        """Limit all that the core router carries between two sites."""
        for src, dst in ((a, b), (b, a)):
            port, origin = f"dev to{self.numbers[dst]}", f"198.18.{self.numbers[src]}.2"
            shell(f"""
                tc qdisc add {port} root handle 1: htb
                tc class add {port} parent 1: classid 1:1 htb rate {mbps}mbit
                tc qdisc add {port} parent 1:1 pfifo limit 50
                tc filter add {port} parent 1: u32 match ip src {origin} flowid 1:1
            """)

    def at(self, name):
        return inside(PRIVATE / name)

    def start(self, name, label, *arguments):
        """Run a Python module at a site."""
        with self.at(name), (self.folder / f"{name}-{label}.log").open("a") as log:
            command = [sys.executable, "-m", *map(str, arguments)]
            return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    def log(self, name, label):
        return (self.folder / f"{name}-{label}.log").read_text()

    def gateway(self, name, authority="switches"):
        options = ["--name", name, "--keys", self.folder / authority / "sites" / name]
        return self.start(
            name, "gateway", "testbed", "gateway", self.folder / "sites.yaml", *options
        )

    def controller(self):
        """A controller that is told no capacity."""
        files = {"key": "tls.key", "certificate": "tls.crt", "ca": "ca.crt"}
        tls = {key: f"switches/server/{file}" for key, file in files.items()}
        with self.at(self.names[0]):
            return LiveController(
                self.folder,
                "os-ken",
                listen=f"ipc://{PRIVATE}/controller",
                openflow_host="192.168.1.2",
                openflow_tls=tls,
            )

    def wait_for_log(self, name, label, words):
        wait_for(lambda: words in self.log(name, label), f"{name}'s {label} to say '{words}'")
