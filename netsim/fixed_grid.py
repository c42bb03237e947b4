"""A grid with no network model: each site has a link of a fixed rate, and a stated compute time."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from flclient.workloads.pace import Pace
from flcommon import flower_internals
from flcommon.records import array_bytes
from flserver.grids.base import PIPELINED, Site, TimedGrid, Timing
from netsim.site import SimulatedSite


@dataclass
class FixedSite:
    app: ClientAppCallable
    #: The seconds of a task, or a function from the task to them.
    compute_s: float | Callable[[Message], float] = 1.0
    bytes_per_s: float = 1e12
    context: Context = field(default_factory=lambda: Context(0, 0, {}, RecordDict(), {}))
    #: When its last download, computation and upload end.
    free_s: tuple[float, ...] = (0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        self._pace = Pace(sleeps=False)
        self.host = SimulatedSite(self._timed, self._pace, self.context)

    def _timed(self, task: Message, context: Context) -> Message:
        seconds = self.compute_s(task) if callable(self.compute_s) else self.compute_s
        return self._pace.run(lambda: self.app(task, context), lambda _: seconds)


class FixedGrid(TimedGrid):
    """Runs each task in this process as it is pushed, and hands the reply over at its time."""

    virtual = pipelines = True

    def __init__(self, sites: Sequence[FixedSite]) -> None:
        flower_internals.claim_identity()
        #: Of arrays, in both directions.
        self.bytes_sent = 0
        self._sites = dict(enumerate(sites, start=2))
        self._now_s = 0.0
        self._news = False  # Whether a task took no time.
        self._ids = map(str, itertools.count())
        self._replies: dict[str, tuple[float, Message]] = {}
        self._timings: dict[str, Timing] = {}

    def now(self) -> float:
        return self._now_s

    def wait(self, timeout_s: float) -> None:
        ends_s = [end_s for end_s, _ in self._replies.values() if end_s > self._now_s]
        self._now_s = min([self._now_s + timeout_s * (not self._news), *ends_s])
        self._news = False

    def sites(self) -> dict[int, Site]:
        return {node: Site(f"site{node - 2}", f"10.0.0.{node}") for node in self._sites}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def _push(self, message: Message) -> str:
        message_id = flower_internals.stamp(message, next(self._ids))
        site = self._sites[message.metadata.dst_node_id]
        content = RecordDict({name: record.copy() for name, record in message.content.items()})
        reply, compute_s, _ = site.host.answer(flower_internals.with_content(message, content))
        down, up = (
            array_bytes(*each.content.array_records.values()) if each.has_content() else 0
            for each in (message, reply)
        )
        self.bytes_sent += down + up
        timing = Timing(down / site.bytes_per_s, compute_s, up / site.bytes_per_s)
        end_s, ends_s = (
            self._now_s if PIPELINED in message.content else max(self._now_s, *site.free_s),
            [],
        )
        for free_s, seconds in zip(site.free_s, vars(timing).values(), strict=True):
            ends_s.append(end_s := max(end_s, free_s) + seconds)
        site.free_s = tuple(ends_s)
        self._news |= end_s == self._now_s
        self._replies[message_id], self._timings[message_id] = (end_s, reply), timing
        return message_id

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        due = sorted((self._replies[key][0], key) for key in message_ids)
        return [self._replies.pop(key)[1] for end_s, key in due if end_s <= self._now_s]

    def timing(self, message_id: str) -> Timing:
        return self._timings.pop(message_id)

    def abandon(self, message_id: str) -> None:
        self._replies.pop(message_id, None)
        self._timings.pop(message_id, None)
