"""A simulated site: the real host, with a thread for each call of the app that pauses."""

import threading
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from flclient.host import Host
from flclient.workloads.pace import Pace
from flcommon.sync import CODED, SYNC
from hybridflow_utils.errors import InputError

_SHARED_MODEL = (
    "a site's weights changed while its training loop was paused. Simulated sites share a "
    "process, so an app that calls synchronize must build its model in each call, or keep one "
    "for each site, and not one at module level"
)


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
        self._corners: list[float] = []
        self._messages = SimpleQueue[Message | None]()
        self._replies = SimpleQueue[Message | BaseException | None]()

    def answer(self, message: Message) -> Answer:
        stated_s, replica = self._pace.stated_s, self._host.replica
        replica.coded = 0
        if self._thread:
            if not np.array_equal(self._corners, self._read_corners(), equal_nan=True):
                raise InputError(_SHARED_MODEL)
            self._messages.put(message)
        elif SYNC in message.content and message.content.keys() - {SYNC, CODED}:
            self._thread = threading.Thread(target=self._run, args=(message,), daemon=True)
            self._thread.start()
        else:
            self._replies.put(self._host.answer(message))
        if isinstance(reply := self._replies.get(), BaseException):
            raise reply
        assert reply
        self._corners = self._read_corners()
        return Answer(reply, self._pace.stated_s - stated_s, replica.coded)

    def _read_corners(self) -> list[float]:
        """The first and last value of each array of a paused loop."""
        replica = self._host.replica
        tensors = (replica.weights[name] for name in replica.live)
        return [float(t[(end,) * t.ndim]) for t in tensors if all(t.shape) for end in (0, -1)]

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
