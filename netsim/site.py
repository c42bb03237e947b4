"""A simulated site: the real host, with a thread for each call of the app that pauses."""

import threading
from queue import SimpleQueue
from typing import NamedTuple

from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from flclient.host import Host
from flclient.workloads.pace import Pace
from flcommon.sync import CODED, SYNC


class Answer(NamedTuple):
    reply: Message
    #: The app's stated time, and the weights that the site coded for exchanges.
    stated_s: float
    coded: int


class SimulatedSite:
    """`app` keeps its stated time in `pace`. Either the caller or the call's thread runs."""

    def __init__(self, app: ClientAppCallable, pace: Pace, context: Context) -> None:
        self._host, self._pace = Host(app, context), pace
        self._thread: threading.Thread | None = None
        self._messages = SimpleQueue[Message | None]()
        self._replies = SimpleQueue[Message | BaseException | None]()

    def answer(self, message: Message) -> Answer:
        stated_s, replica = self._pace.stated_s, self._host.replica
        replica.coded = 0
        if self._thread:
            self._messages.put(message)
        elif SYNC in message.content and message.content.keys() - {SYNC, CODED}:
            self._thread = threading.Thread(target=self._run, args=(message,), daemon=True)
            self._thread.start()
        else:
            self._replies.put(self._host.answer(message))
        if isinstance(reply := self._replies.get(), BaseException):
            raise reply
        assert reply
        return Answer(reply, self._pace.stated_s - stated_s, replica.coded)

    def close(self) -> None:
        """End a call that is paused."""
        if thread := self._thread:
            self._messages.put(None)
            thread.join()

    def _run(self, task: Message) -> None:
        reply: Message | BaseException | None
        try:
            reply = self._host.answer(task, self._talk)
        except BaseException as error:
            reply = error
        self._thread = None
        self._replies.put(reply)

    def _talk(self, reply: Message) -> Message | None:
        self._replies.put(reply)
        return self._messages.get()
