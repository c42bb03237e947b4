"""`python -m tests.controller.profile`: the controller's CPU time against modelled switches."""

import resource

from mininet_topos import topology
from mininet_topos.config import NetworkConfig
from tests.support.switch_model import Network

STEPS = ("Discovery", "First estimate", "Next estimate", "Idle second", "Link failure")


def modelled(name):
    """The CPU time in the controller's logic, leaving out the framework and the sockets."""
    layout = topology.build(NetworkConfig(backend="sim", topology=name), 1)
    hosts = {host.name: host.switch for host in (layout.server, *layout.clients)}
    net = Network(layout.graph.edges, hosts, scheduler="tuned")

    def cost_s(action):
        before = net.controller_s
        action()
        return f"{net.controller_s - before:.3f} s"

    def fail_link():
        net.set_ports(net.ends(*next(iter(layout.graph.edges(layout.server.switch)))), up=False)
        net.run(0.3)

    costs = [net.start, net.estimate, lambda: net.estimate(round=2), lambda: net.run(1), fail_link]
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # noqa: E731
    return [*map(cost_s, costs), f"{len(net.rules()):,}", f"{peak()} MB"]


if __name__ == "__main__":
    print("Topology", *STEPS, "Rules", "Peak memory, with the model", sep=" | ")
    for name in ("gabriel/35/0", "gabriel/350/0"):
        print(name, *modelled(name), sep=" | ", flush=True)
