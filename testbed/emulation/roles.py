"""What the server's process and each client's process do on their hosts."""

import gc
import json
import logging
import os
from contextlib import closing
from functools import partial
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flclient import stream
from flclient.workloads.workload import Workload
from flcommon import padding
from flserver.grids.stream import StreamGrid
from flserver.results import checkpoint
from hybridflow_utils.files import write_atomic
from mininet_topos.events import absent
from mininet_topos.sandbox import wait_for
from mininet_topos.topology import Layout
from sdn_protocol.client import ZmqController
from testbed.churn import without_waiting
from testbed.config import Experiment
from testbed.emulation.job import (
    CONNECTED,
    CONTROLLER_ENDPOINT,
    DONE,
    FACTS,
    GO,
    OVERRUNS,
    EmulationJob,
)
from testbed.serve import serve

PORT = 9092
START_S = 600.0


class Roles:
    """Holds the workload that all the processes inherit."""

    def __init__(self, job: EmulationJob, config: Experiment, layout: Layout) -> None:
        self._job, self._config, self._layout = job, config, layout
        self._address = f"{layout.server.ip}:{PORT}"
        self._workload = Workload(
            config.data, config.model, config.client, len(layout.clients), config.seed
        )
        self._start_s = checkpoint.elapsed_s(job.out) if job.resume else 0.0
        self._offline = absent(layout.churn, self._start_s)
        self._workload.own_codecs = config.training.own_codecs()
        padding.set_ratio(self._workload.wire_scale)
        gc.freeze()  # Or each fork's collector would touch, and so copy, every object's page.

    def server(self, resume: bool) -> None:
        """Gather the clients, wait for the network, and train."""
        job, workload = self._job, self._workload
        # No one but this run's hosts can reach the sandbox, so the stream needs no keys.
        with (
            StreamGrid(self._address, insecure=True) as grid,
            closing(ZmqController(CONTROLLER_ENDPOINT)) as controller,
        ):
            if not GO.exists():
                everyone = len(self._layout.clients) - len(self._offline)
                patience_s = self._config.training.client_wait_s
                wait_for(lambda: len(grid.sites()) == everyone, "the clients to join", patience_s)
                write_atomic(CONNECTED, str(self._start_s))
                wait_for(GO.exists, "the network", START_S, every_s=0.01)
            serve(
                without_waiting(self._config, self._layout, self._start_s),
                workload,
                grid,
                controller,
                self._layout.server.ip,
                job.out,
                resume,
                self._facts,
                job.quiet,
            )
            DONE.touch()

    def _facts(self) -> dict[str, Any]:
        clients = self._layout.clients
        return json.loads(FACTS.read_bytes()) | {
            "slow_clients": [clients[index].name for index in sorted(self._workload.slow)],
            "stated_compute_s": self._config.client.compute_s,
            "tasks_overran": OVERRUNS.stat().st_size if OVERRUNS.exists() else 0,
        }

    def client(self, name: str) -> None:
        """Answer the server's tasks until it says goodbye."""
        if name in self._offline and not GO.exists():
            return
        with self._job.log(name).open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        logging.basicConfig(
            level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True
        )
        names = [host.name for host in self._layout.clients]
        node_config = self._workload.node_config(names.index(name))
        stated = self._config.client
        app = self._workload.client_app(
            paced=stated.compute_s is not None or stated.step_s is not None
        )
        counted = partial(_count_overruns, app)
        relay = f"{self._layout.clients[names.index(name)].ip}:{PORT}"
        stream.serve(counted, self._address, name, node_config, insecure=True, relay=relay)


def _count_overruns(app: ClientApp, task: Message, context: Context) -> Message:
    reply = app(task, context)
    records = reply.content.metric_records.values() if reply.has_content() else ()
    if any(record.get("overran") for record in records):
        with OVERRUNS.open("ab") as tally:
            tally.write(b".")
    return reply
