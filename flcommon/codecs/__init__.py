"""Codecs, which shrink the difference between two models."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol

from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve

if TYPE_CHECKING:
    import numpy as np

NONE, AUTO = "none", "auto"
#: From the finest to the coarsest.
CODECS = {
    "int8": "flcommon.codecs.blocks:INT8",
    "int4": "flcommon.codecs.blocks:INT4",
}
#: The node config key that lists, with commas, the import paths of the codecs a site accepts.
ALLOWED_KEY = "hybridflow-codecs"


class Codec(Protocol):
    """A lossy map between a float32 vector and bytes (uint8), whose number may vary."""

    def encode(self, values: "np.ndarray") -> "np.ndarray": ...

    def decode(self, data: "np.ndarray", count: int) -> "np.ndarray":
        """The same `data` must give the same `count` values on every machine."""


@cache
def find_codec(name: str) -> Codec:
    """A bundled codec, or the codec or codec class at an import path of this machine's user."""
    found = resolve(name, CODECS, "codec")
    codec: Codec = found() if isinstance(found, type) else found
    if not (hasattr(codec, "encode") and hasattr(codec, "decode")):
        raise InputError(f"codec '{name}' must have the methods encode and decode")
    return codec


@dataclass(frozen=True)
class Compression:
    """How one direction is compressed."""

    codec: str = NONE
    #: Whether an array that rounding would harm takes a finer codec, or none.
    careful: bool = False
    #: The arrays that may be rounded. By default, any that is taken for a weight.
    only: frozenset[str] | None = None

    @classmethod
    def from_peer(
        cls, codec: str, careful: bool, allowed: Collection[str], only: frozenset[str] | None = None
    ) -> "Compression":
        """Take a peer's word, which never makes this machine import code."""
        if codec not in (NONE, *CODECS, *allowed):
            raise InputError(
                f"codec {codec[:80]!r} is not bundled, and this site's node config does not "
                f"list it under {ALLOWED_KEY}"
            )
        return cls(codec, careful, only)

    def family(self) -> list[Codec]:
        """The codecs that packed arrays may name by their place in this list."""
        return [find_codec(name) for name in ([self.codec] if ":" in self.codec else CODECS)]

    def choices(self) -> range:
        """The places in `family` of the codecs to try for an array, coarsest first."""
        coarsest = 0 if ":" in self.codec else [NONE, *CODECS].index(self.codec) - 1
        return range(coarsest, -1, -1)
