"""Quantisation to a few bits, with a scale for each row and for each column.

So features of unlike scales are rounded alike, and a row or column that did not change stays
zero. The large arrays stay on their device, as NumPy arrays or PyTorch tensors.
"""

import math
import struct
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, to_device

#: A NumPy array or a PyTorch tensor.
Tensor = Any
Shape = tuple[int, ...]

EXACT_BITS = 32
#: For each count of bits, the gap between levels that rounds a normal variable best (Max, 1960).
GAPS = {8: 0.0308, 4: 0.3352, 2: 0.9957, 1: 1.596}
#: A matrix with a shorter side is folded into rows of `FOLD`. If it has few, it goes as float32.
LEAST_SIDE, FOLD = 8, 256
#: What a scale's byte stands for, as a share of the largest scale.
_SCALES = np.append(np.exp2(np.arange(255) / -8), 0).astype(np.float32)
_TINY = 1e-30


def to_numpy(array: Tensor) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.asarray(to_device(array, "cpu"))


def beside(like: Tensor, array: np.ndarray) -> Tensor:
    """`array` on the device of `like`."""
    if isinstance(like, np.ndarray):
        return array
    return array_namespace(like).asarray(array.copy(), device=device(like))


def _matrix(shape: Shape, bits: int) -> tuple[int, int] | None:
    """The rows and columns as which an array is coded; None if it goes as float32."""
    count, rows = math.prod(shape), math.prod(shape[:1])
    if bits == EXACT_BITS or count < FOLD:
        return None
    if min(rows, count // rows) >= LEAST_SIDE:
        return rows, count // rows
    return (-(-count // FOLD), FOLD) if count >= LEAST_SIDE * FOLD else None


def size(shape: Shape, bits: int) -> int:
    """The bytes that `encode` gives."""
    if not (matrix := _matrix(shape, bits)):
        return 4 * math.prod(shape)
    return 8 + sum(matrix) + -(-math.prod(matrix) * bits // 8)


@np.errstate(all="ignore")  # A NaN lives on in its scale, to be refused.
def encode(values: Tensor, bits: int) -> np.ndarray:
    """The bytes of float32 `values`."""
    xp, shape = array_namespace(values), tuple(values.shape)
    if not (matrix := _matrix(shape, bits)):
        return to_numpy(values).flatten().view(np.uint8)
    table = _padded(values, matrix[1])
    row_bytes, rows = _round_scales(_root_mean_square(table, 1))
    work = table * beside(table, _inverse(rows))[:, None]
    column_bytes, columns = _round_scales(_root_mean_square(work, 0))
    work *= beside(table, _inverse(columns * GAPS[bits]))
    work += 2 ** (bits - 1)
    codes = xp.astype(work.clip(0, 2**bits - 1), xp.uint8)
    if bits <= 2:  # By least squares, so that the error is smaller than any row that it rounds.
        work[...] = codes
        work -= (2**bits - 1) / 2
        work *= beside(table, columns * GAPS[bits])
        along, square = (to_numpy(xp.einsum("ij,ij->i", each, work)) for each in (table, work))
        row_bytes, _ = _round_scales(along / np.maximum(square, _TINY))
    packed, *lanes = xp.reshape(_padded(codes, 8 // bits), (8 // bits, -1))
    for place, lane in enumerate(lanes, start=1):
        packed += lane * 2 ** (place * bits)
    return np.concatenate([row_bytes, column_bytes, to_numpy(packed)])


def decode(data: np.ndarray, shape: Shape, bits: int, like: Tensor, factor: float = 1) -> Tensor:
    """`factor` times the values of `size(shape, bits)` bytes, on the device of `like`."""
    xp = array_namespace(like)
    if not (matrix := _matrix(shape, bits)):
        return beside(like, (data.copy().view("<f4") * np.float32(factor)).reshape(shape))
    rows, columns, packed = _parts(data, matrix)
    lanes = beside(like, packed)
    codes = xp.concat([(lanes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)])
    values = xp.astype(_shaped(codes, matrix), xp.float32)
    values -= (2**bits - 1) / 2
    values *= beside(like, columns * GAPS[bits])
    values *= beside(like, rows * np.float32(factor))[:, None]
    return _shaped(values, shape)


@np.errstate(all="ignore")
def square(data: np.ndarray, shape: Shape, bits: int) -> float:
    """About the sum of the values' squares, without decoding. It is finite if they are."""
    matrix = _matrix(shape, bits)
    factors = _parts(data, matrix)[:2] if matrix else [data.copy().view("<f4")]
    return math.prod(float(np.vdot(each, each)) for each in factors)


def _inverse(scales: np.ndarray) -> np.ndarray:
    """Values whose scale is too small for its byte count as zeros."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales > _TINY)


def _root_mean_square(table: Tensor, axis: int) -> np.ndarray:
    squares = array_namespace(table).einsum("ij,ij->" + "ji"[axis], table, table)
    return np.asarray(np.sqrt(to_numpy(squares) / table.shape[axis]))


def _round_scales(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the largest scale and one for each, and what they stand for."""
    top = max(scales.max(), _TINY)
    data = np.empty(4 + len(scales), np.uint8)
    struct.pack_into("<f", data.data, 0, top)
    data[4:] = np.minimum(0.5 - 8 * np.log2(np.maximum(scales / top, _TINY)), 255)
    return data, _scales(data)


def _scales(data: np.ndarray) -> np.ndarray:
    return np.asarray(struct.unpack_from("<f", data.data)[0] * _SCALES[data[4:]])


def _parts(data: np.ndarray, matrix: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    middle, end = 4 + matrix[0], 8 + sum(matrix)
    return _scales(data[:middle]), _scales(data[middle:end]), data[end:]


def _padded(values: Tensor, width: int) -> Tensor:
    """As rows of `width`, the last filled up with zeros."""
    xp = array_namespace(values)
    flat = values.reshape(-1)
    if short := -len(flat) % width:
        flat = xp.concat([flat, xp.zeros(short, dtype=flat.dtype, device=device(flat))])
    return flat.reshape(-1, width)


def _shaped(values: Tensor, shape: Shape) -> Tensor:
    return values.reshape(-1)[: math.prod(shape)].reshape(shape)
