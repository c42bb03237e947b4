"""Chooses each round's codec: the one configured, or with `auto` as much as the links call for."""

from collections.abc import Collection
from typing import Any

from flcommon.codecs import AUTO, CODECS, NONE, Compression
from flserver.dispatch.channel import Channel

#: A coarser codec is taken only if a round would otherwise last this much longer.
LEAST_SAVING_SHARE, LEAST_SAVING_S = 0.03, 0.1
#: What it takes to start compressing at all.
LEAST_FIRST_SAVING_S = 0.25
#: A model is encoded and decoded twice in a round, at about this rate.
CODING_BYTES_PER_S = 300e6
_LEVELS = (NONE, *CODECS)


class CodecChoice:
    def __init__(self, channel: Channel, download: str, upload: str) -> None:
        self._channel, self._download, self._upload = channel, download, upload
        self._level: str | None = None  # of `auto`; None until the links have been measured
        self._hardest = NONE
        self.apply(last_round=False)

    @property
    def used(self) -> str:
        """The upload codec, or the coarsest that `auto` has taken."""
        return self._hardest if self._upload == AUTO else self._upload

    def apply(self, last_round: bool, coarsest: str = _LEVELS[-1]) -> None:
        """Set the channel. The last round's rounding is never made up for, so it is fine."""
        level = min(
            self._level or NONE, coarsest, _LEVELS[1 if last_round else -1], key=_LEVELS.index
        )
        self._hardest = max(self._hardest, level, key=_LEVELS.index)
        download, upload = (
            Compression(level, careful=True) if name == AUTO else Compression(name)
            for name in (self._download, self._upload)
        )
        undecided = self._level is None and AUTO in (self._download, self._upload)
        self._channel.use(download, upload, hold=undecided and not last_round)

    def revise(self, costs: Collection[tuple[float, float]]) -> bool:
        """Choose for `auto`, and return whether the choice changed.

        `costs` has, for each client that is waited for, the seconds of a task without its
        transfers, and the seconds that each byte of the model adds.
        """
        if AUTO not in (self._download, self._upload) or not costs:
            return False
        sizes = {level: self._channel.upload_bytes(Compression(level)) for level in _LEVELS}
        coding_s = 4 * sizes[NONE] / CODING_BYTES_PER_S

        def round_s(level: str) -> float:
            longest_s = max(fixed_s + byte_s * sizes[level] for fixed_s, byte_s in costs)
            return longest_s + coding_s * (level != NONE)

        best_s = min(map(round_s, _LEVELS))
        slack_s = {level: max(LEAST_SAVING_SHARE * best_s, LEAST_SAVING_S) for level in _LEVELS}
        slack_s[NONE] = max(slack_s[NONE], LEAST_FIRST_SAVING_S)
        before = self._level or NONE
        self._level = next(level for level in _LEVELS if round_s(level) <= best_s + slack_s[level])
        return self._level != before

    def state(self) -> dict[str, Any]:
        return {"level": self._level, "hardest": self._hardest}

    def restore(self, state: dict[str, Any]) -> None:
        self._level, self._hardest = state.get("level"), state.get("hardest", NONE)
