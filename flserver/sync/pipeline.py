"""Runs a schedule: opens exchanges, gives the sites their turns, and commits in order."""

import logging
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import fmean, median_low

from flwr.app import Message, MessageType, RecordDict

from flcommon.arrays import size_bytes
from flcommon.records import array_bytes, from_array, to_array
from flcommon.sync import CODED, SYNC, UPLOAD, Fragment, Progress
from flserver.config import DEADLINE_FACTOR, LEAST_DEADLINE_S, TrainingConfig
from flserver.grids.base import TimedGrid
from flserver.sync.exchange import Exchange, GlobalModel, Upload
from flserver.sync.member import Asked, Member
from flserver.sync.schedule import Costs, Schedule

log = logging.getLogger(__name__)

#: How the reason begins when a call is ended for an unsound upload.
REFUSED = "an upload in its call is unsound"
#: A slow site's changes are weighted up to keep its share of the data, by at most this much.
MOST_BOOST = 3
#: A site that lacks this many models' worth of steps is sent the model whole.
MOST_BACKLOG = 8


class Pipeline:
    """`on_end` gets a member with the reply that ends its call, or the reason why there is none."""

    def __init__(
        self,
        grid: TimedGrid,
        model: GlobalModel,
        config: TrainingConfig,
        on_end: Callable[[Member, RecordDict | str], None],
    ) -> None:
        self.model, self.costs = model, Costs()
        self.members: dict[str, Member] = {}
        #: The sites of this round, and those that its exchanges wait for.
        self.sites: set[str] = set()
        self.awaited: set[str] = set()
        #: Those that have missed a deadline, and so take no share of the others' means.
        self.overdue: set[str] = set()
        self.schedule: Schedule | None = None
        self.plain = self.final = False
        self.open = deque[Exchange]()
        #: Exchanges that have been opened, and those still to open though no site trains.
        self.count = self.flushes = 0
        self._grid, self._config, self._on_end = grid, config, on_end
        self._usual_size = 0.0

    def wake_s(self) -> float:
        return self.open[0].patient_until_s if self.open else math.inf

    def advance(self) -> None:
        """Take the replies that have come, and do all that follows from them."""
        owners = {key: member for member in self.members.values() for key in member.asked}
        places = {key: place for place, key in enumerate(owners)}
        replies = self._grid.pull_messages(list(owners)) if owners else []
        for key, reply in sorted(
            ((reply.metadata.reply_to_message_id, reply) for reply in replies),
            key=lambda pair: places[pair[0]],
        ):
            if asked := owners[key].asked.pop(key, None):
                self._take(owners[key], asked, reply)
        while True:
            if self.open and (not self.open[0].waiting or self._grid.now() >= self.wake_s()):
                self.commit(self.open.popleft())
            elif not self._begin():
                return

    def release(self, member: Member, reason: str) -> None:
        """Stop counting on a site's copy of the model, and end its call if that needs it."""
        member.replica = None
        for exchange in self.open:
            exchange.stop_waiting_for(member.name, self._grid.now())
        if member.call and not member.call.pauses and member.asked:
            return
        for key in member.asked:
            self._grid.abandon(key)
        member.asked = {}
        if member.call:
            self._on_end(member, reason)

    def drain(self, patience_s: float) -> None:
        """Wait for the open exchanges, the flushes and the awaited sites' turns."""
        until_s = self._grid.now() + patience_s
        while True:
            self.advance()
            owing = {name for name in self.awaited if self.members[name].asked}
            if not (self.open or owing):
                return
            if self._grid.now() < until_s:
                self._grid.wait(max(min(until_s, self.wake_s()) - self._grid.now(), 0))
                continue
            for name in sorted(owing.union(*(exchange.waiting for exchange in self.open))):
                log.warning("%s did not send its change by the deadline", name)
                self.release(self.members[name], "it never answered")
            until_s = self._grid.now() + patience_s

    def _begin(self) -> bool:
        """Open the next exchange, if one is due."""
        if not (schedule := self.schedule) or len(self.open) >= schedule.window:
            return False
        members = (self.members[site] for site in sorted(self.sites & self.members.keys()))
        ready = [m for m in members if m.takes_turns and m.open_turns < schedule.window]
        training = [m for m in ready if m.call and m.name in self.awaited]
        if not (training or self.flushes):
            for member in (m for m in ready if m.call and m.name in self.overdue):
                self._ask_late(member, schedule)
            return False
        fragment = Fragment()
        if self.flushes or any(member.trains_on(schedule) for member in training):
            fragment = schedule.fragments[self.count % len(schedule.fragments)]
            self.count += 1
        exchange = Exchange(fragment, self._grid.now(), self.plain, self.final)
        self.open.append(exchange)
        for member in ready:
            if member.name in self.awaited:
                self._ask(member, schedule, fragment, exchange)
            elif not self.flushes and fragment.pieces:
                self._ask_late(member, schedule)
        if not self.flushes:  # Even if most sites hang, the others end their calls in time.
            exchange.asked = len(exchange.waiting)
            most_s = (self._config.deadline_s or LEAST_DEADLINE_S) / DEADLINE_FACTOR
            longest_s = max(max(member.calls_s) for member in training)
            exchange.patient_until_s = exchange.began_s + max(most_s, 2 * longest_s)
        self.flushes = max(self.flushes - 1, 0)
        return True

    def _ask_late(self, member: Member, schedule: Schedule) -> None:
        """Give a site a turn that no exchange waits for."""
        member.late_uploads += 1
        own = schedule.fragments[member.late_uploads % len(schedule.fragments)]
        self._ask(member, schedule, own, None)

    def _ask(
        self, member: Member, schedule: Schedule, upload: Fragment, exchange: Exchange | None
    ) -> None:
        replica, content = member.replica, RecordDict()
        assert replica
        if any(
            each == upload or each not in schedule.fragments for each in replica.pending.values()
        ):
            upload = Fragment()  # Or a change would be sent twice.
        steps = 0 if self.flushes else member.next_steps(schedule.turns)
        replica.add_turn(content, steps=steps, upload=upload)
        size = array_bytes(content.array_records[CODED])
        (key,) = self._grid.push_messages([Message(content, member.node, MessageType.TRAIN)])
        member.asked[key] = Asked(size, False, replica.turns, upload, exchange)
        member.unbooked = member.unbooked[0] + size, member.unbooked[1]
        if exchange:
            exchange.waiting.add(member.name)

    def _take(self, member: Member, asked: Asked, reply: Message) -> None:
        if reply.has_error():
            self.release(member, reply.error.reason or "no reason")
            return
        content, timing = reply.content, self._grid.timing(reply.metadata.reply_to_message_id)
        member.down.add(asked.size_bytes, timing.s2c_s or 0)
        member.up.add(array_bytes(*content.array_records.values()), timing.c2s_s or 0)
        try:
            progress = Progress.pop(content, SYNC) or Progress(ended=True)
            if asked.upload.pieces and member.replica:
                self._take_upload(member, asked, content)
        except (KeyError, ValueError) as error:
            self.release(member, f"{REFUSED}: {error}")
            return
        if asked.exchange:
            asked.exchange.stop_waiting_for(member.name, self._grid.now())
        if call := member.call:
            call.taken += progress.steps
            call.compute_s += timing.compute_s
            call.download_s = timing.s2c_s if asked.is_task else call.download_s
            if progress.ended:
                call.upload_s = timing.c2s_s if asked.is_task else None
                self._on_end(member, content)
        elif asked.upload.pieces:
            self.costs.add_coding(asked.upload.weights, timing.compute_s)

    def _take_upload(self, member: Member, asked: Asked, content: RecordDict) -> None:
        data = from_array(content.array_records[CODED][UPLOAD])
        del content[CODED]
        member.unbooked = member.unbooked[0], member.unbooked[1] + data.nbytes
        assert member.replica
        settle = partial(member.replica.settle, asked.number)
        upload = Upload(asked.upload, data, self._share(member), settle)
        if asked.exchange and asked.exchange in self.open:
            asked.exchange.uploads[member.name] = upload
            return
        if fault := self._too_large(member, upload):
            raise ValueError(fault)
        for piece in asked.upload.pieces:
            self.model.add_late(piece, upload.weighted(piece))
        self._grid.charge_exchange(asked.upload.weights, 1)
        upload.settle(True)

    def _share(self, member: Member) -> float:
        """A site in its first call counts as the mean of the others."""
        sites = (
            self.members[n]
            for n in sorted(self.sites - self.overdue | {member.name})
            if n in self.members
        )
        weights = {m: m.examples * min(1 / m.pace, MOST_BOOST) for m in sites}
        return weights[member] / (len(weights) * fmean(filter(None, weights.values())))

    def _too_large(self, member: Member, upload: Upload) -> str | None:
        """A site with more data takes more steps, and so moves further."""
        usual = median_low(each.examples for each in self.members.values() if each.examples)
        most = self._config.max_norm_ratio * max(1, member.examples / usual) * self._usual_size
        if upload.size > most > 0:
            return f"its values are about {upload.size:.3g}, and usually {self._usual_size:.3g}"
        return None

    def commit(self, exchange: Exchange) -> None:
        began_s, fragment = self._grid.now(), exchange.fragment
        if not fragment.pieces:
            return
        self._usual_size = max(self._usual_size, exchange.usual_size())
        for site, upload in list(exchange.uploads.items()):
            if fault := self._too_large(self.members[site], upload):
                del exchange.uploads[site]
                self.release(self.members[site], f"{REFUSED}: {fault}")
        data = exchange.commit(self.model)
        for upload in exchange.uploads.values():
            upload.settle(data is not None)
        if data is None:
            log.warning("an exchange is aborted, since its step is not finite")
            return
        result, most_bytes = to_array(data), MOST_BACKLOG * size_bytes(self.model.weights)
        for member in self.members.values():
            if (replica := member.replica) and not replica.outdated:
                replica.results.append((fragment, result))
                replica.results_bytes += data.nbytes
                if replica.results_bytes > most_bytes:
                    replica.results, replica.outdated = [], True
                    if member.call and member.call.pauses:
                        self.release(member, "it fell too far behind the exchanges")
        self._grid.charge_exchange(fragment.weights, len(exchange.uploads))
        self.costs.add_step(fragment.weights, self._grid.now() - began_s)
