"""Updates as masked whole numbers on a common scale, which relays add modulo 2^64.

A block's scale is the weighted sum of the sites' largest values in it, so no sum can overflow.
Several numbers share a 64-bit word. `docs/design/relay.md` has the reasoning.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from flcommon.arrays import Arrays
from flcommon.codecs import Compression
from flcommon.codecs.changes import is_codable
from flcommon.codecs.outline import EXACT, LEVELS, MOST_EXACT_SIZE, Part, Scales, blocks

WORD = np.dtype("<u8")
KEY_BYTES = 32
_CHUNK = 2**15  # words masked at a time, which stay in the processor's cache


@dataclass(frozen=True)
class Lanes:
    """How a word is divided among the numbers of one precision, in a sum over `sites`."""

    precision: str
    sites: int

    @property
    def count(self) -> int:
        if self.precision == EXACT:
            return 1
        return 64 // (self.sites * (2 * LEVELS[self.precision] + 1) + 2).bit_length()

    @property
    def bits(self) -> int:
        return 64 // self.count

    def words(self, values: int) -> int:
        return -(-values // self.count)

    def steps(self, scales: Scales) -> np.ndarray:
        """The value of 1 in each block, leaving room for every site to round up."""
        top = min(2 ** (self.bits - 1) - 1 - self.sites / 2, LEVELS[EXACT])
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
    """The arrays of a sum, in order. One that only some sites send exactly is in it twice."""

    parts: list[Part]
    sites: int

    @classmethod
    def common(cls, outlines: Sequence[Iterable[Part]], shares: Sequence[float]) -> "Layout":
        alike = defaultdict(list)
        for outline, share in zip(outlines, shares, strict=True):
            for part in outline:
                alike[part.name, part.precision == EXACT].append((part, share))
        parts = [
            Part(
                name,
                min((part.precision for part, _ in each), key=list(LEVELS).index),
                Scales.above(np.sum([share * p.scales.bounds() for p, share in each], axis=0)),
            )
            for (name, _), each in alike.items()
        ]
        return cls(parts, len(shares))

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


def decode(words: np.ndarray, scales: Scales, lanes: Lanes, like: np.ndarray) -> np.ndarray:
    rows = blocks(np.zeros(like.size, np.float64 if lanes.precision == EXACT else np.float32))
    lanes.unpack(words, rows.reshape(-1)[: like.size])
    rows *= lanes.steps(scales)
    return rows.reshape(-1)[: like.size].reshape(like.shape)


def expected_bytes(compression: Compression, sites: int, model: Arrays) -> int:
    """Of a summand, if every weight bears the codec."""
    words = 0
    for name, array in model.items():
        if is_codable(compression, name, array):
            words += Lanes(compression.codec, sites).words(array.size)
        elif array.dtype.kind == "f" and array.size <= MOST_EXACT_SIZE:
            words += array.size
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
