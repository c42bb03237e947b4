"""An app's own child processes, in a site that handles SIGTERM."""

import subprocess
import sys
from pathlib import Path

import pytest

from flserver.grids.stream import StreamGrid
from tests.support import streams

APP = """
import multiprocessing, os, signal, sys
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()
# As when `Pool.terminate` reaches a worker that is still starting.
os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))

@app.train()
def train(message, context):
    worker = multiprocessing.get_context("fork").Process(target=int)
    worker.start()
    worker.join()
    metrics = MetricRecord({"exit": worker.exitcode})
    return Message(RecordDict({"worker": metrics}), reply_to=message)
"""
SERVE = "from flclient.stream import serve; serve(app, sys.argv[1], 'a', {})"
COMMAND = """
sys.argv[1:] = ["client", "__main__:app", "--name", "a", "--server", sys.argv[1]]
from testbed.cli import main; main()
"""


@pytest.mark.parametrize("start", [SERVE, COMMAND], ids=["serve", "command"])
def test_sigterm_ends_a_worker_that_has_just_been_forked_and_the_site_says_goodbye(start):
    with StreamGrid("127.0.0.1:0", silence_s=3600) as grid:
        command = [sys.executable, "-c", APP + start, grid.address]
        site = subprocess.Popen(command, cwd=Path(__file__).parents[2])
        try:
            reply = streams.exchange(grid, streams.task(streams.node_of(grid, "a")))
            assert reply.content["worker"]["exit"] == -15
            site.terminate()
            streams.until(lambda: not grid.sites(), "the goodbye")
        finally:
            site.kill()
            site.wait()
