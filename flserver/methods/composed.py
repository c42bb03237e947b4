"""A method made of three parts: a splitter, a policy for late updates and an aggregator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flcommon.arrays import Arrays
from flserver.aggregation.aggregators import Aggregator, by_strategy
from flserver.aggregation.late_updates import DropLate, DropStale
from flserver.methods.base import Assignments, Method, Round
from flserver.partition import Split
from flserver.planning.short_tasks import ShortTasks
from flserver.planning.splitters import WaitForAll
from flserver.update import Forecast, Update


class Composed(Method):
    """A preset replaces the parts in its `__init__`. These make synchronous rounds."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.splitter: WaitForAll = WaitForAll()
        self.late: DropLate = DropStale()
        self.aggregator: Aggregator = by_strategy(self.stage1)
        self.short_tasks: ShortTasks | None = None

    def pace(self, forecasts: Mapping[str, Forecast]) -> bool:
        return bool(self.short_tasks and self.short_tasks.plan(forecasts, self.round_in_progress))

    def passes(self, client: str) -> float:
        return self.short_tasks.passes(client) if self.short_tasks else 1.0

    def split(self, forecasts: Mapping[str, Forecast]) -> Split:
        if self.short_tasks and self.short_tasks.count > 1:  # They arrive together.
            return super().split(forecasts)
        return self.splitter.split(forecasts, self.round_in_progress)

    def assign(self, idle: Sequence[str], round_: Round) -> Assignments:
        chosen = super().assign(idle, round_)
        return {c: self.short_tasks.settings(c) for c in chosen} if self.short_tasks else chosen

    def another_exchange(self) -> bool:
        return bool(self.short_tasks and self.short_tasks.another_exchange())

    def weight(self, update: Update) -> float:
        return self.short_tasks.weight(update) if self.short_tasks else update.examples

    def receive(self, update: Update, round_: Round) -> bool:
        if self.short_tasks:
            self.short_tasks.received(update)
        update = replace(update, examples=self.weight(update))
        if self.late.is_surprise(update) and not update.staleness:
            round_.waiting |= round_.left_behind & round_.in_flight.keys()
        if taken := self.late.receive(update, self.aggregator):
            self.splitter.received(update)
        return taken

    def finished(self, round_: Round) -> bool:
        return self.splitter.finished(round_)

    def undo(self) -> bool:
        if self.short_tasks and self.short_tasks.is_void(self.round_in_progress):
            self.late.discard()
            self.aggregator.discard()
            return True
        if self.short_tasks and self.short_tasks.has_new_length:
            self.aggregator.forget_sizes()
        if earlier := self.aggregator.undo(self.round_in_progress):
            self.late.discard()
            self.publish(earlier)
            if self.short_tasks:
                self.short_tasks.was_undone = True
        return bool(earlier)

    def merge(self) -> None:
        self.publish(self.late.merge(self.model, self.aggregator, self.round_in_progress))
        self.splitter.merged(self.model)

    def result(self) -> Arrays:
        return self.aggregator.result(self.model)

    def state(self) -> dict[str, Any]:
        short_tasks = self.short_tasks.state() if self.short_tasks else {}
        return self.splitter.state() | self.aggregator.state() | short_tasks

    def restore(self, state: dict[str, Any]) -> None:
        self.splitter.restore(state)
        self.aggregator.restore(state)
        if self.short_tasks:
            self.short_tasks.restore(state)
