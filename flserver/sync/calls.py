"""The grid as the round loop sees it: a task is one call of an app, however many turns it takes."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from flcommon import flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import AUTO, NONE
from flcommon.codecs.header import HEADER
from flcommon.codecs.lowbit import EXACT_BITS
from flcommon.npy import as_view
from flcommon.records import array_bytes, from_array, model_key, to_array
from flcommon.sync import DECLARED, SYNC, Declaration, Invitation, Piece, Turn
from flserver.aggregation.outer_step import OuterStep
from flserver.config import TrainingConfig
from flserver.grids.base import Route, TimedGrid, Timing
from flserver.methods.base import Method
from flserver.results.rows import TaskRow
from flserver.sync.exchange import GlobalModel
from flserver.sync.member import Asked, Call, Link, Member, Replica
from flserver.sync.pipeline import Pipeline
from flserver.sync.schedule import Schedule, coded, slow_sites
from flserver.update import Update

log = logging.getLogger(__name__)

_BITS = {AUTO: None, NONE: EXACT_BITS, "int8": 8, "int4": 4}


class Calls(TimedGrid if TYPE_CHECKING else object):  # type: ignore[misc]
    """Wraps `grid`. Messages pass through unless their site holds the model."""

    def __init__(self, grid: TimedGrid, method: Method, config: TrainingConfig, codec: str) -> None:
        self._grid, self._method = grid, method
        self._keeps = bool(method.outer and grid.pipelines and codec in _BITS)
        self._bits = _BITS.get(codec)
        self._model = GlobalModel(method.outer or OuterStep(1, 0))
        self._pipeline = Pipeline(grid, self._model, config, self._end)
        self._members = self._pipeline.members
        self._tied: dict[str, str] = {}
        self._replies: dict[str, tuple[Message, Timing]] = {}
        self._timings: dict[str, Timing] = {}
        #: Whether sites held the model when this round was planned.
        self.active = False
        self._must_flush, self._first_exchange = False, 0
        self._trained_s, self._coarsest = 0.0, EXACT_BITS

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    @property
    def codec(self) -> str | None:
        """The coarsest of the exchanges, if they took any."""
        return None if self._coarsest == EXACT_BITS else f"int{self._coarsest}"

    def declared(self, sites: Collection[str]) -> frozenset[str]:
        """The arrays that all of these sites' loops train, where replies carry them."""
        known = [m.declaration for site in sites if (m := self._members.get(site)) and m.examples]
        trained = [declaration.trained - declaration.left_out for declaration in known]
        return frozenset.intersection(*trained) if trained else frozenset()

    def sites_hold_model(self) -> bool:
        return bool(self._model.weights)

    def paused(self) -> set[str]:
        """The sites that are in the middle of a call, and can take no other message."""
        return {name for name, m in self._members.items() if m.call and m.call.pauses}

    def plan(self, sites: Collection[str], overdue: Collection[str]) -> set[str]:
        """Set the round's schedule, and return the sites that it need not wait for."""
        pipeline, method, model = self._pipeline, self._method, self._model.weights
        members = [m for m in self._members.values() if m.name in sites and m.declaration.kept]
        pipeline.sites, pipeline.schedule, self.active = set(sites), None, bool(members)
        pipeline.plain = method.settles and method.round_in_progress.is_closing
        pausing = [m for m in members if m.declaration.pauses and m.name not in overdue]
        slow: set[str] = set()
        if method.leaves_slow_sites and not method.round_in_progress.is_closing:
            call_s = {m.name: min(m.calls_s) for m in pausing if len(m.calls_s) > 1}
            slow = slow_sites(call_s, {m.name: m.examples for m in pausing})
        if not (usual := [m for m in pausing if m.name not in slow]):
            return set()
        round_s = max(min(member.calls_s) for member in usual)
        steps = max(usual, key=lambda member: min(member.calls_s)).declaration.steps
        for member in members:
            member.pace = round_s / min(member.calls_s) if member.name in slow else 1.0
        if method.exchanges is None:
            pipeline.schedule = pipeline.costs.overlapping(model, steps, round_s, self._bits)
        elif method.exchanges > 1:
            bits = self._bits or pipeline.costs.finest_bits(model, round_s / method.exchanges, 4)
            pipeline.schedule = Schedule(coded(model, 1, bits), method.exchanges)
        if not pipeline.schedule and (self.paused() or slow):  # Their loops go on only in turns.
            bits = self._bits or pipeline.costs.finest_bits(model, round_s, 4)
            pipeline.schedule = Schedule(coded(model, 1, bits), 1)
        if schedule := pipeline.schedule:
            self._coarsest = min(self._coarsest, schedule.fragments[0].bits)
            log.info(
                "round %d: %d fragments at %d bits, each every %.3g steps",
                method.round_in_progress.number,
                len(schedule.fragments),
                schedule.fragments[0].bits,
                steps * len(schedule.fragments) / schedule.turns,
            )
        return slow

    def wait_for(self, sites: frozenset[str]) -> frozenset[str]:
        self._pipeline.awaited = set(sites)
        return sites

    def round_bytes(self) -> int:
        """What a site that holds the model sends in this round; 0 if none holds it."""
        if not self.active:
            return 0
        schedule = self._pipeline.schedule or self._flush_schedule(final=False)
        size = sum(fragment.size_bytes for fragment in schedule.fragments)
        return self._grid.wire_bytes(size * schedule.turns // len(schedule.fragments))

    def invite(self, site: str, task: Message, key: str) -> None:
        """Ask a site to declare its loop. One that holds the model is sent only what it lacks."""
        if not self._method.invites:
            return
        member, content = self._members.get(site), task.content
        if not member or member.node != task.metadata.dst_node_id:
            if member:
                self._pipeline.release(member, "it joined anew")
            member = self._members[site] = Member(site, task.metadata.dst_node_id)
        # A reply that holds its arrays counts as a change to the round's first model.
        has_moved = self._pipeline.count != self._first_exchange
        keep = self._keeps and (bool(member.declaration.kept) or not has_moved)
        content[DECLARED] = Invitation(key=key, keep=keep).record()
        if not keep:
            self._must_flush = True
            return
        pauses = bool(self._pipeline.schedule and member.declaration.pauses)
        replica, record = member.replica, content.array_records[key]
        if replica and replica.lacks_less_than(record) and HEADER not in content:
            self._hold(member, content, key, steps=1 if pauses else None)
        else:
            self._pipeline.release(member, "it is sent the whole model")
            if has_moved:
                content[key] = self._present(record)
            member.replica = Replica(dict(record))
            if pauses:
                content[SYNC] = Turn(steps=1).record()
        member.call = Call(task, self._grid.now(), pauses)
        self._must_flush |= not pauses

    def _present(self, record: ArrayRecord) -> ArrayRecord:
        """The round's first model, with the steps that have been taken since."""
        weights = {name: self._model.weights.get(self._tied.get(name, name)) for name in record}
        return ArrayRecord(
            {
                name: old if new is None else to_array(new.astype(from_array(old, False).dtype))
                for (name, old), new in zip(record.items(), weights.values(), strict=True)
            }
        )

    def _hold(self, member: Member, content: RecordDict, key: str, **turn: Any) -> None:
        assert member.replica
        record, sent = content.array_records[key], member.replica.sent
        held = self._model.weights.keys() | member.declaration.tied.keys()
        lacking = {n: a for n, a in record.items() if n not in held and sent.get(n) != a}
        member.replica.sent = {name: array for name, array in record.items() if name not in held}
        content[key] = ArrayRecord(lacking)
        member.replica.add_turn(content, names=list(record), **turn)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        nodes = {m.node: m for m in self._members.values() if m.takes_turns and not m.call}
        for message in messages:
            member, content = nodes.get(message.metadata.dst_node_id), message.content
            evaluates = message.metadata.message_type.startswith(MessageType.EVALUATE)
            if member and evaluates and HEADER not in content:
                key = model_key(content, None)
                if member.replica and member.replica.lacks_less_than(content.array_records[key]):
                    self._hold(member, content, key)
        return self._pushed(messages, self._grid.push_messages(messages))

    def push_relayed(
        self, messages: Sequence[Message], shared: ArrayRecord, route: Route
    ) -> list[str]:
        return self._pushed(messages, self._grid.push_relayed(messages, shared, route))

    def _pushed(self, messages: Sequence[Message], ids: Iterable[str]) -> list[str]:
        ids, calling = list(ids), {id(m.call.task): m for m in self._members.values() if m.call}
        for message, key in zip(messages, ids, strict=True):
            if (member := calling.get(id(message))) and member.call:
                size = array_bytes(*message.content.array_records.values())
                member.asked[key] = Asked(size, is_task=True)
                member.call.task = flower_internals.with_content(message, RecordDict())
                flower_internals.stamp(member.call.task, key)
        return ids

    def _end(self, member: Member, outcome: RecordDict | str) -> None:
        """End a call with the app's reply, or with the reason why there is none."""
        call, member.call = member.call, None
        assert call
        if isinstance(outcome, str):
            reply = flower_internals.failed_reply(call.task, outcome)
        else:
            reply = flower_internals.reply_to(call.task, outcome)
            member.calls_s = (*member.calls_s[-1:], call.compute_s)
        waited_s = self._grid.now() - call.began_s - (call.download_s or 0) - call.compute_s
        upload_s = max(waited_s, 0) if call.upload_s is None else call.upload_s
        timing = Timing(call.download_s, call.compute_s, upload_s)
        self._replies[call.task.metadata.message_id] = reply, timing

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._pipeline.advance()
        wanted, own = list(message_ids), self._open_calls().keys() | self._replies.keys()
        replies = list(self._grid.pull_messages([key for key in wanted if key not in own]))
        for key in [key for key in self._replies if key in wanted]:
            reply, timing = self._replies.pop(key)
            replies.append(reply)
            if reply.has_content():
                self._timings[key] = timing
        return replies

    def _open_calls(self) -> dict[str, Member]:
        return {m.call.task.metadata.message_id: m for m in self._members.values() if m.call}

    def timing(self, message_id: str) -> Timing:
        return self._timings.pop(message_id, None) or self._grid.timing(message_id)

    def abandon(self, message_id: str) -> None:
        if member := self._open_calls().get(message_id):
            member.call = None
            self._pipeline.release(member, "it was given up")
        elif not self._replies.pop(message_id, None):
            self._grid.abandon(message_id)

    def wait(self, timeout_s: float) -> None:
        self._pipeline.advance()
        if not self._replies:
            self._grid.wait(max(min(timeout_s, self._pipeline.wake_s() - self._grid.now()), 0))

    def check(self, declaration: Declaration, model: Arrays) -> None:
        """Raises ValueError if a declaration does not fit the model."""
        if declaration.left_out and not self._keeps:
            raise ValueError("it leaves arrays out of its reply, and was not asked to")
        for name in declaration.left_out | declaration.trained:
            if name not in model or model[name].dtype.kind != "f":
                raise ValueError(f"it declares {name[:80]!r}, which is no float array of the model")
        for name, first in declaration.tied.items():
            if first not in declaration.kept or not np.array_equal(model[name], model[first]):
                raise ValueError(f"it ties array {name!r} to one that is not the same")

    def admit(self, update: Update) -> None:
        """Note that a site's reply was merged."""
        if member := self._members.get(update.client):
            member.declaration = update.declaration or Declaration()
            member.examples = update.examples
            member.merged_in = self._method.round_in_progress.number
            self._must_flush |= not member.declaration.pauses
            if not member.declaration.kept:
                member.replica = None

    def forget(self, site: str) -> None:
        """A site's task gave no update. The round's means go on without it."""
        self._pipeline.sites.discard(site)
        if member := self._members.get(site):
            self._pipeline.release(member, "its task failed")

    def measured(self, rows: Sequence[TaskRow]) -> Sequence[TaskRow]:
        """For the controller: rows with the time and bytes of all that their sites exchanged."""
        if not self.active:
            return rows
        number, wire_bytes = self._method.round_in_progress.number, self._grid.wire_bytes
        return [
            replace(
                row,
                round=number,
                s2c_s=member.down.sending_s(),
                c2s_s=member.up.sending_s(),
                s2c_bytes=wire_bytes(member.down.size_bytes),
                c2s_bytes=wire_bytes(member.up.size_bytes),
            )
            for row in rows
            if (member := self._members.get(row.client))
        ]

    def finish(self, before: Arrays, rows: list[TaskRow], deadline_s: float) -> list[TaskRow]:
        """After the merge of a round that began with `before`: end its exchanges, and publish them.

        Return the round's rows with what their sites' turns took.
        """
        method, pipeline, began_s = self._method, self._pipeline, self._grid.now()
        number = method.round_in_progress.number
        pipeline.awaited = {
            m.name for m in self._members.values() if m.merged_in == number and not m.call
        }
        pipeline.drain(deadline_s)
        self._adopt(before, number)
        if not self._model.weights:
            self._first_exchange = pipeline.count
            return rows
        self._trained_s += max((row.compute_s or 0 for row in rows), default=0)
        self._learn()
        final = number == method.round_in_progress.last
        if final or self._must_flush:
            pipeline.schedule, pipeline.final = self._flush_schedule(final), final
            pipeline.plain |= not self._must_flush  # The calls' own exchanges took the step.
            pipeline.flushes, self._must_flush = pipeline.schedule.turns, False
            self._coarsest = min(self._coarsest, pipeline.schedule.fragments[0].bits)
            pipeline.drain(deadline_s)
            self._learn()
        pipeline.schedule = None
        weights = {
            n: as_view(a.astype(before[n].dtype, copy=False))
            for n, a in self._model.weights.items()
        }
        method.publish(
            method.model | weights | {n: weights[first] for n, first in self._tied.items()}
        )
        self._first_exchange = pipeline.count
        return [self._booked(row, self._grid.now() - began_s) for row in rows]

    def _adopt(self, before: Arrays, number: int) -> None:
        """Exchange the arrays that sites have begun to keep, and add what others sent of them."""
        model, merged = self._model, self._method.model
        members = [member for member in self._members.values() if member.merged_in == number]
        kept = {name for member in members for name in member.declaration.kept}
        new = [name for name in before if name in kept - model.weights.keys()]
        for name in new:
            model.weights[name] = before[name].astype(np.promote_types(before[name].dtype, "f4"))
        # As under Flower, the replies say what the model is.
        gone = [n for n in model.weights if n not in merged or merged[n].shape != before[n].shape]
        for name in gone:
            model.drop(name)
        for member in self._members.values():
            if member.replica and (new or gone) and member not in members:
                self._pipeline.release(member, "its copy of the model is out of date")
        if members:
            self._tied = {n: first for m in members for n, first in m.declaration.tied.items()}
        for name in model.weights:
            if merged[name] is not before[name]:
                model.add_late(Piece(name, before[name].shape), merged[name] - before[name])

    def _flush_schedule(self, final: bool) -> Schedule:
        """For an exchange after the calls. What it rounds away is made up for, but in the end."""
        costs, model = self._pipeline.costs, self._model.weights
        members = [m for m in self._members.values() if m.declaration.kept and m.calls_s]
        call_s = max((member.calls_s[-1] for member in members), default=0)
        steps = max((m.declaration.steps * m.declaration.pauses for m in members), default=0)
        goes_on = not final and costs.overlapping(model, steps, call_s, None)
        trained_s = self._trained_s if final else call_s
        bits = self._bits or costs.finest_bits(model, trained_s, 2 if goes_on else 4)
        return costs.at_once(model, bits)

    def _learn(self) -> None:
        """Take the slowest links' times for the next schedule."""
        members = [member for member in self._members.values() if member.down.messages]
        self._pipeline.costs.learn([(member.down, member.up) for member in members])
        for member in members:
            member.down, member.up = Link(), Link()

    def _booked(self, row: TaskRow, waited_s: float) -> TaskRow:
        if not (member := self._members.get(row.client)):
            return row
        down, up = map(self._grid.wire_bytes, member.unbooked)
        member.unbooked = 0, 0
        if member.name in self._pipeline.awaited and row.c2s_s is not None and not row.staleness:
            row = replace(row, c2s_s=row.c2s_s + waited_s)
        return replace(row, s2c_bytes=row.s2c_bytes + down, c2s_bytes=row.c2s_bytes + up)

    def state(self) -> dict[str, Any]:
        residual = self._model.residual.state()
        return {"residual": residual, "trained_s": self._trained_s, "coarsest": self._coarsest}

    def restore(self, state: dict[str, Any]) -> None:
        if state:
            self._model.residual.restore(state["residual"])
            self._trained_s, self._coarsest = state["trained_s"], state["coarsest"]
