"""Tasks in flight: at most one for each client, from its message to its update."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from flcommon import arrays, flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs.header import CHANGE, HEADER, NEEDS_WHOLE_MODEL, SUM
from flcommon.codecs.outline import Part
from flcommon.records import array_bytes, from_array, from_record, model_key, to_record
from flcommon.sync import DECLARED, Declaration
from flserver.aggregation.stage1 import Stage1
from flserver.dispatch.channel import Channel
from flserver.dispatch.orders import Order
from flserver.grids.base import Route
from flserver.results.rows import TaskOutcome, TaskRow
from flserver.sync.calls import Calls
from flserver.sync.pipeline import REFUSED
from flserver.update import Update
from hybridflow_utils.errors import InputError

log = logging.getLogger(__name__)

INSTANT_S = 1e-9


@dataclass
class Task:
    row: TaskRow
    order: Order
    #: Entries for the task's config: those that the method needs, and those that the app may set.
    settings: Mapping[str, Any]
    defaults: Mapping[str, Any]
    base: Arrays
    version: int
    #: Whether the client is to hold its update back for a sum.
    summed: bool = False
    message_id: str = ""
    #: The arrays of `base` that the client was sent.
    names: tuple[str, ...] = ()
    resent: bool = False
    #: The update of the other arrays, while those that were held back are fetched direct.
    partial: Update | None = None


@dataclass(frozen=True)
class EndedTask:
    """A task that has ended, with its update or the reason why there is none."""

    row: TaskRow
    update: Update | None = None
    fault: str = ""
    #: Whether the reply has a form that no model could have fitted.
    misfit: bool = False
    #: The arrays that its site holds back for a sum. `update` is then of the other arrays.
    held: "Held | None" = None


@dataclass(frozen=True)
class Held:
    """A task whose site holds arrays back: their outlines, and the update of the other arrays."""

    task: Task
    parts: Mapping[str, Part]
    direct: Update

    def too_wide(self) -> str | None:
        """An array whose scales its norm does not explain. They would blunt everyone's sum."""
        for name, part in self.parts.items():
            if arrays.norm([part.scales.bounds()]) > part.most_norm(self.task.base[name]):
                return name
        return None


class Dispatcher:
    def __init__(
        self, grid: Calls, channel: Channel, stage1: Stage1, now: Callable[[], float]
    ) -> None:
        self.tasks: dict[str, Task] = {}
        self._grid, self._channel, self._stage1, self._now = grid, channel, stage1, now

    def send(self, tasks: Sequence[Task], route: Route | None = None) -> None:
        """Send each client the model `task.base`. With a route, what most get alike is relayed."""
        messages = [self._message(task) for task in tasks]
        models = [m.content[k] for t, m in zip(tasks, messages, strict=True) if (k := t.order.key)]
        uses = Counter(map(id, models))
        shared = max(models, key=lambda record: uses[id(record)], default=None)
        if route and isinstance(shared, ArrayRecord) and shared and uses[id(shared)] > 1:
            ids = self._grid.push_relayed(messages, shared, route)
        else:
            ids = list(self._grid.push_messages(messages))
        for task, message, message_id in zip(tasks, messages, ids, strict=True):
            task.row = replace(task.row, s2c_bytes=self._payload(message.content))
            task.message_id, self.tasks[task.row.client] = message_id, task

    def _message(self, task: Task) -> Message:
        client, content = task.row.client, task.order.content()
        if task.settings and not content.config_records:
            content["config"] = ConfigRecord()
        for name, config in list(content.config_records.items())[:1]:
            content[name] = ConfigRecord({**task.defaults, **config, **task.settings})
        if task.order.key:
            self._channel.publish(self._stage1.shared_part(task.base))
            self._channel.load(client, content, task.order.key)
            task.names = tuple(self._channel.model)
        if task.summed and HEADER in content:
            content[SUM] = ConfigRecord()
        message = task.order.as_message(content, task.row.round)
        if task.order.key:
            self._grid.invite(client, message, task.order.key)
        return message

    def fetch_held(self, held: Held) -> None:
        """Ask for the arrays that a client held back, direct. The task is then in flight again."""
        task = held.task
        request = task.order.as_message(RecordDict({SUM: ConfigRecord()}), task.row.round)
        (task.message_id,) = self._grid.push_messages([request])
        task.partial, self.tasks[task.row.client] = held.direct, task

    def _payload(self, content: RecordDict) -> int:
        return self._grid.wire_bytes(array_bytes(*content.array_records.values()))

    def collect(self, number: int, model: Arrays, version: int) -> Iterator[EndedTask]:
        """The tasks that have ended since the last call, decoded one at a time.

        A client that lacks what its task builds on is sent `model`, whole.
        """
        by_id = {task.message_id: task for task in self.tasks.values()}
        replies = list(self._grid.pull_messages(list(by_id)))[::-1] if by_id else []
        while replies:
            task = by_id.pop(replies[-1].metadata.reply_to_message_id, None)
            if task is None:
                log.warning("ignored a reply that answers no open task")
                replies.pop()
                continue
            client = task.row.client
            del self.tasks[client]
            if replies[-1].has_content():
                if task.partial:
                    yield self._complete(task, task.partial, replies.pop().content, number)
                else:
                    yield self._read(task, replies.pop(), number)
                continue
            error = replies.pop().error
            reason = error.reason or "no reason"
            if NEEDS_WHOLE_MODEL in reason and not task.resent:
                log.info("%s does not hold the last model, and gets the whole one", client)
                self._channel.forget(client)
                task.resent, task.base, task.version = True, model, version
                self.send([task])
            elif flower_internals.is_legacy_failure(reason):
                raise InputError(
                    f"{client} runs a legacy NumPyClient or client_fn. Register its training "
                    "with @app.train(), as Flower's guide to the Message API shows"
                )
            else:
                refused = reason.startswith(REFUSED)
                yield self._without_update(task.row, "refused" if refused else "failed", reason)

    def abandon(self, client: str) -> EndedTask:
        task = self.tasks.pop(client)
        self._grid.abandon(task.message_id)
        return self.unanswered(task.row)

    def unanswered(self, row: TaskRow) -> EndedTask:
        return self._without_update(row, "failed", "it never answered")

    def _without_update(self, row: TaskRow, outcome: TaskOutcome, fault: str) -> EndedTask:
        self._channel.forget(row.client)
        self._grid.forget(row.client)
        return EndedTask(replace(row, outcome=outcome), fault=fault[:2000])

    def given(self) -> Arrays:
        """The model as the apps of the latest tasks got it."""
        return self._channel.given()

    def commit(self, update: Update) -> None:
        """Note that an update was merged, so that its client keeps its residual."""
        self._channel.merged.add(update.client)
        self._grid.admit(update)

    def refuse(self, ended: EndedTask, fault: str) -> EndedTask:
        return self._without_update(ended.row, "refused", fault)

    def _weighted_metrics(self, content: RecordDict) -> tuple[MetricRecord, float]:
        """A reply's metrics and its count of examples, which a user's own rule may do without."""
        key, records = self._stage1.examples_key, list(content.metric_records.values())
        metrics = next((record for record in records if key in record), None)
        if metrics is None and not self._stage1.is_stock():
            return records[0] if records else MetricRecord(), 1
        if metrics is None or not isinstance(examples := metrics[key], int | float):
            raise ValueError(f"its metrics have no number '{key}'")
        return metrics, examples

    def _read(self, task: Task, reply: Message, number: int) -> EndedTask:
        content, timing = reply.content, self._grid.timing(task.message_id)
        row = task.row = replace(
            task.row,
            **vars(timing),
            staleness=number - task.row.round,
            c2s_bytes=self._payload(content),
        )
        took_s = self._now() - row.start_s
        try:
            metrics, examples = self._weighted_metrics(content)
            if declaration := Declaration.pop(content, DECLARED):
                self._grid.check(declaration, task.base)
            if SUM in content and not task.summed:
                raise ValueError("it holds arrays back, and was not asked to")
            key, trained, held, rest = self._decode(task, content)
        except ValueError as error:
            return replace(self._without_update(row, "refused", str(error)), misfit=True)
        left_out = {name: task.base[name] for name in declaration.left_out} if declaration else {}
        absent = held.keys() | left_out
        reply, sent = flower_internals.with_content(reply, rest), (*trained, *sorted(absent))
        del content
        gc.collect(0)  # Flower's `array_records` and its like leave cycles that hold the reply.
        base = {n: old for n, old in task.base.items() if n not in absent} if absent else task.base
        trained = {n: a for n, a in trained.items() if n in base and a.shape == base[n].shape}
        update = Update(
            row.client,
            base,
            arrays.Change(base, trained),
            examples,
            staleness=number - row.round,
            version=task.version,
            awaited=row.mode == "sync",
            took_s=took_s,
            metrics=metrics,
            reply=reply,
            key=key,
            sent=sent,
            declaration=declaration,
            left_out=left_out,
        )
        update = self._stage1.admit(update)
        return EndedTask(row, update, held=Held(task, held, update) if held else None)

    def _decode(
        self, task: Task, content: RecordDict
    ) -> tuple[str, Arrays, dict[str, Part], RecordDict]:
        """The name of a reply's model, its arrays, those held back, and the records that stay."""
        client, rest = task.row.client, {n: r for n, r in content.items() if n not in (HEADER, SUM)}
        is_as_sent = self._stage1.as_flower and not content.get(HEADER)
        try:
            key = model_key(content, task.order.key)
        except ValueError:
            if self._stage1.is_stock() or not is_as_sent:
                raise
            return "", {}, {}, RecordDict(rest)  # The user's own rule knows what to make of it.
        sent = from_record(content.array_records[key]) if is_as_sent else {}
        if is_as_sent:  # It need not fit the model, and stays in the reply.
            rest[key], content = to_record(sent), RecordDict({**content, key: ArrayRecord()})
        else:
            del rest[key]
        decoded, held = self._channel.read(client, content, key, task.base, task.names)
        return key, sent | decoded, held, RecordDict(rest)

    def _complete(self, task: Task, update: Update, content: RecordDict, number: int) -> EndedTask:
        """Add the arrays that were held back to an update."""
        row = replace(
            task.row,
            c2s_s=self._grid.timing(task.message_id).c2s_s,
            c2s_bytes=task.row.c2s_bytes + self._payload(content),
            staleness=number - task.row.round,
        )
        whole = {name: array for name, array in task.base.items() if name not in update.left_out}
        base = {name: whole[name] for name in task.names if name in whole.keys() - update.base}
        try:
            trained = self._channel.decode(from_array(content.array_records[CHANGE][CHANGE]), base)
        except (KeyError, ValueError) as error:
            return replace(self._without_update(row, "refused", str(error)), misfit=True)
        update = replace(
            update,
            base=whole,
            change=arrays.Change(whole, update.model() | trained),
            staleness=number - row.round,
            took_s=self._now() - row.start_s,
        )
        return EndedTask(row, update)
