"""What the round loop needs from a transport beyond Flower's `Grid`."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from flcommon.sync import SYNC
from sdn_protocol.messages import Tree

#: A task with a record of this name is pipelined, unless it is relayed.
PIPELINED = SYNC


@dataclass(frozen=True)
class Site:
    """A client: a name that outlasts its connections, and the IP address it sends from."""

    name: str
    address: str
    #: Whether other sites can connect to it, so that it may have children in a tree.
    relays: bool = False


@dataclass(frozen=True)
class Route:
    """The trees of one relayed transfer, by site name, and the time that it should take.

    A site that takes no part is left out, and its children get its parent.
    """

    trees: Sequence[Tree]
    expected_s: float


@dataclass(frozen=True)
class Sum:
    """The summands of exactly these tasks, added modulo their type's range."""

    total: np.ndarray
    message_ids: frozenset[str]
    #: False if the summands came one by one.
    relayed: bool


@dataclass(frozen=True)
class Timing:
    """The three phases of one task. A transfer that the transport cannot time is None."""

    s2c_s: float | None
    compute_s: float
    c2s_s: float | None


class TimedGrid(Grid):
    """A `Grid` with a clock, which knows its clients' addresses and times their tasks.

    `push_messages` and `pull_messages` return at once. Each pushed message gets at most one
    reply, which is an error reply if its client is lost. A client that comes back keeps its
    site name, and may have a new node id.
    """

    #: Whether the clock stands still while the server works.
    virtual: bool = False
    #: Whether a pipelined task is sent at once, if all of its site's earlier ones are pipelined.
    pipelines: bool = False
    #: Replies turned away for coming twice or for answering another client's task.
    refused: int = 0
    #: Relayed transfers, or sites' parts in them, that had to go direct after all.
    fallbacks: int = 0
    _run: Run | None = None

    @abstractmethod
    def now(self) -> float:
        """Seconds on a clock that never goes back."""

    @abstractmethod
    def wait(self, timeout_s: float) -> None:
        """Let up to `timeout_s` pass; return sooner if a reply arrives or the clients change."""

    @abstractmethod
    def sites(self) -> dict[int, Site]:
        """The clients that are connected, or are expected back from a reset, by node id."""

    @abstractmethod
    def timing(self, message_id: str) -> Timing:
        """Hand over, once, the times of a task whose good reply has been pulled."""

    @abstractmethod
    def abandon(self, message_id: str) -> None:
        """Give up on a task and drop its reply.

        Its client is left out of `sites` while busy with it, unless it is pipelined.
        """

    def push_relayed(
        self, messages: Sequence[Message], shared: ArrayRecord, route: Route
    ) -> list[str]:
        """`push_messages`, where the record `shared` travels down the route's trees.

        A message that does not hold that very object, or whose site is in no tree, goes direct.
        It may wait a bounded time for the sites' earlier tasks to end.
        """
        return list(self.push_messages(messages))

    def add_up(
        self, message_ids: Sequence[str], like: np.ndarray, route: Route | None, timeout_s: float
    ) -> Sum:
        """Wait for the sum of the summands that these tasks' sites kept back from their replies.

        Each has the size and type of `like`. Without a route, or if a relay fails, they come
        direct, and those that have not come within `timeout_s` are left out. The sites must have
        been given no task since. Only a grid on which some site `relays` can do this.
        """
        raise NotImplementedError

    def wire_bytes(self, size_bytes: int) -> int:
        """What travels for this many bytes of arrays. Only in an experiment do they differ."""
        return size_bytes

    def charge_codec(self, model_bytes: int) -> None:
        """Account for one encoding or decoding of a model. Only a virtual clock needs to."""

    def charge_merge(self, model_bytes: int) -> None:
        """Likewise for checking and adding up that many bytes of updates."""

    def charge_exchange(self, weights: int, uploads: int) -> None:
        """Likewise for the server's part in an exchange of that many weights."""

    def get_node_ids(self) -> Iterable[int]:
        return list(self.sites())

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run or Run.create_empty(0)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.receive(self.push_messages(messages), timeout))

    def receive(self, message_ids: Iterable[str], timeout_s: float | None) -> Iterator[Message]:
        """These tasks' replies as they come. Tasks that outlast `timeout_s` are abandoned."""
        waiting = set(message_ids)
        until_s = self.now() + (math.inf if timeout_s is None else timeout_s)
        while waiting and self.now() < until_s:
            self.wait(min(1.0, until_s - self.now()))
            for reply in list(self.pull_messages(waiting)):
                waiting.discard(reply.metadata.reply_to_message_id)
                yield reply
        for message_id in waiting:
            self.abandon(message_id)
