"""The `sim` backend: the real round loop and controller core on a virtual clock."""

from contextlib import closing
from pathlib import Path

from flclient.workloads.workload import Workload
from flserver.grids.base import Site
from flserver.results.checkpoint import elapsed_s
from flserver.results.summary import Summary
from mininet_topos.links import announcement, provenance
from mininet_topos.topology import build
from netsim.grid import VirtualGrid
from netsim.network import SimNetwork
from netsim.outages import outages
from testbed.churn import without_waiting
from testbed.config import Experiment
from testbed.serve import serve


def run(
    config: Experiment,
    out: Path,
    resume: bool = False,
    quiet: bool = False,
    workload: Workload | None = None,
) -> Summary:
    """Train into the folder `out` and return the summary.

    A `workload` for the same number of clients replaces the one that the config describes.
    """
    layout = build(config.network, config.seed)
    if not quiet:
        print(announcement(layout.links, config.network), flush=True)
    sites = [Site(host.name, host.ip, relays=True) for host in layout.clients]
    workload = workload or Workload(
        config.data, config.model, config.client, len(sites), config.seed
    )
    workload.own_codecs = config.training.own_codecs()
    start_s = elapsed_s(out) if resume else 0.0
    network = SimNetwork(layout, config.network, config.controller, config.seed, start_s)
    facts = {"backend": "sim", "slow_clients": [sites[i].name for i in sorted(workload.slow)]}
    facts |= provenance(layout.links, config.network)
    config = without_waiting(config, layout, start_s)
    with closing(VirtualGrid(network, sites, workload, layout.churn, outages(layout))) as grid:
        return serve(
            config, workload, grid, network, layout.server.ip, out, resume, facts.copy, quiet
        )
