"""Our method: staggered coded transfers, a split only where it pays, and a long server step."""

import math
from collections.abc import Collection, Mapping
from statistics import median_low
from typing import Any

from pydantic import Field

from flcommon.codecs import AUTO
from flserver.aggregation.aggregators import RunningMean
from flserver.aggregation.late_updates import ReuseLatest
from flserver.aggregation.long_step import LongStep
from flserver.methods.composed import Composed
from flserver.planning.short_tasks import ShortTasks
from flserver.planning.splitters import SplitWhereItPays
from flserver.update import Forecast
from hybridflow_utils.settings import Settings

#: A client that computes this many times as long as the median uploads direct, since only a
#: client whose own update the server has can be left behind.
STRAGGLER = 1.5
#: Under a user's strategy no long step makes up for a poor stand-in, so a client is left behind
#: only while its last update foretold its next within this share of the change.
MOST_ERROR = 0.4


class TunedOptions(Settings):
    rate: float = Field(1.25, gt=0, description="The server's learning rate in a full step.")
    momentum: float = Field(0.8, ge=0, lt=1, description="The server's Nesterov momentum.")
    whiten: bool = Field(True, description="Even each step out over its directions.")
    average: bool = Field(True, description="Average the delivered model while training swings.")
    split: bool = Field(True, description="Leave a tail of slow clients behind.")
    short_tasks: bool = Field(True, description="Exchange several times in a pass.")
    stagger: bool = Field(True, description="Let the controller order the downloads.")
    relay: bool = Field(True, description="Let sites forward and add up for each other.")


class Tuned(Composed):
    scheduler = "tuned"
    codec = AUTO
    shows_strategy_all = True
    Options = TunedOptions
    options: TunedOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.staggers, self.relays = self.options.stagger, self.options.relay
        self.late = self._reuse = ReuseLatest()
        if self.options.split:
            self.splitter = SplitWhereItPays(self._may_leave)
        if not self.stage1.chosen_by_user:
            self.aggregator = LongStep(self.stage1, self.options)
            # An app with `local-steps` of its own may start its data anew in every task.
            has_own_steps = "local-steps" in self.stage1.config
            # A subclass may have its own split or `assign`, made for one task a round.
            if self.options.short_tasks and not has_own_steps and type(self) is Tuned:
                self.short_tasks = ShortTasks()

    def _may_leave(self) -> Collection[str]:
        if not self.stage1.repeats_tasks:  # An update cannot stand in for, say, a lower rate.
            return ()
        return self._reuse.can_stand_in(MOST_ERROR if self.stage1.chosen_by_user else math.inf)

    def summable(self, forecasts: Mapping[str, Forecast]) -> Collection[str]:
        is_mean = isinstance(self.aggregator, RunningMean) and not self.stage1.is_private
        if not is_mean or type(self) is not Tuned:  # A subclass may look at single updates.
            return ()
        if not self.options.split or (self.short_tasks and self.short_tasks.count > 1):
            return forecasts.keys()
        compute_s = {client: forecast.compute_s or 0 for client, forecast in forecasts.items()}
        most_s = STRAGGLER * median_low(compute_s.values())
        return [client for client, seconds in compute_s.items() if seconds <= most_s]
