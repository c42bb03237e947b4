"""Phase 2 of Algorithm 2: give out a plan's tasks, and pass their updates to the method."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flcommon.arrays import size_bytes
from flcommon.records import array_bytes
from flserver.config import DEADLINE_FACTOR, LEAST_DEADLINE_S, TrainingConfig
from flserver.dispatch.clients import Clients, State
from flserver.dispatch.dispatcher import INSTANT_S, Dispatcher, EndedTask, Held, Task
from flserver.dispatch.gate import Gate
from flserver.dispatch.orders import Order
from flserver.dispatch.summing import Masks, Summation, of_like_scale
from flserver.grids.base import TimedGrid
from flserver.methods.base import Method
from flserver.planning.relaying import Relayed
from flserver.planning.round_planner import Plan
from flserver.results.rows import TRAINING, MetricRow, TaskRow, metric_rows, site_source
from flserver.update import Update, UpdateSum

log = logging.getLogger(__name__)

#: A task that is this many deadlines old is given up.
ABANDON_AFTER = 10
_POLL_S = 0.25  # how soon a real run notices that its target is reached


@dataclass
class Tally:
    """What a round has seen so far."""

    ended: list[TaskRow] = field(default_factory=list)
    #: Of each client's last update.
    metrics: dict[str, list[MetricRow]] = field(default_factory=dict)
    #: The arrays that any update had.
    names: set[str] = field(default_factory=set)
    #: The links and paths of its first try.
    network: dict[str, Any] | None = None
    merged_late: int = 0
    misfits: int = 0
    last_fault: str = "no client answered by the deadline"


class TaskRunner:
    def __init__(
        self,
        grid: TimedGrid,
        dispatcher: Dispatcher,
        method: Method,
        config: TrainingConfig,
        now: Callable[[], float],
        on_update: Callable[[TaskRow], None],
        number_tasks: bool,
    ) -> None:
        """`on_update` gets each sound update's row.

        With `number_tasks`, a task's config has `task`, by which an experiment seeds its client.
        """
        self.clients, self.tally = Clients(), Tally()
        self._grid, self._dispatcher, self._method, self._now = grid, dispatcher, method, now
        self._gate = Gate(config, alike=method.stage1.is_stock())
        self._deadline_s, self._on_update = config.deadline_s, on_update
        self._number_tasks = number_tasks
        self._longest_s = 0.0  # of the tasks expected or seen under this plan
        #: The clients whose updates are to be summed, and those updates once the gate passed them.
        self._summed: set[str] = set()
        self._held: list[Held] = []

    @property
    def deadline_s(self) -> float:
        return self._deadline_s or max(LEAST_DEADLINE_S, DEADLINE_FACTOR * self._longest_s)

    def run(self, orders: Mapping[str, Order], plan: Plan, stopped: Callable[[], bool]) -> None:
        """Train until the method has what it waits for, the deadline passes or the run stops."""
        method, round_, began_s = self._method, self._method.round_in_progress, self._now()
        self._longest_s = max(forecast.completion_s for forecast in plan.forecasts.values())
        round_.clients, round_.waiting = list(orders), set(plan.sync)
        round_.served &= set(self._dispatcher.tasks)  # A task of an earlier try is this round's.
        self._gate.begin_round()
        self.clients.schedule({client: began_s + s for client, s in plan.delays_s.items()})
        fallbacks = self._grid.fallbacks
        self._give_tasks(orders, plan, first=True)
        masks = Masks(self._grid, self._summed)
        masks.prepare(plan.relayed.summand_bytes)  # While the sites train.
        while not stopped():
            self.collect()
            if self._summed and self._summed.isdisjoint(self._dispatcher.tasks):
                if method.finished(round_):
                    self.judge()
                if not self._gate.waiting:
                    self._add_up(plan.relayed, masks)
            deadline_s = began_s + self.deadline_s
            if method.finished(round_) and (round_.received or self._gate.waiting):
                break
            if round_.now_s >= deadline_s - INSTANT_S:
                log.warning("round %d ends at its deadline", round_.number)
                break
            self._give_tasks(orders, plan)
            if not self.clients.which(State.TRAINING, State.OVERDUE, State.SCHEDULED):
                break
            wake_s = min(deadline_s, method.next_decision_s(), self.clients.next_start_s())
            self.wait(wake_s - self._now())
        self.judge()
        if self._summed and not stopped():
            self._add_up(plan.relayed, masks)
        plan.relayed.went_direct |= self._grid.fallbacks != fallbacks
        self._mark_overdue()

    def wait(self, longest_s: float) -> None:
        self._grid.wait(min(max(longest_s, 0.0), math.inf if self._grid.virtual else _POLL_S))

    def _update_round(self) -> None:
        round_ = self._method.round_in_progress
        round_.now_s = self._now()
        tasks = self._dispatcher.tasks
        round_.in_flight = {c: round_.number - task.row.round for c, task in tasks.items()}

    def _give_tasks(self, orders: Mapping[str, Order], plan: Plan, first: bool = False) -> None:
        """Start the idle clients whose time has come, asynchronous ones first.

        Only the `first` tasks of a round start together, and so can use its trees.
        """
        method, round_, clients = self._method, self._method.round_in_progress, self.clients
        self._update_round()
        clients.release_due(round_.now_s + INSTANT_S)
        idle = [client for client in orders if clients[client] is State.IDLE]
        idle.sort(key=lambda client: client in plan.sync)
        route, tasks = plan.relayed.download if first else None, []
        for client, settings in method.assign(idle, round_).items():
            forecast = plan.forecasts[client]
            clients.counts[client] = clients.counts.get(client, 0) + 1
            row = TaskRow(
                round_.number,
                client,
                "sync" if client in plan.sync else "async",
                forecast.s2c_s,
                forecast.compute_s,
                forecast.c2s_s,
                start_s=self._now(),
            )
            defaults = {"task": clients.counts[client]} if self._number_tasks else {}
            tasks.append(
                Task(row, orders[client], settings, defaults, method.model, method.version)
            )
            if client in plan.relayed.summed and client in plan.sync and first:
                tasks[-1].summed = True
                self._summed.add(client)
            if not route:
                self._dispatcher.send([tasks.pop()])
            clients[client] = State.TRAINING
            round_.served.add(client)
        if tasks:
            self._dispatcher.send(tasks, route)

    def _mark_overdue(self) -> None:
        for client, task in list(self._dispatcher.tasks.items()):
            age = (self._now() - task.row.start_s) / self.deadline_s
            if age >= ABANDON_AFTER:
                self._fail(self._dispatcher.abandon(client))
            elif age >= 1 or client in self._method.round_in_progress.waiting:
                self.clients[client] = State.OVERDUE
        self._update_round()

    def collect(self) -> None:
        """Take what has arrived."""
        self._update_round()
        method = self._method
        for ended in self._dispatcher.collect(
            method.round_in_progress.number, method.model, method.version
        ):
            self._take(ended)
            del ended  # Or its change is kept while the next is decoded.
        if not self.clients.which(State.TRAINING):
            self.judge()
        self._update_round()

    def _take(self, ended: EndedTask) -> None:
        if ended.update is None:
            self._fail(ended)
            return
        if ended.held and ended.row.client not in self._summed:  # It missed its sum.
            self._dispatcher.fetch_held(ended.held)
            return
        self._longest_s = max(self._longest_s, ended.update.took_s)
        if not ended.update.staleness:
            self._method.round_in_progress.waiting.discard(ended.row.client)
        self.clients[ended.row.client] = State.AT_GATE
        self._gate.waiting.append(ended)
        if self._gate.has_quorum():
            self.judge()

    def judge(self) -> None:
        """Pass the updates that have arrived through the gate, and on to the method."""
        for ended, fault in self._gate.judge_waiting():
            if fault or not ended.update:
                self._fail(self._dispatcher.refuse(ended, fault or ""))
            elif ended.held:
                self._held.append(ended.held)
            else:
                self._receive(ended.row, ended.update)

    def _add_up(self, relayed: Relayed, masks: Masks) -> None:
        """Get the held updates' sum. Those that are not in it are fetched direct."""
        held, self._held, self._summed, began_s = self._held, [], set(), self._now()
        if not (held and relayed.upload):
            return
        summation = Summation(self._grid, of_like_scale(held) or held, masks)
        try:
            summation.fetch(relayed.upload, self.deadline_s)
            spent_s, total = self._now() - began_s, summation.total(self._dispatcher.given())
            direct = [each.direct for each in held if each.direct.client in summation.added]
            self._method.receive_sum(UpdateSum(total, direct))
            relayed.went_direct |= summation.came_direct
            relayed.rest |= bool(summation.silent)  # A site may only be slower than was forecast.
        except ValueError as error:
            log.warning("a relayed sum is wrong, so the updates come direct: %s", error)
            summation.added, relayed.went_direct, relayed.rest = {}, True, True
        for each in held:
            row, wire_bytes = each.task.row, self._grid.wire_bytes
            if reply := summation.added.get(row.client):
                size = row.c2s_bytes + wire_bytes(array_bytes(*reply.array_records.values()))
                relayed.direct_bytes.append(size)
                size += wire_bytes(summation.summand_bytes)
                row = replace(row, c2s_s=(row.c2s_s or 0) + spent_s, c2s_bytes=size)
                relayed.uploads_s.append(row.c2s_s or 0)
                self._grid.charge_merge(size_bytes(each.direct.base))
                self._close(row, each.direct, merged=True)
            elif row.client in summation.silent:
                self._fail(self._dispatcher.unanswered(row))
            else:
                self._dispatcher.fetch_held(each)
                self.clients[row.client] = State.TRAINING
                self._method.round_in_progress.waiting.add(row.client)
        self._update_round()

    def _receive(self, row: TaskRow, update: Update) -> None:
        method, round_ = self._method, self._method.round_in_progress
        self._grid.charge_merge(size_bytes(update.base))
        round_.now_s = self._now()
        barred = update.late and method.must_wait_for_all
        self._close(row, update, merged=not barred and method.receive(update, round_))

    def _close(self, row: TaskRow, update: Update, merged: bool) -> None:
        """Close a task whose sound update the method has seen."""
        round_, tally = self._method.round_in_progress, self.tally
        self.clients[update.client] = State.IDLE
        if merged:
            self._dispatcher.commit(update)
        self._on_update(row)
        round_.received += 1
        tally.merged_late += merged and update.late
        tally.ended.append(replace(row, outcome="merged" if merged else "dropped"))
        tally.names.update(update.sent)
        source = site_source(update.client)
        tally.metrics[source] = metric_rows(row.round, source, update.metrics, TRAINING)

    def _fail(self, ended: EndedTask) -> None:
        """Close a task that gave no usable update."""
        row, tally, round_ = ended.row, self.tally, self._method.round_in_progress
        what = "update is refused" if row.outcome == "refused" else "task failed"
        tally.last_fault = f"{row.client}'s {what}: {ended.fault}"
        log.warning("round %d: %s", round_.number, tally.last_fault)
        tally.ended.append(row)
        tally.misfits += ended.misfit
        self.clients[row.client] = State.FAILED
        round_.waiting.discard(row.client)
