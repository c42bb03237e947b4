"""A model's change as one run of bytes: its weights through a codec, then its buffers exactly."""

import zlib

import numpy as np

from flcommon.arrays import Arrays, buffers, size_bytes, weights
from flcommon.codecs import Codec


def _count(model: Arrays) -> int:
    return sum(array.size for array in weights(model).values())


def packed_size(codec: Codec, model: Arrays) -> int:
    return codec.size(_count(model)) + size_bytes(buffers(model))


def pack(codec: Codec, change: Arrays) -> np.ndarray:
    vectors = [array.ravel() for array in weights(change).values()]
    coded = codec.encode(np.concatenate([np.empty(0), *vectors], dtype=np.float32))
    exact = [array.ravel().view(np.uint8) for array in buffers(change).values()]
    return np.concatenate([coded, *exact])


def unpack(codec: Codec, data: np.ndarray, model: Arrays) -> Arrays:
    """Read a change of `model`. Raises ValueError if `data` cannot be one."""
    if data.dtype != np.uint8 or data.shape != (packed_size(codec, model),):
        raise ValueError("the coded change does not have the model's size")
    count = _count(model)
    values, exact = codec.decode(data[: codec.size(count)], count), data[codec.size(count) :]
    change = {}
    for name, like in weights(model).items():
        change[name], values = values[: like.size].reshape(like.shape), values[like.size :]
    for name, like in buffers(model).items():
        change[name] = exact[: like.nbytes].copy().view(like.dtype).reshape(like.shape)
        exact = exact[like.nbytes :]
    return change


def checksum(model: Arrays) -> int:
    crc = 0
    for array in model.values():
        crc = zlib.crc32(array.ravel().data, crc)
    return crc
