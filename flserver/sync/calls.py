"""The grid as the round loop sees it: a task is one call of an app, however many turns it takes."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from flcommon import flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs.header import HEADER
from flcommon.records import array_bytes, model_key
from flcommon.sync import DECLARED, SYNC, Declaration, Invitation, Turn
from flserver.aggregation.outer_step import OuterStep
from flserver.config import TrainingConfig
from flserver.grids.base import Route, TimedGrid, Timing
from flserver.methods.base import Method
from flserver.sync.exchange import GlobalModel
from flserver.sync.member import Asked, Call, Member, Replica
from flserver.sync.pipeline import Pipeline
from flserver.sync.rounds import Rounds
from flserver.update import Update


class Calls(TimedGrid if TYPE_CHECKING else object):  # type: ignore[misc]
    """Wraps `grid`. Messages pass through unless their site holds the model."""

    def __init__(self, grid: TimedGrid, method: Method, config: TrainingConfig, codec: str) -> None:
        self._grid, self._method = grid, method
        model = GlobalModel(method.outer or OuterStep(1, 0))
        self._pipeline = Pipeline(grid, model, config, self._end)
        self._members = self._pipeline.members
        self.rounds = Rounds(grid, method, self._pipeline, codec)
        self._replies: dict[str, tuple[Message, Timing]] = {}
        self._timings: dict[str, Timing] = {}
        self._news = False  # Whether a call has ended since the last wait.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def declared(self, sites: Collection[str]) -> frozenset[str]:
        """The arrays that all of these sites' loops train, where replies carry them."""
        known = [m.declaration for site in sites if (m := self._members.get(site)) and m.examples]
        trained = [declaration.trained - declaration.left_out for declaration in known]
        return frozenset.intersection(*trained) if trained else frozenset()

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
        has_moved, declaration = self.rounds.has_moved(), member.declaration
        keep = self.rounds.keeps and (bool(declaration.kept) or not has_moved)
        content[DECLARED] = Invitation(key=key, keep=keep).record()
        if not keep:
            self.rounds.must_flush = True
            return
        pauses = bool(self._pipeline.schedule and declaration.kept and declaration.pauses)
        replica, record = member.replica, content.array_records[key]
        if replica and replica.lacks_less_than(record) and HEADER not in content:
            self._hold(member, content, key, steps=1 if pauses else None)
        else:
            self._pipeline.release(member, "it is sent the whole model")
            if has_moved:
                content[key] = self.rounds.present(record)
            member.replica = Replica(dict(record))
            if pauses:
                content[SYNC] = Turn(steps=1).record()
        member.call = Call(task, self._grid.now(), pauses)
        self.rounds.must_flush |= not pauses

    def _hold(self, member: Member, content: RecordDict, key: str, **turn: Any) -> None:
        assert member.replica
        record, sent = content.array_records[key], member.replica.sent
        held = self._pipeline.model.weights.keys() | member.declaration.tied.keys()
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
        self._news = True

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
        news, self._news = self._news, False
        if not (news and self._replies):
            self._grid.wait(max(min(timeout_s, self._pipeline.wake_s() - self._grid.now()), 0))

    def check(self, declaration: Declaration, model: Arrays) -> None:
        """Raises ValueError if a declaration does not fit the model."""
        if declaration.left_out and not self.rounds.keeps:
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
            self.rounds.must_flush |= not member.declaration.pauses
            if not member.declaration.kept:
                member.replica = None

    def forget(self, site: str) -> None:
        """A site's task gave no update. The round's means go on without it."""
        self._pipeline.sites.discard(site)
        if member := self._members.get(site):
            self._pipeline.release(member, "its task failed")
