"""Uniform quantisation in blocks, each with a scale of its own."""

from dataclasses import dataclass

import numpy as np

BLOCK = 256
_CHUNK = 512  # blocks handled at a time, so that the work stays in the processor's cache


@dataclass(frozen=True)
class BlockQuantiser:
    """Rounds each value to `bits` bits of its block's largest magnitude. Zero stays zero."""

    bits: int

    @property
    def _top(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def _width(self) -> int:
        """Bytes of codes in a block."""
        return BLOCK * self.bits // 8

    def size(self, count: int) -> int:
        return -(-count // BLOCK) * (4 + self._width)

    def _parts(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = len(data) // (4 + self._width)
        scales, codes = data[: 4 * blocks], data[4 * blocks :]
        return scales.view("<f4").reshape(blocks, 1), codes.reshape(blocks, self._width)

    def encode(self, values: np.ndarray) -> np.ndarray:
        data = np.zeros(self.size(len(values)), np.uint8)
        scales, codes = self._parts(data)
        for start in range(0, len(scales), _CHUNK):
            rows = slice(start, start + _CHUNK)
            chunk = values[start * BLOCK : rows.stop * BLOCK]
            if short := -len(chunk) % BLOCK:
                chunk = np.concatenate([chunk, np.zeros(short, chunk.dtype)])
            blocks = chunk.reshape(-1, BLOCK)
            step = np.abs(blocks).max(axis=1, keepdims=True) / self._top
            scales[rows] = step
            with np.errstate(invalid="ignore"):  # A NaN lives on in its scale, to be refused.
                levels = np.rint(blocks / np.maximum(step, np.finfo(np.float32).tiny))
                lanes = (levels + self._top).astype(np.uint8).reshape(len(step), -1, self._width)
            for lane in range(8 // self.bits):
                codes[rows] |= lanes[:, lane] << (lane * self.bits)
        return data

    def decode(self, data: np.ndarray, count: int) -> np.ndarray:
        if len(data) != self.size(count):
            raise ValueError(f"{count} values take {self.size(count)} bytes, not {len(data)}")
        scales, codes = self._parts(data)
        values = np.empty((len(scales), BLOCK), np.float32)
        for start in range(0, len(scales), _CHUNK):
            rows = slice(start, start + _CHUNK)
            lanes = [codes[rows] >> shift for shift in range(0, 8, self.bits)]
            levels = (np.hstack(lanes) & ((1 << self.bits) - 1)) - self._top
            with np.errstate(invalid="ignore", over="ignore"):
                np.multiply(levels.view(np.int8), scales[rows], out=values[rows])
        return values.reshape(-1)[:count]


INT8 = BlockQuantiser(8)
INT4 = BlockQuantiser(4)
