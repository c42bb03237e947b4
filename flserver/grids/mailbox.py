"""The part that the real-time grids share: replies delivered by threads, pulled by the loop."""

import threading
import time
from collections.abc import Iterable
from typing import Self

from flwr.app import Message

from flcommon import flower_internals
from flserver.grids.base import TimedGrid, Timing

#: A stock strategy never asks for its tasks' times, so only the latest are kept.
MAX_TIMINGS = 20_000


class MailboxGrid(TimedGrid):
    """A grid on the wall clock. Subclasses guard their own state with `_lock` too."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._news = threading.Event()
        self._closed = threading.Event()
        #: The node id of each task whose reply is wanted.
        self._awaited: dict[str, int] = {}
        self._replies: dict[str, Message] = {}
        self._timings: dict[str, Timing] = {}

    def __enter__(self) -> Self:
        return self

    def now(self) -> float:
        return time.monotonic()

    def wait(self, timeout_s: float) -> None:
        self._news.wait(min(max(timeout_s, 0), threading.TIMEOUT_MAX))
        self._news.clear()

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted = set(message_ids)
        with self._lock:
            return [self._replies.pop(task) for task in list(self._replies) if task in wanted]

    def timing(self, message_id: str) -> Timing:
        with self._lock:
            return self._timings.pop(message_id)

    def abandon(self, message_id: str) -> None:
        with self._lock:
            self._awaited.pop(message_id, None)
            self._replies.pop(message_id, None)
            self._timings.pop(message_id, None)

    def _lose(self, task: Message, reason: str) -> None:
        self._deliver(flower_internals.lost_reply(task, reason))

    def _deliver(self, reply: Message, timing: Timing | None = None) -> None:
        """Keep a reply for the loop, unless its task was abandoned."""
        task_id = reply.metadata.reply_to_message_id
        with self._lock:
            if self._awaited.pop(task_id, None) is not None:
                self._replies[task_id] = reply
                if timing and not reply.has_error():
                    self._timings[task_id] = timing
                if len(self._timings) > MAX_TIMINGS:
                    del self._timings[next(iter(self._timings))]
        self._news.set()
