"""The server's view of one site's tasks: tasks and the stream's bytes in, replies out. No I/O."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, Message, RecordDict

from flcommon import flower_internals, wire
from flcommon.relay import has_order
from flcommon.resumable import Part
from flcommon.wire import Arrival, Notice, Step
from flserver.grids.base import PIPELINED, Timing


class Task:
    """A task from its push to its reply. Raises `WireError` if it cannot be sent."""

    def __init__(self, message: Message) -> None:
        self.id = flower_internals.stamp(message)
        self.download = wire.encode(self.id, message)
        #: Without its content, which is freed once the site has it.
        self.message = flower_internals.with_content(message, RecordDict())
        self.pipelined = PIPELINED in message.content and not has_order(message)
        #: When its download could start, then when each notice came.
        self.times_s: list[float] = []


@dataclass
class TaskTracker:
    """Sends a site its tasks in order, and follows each to its reply. Not thread-safe."""

    send: Callable[[list[Part]], None]
    #: The tasks in flight, oldest first: one, or any number that are all pipelined.
    sent: dict[str, Task] = field(default_factory=dict)
    queued: deque[Task] = field(default_factory=deque)
    _decoder: wire.Decoder = field(default_factory=wire.Decoder)
    _received_s: float = -math.inf

    def oldest(self) -> Task | None:
        return next(iter(self.sent.values()), None)

    def push(self, task: Task, now_s: float) -> None:
        self.queued.append(task)
        self._send_queued(now_s)

    def cancel(self, task_id: str, now_s: float) -> None:
        """Drop a task that is still queued."""
        self.queued = deque(task for task in self.queued if task.id != task_id)
        self._send_queued(now_s)

    def _send_queued(self, now_s: float) -> None:
        while self.queued:
            if (oldest := self.oldest()) and not (oldest.pipelined and self.queued[0].pipelined):
                return
            task = self.queued.popleft()
            self.send(task.download)
            self.sent[task.id], task.download, task.times_s = task, [], [now_s]

    def feed(self, data: memoryview, now_s: float) -> Iterator[tuple[Message, Timing] | Notice]:
        """The replies that these bytes complete, and the notices of those to no task in flight.

        Raises `WireError` if they break the protocol.
        """
        for item in self._decoder.feed(data):
            if isinstance(item, Arrival):
                yield _finish(self.sent.pop(item.task_id), item.message, now_s)
                self._send_queued(now_s)
            elif task := self.sent.get(item.task_id):
                overtakes = item.step is Step.MESSAGE and task is not self.oldest()
                if overtakes or item.step != len(task.times_s):
                    raise flower_internals.WireError(f"a {item.step.name} notice out of order")
                if item.step is Step.RECEIVED:
                    task.times_s[0] = max(task.times_s[0], self._received_s)
                    self._received_s = now_s
                task.times_s.append(now_s)
            elif item.step is Step.MESSAGE:
                self._decoder.discard()
                yield item


def _finish(task: Task, claimed: Message, now_s: float) -> tuple[Message, Timing]:
    began_s, received_s, started_s, computed_s, _ = task.times_s
    compute_s = computed_s - started_s
    if claimed.has_error():
        reply = flower_internals.failed_reply(task.message, claimed.error.reason or "")
    else:
        reply = flower_internals.reply_to(task.message, claimed.content)
        # Notices can queue behind an earlier upload, so the site's own figure is better.
        said = claimed.content.get(PIPELINED)
        seconds = said.get("seconds") if isinstance(said, ConfigRecord) else None
        if isinstance(seconds, int | float) and 0 <= seconds < math.inf:
            compute_s = float(seconds)
    return reply, Timing(received_s - began_s, compute_s, now_s - computed_s)
