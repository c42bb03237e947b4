"""A Flower grid on a virtual clock: real training, simulated transfers and compute time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import joblib
from flwr.app import Context, Message, RecordDict

from flclient.workloads.app import task_config
from flclient.workloads.workload import Workload
from flcommon import flower_internals
from flcommon.codecs.header import is_coded
from flcommon.records import array_bytes
from flserver.grids.base import Site, TimedGrid, Timing
from mininet_topos.events import ClientChange, Timeline
from netsim.workers import Result, Workers

if TYPE_CHECKING:
    from netsim.network import SimNetwork

_FIRST_NODE_ID = 2  # Flower's server is node 1.


@dataclass
class _Client:
    site: Site
    partition: int
    context: Context
    running: bool = True
    reachable: bool = True
    #: Its tasks in order. It works on the first, from the download to the end of the upload.
    queue: deque["_Task"] = field(default_factory=deque)


@dataclass
class _Task:
    client: _Client
    message: Message
    result: Callable[[], Result] = field(init=False)
    #: When each phase that it has reached began: download, compute, upload.
    began_s: list[float] = field(default_factory=list)
    abandoned: bool = False


class VirtualGrid(TimedGrid):
    """Hosts `workload`'s app at each of `sites`, the first with partition 0, across `network`.

    Training starts when a task does, and is waited for when the clock reaches its stated end.
    `churn` stops and starts clients, which lose their state; `outages` only break their connection.
    """

    virtual = True

    def __init__(
        self,
        network: "SimNetwork",
        sites: Sequence[Site],
        workload: Workload,
        churn: Sequence[ClientChange] = (),
        outages: Sequence[ClientChange] = (),
    ) -> None:
        flower_internals.claim_identity()
        self.wire_scale = workload.wire_scale
        self._network = network
        self._workload = workload
        self._clients = {}
        for partition, site in enumerate(sites):
            node = _FIRST_NODE_ID + partition
            context = Context(0, node, workload.node_config(partition), RecordDict(), {})
            self._clients[node] = _Client(site, partition, context)
        self._ids = (f"{number:09d}" for number in itertools.count())
        self._tasks: dict[str, _Task] = {}
        self._computing: list[tuple[float, str]] = []  # A heap of end times and message ids.
        self._replies: dict[str, Message] = {}
        self._timings: dict[str, Timing] = {}
        self._churn, self._outages = Timeline(churn), Timeline(outages)
        self._follow_events()
        self._news = False
        workers = min(workload.config.workers or joblib.cpu_count(), len(sites))
        if workload.device.type != "cpu":  # A GPU is driven from one process.
            workers = 1
        self._workers = Workers(workload.client_app(paced=False), workers)

    def close(self) -> None:
        self._workers.close()

    def now(self) -> float:
        return self._network.now

    def sites(self) -> dict[int, Site]:
        return {
            node: client.site
            for node, client in self._clients.items()
            if client.running and client.reachable
            if not (client.queue and client.queue[0].abandoned)
        }

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted = set(message_ids)
        self._news = False
        return [self._replies.pop(key) for key in list(self._replies) if key in wanted]

    def timing(self, message_id: str) -> Timing:
        return self._timings.pop(message_id)

    def abandon(self, message_id: str) -> None:
        self._replies.pop(message_id, None)
        self._timings.pop(message_id, None)
        if message_id in self._tasks:
            self._tasks[message_id].abandoned = True

    def wait(self, timeout_s: float) -> None:
        until_s = self.now() + timeout_s
        while not self._news and self._step(until_s):
            pass
        self._news = False

    def charge_codec(self, model_bytes: int) -> None:
        self._spend(self._codec_s(model_bytes))

    def charge_merge(self, model_bytes: int) -> None:
        self._spend(model_bytes * self.wire_scale / (self._workload.config.merge_mb_per_s * 1e6))

    def _spend(self, seconds: float) -> None:
        """Let the network and the clients go on while the server works."""
        until_s = self.now() + seconds
        while self._step(until_s):
            pass

    def _push(self, message: Message) -> str:
        message_id = flower_internals.stamp(message, next(self._ids))
        client = self._clients.get(message.metadata.dst_node_id)
        if client is None or not (client.running and client.reachable):
            self._replies[message_id] = flower_internals.lost_reply(message, "no such node")
            self._news = True
            return message_id
        # Strategies share records between messages, and either side may change its own.
        content = RecordDict({name: record.copy() for name, record in message.content.items()})
        task = self._tasks[message_id] = _Task(
            client, flower_internals.with_content(message, content)
        )
        client.queue.append(task)
        if len(client.queue) == 1:
            self._download(task)
        return message_id

    def _step(self, until_s: float) -> bool:
        """Run to the next event or to `until_s`; return whether there may be more before it."""
        stop_s = min(until_s, self._churn.next_s, self._outages.next_s)
        arrived = self._network.advance(
            min(stop_s, self._computing[0][0]) if self._computing else stop_s
        )
        for key in arrived:
            task = self._tasks[str(key)]
            if len(task.began_s) == 1:
                self._compute(task)
            else:
                self._finish(task)
        while self._computing and self._computing[0][0] <= self.now():
            self._upload(self._tasks[heapq.heappop(self._computing)[1]])
        self._follow_events()
        return self.now() < until_s

    def _follow_events(self) -> None:
        running, reachable = self._churn.due(self.now()), self._outages.due(self.now())
        if not (running or reachable):
            return
        self._news = True
        for client in self._clients.values():
            client.running = running.get(client.site.name, client.running)
            client.reachable = reachable.get(client.site.name, client.reachable)
            while client.queue and not (client.running and client.reachable):
                self._lose(client.queue.popleft())
            if not client.running:
                node, config = client.context.node_id, client.context.node_config
                client.context = Context(0, node, config, RecordDict(), {})

    def _lose(self, task: _Task) -> None:
        del self._tasks[_id(task)]
        self._network.cancel(_id(task))
        self._computing = sorted(entry for entry in self._computing if entry[1] != _id(task))
        if not task.abandoned:
            lost = flower_internals.lost_reply(task.message, "the client went offline")
            self._replies[_id(task)] = lost

    def _download(self, task: _Task) -> None:
        task.began_s.append(self.now())
        message = task.message
        self._network.send(_id(task), task.client.site.name, "s2c", self._wire_bytes(message))
        # The app gets a message of its own, as the codec replaces the content of what it decodes.
        own = flower_internals.with_content(message, message.content.copy())
        task.result = self._workers.submit(own, task.client.context)

    def _compute(self, task: _Task) -> None:
        task.began_s.append(self.now())
        workload = self._workload
        reply = task.result()[0] if workload.timed_by_reply else None
        seconds = workload.compute_s(task.client.partition, task_config(task.message), reply)
        if is_coded(task.message):
            seconds += 2 * self._codec_s(workload.model_bytes)
        heapq.heappush(self._computing, (self.now() + seconds, _id(task)))

    def _upload(self, task: _Task) -> None:
        task.began_s.append(self.now())
        reply, task.client.context = task.result()
        self._network.send(_id(task), task.client.site.name, "c2s", self._wire_bytes(reply))

    def _finish(self, task: _Task) -> None:
        del self._tasks[_id(task)]
        self._news = True
        if not task.abandoned:
            reply = self._replies[_id(task)] = task.result()[0]
            if reply.has_content():
                download, compute, upload = task.began_s
                spans = compute - download, upload - compute, self.now() - upload
                self._timings[_id(task)] = Timing(*spans)
        task.client.queue.popleft()
        if task.client.queue:
            self._download(task.client.queue[0])

    def _wire_bytes(self, message: Message) -> int:
        records = message.content.array_records.values() if message.has_content() else []
        return max(1, round(array_bytes(*records) * self.wire_scale))

    def _codec_s(self, model_bytes: int) -> float:
        return model_bytes * self.wire_scale / (self._workload.config.codec_mb_per_s * 1e6)


def _id(task: _Task) -> str:
    return task.message.metadata.message_id
