"""Evens out a server step over the directions of each weight matrix.

A round's mean change is dominated by a few directions in which training already overshoots,
while the rest move slowly. Flattening its singular values, at the same overall size, gives the
slow directions their share.
"""

import numpy as np

#: Directions weaker than this share of the mean (in squared size) are raised less.
DAMPING = 0.1
#: Rows are whitened in groups of this many, so that the cost is linear in the model's size.
GROUP = 64


def whiten(step: np.ndarray) -> np.ndarray:
    """A step of the same shape and norm. Vectors come back as they are."""
    if step.ndim < 2 or not step.size:
        return step
    matrix = step.reshape(len(step), -1)
    tall = matrix.shape[0] > matrix.shape[1]
    rows = matrix.T if tall else matrix
    groups = [_whiten_rows(rows[first : first + GROUP]) for first in range(0, len(rows), GROUP)]
    even = np.vstack(groups)
    return (even.T if tall else even).reshape(step.shape)


def _whiten_rows(rows: np.ndarray) -> np.ndarray:
    largest = np.abs(rows).max()
    if not largest:
        return rows
    unit = rows / largest
    power, directions = np.linalg.eigh((unit @ unit.T).astype(np.float64))
    gains = (power + DAMPING * power.mean()) ** -0.5
    gains *= np.sqrt(power.sum() / (power * gains**2).sum())
    even: np.ndarray = ((directions * gains) @ directions.T).astype(rows.dtype) @ rows
    return even
