"""Stage 1 under Flower's wrappers for central differential privacy.

Their noise is sized for one clipped update from each of `num_sampled_clients`. So under one, a
round waits for all its clients, takes no late update, and releases nothing with too few. Each
update weighs the same, none is refused for its values, and all else follows from the noised mean.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import flwr.serverapp.strategy as stock
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.supercore.privacy_accounting import GaussianPrivacyEvent

from flcommon import arrays, flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import AUTO, NONE
from flcommon.records import copy_of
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
#: These choose among single updates or weigh them, which a noised mean no longer allows.
_NO_MEANS = (stock.FedMedian, stock.FedTrimmedAvg, stock.MultiKrum, stock.Bulyan, stock.QFedAvg)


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
        if isinstance(self._layers[-1], _NO_MEANS):
            raise InputError(
                f"a privacy wrapper's noise is sized for a mean, which "
                f"{type(self._layers[-1]).__name__} is not; wrap FedAvg, FedAvgM or FedAdam"
            )
        self._accountant = getattr(self._wrapper, "accountant", None)
        self._unreleased: Sequence[Message] = ()
        self._keep_budget: Callable[[Any], None] | None = None

    def save_budget_with(self, keep: Callable[[Any], None], spent: Any) -> None:
        """Go on from `spent`, if any, and call `keep` before each new model leaves the server."""
        if self._accountant:
            self._keep_budget = keep
            if spent:
                self._accountant.load_state_dict(spent)

    def is_spent(self) -> bool:
        if not self._accountant or self._accountant.config.max_epsilon is None:
            return False
        release = GaussianPrivacyEvent(
            noise_multiplier=self._wrapper.noise_multiplier,
            sample_size=self._wrapper.num_sampled_clients,
            population_size=self._accountant.config.population_size,
        )
        return bool(self._accountant.would_exceed(release))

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
        if self.is_spent():
            raise InputError("the privacy budget allows no round; raise max_epsilon or the noise")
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

    def admit(self, update: Update) -> Update:
        """Clipped, and with a weight of 1. One that is not finite counts as no change."""
        base, trained = update.base, update.model()
        with np.errstate(all="ignore"):
            moves = {n: np.subtract(trained[n], base[n], dtype=np.float64) for n in base}
        norm = math.sqrt(sum(map(arrays.square, moves.values())))
        # This wrapper adapts its norm to the count of updates that it has to clip.
        counts = isinstance(self._wrapper, stock.DifferentialPrivacyServerSideAdaptiveClipping)
        if not norm < float(np.finfo(np.float32).max):
            log.warning("%s's update is not finite, and counts as no change", update.client)
            trained = base
        elif norm > self._wrapper.clipping_norm and not counts:
            share = self._wrapper.clipping_norm / norm
            trained = arrays.cast_like({n: base[n] + share * moves[n] for n in base}, base)
        metrics = {**update.metrics, self.examples_key: 1}
        return replace(update, change=arrays.Change(base, trained), examples=1, metrics=metrics)

    def _ask(self, updates: Sequence[Update], models: list[ArrayRecord]) -> ArrayRecord | None:
        """The wrapper noises a plain mean, which its strategy then gets as each client's model.

        Under Flower the noise comes last, so momentum would carry updates on without it.
        """
        wrapper, inner = self._wrapper, self._wrapper.strategy
        wrapper.strategy = stock.FedAvg(weighted_by_key=self.examples_key)
        if not isinstance(wrapper, _CLIENT_SIDE):  # It divides this by a norm that may be 0.
            wrapper.clipping_norm = np.float64(wrapper.clipping_norm)
        try:
            with np.errstate(divide="ignore", over="ignore"):
                noised = self._aggregate_by(self.strategy, self._alike(updates, models))
        finally:
            wrapper.strategy = inner
        if noised is None:
            return None
        return self._aggregate_by(inner, self._alike(updates, [copy_of(noised) for _ in updates]))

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
        if self.is_spent():
            log.info("round %d has spent the privacy budget, and is the last", self._round)
        return released

    def restore(self, state: dict[str, Any]) -> None:
        """Format 1 kept the budget and an adapted norm here."""
        super().restore(state)
        if self._accountant and state.get("budget"):
            self._accountant.load_state_dict(state["budget"])
        if hasattr(self._wrapper, "target_clipped_quantile") and "adapted_norm" in state:
            self._wrapper.clipping_norm = state["adapted_norm"]
