"""The round loop: Algorithm 2, for every method and on every grid."""

import logging
import math
from dataclasses import replace
from typing import Any, Protocol, cast

from flwr.serverapp import Grid

from flcommon.arrays import size_bytes
from flcommon.npy import as_view
from flcommon.records import copy_of
from flserver.aggregation.strategy import BoundedGrid
from flserver.config import TrainingConfig
from flserver.dispatch.channel import Channel
from flserver.dispatch.clients import State
from flserver.dispatch.dispatcher import INSTANT_S, Dispatcher
from flserver.dispatch.orders import Order, to_orders
from flserver.dispatch.task_runner import Tally, TaskRunner
from flserver.errors import RunError
from flserver.methods.base import Method, Round
from flserver.planning.compression import CodecChoice
from flserver.planning.controller_link import ControllerLink
from flserver.planning.round_planner import Plan, RoundPlanner
from flserver.results.recorder import FinishedRound, Recorder
from flserver.results.rows import ALL_SITES, TRAINING, RoundRow, metric_rows
from flserver.results.site_evaluation import SiteEvaluation
from flserver.sync.calls import Calls

log = logging.getLogger(__name__)

#: Tries at a round that bring no update, before the run fails.
FRUITLESS_TRIES = 5
#: On a virtual clock, the server's step costs as much as taking this many updates.
STEP_PASSES = 4
_NO_PLAN = Plan({}, frozenset(), {}, None)


class _Saved(Protocol):
    def state(self) -> dict[str, Any]: ...
    def restore(self, state: dict[str, Any]) -> None: ...


class RoundLoop:
    """With a `seed` the run is an experiment: its samples repeat, and its tasks are numbered."""

    def __init__(
        self,
        grid: Calls,
        method: Method,
        config: TrainingConfig,
        channel: Channel,
        codec: CodecChoice,
        controller: ControllerLink,
        evaluation: SiteEvaluation,
        recorder: Recorder,
        seed: int | None,
    ) -> None:
        self._grid, self._method, self._config, self._channel = grid, method, config, channel
        self._controller, self._evaluation, self._recorder = controller, evaluation, recorder
        self._seed = seed
        self._dispatcher = Dispatcher(grid, channel, method.stage1, self._now)
        self._planner = RoundPlanner(method, controller, channel, codec, self._dispatcher, grid)
        learn, numbered = self._planner.past_times.learn, seed is not None
        self._runner = TaskRunner(
            grid, self._dispatcher, method, config, self._now, learn, numbered
        )
        self.clients = self._runner.clients
        self._parts: dict[str, _Saved] = {
            "method": method,
            "strategy": method.stage1,
            "channel": channel,
            "codec": codec,
            "controller": controller,
            "evaluation": evaluation,
            "history": self._planner.past_times,
            "relaying": self._planner.relaying,
            "counts": self.clients,
            "calls": grid.rounds,
        }
        #: What the checkpoint says of the run, so that a resume can tell it from another.
        self.identity: dict[str, Any] = {}
        self._origin_s = self._end_s = 0.0
        #: The last round, while the sites evaluate its model.
        self._unrecorded: FinishedRound | None = None

    def _now(self) -> float:
        """Seconds of training, which go on across a resume."""
        return self._grid.now() - self._origin_s

    def _state(self) -> dict[str, Any]:
        own = {"model": self._method.model, "end_s": self._end_s}
        return self.identity | own | {name: part.state() for name, part in self._parts.items()}

    def restore(self, state: dict[str, Any]) -> None:
        self._end_s = state["end_s"]
        for name, part in self._parts.items():
            part.restore(state.get(name, {}))
        self._recorder.restore(state["recorder"])

    def run(self) -> None:
        """Train until the target, an early stop, the last round or the time limit."""
        number = past = len(self._recorder.rounds)
        if self._goes_on(number):
            self._await_clients(self._config.min_clients, settle_for_one=bool(past))
        self._origin_s = self._grid.now() - self._end_s
        try:
            while self._goes_on(number):
                number += 1
                self._run_round(number)
        finally:  # A finished round is kept.
            self._record()
        self._recorder.settle()

    def _is_last(self, number: int) -> bool:
        if number and self._method.stage1.is_spent():
            return True
        return number >= self._config.rounds or self._end_s >= (self._config.max_time_s or math.inf)

    def _goes_on(self, number: int) -> bool:
        return not (self._is_last(number) or self._stopped())

    def _stopped(self) -> bool:
        """Record the last round if its evaluation is in, and say whether the run is to stop."""
        if self._evaluation.is_complete():
            self._record()
        return self._recorder.stops()

    def _record(self) -> None:
        finished, self._unrecorded = self._unrecorded, None
        if finished:
            rows = [*finished.metrics, *self._evaluation.close()]
            self._recorder.add(replace(finished, metrics=rows))

    def _await_clients(self, count: int, settle_for_one: bool = False) -> None:
        """Wait, within bounds, for `count` clients that are not stuck on an overdue task."""
        give_up_s = self._grid.now() + self._config.client_wait_s
        while True:
            self._runner.collect()
            names = {site.name for site in self._grid.sites().values()}
            ready = len(names.difference(self.clients.which(State.OVERDUE)))
            left_s = give_up_s - self._grid.now()
            if ready >= count or (left_s <= 0 and ready and settle_for_one):
                return
            if left_s <= 0:
                raise RunError(
                    f"{ready} of the {count} clients needed are there and answering after "
                    f"{self._config.client_wait_s:g} s (training.client_wait_s)"
                )
            self._grid.wait(left_s)

    def _await_evaluation(self) -> None:
        until_s = self._now() + self._runner.deadline_s
        while not self._evaluation.is_complete() and self._now() < until_s - INSTANT_S:
            self._runner.wait(until_s - self._now())

    def _run_round(self, number: int) -> None:
        method, tally = self._method, Tally()
        self._runner.tally = tally
        method.round_in_progress = Round(number, last=self._config.rounds)
        plan = self._train()
        if method.stage1.as_flower:
            self._await_evaluation()
        self._record()  # Before the strategy aggregates again.
        if self._recorder.stops():  # An earlier round's model did it.
            return
        self._controller.report(self._grid.rounds.measured(tally.ended), plan.relayed)
        before = method.model
        if method.round_in_progress.received or method.stage1.as_flower:
            method.merge()
            changed = {n: a for n, a in method.model.items() if a is not before.get(n)}
            self._grid.charge_merge(STEP_PASSES * size_bytes(changed))
        tally.ended = self._grid.rounds.finish(before, tally.ended, self._runner.deadline_s)
        stage1 = method.stage1
        if stage1.is_stock() and tally.names:
            stage1.names = [name for name in method.model if name in tally.names]
        self._finish(plan)

    def _finish(self, plan: Plan) -> None:
        """Hand the round to the sites to evaluate, and then to the recorder."""
        method, tally, number = (
            self._method,
            self._runner.tally,
            self._method.round_in_progress.number,
        )
        start_s, self._end_s = self._end_s, self._now()
        times_s = round(self._end_s, 6), round(self._end_s - start_s, 6)
        counts = len(plan.sync), len(plan.forecasts) - len(plan.sync), tally.merged_late
        metrics = metric_rows(number, ALL_SITES, method.stage1.metrics.get(number), TRAINING)
        metrics += [row for _, rows in sorted(tally.metrics.items()) for row in rows]
        tasks, model = (
            self._dispatcher.tasks,
            method.stage1.shared_part(self._grid.rounds.averaged(method.result())),
        )
        last = self._is_last(number)
        self._channel.publish(method.stage1.shared_part(method.model))  # It lets the old one go.
        evaluated = self._evaluation.begin(number, model, tasks.__contains__, last)
        if last or self._evaluation.holds_up_training:
            self._await_evaluation()
            metrics += self._evaluation.close()
        self._unrecorded = FinishedRound(
            RoundRow(number, *times_s, None, None, *counts),
            model,
            tally.ended,
            [task.row for task in tasks.values()],
            metrics,
            tally.network,
            self._state(),
            evaluated,
            last,
        )
        self._stopped()

    def _train(self) -> Plan:
        """Phases 1 and 2: plan, give out the tasks and wait. Try again if no update comes."""
        runner, tally, round_ = (
            self._runner,
            self._runner.tally,
            self._method.round_in_progress,
        )
        self._await_clients(1)
        for attempt in range(FRUITLESS_TRIES):
            orders, plan = self._orders(attempt), _NO_PLAN
            if orders is None:
                return plan
            if orders:
                sites = {client: order.site for client, order in orders.items()}
                plan = self._planner.plan(sites, self.clients.which(State.OVERDUE), self._now())
                tally.network = tally.network or self._controller.picture(plan.reply)
                runner.run(orders, plan, self._stopped)
                self._planner.learn(plan)
            if self._recorder.stops() or round_.received:
                return plan
            if tally.misfits >= len(orders) > 0:  # Asking again would change nothing.
                break
            log.warning("round %d has no update yet: %s", round_.number, tally.last_fault)
            self._pause(2.0**attempt)
            self._await_clients(1)
            runner.judge()
            if round_.received:
                return plan
        raise RunError(f"round {round_.number} got no usable update: {tally.last_fault}")

    def _pause(self, seconds: float) -> None:
        until_s = self._now() + seconds
        while until_s - self._now() > INSTANT_S:
            self._grid.wait(until_s - self._now())
            self._runner.collect()

    def _orders(self, attempt: int) -> dict[str, Order] | None:
        """The strategy's message for each client that it picks; None if it wants no training."""
        method, number = self._method, self._method.round_in_progress.number
        for name, array in method.model.items():  # One copy is then both the model and its record.
            method.model[name] = as_view(array)
        self._channel.publish(method.stage1.shared_part(method.model))
        record = self._channel.record()
        grid = cast(Grid, BoundedGrid(self._grid, self._config.client_wait_s))
        # Each try gets another sample.
        seed = None if self._seed is None else f"{self._seed}/{number}" + "+" * attempt
        messages = method.stage1.configure(number, copy_of(record), grid, seed)
        orders = to_orders(messages, record, self._grid.sites())
        if messages and not orders:
            self._runner.tally.last_fault = "the strategy picked no client that is connected"
        return orders if messages else None
