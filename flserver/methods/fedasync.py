"""FedAsync (Xie, Koyejo and Gupta, 2019)."""

from collections.abc import Sequence

from pydantic import Field

from flserver.aggregation.staleness import mix
from flserver.methods.base import Assignments, Continuous, Round
from flserver.methods.hybridflow import MixingOptions
from flserver.update import Update


class FedAsyncOptions(MixingOptions):
    rho: float = Field(0.005, ge=0, description="The clients' proximal term, as `proximal-mu`.")


class FedAsync(Continuous):
    """Mixes each model in as it arrives, discounted by the versions it has missed."""

    Options = FedAsyncOptions
    options: FedAsyncOptions

    def assign(self, idle: Sequence[str], round_: Round) -> Assignments:
        return {client: {"proximal-mu": self.options.rho} for client in idle}

    def receive(self, update: Update, round_: Round) -> bool:
        alpha = self.options.effective_alpha(self.version - update.version)
        self.publish(mix(self.model, update.model(), alpha))
        return True
