"""Declared loops in the simulator, with the controller, and in real processes."""

import contextlib
import subprocess
import sys

import pytest

from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.workload import Workload
from flcommon.records import from_record
from flserver.config import TrainingConfig
from flserver.grids.base import Site
from flserver.grids.stream import StreamGrid
from flserver.training import App
from mininet_topos.events import ClientChange
from mininet_topos.topology import build
from netsim.grid import VirtualGrid
from netsim.network import SimNetwork
from testbed.config import load
from tests.support import streams
from tests.support.scripted import train
from tests.sync import apps
from tests.sync.apps import STEPS, assert_close, climb, climbed, make_app, rows, slope

SITES = 4


def half_declared(site, model, _):
    return (
        climb(site, model)
        if site % 2
        else {n: a + STEPS * slope(site)[n] for n, a in model.items()}
    )


mixed = make_app(half_declared)


def simulate(app, rounds, options, workers=1, compute_s=60, churn=(), **training):
    config = load("e1-medium", [f"network.clients={SITES}"])
    layout = build(config.network, 1)
    network = SimNetwork(layout, config.network, config.controller, 1)
    own = {"app": app, "initial_arrays": f"{apps.__name__}:initial_arrays"}
    client = ClientConfig(**own, workers=workers, compute_s=compute_s)
    workload = Workload(DataConfig(), ModelConfig(wire_bytes=10**7), client, SITES, seed=1)
    sites = [Site(host.name, host.ip, relays=True) for host in layout.clients]
    changes = [ClientChange(at_s, sites[site].name, online) for at_s, site, online in churn]
    settings = TrainingConfig(rounds=rounds, options=apps.PLAIN | options, **training)
    with contextlib.closing(VirtualGrid(network, sites, workload, changes)) as grid:
        link = {"controller": network, "server_address": layout.server.ip}
        return train(grid, App(apps.initial_arrays()), "tuned", settings, None, **link)


@pytest.mark.parametrize(("relay", "stagger"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("app", "codec"), [(f"{apps.__name__}:climbing", "auto"), (f"{__name__}:mixed", "int8")]
)
def test_relays_and_stagger_leave_the_result_as_it_is(app, codec, relay, stagger):
    result = simulate(app, 3, {"relay": relay, "stagger": stagger}, codec=codec)
    assert_close(from_record(result.arrays), climbed(3 * STEPS, SITES), 0.02)


def test_the_simulator_repeats_exactly_on_any_number_of_workers():
    """With a slow site, and one that is killed in mid-call and comes back."""
    settings = {"compute_s": [150, 60, 60, 60], "churn": [(330, 1, False), (340, 1, True)]}
    one, three = (
        simulate(f"{apps.__name__}:descending", 6, {"momentum": 0.5}, workers, **settings)
        for workers in (1, 3)
    )
    assert_close(from_record(one.arrays), from_record(three.arrays), 0)
    assert one.rounds == three.rounds
    assert one.summary.tasks_failed == 1
    assert any(row.n_async for row in one.rounds)


def test_on_the_stream_a_site_is_killed_in_its_call(tmp_path):
    with StreamGrid("127.0.0.1:0", silence_s=3) as grid, contextlib.ExitStack() as stack:
        clients = []
        for site in range(3):
            command = [sys.executable, "-m", "testbed", "client", f"{apps.__name__}:mortal"]
            command += ["--server", grid.address, "--name", f"site{site}"]
            command += ["--node-config", f"partition-id={site}"]
            clients.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(clients[-1].kill)
        settings = {"out": tmp_path, "min_clients": 3, "options": {"exchanges": 3, "split": False}}
        result = apps.start(grid, 4, **settings)
        grid.close()
        assert [client.wait(streams.PATIENCE_S) for client in clients] == [0, 0, -9]
    assert [(row["round"], row["client"]) for row in rows(tmp_path, outcome="failed")] == [
        ("3", "site2")
    ]
    parts = climbed(2 * STEPS), climbed(2 * STEPS, sites=2)
    model = from_record(result.arrays)
    # The round's first exchange counted on the site that died.
    assert_close(model, {name: parts[0][name] + parts[1][name] for name in model}, 0.05)
    total = sum(array.sum(dtype=float) for array in model.values())
    assert result.evaluate_metrics_clientapp[4]["total"] == pytest.approx(total, 1e-9)
