"""Chooses each round's codec: the one configured, or with `auto` as much as the links call for."""

from collections.abc import Collection
from typing import Any

import numpy as np

from flcommon.codecs import AUTO, CODECS, NONE, Compression, changes
from flserver.dispatch.channel import Channel
from flserver.grids.base import TimedGrid

#: A coarser codec is taken only if a round would otherwise last this much longer.
LEAST_SAVING_SHARE, LEAST_SAVING_S = 0.03, 0.1
_LEVELS = (NONE, *CODECS)


class CodecChoice:
    def __init__(self, grid: TimedGrid, channel: Channel, download: str, upload: str) -> None:
        self._grid, self._channel, self._codecs = grid, channel, (download, upload)
        #: The arrays that the sites' optimisers train. `auto` rounds no others.
        self.declared: frozenset[str] = frozenset()
        self._level = self._hardest = NONE  # of `auto`
        self._coding_s: float | None = None  # to encode and decode one byte of a model
        self.apply(last_round=False)

    @property
    def used(self) -> str:
        """The upload codec, or the coarsest that `auto` has taken."""
        return self._hardest if self._codecs[1] == AUTO else self._codecs[1]

    def _auto(self, level: str) -> Compression:
        return Compression(level, True, self.declared) if self.declared else Compression()

    def apply(self, last_round: bool, coarsest: str = _LEVELS[-1], off: bool = False) -> None:
        """Set the channel. The last round's rounding is never made up for, so it is fine."""
        if off:
            self._channel.use(Compression(), Compression())
            return
        limit = _LEVELS[1 if last_round else -1]
        auto = self._auto(min(self._level, coarsest, limit, key=_LEVELS.index))
        self._hardest = max(self._hardest, auto.codec, key=_LEVELS.index)
        self._channel.use(*(auto if name == AUTO else Compression(name) for name in self._codecs))

    def revise(self, costs: Collection[tuple[float, float]]) -> bool:
        """Choose for `auto`, and return whether the choice changed.

        `costs` has, for each client that is waited for, the seconds of a task without its
        transfers, and the seconds that each byte of the model adds.
        """
        if AUTO not in self._codecs or not (costs and self.declared):
            return False
        if self._coding_s is None:
            self._coding_s = min(_time_coding(self._grid) for _ in range(3))
        coded_bytes = sum(a.nbytes for n, a in self._channel.model.items() if n in self.declared)
        coding_s = 2 * coded_bytes * self._coding_s

        def round_s(level: str) -> float:
            size = self._channel.upload_bytes(self._auto(level))
            return max(s + byte_s * size for s, byte_s in costs) + coding_s * (level != NONE)

        best_s, before = min(map(round_s, _LEVELS)), self._level
        most_s = best_s + max(LEAST_SAVING_SHARE * best_s, LEAST_SAVING_S)
        self._level = next(level for level in _LEVELS if round_s(level) <= most_s)
        return self._level != before

    def state(self) -> dict[str, Any]:
        return {"level": self._level, "hardest": self._hardest, "declared": sorted(self.declared)}

    def restore(self, state: dict[str, Any]) -> None:
        self._level, self._hardest = state.get("level") or NONE, state.get("hardest", NONE)
        self.declared = frozenset(state.get("declared", ()))


def _time_coding(grid: TimedGrid) -> float:
    """The seconds, on the grid's clock, to encode and decode each byte of a sample."""
    old, change = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    codec, base, began_s = Compression(_LEVELS[-1], careful=True), {"w": old}, grid.now()
    changes.unpack(codec, changes.pack(codec, base, {"w": old + change / 10}), base)
    grid.charge_codec(2 * old.nbytes)
    return (grid.now() - began_s) / old.nbytes
