"""A model as one run of bytes, given the model that the receiver holds.

Each array has an entry that says how it travels. Zeros, ties, signs, buffers and values that are
not finite arrive exactly; the rest of a weight's change goes through a codec, piece by piece.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator, MutableMapping
from enum import IntEnum
from types import EllipsisType

import numpy as np
from flwr.app import Array
from ml_dtypes import bfloat16

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs import Codec, Compression, tolerance
from flcommon.codecs.blocks import BLOCK
from flcommon.npy import as_view
from flcommon.records import from_array, to_array

#: Values coded at a time, which bounds the memory that coding takes.
PIECE = 2**21

_ENTRY = struct.Struct("<BbBQQ")  # form, sign, codec, and the lengths of two parts or an index


class _Form(IntEnum):
    ABSENT = 0
    UNCHANGED = 1
    TIED = 2
    TRANSPOSED = 3
    #: An entry for each piece follows, in one of the last two forms.
    PIECES = 4
    EXACT = 5
    CODED = 6


def _pieces(array: np.ndarray) -> Iterator[slice | EllipsisType]:
    """Runs of whole rows."""
    if array.size <= PIECE:
        yield ...
        return
    rows = max(1, PIECE * len(array) // array.size)
    yield from (slice(first, first + rows) for first in range(0, len(array), rows))


def is_codable(compression: Compression, name: str, array: np.ndarray) -> bool:
    """Whether the codec is tried on an array."""
    if array.size < BLOCK or array.dtype.kind != "f" or not compression.choices():
        return False
    only = compression.only
    return not arrays.is_buffer(name, array) if only is None else name in only


def expected_size(compression: Compression, model: Arrays) -> int:
    """The bytes of a packed model, if every weight bears the codec."""
    codable = [array for name, array in model.items() if is_codable(compression, name, array)]
    if not codable:
        return arrays.size_bytes(model)
    sample = np.random.default_rng(0).standard_normal(16 * BLOCK, np.float32)
    each = compression.family()[compression.choices()[0]].encode(sample).nbytes / sample.size
    saved = sum(array.nbytes - each * array.size for array in codable)
    return round(arrays.size_bytes(model) - saved)


def pack(
    compression: Compression,
    base: Arrays,
    model: Arrays,
    owed: MutableMapping[str, Array] | None = None,
) -> np.ndarray:
    """`model`, which may have only some of the arrays of `base`.

    `owed` holds what earlier calls rounded away. That is sent along, and replaced by this call's.
    """
    out, places, ties = io.BytesIO(), {n: i for i, n in enumerate(base)}, arrays.ties(model)
    for name, old in base.items():
        debt = owed.pop(name, None) if owed is not None else None
        if name not in model:
            out.write(_ENTRY.pack(_Form.ABSENT, 0, 0, 0, 0))
        elif name in ties:
            other, transposed = ties[name]
            out.write(_ENTRY.pack(_Form.TIED + transposed, 0, 0, places[other], 0))
        elif np.array_equal(model[name], old):
            out.write(_ENTRY.pack(_Form.UNCHANGED, 0, 0, 0, 0))
        else:
            out.write(_ENTRY.pack(_Form.PIECES, 0, 0, 0, 0))
            error = _pack_array(out, compression, name, old, model[name], debt)
            if owed is not None and error is not None:
                owed[name] = to_array(error)
    return np.frombuffer(out.getbuffer(), np.uint8)


def _pack_array(
    out: io.BytesIO,
    compression: Compression,
    name: str,
    old: np.ndarray,
    new: np.ndarray,
    debt: Array | None,
) -> np.ndarray | None:
    """Write an array's pieces. Return what was rounded away, if anything was."""
    codable = is_codable(compression, name, old) and not arrays.is_symmetric(new)
    sign = arrays.sign(new) if codable else 0
    before = from_array(debt, widen=False) if debt and debt.shape == old.shape else None
    errors = None
    for rows in _pieces(old):
        coded = None
        if codable:
            owing = None if before is None else before[rows]
            coded = _code(compression, old[rows], new[rows], owing, sign)
        if coded is None:
            out.write(_ENTRY.pack(_Form.EXACT, 0, 0, new[rows].nbytes, 0))
            out.write(new[rows].tobytes())
            continue
        choice, data, zeros, error = coded
        out.writelines([_ENTRY.pack(_Form.CODED, sign, choice, len(data), len(zeros)), data, zeros])
        errors = np.zeros(old.shape, bfloat16) if errors is None else errors
        errors[rows] = error
    return errors


def _code(
    compression: Compression, old: np.ndarray, new: np.ndarray, owing: np.ndarray | None, sign: int
) -> tuple[int, bytes, bytes, np.ndarray] | None:
    """The coarsest codec that a piece bears, its bytes, where the zeros are, and its error."""
    with np.errstate(invalid="ignore", over="ignore"):
        wanted = np.subtract(new, old, dtype=np.result_type(old, np.float32)).astype(np.float32)
    if not math.isfinite(arrays.square(wanted)):
        return None
    if owing is not None:
        wanted += owing.astype(np.float32)
    zeros = new == 0
    has_zeros = zeros.any()
    values = wanted[~zeros] if has_zeros else wanted.ravel()
    for choice in compression.choices():
        if compression.careful and choice and tolerance.is_thin(new):
            continue
        codec = compression.family()[choice]
        data = np.asarray(codec.encode(values), np.uint8)
        error = _spread(values - codec.decode(data, values.size), zeros if has_zeros else None, old)
        if sign and not tolerance.keeps_each_entry(new, error):
            continue
        if not compression.careful or tolerance.bears(new, error):
            places = zlib.compress(np.packbits(zeros).data, 1) if has_zeros else b""
            return choice, data.tobytes(), places, error
    return None


def _spread(values: np.ndarray, zeros: np.ndarray | None, like: np.ndarray) -> np.ndarray:
    """Put values back in their places, around the zeros."""
    if zeros is None:
        return values.reshape(like.shape)
    spread = np.zeros(like.shape, values.dtype)
    spread[~zeros] = values
    return spread


class _Reader:
    def __init__(self, data: np.ndarray) -> None:
        self.rest = data

    def take(self, count: int) -> np.ndarray:
        if count > len(self.rest):
            raise ValueError("its bytes end early")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def entry(self) -> tuple[int, ...]:
        return _ENTRY.unpack(self.take(_ENTRY.size).tobytes())


def unpack(compression: Compression, data: np.ndarray, base: Arrays) -> Arrays:
    """The model that `pack` was given, as rounded. Raises ValueError if `data` cannot be one."""
    model = dict(base)
    unpack_into(model, compression, data)
    return model


def unpack_into(model: Arrays, compression: Compression, data: np.ndarray) -> None:
    """`unpack`, replacing the arrays of `model` one by one, so that each old one can be freed."""
    if data.dtype != np.uint8 or data.ndim != 1:
        raise ValueError("a coded model must be a run of bytes")
    reader, names, family = _Reader(data), list(model), compression.family()
    for place, name in enumerate(names):
        try:
            form, _, _, index, _ = reader.entry()
            if form == _Form.ABSENT:
                del model[name]
            elif form in (_Form.TIED, _Form.TRANSPOSED) and index < place:
                other = model[names[index]].T if form == _Form.TRANSPOSED else model[names[index]]
                if (other.shape, other.dtype) != (model[name].shape, model[name].dtype):
                    raise ValueError("it is tied to an array of another shape or type")
                model[name] = other
            elif form == _Form.PIECES:
                new = np.empty(model[name].shape, model[name].dtype)
                for rows in _pieces(new):
                    new[rows] = _read_piece(reader, family, model[name][rows])
                model[name] = as_view(new)
            elif form != _Form.UNCHANGED:
                raise ValueError("its form is unknown")
        except Exception as error:  # A user's codec may raise anything at damaged bytes.
            raise ValueError(f"coded array {name!r} cannot be read: {error}") from error
    if len(reader.rest):
        raise ValueError("a coded model has more bytes than its arrays")


def _read_piece(reader: _Reader, family: list[Codec], old: np.ndarray) -> np.ndarray:
    form, sign, choice, data_bytes, zeros_bytes = reader.entry()
    data = reader.take(data_bytes).copy()  # A copy is aligned for any type.
    if form == _Form.EXACT:
        return data.view(old.dtype).reshape(old.shape)
    if form != _Form.CODED or old.dtype.kind != "f":
        raise ValueError("its form is unknown")
    zeros = None
    if zeros_bytes:
        bits = zlib.decompressobj().decompress(reader.take(zeros_bytes).data, old.size // 8 + 1)
        zeros = np.unpackbits(np.frombuffer(bits, np.uint8))[: old.size].reshape(old.shape) > 0
    count = old.size - (0 if zeros is None else np.count_nonzero(zeros))
    with np.errstate(invalid="ignore", over="ignore"):
        change = _spread(family[choice].decode(data, int(count)), zeros, old)
        new: np.ndarray = (old + change).astype(old.dtype, copy=False)
    # Rounding makes no zero, which would be taken for a pruned weight, and changes no one sign.
    spoilt = new <= 0 if sign > 0 else new >= 0 if sign < 0 else new == 0
    new[spoilt] = np.copysign(np.finfo(old.dtype).eps ** 2, sign)
    if zeros is not None:
        new[zeros] = 0
    return new


def checksum(model: Arrays) -> int:
    crc = 0
    for array in model.values():
        crc = zlib.crc32(array.ravel().data, crc)
    return crc
