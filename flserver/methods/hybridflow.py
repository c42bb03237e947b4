"""HybridFLow as its paper gives it: the decisions of Algorithm 2."""

from typing import Any

from pydantic import Field

from flserver.aggregation import staleness
from flserver.aggregation.late_updates import MixInLate
from flserver.aggregation.staleness import Decay
from flserver.methods.composed import Composed
from flserver.methods.synchronous import SmartFlow
from flserver.planning.splitters import PaperSplit
from hybridflow_utils.settings import Settings


class MixingOptions(Settings):
    """Equation 16, with the values of the paper's experiments."""

    alpha: float = Field(0.75, gt=0, le=1, description="The base mixing rate.")
    staleness: Decay = Field("exponential", description="The staleness function.")
    a: float = Field(0.25, ge=0, description="How fast that function falls.")

    def effective_alpha(self, age: int) -> float:
        return staleness.effective_alpha(self.alpha, self.staleness, age, self.a)


class HybridOptions(MixingOptions):
    lam: float = Field(0.35, ge=0, le=1, description="The weight of staleness in Equation 15.")
    k_min: int | None = Field(None, ge=1, description="Fewest synchronous clients; null is half.")
    delta: float = Field(0.5, ge=0, le=1, description="The smoothing of Equation 11.")


class HybridFlow(Composed):
    strategy = SmartFlow.strategy
    Options = HybridOptions
    options: HybridOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.splitter = PaperSplit(self.options.lam, self.options.k_min, self.options.delta)
        self.late = MixInLate(self.options.alpha, self.options.effective_alpha)
