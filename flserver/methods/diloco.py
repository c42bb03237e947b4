"""DiLoCo (Douillard et al., 2023)."""

from typing import Any

from pydantic import Field

from flserver.aggregation.aggregators import Nesterov
from flserver.methods.composed import Composed
from hybridflow_utils.settings import Settings


class DiLoCoOptions(Settings):
    rate: float = Field(0.7, gt=0, description="The outer learning rate.")
    momentum: float = Field(0.9, ge=0, lt=1, description="The outer Nesterov momentum.")


class DiLoCo(Composed):
    """Synchronous rounds with an outer Nesterov step, on the same paths as SmartFLow."""

    takes_strategy = False
    Options = DiLoCoOptions
    options: DiLoCoOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.aggregator = Nesterov(self.stage1, self.options.rate, self.options.momentum)
