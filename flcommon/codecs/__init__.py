"""Codecs, which shrink the difference between two models."""

from typing import TYPE_CHECKING, Protocol

from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve

if TYPE_CHECKING:
    import numpy as np

CODECS = {
    "int8": "flcommon.codecs.blocks:INT8",
    "int4": "flcommon.codecs.blocks:INT4",
}


class Codec(Protocol):
    """A lossy, deterministic map between a float32 vector and bytes."""

    def size(self, count: int) -> int:
        """Bytes that `count` values take."""

    def encode(self, values: "np.ndarray") -> "np.ndarray": ...

    def decode(self, data: "np.ndarray", count: int) -> "np.ndarray": ...


def codec_named(name: str) -> Codec:
    """Look a codec up. The name may come from a peer, so it is never an import path."""
    if name not in CODECS:
        raise InputError(f"unknown codec '{name}'")
    codec: Codec = resolve(name, CODECS, "codec")
    return codec
