"""Updates as masked whole numbers on a common scale, which relays add modulo 2^64.

A block's scale is the weighted sum of the sites' largest values in it, so no sum can overflow.
Several numbers share a 64-bit word. In a lossless sum, a value for which that scale is too coarse
goes direct, as a *patch*. `docs/design/relay.md` has the reasoning.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from flwr.app import ArrayRecord, RecordDict

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs import Compression, outline
from flcommon.codecs.changes import is_codable
from flcommon.codecs.header import PLACES, SCALES, VALUES
from flcommon.codecs.outline import LEVELS, LOSSLESS, Part, Scales, blocks
from flcommon.records import from_array, from_record, to_record

WORD = np.dtype("<u8")
KEY_BYTES = 32
_CHUNK = 2**15  # words masked at a time, which stay in the processor's cache
_ROWS = 64  # likewise, blocks encoded at a time


@dataclass(frozen=True)
class Lanes:
    """How a word is divided among the numbers of one precision, in a sum over `sites`."""

    precision: str
    sites: int

    @property
    def count(self) -> int:
        if self.precision in LOSSLESS:
            return LOSSLESS[self.precision]
        return 64 // (self.sites * (2 * LEVELS[self.precision] + 1) + 2).bit_length()

    @property
    def bits(self) -> int:
        return 64 // self.count

    def words(self, values: int) -> int:
        return -(-values // self.count)

    def steps(self, scales: Scales) -> np.ndarray:
        """The value of 1 in each block, leaving room for every site to round up."""
        top = min(2 ** (self.bits - 1) - 1 - self.sites / 2, 2.0**62)
        return scales.bounds()[:, None] / top

    def pack(self, numbers: np.ndarray, words: np.ndarray) -> None:
        """Add signed `numbers` to `words`. A negative one borrows from the next lane."""
        signed = words.view("<i8")
        for lane in range(self.count):
            run = numbers[lane * len(words) : (lane + 1) * len(words)]
            signed[: len(run)] += run.astype(np.int64) << (lane * self.bits)

    def unpack(self, words: np.ndarray, numbers: np.ndarray) -> None:
        half, shifts = 1 << (self.bits - 1), range(0, self.count * self.bits, self.bits)
        raised = words + np.uint64(sum(half << shift for shift in shifts))
        for lane, shift in enumerate(shifts):
            run = numbers[lane * len(words) : (lane + 1) * len(words)]
            digits = (raised[: len(run)] >> np.uint64(shift)) & np.uint64(2 * half - 1)
            run[:] = (digits - np.uint64(half)).view(np.int64)


@dataclass(frozen=True)
class Layout:
    """The arrays of a sum, in order. One that only some sites send losslessly is in it twice."""

    parts: list[Part]
    sites: int

    @classmethod
    def common(cls, outlines: Sequence[Iterable[Part]], shares: Sequence[float]) -> "Layout":
        alike = defaultdict(list)
        for own, share in zip(outlines, shares, strict=True):
            for part in own:
                alike[part.name, part.is_lossless].append((part, share))
        parts = [
            Part(
                name,
                min((part.precision for part, _ in each), key=[*LOSSLESS, *LEVELS].index),
                Scales.above(np.sum([share * p.scales.bounds() for p, share in each], axis=0)),
            )
            for (name, _), each in alike.items()
        ]
        return cls(parts, len(shares))

    def to_wire(self, base: Arrays) -> tuple[dict[str, Any], ArrayRecord]:
        """Config entries and the scales. They describe each array, since a site may lack it."""
        entries, codes = outline.to_wire(self.parts)
        entries["types"] = [base[part.name].dtype.name for part in self.parts]
        entries["sizes"] = [base[part.name].size for part in self.parts]
        return entries | {"sites": self.sites}, to_record({SCALES: codes})

    @classmethod
    def from_wire(cls, entries: Any, scales: ArrayRecord) -> tuple["Layout", Arrays]:
        """The layout, and a stand-in of the size and type of each of its arrays."""
        forms = zip(entries["names"], entries["types"], entries["sizes"], strict=True)
        like = {name: np.broadcast_to(np.zeros((), kind), size) for name, kind, size in forms}
        parts, _ = outline.from_wire(entries, from_array(scales[SCALES]), like)
        return cls(parts, entries["sites"]), like

    def zeros(self, base: Arrays) -> np.ndarray:
        lanes = ((Lanes(part.precision, self.sites), base[part.name]) for part in self.parts)
        return np.zeros(sum(each.words(array.size) for each, array in lanes), WORD)

    def cut(self, words: np.ndarray, base: Arrays) -> Iterator[tuple[Part, Lanes, np.ndarray]]:
        """Each part with its own view of `words`."""
        for part in self.parts:
            lanes = Lanes(part.precision, self.sites)
            own, words = np.split(words, [lanes.words(base[part.name].size)])
            yield part, lanes, own


def encode(
    values: np.ndarray, share: float, scales: Scales, lanes: Lanes, words: np.ndarray
) -> np.ndarray:
    """Put `share` of `values` into `words`. Return what was rounded away from `values`."""
    rows = blocks(values)
    steps = np.maximum(lanes.steps(scales) / share, np.finfo(rows.dtype).tiny).astype(rows.dtype)
    numbers = np.rint(rows / steps)
    lanes.pack(numbers.reshape(-1)[: values.size], words)
    rows -= numbers * steps
    return rows.reshape(-1)[: values.size].reshape(values.shape)


def encode_lossless(
    old: np.ndarray, new: np.ndarray, share: float, scales: Scales, lanes: Lanes, words: np.ndarray
) -> np.ndarray:
    """Put `share` of a change into `words`. Return the places that are left out, to be patched.

    Adding n floats can be wrong by n unit roundoffs of the terms' magnitudes. A value is left out
    if its error here would be larger than that.
    """
    olds, news, steps = blocks(old), blocks(new), lanes.steps(scales) / share
    numbers, left_out = np.empty(olds.shape, np.int64), np.empty(olds.shape, bool)
    tolerance, own_roundoff = lanes.sites * float(np.finfo(new.dtype).eps) / 2, 2.0**-53
    for first in range(0, len(olds), _ROWS):
        rows = slice(first, first + _ROWS)
        values = news[rows].astype(np.float64)
        change = values - olds[rows]
        rounded = np.rint(change / steps[rows])
        error = np.abs(rounded * steps[rows] - change) + own_roundoff * np.abs(change)
        left_out[rows] = error > tolerance * np.abs(values)
        numbers[rows] = np.where(left_out[rows], 0, rounded)
    lanes.pack(numbers.reshape(-1)[: new.size], words)
    return np.flatnonzero(left_out).astype(np.min_scalar_type(new.size))


def decode(words: np.ndarray, scales: Scales, lanes: Lanes, like: np.ndarray) -> np.ndarray:
    rows = blocks(np.zeros(like.size, np.float32 if lanes.precision in LEVELS else np.float64))
    lanes.unpack(words, rows.reshape(-1)[: like.size])
    rows *= lanes.steps(scales)
    return rows.reshape(-1)[: like.size].reshape(like.shape)


@dataclass(frozen=True)
class Term:
    """One site's part in the sum of an array: its share, its outline, and its patches."""

    share: float
    part: Part
    places: np.ndarray
    values: np.ndarray

    def check_patches(self, old: np.ndarray) -> None:
        places, values = self.places, self.values
        fits = places.dtype.kind == "u" and places.shape == values.shape == (places.size,)
        if not (fits and (places < old.size).all()):
            raise ValueError(f"the patches of array {self.part.name!r} are damaged")
        change = np.subtract(values, old.flat[places], dtype=np.float64)
        _check_norm(self.part.name, change, self.part.most_norm(old))


def terms(share: float, parts: Iterable[Part], reply: RecordDict) -> list[Term]:
    """A site's terms, with the patches in its reply to the request for its summand."""
    records, none = reply.array_records, np.zeros(0, np.uint8)
    places, values = (from_record(records.get(key, ArrayRecord())) for key in (PLACES, VALUES))
    return [Term(share, p, places.get(p.name, none), values.get(p.name, none)) for p in parts]


def weighted_model(
    words: np.ndarray, layout: Layout, terms: Iterable[Term], base: Arrays, given: Arrays
) -> Arrays:
    """The sum of share times trained array, in float64, from the unmasked sum of the summands.

    A rounded change moves the server's model, `base`. A lossless one moves the model that the
    sites were `given`, and so yields their own values. Raises ValueError if the sum is not what
    the outlines allow.
    """
    alike = defaultdict(list)
    for term in terms:
        alike[term.part.name, term.part.is_lossless].append(term)
    total: Arrays = {}
    for part, lanes, own in layout.cut(words, base):
        if its_terms := alike[part.name, part.is_lossless]:
            old = (given if part.is_lossless else base)[part.name]
            values = _weighted_array(decode(own, part.scales, lanes, old), old, its_terms)
            total[part.name] = np.add(values, total.get(part.name, 0), out=values)
    return total


def _weighted_array(change: np.ndarray, old: np.ndarray, terms: Sequence[Term]) -> np.ndarray:
    name = terms[0].part.name
    _check_norm(name, change, sum(term.share * term.part.most_norm(old) for term in terms))
    total = np.multiply(old.ravel(), sum(term.share for term in terms), dtype=np.float64)
    for term in terms:
        term.check_patches(old)
    places = np.unique(np.concatenate([term.places for term in terms]))
    unpatched, patched = old.flat[places].astype(np.float64), np.zeros(len(places))
    for term in terms:
        own = unpatched.copy()
        own[np.searchsorted(places, term.places)] = term.values
        patched += term.share * own
    total[places] = patched
    total += change.ravel()
    if name.endswith(arrays.VARIANCES) and (total < 0).any():
        raise ValueError(f"array {name!r} holds a negative variance")
    return total.reshape(old.shape)


def _check_norm(name: str, change: np.ndarray, most: float) -> None:
    if not math.sqrt(arrays.square(change)) <= most:
        raise ValueError(f"array {name!r} is larger than the sites said")


def expected_bytes(compression: Compression, sites: int, model: Arrays) -> int:
    """Of a summand, if no array goes direct."""
    words = 0
    for name, array in model.items():
        if is_codable(compression, name, array):
            words += Lanes(compression.codec, sites).words(array.size)
        elif array.dtype.name in LOSSLESS:
            words += Lanes(array.dtype.name, sites).words(array.size)
    return words * WORD.itemsize


def add_mask(words: np.ndarray, key: bytes, first: int = 0) -> None:
    """Add the key stream of AES-256 in counter mode, from its word `first`. Use a key only once."""
    block, skipped = divmod(first * WORD.itemsize, 16)
    stream = Cipher(algorithms.AES256(key), modes.CTR(block.to_bytes(16, "big"))).encryptor()
    stream.update(bytes(skipped))
    zeros = memoryview(bytes(min(len(words), _CHUNK) * WORD.itemsize))
    for start in range(0, len(words), _CHUNK):
        run = words[start : start + _CHUNK]
        run += np.frombuffer(stream.update(zeros[: run.nbytes]), WORD)


def checksum(words: np.ndarray) -> int:
    """The checksum of a sum is the sum of its summands' checksums, modulo 2^64."""
    total = 0
    for start in range(0, len(words), _CHUNK):
        run = words[start : start + _CHUNK]
        total += int(run @ np.arange(2 * start + 1, 2 * (start + len(run)), 2, dtype=WORD))
    return total % 2**64
