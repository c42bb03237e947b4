"""A `TimedGrid` around the grid that Flower hands a `ServerApp`.

A SuperNode polls for its task, downloads it, starts a process for it, and uploads the reply.
This grid watches the SuperLink to time the two transfers alone; `hybridflow_mod` times the app.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterable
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
    """A task or a greeting, without its content."""

    message: Message
    node: _Node
    greeting: bool = False
    pushed_s: float = 0.0
    check_s: float = 0.0
    downloaded_s: float | None = None
    uploading: bool = False


def _resolved(seconds: float) -> float | None:
    """A time well below zero shows that the node polled at another moment than was thought."""
    if abs(seconds) < RESOLUTION_S:
        return 0.0
    return seconds if seconds > 0 else None


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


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
        self._outbox: SimpleQueue[tuple[_Task, RecordDict] | None] = SimpleQueue()
        self._flattened: tuple[ArrayRecord, ArrayRecord] | None = None
        self._failure: Exception | None = None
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
        return [self._queue(message) for message in messages]

    def _queue(self, message: Message) -> str:
        task_id, node_id = flower_internals.stamp(message), message.metadata.dst_node_id
        content = envelope.pack(message.content, self._flatten)
        with self._lock:
            self._awaited[task_id] = node_id
            if (node := self._nodes.get(node_id)) is None:
                self._lose(message, "the SuperLink has no such node")
                return task_id
            if node.greeting_type is None:
                node.greeting_type = message.metadata.message_type
                self._greet(node_id, node)
            task = _Task(flower_internals.with_content(message, RecordDict()), node)
            self._outbox.put((task, content))
        return task_id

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

    def _push(self, task: _Task, content: RecordDict) -> None:
        about = task.message.metadata
        message = Message(
            content, about.dst_node_id, about.message_type, ttl=about.ttl, group_id=about.group_id
        )
        try:
            flower_id = next(iter(self._grid.push_messages([message])), "")
        except Exception as error:
            log.warning("could not push a task to the SuperLink: %r", error)
            flower_id = ""
        with self._lock:
            if flower_id and task.node is self._nodes.get(about.dst_node_id):
                self._tasks[flower_id], task.pushed_s = task, self.now()
            elif task.greeting:
                task.node.greet_s = self.now() + GREETING_S / 10
            else:
                self._lose(task.message, "the SuperLink did not take the task")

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

    def _refresh_nodes(self) -> None:
        online = {info.node_id: info for info in self._grid.get_nodes()}
        with self._lock:
            for node_id, node in list(self._nodes.items()):
                if node_id not in online or online[node_id].last_activated_at != node.activated:
                    del self._nodes[node_id]
                    log.warning("%s left the SuperLink", node.name)
                    # Its tasks are still asked about, since that makes the SuperLink delete them.
                    for task in self._tasks.values():
                        if task.node is node:
                            self._lose(task.message, "its SuperNode left")
                    self._news.set()
            for node_id, info in online.items():
                if node_id not in self._nodes:
                    name = (info.name or "")[:64]
                    if not name or any(node.name == name for node in self._nodes.values()):
                        name = str(node_id)
                    self._nodes[node_id] = _Node(name, info.last_activated_at)
                node = self._nodes[node_id]
                if node.address is None and self.now() >= node.greet_s:
                    self._greet(node_id, node)

    def _greet(self, node_id: int, node: _Node) -> None:
        """Ask the mod for the node's address."""
        content = RecordDict({envelope.ENVELOPE: ConfigRecord({"server": self._server_address})})
        message_type = node.greeting_type or MessageType.TRAIN
        greeting = Message(RecordDict(), node_id, message_type, ttl=GREETING_S)
        node.greet_s = math.inf
        self._outbox.put((_Task(greeting, node, greeting=True), content))

    def _watch_tasks(self) -> None:
        with self._lock:
            tasks = {key: task for key, task in self._tasks.items() if not task.uploading}
        for flower_id, task in tasks.items():
            if self._runtime and not task.greeting and self.now() >= task.check_s:
                # Long downloads are asked about less often, at a cost of 2% of their time.
                task.check_s = self.now() + (self.now() - task.pushed_s) / 50
                if self._runtime.downloaded(flower_id):
                    task.downloaded_s, task.check_s = self.now(), math.inf
        for flower_id, fetch in (self._uploads(list(tasks)) if tasks else {}).items():
            tasks[flower_id].uploading = True
            _spawn(self._receive, flower_id, fetch, self.now())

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
            with self._lock:
                self._fail(self._tasks.pop(flower_ids[0]), f"the SuperLink lost a task: {error!r}")
            return {}

    def _receive(self, flower_id: str, fetch: Callable[[], Message], started_s: float) -> None:
        """Wait for one upload. Whatever a node sends costs only its own task."""
        task = self._tasks[flower_id]
        try:
            reply = fetch()
            polled_s, task.node.idle_s = task.node.idle_s, self.now()
            if reply.has_error():
                raise ValueError(reply.error.reason)
            if task.greeting:
                self._admit(task.node, reply.content)
            else:
                timing = self._time(task, reply.content, polled_s, started_s)
                content = envelope.unpack(reply.content)
                self._deliver(flower_internals.reply_to(task.message, content), timing)
        except Exception as error:
            self._fail(task, str(error))
        with self._lock:
            del self._tasks[flower_id]

    def _time(self, task: _Task, content: RecordDict, polled_s: float, started_s: float) -> Timing:
        claimed_s = content.config_records[envelope.ENVELOPE]["compute-s"]
        if not (isinstance(claimed_s, float) and claimed_s >= 0):
            raise ValueError("its compute time is not a time")
        compute_s = min(claimed_s, task.node.idle_s - task.pushed_s)
        if task.downloaded_s is None:
            return Timing(None, compute_s, None)
        s2c_s = flower_internals.download_s(polled_s, task.pushed_s, task.downloaded_s)
        return Timing(_resolved(s2c_s), compute_s, _resolved(task.node.idle_s - started_s))

    def _admit(self, node: _Node, content: RecordDict) -> None:
        address = str(content.config_records[envelope.ENVELOPE]["address"])
        with self._lock:
            node.address = _ADDRESS.validate_python(address) if self._server_address else ""
        log.info("%s joined%s", node.name, node.address and f" from {node.address}")
        self._news.set()

    def _fail(self, task: _Task, reason: str) -> None:
        with self._lock:
            if not task.greeting:
                self._deliver(flower_internals.failed_reply(task.message, reason))
            elif flower_internals.lacks_handler(reason):
                task.node.greeting_type, task.node.address = None, task.node.address or ""
                self._news.set()
            elif task.node in self._nodes.values() and not self._closed.is_set():
                task.node.greet_s = self.now() + GREETING_S / 10
                what = f"{task.node.name} did not answer its greeting"
                log.warning("%s; is hybridflow_mod first in its mods? %.500r", what, reason)
