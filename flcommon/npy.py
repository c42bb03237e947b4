"""An array as the .npy bytes that Flower sends, with no needless copy. It imports no Flower."""

import io
from functools import lru_cache

import numpy as np


def to_bytes(values: np.ndarray) -> bytes:
    """It takes one copy, or none if `values` is a view of such bytes."""
    values = np.asarray(values, order="C")
    header = _make_header(values.shape, values.dtype)
    return _viewed_bytes(values, header) or b"".join([header, values.ravel().view(np.uint8).data])


def as_view(values: np.ndarray) -> np.ndarray:
    """The same values as a read-only view of their bytes, so that a record of it is no copy."""
    data = to_bytes(values)
    return np.frombuffer(data, values.dtype, offset=len(data) - values.nbytes).reshape(values.shape)


def _viewed_bytes(values: np.ndarray, header: bytes) -> bytes | None:
    """The .npy bytes of `values`, if it is a view of all their data."""
    owner: object = values
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, bytes) and owner.startswith(header)):
        return None
    body = np.frombuffer(owner, np.uint8)[len(header) :]
    return owner if (body.ctypes.data, body.size) == (values.ctypes.data, values.nbytes) else None


@lru_cache(maxsize=1024)
def _make_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    header, descr = io.BytesIO(), np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()
