"""The server's part in relayed transfers: it is the root of every tree, and the fall-back."""

import hashlib
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import grpc
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from flcommon import flower_internals, frames, relay, trees, wire
from flcommon.pieces import Download, PieceService, Upload
from flcommon.records import from_array
from flcommon.relay import Order, Peer
from flcommon.summand import SUMMAND
from flcommon.trees import Orders
from flserver.grids.base import Route, Sum, TimedGrid
from flserver.grids.task_tracker import TaskTracker

log = logging.getLogger(__name__)

#: A relay that fails is a leaf for this long, or for this many transfers' time if that is longer.
#: Each further failure doubles it.
SUSPENSION_S, SUSPENSION_TRANSFERS = 30.0, 20
_WATCH_S = 0.1


@dataclass(eq=False)
class Member:
    """A site's process, as the trees see it."""

    name: str
    node_id: int
    tasks: TaskTracker
    call: grpc.ServicerContext | None = None
    #: Where it listens, if it does.
    peer: Peer | None = None
    #: The app's last task that it answered.
    answered: str = ""
    #: Keeps its task's download open.
    download: Download | None = None
    failures: int = 0
    suspended_until_s: float = -math.inf

    def connected(self) -> bool:
        return self.call is not None

    def free(self) -> bool:
        return self.connected() and not self.tasks.sent

    def relays(self, now_s: float) -> bool:
        return self.peer is not None and now_s >= self.suspended_until_s


class Root:
    """Runs a grid's relayed transfers. Its orders are tasks, and travel on the sites' streams."""

    def __init__(self, grid: TimedGrid, service: PieceService) -> None:
        self._grid, self._service = grid, service
        #: The tasks of the last relayed sum, its relays and its forecast.
        self._last_sum: tuple[frozenset[str], list[Member], float] = frozenset(), [], 0.0

    def _orders(self, route: Route, members: Collection[Member], size_bytes: int) -> Orders:
        relays = {m.name: m.peer for m in members if m.peer and m.relays(self._grid.now())}
        names = [member.name for member in members]
        return trees.orders(route.trees, route.expected_s, names, relays, size_bytes)

    def _suspend(self, members: Iterable[Member], expected_s: float, reason: str) -> None:
        now_s = self._grid.now()
        for member in members:
            if member.relays(now_s):
                pause_s = max(SUSPENSION_S, SUSPENSION_TRANSFERS * expected_s) * 2**member.failures
                member.failures, member.suspended_until_s = member.failures + 1, now_s + pause_s
                log.warning("%s does not relay for %.0f s: %s", member.name, pause_s, reason)

    def share(
        self, messages: Sequence[Message], shared: ArrayRecord, route: Route, known: list[Member]
    ) -> list[Message]:
        """The messages to push: an order stands in for `shared` wherever it can be relayed."""
        in_trees = {name for tree in route.trees for name in tree.parents}
        by_node = {member.node_id: member for member in known if member.name in in_trees}
        places: dict[Member, tuple[int, str]] = {}
        for index, message in enumerate(messages):
            member = by_node.pop(message.metadata.dst_node_id, None)
            key = next((k for k, record in message.content.items() if record is shared), None)
            if member and key:
                places[member] = index, key
        members = self._gather(places, route)
        data, messages = [array.data for array in shared.values()], list(messages)
        if not (orders := self._orders(route, members, sum(map(len, data)))):
            return messages

        def fell_back(parent: str) -> None:
            self._grid.fallbacks += 1
            culprits = [member for member in members if member.name == parent]
            self._suspend(culprits, route.expected_s, "its child had to go direct")

        download = _Source(orders, fell_back)
        download.fill(data)
        self._service.open(download)
        entries = {
            relay.ARRAYS: flower_internals.record_to_bytes(wire.strip(shared)),
            relay.HASHES: b"".join(hashlib.sha256(b"".join(p)).digest() for p in download.pieces),
        }
        for member in members:
            (index, key), order = places[member], orders[member.name]
            content = RecordDict({**messages[index].content, key: order.record(**entries)})
            messages[index] = flower_internals.with_content(messages[index], content)
            member.download = download
        return messages

    def _gather(self, members: Collection[Member], route: Route) -> list[Member]:
        """Those that can start together. An earlier task, such as an evaluation, is waited for.

        That costs nothing until the first site is free, and then no more than a faulty relay.
        """
        grid, until_s = self._grid, self._grid.now() + frames.SILENCE_S
        while grid.now() < until_s and any(m.connected() and m.tasks.sent for m in members):
            if any(member.free() for member in members):
                until_s = min(until_s, grid.now() + relay.patience_s(route.expected_s))
            grid.wait(_WATCH_S)
        return [member for member in members if member.free()]

    def add_up(
        self, holders: Mapping[str, Member], like: np.ndarray, route: Route | None, timeout_s: float
    ) -> Sum:
        """`TimedGrid.add_up`, given the member that answered each task."""
        (tasks, relays, expected_s), self._last_sum = self._last_sum, (frozenset(), [], 0.0)
        if tasks & holders.keys():
            self._grid.fallbacks += 1
            self._suspend(relays, expected_s, "a sum that it carried was wrong")
        members = holders.values()
        are_free = all(member.free() for member in members)
        if not (route and are_free and (orders := self._orders(route, members, like.nbytes))):
            return self._add_direct(holders, like, timeout_s)
        relays = [m for m in members if any(branch.children for branch in orders[m.name].branches)]
        upload = Upload(orders[None], np.zeros(like.size, like.dtype))
        if not (fault := self._add_relayed(upload, holders, orders)):
            self._last_sum = frozenset(holders), relays, route.expected_s
            return Sum(upload.total, frozenset(holders), relayed=True)
        reason, suspects = fault
        log.warning("the summands come direct, since %s", reason)
        self._grid.fallbacks += 1
        direct = self._add_direct(holders, like, timeout_s)
        if len(direct.message_ids) == len(holders):  # Or else a site that is gone explains it.
            blamed = [member for member in relays if member in suspects] or relays
            self._suspend(blamed, route.expected_s, "a sum that it carried failed")
        return direct

    def _ask(self, member: Member, task_id: str, order: Order) -> str:
        record = order.model_copy(update={"summand_of": task_id}).record()
        task = Message(RecordDict({SUMMAND: record}), member.node_id, relay.SUM_TASK)
        return next(iter(self._grid.push_messages([task])))

    def _add_relayed(
        self, upload: Upload, holders: Mapping[str, Member], orders: Orders
    ) -> tuple[str, list[Member]] | None:
        """Fill `upload`, or say what kept it from being filled, and who may be the cause."""
        grid, began_s = self._grid, self._grid.now()
        self._service.open(upload)
        asked = {self._ask(m, task_id, orders[m.name]): m for task_id, m in holders.items()}
        waiting = set(asked)
        try:
            while True:
                for reply in grid.pull_messages(waiting):
                    waiting.remove(answered := reply.metadata.reply_to_message_id)
                    if reply.has_error():
                        return f"{asked[answered].name} failed: {reply.error.reason}", []
                if not (waiting or upload.unfinished()):
                    return None
                if gone := [member for member in asked.values() if not member.connected()]:
                    return f"{gone[0].name} lost its connection", gone
                lacking = upload.unfinished() or [0]  # With none, only replies are still due.
                due_s = min(upload.order.due_s(tree, upload.ready[tree]) for tree in lacking)
                if grid.now() > began_s + due_s:
                    return "the relays are too slow", [asked[silent] for silent in waiting]
                grid.wait(_WATCH_S)
        finally:
            upload.closed = True
            for message_id in asked:
                grid.abandon(message_id)

    def _add_direct(self, holders: Mapping[str, Member], like: np.ndarray, timeout_s: float) -> Sum:
        order = Order(transfer="", size_bytes=like.nbytes, piece_bytes=1)
        asked = {self._ask(member, task_id, order): task_id for task_id, member in holders.items()}
        total, added = np.zeros(like.size, like.dtype), set()
        for reply in self._grid.receive(asked, timeout_s):
            task_id = asked[reply.metadata.reply_to_message_id]
            try:
                if reply.has_error():
                    raise ValueError(reply.error.reason)
                values = from_array(reply.content.array_records[SUMMAND][SUMMAND])
                if (values.shape, values.dtype) != (total.shape, total.dtype):
                    raise ValueError("it has another size or type")
                total += values
                added.add(task_id)
            except (KeyError, ValueError) as error:
                log.warning("%s sent no summand: %r", holders[task_id].name, error)
        return Sum(total, frozenset(added), relayed=False)


class _Source(Download):
    """The server's whole copy, which every member may fetch.

    `on_fallback` gets the name of the parent that a site has left; or "", if that parent was
    itself kept waiting.
    """

    def __init__(self, orders: Orders, on_fallback: Callable[[str], None]) -> None:
        everyone = {"children": [name for name in orders if name]}
        branches = [branch.model_copy(update=everyone) for branch in orders[None].branches]
        super().__init__(orders[None].model_copy(update={"branches": branches}))
        self._orders, self._on_fallback = orders, on_fallback
        self._gone_direct: set[tuple[str, int]] = set()

    def serve(self, child: str, tree: int, start: int, call: grpc.RpcContext) -> Iterator[bytes]:
        above, site = [], child
        while parent := self._orders[site].branches[tree].parent:
            above.append(site := parent.name)
        if above and (child, tree) not in self._gone_direct:
            self._gone_direct.add((child, tree))
            excused = any((name, tree) in self._gone_direct for name in above)
            self._on_fallback("" if excused else above[0])
        return super().serve(child, tree, start, call)
