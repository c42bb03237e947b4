import contextlib
import multiprocessing
import os
import subprocess
import sys

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg

from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.workload import Workload
from flcommon.codecs import changes
from flcommon.codecs.header import HEADER, Header
from flcommon.records import from_record
from flserver.errors import RunError
from flserver.grids.base import Site, Timing
from netsim.grid import VirtualGrid
from tests.support import own_app


class PrivateLines:
    """A network in which each transfer has its own line: 1 MB/s down and half that up."""

    def __init__(self):
        self.now, self.fallbacks = 0.0, 0
        self.ends = {}

    def send(self, key, client, direction, nbytes, unused_s=None):
        self.ends[key] = self.now + nbytes / {"s2c": 1e6, "c2s": 5e5}[direction]

    def advance(self, until_s):
        self.now = min([until_s, *self.ends.values()])
        done = [key for key, end in self.ends.items() if end <= self.now]
        self.ends = {key: end for key, end in self.ends.items() if key not in done}
        return done


def open_grid(workers=1, **client):
    """Two clients whose model is 2 MB on the wire. Unless set, they compute for 0.5 and 1 s."""
    config = ClientConfig(**own_app.SETTINGS, workers=workers, codec_mb_per_s=4, **client)
    workload = Workload(DataConfig(), ModelConfig(wire_bytes=2_000_000), config, 2, seed=1)
    sites = [Site("a", "10.0.0.2"), Site("b", "10.0.0.3")]
    return contextlib.closing(VirtualGrid(PrivateLines(), sites, workload))


def task(node, **config):
    content = RecordDict({"arrays": own_app.initial_arrays(), "config": ConfigRecord(config)})
    return Message(content, node, "train")


def test_each_reply_arrives_after_its_three_phases():
    with open_grid() as grid:
        ids = grid.push_messages(task(node) for node in grid.sites())
        grid.wait(6)
        assert grid.now() == 6 and not grid.pull_messages(ids)
        for message_id, compute_s in zip(ids, (0.5, 1), strict=True):
            grid.wait(100)
            (reply,) = grid.pull_messages(ids)
            assert (grid.now(), reply.metadata.reply_to_message_id) == (6 + compute_s, message_id)
            assert grid.timing(message_id) == Timing(2, compute_s, 4)


def test_a_coded_task_pays_for_two_codings_and_uploads_fewer_bytes():
    with open_grid(compute_s=3) as grid:
        message = task(2)
        checksum = changes.checksum(from_record(message.content["arrays"]))
        header = Header("arrays", True, checksum, "int8", "int8", False, False, True, [])
        message.content[HEADER] = header.record()
        (reply,) = grid.send_and_receive([message])
        timing = grid.timing(reply.metadata.reply_to_message_id)
    assert (timing.s2c_s, timing.compute_s) == (2, 3 + 2 * 0.5)
    assert 1 <= timing.c2s_s < 1.2


def test_the_network_goes_on_while_the_server_codes():
    with open_grid() as grid:
        ids = grid.push_messages([task(2)])
        grid.charge_codec(model_bytes=20 * 10_000)
        grid.wait(100)
        assert grid.now() == 10 and len(grid.pull_messages(ids)) == 1
        assert grid.timing(ids[0]) == Timing(2, 0.5, 4)


def test_a_client_with_an_abandoned_task_is_away_until_it_ends():
    with open_grid() as grid:
        ids = grid.push_messages([task(2)])
        grid.abandon(ids[0])
        assert list(grid.sites()) == [3]
        grid.wait(100)
        assert (grid.now(), list(grid.sites()), grid.pull_messages(ids)) == (6.5, [2, 3], [])


def test_a_failing_app_and_an_unknown_node_give_error_replies():
    with open_grid() as grid:
        replies = grid.send_and_receive([task(2, fail=True), task(99)])
        reasons = sorted(reply.error.reason for reply in replies)
        assert reasons == ["RuntimeError: out of coffee", "no such node"]
        assert grid.send_and_receive([task(2)])[0].has_content()


def test_a_task_is_what_it_was_when_pushed():
    with open_grid() as grid:
        message = task(2)
        ids = grid.push_messages([message])
        message.content["config"]["fail"] = True
        grid.wait(100)
        assert grid.pull_messages(ids)[0].has_content()


def test_state_and_random_draws_are_the_same_on_any_number_of_workers():
    def run(workers):
        with open_grid(workers) as grid:
            replies = grid.send_and_receive(task(n, task=t) for t in range(3) for n in (2, 3))
            metrics = [reply.content["metrics"] for reply in replies]
            return [(m["calls"], m["draw"]) for m in metrics], {m["pid"] for m in metrics}

    (alone, own_pid), (pooled, pids) = run(1), run(2)
    assert alone == pooled
    assert [calls for calls, _ in alone] == [1, 1, 2, 2, 3, 3]
    assert len({draw for _, draw in alone}) == 6
    assert own_pid == {os.getpid()} and not own_pid & pids
    assert not pids & {child.pid for child in multiprocessing.active_children()}


def test_a_dead_worker_is_a_clear_error():
    with open_grid(workers=2) as grid, pytest.raises(RunError, match=r"client\.workers"):
        grid.send_and_receive([task(2, die=True)])


def test_workers_end_when_their_parent_is_killed():
    code = (
        "import os, signal; from netsim.workers import Workers;"
        "pool = Workers(None, 2); print('forked', flush=True); os.kill(os.getpid(), signal.SIGKILL)"
    )
    # The output pipe closes only when every process that inherited it has ended.
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, timeout=120)
    assert (done.returncode, done.stdout) == (-9, b"forked\n")


def test_a_stock_strategy_runs_on_the_grid():
    with open_grid() as grid:
        result = FedAvg(fraction_evaluate=0).start(grid, own_app.initial_arrays(), num_rounds=3)
        assert grid.now() == 3 * 7
    assert result.arrays.to_numpy_ndarrays()[0] == pytest.approx(3)
