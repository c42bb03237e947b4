"""A method made of three parts: a splitter, a policy for late updates and an aggregator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flcommon.arrays import Arrays
from flserver.aggregation.aggregators import Aggregator, by_strategy
from flserver.aggregation.late_updates import DropLate, DropStale
from flserver.methods.base import Method, Round
from flserver.partition import Split
from flserver.planning.splitters import WaitForAll
from flserver.update import Forecast, Update


class Composed(Method):
    """A preset replaces the parts in its `__init__`. These make synchronous rounds."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.splitter: WaitForAll = WaitForAll()
        self.late: DropLate = DropStale()
        self.aggregator: Aggregator = by_strategy(self.stage1)

    def split(self, forecasts: Mapping[str, Forecast]) -> Split:
        return self.splitter.split(forecasts, self.round_in_progress)

    def receive(self, update: Update, round_: Round) -> bool:
        if update.declaration and update.declaration.kept:  # Its training was merged as it went.
            update = replace(update, staleness=0, awaited=True)
        if taken := self.late.receive(update, self.aggregator):
            self.splitter.received(update)
        return taken

    def finished(self, round_: Round) -> bool:
        return self.splitter.finished(round_)

    def merge(self) -> None:
        self.publish(self.late.merge(self.model, self.aggregator, self.round_in_progress))
        self.splitter.merged(self.model)

    def result(self) -> Arrays:
        return self.aggregator.result(self.model)

    def state(self) -> dict[str, Any]:
        return self.splitter.state() | self.aggregator.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.splitter.restore(state)
        self.aggregator.restore(state)
