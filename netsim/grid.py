"""A Flower grid on a virtual clock: real training, simulated transfers and compute time."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import joblib
import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict

from flclient.workloads.app import task_config
from flclient.workloads.workload import Workload
from flcommon import flower_internals
from flcommon.codecs.header import asks_for_held_update, is_coded
from flcommon.records import array_bytes, from_array
from flcommon.relay import patience_s
from flcommon.summand import SUMMAND
from flcommon.sync import DECLARED, Declaration
from flcommon.trees import prune
from flserver.grids.base import PIPELINED, Route, Site, Sum, TimedGrid, Timing
from mininet_topos.events import ClientChange, Timeline
from netsim.site import Answer, SimulatedSite
from netsim.workers import Workers
from sdn_protocol.messages import Tree

if TYPE_CHECKING:
    from netsim.network import SimNetwork

_FIRST_NODE_ID = 2  # Flower's server is node 1.
#: The server's step in an exchange costs as much as taking this many uploads.
_STEP_UPLOADS = 8
_SHARED, _SUM = "/shared", "sum"  # in the keys of transfers on trees


@dataclass
class _Client:
    site: Site
    partition: int
    #: Counts the times that it was stopped.
    life: int = 0
    running: bool = True
    reachable: bool = True
    #: Its tasks in order, from the download to the end of the upload.
    queue: deque["_Task"] = field(default_factory=deque)
    #: The last that it kept back from a reply, with the id of that task.
    summand: tuple[str, np.ndarray] | None = None
    #: When its last transfer ended, in each direction.
    used_s: dict[str, float] = field(default_factory=lambda: {"s2c": -math.inf, "c2s": -math.inf})


@dataclass
class _Task:
    client: _Client
    message: Message
    result: Callable[[], Answer] = field(init=False)
    #: When each phase that it has reached began and ended: download, compute, upload.
    times_s: list[float] = field(default_factory=list)
    abandoned: bool = False
    #: The record that comes down the trees, and the transfers of its download that are under way.
    shared: ArrayRecord | None = None
    missing: set[str] = field(default_factory=set)

    @property
    def pipelined(self) -> bool:
        return PIPELINED in self.message.content and not self.shared


class VirtualGrid(TimedGrid):
    """Hosts `workload`'s app at each of `sites`, the first with partition 0, across `network`.

    Training starts when a task does, and is waited for when the clock reaches its stated end.
    `churn` stops and starts clients, which lose their state; `outages` only break their connection.
    """

    virtual = pipelines = True

    def __init__(
        self,
        network: "SimNetwork",
        sites: Sequence[Site],
        workload: Workload,
        churn: Sequence[ClientChange] = (),
        outages: Sequence[ClientChange] = (),
    ) -> None:
        flower_internals.claim_identity()
        self._network, network.spend = network, self._spend
        self._workload = workload
        self._clients = {_FIRST_NODE_ID + n: _Client(site, n) for n, site in enumerate(sites)}
        self._ids = (f"{number:09d}" for number in itertools.count())
        self._tasks: dict[str, _Task] = {}
        self._computing: list[tuple[float, str]] = []  # A heap of end times and message ids.
        self._replies: dict[str, Message] = {}
        self._timings: dict[str, Timing] = {}
        self._summands_due: set[str] = set()  # transfers that `add_up` waits for
        self._relay_faults = 0
        self._churn, self._outages = Timeline(churn), Timeline(outages)
        self._follow_events()
        self._news = False
        workers = min(workload.config.workers or joblib.cpu_count(), len(sites))
        if workload.device.type != "cpu":  # A GPU is driven from one process.
            workers = 1
        self._workers = Workers(self._site, workers)

    def _site(self, partition: int) -> SimulatedSite:
        app, config = self._workload.client_app(paced=False), self._workload.node_config(partition)
        context = Context(0, _FIRST_NODE_ID + partition, config, RecordDict(), {})
        return SimulatedSite(app, app.pace, context)

    def close(self) -> None:
        self._workers.close()

    def now(self) -> float:
        return self._network.now

    def sites(self) -> dict[int, Site]:
        return {
            node: client.site
            for node, client in self._clients.items()
            if client.running and client.reachable
            if not any(task.abandoned and not task.pipelined for task in client.queue)
        }

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def push_relayed(
        self, messages: Sequence[Message], shared: ArrayRecord, route: Route
    ) -> list[str]:
        ids, keys = [], {}
        for message in messages:
            client = self._clients.get(message.metadata.dst_node_id)
            name = client.site.name if client else ""
            has_it = any(record is shared for record in message.content.values())
            ids.append(
                self._push(message, shared if has_it and name in route.trees[0].parents else None)
            )
            if (task := self._tasks.get(ids[-1])) and task.shared:
                keys[name] = _id(task) + _SHARED
        if keys:
            size = self._on_wire(array_bytes(shared))
            self._network.send_down(keys, _trees(route, keys), size, patience_s(route.expected_s))
        return ids

    def add_up(
        self, message_ids: Sequence[str], like: np.ndarray, route: Route | None, timeout_s: float
    ) -> Sum:
        def holders() -> dict[str, _Client]:
            there = (client for client in self._clients.values() if client.reachable)
            return {c.summand[0]: c for c in there if c.summand and c.summand[0] in message_ids}

        def carry(keys: Iterable[str], seconds: float, goes_on: Callable[[], bool]) -> set[str]:
            """Wait for these transfers, and give up and return those that do not end."""
            self._summands_due, until_s = set(keys), self.now() + seconds
            while self._summands_due and goes_on() and self._step(until_s):
                pass
            for key in self._summands_due:
                self._network.cancel(key)
            return self._summands_due

        added, size, relayed = holders(), self._on_wire(like.nbytes), False
        if route and added:
            names = {client.site.name for client in added.values()}
            self._network.send_up(_SUM, _trees(route, names), size)
            relayed = not carry(
                [_SUM], patience_s(route.expected_s), lambda: len(holders()) == len(added)
            )
            self._relay_faults += not relayed
        if not relayed:
            added = holders()
            for key, client in added.items():
                self._network.send(key, client.site.name, "c2s", size)
            late = carry(added, timeout_s, lambda: not self._summands_due.isdisjoint(holders()))
            added = {key: c for key, c in holders().items() if key in added.keys() - late}
        total = np.zeros_like(like)
        for client in added.values():
            total += client.summand[1] if client.summand else 0
        return Sum(total, frozenset(added), relayed)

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

    def wire_bytes(self, size_bytes: int) -> int:
        return round(size_bytes * self._workload.wire_scale)

    def charge_codec(self, model_bytes: int) -> None:
        self._spend(self._codec_s(model_bytes))

    def charge_merge(self, model_bytes: int) -> None:
        self._spend(
            model_bytes * self._workload.wire_scale / (self._workload.config.merge_mb_per_s * 1e6)
        )

    def charge_exchange(self, weights: int, uploads: int) -> None:
        self._spend(self._exchange_s(weights * (uploads + _STEP_UPLOADS)))

    def _exchange_s(self, weights: int) -> float:
        config = self._workload.config
        return self.wire_bytes(4 * weights) / (config.cores * config.exchange_mb_per_s * 1e6)

    def _spend(self, seconds: float) -> None:
        """Let the network and the clients go on while the server works."""
        until_s = self.now() + seconds
        while self._step(until_s):
            pass

    def _push(self, message: Message, shared: ArrayRecord | None = None) -> str:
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
        if shared:
            task.shared, task.missing = shared, {message_id + _SHARED}
        client.queue.append(task)
        self._advance(client)
        return message_id

    def _step(self, until_s: float) -> bool:
        """Run to the next event or to `until_s`; return whether there may be more before it."""
        stop_s = min(until_s, self._churn.next_s, self._outages.next_s)
        arrived = self._network.advance(
            min(stop_s, self._computing[0][0]) if self._computing else stop_s
        )
        self.fallbacks = self._relay_faults + self._network.fallbacks
        for key in map(str, arrived):
            if key in self._summands_due:
                self._summands_due.remove(key)
                continue
            task = self._tasks[key.removesuffix(_SHARED)]
            task.missing.discard(key)
            if task.times_s and not task.missing:
                self._end_phase(task)
        while self._computing and self._computing[0][0] <= self.now():
            self._end_phase(self._tasks[heapq.heappop(self._computing)[1]])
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
                client.life, client.summand = client.life + 1, None

    def _lose(self, task: _Task) -> None:
        del self._tasks[_id(task)]
        for key in sorted({_id(task), *task.missing}):
            self._network.cancel(key)
        self._computing = sorted(entry for entry in self._computing if entry[1] != _id(task))
        if not task.abandoned:
            lost = flower_internals.lost_reply(task.message, "the client went offline")
            self._replies[_id(task)] = lost

    def _end_phase(self, task: _Task) -> None:
        task.times_s.append(self.now())
        if len(task.times_s) != 4:
            task.client.used_s["s2c" if len(task.times_s) == 2 else "c2s"] = self.now()
        if len(task.times_s) == 6:
            self._finish(task)
        self._advance(task.client)

    def _advance(self, client: _Client) -> None:
        """Begin each phase that the task before has ended. Only pipelined tasks overlap."""
        ahead = 6
        for task in list(client.queue):
            if task is not client.queue[0] and not (task.pipelined and client.queue[0].pipelined):
                return
            while (done := len(task.times_s)) % 2 == 0 and done + 2 <= ahead:
                task.times_s.append(self.now())
                (self._download, self._compute, self._upload)[done // 2](task)
            ahead = done

    def _download(self, task: _Task) -> None:
        message, client = task.message, task.client
        size = _array_bytes(message) - (array_bytes(task.shared) if task.shared else 0)
        if size or not task.shared:
            task.missing.add(_id(task))
            self._send(task, "s2c", size)
        # The app gets a message of its own, as the codec replaces the content of what it decodes.
        own = flower_internals.with_content(message, message.content.copy())
        task.result = self._workers.submit(client.partition, client.life, own)
        if not task.missing:
            task.times_s.append(self.now())

    def _compute(self, task: _Task) -> None:
        workload = self._workload
        if asks_for_held_update(task.message):
            seconds = self._codec_s(workload.model_bytes)
        elif workload.timed_by_reply or PIPELINED in task.message.content:
            _, seconds, coded = task.result()
            seconds += self._exchange_s(coded)
        else:  # Others may train meanwhile.
            seconds = workload.compute_s(task.client.partition, task_config(task.message))
        if is_coded(task.message) and not self._keeps_its_change(task):
            seconds += 2 * self._codec_s(workload.model_bytes)
        heapq.heappush(self._computing, (self.now() + seconds, _id(task)))

    def _keeps_its_change(self, task: _Task) -> bool:
        """Whether the site took the model whole, and its reply leaves the trained arrays out."""
        if DECLARED not in task.message.content or not self._workload.timed_by_reply:
            return False
        reply = task.result().reply
        said = reply.has_content() and Declaration.pop(reply.content.copy(), DECLARED)
        return bool(said and said.kept)

    def _upload(self, task: _Task) -> None:
        reply = task.result().reply
        if reply.has_content() and SUMMAND in reply.content:
            task.client.summand = (
                _id(task),
                from_array(reply.content.array_records[SUMMAND][SUMMAND]),
            )
            del reply.content[SUMMAND]
        self._send(task, "c2s", _array_bytes(reply))

    def _send(self, task: _Task, direction: str, size_bytes: int) -> None:
        """Only turns follow each other so closely that TCP keeps its window."""
        client = task.client
        unused_s = self.now() - client.used_s[direction] if task.pipelined else math.inf
        size = self._on_wire(size_bytes)
        self._network.send(_id(task), client.site.name, direction, size, unused_s)

    def _finish(self, task: _Task) -> None:
        del self._tasks[_id(task)]
        self._news = True
        if not task.abandoned:
            reply = self._replies[_id(task)] = task.result().reply
            if reply.has_content():
                self._timings[_id(task)] = Timing(*np.diff(task.times_s)[::2].tolist())
        task.client.queue.popleft()

    def _on_wire(self, size_bytes: int) -> int:
        return max(1, self.wire_bytes(size_bytes))

    def _codec_s(self, model_bytes: int) -> float:
        return (
            model_bytes * self._workload.wire_scale / (self._workload.config.codec_mb_per_s * 1e6)
        )


def _array_bytes(message: Message) -> int:
    return array_bytes(*message.content.array_records.values()) if message.has_content() else 0


def _trees(route: Route, members: Collection[str]) -> list[Tree]:
    return [Tree(share=t.share, parents=prune(t.parents, members, members)) for t in route.trees]


def _id(task: _Task) -> str:
    return task.message.metadata.message_id
