"""The round loop: Algorithm 2, for every method and on every grid."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any

from flwr.app import ConfigRecord

from flserver.aggregation.strategy import Roster
from flserver.config import TrainingConfig
from flserver.dispatch.channel import Channel
from flserver.dispatch.dispatcher import Dispatcher, EndedTask, Order
from flserver.dispatch.gate import Gate
from flserver.errors import RunError
from flserver.grids.base import TimedGrid
from flserver.methods.base import Method, Round
from flserver.planning.controller_link import ControllerLink
from flserver.planning.past_times import PastTimes
from flserver.planning.round_planner import Plan, RoundPlanner
from flserver.results.recorder import Entry, Recorder
from flserver.results.rows import RoundRow, TaskRow
from sdn_protocol.client import Controller

log = logging.getLogger(__name__)

#: The default deadline: a multiple of the longest task, a floor, and the wait for a first task.
DEADLINE_FACTOR, LEAST_DEADLINE_S, FIRST_DEADLINE_S = 4.0, 300.0, 3600.0
#: A task that is this many deadlines old is given up.
ABANDON_AFTER = 10
#: Tries at a round that bring no update, before the run fails.
FRUITLESS_TRIES = 5
_POLL_S = 0.25  # how soon a real run notices that its target is reached
_INSTANT_S = 1e-9


@dataclass
class _Tally:
    """What a round has seen so far."""

    ended: list[TaskRow] = field(default_factory=list)
    unjudged: list[EndedTask] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)
    merged_late: int = 0
    last_fault: str = "no client answered by the deadline"


class RoundLoop:
    def __init__(
        self,
        grid: TimedGrid,
        method: Method,
        channel: Channel,
        recorder: Recorder,
        config: TrainingConfig,
        train_config: ConfigRecord,
        controller: Controller | None,
        server_address: str,
        seed: int,
    ) -> None:
        self._grid, self._method, self._channel, self._recorder = grid, method, channel, recorder
        self._config, self._train_config, self._seed = config, train_config, seed
        self._history, self._gate = PastTimes(), Gate(config)
        self._advisor = ControllerLink(controller, server_address, grid.now)
        self._dispatcher = Dispatcher(grid, channel, method.stage1.examples_key, self._now)
        self._planner = RoundPlanner(
            method, self._advisor, self._history, channel, self._dispatcher
        )
        self._origin_s = 0.0
        self._longest_s = 0.0  # of the tasks expected or seen in this round
        self._compute_known = False
        self._round, self._tally = Round(0), _Tally()

    def _now(self) -> float:
        """Seconds of training, which go on across a resume."""
        return self._grid.now() - self._origin_s

    @property
    def clients_seen(self) -> int:
        return len(self._dispatcher.counts)

    def _state(self) -> dict[str, Any]:
        privacy = self._method.stage1.privacy
        return {
            "kind": type(self._method).__name__,
            "model": self._method.model,
            "method": self._method.state(),
            "strategy": self._method.stage1.state(),
            "privacy": privacy and privacy.state(),
            "channel": self._channel.state(),
            "history": self._history.state(),
            "counts": dict(self._dispatcher.counts),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._method.restore(state["method"])
        self._method.stage1.restore(state["strategy"])
        if privacy := self._method.stage1.privacy:
            privacy.restore(state.get("privacy"))
        self._channel.restore(state["channel"])
        self._history.restore(state["history"])
        self._dispatcher.counts = state["counts"]

    def run(self) -> None:
        """Train until the target, the last round or the time limit."""
        past = self._recorder.rounds
        number, end_s = (past[-1].round, past[-1].end_s) if past else (0, 0.0)
        if self._goes_on(number, end_s):
            self._await_clients(self._config.min_clients, settle_for_one=bool(past))
        self._origin_s = self._grid.now() - end_s
        while self._goes_on(number, end_s):
            number += 1
            end_s = self._run_round(number, end_s)
        self._recorder.settle()

    def _goes_on(self, number: int, end_s: float) -> bool:
        within = number < self._config.rounds and end_s < (self._config.max_time_s or math.inf)
        return within and not self._recorder.reached_target()

    def _await_clients(self, count: int, settle_for_one: bool = False) -> None:
        """Wait, within bounds, for `count` clients that are not stuck on an overdue task."""
        give_up_s = self._grid.now() + self._config.client_wait_s
        while True:
            self._collect()
            stuck = {c for c, task in self._dispatcher.tasks.items() if task.overdue}
            ready = len({site.name for site in self._grid.sites().values()} - stuck)
            left_s = give_up_s - self._grid.now()
            if ready >= count or (left_s <= 0 and ready and settle_for_one):
                return
            if left_s <= 0:
                raise RunError(
                    f"{ready} of the {count} clients needed are there and answering after "
                    f"{self._config.client_wait_s:g} s (training.client_wait_s)"
                )
            self._grid.wait(left_s)

    def _run_round(self, number: int, start_s: float) -> float:
        self._round, self._tally = Round(number), _Tally()
        self._await_clients(1)
        for attempt in range(FRUITLESS_TRIES):
            plan, network = self._train(attempt)
            if self._recorder.reached_target():  # An earlier round's model did it.
                return start_s
            if not self._round.received:
                log.warning("round %d has no update yet: %s", number, self._tally.last_fault)
                self._pause(2.0**attempt)
                self._await_clients(1)
                self._judge()
            if self._round.received:
                break
        else:
            raise RunError(f"round {number} got no usable update: {self._tally.last_fault}")

        self._method.merge()
        end_s, tally = self._now(), self._tally
        self._advisor.report(tally.ended)
        n_sync, n_async = len(plan.sync), len(plan.forecasts) - len(plan.sync)
        row = RoundRow(
            number, end_s, end_s - start_s, None, None, n_sync, n_async, tally.merged_late
        )
        in_flight = [task.row for task in self._dispatcher.tasks.values()]
        self._recorder.add(
            Entry(row, self._method.result(), tally.ended, in_flight, network, self._state())
        )
        return end_s

    def _pause(self, seconds: float) -> None:
        until_s = self._now() + seconds
        while until_s - self._now() > _INSTANT_S:
            self._grid.wait(until_s - self._now())
            self._collect()

    def _orders(self, attempt: int) -> tuple[dict[str, Order], dict[str, str]]:
        """The strategy's message for each client that it picks, and those clients' addresses."""
        number = self._round.number
        self._channel.publish(self._method.model)
        model = self._channel.record()
        roster = Roster(self._grid, self._config.client_wait_s)
        seed = f"{self._seed}/{number}" + "+" * attempt  # Each try gets another sample.
        contents = self._method.stage1.configure(number, model, self._train_config, roster, seed)
        orders, addresses = {}, {}
        for node, site in sorted(self._grid.sites().items(), key=lambda item: item[1].name):
            if content := contents.get(node):
                keys = [key for key, record in content.array_records.items() if record is model]
                orders[site.name] = Order(node, content, keys[0] if keys else None)
                addresses[site.name] = site.address
        return orders, addresses

    def _train(self, attempt: int) -> tuple[Plan, dict[str, Any] | None]:
        """Phases 1 and 2: plan the round, give out its tasks, and wait as the method wishes."""
        round_, method, tasks = self._round, self._method, self._dispatcher.tasks
        orders, addresses = self._orders(attempt)
        if not orders:
            self._tally.last_fault = "the strategy picked no client that is connected"
            return Plan({}, frozenset(), {}, None), None
        self._history.keep(orders)
        plan = self._planner.plan(round_.number, addresses, self._now())
        began_s = self._now()
        self._longest_s = max(forecast.completion_s for forecast in plan.forecasts.values())
        self._compute_known |= any(f.compute_s is not None for f in plan.forecasts.values())
        round_.clients, round_.waiting = list(orders), set(plan.sync)
        round_.served &= set(tasks)  # A task from an earlier try is this round's task.
        self._tally.failed = set()
        starts_s = {client: began_s + delay_s for client, delay_s in plan.delays_s.items()}
        self._give_tasks(orders, plan, starts_s)
        network = self._advisor.picture(plan.reply)

        while not self._recorder.reached_target():
            self._collect()
            round_.now_s = self._now()
            deadline_s = began_s + self._deadline_s()
            if method.finished(round_) and (round_.received or self._tally.unjudged):
                break
            if round_.now_s >= deadline_s - _INSTANT_S:
                log.warning("round %d ends at its deadline", round_.number)
                break
            self._give_tasks(orders, plan, starts_s)
            if not tasks and not starts_s:
                break
            wake_s = min(deadline_s, method.next_decision_s(), *starts_s.values())
            longest_wait_s = math.inf if self._grid.virtual else _POLL_S
            self._grid.wait(min(max(wake_s - self._now(), 0.0), longest_wait_s))
        self._judge()
        self._mark_overdue()
        return plan, network

    def _deadline_s(self) -> float:
        if self._config.deadline_s:
            return self._config.deadline_s
        if not self._compute_known:
            return FIRST_DEADLINE_S
        return max(LEAST_DEADLINE_S, DEADLINE_FACTOR * self._longest_s)

    def _give_tasks(self, orders: dict[str, Order], plan: Plan, starts_s: dict[str, float]) -> None:
        """Start the idle clients whose time has come, asynchronous ones first."""
        round_, tally = self._round, self._tally
        round_.now_s = self._now()
        for client in [
            c for c, start_s in starts_s.items() if start_s <= round_.now_s + _INSTANT_S
        ]:
            del starts_s[client]
        held = {arrival.row.client for arrival in tally.unjudged}
        idle = sorted(
            orders.keys() - self._dispatcher.tasks.keys() - starts_s.keys() - tally.failed - held,
            key=lambda client: (client in plan.sync, client),
        )
        for client, extra in self._method.assign(idle, round_).items():
            self._channel.publish(self._method.model)
            self._dispatcher.give(
                client,
                orders[client],
                extra,
                round_.number,
                client in plan.sync,
                plan.forecasts[client],
                self._method.version,
            )
            round_.served.add(client)

    def _mark_overdue(self) -> None:
        for client, task in list(self._dispatcher.tasks.items()):
            age = (self._now() - task.row.start_s) / self._deadline_s()
            task.overdue |= age >= 1 or client in self._round.waiting
            if age >= ABANDON_AFTER:
                self._end(self._dispatcher.abandon(client))

    def _collect(self) -> None:
        tally = self._tally
        for arrival in self._dispatcher.collect(self._round.number, self._method.version):
            if arrival.update is None:
                self._end(arrival)
                continue
            self._longest_s = max(self._longest_s, arrival.update.took_s)
            self._compute_known = True
            if not arrival.update.staleness:
                self._round.waiting.discard(arrival.row.client)
            tally.unjudged.append(arrival)
            if self._gate.can_judge(len(tally.unjudged)):
                self._judge()
        if all(task.overdue for task in self._dispatcher.tasks.values()):
            self._judge()

    def _judge(self) -> None:
        """Pass the updates that have arrived through the gate, and on to the method."""
        arrivals, self._tally.unjudged = self._tally.unjudged, []
        updates = [arrival.update for arrival in arrivals if arrival.update]
        faults = self._gate.judge(updates) if updates else []
        for arrival, update, fault in zip(arrivals, updates, faults, strict=True):
            if fault:
                self._end(self._dispatcher.refuse(arrival, fault))
                continue
            self._history.learn(arrival.row)
            self._round.now_s = self._now()
            barred = update.late and self._method.stage1.privacy
            merged = not barred and self._method.receive(update, self._round)
            self._round.received += 1
            self._tally.merged_late += merged and update.late
            self._tally.ended.append(
                replace(arrival.row, outcome="merged" if merged else "dropped")
            )

    def _end(self, arrival: EndedTask) -> None:
        """Close a task that gave no usable update. Its client sits out the rest of the round."""
        row, tally = arrival.row, self._tally
        what = "update is refused" if row.outcome == "refused" else "task failed"
        tally.last_fault = f"{row.client}'s {what}: {arrival.fault}"
        log.warning("round %d: %s", self._round.number, tally.last_fault)
        tally.ended.append(row)
        tally.failed.add(row.client)
        self._round.waiting.discard(row.client)
