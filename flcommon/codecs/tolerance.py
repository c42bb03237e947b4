"""Whether an array bears the error of its rounding."""

import numpy as np

#: The largest error of a row, a column or a one-signed entry, as a share of its own size.
MOST_ERROR = 0.15
#: A matrix with fewer rows or columns than this is judged entry by entry.
LEAST_SIDE = 8
#: The share of such entries that may be wrong by half of their value.
MOST_SPOILT = 0.02


def is_thin(array: np.ndarray) -> bool:
    return array.ndim < 2 or min(len(array), array.size // len(array)) < LEAST_SIDE


def keeps_each_entry(values: np.ndarray, error: np.ndarray) -> bool:
    """The test for an array of one sign, which may be a variance or a probability."""
    return bool((np.abs(error) <= MOST_ERROR * np.abs(values)).all())


def bears(values: np.ndarray, error: np.ndarray) -> bool:
    """Whether the error is small on every scale that the array has.

    Features of unlike scales give the rows or columns of their weights unlike scales, and an
    error that is small for the whole array then swamps some of them.
    """
    if is_thin(values):
        return bool(np.mean(2 * np.abs(error) > np.abs(values)) <= MOST_SPOILT)
    values, error = (
        np.asarray(array, np.float32).reshape(len(array), -1) for array in (values, error)
    )
    return all(
        (np.einsum(lines, error, error) <= MOST_ERROR**2 * np.einsum(lines, values, values)).all()
        for lines in ("ij,ij->i", "ij,ij->j")
    )
