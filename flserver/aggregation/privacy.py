"""Stage 1 under Flower's wrappers for central differential privacy.

Their noise is sized for one clipped update from each of `num_sampled_clients`. So under one, a
round waits for all its clients, takes no late update, and releases nothing with too few.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import flwr.serverapp.strategy as stock
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from flcommon import flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import AUTO, NONE
from flserver.aggregation.stage1 import Stage1
from flserver.aggregation.strategy import layers_of
from flserver.update import Update
from hybridflow_utils.errors import InputError

log = logging.getLogger(__name__)

_CLIENT_SIDE = (
    stock.DifferentialPrivacyClientSideFixedClipping,
    stock.DifferentialPrivacyClientSideAdaptiveClipping,
)
_WRAPPERS = (
    *_CLIENT_SIDE,
    stock.DifferentialPrivacyServerSideFixedClipping,
    stock.DifferentialPrivacyServerSideAdaptiveClipping,
)


def stage1_for(
    strategy: stock.Strategy, chosen_by_user: bool = False, config: ConfigRecord | None = None
) -> Stage1:
    """The private stage 1 if `strategy` is or holds a privacy wrapper, or else the plain one."""
    is_private = any(isinstance(layer, _WRAPPERS) for layer in layers_of(strategy))
    return (PrivateStage1 if is_private else Stage1)(strategy, chosen_by_user, config)


class PrivateStage1(Stage1):
    is_private = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._wrapper: Any = next(layer for layer in self._layers if isinstance(layer, _WRAPPERS))
        if not isinstance(self._wrapper.strategy, stock.Strategy):
            raise InputError(
                "a privacy wrapper must hold a strategy object; in a config, set "
                "training.strategy.name to the import path of a function that builds both"
            )
        self.acts_as_mean = False
        self._accountant = getattr(self._wrapper, "accountant", None)
        self._unreleased: Sequence[Message] = ()
        self._keep_budget: Callable[[Any], None] | None = None

    def save_budget_with(self, keep: Callable[[Any], None], spent: Any) -> None:
        """Go on from `spent`, if any, and call `keep` before each new model leaves the server."""
        if self._accountant:
            self._keep_budget = keep
            if spent:
                self._accountant.load_state_dict(spent)

    def codec(self, asked: str | None, default: str) -> str:
        """The server's own clipping comes after decoding, and allows any codec."""
        if not isinstance(self._wrapper, _CLIENT_SIDE):
            return asked or default
        if asked not in (None, NONE, AUTO):
            raise InputError(
                f"training.codec: {asked} could round an update past the clipping norm; "
                "use codec none, or server-side clipping"
            )
        return NONE

    def configure(
        self, number: int, model: ArrayRecord, grid: Grid, seed: str | None
    ) -> list[Message]:
        """The seed is not used: a private sample must not be one that anybody can work out."""
        if self._unreleased:  # End that round as a failed reply does, so that it can be sampled.
            flower_internals.stamp(self._unreleased[0])
            lost = flower_internals.lost_reply(self._unreleased[0], "too few updates")
            self._wrapper.aggregate_train(self._round, [lost])
        tasks = self._unreleased = super().configure(number, model, grid, None)
        needed = self._wrapper.num_sampled_clients
        if number == 1 and len(tasks) < needed:
            raise InputError(
                f"the privacy wrapper's noise is sized for {needed} clients (num_sampled_clients), "
                f"but the strategy samples {len(tasks)}; lower that, or raise min_train_nodes"
            )
        return tasks

    def aggregate(self, model: Arrays, updates: Sequence[Update]) -> Arrays:
        if len(updates) < self._wrapper.num_sampled_clients:
            log.warning(
                "round %d leaves the model as it is: its noise is sized for %d updates, not %d",
                self._round,
                self._wrapper.num_sampled_clients,
                len(updates),
            )
            return model
        self._unreleased = ()
        released = super().aggregate(model, updates)
        if self._accountant and self._keep_budget:
            self._keep_budget(self._accountant.state_dict())
        return released

    def state(self) -> dict[str, Any]:
        """Also the budget that is spent."""
        return super().state() | {"budget": self._accountant and self._accountant.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if self._accountant and state.get("budget"):
            self._accountant.load_state_dict(state["budget"])
        if hasattr(self._wrapper, "target_clipped_quantile") and "adapted_norm" in state:
            self._wrapper.clipping_norm = state["adapted_norm"]  # from format 1
