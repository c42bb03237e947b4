"""Network-bound rounds with and without relay, in the simulator, and the time to plan them.

Run with `python -m benchmarks.relay [FILE ...]`. Each file is a real network with its own speeds.
The planner was tuned on the three scenarios' graphs with seed 11, and on none of these.
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

from benchmarks.routing import table, with_mean
from controller.config import ControllerConfig
from controller.core.planner import Planner
from flcommon.codecs.sums import Lanes
from mininet_topos.topology import Layout
from netsim.rounds import play_round, request_for, simulate
from sdn_protocol.messages import EstimateRequest

#: Each with a site on every switch but the server's.
UNSEEN = {f"gabriel/{size}/{size // 10 + 3}": size - 1 for size in (20, 30, 40, 50)} | {
    "sndlib/nobel-germany": 16,
    "sndlib/geant": 21,
    "sndlib/janos-us": 25,
    "topozoo/Geant2012": 36,
    "sndlib/germany50": 49,
}
SIZES = ["gabriel/35/1", "gabriel/500/1"]
SEED, ROUNDS = 23, 4
#: 4 bits for each weight of a 100 MB model, and of the paper's.
LARGE_BYTES, SMALL_BYTES = 12_500_000, 1_775_000
HEADS = ["direct, s", "relayed, s", "ratio", "forecast / simulated"]


def relay_request(layout: Layout, nbytes: int, relay: bool, **fields: object) -> EstimateRequest:
    """4-bit changes both ways and no compute. A summand is as wide as the codec makes it."""
    names = [host.name for host in layout.clients]
    lanes = Lanes("int4", len(names)).count
    sizes = {"download_bytes": nbytes, "summand_bytes": nbytes * 16 // lanes}
    return request_for(
        layout,
        model_bytes=nbytes,
        compute_s=dict.fromkeys(names, 0.0),
        stagger=True,
        relay={"members": names, "relays": names, **sizes} if relay else None,
        **fields,
    )


def rounds(topology: str, protocol: str, nbytes: int, **settings: object) -> list[float]:
    """One row: the mean round of the staggered `tuned` star, and with relay where it is offered."""
    means_s, errors = [], []
    for relay in (False, True):
        layout, network = simulate(topology, protocol, "tuned", SEED, **settings)
        for number in range(ROUNDS):
            began_s = network.now
            if plan := play_round(network, relay_request(layout, nbytes, relay, round=number)):
                errors.append(plan.exchange_s / (network.now - began_s))
        means_s.append(network.now / ROUNDS)
    return [*means_s, means_s[0] / means_s[1], statistics.fmean(errors or [1.0])]


def plan_ms(topology: str, protocol: str, relays: int) -> list[float]:
    """Median CPU time of an estimate without trees, and with every `relays`-th site a relay."""
    layout, network = simulate(topology, protocol, "shortest", SEED)
    planner, snapshot = Planner(ControllerConfig()), network.snapshot()
    request = relay_request(layout, LARGE_BYTES, relay=True)
    assert request.relay
    some = request.relay.model_copy(update={"relays": request.relay.relays[::relays]})
    medians_ms = []
    for relay in (None, some):
        marks = [time.process_time()]
        for _ in range(3):
            planner.estimate(snapshot, request.model_copy(update={"relay": relay}))
            marks.append(time.process_time())
        medians_ms.append(1e3 * statistics.median(b - a for a, b in itertools.pairwise(marks)))
    return medians_ms


def main(files: list[str]) -> None:
    """Print the tables."""
    protocols = ("tcp", "udp")
    for nbytes in (LARGE_BYTES, SMALL_BYTES):
        rows = {
            f"{name} {protocol}": rounds(name, protocol, nbytes, clients=sites)
            for (name, sites), protocol in itertools.product(UNSEEN.items(), protocols)
        }
        table(f"Equal links, {nbytes / 1e6:g} MB each way", HEADS, with_mean(rows))
    real = {"clients": 15, "placement": {"clients": "random"}, "latency_ms": None}
    if rows := {
        f"{Path(file).stem} {protocol}": rounds(file, protocol, LARGE_BYTES, **real)
        for file, protocol in itertools.product(files, protocols)
    }:
        table("Real speeds and delays, 15 sites placed at random", HEADS, with_mean(rows))
    table(
        "CPU time of an estimate, ms",
        ["direct", "with trees"],
        (
            (f"{name} {protocol}, 1 in {relays} relays", plan_ms(name, protocol, relays))
            for name, protocol, relays in itertools.product(SIZES, protocols, (1, 4))
        ),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
