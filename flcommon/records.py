"""Between Flower's array records and NumPy or PyTorch, with bfloat16, which Flower refuses.

A bfloat16 `Array` is the one that Flower makes of an `ml_dtypes` array: its `dtype` says
"bfloat16", and its .npy header says only that each value has two bytes.
"""

import io
import sys
from collections.abc import Collection, Mapping
from copy import copy
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from ml_dtypes import bfloat16

from flcommon import npy
from flcommon.arrays import Arrays

_MAGIC_BYTES, _PREAMBLE_BYTES = 8, 10  # of the .npy format, version 1
_STYPE = "numpy.ndarray"


def to_record(model: Arrays) -> ArrayRecord:
    return ArrayRecord({name: to_array(array) for name, array in model.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """`from_array` of each of a record's arrays."""
    model = {}
    for name, array in record.items():
        try:
            model[name] = from_array(array)
        except ValueError as error:
            raise ValueError(f"array {name[:80]!r}: {error}") from error
    return model


def to_array(values: np.ndarray) -> Array:
    """Flower's form of an array. It takes one copy, or none of a view from `from_array`."""
    values = np.asarray(values)
    return Array(str(values.dtype), values.shape, _STYPE, npy.to_bytes(values))


def from_array(array: Array, widen: bool = True) -> np.ndarray:
    """A read-only view, or a float32 copy of bfloat16. Raises ValueError if not plain numbers.

    `Array.numpy` would copy each array, parse its header anew, and allocate whatever size a
    peer's header claims.
    """
    values = _view(array)
    return values.astype(np.float32) if widen and values.dtype == bfloat16 else values


def bfloat16_names(record: ArrayRecord) -> list[str]:
    """The arrays that `from_record` widens to float32."""
    return [name for name, array in record.items() if array.dtype == "bfloat16"]


def to_bfloat16(record: ArrayRecord, names: Collection[str]) -> ArrayRecord:
    """`record` with the arrays in `names` rounded to bfloat16. The others are shared."""
    return ArrayRecord(
        {
            name: to_array(_view(array).astype(bfloat16, copy=False)) if name in names else array
            for name, array in record.items()
        }
    )


def from_torch(state_dict: Mapping[str, Any]) -> ArrayRecord:
    """`ArrayRecord(state_dict)`, also for bfloat16 tensors."""
    torch, record = sys.modules["torch"], ArrayRecord()
    for name, tensor in state_dict.items():
        tensor = tensor.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            record[name] = to_array(tensor.view(torch.int16).numpy().view(bfloat16))
        else:
            record[name] = to_array(tensor.numpy())
    return record


def to_torch(record: ArrayRecord) -> dict[str, Any]:
    """`record.to_torch_state_dict()`, also for bfloat16 arrays. The caller has imported torch."""
    torch, state_dict = sys.modules["torch"], {}
    for name, array in record.items():
        values = _view(array).copy()
        if values.dtype == bfloat16:
            state_dict[name] = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        else:
            state_dict[name] = torch.from_numpy(values)
    return state_dict


def copy_of(model: ArrayRecord) -> ArrayRecord:
    """A record that shares the bytes of `model`, and that can be changed without changing it."""
    return ArrayRecord({name: copy(array) for name, array in model.items()})


def model_key(reply: RecordDict, sent_key: str | None) -> str:
    """The record of a reply that holds its model: the only one, or the one named as in the task."""
    keys = list(reply.array_records)
    if len(keys) == 1:
        return keys[0]
    if sent_key is None or sent_key not in keys:
        raise ValueError("it must hold one ArrayRecord, or one under the name of the task's model")
    return sent_key


def array_bytes(*records: ArrayRecord) -> int:
    """The bytes that a wire scale applies to: the records' arrays as Flower serialises them."""
    return sum(len(array.data) for record in records for array in record.values())


def _view(array: Array) -> np.ndarray:
    data = array.data
    start = _PREAMBLE_BYTES + int.from_bytes(data[_MAGIC_BYTES:_PREAMBLE_BYTES], "little")
    shape, fortran, dtype = _parse_header(data[_MAGIC_BYTES:start])
    if array.dtype == "bfloat16" and dtype == "V2":
        dtype = np.dtype(bfloat16)
    elif dtype.kind not in "fiub":
        raise ValueError(f"an array holds {dtype}, not real numbers")
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        return np.lib.format.read_array_header_1_0(io.BytesIO(header))
    except Exception as error:  # NumPy lets its tokenizer's and parser's errors through.
        raise ValueError("an array's header is damaged") from error
