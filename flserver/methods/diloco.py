"""DiLoCo (Douillard et al., 2023)."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from flserver.aggregation.aggregators import Nesterov
from flserver.methods.base import Assignments, Round
from flserver.methods.composed import Composed
from hybridflow_utils.settings import Settings


class DiLoCoOptions(Settings):
    rate: float = Field(0.7, gt=0, description="The outer learning rate.")
    momentum: float = Field(0.9, ge=0, lt=1, description="The outer Nesterov momentum.")
    exchanges: int = Field(1, ge=1, le=1000, description="Outer steps in a declared loop.")


class DiLoCo(Composed):
    """Synchronous rounds with an outer Nesterov step, on the same paths as SmartFLow."""

    takes_strategy = False
    invites = True
    Options = DiLoCoOptions
    options: DiLoCoOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.aggregator = step = Nesterov(self.stage1, self.options.rate, self.options.momentum)
        self.outer, self.exchanges = step.outer, self.options.exchanges

    def assign(self, idle: Sequence[str], round_: Round) -> Assignments:
        """DiLoCo's workers keep their optimiser's state, however long their tasks are."""
        chosen = super().assign(idle, round_)
        return {client: {**settings, "keep-momentum": True} for client, settings in chosen.items()}
