"""The server's view of one client's stream: frames and times in, replies out. No I/O."""

from dataclasses import dataclass, field

from flwr.app import Message

from flcommon import flower_internals, frames
from flcommon.flower_internals import WireError
from flcommon.frames import IncomingMessage, Kind
from flserver.grids.base import Timing


@dataclass(frozen=True)
class Finished:
    """A task's reply and times."""

    reply: Message
    timing: Timing


@dataclass(frozen=True)
class Refused:
    """A reply to a task that this client does not hold: a second one, or another's."""

    task_id: str


@dataclass
class _Task:
    message: Message
    #: When it was sent, then when each notice came.
    marks_s: list[float] = field(default_factory=list)


class Session:
    """Follows a client through one task at a time: received, computed, uploaded."""

    def __init__(self) -> None:
        self._task: _Task | None = None
        self._arrival: IncomingMessage | None = None
        self._refusing = False

    @property
    def task(self) -> Message | None:
        """The task in flight."""
        return self._task.message if self._task else None

    def begin(self, task: Message, now_s: float) -> None:
        """Note that a task's download starts."""
        self._task = _Task(task, [now_s])

    def feed(self, data: bytes, now_s: float) -> Finished | Refused | None:
        """Take one frame. Raises `WireError` if it breaks the protocol."""
        kind, body = frames.parse(data)
        if kind is Kind.BEAT:
            return None
        if kind is Kind.DATA and self._arrival:
            return self._data(self._arrival, body, now_s)
        if kind is Kind.START and not self._arrival:
            return self._start(IncomingMessage.start(body))
        if kind in (Kind.RECEIVED, Kind.COMPUTED) and not self._arrival:
            self._notice(kind, frames.text(body), now_s)
            return None
        raise WireError(f"a {kind.name} frame out of place")

    def _held(self, task_id: str) -> _Task | None:
        return self._task if self.task and self.task.metadata.message_id == task_id else None

    def _notice(self, kind: Kind, task_id: str, now_s: float) -> None:
        if task := self._held(task_id):
            if len(task.marks_s) != (1 if kind is Kind.RECEIVED else 2):
                raise WireError(f"a {kind.name} notice out of order")
            task.marks_s.append(now_s)

    def _start(self, arrival: IncomingMessage) -> Refused | None:
        task = self._held(arrival.task_id)
        if task and len(task.marks_s) != 3:
            raise WireError("a reply before its notices")
        self._arrival, self._refusing = arrival, task is None
        if task:
            return None
        arrival.discard()
        return Refused(arrival.task_id)

    def _data(self, arrival: IncomingMessage, body: memoryview, now_s: float) -> Finished | None:
        if not arrival.add(body):
            return None
        self._arrival = None
        if self._refusing or not self._task:
            return None
        reply = _reply_to(self._task.message, arrival.message())
        sent_s, received_s, computed_s = self._task.marks_s
        self._task = None
        return Finished(
            reply, Timing(received_s - sent_s, computed_s - received_s, now_s - computed_s)
        )


def _reply_to(task: Message, claimed: Message) -> Message:
    if claimed.has_error():
        return flower_internals.failed_reply(task, claimed.error.reason or "")
    return flower_internals.reply_to(task, claimed.content)
