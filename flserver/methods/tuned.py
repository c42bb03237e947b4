"""Our method: Flower's own result over planned paths, and more for a declared training loop."""

from collections.abc import Collection, Mapping
from typing import Any, cast

from pydantic import Field, model_validator

from flcommon.codecs import AUTO
from flserver.aggregation.aggregators import Nesterov, RunningMean
from flserver.aggregation.late_updates import DropStale
from flserver.methods.composed import Composed
from flserver.planning.splitters import WaitForAll
from flserver.update import Forecast, UpdateSum
from hybridflow_utils.settings import Settings


class TunedOptions(Settings):
    rate: float = Field(1.5, gt=0, description="The outer learning rate.")
    momentum: float = Field(0.85, ge=0, lt=1, description="The outer Nesterov momentum.")
    whiten: bool = Field(True, description="Even each outer step out over its directions.")
    average: bool = Field(
        True, description="Deliver a running average of the model, unless sites evaluate it."
    )
    exchanges: int | None = Field(
        None,
        ge=1,
        le=1000,
        description="Exchanges in a declared loop, for each of which the sites wait; null "
        "exchanges as often as the links allow, while they train.",
    )
    split: bool = Field(True, description="Let a slow site's declared loop span rounds.")
    stagger: bool = Field(True, description="Let the controller order the downloads.")
    relay: bool = Field(True, description="Let sites forward and add up for each other.")

    @model_validator(mode="before")
    @classmethod
    def _from_format_2(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The config in a stored run's folder may have `short_tasks`."""
        kept = {key: value for key, value in given.items() if key != "short_tasks"}
        return {"exchanges": 1} | kept if given.get("short_tasks") is False else kept


class Tuned(Composed):
    scheduler = "tuned"
    codec = AUTO
    skips_unreachable = False
    as_flower = True
    settles = True
    Options = TunedOptions
    options: TunedOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        options = self.options
        self.staggers, self.relays = options.stagger, options.relay
        self.invites = not self.stage1.is_private
        self.averages = options.average
        self.exchanges, self.leaves_slow_sites = options.exchanges, options.split
        #: A subclass that takes the updates itself gets each whole.
        self._sees_updates = type(self).receive is not Composed.receive
        if not self.stage1.chosen_by_user:
            step = Nesterov(self.stage1, options.rate, options.momentum, options.whiten, True)
            self.aggregator, self.outer = step, None if self._sees_updates else step.outer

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
