"""A `TimedGrid` around the grid that Flower hands a `ServerApp`.

A SuperNode polls for its task, downloads it, starts a process for it, and uploads the reply.
This grid watches the SuperLink to time the two transfers alone; `hybridflow_mod` times the app.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import TypeAdapter

from flcommon import envelope, flower_internals
from flserver.errors import RunError
from flserver.grids.base import Site, Timing
from flserver.grids.mailbox import MailboxGrid
from sdn_protocol.messages import Address

log = logging.getLogger(__name__)

POLL_S = 0.1
NODE_POLL_S = 1.0
#: Polling cannot tell the length of a shorter transfer, which counts as 0.
RESOLUTION_S = 0.5
#: A greeting expires after this long, and a failed one is sent again after a tenth of it.
GREETING_S = 300.0
#: The run fails once the SuperLink has answered only with errors for this long.
OUTAGE_S = 60.0

_ADDRESS = TypeAdapter[str](Address)


@dataclass(eq=False)
class _Node:
    name: str
    #: Changes when the SuperNode restarts, and so forgets its task.
    activated: str
    #: None until the node has answered its latest greeting.
    address: str | None = None
    greet_s: float = 0.0
    #: Mods see only the types that the app handles. None: that of its next task is to be used.
    greeting_type: str | None = MessageType.TRAIN
    #: When its last upload ended, which sets the phase of its polls.
    idle_s: float = 0.0


@dataclass(eq=False)
class _Task:
    """A task or a greeting that the SuperLink holds."""

    message: Message
    node: _Node
    pushed_s: float
    greeting: bool
    check_s: float = 0.0
    downloaded_s: float | None = None


def download_s(idle_s: float, pushed_s: float, downloaded_s: float) -> float:
    """A download's time from the node's first poll after the push, given when it last polled."""
    polls = math.ceil((pushed_s - idle_s) / flower_internals.SUPERNODE_POLL_S)
    return downloaded_s - (idle_s + max(polls, 0) * flower_internals.SUPERNODE_POLL_S)


def _resolved(seconds: float) -> float | None:
    """A time well below zero shows that the node polled at another moment than was thought."""
    if abs(seconds) < RESOLUTION_S:
        return 0.0
    return seconds if seconds > 0 else None


def _spawn(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


class SuperLinkGrid(MailboxGrid):
    """Makes Flower's grid non-blocking and timed, until `close`.

    A node is listed once it has answered a greeting, which takes `hybridflow_mod`. Its name is
    the one it was registered with, or else its node id. Its address is the one from which it
    reaches `server_address`, and empty without one. If its app has no default train function, the
    address is empty until its first task.
    """

    def __init__(self, grid: Grid, server_address: str = "") -> None:
        super().__init__()
        self.set_run(grid.run)
        self._grid = grid
        self._runtime = flower_internals.Runtime.of(grid, POLL_S)
        self._server_address = server_address
        self._nodes: dict[int, _Node] = {}
        #: By Flower's message id, which is known only after the push.
        self._tasks: dict[str, _Task] = {}
        self._uploading: set[_Task] = set()
        self._outbox: SimpleQueue[tuple[Message, RecordDict, bool] | None] = SimpleQueue()
        self._flattened: tuple[ArrayRecord, ArrayRecord] | None = None
        self._failure: Exception | None = None
        self._closed = threading.Event()
        _spawn(self._push_all)
        _spawn(self._poll)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the threads. Flower's grid stays usable."""
        self._closed.set()
        self._outbox.put(None)
        if self._runtime:
            self._runtime.close()

    def wait(self, timeout_s: float) -> None:
        super().wait(timeout_s)
        if self._failure:
            raise RunError(f"lost the SuperLink: {self._failure!r}") from self._failure

    def sites(self) -> dict[int, Site]:
        with self._lock:
            return {
                node_id: Site(node.name, node.address)
                for node_id, node in self._nodes.items()
                if node.address is not None
            }

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        task_ids = []
        for message in messages:
            task_id = flower_internals.stamp(message)
            with self._lock:
                self._awaited[task_id] = message.metadata.dst_node_id
                node = self._nodes.get(message.metadata.dst_node_id)
                if node and node.greeting_type is None:
                    node.greeting_type = message.metadata.message_type
                    self._push_greeting(message.metadata.dst_node_id, node.greeting_type)
            content = envelope.pack(message.content, self._flatten)
            self._outbox.put((flower_internals.with_content(message, RecordDict()), content, False))
            task_ids.append(task_id)
        return task_ids

    def abandon(self, message_id: str) -> None:
        """A node works in order, so it is free again when it answers a new greeting."""
        with self._lock:
            if node := self._nodes.get(self._awaited.get(message_id, 0)):
                node.address, node.greet_s = None, 0.0
            super().abandon(message_id)

    def _flatten(self, record: ArrayRecord) -> ArrayRecord:
        """Tasks with the same model share one flat copy, which the SuperLink also stores once."""
        if self._flattened is None or dict(self._flattened[0]) != dict(record):
            self._flattened = (ArrayRecord(dict(record)), envelope.flatten(record))
        return self._flattened[1]

    def _push_all(self) -> None:
        while (item := self._outbox.get()) and not self._closed.is_set():
            self._push(*item)

    def _push(self, task: Message, content: RecordDict, greeting: bool) -> None:
        about = task.metadata
        message = Message(
            content, about.dst_node_id, about.message_type, ttl=about.ttl, group_id=about.group_id
        )
        node = self._nodes.get(about.dst_node_id)
        try:
            flower_id = next(iter(self._grid.push_messages([message])), "") if node else ""
        except Exception as error:
            log.warning("could not push a task to the SuperLink: %r", error)
            flower_id = ""
        with self._lock:
            if node and flower_id and node is self._nodes.get(about.dst_node_id):
                self._tasks[flower_id] = _Task(task, node, self.now(), greeting)
            elif node and greeting:
                node.greet_s = self.now() + GREETING_S / 10
            else:
                self._deliver(
                    flower_internals.lost_reply(task, "the SuperLink did not take the task")
                )

    def _poll(self) -> None:
        answered_s = self.now() - NODE_POLL_S
        while not self._closed.wait(POLL_S):
            try:
                if self.now() >= answered_s + NODE_POLL_S:
                    self._refresh_nodes()
                    answered_s = self.now()
                self._watch_tasks()
            except Exception as error:
                log.warning("could not poll the SuperLink: %r", error)
                if self.now() - answered_s > OUTAGE_S:
                    self._failure = error
                    self._news.set()
                    return
                self._closed.wait(NODE_POLL_S)

    def _watch_tasks(self) -> None:
        with self._lock:
            tasks = dict(self._tasks)
        if tasks:
            self._watch_downloads(tasks)
            self._watch_uploads(tasks)

    def _refresh_nodes(self) -> None:
        online = {info.node_id: info for info in self._grid.get_nodes()}
        with self._lock:
            for node_id, node in list(self._nodes.items()):
                if node_id not in online or online[node_id].last_activated_at != node.activated:
                    self._remove(node_id)
            for node_id, info in online.items():
                if node_id not in self._nodes:
                    name = (info.name or "")[:64]
                    if not name or any(node.name == name for node in self._nodes.values()):
                        name = str(node_id)
                    self._nodes[node_id] = _Node(name, info.last_activated_at)
                self._greet(node_id, self._nodes[node_id])

    def _remove(self, node_id: int) -> None:
        node = self._nodes.pop(node_id)
        log.warning("%s left the SuperLink", node.name)
        # Its tasks are still asked about, since that is what makes the SuperLink delete them.
        for task in (*self._tasks.values(), *self._uploading):
            if task.node is node:
                self._deliver(flower_internals.lost_reply(task.message, "its SuperNode left"))
        self._news.set()

    def _greet(self, node_id: int, node: _Node) -> None:
        if node.address is None and self.now() >= node.greet_s:
            node.greet_s = math.inf
            self._push_greeting(node_id, node.greeting_type or MessageType.TRAIN)

    def _push_greeting(self, node_id: int, message_type: str) -> None:
        """Ask the mod for the node's address."""
        content = RecordDict({envelope.ENVELOPE: ConfigRecord({"server": self._server_address})})
        greeting = Message(RecordDict(), node_id, message_type, ttl=GREETING_S)
        self._outbox.put((greeting, content, True))

    def _watch_downloads(self, tasks: dict[str, _Task]) -> None:
        for flower_id, task in tasks.items():
            if self._runtime and not task.greeting and self.now() >= task.check_s:
                # Long downloads are asked about less often, at a cost of 2% of their time.
                task.check_s = self.now() + (self.now() - task.pushed_s) / 50
                if self._runtime.downloaded(flower_id):
                    task.downloaded_s, task.check_s = self.now(), math.inf

    def _uploads(self, flower_ids: list[str]) -> dict[str, Callable[[], Message]]:
        """By task: a function that waits for the reply, if that has begun to arrive."""
        try:
            if self._runtime:
                return self._runtime.uploads(flower_ids)
            replies = self._grid.pull_messages(flower_ids)
            return {r.metadata.reply_to_message_id: partial(copy, r) for r in replies}
        except Exception as error:
            # One task that has expired, or whose node is unregistered, fails the whole request.
            if len(flower_ids) > 1:
                return {k: v for one in flower_ids for k, v in self._uploads([one]).items()}
            failure: Future[Message] = Future()
            failure.set_exception(LookupError(f"the SuperLink has lost the task: {error!r}"))
            return {flower_ids[0]: failure.result}

    def _watch_uploads(self, tasks: dict[str, _Task]) -> None:
        for flower_id, fetch in self._uploads(list(tasks)).items():
            with self._lock:
                if task := self._tasks.pop(flower_id, None):
                    self._uploading.add(task)
            if task:
                _spawn(partial(self._receive, task, fetch, self.now()))

    def _receive(self, task: _Task, fetch: Callable[[], Message], started_s: float) -> None:
        """Wait for one upload. Whatever a node sends costs only its own task."""
        try:
            reply = fetch()
            ended_s = self.now()
            if reply.has_error():
                raise ValueError(reply.error.reason)
            if task.greeting:
                self._admit(task.node, reply.content)
            else:
                timing = self._time(task, reply.content, started_s, ended_s)
                self._deliver(
                    flower_internals.reply_to(task.message, envelope.unpack(reply.content)), timing
                )
        except Exception as error:
            ended_s = self.now()
            self._fail(task, error)
        task.node.idle_s = ended_s
        with self._lock:
            self._uploading.discard(task)

    def _time(self, task: _Task, content: RecordDict, started_s: float, ended_s: float) -> Timing:
        claimed_s = content.config_records[envelope.ENVELOPE]["compute-s"]
        if not (isinstance(claimed_s, float) and claimed_s >= 0):
            raise ValueError("its compute time is not a time")
        compute_s = min(claimed_s, ended_s - task.pushed_s)
        if task.downloaded_s is None:
            return Timing(None, compute_s, None)
        s2c_s = download_s(task.node.idle_s, task.pushed_s, task.downloaded_s)
        return Timing(_resolved(s2c_s), compute_s, _resolved(ended_s - started_s))

    def _admit(self, node: _Node, content: RecordDict) -> None:
        address = str(content.config_records[envelope.ENVELOPE]["address"])
        with self._lock:
            node.address = _ADDRESS.validate_python(address) if self._server_address else ""
        log.info("%s joined%s", node.name, node.address and f" from {node.address}")
        self._news.set()

    def _fail(self, task: _Task, error: Exception) -> None:
        if not task.greeting:
            self._deliver(flower_internals.failed_reply(task.message, str(error)))
            return
        if flower_internals.lacks_handler(str(error)):
            with self._lock:
                task.node.greeting_type, task.node.address = None, task.node.address or ""
            self._news.set()
            return
        with self._lock:
            task.node.greet_s = self.now() + GREETING_S / 10
            present = task.node in self._nodes.values()
        if present and not self._closed.is_set():
            log.warning(
                "%s did not answer its greeting; is hybridflow_mod first in its mods? %.500r",
                task.node.name,
                error,
            )
