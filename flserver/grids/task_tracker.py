"""The server's view of one site's tasks: the stream's bytes and times in, replies out. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from flwr.app import Message

from flcommon import flower_internals
from flcommon.flower_internals import WireError
from flcommon.wire import Arrival, Decoder, Step
from flserver.grids.base import Timing


@dataclass(frozen=True)
class Finished:
    """A task's reply and times."""

    reply: Message
    timing: Timing


@dataclass(frozen=True)
class Refused:
    """A reply to a task that this site does not hold: a second one, or another's."""

    task_id: str


class TaskTracker:
    """Follows a site through one task at a time: received, started, computed, uploaded."""

    def __init__(self) -> None:
        #: The task in flight.
        self.task: Message | None = None
        #: When it was sent, then when each notice came.
        self.times_s: list[float] = []
        self._decoder = Decoder()

    def begin(self, task: Message, now_s: float) -> None:
        """Note that a task's download starts."""
        self.task, self.times_s = task, [now_s]

    def feed(self, data: memoryview, now_s: float) -> Iterator[Finished | Refused]:
        """Take the stream's next bytes. Raises `WireError` if they break the protocol."""
        for item in self._decoder.feed(data):
            if isinstance(item, Arrival):
                yield self._finish(item.message, now_s)
            elif self.task and self.task.metadata.message_id == item.task_id:
                if item.step != len(self.times_s):
                    raise WireError(f"a {item.step.name} notice out of order")
                self.times_s.append(now_s)
            elif item.step is Step.MESSAGE:
                self._decoder.discard()
                yield Refused(item.task_id)

    def _finish(self, claimed: Message, now_s: float) -> Finished:
        task, self.task = self.task, None
        assert task
        if claimed.has_error():
            reply = flower_internals.failed_reply(task, claimed.error.reason or "")
        else:
            reply = flower_internals.reply_to(task, claimed.content)
        sent_s, received_s, started_s, computed_s, _ = self.times_s
        timing = Timing(received_s - sent_s, computed_s - started_s, now_s - computed_s)
        return Finished(reply, timing)
