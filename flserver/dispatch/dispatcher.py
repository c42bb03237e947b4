"""Tasks in flight: at most one for each client, from its message to its update."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from flcommon.arrays import Arrays
from flcommon.codecs.header import NEEDS_WHOLE_MODEL
from flcommon.records import array_bytes
from flserver.dispatch.channel import Channel
from flserver.grids.base import TimedGrid
from flserver.results.rows import TaskOutcome, TaskRow
from flserver.update import Forecast, Update

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """A strategy's message for one client."""

    node: int
    content: RecordDict
    #: The record in `content` that is the global model; None if the strategy sends another.
    key: str | None


@dataclass
class Task:
    row: TaskRow
    order: Order
    extra: Mapping[str, Any]
    expected_s: float
    base: Arrays
    version: int
    message_id: str = ""
    resent: bool = False
    #: Past a deadline: no round waits for this client until it answers.
    overdue: bool = False


@dataclass(frozen=True)
class EndedTask:
    """A task that has ended, with its update or the reason why there is none."""

    row: TaskRow
    update: Update | None = None
    fault: str = ""


class Dispatcher:
    def __init__(
        self, grid: TimedGrid, channel: Channel, examples_key: str, now: Callable[[], float]
    ) -> None:
        self.tasks: dict[str, Task] = {}
        #: How many tasks each client has been given; a client seeds its shuffling with it.
        self.counts: dict[str, int] = {}
        self._grid, self._channel, self._examples_key, self._now = grid, channel, examples_key, now

    def on_wire(self, size_bytes: int) -> int:
        return round(size_bytes * self._grid.wire_scale)

    def give(
        self,
        client: str,
        order: Order,
        extra: Mapping[str, Any],
        number: int,
        sync: bool,
        forecast: Forecast,
        version: int,
    ) -> None:
        """Send `client` the published model."""
        assert client not in self.tasks
        self.counts[client] = self.counts.get(client, 0) + 1
        row = TaskRow(
            number,
            client,
            "sync" if sync else "async",
            forecast.s2c_s,
            forecast.compute_s,
            forecast.c2s_s,
            start_s=self._now(),
        )
        extra = {"task": self.counts[client], **extra}
        self._send(Task(row, order, extra, forecast.task_s, self._channel.model, version))

    def _send(self, task: Task) -> None:
        client, content = task.row.client, RecordDict(dict(task.order.content))
        for name, config in list(content.config_records.items())[:1]:
            content[name] = ConfigRecord({**task.extra, **config})
        if task.order.key:
            self._channel.load(client, content, task.order.key)
        task.base = self._channel.model
        task.row = replace(task.row, s2c_bytes=self._payload(content))
        message = Message(content, task.order.node, MessageType.TRAIN, group_id=str(task.row.round))
        (task.message_id,) = self._grid.push_messages([message])
        self.tasks[client] = task

    def _payload(self, content: RecordDict) -> int:
        return self.on_wire(array_bytes(*content.array_records.values()))

    def collect(self, number: int, version: int) -> Iterator[EndedTask]:
        """The tasks that have ended since the last call, decoded one at a time."""
        by_id = {task.message_id: task for task in self.tasks.values()}
        replies = list(self._grid.pull_messages(list(by_id)))[::-1] if by_id else []
        while replies:
            reply = replies.pop()
            task = by_id.pop(reply.metadata.reply_to_message_id, None)
            if task is None:
                log.warning("ignored a reply that answers no open task")
                continue
            client = task.row.client
            del self.tasks[client]
            if reply.has_content():
                yield self._read(task, reply, number)
            elif NEEDS_WHOLE_MODEL in (reply.error.reason or "") and not task.resent:
                log.info("%s does not hold the last model, and gets the whole one", client)
                self._channel.forget(client)
                task.resent, task.version = True, version
                self._send(task)
            else:
                yield self._without_update(task.row, "failed", reply.error.reason or "no reason")

    def abandon(self, client: str) -> EndedTask:
        task = self.tasks.pop(client)
        self._grid.abandon(task.message_id)
        return self._without_update(task.row, "failed", "it never answered")

    def _without_update(self, row: TaskRow, outcome: TaskOutcome, fault: str) -> EndedTask:
        self._channel.forget(row.client)
        return EndedTask(replace(row, outcome=outcome), fault=fault[:2000])

    def refuse(self, arrival: EndedTask, fault: str) -> EndedTask:
        return self._without_update(arrival.row, "refused", fault)

    def _read(self, task: Task, reply: Message, number: int) -> EndedTask:
        content, timing = reply.content, self._grid.timing(task.message_id)
        row = replace(
            task.row,
            **vars(timing),
            staleness=number - task.row.round,
            c2s_bytes=self._payload(content),
        )
        took_s = self._now() - row.start_s
        try:
            if len(content.array_records) != 1 or len(content.metric_records) != 1:
                raise ValueError("it must hold one ArrayRecord and one MetricRecord")
            (metrics,) = content.metric_records.values()
            examples = metrics.get(self._examples_key)
            if not isinstance(examples, int | float):
                raise ValueError(f"its metrics have no number '{self._examples_key}'")
            change = self._channel.read(row.client, content, task.base)
        except ValueError as error:
            return self._without_update(row, "refused", str(error))
        update = Update(
            row.client,
            task.base,
            change,
            examples,
            staleness=number - row.round,
            version=task.version,
            awaited=row.mode == "sync",
            took_s=took_s,
            metrics=metrics,
            reply=reply,
        )
        return EndedTask(row, update)
