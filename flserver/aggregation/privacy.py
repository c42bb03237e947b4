"""What Flower's wrappers for central differential privacy need from the round loop.

Their noise is sized for one clipped update from each of `num_sampled_clients`. So under one, a
round waits for all its clients, takes no late update, and releases nothing with too few.
"""

import logging
from collections.abc import Sequence
from typing import Any

import flwr.serverapp.strategy as stock
from flwr.app import Message

from flcommon import flower_internals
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


class Privacy:
    """A privacy wrapper, and the round that it has sampled and not yet released."""

    def __init__(self, wrapper: Any) -> None:
        if not isinstance(wrapper.strategy, stock.Strategy):
            raise InputError(
                "a privacy wrapper must hold a strategy object; in a config, set "
                "training.strategy.name to the import path of a function that builds both"
            )
        self._wrapper = wrapper
        self._accountant = getattr(wrapper, "accountant", None)
        self._round = 0
        self._sampled: Sequence[Message] = ()

    @classmethod
    def among(cls, layers: Sequence[stock.Strategy]) -> "Privacy | None":
        return next((cls(layer) for layer in layers if isinstance(layer, _WRAPPERS)), None)

    def codec(self, asked: str | None, default: str) -> str:
        """The codec to use. The server's own clipping comes after decoding, and allows any."""
        if not isinstance(self._wrapper, _CLIENT_SIDE):
            return asked or default
        if asked not in (None, "none"):
            raise InputError(
                f"training.codec: {asked} could round an update past the clipping norm; "
                "use codec none, or server-side clipping"
            )
        return "none"

    def open(self, number: int, sampled: Sequence[Message]) -> None:
        self._round, self._sampled = number, sampled

    def void(self) -> None:
        """End an unreleased round as a failed reply does, so that it can be sampled again."""
        if self._sampled:
            flower_internals.stamp(self._sampled[0])
            lost = flower_internals.lost_reply(
                self._sampled[0], "too few updates for a private round"
            )
            self._wrapper.aggregate_train(self._round, [lost])
        self._sampled = ()

    def releases(self, updates: int) -> bool:
        """Whether this many updates may be aggregated, which ends the round."""
        needed = min(self._wrapper.num_sampled_clients, len(self._sampled))
        if updates < needed:
            log.warning(
                "round %d leaves the model as it is: its noise is sized for %d updates, not %d",
                self._round,
                needed,
                updates,
            )
            return False
        self._sampled = ()
        return True

    def state(self) -> dict[str, Any] | None:
        """The budget that is spent."""
        return self._accountant.state_dict() if self._accountant else None

    def restore(self, state: dict[str, Any] | None) -> None:
        if self._accountant and state:
            self._accountant.load_state_dict(state)
