"""What a mean of the sites' models keeps by itself, and a step past that mean does not."""

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays


def keep_structure(stepped: Arrays, mean: Arrays) -> Arrays:
    """`stepped`, with the statistics, zeros, infinite values and signs of `mean`."""
    kept = dict(mean)
    for name, plain in mean.items():
        new = np.where((plain == 0) | ~np.isfinite(plain), plain, stepped[name])
        # An array of one sign may be a variance, whatever its name.
        if not arrays.is_statistic(name, plain) and arrays.sign(plain) in (0, arrays.sign(new)):
            kept[name] = new
    return kept
