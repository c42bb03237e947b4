"""What a site tells the server of the arrays that it holds back for a sum."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs import CODECS, Compression, tolerance
from flcommon.codecs.blocks import BLOCK
from flcommon.codecs.changes import is_codable

#: The lossless precisions, named after the array's type, and how many numbers share a word.
LOSSLESS = {"float64": 1, "float32": 2, "float16": 3}
#: The lossy ones, finest first, and the least count of levels that a site gets each side of zero.
LEVELS = {"int8": 110, "int4": 6}
#: An array that the codec would shrink is summed losslessly only up to this size.
MOST_LOSSLESS_SIZE = 2**14
#: An array goes direct if its site expects to send more than this share of it as patches.
MOST_PATCHED = 1 / 8
_CODES_PER_OCTAVE = 8
_LEAST_SQUARE = 1e-30  # below which float32 loses a change's norm


@dataclass(frozen=True)
class Scales:
    """An upper bound for each block of an array, in one byte."""

    top: float
    codes: np.ndarray

    @classmethod
    def above(cls, bounds: np.ndarray) -> "Scales":
        top = float(bounds.max()) or _LEAST_SQUARE
        with np.errstate(divide="ignore"):
            codes = -_CODES_PER_OCTAVE * np.log2(bounds.astype(np.float64) / top)
        return cls(top, np.minimum(codes, 255).astype(np.uint8))

    def bounds(self) -> np.ndarray:
        return np.asarray(self.top * np.exp2(self.codes / -_CODES_PER_OCTAVE))


@dataclass(frozen=True)
class Part:
    """One array, of a site's update or of a sum."""

    name: str
    precision: str
    scales: Scales
    #: The sum of squares of a site's `arrays.difference`.
    square: float = 0.0

    @property
    def is_lossless(self) -> bool:
        return self.precision in LOSSLESS

    def most_norm(self, old: np.ndarray) -> float:
        """A bound on the norm of a site's change, even if rounding doubles each entry."""
        is_of_values = self.is_lossless and arrays.is_buffer(self.name, old)
        return 2.01 * (math.sqrt(self.square) + (arrays.norm([old]) if is_of_values else 0))


def blocks(values: np.ndarray) -> np.ndarray:
    """A copy with one block in each row, filled up with zeros."""
    rows = np.zeros((block_count(values), BLOCK), values.dtype)
    rows.reshape(-1)[: values.size] = values.reshape(-1)
    return rows


def block_count(array: np.ndarray) -> int:
    return -(-array.size // BLOCK)


def lossy_change(old: np.ndarray, new: np.ndarray, residual: np.ndarray | None) -> np.ndarray:
    """What a site adds to a lossy sum: its change, and what its earlier uploads rounded away."""
    change = np.subtract(new, old, dtype=np.result_type(old, np.float32)).astype(np.float32)
    return change if residual is None else change + residual.astype(np.float32)


def outline(compression: Compression, base: Arrays, model: Arrays, owed: Arrays) -> list[Part]:
    """The arrays of `model` that a sum keeps as well as `changes.pack` does."""
    ties = arrays.ties(model)
    tied = {*ties, *(other for other, _ in ties.values())}
    parts = (
        _part(compression, name, base[name], new, owed.get(name))
        for name, new in model.items()
        if name not in tied and new.dtype.kind == "f" and not arrays.is_symmetric(new)
        if not np.array_equal(new, base[name])
    )
    return [part for part in parts if part and _LEAST_SQUARE < part.square < math.inf]


def _part(
    compression: Compression, name: str, old: np.ndarray, new: np.ndarray, owing: np.ndarray | None
) -> Part | None:
    if not math.isfinite(arrays.square(old) + arrays.square(new)):
        return None
    is_coded = is_codable(compression, name, old)
    if is_coded and not arrays.sign(new) and new.all():
        change = lossy_change(old, new, owing)
        largest = np.abs(blocks(change)).max(axis=1)
        for choice in compression.choices():
            precision = list(CODECS)[choice]
            if compression.careful:
                spread = largest / (LEVELS[precision] * math.sqrt(12))
                noise = np.repeat(spread, BLOCK)[: new.size].reshape(new.shape)
                if (choice and tolerance.is_thin(new)) or not tolerance.bears(new, noise):
                    continue
            return Part(name, precision, Scales.above(largest), arrays.square(change))
    return None if is_coded and new.size > MOST_LOSSLESS_SIZE else _lossless_part(name, old, new)


def _lossless_part(name: str, old: np.ndarray, new: np.ndarray) -> Part | None:
    if new.dtype.name not in LOSSLESS or (name.endswith(arrays.VARIANCES) and (new < 0).any()):
        return None
    sizes = np.abs(blocks(np.subtract(new, old, dtype=np.float64)))
    largest = sizes.max(axis=1)
    spare_bits = 64 // LOSSLESS[new.dtype.name] - np.finfo(new.dtype).nmant - 1
    too_small = np.abs(blocks(new)) < largest[:, None] / 2**spare_bits
    if np.count_nonzero(too_small & (sizes > 0)) > MOST_PATCHED * new.size:
        return None
    square = arrays.square(arrays.difference(name, old, new))
    return Part(name, new.dtype.name, Scales.above(largest), square)


def to_wire(parts: list[Part]) -> tuple[dict[str, Any], np.ndarray]:
    """Entries for a config record, and the scales' bytes."""
    entries = {
        "names": [part.name for part in parts],
        "precisions": [part.precision for part in parts],
        "tops": [part.scales.top for part in parts],
        "squares": [part.square for part in parts],
    }
    return entries, np.concatenate([part.scales.codes for part in parts])


def from_wire(entries: Any, data: np.ndarray, base: Arrays) -> tuple[list[Part], np.ndarray]:
    """The parts, and the bytes that follow their scales. Raises ValueError if they do not fit."""
    parts = []
    try:
        columns = (entries[key] for key in ("names", "precisions", "tops", "squares"))
        for name, precision, top, square in zip(*columns, strict=True):
            array = base[name]
            codes, data = np.split(data, [block_count(array)])
            fits = codes.shape == (block_count(array),) and codes.dtype == np.uint8 and array.size
            sound = 0 < top < math.inf and 0 <= square < math.inf and array.dtype.kind == "f"
            known = precision == array.dtype.name if precision in LOSSLESS else precision in LEVELS
            if not (fits and sound and known):
                raise ValueError(f"the outline of array {name!r} is damaged")
            parts.append(Part(name, precision, Scales(top, codes.copy()), square))
    except (KeyError, TypeError) as error:
        raise ValueError("its outline does not fit the model") from error
    return parts, data
