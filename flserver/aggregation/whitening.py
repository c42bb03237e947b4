"""Evens out a server step over the directions of each weight matrix.

A round's mean change is dominated by a few directions in which training already overshoots,
while the rest move slowly. Flattening its singular values, at the same overall size, gives the
slow directions their share.
"""

import numpy as np

#: Rows are whitened in groups of this many, so that the cost is linear in the model's size.
GROUP = 128


def whiten(step: np.ndarray, damping: float) -> np.ndarray:
    """A step of the same shape and norm. Vectors come back as they are.

    Directions weaker than the share `damping` of the mean (in squared size) are raised less.
    """
    if step.ndim < 2 or not step.size:
        return step
    matrix = step.reshape(len(step), -1)
    tall = matrix.shape[0] > matrix.shape[1]
    rows = matrix.T if tall else matrix
    firsts = range(0, len(rows), GROUP)
    even = np.vstack([_whiten_rows(rows[first : first + GROUP], damping) for first in firsts])
    return (even.T if tall else even).reshape(step.shape)


def _whiten_rows(rows: np.ndarray, damping: float) -> np.ndarray:
    largest = np.abs(rows).max()
    if not largest:
        return rows
    unit = rows / largest
    power, directions = np.linalg.eigh((unit @ unit.T).astype(np.float64))
    gains = (power + damping * power.mean()) ** -0.5
    gains *= np.sqrt(power.sum() / (power * gains**2).sum())
    even: np.ndarray = ((directions * gains) @ directions.T).astype(rows.dtype) @ rows
    return even
