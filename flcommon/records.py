"""Between Flower's array records and NumPy."""

import io
from functools import lru_cache

import numpy as np
from flwr.app import Array, ArrayRecord

from flcommon.arrays import Arrays

_MAGIC_BYTES, _PREAMBLE_BYTES = 8, 10  # of the .npy format, version 1


def to_record(model: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in model.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """Read-only views of a record's arrays. Raises ValueError if one is not plain numbers.

    `Array.numpy` would copy each array, parse its header anew, and allocate whatever size a
    peer's header claims.
    """
    return {name: _view(array.data) for name, array in record.items()}


def array_bytes(*records: ArrayRecord) -> int:
    """The bytes that a wire scale applies to: the records' arrays as Flower serialises them."""
    return sum(len(array.data) for record in records for array in record.values())


def _view(data: bytes) -> np.ndarray:
    start = _PREAMBLE_BYTES + int.from_bytes(data[_MAGIC_BYTES:_PREAMBLE_BYTES], "little")
    shape, fortran, dtype = _header(data[_MAGIC_BYTES:start])
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")


@lru_cache(maxsize=1024)
def _header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    except Exception as error:  # NumPy lets its tokenizer's and parser's errors through.
        raise ValueError("an array's header is damaged") from error
    if dtype.kind not in "fiub":
        raise ValueError(f"an array holds {dtype}, not real numbers")
    return shape, fortran, dtype
