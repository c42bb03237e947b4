"""Our method: staggered coded transfers, a split only where it pays, and a long server step."""

from collections.abc import Collection, Mapping
from typing import Any, cast

from pydantic import Field

from flserver.aggregation.aggregators import RunningMean
from flserver.aggregation.late_updates import DropStale
from flserver.methods.composed import Composed
from flserver.planning.splitters import WaitForAll
from flserver.update import Forecast, UpdateSum
from hybridflow_utils.settings import Settings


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
    skips_unreachable = False
    as_flower = True
    Options = TunedOptions
    options: TunedOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.staggers, self.relays = self.options.stagger, self.options.relay

    def summable(self, forecasts: Mapping[str, Forecast]) -> Collection[str]:
        sees_updates = (
            self.stage1.is_private
            or type(self).receive is not Composed.receive
            or type(self.late) is not DropStale
            or type(self.splitter).received is not WaitForAll.received
        )
        is_mean = isinstance(self.aggregator, RunningMean) and not sees_updates
        return forecasts.keys() if is_mean else ()

    def receive_sum(self, summed: UpdateSum) -> None:
        cast(RunningMean, self.aggregator).add_sum(summed)
