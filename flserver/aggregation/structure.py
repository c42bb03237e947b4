"""What all sites keep, the global model keeps, whatever an array's name.

A mean of the sites' models keeps it by itself. A step past the mean does not.
"""

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays


def may_step_past(name: str, mean: np.ndarray) -> bool:
    """False for a statistic, and for what may be one: an array of one sign, or a symmetric one."""
    return not (arrays.is_buffer(name, mean) or arrays.sign(mean) or arrays.is_symmetric(mean))


def keep_structure(stepped: Arrays, mean: Arrays) -> Arrays:
    """`stepped`, with the statistics, zeros, infinite values, signs and ties of `mean`."""
    kept = {}
    for name, plain in mean.items():
        new = stepped[name]
        if new is plain or arrays.is_statistic(name, plain):
            kept[name] = plain
        else:
            kept[name] = keep_entries(new, plain)
    return keep_ties(kept, mean)


def keep_entries(stepped: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """`keep_structure` for one array of weights."""
    fixed = (mean == 0) | ~np.isfinite(mean)
    new = np.where(fixed, mean, stepped) if fixed.any() else stepped
    sign = arrays.sign(mean)
    return mean if sign and sign != arrays.sign(new) else new


def keep_ties(model: Arrays, mean: Arrays) -> Arrays:
    for name, (other, transposed) in arrays.ties(mean).items():
        model[name] = model[other].T if transposed else model[other]
    return model
